"""From the samples of one pack to the tensors that the model takes."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np
import torch
from megatron.core import parallel_state

from mcore_rl.bridges.architecture import Architecture
from mcore_rl.data.packer import pack
from mcore_rl.data.sample import Picture, Sample
from mcore_rl.kernels.segments import Segments, to_device
from mcore_rl.model.pack import Balance, Pack
from mcore_rl.model.rope import RotaryTables
from mcore_rl.recipe import ParallelConfig


@dataclass
class MicroBatch:
    tokens: torch.Tensor
    """[1, this CP rank's tokens]"""
    pack: Pack
    target_numbers: np.ndarray
    """The place of each of the pack's targets among all those of the batch."""
    own: slice
    """The run of them that this CP rank predicts, from `positions` among its tokens."""
    positions: torch.Tensor
    targets: torch.Tensor
    pictures: list[Picture]
    """With their starts in the whole pack."""


def episode_numbers(samples: Sequence[Sample]) -> list[int]:
    """From 0, in the order in which they appear. A sample without an episode is one of its own."""
    numbers: dict[tuple[int | None, int], int] = {}
    keys = ((one.episode, index if one.episode is None else 0) for index, one in enumerate(samples))
    return [numbers.setdefault(key, len(numbers)) for key in keys]


class Batcher:
    def __init__(
        self,
        model: Architecture,
        parallel: ParallelConfig,
        budget: int,
        padded: bool,
        device: torch.device,
        multiple: int = 1,
    ) -> None:
        self.model, self.parallel, self.budget, self.padded, self.device = model, parallel, budget, padded, device
        self.multiple = multiple * parallel.cp * (parallel.tp if parallel.sp else 1)
        self.rotary = RotaryTables(model, device)
        quadratic = (model.flops([2]) - 2 * model.flops([1])) / 2
        self.attention_share = quadratic / (model.flops([1]) - quadratic)

    def __call__(
        self, samples: Sequence[Sample], balance_weight: float = 0.0, whole_episodes: bool = False
    ) -> list[MicroBatch]:
        """This rank's micro-batches of a batch that every rank holds whole."""
        lengths = [len(sample) for sample in samples]
        units: dict[int, list[int]] = {}
        for index, unit in enumerate(episode_numbers(samples) if whole_episodes else range(len(samples))):
            units.setdefault(unit, []).append(index)
        packs = pack(
            [sum(lengths[index] for index in unit) for unit in units.values()],
            self.budget,
            ranks=self.parallel.dp or 1,
            multiple=self.parallel.pp if self.parallel.vpp > 1 else 1,
            fewest=2 * self.parallel.pp if self.parallel.vpp > 1 else 1,  # with just pp, the stages deadlock
            padded=self.padded,
            attention_share=self.attention_share,
        )[parallel_state.get_data_parallel_rank()]
        packs = [[index for unit in members for index in units[unit]] for members in packs]
        first_target = np.cumsum([0, *(sample.num_targets for sample in samples)])
        token_weight = balance_weight / (len(self.model.mixers) * max(1, sum(lengths)))
        return [self._build([samples[i] for i in members], first_target[members], token_weight) for members in packs]

    def _build(self, samples: list[Sample], first_targets: np.ndarray, token_weight: float) -> MicroBatch:
        segments = self._segments([len(sample) for sample in samples])
        total = int(segments.host_bounds[-1])
        tokens, is_target, is_real = np.zeros(total, np.int64), np.zeros(total, bool), np.zeros(total, bool)
        numbers, pictures = [np.zeros(0, np.int64)], []
        positions = np.tile(segments.host_offsets, (3, 1))
        for sample, start, first in zip(samples, segments.host_bounds, first_targets, strict=False):
            span = slice(start, start + len(sample))
            tokens[span], is_target[span], is_real[span] = sample.tokens, sample.loss_mask, True
            numbers.append(first + np.arange(sample.num_targets))
            if sample.images:
                positions[:, span] = sample.positions()
                pictures += [replace(one, start=int(start + one.start)) for one in sample.images]

        balance = None
        if token_weight:
            segment_of = np.arange(len(segments.lengths)).repeat(segments.lengths)
            balance = Balance(
                token_weights=to_device((is_real * token_weight).astype(np.float32), self.device),
                segment_of=to_device(segment_of, self.device),
            )
        cos, sin = self.rotary(to_device(positions, self.device))

        share = total // self.parallel.cp
        start = share * parallel_state.get_context_parallel_rank()
        predictors = np.flatnonzero(is_target) - 1
        own = slice(*np.searchsorted(predictors, [start, start + share]))
        return MicroBatch(
            tokens=to_device(tokens[None, start : start + share], self.device),
            pack=Pack(segments=segments, cos=cos, sin=sin, balance=balance, routes=self._routes(samples, segments)),
            target_numbers=np.concatenate(numbers),
            own=own,
            positions=to_device(predictors[own] - start, self.device),
            targets=to_device(tokens[predictors[own] + 1], self.device),
            pictures=pictures,
        )

    def _routes(self, samples: list[Sample], segments: Segments) -> torch.Tensor | None:
        given = [
            (one.routes, at) for one, at in zip(samples, segments.host_bounds, strict=False) if one.routes is not None
        ]
        if not given:
            return None
        routes = np.full((segments.host_bounds[-1], *given[0][0].shape[1:]), -1, np.int16)
        for own, start in given:
            routes[start : start + len(own)] = own
        return to_device(routes, self.device)

    def _segments(self, lengths: list[int]) -> Segments:
        """Padding makes the tokens divide among the ranks, and gives an empty micro-batch something to compute."""
        multiple = self.multiple
        if not lengths:
            lengths = [multiple]
        elif self.padded:
            lengths = [max(lengths) + -max(lengths) % multiple] * len(lengths)
        elif padding := -sum(lengths) % multiple:
            lengths = [*lengths, padding]
        return Segments(tuple(lengths), self.device, self.padded)
