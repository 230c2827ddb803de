"""The gated delta rule. Per head, from a zero state S at the start of each segment:

S <- exp(log_decay) S;   S <- S + beta k (v - S^T k)^T;   output = S^T q / sqrt(D)
"""

import numpy as np
import torch

from mcore_rl.kernels.choice import flash_qla_applies, tuned
from mcore_rl.kernels.segments import Segments, to_device


def delta_rule(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    log_decay: torch.Tensor,
    beta: torch.Tensor,
    segments: Segments,
) -> torch.Tensor:
    """[T, H, D], from queries and keys [T, key heads, D], values [T, H, D] and fp32 gates [T, H]."""
    if not tuned(query):
        return reference(query, key, value, log_decay, beta, segments)
    inputs = [segments.batched(tensor.contiguous()) for tensor in (query, key, value, log_decay, beta)]
    bounds = None if segments.padded else segments.bounds
    if flash_qla_applies(key.shape[-1], value.shape[-1]):
        import flash_qla

        # auto_cp reads the lengths back from the GPU, and compiles more kernels when they change.
        output, _ = flash_qla.chunk_gated_delta_rule(*inputs, cu_seqlens=bounds, auto_cp=False)
    else:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        host_bounds = None if segments.padded else torch.from_numpy(segments.host_bounds)
        output, _ = chunk_gated_delta_rule(*inputs, cu_seqlens=bounds, cu_seqlens_cpu=host_bounds)
    return output.flatten(0, 1)


def reference(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    log_decay: torch.Tensor,
    beta: torch.Tensor,
    segments: Segments,
) -> torch.Tensor:
    """The chunked form in fp32, advancing all segments together, one chunk a round."""
    size = 16 if max(segments.lengths) <= 128 else 64
    slots, running = _chunk_slots(segments, size)

    def chunked(tensor: torch.Tensor) -> torch.Tensor:  # [T, H, D] -> [chunks, H, size, D]; zeros leave S alone
        tensor = tensor.float().repeat_interleave(value.shape[1] // tensor.shape[1], dim=1)
        spread = tensor.new_zeros(sum(running) * size, *tensor.shape[1:]).index_copy(0, slots, tensor)
        return spread.unflatten(0, (-1, size)).transpose(1, 2)

    q, k, v, b = chunked(query) * query.shape[-1] ** -0.5, chunked(key), chunked(value), chunked(beta[..., None])
    decay = chunked(log_decay[..., None]).cumsum(2)
    between = (decay - decay.mT).tril().exp().tril()
    # Each token's write depends on the earlier writes of its chunk: a triangular system.
    writes = torch.linalg.solve_triangular(
        b * (k @ k.mT) * between, b * torch.cat([v, k * decay.exp()], -1), upper=False, unitriangular=True
    )
    last = decay[:, :, -1:]
    terms = (
        *writes.split([v.shape[-1], k.shape[-1]], -1),
        q * decay.exp(),
        q @ k.mT * between,
        k * (last - decay).exp(),
    )

    state = q.new_zeros(running[0], v.shape[1], k.shape[-1], v.shape[-1])
    outputs = []
    for written, erased, reader, scores, writer, kept in zip(
        *(t.split(running) for t in (*terms, last.exp())), strict=True
    ):
        state = state[: len(written)]
        update = written - erased @ state
        outputs.append(reader @ state + scores @ update)
        state = kept * state + writer.mT @ update
    return torch.cat(outputs).transpose(1, 2).flatten(0, 1)[slots].to(value.dtype)


def _chunk_slots(segments: Segments, size: int) -> tuple[torch.Tensor, list[int]]:
    """Each token's place when chunks are ordered by round, longest segment first; and the chunks in each round."""
    lengths = np.array(segments.lengths)
    running = [int((lengths > start).sum()) for start in range(0, lengths.max(), size)]
    place_in_round = np.argsort(np.argsort(-lengths, kind="stable")).repeat(lengths)
    round_, offset = np.divmod(segments.host_offsets, size)
    chunk = np.cumsum([0, *running])[round_] + place_in_round
    return to_device(chunk * size + offset, segments.device), running
