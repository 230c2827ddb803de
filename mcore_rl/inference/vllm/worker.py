"""The process in which vLLM runs a model. vLLM imports this module there, by the name of `Worker`."""

import os
from typing import Any

from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.platforms import current_platform

from mcore_rl.inference.vllm.engine import MEETING, OWNER, TRANSFER
from mcore_rl.inference.vllm.receiver import Receiver
from mcore_rl.utils.processes import exit_with

if current_platform.is_cpu():
    from mcore_rl.patches.vllm_cpu.worker import TorchCpuWorker as Base
else:
    from vllm.v1.worker.gpu_worker import Worker as Base  # type: ignore[no-redef]


class Worker(Base):
    def __init__(self, **options: Any) -> None:
        WeightTransferEngineFactory.register_engine(TRANSFER, Receiver)
        exit_with(int(os.environ[OWNER]))  # a killed actor cannot stop its children, which would keep the GPU
        # vLLM's ranks would meet at a TCP store, which listens on every interface whatever its address.
        super().__init__(**options | {"distributed_init_method": f"file://{os.environ[MEETING]}"})

    def load_model(self, **options: Any) -> None:
        super().load_model(**options)
        self._mtp_buffers = []
        if self.vllm_config.speculative_config:
            head = self.weight_transfer_engine.mtp_head = self.model_runner.drafter.model
            self._mtp_buffers = [(buffer, buffer.cpu()) for buffer in head.buffers()]

    def wake_up(self, tags: list[str] | None = None) -> None:
        """After sleep vLLM restores the model's buffers, but not the MTP head's."""
        super().wake_up(tags)
        for buffer, values in self._mtp_buffers if tags is None or "weights" in tags else ():
            buffer.copy_(values)

    def finish_weight_update(self) -> None:
        try:
            super().finish_weight_update()
        finally:  # or vLLM would refuse every later update
            self._weight_update_active = False
