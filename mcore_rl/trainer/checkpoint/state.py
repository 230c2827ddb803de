"""What each rank puts into a training checkpoint, and loading one on any layout."""

import json
from collections.abc import Iterable, Iterator, Mapping
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from mcore_rl.bridges.atomic import flush
from mcore_rl.bridges.families.blocks import DRAFTER, VALUE_HEAD
from mcore_rl.bridges.formats import open_model
from mcore_rl.bridges.formats.hugging_face import stored_as
from mcore_rl.bridges.fp8_base import Fp8Base
from mcore_rl.bridges.locate import COMPANION, read_json
from mcore_rl.bridges.lora import BASE, CONFIG, Lora
from mcore_rl.bridges.ownership import MANIFEST, Record, describe_file, files_in
from mcore_rl.bridges.pieces import Piece, pieces_of
from mcore_rl.bridges.rules import Reader, plain_shapes
from mcore_rl.bridges.source import MTP, VISION, Source
from mcore_rl.bridges.training_format import EXTENDED, IN_PIECES, STATES, VERSION, Checkpoint, State, TrainingSource
from mcore_rl.distributed.collectives import from_rank
from mcore_rl.errors import UserError
from mcore_rl.trainer.checkpoint.saving import Job, write_pieces
from mcore_rl.trainer.optim.optimizer import Optimizer
from mcore_rl.trainer.weights import Shard, Weights, copy_overlap

PIECE_BYTES = 64 << 20


