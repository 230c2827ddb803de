"""Saving and loading the training checkpoint. Every rank writes whole tensors, a share of them each."""

import shutil
from collections.abc import Iterable
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from mcore_rl.bridges.atomic import flush, publish, staging_path
from mcore_rl.bridges.export import stored_as
from mcore_rl.bridges.families.blocks import DRAFTER, VALUE_HEAD
from mcore_rl.bridges.locate import COMPANION, write_json
from mcore_rl.bridges.lora import Lora
from mcore_rl.bridges.rules import Reader, plain_shapes
from mcore_rl.bridges.source import MTP, VISION, Source
from mcore_rl.bridges.tensor_files import Spec, TensorWriter
from mcore_rl.bridges.training_format import (
    EXTENDED,
    MANIFEST,
    STATES,
    VERSION,
    Checkpoint,
    State,
    TrainingSource,
    describe_file,
)
from mcore_rl.distributed.world import from_all_ranks
from mcore_rl.errors import RunError, UserError
from mcore_rl.trainer.optimizer import Optimizer
from mcore_rl.trainer.weights import Shard, Weights, assemble


def save_checkpoint(
    folder: Path,
    weights: Weights,
    optimizer: Optimizer,
    source: Source,
    dtype: torch.dtype,
    progress: dict[str, Any],
    lora: Lora | None = None,
) -> None:
    staging, first = from_all_ranks(staging_path(folder))[0], dist.get_rank() == 0
    try:
        files = []
        if first:
            shutil.rmtree(staging, ignore_errors=True)
            for state in STATES:
                (staging / state).mkdir(parents=True)
            if not lora:
                source.write_companion(staging, stored_as(source, dtype))
            files += [path for path in (staging / COMPANION).rglob("*") if path.is_file()]
        mine = _own_work(weights)  # also makes the others wait for the folders
        with ThreadPoolExecutor() as pool:  # a file goes to the disk, and is summed, while the next is written
            sums = {path: pool.submit(describe_file, path) for path in files}
            flushes = [pool.submit(flush, path) for path in files]
            for state in STATES:
                path = staging / state / f"rank-{dist.get_rank():05}.safetensors"
                _write_state(path, state, weights, optimizer, mine)
                sums[path] = pool.submit(describe_file, path)
                flushes.append(pool.submit(flush, path))
        for done in flushes:
            done.result()
        described = from_all_ranks({str(path.relative_to(staging)): done.result() for path, done in sums.items()})
        if first:
            listing = {name: file for of_rank in described for name, file in of_rank.items()}
            manifest = {"version": VERSION, "optimizer_steps": optimizer.steps, "progress": progress, "files": listing}
            if lora or any(name.startswith((DRAFTER, VALUE_HEAD)) for name in weights.rules):
                manifest["version"] = EXTENDED
            write_json(staging / MANIFEST, manifest | (_describe_adapters(lora, source) if lora else {}))
            publish(staging, folder)
    except OSError as error:
        shutil.rmtree(staging, ignore_errors=True)
        raise RunError(f"Could not write the checkpoint {folder}: {error}. Earlier ones are intact.") from None
    from_all_ranks(None)


def load_checkpoint(
    folder: Path, weights: Weights, optimizer: Optimizer, source: Source, lora: Lora | None
) -> dict[str, Any]:
    """Returns its progress."""
    saved, expected = Checkpoint(folder), plain_shapes(weights.trained_rules)
    if (found := saved.manifest.get("lora")) != (lora and _identity(lora, source)):
        kind = f"adapters of {found['adapters']}" if found else "a whole model"
        raise UserError(f"{folder} holds {kind}. Resume it with the same lora keys and the same model.path.")
    if "base_checksum" in saved.manifest:  # release 0.1.0 wrote none
        changed = dist.get_rank() == 0 and saved.manifest["base_checksum"] != source.checksum
        if any(from_all_ranks(changed)):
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
    load_moments(saved, weights, optimizer)
    return saved.manifest["progress"]


def load_weights(source: Source, weights: Weights, optimizer: Optimizer | None, frozen_only: bool = False) -> None:
    """Fill the weights that the source has."""
    shards = [shard for shard in weights.shards if shard.rule.parameter not in weights.added]
    if shards := [shard for shard in shards if not (frozen_only and shard.weight.requires_grad)]:
        source.verify(dist.get_rank(), dist.get_world_size())
        fill(shards, source.rows, optimizer)


def fill(shards: Iterable[Shard], read: Reader, optimizer: Optimizer | None) -> None:
    """Fills the weights and their fp32 master weights, which take the full precision of what is read."""
    for shard in shards:
        for start, block in shard.read(read):
            shard.weight.data.view(-1)[start : start + block.numel()] = block.reshape(-1)
            if optimizer:
                optimizer.assign(shard.weight, "master", block, start)


def load_moments(checkpoint: Checkpoint | TrainingSource, weights: Weights, optimizer: Optimizer) -> None:
    for state in STATES[1:]:
        for shard in weights.trained:
            for start, block in shard.read(partial(checkpoint.read, state=state)):
                optimizer.assign(shard.weight, state, block, start)
    optimizer.steps = checkpoint.manifest["optimizer_steps"]


def _identity(lora: Lora, source: Source) -> dict[str, str]:
    return {"adapters": lora.description, "base": source.fingerprint()}


def _describe_adapters(lora: Lora, source: Source) -> dict[str, Any]:
    return {"lora": _identity(lora, source), "base_checksum": source.checksum, "alpha": lora.alpha}


def _own_work(weights: Weights) -> list[Shard]:
    """The parameters that this rank writes. Each goes to the rank with the least to write of those that hold it."""
    own = {(shard.rule.parameter, shard.first_expert): shard for shard in weights.trained if not shard.is_copy}
    sizes: dict[tuple[str, int], int] = {}
    holders: dict[tuple[str, int], list[int]] = {}
    for rank, held in enumerate(from_all_ranks({key: shard.weight.numel() for key, shard in own.items()})):
        sizes |= held
        for key in held:
            holders.setdefault(key, []).append(rank)
    loads, mine = [0] * dist.get_world_size(), []
    for key in sorted(sizes, key=lambda key: -sizes[key]):
        writer = min(holders[key], key=loads.__getitem__)
        loads[writer] += sizes[key]
        if writer == dist.get_rank():
            mine.append(own[key])
    return mine


def _write_state(path: Path, state: State, weights: Weights, optimizer: Optimizer, mine: list[Shard]) -> None:
    shapes = plain_shapes([rule for shard in mine for rule in shard.parts])
    writer = TensorWriter({path: {name: Spec("F32", shape) for name, shape in shapes.items()}})
    for shard in (shard for shard in weights.trained if not shard.is_copy):
        by_tp_rank = [own := optimizer.gather(shard.weight, state)]
        if shard.rule.split and shard.tp.size() > 1:
            by_tp_rank = [torch.empty_like(own) for _ in range(shard.tp.size())]
            dist.all_gather(by_tp_rank, own, group=shard.tp)
        if any(shard is written for written in mine):
            for name, tensor in assemble(shard.rule, by_tp_rank, shard.first_expert):
                writer.write(name, tensor)
    writer.close()
