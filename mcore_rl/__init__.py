"""SFT and GRPO for hybrid-attention models, on Megatron-Core, vLLM and Ray."""

__version__ = "0.1.0"
