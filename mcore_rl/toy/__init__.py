"""Small models and a tokenizer that need no download, for the demo, for `verify` and for tests."""