def own_pieces(shard: Shard, optimizer: Optimizer) -> Iterator[tuple[slice, Piece]]:
    """The pieces of tensors whose state this rank holds for the shard, each with its place in the rank's span."""
    span = optimizer.span(shard.weight)
    return pieces_of(shard.parts if span.stop else [], shard.tp.rank(), shard.tp.size(), span, PIECE_BYTES // 4)


def written_here(shard: Shard) -> bool:
    """Of the TP ranks that all hold the same tensor, the first writes it."""
    return not shard.is_copy and (shard.rule.split is not None or shard.tp.rank() == 0)


class Contents:
    """This rank's part of every checkpoint."""

    def __init__(
        self, weights: Weights, optimizer: Optimizer, source: Source, dtype: torch.dtype, lora: Lora | None
    ) -> None:
        self._weights, self._optimizer, self._source, self._dtype, self._lora = weights, optimizer, source, dtype, lora

    def jobs(self, copies: Mapping[torch.Tensor, torch.Tensor]) -> list[Job]:
        """They read the optimizer's tensors themselves, unless these have `copies`."""
        values = {key: copies.get(tensor, tensor).data for key, tensor in self._optimizer.state().items()}

        def pieces(state: State) -> list[tuple[Piece, torch.Tensor]]:
            return [(piece, values[weight, state][place]) for weight, place, piece in self._pieces]

        name = f"rank-{dist.get_rank():05}.safetensors"
        jobs: list[Job] = [partial(write_pieces, f"{state}/{name}", partial(pieces, state)) for state in STATES]
        return [*jobs, self._write_companion] if dist.get_rank() == 0 and not self._lora else jobs

    def manifest(self, progress: dict[str, Any]) -> dict[str, Any]:
        """The version is the oldest that can hold the checkpoint. Only rank 0's manifest is complete."""
        lora, source = self._lora, self._source
        extended = lora or any(name.startswith((DRAFTER, VALUE_HEAD)) for name in self._weights.rules)
        version = IN_PIECES if dist.get_world_size() > 1 else EXTENDED if extended else VERSION
        manifest: dict[str, Any] = {"version": version, "optimizer_steps": self._optimizer.steps}
        if lora and dist.get_rank() == 0:
            manifest |= {"lora": _identity(lora, source), "base_checksum": source.checksum, "alpha": lora.alpha}
        return manifest | {"progress": json.loads(json.dumps(progress))}  # the caller may go on changing its own

    @cached_property
    def _pieces(self) -> list[tuple[torch.Tensor, slice, Piece]]:
        shards = filter(written_here, self._weights.trained)
        return [(shard.weight, *found) for shard in shards for found in own_pieces(shard, self._optimizer)]

    def _write_companion(self, folder: Path) -> Record:
        self._source.write_companion(folder, stored_as(self._source, self._dtype))
        names = [f"{COMPANION}/{name}" for name in files_in(folder / COMPANION)]
        for name in names:
            flush(folder / name)
        return {name: describe_file(folder / name) for name in names}


def load_checkpoint(
    folder: Path, weights: Weights, optimizer: Optimizer, source: Source, lora: Lora | None
) -> dict[str, Any]:
    """Returns its progress."""
    saved, expected = Checkpoint(folder), plain_shapes(weights.trained_rules)
    if (found := saved.manifest.get("lora")) != from_rank(
        _identity(lora, source) if lora and dist.get_rank() == 0 else None
    ):
        kind = f"adapters of {found['adapters']}" if found else "a whole model"
        raise UserError(f"{folder} holds {kind}. Resume it with the same lora keys and the same model.path.")
    if "base_checksum" in saved.manifest:  # release 0.1.0 wrote none
        changed = dist.get_rank() == 0 and saved.manifest["base_checksum"] != source.checksum
        if from_rank(changed):
            raise UserError(f"{folder} holds adapters for other weights than those in {source.folder}. Set model.path.")
    if not lora and TrainingSource(folder).model != source.model:
        raise UserError(f"The checkpoint {folder} holds another architecture than {source.folder}.")
    for key, prefix in (("train.vision_tower", VISION), ("train.mtp_loss", MTP), ("algorithm.advantage", VALUE_HEAD)):
        if saved.has(prefix) != any(name.startswith(prefix) for name in expected):
            raise UserError(f"{key} is not what it was when {folder} was saved.")
    if saved.shapes != expected:
        raise UserError(f"The checkpoint {folder} holds other tensors than those that this run trains.")
    saved.verify(dist.get_rank(), dist.get_world_size())
    fill(weights.trained, saved.read, optimizer)
    for shard in weights.trained:
        for place, piece in own_pieces(shard, optimizer):
            for state in STATES[1:]:
                optimizer.own(shard.weight, state)[place] = saved.read_piece(piece, state).view(-1)
    optimizer.steps = saved.manifest["optimizer_steps"]
    return saved.manifest["progress"]


def load_frozen(folder: Path, weights: Weights, source: Source, lora: Lora | None) -> dict[str, Any]:
    """Returns a training checkpoint's progress, or else nothing."""
    manifest = read_json(folder / MANIFEST) if (folder / MANIFEST).exists() else {}
    if "lora" in manifest or (folder / CONFIG).exists():
        given = Lora.open(source.rules, folder)
        if not lora or (given.description, given.alpha, given.base) != (lora.description, lora.alpha, lora.base):
            kind = f"{given.description}, for a base in {given.base}"
            raise UserError(f"{folder} holds adapters of {kind}. Make the Trainer with such lora keys.")
        factors = {rule.parameter for rule in lora.rules}
        fill([shard for shard in weights.shards if shard.rule.parameter in factors], given.initial, None)
    elif (model := open_model(folder)).model != source.model:
        raise UserError(f"{folder} holds another architecture than {source.folder}.")
    else:
        load_weights(model, weights, None)
    return manifest.get("progress", {})


def load_weights(source: Source, weights: Weights, optimizer: Optimizer | None, frozen_only: bool = False) -> None:
    """Fill the weights that the source has."""
    shards = [shard for shard in weights.shards if shard.rule.parameter not in weights.added]
    if shards := [shard for shard in shards if not (frozen_only and shard.weight.requires_grad)]:
        source.verify(dist.get_rank(), dist.get_world_size())
        fill([shard for shard in shards if not shard.fp8], source.rows, optimizer)
    if quantised := [(shard, shard.fp8) for shard in shards if shard.fp8]:
        base = Fp8Base(source)
        for shard, fp8 in quantised:
            fp8.load(base, shard.parts, shard.tp.rank(), shard.tp.size())


def fill(shards: Iterable[Shard], read: Reader, optimizer: Optimizer | None) -> None:
    """Fills the weights and their fp32 master weights, which take the full precision of what is read."""
    for shard in shards:
        stored, span = shard.stored, shard.span
        for start, block in shard.read(read):
            copy_overlap(stored, span, block, start)
            if optimizer:
                optimizer.assign(shard.weight, "master", block, start)


def _identity(lora: Lora, source: Source) -> dict[str, str]:
    return {"adapters": lora.description, "base": source.fingerprint()} | ({BASE: "fp8"} if lora.base == "fp8" else {})
