"""Quantised checkpoints, which are read as bf16, a few rows at a time: block FP8, and gpt-oss's MXFP4."""

import math
from collections.abc import Callable
from functools import partial
from pathlib import Path
from typing import Any

import torch

from mcore_rl.bridges.errors import BridgeError
from mcore_rl.bridges.tensor_files import BYTES, FP8, Spec, TensorReader

KEY, SCALES = "quantization_config", "_scale_inv"
FP4 = (0.0, 0.5, 1.0, 1.5, 2.0, 3.0, 4.0, 6.0)
FP4_GROUP = 32


def dequantiser_of(config: dict[str, Any]) -> Callable[[TensorReader, Path], TensorReader] | None:
    """Returns what reads the model's files as bf16, or None if the model is not quantised. Refuses other kinds."""
    if not (settings := config.get(KEY) or config.get("text_config", {}).get(KEY)):
        return None
    match settings:
        case {"quant_method": "fp8", "weight_block_size": [int(rows), int(columns)]} if min(rows, columns) > 0:
            return partial(BlockFp8, (rows, columns))
        case {"quant_method": "mxfp4"} if config.get("model_type") == "gpt_oss":
            return Mxfp4
    raise BridgeError(
        f"The model is quantised ({settings.get('quant_method', 'unknown method')}), and neither in block FP8 nor as "
        "gpt-oss is, so it cannot be trained. Start from its bfloat16 release."
    )


def unquantised(config: dict[str, Any]) -> dict[str, Any]:
    """Returns the config of the model as it is read."""
    config = {name: value for name, value in config.items() if name != KEY}
    return config | ({"text_config": unquantised(config["text_config"])} if "text_config" in config else {})


class BlockFp8(TensorReader):
    """Its `specs` have bf16 in place of FP8, and no scales."""

    def __init__(self, block: tuple[int, int], files: TensorReader, folder: Path) -> None:
        """`block` has the rows and columns that share a scale."""
        super().__init__([])
        self._files, self.block = files, block
        quantised = {name: spec.shape for name, spec in files.specs.items() if spec.dtype == FP8}
        for name, shape in quantised.items():
            expected = (*shape[:-2], *(-(-size // step) for size, step in zip(shape[-2:], block, strict=False)))
            if len(shape) < 2 or (scales := files.specs.get(name + SCALES)) is None or scales.shape != expected:
                raise BridgeError(f"{folder}: {name} is in FP8, but has no {name}{SCALES} of shape {list(expected)}.")
        scale_names = {name + SCALES for name in quantised}
        self.specs = {name: spec for name, spec in files.specs.items() if name not in scale_names}
        self.specs |= {name: Spec("BF16", shape) for name, shape in quantised.items()}

    def is_in_fp8(self, name: str) -> bool:
        return name in self._files.specs and self._files.specs[name].dtype == FP8

    def mapped(self, name: str) -> torch.Tensor:
        if not self.is_in_fp8(name):
            return self._files.mapped(name)
        return self.read(name).view(self.specs[name].shape)

    def read(self, name: str, start: int = 0, count: int | None = None) -> torch.Tensor:
        if not self.is_in_fp8(name):
            return self._files.read(name, start, count)
        shape = self.specs[name].shape
        width, count = shape[-1], math.prod(shape) if count is None else count
        first, last = start // width, -(-(start + count) // width)
        values, scales = self.stored(name, first, last)
        products = values.float().mul_(scales.repeat_interleave(self.block[1], dim=1)[:, :width])
        return products.bfloat16().flatten().narrow(0, start % width, count)

    def stored(self, name: str, first: int, last: int) -> tuple[torch.Tensor, torch.Tensor]:
        """Those rows, and the scales of each one's blocks. A stack of experts has its rows one below the other."""
        (height, width), (tall, wide), rows = self.specs[name].shape[-2:], self.block, torch.arange(first, last)
        scales = self._files.read(name + SCALES).view(-1, -(-height // tall), -(-width // wide)).float()
        values = self._files.read(name, first * width, (last - first) * width).view(-1, width)
        return values, scales[rows // height, rows % height // tall]


class Mxfp4(TensorReader):
    """Experts [E, in, out] are stored as `_blocks` [E, out, in / 32, 16] of 4-bit pairs, with a power of 2 for each."""

    def __init__(self, files: TensorReader, folder: Path) -> None:
        super().__init__([])
        self._files, self.specs = files, dict(files.specs)
        for name in [name.removesuffix("_blocks") for name in files.specs if name.endswith("_blocks")]:
            blocks, scales = self.specs.pop(f"{name}_blocks"), self.specs.pop(f"{name}_scales", None)
            if scales is None or len(scales.shape) != 3 or blocks != Spec(BYTES, (*scales.shape, FP4_GROUP // 2)):
                raise BridgeError(f"{folder}: {name}_blocks is in MXFP4, but has no {name}_scales that fit it.")
            experts, outputs, groups = scales.shape
            self.specs[name] = Spec("BF16", (experts, groups * FP4_GROUP, outputs))

    def read(self, name: str, start: int = 0, count: int | None = None) -> torch.Tensor:
        if name in self._files.specs:
            return self._files.read(name, start, count)
        experts, inputs, outputs = self.specs[name].shape
        count, size, groups = (
            experts * inputs * outputs if count is None else count,
            FP4_GROUP * outputs,
            inputs // FP4_GROUP,
        )
        first, last, parts = start // size, -(-(start + count) // size), []
        table = torch.tensor([*FP4, *(-value for value in FP4)], dtype=torch.bfloat16)
        for expert in range(first // groups, -(-last // groups)):
            own, each = slice(max(0, first - expert * groups), last - expert * groups), outputs * groups
            pairs = self._files.read(f"{name}_blocks", expert * each * 16, each * 16).view(outputs, groups, 16)[:, own]
            powers = self._files.read(f"{name}_scales", expert * each, each).view(outputs, groups, 1)[:, own]
            values = table[torch.stack([pairs & 15, pairs >> 4], dim=-1).int()].flatten(2)
            parts.append((values * (powers.float() - 127).exp2()).bfloat16().flatten(1).T.flatten())
        return torch.cat(parts).narrow(0, start % size, count)
