"""Several decode passes for each turn of vLLM's scheduler, whose work for each request would keep the GPU waiting."""
