"""Small parts that know nothing of models: logging, processes, the event loop, and calls into users' code."""
