"""Plain torch for the Triton kernels that vLLM's Mamba-2 and KDA layers call on any platform.

N requests, T tokens of all, H heads, D a head's width, C channels. States stay in the rows of vLLM's cache.
"""

from typing import Any

import torch
from torch import Tensor
from torch.nn import functional

from mcore_rl.patches.vllm_cpu.operators import of_equal_length, unit


def install() -> None:
    from vllm.model_executor.layers.mamba import mamba_mixer2
    from vllm.model_executor.layers.mamba.gdn import kimi_gdn_linear_attn

    for module, functions in (
        (mamba_mixer2, (mamba_chunk_scan_combined_varlen, selective_state_update)),
        (kimi_gdn_linear_attn, (chunk_kda_with_fused_gate, fused_kda_gate, fused_recurrent_kda)),
    ):
        for function in (causal_conv1d_fn, causal_conv1d_update, *functions):
            setattr(module, function.__name__, function)
    mamba_mixer2.MambaMixer2._warmup_ssd_kernels = lambda *_: None


def causal_conv1d_fn(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    conv_states: Tensor,
    has_initial_state: Tensor,
    cache_indices: Tensor,
    query_start_loc: Tensor,
    **_: Any,
) -> Tensor:
    """[C, T] from [C, T], with SiLU. A state is [C, width - 1]: the inputs before."""
    output = torch.empty(x.shape[1], x.shape[0], dtype=x.dtype)
    for requests, tokens in of_equal_length(query_start_loc):
        rows = cache_indices.flatten()[requests].long()
        before = torch.where(has_initial_state[requests, None, None], conv_states[rows], 0)
        inputs = torch.cat([before.float(), x.T[tokens].mT.float()], dim=-1)
        summed = (inputs.unfold(-1, weight.shape[1], 1) * weight[:, None]).sum(-1).mT
        output[tokens] = functional.silu(summed if bias is None else summed + bias).to(x.dtype)
        conv_states[rows] = inputs[..., tokens.shape[1] :].to(conv_states.dtype)
    return output.T


def causal_conv1d_update(
    x: Tensor, conv_state: Tensor, weight: Tensor, bias: Tensor | None, *_: Any, conv_state_indices: Tensor, **__: Any
) -> Tensor:
    """One token of each request: [N, C] from [N, C]."""
    continued, starts = torch.ones(len(x), dtype=torch.bool), torch.arange(len(x) + 1)
    return causal_conv1d_fn(x.T, weight, bias, conv_state, continued, conv_state_indices, starts).T


def mamba_chunk_scan_combined_varlen(
    x: Tensor,
    dt: Tensor,
    A: Tensor,
    B: Tensor,
    C: Tensor,
    D: Tensor,
    dt_bias: Tensor,
    cu_seqlens: Tensor,
    initial_states: Tensor | None,
    out: Tensor,
    state_dtype: torch.dtype,
    **_: Any,
) -> Tensor:
    """Token by token. x and `out` are [T, H, D], B and C [T, groups, state]. Returns the states [N, H, D, state]."""
    steps = functional.softplus(dt.float() + dt_bias)[..., None]
    keys, queries = (one.float().repeat_interleave(x.shape[1] // one.shape[1], dim=1) for one in (B, C))
    states = torch.zeros(len(cu_seqlens) - 1, *x.shape[1:], B.shape[-1])
    if initial_states is not None:
        states.copy_(initial_states)
    for requests, tokens in of_equal_length(cu_seqlens):
        state = states[requests]
        for at in tokens.T:
            state *= (steps[at] * A[:, None]).exp()[..., None]
            state.addcmul_((steps[at] * x[at])[..., None], keys[at, :, None])
            out[at] = ((state @ queries[at, :, :, None])[..., 0] + D[:, None] * x[at]).to(out.dtype)
        states[requests] = state
    return states.to(state_dtype)


def selective_state_update(
    state: Tensor, x: Tensor, *inputs: Tensor, state_batch_indices: Tensor, out: Tensor, **_: Any
) -> None:
    """One token of each request. vLLM has repeated dt, A, D and the bias over a head's channels."""
    (dt, A, B, C, D, bias), rows = inputs, state_batch_indices.flatten().long()
    by_head = dt[..., 0], A[:, 0, 0], B, C, D[:, 0], bias[:, 0]
    state[rows] = mamba_chunk_scan_combined_varlen(x, *by_head, torch.arange(len(x) + 1), state[rows], out, state.dtype)


def fused_kda_gate(g: Tensor, A: Tensor, head_k_dim: int, g_bias: Tensor) -> Tensor:
    """The logarithm of the decay, [T, H, D], from [T, H x D]."""
    return -A.float().view(-1, 1).exp() * functional.softplus(g.float() + g_bias).unflatten(-1, (-1, head_k_dim))


def chunk_kda_with_fused_gate(
    raw_g: Tensor, A_log: Tensor, g_bias: Tensor, initial_state: Tensor, **inputs: Any
) -> tuple[Tensor, Tensor]:
    log_decay = fused_kda_gate(raw_g.flatten(2), A_log, raw_g.shape[-1], g_bias)
    rows = torch.arange(len(initial_state))
    return fused_recurrent_kda(g=log_decay, initial_state=initial_state, ssm_state_indices=rows, **inputs)


def fused_recurrent_kda(
    q: Tensor,
    k: Tensor,
    v: Tensor,
    g: Tensor,
    beta: Tensor,
    initial_state: Tensor,
    cu_seqlens: Tensor,
    ssm_state_indices: Tensor,
    **_: Any,
) -> tuple[Tensor, Tensor]:
    """Token by token. Inputs are [1, T, H, ...]. The states, [rows, H, key width, value width], change in place."""
    query, key, output = unit(q[0].float()) * q.shape[-1] ** -0.5, unit(k[0].float()), torch.empty(v.shape[1:])
    for requests, tokens in of_equal_length(cu_seqlens):
        rows = ssm_state_indices[requests].long()
        state = initial_state[rows].float()
        for at in tokens.T:
            state *= g[0, at, :, :, None].exp()
            error = v[0, at, :, None].float() - key[at, :, None] @ state
            state.addcmul_(key[at, :, :, None], beta[0, at, :, None, None] * error)
            output[at] = (query[at, :, None] @ state)[:, :, 0]
        initial_state[rows] = state.to(initial_state.dtype)
    return output[None].to(v.dtype), initial_state
