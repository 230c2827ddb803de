"""The trained model as a Hugging Face folder, and its adapters as PEFT's. Rank 0 writes, and all ranks take part."""

from collections import deque
from collections.abc import Callable, Iterator
from itertools import chain
from pathlib import Path

import torch
import torch.distributed as dist

from mcore_rl.bridges.atomic import check_weights, staged
from mcore_rl.bridges.errors import BridgeError
from mcore_rl.bridges.export import Part, own_parts, write_hugging_face
from mcore_rl.bridges.lora import Lora
from mcore_rl.bridges.source import MTP, Source
from mcore_rl.distributed.interrupt import Interrupt
from mcore_rl.distributed.world import from_all_ranks
from mcore_rl.errors import Interrupted, RunError, UserError
from mcore_rl.trainer.weights import NamedTensors


def export_model(
    folder: Path,
    masters: NamedTensors,
    source: Source,
    dtype: torch.dtype,
    lora: Lora | None,
    interrupt: Interrupt | None = None,
) -> None:
    """`masters` are the fp32 master weights of all that is trained."""
    parts: Iterator[Part] = ((name, 0, tensor) for name, tensor in masters if name in source.naming.shapes)
    if lora:  # the base comes from its files, which may be more precise than the frozen weights
        if folder.resolve() == source.folder.resolve():
            raise UserError(f"{folder} is the base model, which the adapters still need. Export to another folder.")
        trained = {name: tensor.cpu() for name, tensor in masters if dist.get_rank() == 0}
        base = ((name, row, lora.merge(name, row, rows, trained)) for name, row, rows in own_parts(source, trained))
        head = ((name, 0, tensor) for name, tensor in trained.items() if name.startswith(MTP))
        parts = chain(base, head)
    _write_on_rank_0(folder, lambda: write_hugging_face(source, folder, _until(interrupt, parts), dtype), masters)


def export_adapter(folder: Path, masters: NamedTensors, source: Source, base: str, lora: Lora) -> None:
    factors = {name: tensor.to("cpu", copy=True) for name, tensor in masters if name in lora.shapes}

    def write() -> None:
        check_weights(folder)
        with staged(folder) as staging:
            lora.write(staging, factors, base, multimodal="text_config" in source.config)

    _write_on_rank_0(folder, write, masters)


def _until(interrupt: Interrupt | None, parts: Iterator[Part]) -> Iterator[Part]:
    for part in parts:
        if interrupt and interrupt.requested:
            raise Interrupted
        yield part


def _write_on_rank_0(folder: Path, write: Callable[[], None], masters: NamedTensors) -> None:
    """Every rank goes through all of the gathers, and every rank raises what stopped rank 0."""
    failure: Exception | None = None
    try:
        if dist.get_rank() == 0:
            write()
    except OSError as error:
        failure = RunError(f"Could not write {folder}: {error}.")
    except (BridgeError, Interrupted) as error:
        failure = error
    deque(masters, maxlen=0)
    if failure := from_all_ranks(failure)[0]:
        failure.on_every_rank = True  # type: ignore[attr-defined]
        raise failure
