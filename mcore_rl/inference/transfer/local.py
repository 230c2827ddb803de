"""Weights from an object in this process, such as a `Trainer`. They pass through host memory."""

from collections.abc import Iterable, Iterator, Sequence
from typing import Any, Protocol

import torch

from mcore_rl.bridges.source import PARTS
from mcore_rl.errors import RunError
from mcore_rl.inference.engine import Engine, EngineSpec
from mcore_rl.inference.transfer.files import whole_tensor
from mcore_rl.inference.transfer.push import WeightSource, first_line
from mcore_rl.inference.transfer.sender import BucketSender


class HasWeights(Protocol):
    device: torch.device

    def export_weights(self) -> Iterable[tuple[str, torch.Tensor]]:
        """Yields each whole tensor under its plain Hugging Face name."""


class ServedTensors:
    """Gives what the engines serve: the trained tensors, and an untrained vision tower or MTP head from the files."""

    def __init__(self, spec: EngineSpec) -> None:
        self._spec = spec
        self._untrained: dict[str, torch.Tensor] = {}

    def of(self, model: HasWeights) -> Iterator[tuple[str, torch.Tensor]]:
        parts = {name for name in self._spec.shapes if name.startswith(PARTS)}
        for name, tensor in model.export_weights():
            if name in parts or not name.startswith(PARTS):
                parts.discard(name)
                yield name, tensor
        for name in sorted(parts):  # sleep discards these too
            if name not in self._untrained:
                self._untrained[name] = whole_tensor(self._spec.source, name)
            yield name, self._untrained[name].to(model.device)


class LocalWeights(WeightSource):
    def __init__(self, spec: EngineSpec, model: HasWeights) -> None:
        super().__init__(spec)
        self.model, self._tensors = model, ServedTensors(spec)

    async def open(self, engines: Sequence[Engine]) -> None:
        options = {"size": self.bucket_bytes}
        self._sender = BucketSender("host", options, self.model.device)
        try:
            await self.accept(engines, "host", options, self._sender.channel.offer())
        except Exception as error:
            raise RunError(f"The channel for weights did not open: {first_line(error)}") from None
        finally:
            self._sender.channel.tidy()

    async def begin(self) -> None:
        self._sender.begin(self._tensors.of(self.model))

    async def next_bucket(self) -> dict[str, Any] | None:
        return self._sender.next_bucket()
