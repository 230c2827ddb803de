"""Saving and loading the training checkpoint. Every rank writes whole tensors, a share of them each."""

import shutil
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist

from mcore_rl.bridges.atomic import flush, publish, staging_path
from mcore_rl.bridges.export import stored_as
from mcore_rl.bridges.locate import COMPANION, write_json
from mcore_rl.bridges.rules import plain_shapes
from mcore_rl.bridges.source import Source
from mcore_rl.bridges.tensor_files import Spec, TensorWriter
from mcore_rl.bridges.training_format import MANIFEST, STATES, VERSION, State, TrainingSource, describe_file
from mcore_rl.errors import RunError
from mcore_rl.trainer.optimizer import Optimizer
from mcore_rl.trainer.weights import Shard, Weights, assemble
from mcore_rl.trainer.world import from_all_ranks


def save_checkpoint(
    folder: Path, weights: Weights, optimizer: Optimizer, source: Source, dtype: torch.dtype, progress: dict[str, Any]
) -> None:
    staging, first = staging_path(folder), dist.get_rank() == 0
    try:
        files = []
        if first:
            shutil.rmtree(staging, ignore_errors=True)
            for state in STATES:
                (staging / state).mkdir(parents=True)
            source.write_companion(staging, stored_as(source, dtype))
            files += [path for path in (staging / COMPANION).rglob("*") if path.is_file()]
        mine = _own_work(weights)  # also makes the others wait for the folders
        for state in STATES:
            files.append(staging / state / f"rank-{dist.get_rank():05}.safetensors")
            _write_state(files[-1], state, weights, optimizer, mine)
        for path in files:
            flush(path)
        described = from_all_ranks({str(path.relative_to(staging)): describe_file(path) for path in files})
        if first:
            listing = {name: file for of_rank in described for name, file in of_rank.items()}
            manifest = {"version": VERSION, "optimizer_steps": optimizer.steps, "progress": progress, "files": listing}
            write_json(staging / MANIFEST, manifest)
            publish(staging, folder)
    except OSError as error:
        shutil.rmtree(staging, ignore_errors=True)
        raise RunError(f"Could not write the checkpoint {folder}: {error}. Earlier ones are intact.") from None
    from_all_ranks(None)


def load_weights(source: Source, weights: Weights, optimizer: Optimizer) -> None:
    """Fill the weights and their masters. The masters take the source's full precision."""
    source.verify(dist.get_rank(), dist.get_world_size())
    for shard in weights.shards:
        for start, block in shard.read(source.rows):
            shard.weight.data.view(-1)[start : start + block.numel()] = block.reshape(-1)
            optimizer.assign(shard.weight, "master", block, start)


def load_moments(checkpoint: TrainingSource, weights: Weights, optimizer: Optimizer) -> None:
    for state in STATES[1:]:
        for shard in weights.shards:
            for start, block in shard.read(partial(checkpoint.read, state=state)):
                optimizer.assign(shard.weight, state, block, start)
    optimizer.steps = checkpoint.manifest["optimizer_steps"]


def _own_work(weights: Weights) -> list[Shard]:
    """The parameters that this rank writes. Each goes to the rank with the least to write of those that hold it."""
    own = {(shard.rule.parameter, shard.first_expert): shard for shard in weights.shards if not shard.is_copy}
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
    for shard in (shard for shard in weights.shards if not shard.is_copy):
        by_tp_rank = [own := optimizer.gather(shard.weight, state)]
        if shard.rule.split and shard.tp.size() > 1:
            by_tp_rank = [torch.empty_like(own) for _ in range(shard.tp.size())]
            dist.all_gather(by_tp_rank, own, group=shard.tp)
        if any(shard is written for written in mine):
            for name, tensor in assemble(shard.rule, by_tp_rank, shard.first_expert):
                writer.write(name, tensor)
    writer.close()
