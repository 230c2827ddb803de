"""A MoE layer's experts in plain torch, with their adapters. vLLM has those only for its GPU kernels."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor
from torch.nn import functional
from vllm.model_executor.layers.activation import SwigluOAIAndMul
from vllm.model_executor.layers.fused_moe import unquantized_fused_moe_method as method
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts
from vllm.model_executor.layers.fused_moe.experts.lora_experts_mixin import LoRAExpertsMixin

ACTIVATIONS: dict[str, Callable[[Tensor], Tensor]] = {
    "silu": lambda x: functional.silu(x.chunk(2, -1)[0]) * x.chunk(2, -1)[1],
    "gelu_tanh": lambda x: functional.gelu(x.chunk(2, -1)[0], approximate="tanh") * x.chunk(2, -1)[1],
    "relu2_no_mul": lambda x: x.relu().square(),
    "swigluoai": partial(SwigluOAIAndMul.forward_native, SimpleNamespace(alpha=1.702, limit=7.0)),
}


def install() -> None:
    """The compiled experts pad and repack their weights, and expect to be all there."""
    CPUUnquantizedExperts.output_alignment = 1
    CPUUnquantizedExperts.process_weights_after_loading = lambda *_: None
    CPUUnquantizedExperts.apply = held_experts
    if not issubclass(CPUUnquantizedExperts, LoRAExpertsMixin):
        CPUUnquantizedExperts.__bases__ = LoRAExpertsMixin, *CPUUnquantizedExperts.__bases__
        select = method.select_unquantized_moe_backend
        method.select_unquantized_moe_backend = lambda moe_config: select(replace(moe_config, is_lora_enabled=False))


def held_experts(
    experts: Any,
    output: Tensor,
    hidden_states: Tensor,
    w1: Tensor,
    w2: Tensor,
    topk_weights: Tensor,
    topk_ids: Tensor,
    expert_map: Tensor | None,
    activation: Any,
    **_: Any,
) -> None:
    """One rank's part of the layer's output. `expert_map` is -1 for the experts of other ranks."""
    total, chosen = torch.zeros(hidden_states.shape), topk_ids if expert_map is None else expert_map[topk_ids]
    lora = experts._lora_context
    for expert in chosen[chosen >= 0].unique().tolist():
        rows, places = torch.nonzero(chosen == expert).T
        first, second = (None if bias is None else bias[expert] for bias in (experts.w1_bias, experts.w2_bias))
        inner = functional.linear(hidden_states[rows], _weight(w1, expert, hidden_states.dtype), first)
        if lora:
            slots = lora.punica_wrapper.token_lora_indices[rows]
            pairs = zip(lora.w13_lora_a_stacked, lora.w13_lora_b_stacked, strict=True)
            parts = [_adapted(hidden_states[rows], slots, a[:, expert], b[:, expert]) for a, b in pairs]
            inner += torch.stack(parts, 2 if activation.value == "swigluoai" else 1).flatten(1)
        inner = ACTIVATIONS[activation.value](inner)
        outer = functional.linear(inner, _weight(w2, expert, inner.dtype), second)
        if lora:
            outer += _adapted(inner, slots, lora.w2_lora_a_stacked[0][:, expert], lora.w2_lora_b_stacked[0][:, expert])
        total[rows] += topk_weights[rows, places, None] * outer
    output.copy_(total)


def _weight(stack: Any, expert: int, dtype: torch.dtype) -> Tensor:
    """A stack of bytes is in FP8, and carries its scales."""
    if stack.dtype != torch.uint8:
        return stack[expert]
    values, scales = stack[expert].view(torch.float8_e4m3fn).float(), stack.scales[expert]
    return (values.view(*scales.shape, -1) * scales[:, :, None]).flatten(1).to(dtype)


def _adapted(x: Tensor, slots: Tensor, a: Tensor, b: Tensor) -> Tensor:
    """A row's slot is that of its adapter among `a` and `b`, or -1."""
    return (b[slots] @ (a[slots] @ x[:, :, None].to(a.dtype)))[:, :, 0] * (slots >= 0)[:, None]
