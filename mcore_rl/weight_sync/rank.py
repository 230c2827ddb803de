"""A trainer rank that can also send its weights."""

from collections.abc import Iterator, Sequence

import torch

from mcore_rl.bridges.families.blocks import EMBEDDING
from mcore_rl.bridges.lora import join_shards
from mcore_rl.bridges.source import MTP, VISION
from mcore_rl.inference.engine import EngineSpec
from mcore_rl.inference.transfer.buckets import SyncError
from mcore_rl.inference.transfer.channels import Endpoint, Rendezvous, locate
from mcore_rl.inference.transfer.local import ServedTensors
from mcore_rl.inference.transfer.routes import HEAD, Peer, TensorSet
from mcore_rl.inference.transfer.sender import Sender
from mcore_rl.inference.vllm.arguments import engine_dtype
from mcore_rl.trainer.rank import TrainerRank


class SendingRank(TrainerRank):
    def serve(self, spec: EngineSpec) -> Peer:
        """Returns where this rank is, and what it can send."""
        location, weights = locate(self.trainer.device), self.trainer.weights
        self._dtype = getattr(torch, engine_dtype(spec))  # the engine would round a small update away
        self._tensors = ServedTensors(spec, self.trainer.device)
        self.sender = Sender(self.trainer.device, location.host)
        own = weights.own(self.trainer.source.rules)
        held = TensorSet.of(name for shard in own for rule in shard.parts for name in rule.shapes)
        # Trained or not, the vision tower is the first stage's, and the MTP head the last's.
        modules = held.dense.union([VISION] if EMBEDDING in held.dense else [], [MTP] if HEAD in held.dense else [])
        return Peer(location, TensorSet(modules, modules, held.experts) & TensorSet.of(spec.shapes))

    def open_channels(self, rendezvous: Rendezvous, endpoints: Sequence[tuple[Endpoint, TensorSet]]) -> str | None:
        return self.sender.open(rendezvous, endpoints)

    def send(self) -> str | None:
        """Sends the whole model, with any adapters merged."""
        trainer = self.trainer
        trained = trainer.weights.gather(trainer.source.rules, trainer.lora, self._dtype)
        return self._send(self._tensors.of(trained, self.sender.sends))

    def describe_adapter(self) -> tuple[dict[str, list[int]], int, float]:
        """Returns the arguments of an engine's `update_adapter`."""
        lora = self.trainer.lora
        assert lora is not None
        return {name: list(shape) for name, shape in lora.joined_shapes.items()}, lora.rank, lora.alpha

    def send_adapter(self) -> str | None:
        """All ranks gather every factor, as a layer's experts have to be in one tensor."""
        lora, weights = self.trainer.lora, self.trainer.weights
        assert lora is not None
        return self._send(join_shards(rule, (shards for _, shards in weights.shards_of(rule))) for rule in lora.rules)

    def _send(self, tensors: Iterator[tuple[str, torch.Tensor]]) -> str | None:
        """Returns the reason if an engine has stopped receiving. That leaves the ranks in step."""
        self.trainer.await_weights()
        try:
            self.sender.send(tensors)
        except SyncError as error:
            return str(error)
        return None
