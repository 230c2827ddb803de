"""Defect: Megatron adds a linear layer's weight gradient straight into its fp32 buffer only through Apex.

Without that extension it rounds each micro-batch's gradient to bf16, and adds it in a second pass. torch's own
`addmm` can do what the extension does. For the embedding it builds a gradient of the whole vocabulary, unless a
micro-batch has 3,073 to 8,192 tokens; `index_add_` touches only the rows that were read.
"""

from types import SimpleNamespace
from typing import Any

import torch


def add_weight_gradient(inputs: torch.Tensor, by_output: torch.Tensor, total: torch.Tensor) -> None:
    """`by_output` is the gradient with respect to the layer's output."""
    if inputs.is_cuda and inputs.dtype != total.dtype:
        torch.addmm(total, by_output.T, inputs, out_dtype=total.dtype, out=total)
    else:
        total.addmm_(by_output.T.to(total.dtype), inputs.to(total.dtype))


def already_added(weight: Any) -> torch.Tensor | None:
    """What to return to autograd for a gradient that is in DDP's buffer: DDP reduces it only once one is reported."""
    if not weight.requires_grad or hasattr(weight, "sharded"):  # FSDP reduces a whole layer's, unasked
        return None
    weight.grad_added_to_main_grad = True
    return torch._efficientzerotensor(weight.shape, dtype=weight.dtype, device=weight.device)


def add_embedding_gradient(tokens: torch.Tensor, by_output: torch.Tensor, total: torch.Tensor) -> None:
    total.index_add_(0, tokens.flatten(), by_output.flatten(0, -2).to(total.dtype))


def apply(embedding: bool = True) -> None:
    from megatron.core.fusions import fused_embedding_wgrad
    from megatron.core.tensor_parallel import layers

    if embedding:
        fused_embedding_wgrad.can_accumulate_embedding_wgrad = lambda *_: True
        fused_embedding_wgrad.accumulate_embedding_wgrad = add_embedding_gradient
    if not layers._grad_accum_fusion_available:
        layers.fused_weight_gradient_mlp_cuda = SimpleNamespace(wgrad_gemm_accum_fp32=add_weight_gradient)
        layers._grad_accum_fusion_available = True
