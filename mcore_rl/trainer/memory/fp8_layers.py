"""`lora.base: fp8` in the trainer. A layer's matrices lie in FP8, and have their usual form only while it runs.

That form lives in the parameters' own storages, which are otherwise empty, so the layers and kernels are unchanged.
"""

import math
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any

import torch

from mcore_rl.bridges.fp8_base import AT_ONCE, Fp8Base, in_batches
from mcore_rl.bridges.rules import Rows, Rule
from mcore_rl.kernels.compiled import dequantise
from mcore_rl.model.build import stacks_of


class Fp8Weight:
    """One parameter of this rank, as rows: those of its experts lie one below the other."""

    def __init__(self, weight: torch.Tensor) -> None:
        self.weight = weight
        # Not a view, whose base would keep the GPU's memory through an offload.
        self._values = weight.new_zeros(weight.shape[:-1].numel(), weight.shape[-1], dtype=torch.uint8)

    def load(self, base: Fp8Base, parts: Sequence[Rule], rank: int, ranks: int) -> None:
        """`rank` and `ranks` are those of TP."""
        (height, width), device = self._values.shape, self._values.device
        left = rank * width if parts[0].split == "columns" else 0
        step = math.gcd(base.block_width, width)  # so many of this rank's columns surely lie in one block
        self._scales = torch.zeros(height, width // step, device=device)
        self._exact: list[tuple[slice, torch.Tensor]] = []
        values, scales = (one.unflatten(0, (len(parts), -1)) for one in self.stored)
        end = 0
        for pieces in zip(*(_pieces(rule, rank, ranks) for rule in parts), strict=True):  # the same of each expert
            _, shape, start, stop = pieces[0]
            place, end = slice(end, end + stop - start), end + stop - start
            rounded = [expert for expert, piece in enumerate(pieces) if base.has(piece.name)]
            for experts in in_batches(rounded, (stop - start) * shape[1]):
                rows = base.quantised([pieces[expert].name for expert in experts], start, stop, device)
                values[experts, place] = rows.values.view(torch.uint8)[:, :, left : left + width]
                scales[experts, place] = rows.scales_at(left, left + width, step)
            for expert, piece in enumerate(pieces):
                if not base.has(piece.name):
                    own, top = base.rows(piece.name, start, stop)[:, left : left + width], expert * values.shape[1]
                    self._exact.append((slice(top + place.start, top + place.stop), own.to(self.weight, copy=True)))

    @property
    def stored(self) -> tuple[torch.Tensor, torch.Tensor]:
        """They lie on the host while the trainer is offloaded."""
        return self._values, self._scales

    def write_into(self, out: torch.Tensor) -> torch.Tensor:
        groups, (values, scales) = self._scales.numel(), (one.to(out.device, non_blocking=True) for one in self.stored)
        dequantise(out.view(groups, -1), values.view(groups, -1), scales.view(groups, 1))
        for place, rows in self._exact:
            out.flatten(0, -2)[place] = rows
        return out

    def whole(self) -> torch.Tensor:
        return self.write_into(self.weight.new_empty(self.weight.shape))


class Fp8Layers:
    """One layer at a time has its weights: from the start of its forward or backward pass, to that of another's."""

    def __init__(self, chunks: Sequence[Any], weights: Sequence[Fp8Weight]) -> None:
        self._running: list[Fp8Weight] = []
        self.largest_bytes = 0
        for layer in (layer for stack in stacks_of(chunks) for layer in stack.layers):
            parameters = set(layer.parameters())
            if own := [one for one in weights if one.weight in parameters]:
                layer.forward = partial(self._forward, own, layer.forward)
                self.largest_bytes = max(self.largest_bytes, sum(one.weight.nbytes for one in own))

    def release(self) -> None:
        for one in self._running:
            one.weight.untyped_storage().resize_(0)
        self._running = []

    def _forward(self, own: list[Fp8Weight], forward: Callable[..., Any], *inputs: Any, **options: Any) -> Any:
        self._begin(own)
        outputs = forward(*inputs, **options)
        if outputs[0].requires_grad:
            outputs[0].register_hook(lambda _: self._begin(own))
        return outputs

    def _begin(self, own: list[Fp8Weight]) -> None:
        if own is not self._running:
            self.release()
            for one in own:
                one.weight.untyped_storage().resize_(one.weight.nbytes)
                one.write_into(one.weight.data)  # through `data`, autograd does not take it for a change
            self._running = own


def _pieces(rule: Rule, rank: int, ranks: int) -> Iterator[Rows]:
    for rows in rule.rows_of(rank, ranks):
        most = max(1, AT_ONCE // rows.shape[1])
        yield from (rows.cut(first, min(most, rows.size - first)) for first in range(0, rows.size, most))
