"""Scoring responses: built-in rewards, and the calling of any reward function."""
