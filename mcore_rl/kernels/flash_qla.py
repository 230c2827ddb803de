"""FlashQLA's kernels for the delta rule, which keep each chunk's state where its own function computes it again."""

from functools import cache
from typing import Any

import torch
from flash_qla.ops.gated_delta_rule import chunk


class DeltaRule(torch.autograd.Function):
    """The output and, if first `states` are given, the last ones."""

    @staticmethod
    def forward(
        ctx: Any, bounds: torch.Tensor | None, states: torch.Tensor | None, *inputs: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        query, key, value, _, beta = inputs
        # auto_cp reads the lengths back from the GPU, and compiles more kernels when they change.
        decay, solved, output, chunk_states, last, _ = chunk.chunk_gated_delta_rule_fwd(
            *inputs, None, states, bounds, output_final_state=states is not None, output_h=True, auto_cp=False
        )
        ctx.save_for_backward(query, key, value, solved, decay, beta, chunk_states)
        ctx.bounds = bounds
        return output, last

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[torch.Tensor | None, ...]:
        """The kernel writes the first states' gradient only if it is given one for the last, if need be of zeros."""
        (*saved, chunk_states), (grad_output, grad_last) = ctx.saved_tensors, gradients
        grad_last = None if grad_last is None else grad_last.contiguous()
        grad_query, grad_key, grad_value, grad_decay, grad_beta, grad_states = chunk.fused_gdr_bwd(
            *saved, grad_output.contiguous(), grad_last, chunk_states, cu_seqlens=ctx.bounds
        )
        if (key_heads := saved[1].shape[2]) < grad_key.shape[2]:
            grad_query, grad_key = (chunk.group_reduce_vector(one, key_heads) for one in (grad_query, grad_key))
        grad_log_decay = chunk.chunk_local_cumsum(grad_decay, chunk.CHUNK_SIZE, ctx.bounds, reverse=True)
        return (
            None,
            None if grad_last is None else grad_states,
            grad_query,
            grad_key,
            grad_value,
            grad_log_decay,
            grad_beta,
        )


@cache
def compile_all_widths(key_heads: int, heads: int, continued: bool) -> None:
    """FlashQLA picks one of three forward kernels by the number of segments, and would compile in mid-run."""
    for count in (2**power for power in range(8) if 2**power * heads <= 256):
        key, value = (torch.zeros(1, count, n, 128, dtype=torch.bfloat16, device="cuda") for n in (key_heads, heads))
        gates, bounds = torch.zeros(1, count, heads, device="cuda"), torch.arange(count + 1, device="cuda").int()
        states = torch.zeros(count, heads, 128, 128, device="cuda") if continued else None
        DeltaRule.apply(bounds, states, key, key, value, gates, gates)
