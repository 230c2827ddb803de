"""The Sampler, and the engines behind it. Nothing here knows a trainer."""
