"""The gated delta rule. Per head, from a state S that is the parent's last one, or zero in a root:

S <- exp(log_decay) S;   S <- S + beta k (v - S^T k)^T;   output = S^T q / sqrt(D)
"""

from collections.abc import Iterator, Sequence
from concurrent.futures import Future
from contextlib import contextmanager

import numpy as np
import torch

from mcore_rl.kernels.choice import flash_qla_applies, tuned
from mcore_rl.kernels.segments import Segments, to_device
from mcore_rl.patches import flash_qla_lengths

_awaited: list[list[Future[object]]] = []
"""For each open `compiling_in_background`, the compilations that were begun in it."""


@contextmanager
def compiling_in_background() -> Iterator[None]:
    """Inside the block the torch reference stands in for kernels that are compiling. Its end waits for them."""
    futures: list[Future[object]] = []
    _awaited.append(futures)
    try:
        yield
    finally:
        _awaited.pop()
    for future in futures:
        future.result()


def begin_compiling(key_heads: int, heads: int, key_dim: int, value_dim: int) -> None:
    """Starts the compilations that a first packed pass in bf16 would, and returns."""
    if flash_qla_applies(key_dim, value_dim):
        from mcore_rl.kernels.flash_qla import compile_all

        for continued in (False, True):
            compile_all(key_heads, heads, continued)


def delta_rule(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    log_decay: torch.Tensor,
    beta: torch.Tensor,
    segments: Segments,
) -> torch.Tensor:
    """[T, H, D], from queries and keys [T, key heads, D], values [T, H, D] and fp32 gates [T, H]."""
    run, inputs = _fast if tuned(query) else _chunked, (query, key, value, log_decay, beta)
    if not segments.forks:
        return run(inputs, segments, None)[0]
    sizes = [sum(level.segments.lengths) for level in segments.levels]
    states = log_decay.new_zeros(1, value.shape[1], key.shape[2], value.shape[2])
    outputs = []
    for level, *own in zip(segments.levels, *(tensor.split(sizes) for tensor in inputs), strict=True):
        output, states = run(own, level.segments, states.index_select(0, level.parents))
        outputs.append(output)
    return torch.cat(outputs)


def reference(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    log_decay: torch.Tensor,
    beta: torch.Tensor,
    segments: Segments,
) -> torch.Tensor:
    """For segments that are all roots."""
    return _chunked((query, key, value, log_decay, beta), segments, None)[0]


def _fast(
    inputs: Sequence[torch.Tensor], segments: Segments, states: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """The output and, if first `states` are given, the last ones."""
    inputs = [segments.batched(tensor.contiguous()) for tensor in inputs]
    bounds = None if segments.padded else segments.bounds
    if flash_qla_applies(inputs[1].shape[-1], inputs[2].shape[-1]):
        from mcore_rl.kernels.flash_qla import DeltaRule, compile_all, compile_all_widths

        if bounds is not None:
            flash_qla_lengths.apply(bounds, segments.host_bounds)
            shape = inputs[1].shape[2], inputs[2].shape[2]
            if _awaited:
                _awaited[-1] += compile_all(*shape, False) + compile_all(*shape, True)
                return _chunked([tensor[0] for tensor in inputs], segments, states)
            compile_all_widths(*shape, states is not None)
        output, last = DeltaRule.apply(bounds, states, *inputs)
    else:
        from fla.ops.gated_delta_rule import chunk_gated_delta_rule

        options = {"cu_seqlens": bounds, "initial_state": states, "output_final_state": states is not None}
        host_bounds = None if segments.padded else torch.from_numpy(segments.host_bounds)
        output, last = chunk_gated_delta_rule(*inputs, **options, cu_seqlens_cpu=host_bounds)
    return output.flatten(0, 1), last


def _chunked(
    inputs: Sequence[torch.Tensor], segments: Segments, states: torch.Tensor | None
) -> tuple[torch.Tensor, torch.Tensor]:
    """In fp32, advancing all segments together, one chunk a round."""
    query, key, value, log_decay, beta = inputs
    size = 16 if max(segments.lengths) <= 128 else 64
    longest_first = np.argsort(-np.array(segments.lengths), kind="stable")
    slots, running = _chunk_slots(segments, size, np.argsort(longest_first))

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
    state = state if states is None else states[longest_first.tolist()]
    outputs, ended = [], []
    for written, erased, reader, scores, writer, kept in zip(
        *(t.split(running) for t in (*terms, last.exp())), strict=True
    ):
        ended.append(state[len(written) :])
        state = state[: len(written)]
        update = written - erased @ state
        outputs.append(reader @ state + scores @ update)
        state = kept * state + writer.mT @ update
    output = torch.cat(outputs).transpose(1, 2).flatten(0, 1)[slots].to(value.dtype)
    return output, torch.cat([state, *reversed(ended)])[np.argsort(longest_first).tolist()]


def _chunk_slots(segments: Segments, size: int, ranks: np.ndarray) -> tuple[torch.Tensor, list[int]]:
    """Each token's place when chunks are ordered by round, longest segment first; and the chunks in each round."""
    lengths = np.array(segments.lengths)
    running = [int((lengths > start).sum()) for start in range(0, lengths.max(), size)]
    round_, offset = np.divmod(segments.host_offsets, size)
    chunk = np.cumsum([0, *running])[round_] + ranks.repeat(lengths)
    return to_device(chunk * size + offset, segments.device), running
