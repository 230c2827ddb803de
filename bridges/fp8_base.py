"""The base of `lora.base: fp8`: a model whose layers' matrices are rounded to FP8, in blocks that share a scale.

The rounding goes by Hugging Face's tensors, so the trainer on any layout, the engines and an export have the same base.
"""

import math
from collections.abc import Iterable, Iterator, Sequence
from functools import cached_property
from itertools import batched
from typing import NamedTuple

import torch
import torch.nn.functional as F

from mcore_rl.bridges.naming import Place
from mcore_rl.bridges.rules import Reader, Rule, plain_shapes
from mcore_rl.bridges.source import Source
from mcore_rl.bridges.tensor_files import in_threads

BLOCK = 128
SMALLEST_GROUP = 16
"""The inner size of the smallest product that tensor cores make."""
GATES = (".in_proj_a.weight", ".in_proj_b.weight", ".in_proj_ba.weight", ".b_proj.weight")
"""The delta rule's, which are tiny, and whose errors add up along a sequence."""
EXPONENT = 0x7F800000
AT_ONCE = 1 << 24
"""About so many values are rounded together."""


class Fp8Rows(NamedTuple):
    """The same rows of several tensors."""

    values: torch.Tensor
    """[tensors, rows, columns]"""
    scales: torch.Tensor
    """[tensors, rows, blocks], in fp32."""
    block_width: int

    def scales_at(self, start: int, stop: int, step: int = 1) -> torch.Tensor:
        """Those of these columns."""
        return self.scales[:, :, torch.arange(start, stop, step, device=self.scales.device) // self.block_width]


class Fp8Base:
    """A model that is published in block FP8 keeps its own values and scales, and what it has left in bf16."""

    def __init__(self, source: Source) -> None:
        self._source, shapes = source, plain_shapes(matrices(source.rules))
        stored = {name for name in shapes if source.block_fp8 and source.block_fp8.is_in_fp8(self._place(name).stored)}
        self._published = source.block_fp8 if stored else None
        self._shapes = {name: shapes[name] for name in stored or (one for one in shapes if not one.endswith(GATES))}

    @property
    def parameters(self) -> frozenset[str]:
        """Megatron's names of those that have rows in FP8."""
        rules = matrices(self._source.rules)
        return frozenset(rule.parameter for rule in rules if self._shapes.keys() & rule.for_expert(0).shapes.keys())

    @property
    def block_width(self) -> int:
        return self._published.block[1] if self._published else BLOCK

    @cached_property
    def experts(self) -> frozenset[str]:
        """The tensors of the routed experts, if all are in FP8. gpt-oss's are left out, as they lie transposed."""
        names, moe = plain_shapes([one for one in matrices(self._source.rules) if one.experts]), self._source.model.moe
        return frozenset(names if moe and not moe.clamped and names.keys() <= self._shapes.keys() else ())

    def expert_group(self, ranks: int) -> int:
        """How many of a row's values surely share a scale where `ranks` divide each expert, or 0 if too few do."""
        model = self._source.model
        if not (model.moe and self.experts):
            return 0
        group = math.gcd(BLOCK, self.block_width, model.moe.latent or model.hidden_size, model.mlp_width // ranks)
        return group if group >= SMALLEST_GROUP else 0

    def rows(self, name: str, start: int, stop: int) -> torch.Tensor:
        """As `Source.rows`, with the values that the base has."""
        if self._published or not self.has(name):
            return self._source.rows(name, start, stop)
        rows = self.quantised([name], start, stop)
        return (rows.values.float() * rows.scales_at(0, rows.values.shape[2]))[0].to(self._source.dtype(name))

    def has(self, name: str) -> bool:
        """Otherwise the tensor stays as it is."""
        return name in self._shapes

    def quantised(self, names: Sequence[str], start: int, stop: int, device: torch.device | str = "cpu") -> Fp8Rows:
        """For tensors of one shape. One expert at a time, launching the kernels would take longer than reading."""
        height, width = self._shapes[names[0]]
        if self._published:
            firsts = ((place.stored, place.start // width) for place in map(self._place, names))
            stored = (self._published.stored(name, first + start, first + stop) for name, first in firsts)
            moved = ((values.view(torch.uint8).to(device), scales.to(device)) for values, scales in stored)
            values, scales = map(torch.stack, zip(*moved, strict=True))
            return Fp8Rows(values.view(torch.float8_e4m3fn), scales, self.block_width)
        first, last = start - start % BLOCK, min(stop - stop % -BLOCK, height)
        read = in_threads(lambda name: self._source.read(name, first, last), names, self._source.most_readers)
        whole = torch.stack([one.to(device, non_blocking=True) for one in read])
        own = slice(start - first, stop - first)
        rows = Fp8Rows(whole[:, own], _scales(whole)[:, own], BLOCK)
        scales = rows.scales_at(0, width)
        return rows._replace(values=(rows.values.float() / scales.where(scales != 0, 1)).to(torch.float8_e4m3fn))

    def _place(self, name: str) -> Place:
        return self._source.naming.places[name][0]


def base_reader(source: Source, base: str) -> Reader:
    """`base` is a value of `lora.base`."""
    return Fp8Base(source).rows if base == "fp8" else source.rows


def in_batches[T](tensors: Iterable[T], size: int) -> Iterator[list[T]]:
    """Those to round together, of tensors that have `size` values each."""
    return map(list, batched(tensors, max(1, AT_ONCE // size)))


def matrices(rules: Sequence[Rule]) -> list[Rule]:
    """The layers' projections and experts. Routers, the embedding and the head are not among them."""
    in_layers = (rule for rule in rules if rule.parameter.startswith("decoder.") and rule.split and not rule.precise)
    return [rule for rule in in_layers if len(rule.shard_shape(1)) == 2]


def _scales(rows: torch.Tensor) -> torch.Tensor:
    """Powers of 2, which bring a block's largest value to between 128 and 256. So the base is exact in bf16."""
    _, height, width = rows.shape
    blocks = F.pad(rows.abs(), (0, -width % BLOCK, 0, -height % BLOCK)).unflatten(2, (-1, BLOCK)).amax(3)
    largest = blocks.unflatten(1, (-1, BLOCK)).amax(2).float()
    scales = (largest.view(torch.int32) & EXPONENT).view(torch.float32) / 128
    return scales.repeat_interleave(BLOCK, dim=1)[:, :height]
