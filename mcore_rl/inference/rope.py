"""Gives an engine the trainer's rotary tables.

Engines compute their own, and not always as transformers does: vLLM's differ for Qwen3.5 under linear and Llama 3
scaling, and for DeepSeek under those and YaRN's `attention_factor`. The mismatch would grow with the position.
"""

from typing import Any, NamedTuple

import torch

from mcore_rl.bridges.architecture import Architecture
from mcore_rl.model.rope import RotaryTables

ROWS_AT_ONCE = 2**15


class Rotation(NamedTuple):
    """Small enough to send to an engine's ranks."""

    frequencies: list[float]
    scale: float

    @classmethod
    def of(cls, model: Architecture) -> "Rotation":
        if model.is_gemma:  # Gemma has a table for each kind of layer, and no scaling
            return cls([], 1.0)
        tables = RotaryTables(model, torch.device("cpu"))
        return cls(tables.frequencies.tolist(), float(tables.scale))

    @torch.no_grad()
    def write_into(self, model: Any) -> None:
        """In place, since CUDA graphs hold the tables' addresses. A row has a position's cosines and then its sines."""
        if not self.frequencies or any(name.endswith("model.rotary_emb.inv_freq") for name, _ in model.named_buffers()):
            return  # no rotation, or transformers' own: vLLM serves Llama with transformers' modules
        tables = [table for name, table in model.named_buffers() if _is_of_text(name)]
        if not tables and any("rotary_emb" in name and "visual." not in name for name, _ in model.named_modules()):
            raise RuntimeError("The engine keeps its rotary tables where we do not find them.")
        for table in tables:
            frequencies = torch.tensor(self.frequencies, dtype=torch.float32, device=table.device)
            for positions in torch.arange(len(table), device=table.device).split(ROWS_AT_ONCE):
                angles = positions[:, None].float() * frequencies
                table[positions] = (torch.cat([angles.cos(), angles.sin()], 1) * self.scale).to(table.dtype)


def _is_of_text(buffer: str) -> bool:
    return buffer.endswith(".cos_sin_cache") and "visual." not in buffer
