"""vLLM's CPU worker, with the missing operators put in place before it starts."""

from typing import Any

import torch
from vllm import _cpu_ops
from vllm.v1.worker.cpu_worker import CPUWorker

from . import batches, experts, images, latent, operators, recurrent
from .platform import TorchCpuPlatform
from .routes import RoutesRunner


def install(model_type: str) -> None:
    torch.compiler.set_stance("force_eager")  # compiling would wait for a C++ compiler
    compiled: Any = torch.ops._C
    compiled.silu_and_mul = None  # looked up, and never called
    compiled.causal_conv1d_update_cpu_vec = recurrent.causal_conv1d_update_cpu_vec
    _cpu_ops.cpu_attn_get_scheduler_metadata = lambda *_, **__: None
    for module in (batches, operators, recurrent):
        for name in filter(lambda name: "cpu" in name, vars(module)):
            setattr(_cpu_ops, name, getattr(module, name))
    experts.install()
    recurrent.install(model_type)
    latent.install(model_type)
    images.install(model_type)


class TorchCpuWorker(CPUWorker):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        compiled: Any = torch.ops._C
        compiled.init_cpu_memory_env = lambda nodes: None
        super().__init__(*arguments, **options)
        install(self.model_config.hf_config.model_type)
        TorchCpuPlatform.ranks_on_node = self.parallel_config.local_world_size

    def init_device(self) -> None:
        super().init_device()
        if self.vllm_config.aux_output_config.enabled:
            self.model_runner.__class__ = RoutesRunner  # the CPU's worker has no hook for a runner's class
