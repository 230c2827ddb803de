"""A trainer rank that can also send its weights."""

from typing import Any

from mcore_rl.inference.engine import EngineSpec
from mcore_rl.inference.transfer.local import ServedTensors
from mcore_rl.inference.transfer.sender import BucketSender
from mcore_rl.trainer.rank import TrainerRank


class SendingRank(TrainerRank):
    def serve(self, spec: EngineSpec) -> None:
        self._tensors = ServedTensors(spec)

    def offer(self, channel: tuple[str, dict[str, Any]]) -> dict[str, Any]:
        """Takes a transport and its options. A rank with `none` fills buckets too: all take part in each gather."""
        self.sender = BucketSender(*channel, self.trainer.device)
        return self.sender.channel.offer()

    def settle(self) -> None:
        self.sender.channel.settle()

    def tidy(self) -> None:
        self.sender.channel.tidy()

    def begin_push(self) -> None:
        self.sender.begin(self._tensors.of(self.trainer))

    def next_bucket(self) -> dict[str, Any] | None:
        bucket = self.sender.next_bucket()
        return bucket if self.trainer.rank == 0 else None
