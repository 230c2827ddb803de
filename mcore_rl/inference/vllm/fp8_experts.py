"""The routed experts of `lora.base: fp8` in vLLM, with the trainer's values and scales.

vLLM's own FP8 experts also round their inputs, which the trainer does not. So these are its bf16 experts, with their
routing, and only the weights and the GEMM are ours.
"""

from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.fused_moe import routed_experts
from vllm.model_executor.layers.fused_moe.experts import triton_moe
from vllm.model_executor.layers.fused_moe.unquantized_fused_moe_method import UnquantizedFusedMoEMethod
from vllm.model_executor.utils import set_weight_attrs

from mcore_rl.bridges.quantised import SCALES
from mcore_rl.kernels.triton.adapted_linear import MOST_RANK
from mcore_rl.kernels.triton.fp8_experts import Adapter, Blocks, multiply

WEIGHTS = "w13_weight", "w2_weight"


def install(group: int) -> None:
    """So many values of a row share a scale."""
    routed_experts.UnquantizedFusedMoEMethod = partial(Fp8Experts, group)
    triton_moe.invoke_fused_moe_triton_kernel = partial(_gemm, triton_moe.invoke_fused_moe_triton_kernel)


def fuse_adapter() -> None:
    """Where an engine has a single slot for adapters, our GEMM applies that too."""
    usual = triton_moe.TritonExperts.apply

    def apply(experts: Any, hidden_states: torch.Tensor, w1: Any, w2: Any, **options: Any) -> Any:
        lora = experts._lora_context
        if w1.dtype != torch.uint8 or not lora or lora.max_loras > 1 or lora.w2_lora_a_stacked[0].shape[2] > MOST_RANK:
            return usual(experts, hidden_states=hidden_states, w1=w1, w2=w2, **options)
        slots = lora.punica_wrapper.token_mapping_meta.token_lora_mapping[: len(hidden_states)]
        # In PEFT's format, gate and up have the same A.
        w1.adapter = Adapter(lora.w13_lora_a_stacked[0][0], [b[0] for b in lora.w13_lora_b_stacked], slots)
        w2.adapter = Adapter(lora.w2_lora_a_stacked[0][0], [lora.w2_lora_b_stacked[0][0]], slots)
        experts._lora_context = None
        try:
            return usual(experts, hidden_states=hidden_states, w1=w1, w2=w2, **options)
        finally:
            experts._lora_context = lora

    triton_moe.TritonExperts.apply = apply


class Fp8Experts(UnquantizedFusedMoEMethod):
    def __init__(self, group: int, moe: Any) -> None:
        super().__init__(moe)
        self._group = group

    def create_weights(self, layer: Any, params_dtype: torch.dtype, **options: Any) -> None:
        in_base = "mtp" not in layer.layer_name  # the drafting head stays as it is
        super().create_weights(layer, params_dtype=torch.uint8 if in_base else params_dtype, **options)
        for name in WEIGHTS if in_base else ():
            experts, outputs, inputs = getattr(layer, name).shape
            scales = torch.zeros(experts, outputs, inputs // self._group, dtype=torch.float32)
            layer.register_parameter(name + SCALES, parameter := torch.nn.Parameter(scales, requires_grad=False))
            set_weight_attrs(parameter, {"weight_loader": options["weight_loader"], "quant_method": "block"})

    def process_weights_after_loading(self, layer: Any) -> None:
        """The GEMM is handed only the weight, which therefore carries its scales."""
        super().process_weights_after_loading(layer)
        for name in WEIGHTS:
            getattr(layer, name).scales = getattr(layer, name + SCALES, None)


def _gemm(usual: Any, x: torch.Tensor, weight: Any, out: torch.Tensor, *rest: Any, **options: Any) -> None:
    if weight.dtype != torch.uint8:
        usual(x, weight, out, *rest, **options)
        return
    _, _, factors, pairs, experts, used, is_weighted, _, config = rest
    blocks = Blocks(config["BLOCK_SIZE_M"], pairs, experts, used)
    multiply(x, weight, weight.scales, factors if is_weighted else None, blocks, out, getattr(weight, "adapter", None))
