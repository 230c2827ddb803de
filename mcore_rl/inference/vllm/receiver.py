"""The engine's side, as one of vLLM's weight transfer engines."""

from dataclasses import dataclass, field
from typing import Any

import torch
from vllm.distributed import get_tensor_model_parallel_rank
from vllm.distributed.weight_transfer.base import WeightTransferEngine

from mcore_rl.bridges.source import MTP
from mcore_rl.inference.transfer.buckets import Piece, SyncError, Unpacker, used_bytes
from mcore_rl.inference.transfer.channels import CHANNELS, Opening
from mcore_rl.inference.transfer.files import read_tensors


@dataclass
class VllmOpening(Opening):
    shapes: dict[str, list[int]] = field(default_factory=dict)
    """Of every tensor that an update has to bring, by plain name."""
    renamed: dict[str, str] = field(default_factory=dict)


@dataclass
class Bucket:
    slot: int = 0
    manifest: list[Any] = field(default_factory=list)
    files: dict[str, Any] | None = None
    """In place of a bucket: the arguments of `read_tensors`, for weights that each worker reads itself."""


class Receiver(WeightTransferEngine):
    """vLLM drops names that it does not know in silence. So all weights are first set to NaN, and none may be left."""

    init_info_cls, update_info_cls = VllmOpening, Bucket
    mtp_head: Any = None
    """The MTP head, which vLLM keeps as a model of its own."""

    def init_transfer_engine(self, opening: VllmOpening) -> None:
        self._opening = opening
        self._channel: Any = CHANNELS[opening.transport](device=self.device, **opening.options)
        self._channel.accept(opening.offers, opening.first_rank + get_tensor_model_parallel_rank())

    @torch.no_grad()
    def start_weight_update(self) -> None:
        self._unpacker, self._buckets = Unpacker(self._opening.shapes), self._channel.buckets()
        for weight in self._weights().values():
            weight.fill_(torch.nan)

    def update_weights(self, update: dict[str, Any]) -> None:
        self.receive_weights(Bucket(**update))
        self._channel.wait()

    @torch.no_grad()
    def receive_weights(self, bucket: Bucket) -> None:
        if bucket.files:
            for name, tensor in read_tensors(self._opening.shapes, **bucket.files):
                self._load([self._unpacker.accept(name, tensor)])
            return
        data = self._buckets[bucket.slot, : used_bytes([Piece(*entry) for entry in bucket.manifest])]
        self._channel.fetch(bucket.slot, data)
        self._load(self._unpacker.unpack(data, bucket.manifest))

    @torch.no_grad()
    def finish_weight_update(self) -> None:
        del self._buckets
        self._unpacker.finish()
        weights = self._weights()
        sums = torch.stack([weight.sum(dtype=torch.float32) for weight in weights.values()])
        if spoilt := [name for name, bad in zip(weights, sums.isnan().tolist(), strict=True) if bad]:
            raise SyncError(f"{len(spoilt)} of vLLM's weights were not set, or set to NaN: {', '.join(spoilt[:5])}")

    def shutdown(self) -> None:
        self._channel = None

    @staticmethod
    def trainer_send_weights(*_: Any, **__: Any) -> None:
        raise TypeError("The trainer's side is mcore_rl.inference.transfer.sender.BucketSender.")

    def _load(self, tensors: list[tuple[str, torch.Tensor]]) -> None:
        for model, is_head in ((self.model, False), (self.mtp_head, True)):
            if own := [(name, tensor) for name, tensor in tensors if name.startswith(MTP) == is_head]:
                model.load_weights((self._opening.renamed.get(name, name), tensor) for name, tensor in own)

    def _weights(self) -> dict[str, torch.Tensor]:
        models = torch.nn.ModuleDict({"model": self.model, "mtp_head": self.mtp_head})
        return {name.removeprefix("model."): w for name, w in models.named_parameters() if w.is_floating_point()}
