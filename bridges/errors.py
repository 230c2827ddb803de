class BridgeError(Exception):
    """A model cannot be read or written. The message names the file or tensor, and the remedy."""
