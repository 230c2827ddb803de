"""Checkpoints in block FP8, as DeepSeek and Qwen publish them. They are read as bf16, a few rows at a time."""

import math
from pathlib import Path
from typing import Any

import torch

from mcore_rl.bridges.errors import BridgeError
from mcore_rl.bridges.tensor_files import FP8, Spec, TensorReader

KEY, SCALES = "quantization_config", "_scale_inv"


def block_size(config: dict[str, Any]) -> tuple[int, int] | None:
    """Returns the rows and columns that share a scale, or None if the model is not quantised. Refuses other kinds."""
    if not (settings := config.get(KEY) or config.get("text_config", {}).get(KEY)):
        return None
    match settings:
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if min(rows, columns) > 0:
            return rows, columns
    raise BridgeError(
        f"The model is quantised ({settings.get('quant_method', 'unknown method')}), and not in block FP8, so it "
        "cannot be trained. Start from its bfloat16 release."
    )


def unquantised(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the config of the model as it is read."""
    config = {name: value for name, value in config.items() if name != KEY}
    return config | ({"text_config": unquantised(config["text_config"])} if "text_config" in config else {})


class Dequantiser(TensorReader):
    """Its `specs` have bf16 in place of FP8, and no scales."""

    def __init__(self, files: TensorReader, block: tuple[int, int], folder: Path) -> None:
        super().__init__([])
        self._files, self._block = files, block
        quantised = {name: spec.shape for name, spec in files.specs.items() if spec.dtype == FP8}
        for name, shape in quantised.items():
            expected = (*shape[:-2], *(-(-size // step) for size, step in zip(shape[-2:], block, strict=False)))
            if len(shape) < 2 or (scales := files.specs.get(name + SCALES)) is None or scales.shape != expected:
                raise BridgeError(f"{folder}: {name} is in FP8, but has no {name}{SCALES} of shape {list(expected)}.")
        scale_names = {name + SCALES for name in quantised}
        self.specs = {name: spec for name, spec in files.specs.items() if name not in scale_names}
        self.specs |= {name: Spec("BF16", shape) for name, shape in quantised.items()}

    def read(self, name: str, start: int = 0, count: int | None = None) -> torch.Tensor:
        if self._files.specs[name].dtype != FP8:
            return self._files.read(name, start, count)
        shape, (tall, wide) = self.specs[name].shape, self._block
        (height, width), count = shape[-2:], math.prod(shape) if count is None else count
        rows = torch.arange(first := start // width, -(-(start + count) // width))
        values = self._files.read(name, first * width, len(rows) * width).view(-1, width).float()
        scales = self._files.read(name + SCALES).view(-1, -(-height // tall), -(-width // wide))
        values *= scales[rows // height, rows % height // tall].repeat_interleave(wide, dim=1)[:, :width]
        return values.bfloat16().flatten().narrow(0, start % width, count)
