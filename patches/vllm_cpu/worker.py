"""vLLM's CPU worker, with the missing operators put in place before it starts."""

from contextlib import suppress
from typing import Any

import torch
from vllm import _custom_ops
from vllm.model_executor.layers.fused_moe.activation import MoEActivation
from vllm.model_executor.layers.fused_moe.config import FusedMoEConfig
from vllm.model_executor.layers.fused_moe.cpu_fused_moe import _CPU_MOE_ACT_FN, CPUFusedMOE
from vllm.model_executor.models.utils import extract_layer_index
from vllm.v1.worker.cpu_worker import CPUWorker

from . import latent, operators, recurrent
from .platform import TorchCpuPlatform


class RewindableGenerator(torch.Generator):
    """vLLM rewinds a seeded request after each unfinished piece of its prompt, which only CUDA generators can do."""

    def get_offset(self) -> int:
        return 0

    def set_offset(self, offset: int) -> torch.Generator:
        return self.manual_seed(self.initial_seed())


class TorchCpuWorker(CPUWorker):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        compiled: Any = torch.ops._C
        compiled.init_cpu_memory_env = lambda nodes: None
        compiled.compute_slot_mapping_kernel_impl = operators.fill_slots
        compiled.silu_and_mul = None  # looked up, and never called
        _custom_ops.cpu_attn_get_scheduler_metadata = lambda *_, **__: None
        for name in filter(lambda name: "cpu" in name, vars(operators)):
            setattr(_custom_ops, name, getattr(operators, name))
        torch.cpu._is_amx_tile_supported = lambda: False
        self._mend_experts()
        recurrent.install()
        latent.install()
        super().__init__(*arguments, **options)
        TorchCpuPlatform.ranks_on_node = self.parallel_config.local_world_size

    def init_device(self) -> None:
        super().init_device()
        from vllm.v1.worker import gpu_model_runner

        gpu_model_runner.torch = _TorchWithRewind()

    def _mend_experts(self) -> None:
        """The CPU's experts choose for themselves, past the router that vLLM listens to, and expect to be all there."""
        compute = CPUFusedMOE.forward_torch
        _CPU_MOE_ACT_FN[MoEActivation.RELU2_NO_MUL] = operators.squared_relu
        check = FusedMoEConfig.__post_init__

        def check_but_for_the_platform(config: Any) -> None:
            with suppress(NotImplementedError):  # its last check refuses experts without a gate on a CPU
                check(config)

        FusedMoEConfig.__post_init__ = check_but_for_the_platform

        def recorded(moe: Any, layer: Any, tokens: Any, weights: Any, chosen: Any, *rest: Any, **options: Any) -> Any:
            if self.model_runner.routed_experts_initialized:
                self.model_runner.routed_experts_capturer.capture(extract_layer_index(layer.layer_name), chosen)
            if layer.expert_map is not None:
                return operators.held_experts(
                    layer.w13_weight, layer.w2_weight, tokens, weights, layer.expert_map[chosen]
                )
            return compute(moe, layer, tokens, weights, chosen, *rest, **options)

        CPUFusedMOE.forward_torch = recorded


class _TorchWithRewind:
    Generator = RewindableGenerator

    def __getattr__(self, name: str) -> Any:
        return getattr(torch, name)
