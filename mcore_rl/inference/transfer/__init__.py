"""How named tensors reach the engines: in buckets, through a channel, with each one accounted for."""
