"""Loads an update into one rank's part of an engine's model, and accounts for it."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import AbstractContextManager, nullcontext
from itertools import batched, groupby
from typing import Any

import torch

from mcore_rl.bridges.formats import open_model
from mcore_rl.bridges.fp8_base import Fp8Base, in_batches
from mcore_rl.bridges.quantised import SCALES
from mcore_rl.bridges.source import MTP
from mcore_rl.inference.transfer.buckets import BucketEntry, SyncError, Unpacker, first_line
from mcore_rl.inference.transfer.files import read_tensors
from mcore_rl.inference.transfer.receiver import Receiver

EXPERT_TENSORS = 192
"""So many are loaded at once, as each call costs the engine a table of all its experts."""


class Loader:
    """Engines drop names that they do not know. So all weights are first set to NaN, and none may be left."""

    def __init__(
        self,
        model: Any,
        mtp_head: Any,
        shapes: dict[str, list[int]],
        renamed: dict[str, str],
        unused: Sequence[str],
        reloading: Callable[[], AbstractContextManager[None]] = nullcontext,
    ) -> None:
        """`shapes` has this rank's tensors, by plain name. `unused` names modules of `model` that never run.

        Tensors are loaded inside `reloading`, at whose end the engine derives from them whatever it does.
        """
        self._model, self._mtp_head, self._renamed = model, mtp_head, renamed
        self._shapes, self._unused, self._reloading = shapes, unused, reloading

    def update(self, receiver: Receiver, files: Sequence[Any] | None, fp8_group: int = 0) -> str | None:
        """Reads a model's and an adapter's folder, or else receives. A failure is returned, for all ranks to go on."""
        try:
            self._begin()
            with self._reloading():
                if files:
                    self._read_files(fp8_group, *files)
                elif failure := receiver.receive(self._take_bucket):
                    raise SyncError(failure)
                self._unpacker.finish()
            self._check_weights()
        except Exception as error:
            return first_line(error)
        return None

    @torch.no_grad()
    def _begin(self) -> None:
        self._unpacker = Unpacker(self._shapes)
        for weight in self._weights().values():
            weight.fill_(torch.nan)

    def _take_bucket(self, bucket: torch.Tensor, manifest: Sequence[BucketEntry]) -> None:
        self._load(self._unpacker.unpack(bucket, manifest))

    def _read_files(self, fp8_group: int, model: str, adapter: str | None, base: str) -> None:
        in_fp8 = Fp8Base(open_model(model)) if fp8_group else None
        others = [name for name in self._shapes if not (in_fp8 and name in in_fp8.experts)]
        for name, tensor in read_tensors(others, model, adapter, base):
            self._load([self._unpacker.accept(name, tensor)])
        if in_fp8:
            for batch in batched(self._fp8_experts(in_fp8, fp8_group), EXPERT_TENSORS):
                self._model.load_weights(batch)

    def _fp8_experts(self, base: Fp8Base, group: int) -> Iterator[tuple[str, torch.Tensor]]:
        """Yields their bytes and their scales, under the engine's names. They are rounded on its device."""
        device = next(self._model.parameters()).device
        by_shape = sorted(filter(base.experts.__contains__, self._shapes), key=self._shapes.__getitem__)
        for (height, width), alike in groupby(by_shape, self._shapes.__getitem__):
            for names in in_batches(alike, height * width):
                rows = base.quantised(names, 0, height, device)
                for name, values, scales in zip(names, rows.values, rows.scales_at(0, width, group), strict=True):
                    self._unpacker.accept(name, values)
                    yield (theirs := self._renamed.get(name, name)), values.view(torch.uint8)
                    yield theirs + SCALES, scales

    @torch.no_grad()
    def _check_weights(self) -> None:
        weights = self._weights()
        sums = torch.stack([weight.sum(dtype=torch.float32) for weight in weights.values()])
        if spoilt := [name for name, bad in zip(weights, sums.isnan().tolist(), strict=True) if bad]:
            raise SyncError(f"{len(spoilt)} of its weights were not set, or set to NaN: {', '.join(spoilt[:5])}")

    @torch.no_grad()
    def _load(self, tensors: list[tuple[str, torch.Tensor]]) -> None:
        for model, is_head in ((self._model, False), (self._mtp_head, True)):
            if own := [(name, tensor) for name, tensor in tensors if name.startswith(MTP) == is_head]:
                model.load_weights((self._renamed.get(name, name), tensor) for name, tensor in own)

    def _weights(self) -> dict[str, torch.Tensor]:
        models = torch.nn.ModuleDict({"model": self._model, "mtp_head": self._mtp_head})
        return {
            name.removeprefix("model."): weight
            for name, weight in models.named_parameters()
            if weight.is_floating_point() and not any(module in name for module in self._unused)
        }
