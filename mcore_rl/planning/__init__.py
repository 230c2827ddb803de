"""What can be known about a run from its recipe and config.json alone."""
