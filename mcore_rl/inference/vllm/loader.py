"""Loads an update into one rank's part of a vLLM model, and accounts for it."""

from collections.abc import Sequence
from typing import Any

import torch

from mcore_rl.bridges.families.blocks import EMBEDDING
from mcore_rl.bridges.source import MTP, VISION
from mcore_rl.inference.transfer.buckets import Piece, SyncError, Unpacker
from mcore_rl.inference.transfer.files import read_tensors
from mcore_rl.inference.transfer.routes import Share

ON_EVERY_STAGE = {EMBEDDING: "embed_tokens.", VISION: "visual."}
"""vLLM builds these modules, with such names, also on the pipeline stages that never run them."""


class Loader:
    """vLLM drops names that it does not know in silence. So all weights are first set to NaN, and none may be left."""

    def __init__(
        self, model: Any, mtp_head: Any, share: Share, shapes: dict[str, list[int]], renamed: dict[str, str]
    ) -> None:
        """vLLM keeps the MTP head as a model of its own. `shapes` has all ranks' tensors, by plain name."""
        self._model, self._mtp_head, self._renamed = model, mtp_head, renamed
        self._shapes = {name: shape for name, shape in shapes.items() if name in share}
        self._unused = [ours for module, ours in ON_EVERY_STAGE.items() if module not in share.dense]

    @torch.no_grad()
    def begin(self) -> None:
        self._unpacker = Unpacker(self._shapes)
        for weight in self._weights().values():
            weight.fill_(torch.nan)

    def take_bucket(self, bucket: torch.Tensor, manifest: Sequence[Piece]) -> None:
        self._load(self._unpacker.unpack(bucket, manifest))

    def read_files(self, model: str, adapter: str | None) -> None:
        for name, tensor in read_tensors(self._shapes, model, adapter):
            self._load([self._unpacker.accept(name, tensor)])

    @torch.no_grad()
    def finish(self) -> None:
        self._unpacker.finish()
        weights = self._weights()
        sums = torch.stack([weight.sum(dtype=torch.float32) for weight in weights.values()])
        if spoilt := [name for name, bad in zip(weights, sums.isnan().tolist(), strict=True) if bad]:
            raise SyncError(f"{len(spoilt)} of vLLM's weights were not set, or set to NaN: {', '.join(spoilt[:5])}")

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
