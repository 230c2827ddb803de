"""Sampling: vLLM engines under Ray, the weights that reach them, and the episodes that they play."""
