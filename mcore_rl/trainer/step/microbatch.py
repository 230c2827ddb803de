"""From the samples of one pack to the tensors that the model takes."""

import math
from collections.abc import Callable, Sequence
from concurrent.futures import Future
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import parallel_state

from mcore_rl.bridges.architecture import Architecture
from mcore_rl.bridges.ngram_table import NgramTable
from mcore_rl.data.packing.packer import pack, spread
from mcore_rl.data.packing.prefixes import WORTHWHILE, Forest, Prefixes
from mcore_rl.data.sample import ImageSpan, Sample
from mcore_rl.distributed.collectives import reduced
from mcore_rl.kernels.segments import Segments, to_device
from mcore_rl.model.activations import stage_layers
from mcore_rl.model.pack import Balance, Pack
from mcore_rl.model.rope import Rotations
from mcore_rl.recipe import ParallelConfig, TrainConfig
from mcore_rl.trainer.step.flops import attention_ratio
from mcore_rl.utils.logs import log


@dataclass
class MicroBatch:
    tokens: torch.Tensor
    """[1, this CP rank's tokens]"""
    pack: Pack
    target_numbers: np.ndarray
    """The place of each of the pack's targets among all those of the batch."""
    own: slice | np.ndarray
    """Those of them that this CP rank predicts, from `positions` among its tokens."""
    positions: torch.Tensor
    targets: torch.Tensor
    images: list[ImageSpan]
    """With their starts in the whole pack."""
    saved: int = 0
    """The tokens that its samples have in common, and that it does not repeat."""
    offloads: bool = False
    """Whether the inputs of its recomputed layers wait on the host."""
    patches: list[Future[tuple[torch.Tensor, torch.Tensor]]] | None = None
    """The futures of this rank's images, from when their decoding begins until the tower has had them."""


def episode_numbers(samples: Sequence[Sample]) -> list[int]:
    """From 0, in the order in which they appear. A sample without an episode is one of its own."""
    numbers: dict[tuple[int | None, int], int] = {}
    keys = ((one.episode, index if one.episode is None else 0) for index, one in enumerate(samples))
    return [numbers.setdefault(key, len(numbers)) for key in keys]


@dataclass
class Planned:
    tokens: int
    build: Callable[[], MicroBatch]

    def __call__(self) -> MicroBatch:
        return self.build()


