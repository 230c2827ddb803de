"""This rank's parameters beside the bridge's rules: reading them in, and gathering them out under plain names."""

from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any

import torch
import torch.distributed as dist
from megatron.core import parallel_state

from mcore_rl.bridges.families.blocks import DRAFTER
from mcore_rl.bridges.lora import Lora
from mcore_rl.bridges.rules import Reader, Rule
from mcore_rl.bridges.source import Source
from mcore_rl.bridges.tensor_files import BUCKET_BYTES
from mcore_rl.distributed.collectives import from_all_ranks
from mcore_rl.distributed.world import current_device
from mcore_rl.model.build import global_parameters
from mcore_rl.trainer.memory.fp8_layers import Fp8Weight

EMBEDDING = "embedding.word_embeddings.weight"
NamedTensors = Iterator[tuple[str, torch.Tensor]]


@dataclass
class Shard:
    """One parameter on this rank."""

    rule: Rule
    weight: torch.nn.Parameter
    tp: dist.ProcessGroup
    first_expert: int
    is_copy: bool
    """The last stage's copy of the embedding: it is read like the original, and never written out."""
    rows: Any = None
    """Under FSDP, a DTensor with this rank's rows. `weight` then has values only while its layer runs."""
    fp8: Fp8Weight | None = None
    """Its values under `lora.base: fp8`. The same then holds for `weight`."""

    @property
    def stored(self) -> torch.Tensor:
        """The values that this rank keeps, flattened."""
        return (self.weight if self.rows is None else self.rows.detach().to_local()).data.view(-1)

    @property
    def span(self) -> slice:
        """Where those lie in the flattened weight."""
        if self.rows is None:
            return slice(0, self.weight.numel())
        mesh, count = self.rows.device_mesh, len(self.weight)
        start = min(count, mesh.get_local_rank() * -(-count // mesh.size())) * (self.weight.numel() // count)
        return slice(start, start + len(self.stored))

    def whole(self) -> torch.Tensor:
        """Under FSDP, all the DP and CP ranks that have this weight call this together."""
        if self.fp8:
            return self.fp8.whole()
        return self.weight.detach() if self.rows is None else self.rows.detach().to(self.weight.dtype).full_tensor()

    @property
    def parts(self) -> list[Rule]:
        """A rule for each expert held here, or the one rule."""
        experts = range(self.first_expert, self.first_expert + len(self.weight))
        return [self.rule.for_expert(expert) for expert in experts] if self.rule.experts else [self.rule]

    def read(self, reader: Reader) -> Iterator[tuple[int, torch.Tensor]]:
        """The values in blocks no larger than a bucket, each with its first element in the flattened weight."""
        start = 0
        for rule in self.parts:
            for block in rule.shard_blocks(reader, self.tp.rank(), self.tp.size(), BUCKET_BYTES // 4):
                yield start, block
                start += block.numel()

    def gather(self) -> NamedTensors:
        """Returns its tensors, whole. All ranks of its TP group call this together."""
        weight, ranks = self.whole(), self.tp.size() if self.rule.split else 1
        if ranks == 1:
            return assemble(self.rule, [weight], self.first_expert)
        shards = weight.new_empty(ranks, *weight.shape)
        dist.all_gather_single(shards.view(-1), weight.reshape(-1), group=self.tp)
        return assemble(self.rule, shards.unbind(), self.first_expert)


def copy_overlap(own: torch.Tensor, span: slice, values: torch.Tensor, start: int) -> None:
    """`own` is a `span` of a flattened weight, and takes its part of `values`, which begin at `start`."""
    first, last = max(start, span.start), min(start + values.numel(), span.stop)
    if first < last:
        own[first - span.start : last - span.start].copy_(values.reshape(-1)[first - start : last - start])


def assemble(rule: Rule, by_tp_rank: Sequence[torch.Tensor], first_expert: int) -> NamedTensors:
    if not rule.experts:
        yield from rule.assemble(by_tp_rank)
        return
    for expert, shards in enumerate(zip(*by_tp_rank, strict=True), first_expert):
        yield from rule.for_expert(expert).assemble(shards)


class Weights:
    """Built before DDP, which lays parameters out by dtype: it turns those that must stay precise into fp32."""

    def __init__(self, chunks: Sequence[Any], source: Source, added: Sequence[Rule] = ()) -> None:
        """`added` are the rules of tensors that the source does not have."""
        self.rules = {rule.parameter: rule for rule in (*source.rules, *added)}
        self.added = {rule.parameter for rule in added}
        self.shards = [
            self._match(name, weight, source) for chunk in chunks for name, weight in global_parameters(chunk)
        ]
        self._originals = {shard.rule.parameter: shard for shard in self.shards if not shard.is_copy}
        # For each parameter and first expert, a rank that holds each TP shard.
        self._holders: dict[str, dict[int, dict[int, int]]] = {name: {} for name in self.rules}
        self._forms: dict[str, tuple[torch.Size, torch.dtype]] = {}
        self._trained: set[str] = set()
        own = {
            name: (
                shard.first_expert,
                shard.tp.rank() if shard.rule.split else 0,
                shard.weight.shape,
                shard.weight.dtype,
                shard.weight.requires_grad,
            )
            for name, shard in self._originals.items()
        }
        for rank, held in enumerate(from_all_ranks(own)):
            for name, (first_expert, tp_rank, shape, dtype, trained) in held.items():
                self._holders[name].setdefault(first_expert, {}).setdefault(tp_rank, rank)
                self._forms[name] = (shape, dtype)
                self._trained |= {name} if trained else set()
        if unused := set(self.rules) - set(self._forms):
            raise RuntimeError(f"The bridge has rules for parameters that the model lacks: {sorted(unused)}")

    @property
    def trained(self) -> list[Shard]:
        return [shard for shard in self.shards if shard.weight.requires_grad]

    @property
    def trained_rules(self) -> list[Rule]:
        """Of all ranks."""
        return [rule for name, rule in self.rules.items() if name in self._trained]

    def own(self, rules: Sequence[Rule]) -> list[Shard]:
        """Returns this rank's shards of `rules`, in their order."""
        return [self._originals[rule.parameter] for rule in rules if rule.parameter in self._originals]

    def gather(self, rules: Sequence[Rule], lora: Lora | None, dtype: torch.dtype) -> NamedTensors:
        """Yields the tensors of this pipeline stage and its experts, whole, with the adapters merged in `dtype`.

        The ranks of a TP group run through it together, and under FSDP all ranks of the stage.
        """
        factors = dict(pair for shard in self.own(lora.rules if lora else ()) for pair in shard.gather())
        for shard in self.own(rules):
            for name, tensor in shard.gather():
                yield name, lora.merge(name, 0, tensor, factors, dtype) if lora else tensor

    def stream(
        self, fetch: Callable[[torch.Tensor], torch.Tensor] | None = None, rules: Sequence[Rule] | None = None
    ) -> NamedTensors:
        """Every tensor, or those of `rules`, on every rank, a parameter at a time. All ranks run through it together.

        `fetch` gives an fp32 tensor to send in place of a parameter, such as its master or its gradient.
        """
        for rule in self.rules.values() if rules is None else rules:
            for first_expert, by_tp_rank in self.shards_of(rule, fetch):
                yield from assemble(rule, by_tp_rank, first_expert)

    def shards_of(
        self, rule: Rule, fetch: Callable[[torch.Tensor], torch.Tensor] | None = None
    ) -> Iterator[tuple[int, list[torch.Tensor]]]:
        """As `stream`, but yields each EP rank's first expert, with its TP ranks' shards as they are."""
        shape, dtype = self._forms[name := rule.parameter]
        own = None
        if shard := self._originals.get(name):
            own = fetch(shard.weight) if fetch else shard.whole()
        for first_expert, holders in sorted(self._holders[name].items()):
            by_tp_rank = []
            for _, holder in sorted(holders.items()):
                if own is not None and holder == dist.get_rank():
                    by_tp_rank.append(own)
                else:
                    by_tp_rank.append(
                        torch.empty(shape, dtype=torch.float32 if fetch else dtype, device=current_device())
                    )
                if dist.get_world_size() > 1:
                    dist.broadcast(by_tp_rank[-1], holder)
            yield first_expert, by_tp_rank

    def _match(self, name: str, weight: torch.nn.Parameter, source: Source) -> Shard:
        is_copy = name == DRAFTER + EMBEDDING or (name == "output_layer.weight" and source.model.tied_head)
        rule = self.rules[EMBEDDING if is_copy else name]
        if rule.experts:
            tp = parallel_state.get_expert_tensor_parallel_group()
            first_expert = len(weight) * parallel_state.get_expert_model_parallel_rank()
        else:
            tp, first_expert = parallel_state.get_tensor_model_parallel_group(), 0
        if (shape := weight.shape[bool(rule.experts) :]) != rule.shard_shape(tp.size()):
            raise RuntimeError(f"{name} has shape {list(shape)}, but its rule gives {rule.shard_shape(tp.size())}.")
        if rule.precise and all(source.dtype(tensor) == torch.float32 for tensor in rule.shapes):
            weight.data = weight.data.float()
        return Shard(rule, weight, tp, first_expert, is_copy)
