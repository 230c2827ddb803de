"""Unsloth with LoRA of rank 16 in bf16, packed, without recomputation, and with FlashAttention 4.

It needs its own versions of some packages, in a folder that `--unsloth` of `benchmarks.train` names:

    uv pip install --no-deps --target FOLDER unsloth==2026.10.9 unsloth-zoo==2026.12.13 transformers==5.17.0 \\
        trl==1.15.0 peft==0.22.0 huggingface-hub==1.33.0 torchao==0.18.0 cut-cross-entropy tyro typeguard json5 \\
        nest-asyncio structlog lazy-importer importlib-metadata zipp bitsandbytes==0.51.0
"""

import os
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch

os.environ |= {"UNSLOTH_DISABLE_STATISTICS": "1", "HF_HUB_OFFLINE": "1", "UNSLOTH_EXPERIMENTAL_HYBRID_PACKING": "1"}
os.environ["UNSLOTH_COMPILE_LOCATION"] = f"{Path.home()}/.cache/unsloth_compiled"
from unsloth import FastModel  # before transformers, which it patches
from unsloth.utils.packing import patch_hybrid_linear_attention_varlen

from benchmarks.liger import Liger
from benchmarks.workload import device
from mcore_rl.toy.tokenizer import write_tokenizer


class Unsloth(Liger):
    def __init__(self, folder: Path, config: dict[str, Any], options: Namespace) -> None:
        """It takes a model only from files."""
        self._build(config, options)
        self.model.save_pretrained(folder)
        write_tokenizer(folder)
        del self.model
        settings = {"load_in_4bit": False, "dtype": torch.bfloat16, "use_gradient_checkpointing": False}
        model, _ = FastModel.from_pretrained(str(folder), max_seq_length=self.pack, **settings)
        self.model = FastModel.get_peft_model(model, r=16, lora_alpha=32, use_gradient_checkpointing=False).train()
        model.config._attn_implementation = self.attention
        if not patch_hybrid_linear_attention_varlen(self.model) and device() == "cuda":
            raise RuntimeError("Unsloth does not pack this model.")

    def _loss(self, tokens: torch.Tensor, **inputs: Any) -> torch.Tensor:
        lengths = self._bounds.diff()
        return self.model(input_ids=tokens, labels=tokens, packed_seq_lengths=lengths, **inputs).loss