class Batcher:
    def __init__(
        self,
        model: Architecture,
        parallel: ParallelConfig,
        budget: int,
        padded: bool,
        device: torch.device,
        multiple: int = 1,
        train: TrainConfig | None = None,
    ) -> None:
        self.train = train or TrainConfig(share_prefixes=False)
        self.model, self.parallel, self.budget, self.padded, self.device = model, parallel, budget, padded, device
        pieces = parallel.cp // math.gcd(parallel.cp, model.attention.heads // parallel.tp)  # see `context.attend`
        self.multiple = multiple * parallel.cp * math.lcm(pieces, parallel.tp if parallel.sp else 1)
        self.ngram_tables: dict[int, NgramTable] = {}
        self.sees_whole_images = False
        self.rotary = Rotations(model, device)
        self.attention_ratio = attention_ratio(model)

    def __call__(
        self, samples: Sequence[Sample], token_weight: float, whole_episodes: bool, share: bool
    ) -> list[Planned]:
        """This rank's micro-batches of a batch that every rank holds whole or, with `share`, of its own share.

        `token_weight` is that of a token in a layer's load-balancing loss. Each micro-batch is built at its first call,
        so that the GPU can work on those before it meanwhile.
        """
        units: dict[int, list[int]] = {}
        for index, unit in enumerate(episode_numbers(samples) if whole_episodes else range(len(samples))):
            units.setdefault(unit, []).append(index)
        prefixes, ranks = self._prefixes(samples), 1 if share else self.parallel.dp or 1
        # The longest sample has to fit in any case, so shorter ones may share a prefix up to its length.
        total, room = int(prefixes.lengths.sum()), int(prefixes.lengths.max(initial=self.budget))
        bundles = prefixes.bundles(list(units.values()), min(room, total // ranks))
        packs = pack(
            [prefixes.size(bundle) for bundle in bundles],
            self.budget,
            ranks=ranks,
            multiple=self.parallel.pp if self.parallel.vpp > 1 else 1,
            fewest=2 * self.parallel.pp if self.parallel.vpp > 1 else 1,  # with just pp, the stages deadlock
            padded=self.padded,
            attention_ratio=self.attention_ratio,
        )[0 if share else parallel_state.get_data_parallel_rank()]
        if share:  # all ranks need as many, or expert parallelism hangs
            most = reduced(torch.tensor([len(packs)]), parallel_state.get_data_parallel_group(), op=dist.ReduceOp.MAX)
            packs = spread(packs, int(most))
        packs = [[index for number in numbers for index in bundles[number]] for numbers in packs]
        first_target = np.cumsum([0, *(sample.num_targets for sample in samples)])

        def build(members: list[int]) -> MicroBatch:
            own = [samples[index] for index in members]
            return self._build(own, prefixes.forest(members), first_target[members], token_weight)

        def size(members: list[int]) -> int:
            longest = max((len(samples[index]) for index in members), default=0)
            return longest * len(members) if self.padded else prefixes.size(members)

        return [Planned(size(members), cache(partial(build, members))) for members in packs]

    def empty(self) -> MicroBatch:
        """Returns a micro-batch of padding, which keeps a pipeline moving at almost no cost."""
        return self._build([], Prefixes([], None).forest([]), np.zeros(0, int), 0.0)

    def _prefixes(self, samples: Sequence[Sample]) -> Prefixes:
        wanted = self.train.share_prefixes
        found = Prefixes(samples, None if wanted is False else self.train.shortest_prefix)
        if found.saving and (wanted or found.saving >= WORTHWHILE):
            if not self.padded:
                return found
            _say_that_padding_cannot_share()
        return Prefixes(samples, None)

    def _build(self, samples: list[Sample], forest: Forest, firsts: np.ndarray, token_weight: float) -> MicroBatch:
        """`firsts` has the number of each sample's first target in the batch."""
        segments, leaves = self._segments(forest)
        paths = [segments.paths[leaf][: len(sample)] for sample, leaf in zip(samples, leaves, strict=True)]
        total = int(segments.host_bounds[-1])
        tokens, positions = np.zeros(total, np.int64), np.zeros((3, total), np.int64)
        predictors, targets, numbers = ([np.zeros(0, np.int64)] for _ in range(3))
        images: dict[int, ImageSpan] = {}
        has_grids = not self.model.is_gemma  # Gemma numbers an image's tokens like any others
        for sample, path, first in zip(samples, paths, firsts, strict=True):
            tokens[path], positions[:, path] = sample.tokens, sample.positions() if has_grids else np.arange(len(path))
            predictors.append(path[:-1][sample.loss_mask[1:]])
            targets.append(sample.tokens[sample.loss_mask] if sample.labels is None else sample.labels)
            numbers.append(first + np.arange(sample.num_targets))
            images |= {path[one.start]: replace(one, start=int(path[one.start])) for one in sample.images}

        if images and self.sees_whole_images:
            segments = replace(segments, images=tuple((one.start, one.start + one.size) for one in images.values()))
        angles, ngrams = self.rotary(to_device(positions, self.device)), self._ngrams(tokens, segments)
        balance = self._balance(segments, paths, token_weight) if token_weight else None
        routes = self._routes(samples, paths, total)
        chunk = total // self.parallel.cp
        start = chunk * parallel_state.get_context_parallel_rank()
        places = np.concatenate(predictors) - start
        own = slice(None) if self.parallel.cp == 1 else np.flatnonzero((places >= 0) & (places < chunk))
        return MicroBatch(
            tokens=to_device(tokens[None, start : start + chunk], self.device),
            pack=Pack(segments=segments, angles=angles, ngrams=ngrams, balance=balance, routes=routes),
            target_numbers=np.concatenate(numbers),
            own=own,
            positions=to_device(places[own], self.device),
            targets=to_device(np.concatenate(targets)[own], self.device),
            images=list(images.values()),
            saved=sum(map(len, samples)) - sum(forest.lengths),
        )

    def _ngrams(self, tokens: np.ndarray, segments: Segments) -> dict[int, torch.Tensor]:
        found, group = {}, parallel_state.get_context_parallel_group()
        group = parallel_state.get_tensor_and_context_parallel_group() if self.parallel.sp else group
        for layer, table in self.ngram_tables.items():
            if layer in stage_layers(self.parallel, parallel_state.get_pipeline_model_parallel_rank()):
                places = np.split(segments.history(table.sizes.longest - 1), group.size(), axis=1)[group.rank()]
                rows = table.look_up(np.where(places < 0, -1, tokens[places]))
                found[layer] = (rows.pin_memory() if self.device.type == "cuda" else rows).to(
                    self.device, non_blocking=True
                )
        return found

    def _balance(self, segments: Segments, paths: list[np.ndarray], token_weight: float) -> Balance:
        segment_of = np.arange(len(segments.lengths)).repeat(segments.lengths)
        token_weights = np.zeros(len(segment_of), np.float32)
        members = np.zeros((len(paths), len(segments.lengths)), np.float32)
        for row, path in zip(members, paths, strict=True):
            token_weights[path], row[segment_of[path]] = token_weight, 1
        return Balance(
            token_weights=to_device(token_weights, self.device),
            segment_of=to_device(segment_of, self.device),
            members=to_device(members, self.device),
        )

    def _routes(self, samples: list[Sample], paths: list[np.ndarray], total: int) -> torch.Tensor | None:
        given = [(one.routes, path) for one, path in zip(samples, paths, strict=True) if one.routes is not None]
        if not given:
            return None
        routes = np.full((total, *given[0][0].shape[1:]), -1, np.int16)
        for own, path in given:
            routes[path[: len(own)]] = own
        return to_device(routes, self.device)

    def _segments(self, forest: Forest) -> tuple[Segments, list[int]]:
        """With padding, which divides the tokens among the ranks and gives an empty micro-batch some to compute."""
        lengths, parents, leaves, multiple = forest.lengths, forest.parents, forest.leaves, self.multiple
        if self.padded and lengths:
            lengths = [max(lengths) + -max(lengths) % multiple] * len(lengths)
        elif padding := -sum(lengths) % multiple if lengths else multiple:
            roots = parents.count(-1)
            parents, leaves = ([number + (number >= roots) for number in numbers] for numbers in (parents, leaves))
            lengths, parents = [*lengths[:roots], padding, *lengths[roots:]], [-1, *parents]
        return Segments(tuple(lengths), self.device, self.padded, tuple(parents)), leaves


@cache
def _say_that_padding_cannot_share() -> None:
    log.info("Samples begin alike, but padded micro-batches cannot share a prefix: each sample computes its own.")
