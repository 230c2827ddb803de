"""SGLang as an engine. `server.py` and `scheduler.py` run in SGLang's own Python environment."""
