"""The process in which vLLM runs a model. vLLM imports this module there, by the name of `Worker`."""

import os
from typing import Any

import torch
from vllm.platforms import current_platform

from mcore_rl.bridges.families.blocks import EMBEDDING
from mcore_rl.bridges.source import VISION
from mcore_rl.inference.layout import OUTSIDE_TORCH
from mcore_rl.inference.processes import exit_with_owner, wait_at_gate
from mcore_rl.inference.transfer.channels import End, Meeting, locate
from mcore_rl.inference.transfer.loader import Loader
from mcore_rl.inference.transfer.receiver import Receiver
from mcore_rl.inference.transfer.routes import Location, Share
from mcore_rl.inference.vllm.environment import DECODE_STEPS, MEETING
from mcore_rl.inference.vllm.runner import MultiStepRunner
from mcore_rl.patches import fresh_states, granite_experts, granite_layers, parallel_autotuning

if current_platform.is_cpu():
    from mcore_rl.patches.vllm_cpu.worker import TorchCpuWorker as Base
else:
    from vllm.v1.worker.gpu_worker import Worker as Base  # type: ignore[no-redef]

    from mcore_rl.inference.vllm import layers  # noqa: F401

ON_EVERY_STAGE = {EMBEDDING: "embed_tokens.", VISION: "visual."}
"""vLLM builds these modules, with such names, also on the pipeline stages that never run them."""


class Worker(Base):
    """Its calls for updates return their failures: after an exception, vLLM leaves the other ranks' answers unread."""

    def __init__(self, **options: Any) -> None:
        exit_with_owner()
        # On one node, vLLM's ranks would meet at a TCP store, which listens on every interface whatever its address.
        super().__init__(**options | {"distributed_init_method": f"file://{os.environ[MEETING]}"})

    def init_device(self) -> None:
        wait_at_gate()
        super().init_device()
        fresh_states.apply(self.model_runner)
        if not current_platform.is_cpu():
            parallel_autotuning.apply()
        if int(os.environ.get(DECODE_STEPS, 1)) > 1:
            self.model_runner.__class__ = MultiStepRunner  # vLLM has no argument for a runner's class

    def unfit_backends(self) -> list[str]:
        return self.model_runner.unfit_backends

    def determine_available_memory(self) -> int:
        """Counts this process alone. vLLM measures the whole GPU, on which the trainer is warming up meanwhile."""
        if current_platform.is_cpu() or self.cache_config.kv_cache_memory_bytes:
            return super().determine_available_memory()
        torch.cuda.reset_peak_memory_stats()
        self.model_runner.profile_run()
        torch.cuda.empty_cache()
        return self.requested_memory - torch.cuda.max_memory_allocated() - OUTSIDE_TORCH

    def load_model(self, **options: Any) -> None:
        if granite := self.model_config.hf_config.model_type == "granitemoehybrid":
            granite_layers.apply()
        super().load_model(**options)
        if granite:
            granite_experts.apply(self.model_runner.get_model().model)
        self._receiver = Receiver(self.device)
        self._mtp_head = self.model_runner.drafter.model if self.vllm_config.speculative_config else None
        self._mtp_buffers = [(buffer, buffer.cpu()) for buffer in self._mtp_head.buffers()] if self._mtp_head else []

    def wake_up(self, tags: list[str] | None = None) -> None:
        """After sleep vLLM restores the model's buffers, but not the MTP head's."""
        super().wake_up(tags)
        for buffer, values in self._mtp_buffers if tags is None or "weights" in tags else ():
            buffer.copy_(values)

    def locate(self) -> Location:
        return locate(self.device)

    def expect(self, shares: list[dict[str, Any]], shapes: dict[str, list[int]], renamed: dict[str, str]) -> None:
        share = Share(**{field: frozenset(members) for field, members in shares[self.rank].items()})
        own = {name: shape for name, shape in shapes.items() if name in share}
        unused = [ours for module, ours in ON_EVERY_STAGE.items() if module not in share.dense]
        self._loader = Loader(self.model_runner.get_model(), self._mtp_head, own, renamed, unused)

    def open_channels(self, meeting: list[Any], ends: list[list[Any]]) -> str | None:
        return self._receiver.open(Meeting(*meeting), [End(*end) for end in ends[self.rank]])

    def take_update(self, files: list[Any] | None) -> str | None:
        return self._loader.update(self._receiver, files)
