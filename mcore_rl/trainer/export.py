"""The trained model as a Hugging Face folder, and its adapters as PEFT's. Rank 0 writes, and all ranks take part."""

from collections import deque
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import chain
from pathlib import Path

import torch
import torch.distributed as dist

from mcore_rl.bridges.atomic import staged
from mcore_rl.bridges.export import Part, own_parts, write_hugging_face
from mcore_rl.bridges.lora import Lora
from mcore_rl.bridges.source import MTP, Source
from mcore_rl.errors import RunError
from mcore_rl.trainer.weights import NamedTensors
from mcore_rl.trainer.world import from_all_ranks


def export_model(folder: Path, masters: NamedTensors, source: Source, dtype: torch.dtype, lora: Lora | None) -> None:
    """`masters` are all that is trained."""
    parts: Iterator[Part] = ((name, 0, tensor) for name, tensor in masters if name in source.naming.shapes)
    if lora:  # the base comes from its files, which may be more precise than the frozen weights
        trained = {name: tensor.cpu() for name, tensor in masters if dist.get_rank() == 0}
        base = ((name, row, lora.merge(name, row, rows, trained)) for name, row, rows in own_parts(source, trained))
        head = ((name, 0, tensor) for name, tensor in trained.items() if name.startswith(MTP))
        parts = chain(base, head)
    with _writing(folder):
        if dist.get_rank() == 0:
            write_hugging_face(source, folder, parts, dtype)
        deque(masters, maxlen=0)


def export_adapter(folder: Path, masters: NamedTensors, source: Source, base: str, lora: Lora) -> None:
    factors = {name: tensor.to("cpu", copy=True) for name, tensor in masters if name in lora.shapes}
    with _writing(folder):
        if dist.get_rank() == 0:
            with staged(folder) as staging:
                lora.write(staging, factors, base, multimodal="text_config" in source.config)


@contextmanager
def _writing(folder: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        raise RunError(f"Could not write {folder}: {error}.") from None
    from_all_ranks(None)
