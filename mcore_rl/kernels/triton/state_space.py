"""Mamba-2's recurrence in chunks of L tokens. Only the states pass from chunk to chunk; all else runs side by side.

The heads of a group share B and C, so one program takes several of them, and computes C B^T once.

The backward pass is the same recurrence against time (BACK), with B and C exchanged and the output's gradient in
place of x. So the kernels speak of queries Q, keys K and values V. Shapes: T tokens, H heads, G groups, D channels of
a head, N channels of a state. `decay`, summed from each chunk's start, and `steps` are [chunks, H, L], in fp32.
"""

from typing import Any

import torch
import triton
import triton.language as tl

from mcore_rl.kernels.segments import Chunking

CHUNK = 64
MOST_HEADS = 16
"""Of one program."""
LAUNCH = {"states": (4, 3), "outputs": (4, 2), "pairs": (4, 2), "queries": (4, 2)}
"""Warps and pipeline stages."""


@triton.jit
def _dot(a, b, added=None):
    return tl.dot(a.to(b.dtype), b, added, input_precision="ieee")


@triton.jit
def _tokens(BOUNDS, chunk, L: tl.constexpr):
    tokens = tl.load(BOUNDS + chunk).to(tl.int64) + tl.arange(0, L)
    return tokens[:, None], (tokens < tl.load(BOUNDS + chunk + 1))[:, None]


@triton.jit
def _head(X, tokens, real, head, H: tl.constexpr, D: tl.constexpr):
    """The addresses of one head of a tensor [T, H, D], and their mask."""
    columns = tl.arange(0, max(16, triton.next_power_of_2(D)))[None, :]
    return X + (tokens * H + head) * D + columns, real & (columns < D)


@triton.jit
def _read(X, tokens, real, head, H: tl.constexpr, D: tl.constexpr):
    places, inside = _head(X, tokens, real, head, H, D)
    return tl.load(places, inside, 0.0)


@triton.jit
def _state(STATES, number, N: tl.constexpr, D: tl.constexpr):
    rows = tl.arange(0, max(16, triton.next_power_of_2(N)))[:, None]
    return _head(STATES + number.to(tl.int64) * (N * D), rows, rows < N, 0, 1, D)


@triton.jit
def _to_edge(DECAY, at, END: tl.constexpr, L: tl.constexpr):
    """The decay from the chunk's start to each token, or from each to the chunk's END."""
    decay = tl.load(DECAY + at * L + tl.arange(0, L))
    if END:
        decay = tl.load(DECAY + at * L + L - 1) - decay
    return tl.exp(decay)


@triton.jit
def _between(DECAY, STEPS, at, BACK: tl.constexpr, L: tl.constexpr):
    """[L, L]: the weight of each column's value in each row's output."""
    rows, columns = tl.arange(0, L)[:, None], tl.arange(0, L)[None, :]
    gap = tl.load(DECAY + at * L + rows) - tl.load(DECAY + at * L + columns)
    if BACK:
        return tl.exp(tl.where(columns >= rows, -gap, -float("inf")))
    return tl.exp(tl.where(columns <= rows, gap, -float("inf"))) * tl.load(STEPS + at * L + columns)


@triton.jit
def _states(
    K, V, FIRSTS, INITIAL, STATES, FINAL, FORWARD_STATES, DKEPT, DECAY, STEPS, BOUNDS,
    BACK: tl.constexpr, H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, N: tl.constexpr, L: tl.constexpr,
):  # fmt: skip
    """Stores the state with which one head of one segment enters each chunk."""
    segment, head = tl.program_id(0) // H, tl.program_id(0) % H
    first, end = tl.load(FIRSTS + segment), tl.load(FIRSTS + segment + 1)
    own, inside = _state(0, tl.program_id(0), N, D)
    state = tl.zeros(own.shape, tl.float32) if INITIAL is None else tl.load(INITIAL + own, inside, 0.0)
    for number in range(end - first):
        chunk = end - 1 - number if BACK else first + number
        at = chunk * H + head
        places, _ = _state(0, at, N, D)
        tl.store(STATES + places, state, inside)
        state *= tl.exp(tl.load(DECAY + at * L + L - 1))
        weights = _to_edge(DECAY, at, not BACK, L)
        if BACK:
            tl.store(DKEPT + at, tl.sum(tl.sum(state * tl.load(FORWARD_STATES + places, inside, 0.0), 1)))
        else:
            weights *= tl.load(STEPS + at * L + tl.arange(0, L))
        tokens, real = _tokens(BOUNDS, chunk, L)
        keys, values = _read(K, tokens, real, head // (H // G), G, N), _read(V, tokens, real, head, H, D)
        state = _dot(tl.trans(keys), (values * weights[:, None]).to(keys.dtype), state)
    if FINAL is not None:
        tl.store(FINAL + own, state, inside)


@triton.jit
def _outputs(
    Q, K, V, STATES, SKIP, OUT, X, DSTEPS, DSKIP, DECAY, STEPS, BOUNDS, HEADS: tl.constexpr,
    BACK: tl.constexpr, H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, N: tl.constexpr, L: tl.constexpr,
):  # fmt: skip
    """The output, or the gradients of x, the steps and the skip."""
    chunk, first = tl.program_id(0), tl.program_id(1) * HEADS
    tokens, real = _tokens(BOUNDS, chunk, L)
    queries = _read(Q, tokens, real, first // (H // G), G, N)
    scores = _dot(queries, tl.trans(_read(K, tokens, real, first // (H // G), G, N)))
    for head in range(first, first + HEADS):
        at, values = chunk * H + head, _read(V, tokens, real, head, H, D)
        places, inside = _state(STATES, at, N, D)
        out = _dot(queries, tl.load(places, inside, 0.0)) * _to_edge(DECAY, at, BACK, L)[:, None]
        out = _dot(scores * _between(DECAY, STEPS, at, BACK, L), values, out)
        if BACK:
            x, own = _read(X, tokens, real, head, H, D).to(tl.float32), at * L + tl.arange(0, L)
            tl.store(DSTEPS + own, tl.sum(out * x, 1))
            tl.store(DSKIP + own, tl.sum(values * x, 1))
            out *= tl.load(STEPS + own)[:, None]
        written, mask = _head(OUT, tokens, real, head, H, D)
        tl.store(written, out + values * tl.load(SKIP + head).to(tl.float32), mask)


@triton.jit
def _pairs(
    C, B, X, DY, DSCORES, DDECAY, DECAY, STEPS, BOUNDS, HEADS: tl.constexpr,
    BACK: tl.constexpr, H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, N: tl.constexpr, L: tl.constexpr,
):  # fmt: skip
    """The gradients of C B^T and of the decay, through the pairs of tokens within a chunk."""
    chunk, first, own = tl.program_id(0), tl.program_id(1) * HEADS, tl.arange(0, L)
    tokens, real = _tokens(BOUNDS, chunk, L)
    group = first // (H // G)
    scores = _dot(_read(C, tokens, real, group, G, N), tl.trans(_read(B, tokens, real, group, G, N)))
    total = tl.zeros([L, L], tl.float32)
    for head in range(first, first + HEADS):
        at = chunk * H + head
        grad_scores = _dot(_read(DY, tokens, real, head, H, D), tl.trans(_read(X, tokens, real, head, H, D)))
        grad_scores *= _between(DECAY, STEPS, at, False, L)
        total += grad_scores
        grad_gaps = grad_scores * scores
        tl.store(DDECAY + at * L + own, tl.sum(grad_gaps, 1) - tl.sum(grad_gaps, 0))
    tl.store(DSCORES + (chunk * (H // HEADS) + tl.program_id(1)) * (L * L) + own[:, None] * L + own[None, :], total)


@triton.jit
def _queries(
    Q, K, DOUT, STATES, DSCORES, DQ, DEDGE, DECAY, STEPS, BOUNDS, HEADS: tl.constexpr,
    BACK: tl.constexpr, H: tl.constexpr, G: tl.constexpr, D: tl.constexpr, N: tl.constexpr, L: tl.constexpr,
):  # fmt: skip
    """The gradient of C or B, summed over HEADS, and that of each token's decay to the chunk's edge."""
    chunk, first, own = tl.program_id(0), tl.program_id(1) * HEADS, tl.arange(0, L)
    tokens, real = _tokens(BOUNDS, chunk, L)
    queries = _read(Q, tokens, real, first // (H // G), G, N)
    cells = own[:, None] + own[None, :] * L if BACK else own[:, None] * L + own[None, :]
    grad_scores = tl.load(DSCORES + (chunk * (H // HEADS) + tl.program_id(1)) * (L * L) + cells)
    total = _dot(grad_scores, _read(K, tokens, real, first // (H // G), G, N))
    for head in range(first, first + HEADS):
        at = chunk * H + head
        weights = _to_edge(DECAY, at, BACK, L)
        if BACK:
            weights *= tl.load(STEPS + at * L + own)
        places, inside = _state(STATES, at, N, D)
        part = _dot(_read(DOUT, tokens, real, head, H, D), tl.trans(tl.load(places, inside, 0.0))) * weights[:, None]
        total += part
        tl.store(DEDGE + at * L + own, tl.sum(part * queries, 1))
    written, mask = _head(DQ, tokens, real, tl.program_id(1), H // HEADS, N)
    tl.store(written, total, mask)


class _Launcher:
    """Holds what all the kernels take last."""

    def __init__(self, b: torch.Tensor, x: torch.Tensor, gates: tuple[torch.Tensor, ...], chunking: Chunking) -> None:
        (_, groups, state_dim), (_, heads, head_dim) = b.shape, x.shape
        self.sizes, self.shape = (heads, groups, head_dim, state_dim, CHUNK), (heads, state_dim, head_dim)
        self.tables, self.firsts, self.chunks = (*gates, chunking.bounds), chunking.firsts, len(chunking.bounds) - 1
        self.heads = max(count for count in range(1, MOST_HEADS + 1) if heads // groups % count == 0)
        self.parts = heads // self.heads

    def states(
        self, key: torch.Tensor, value: torch.Tensor, initial: torch.Tensor | None, *of_forward: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        """Returns each chunk's state and, given first states, the last. `of_forward` makes it run against time."""
        states, final = value.new_empty(self.chunks, *self.shape), None if initial is None else initial.clone()
        tensors = key, value, self.firsts, initial, states, final, *(of_forward or (None, None))
        warps, stages = LAUNCH["states"]
        _states[((len(self.firsts) - 1) * self.shape[0],)](
            *tensors, *self.tables, bool(of_forward), *self.sizes,
            num_warps=warps * (1 + (value.shape[2] > 64)), num_stages=stages,
        )  # fmt: skip
        return states, final

    def __call__(self, kernel: Any, back: bool, *tensors: torch.Tensor | None) -> None:
        warps, stages = LAUNCH[kernel.__name__.lstrip("_")]
        grid = self.chunks, self.parts
        kernel[grid](*tensors, *self.tables, self.heads, back, *self.sizes, num_warps=warps, num_stages=stages)


class StateSpace(torch.autograd.Function):
    """The output and, if `first` states are given, the last ones. The chunks' states are large, and not kept."""

    @staticmethod
    def forward(
        ctx: Any, chunking: Chunking, first: torch.Tensor | None, *inputs: torch.Tensor
    ) -> tuple[torch.Tensor, torch.Tensor | None]:
        c, b, x, skip, decay, steps = (tensor.contiguous() for tensor in inputs)
        launch, y = _Launcher(b, x, (decay, steps), chunking), torch.empty_like(x)
        states, last = launch.states(b, x, first)
        launch(_outputs, False, c, b, x, states, skip, y, None, None, None)
        ctx.save_for_backward(c, b, x, skip, decay, steps, first)
        ctx.chunking = chunking
        return y, last

    @staticmethod
    def backward(ctx: Any, *gradients: Any) -> tuple[torch.Tensor | None, ...]:
        c, b, x, skip, decay, steps, first = ctx.saved_tensors
        grad_y, grad_last = gradients[0].contiguous(), None if first is None else gradients[1].contiguous()
        launch, grad_x = _Launcher(b, x, (decay, steps), ctx.chunking), torch.empty_like(x)
        grad_decay, grad_steps, grad_skip, from_start, to_end = decay.new_empty(5, *decay.shape)
        grad_kept, grad_scores = decay.new_empty(decay.shape[:2]), x.new_empty(len(decay), launch.parts, CHUNK, CHUNK)
        grad_keys = decay.new_empty(2, len(x), launch.parts, b.shape[2])

        states, _ = launch.states(b, x, first)
        grad_states, grad_first = launch.states(c, grad_y, grad_last, states, grad_kept)
        launch(_outputs, True, b, c, grad_y, grad_states, skip, grad_x, x, grad_steps, grad_skip)
        launch(_pairs, False, c, b, x, grad_y, grad_scores, grad_decay)
        launch(_queries, False, c, b, grad_y, states, grad_scores, grad_keys[0], from_start)
        launch(_queries, True, b, c, x, grad_states, grad_scores, grad_keys[1], to_end)

        grad_decay += from_start - to_end
        grad_decay[..., -1] += to_end.sum(-1) + grad_kept
        grad_c, grad_b = grad_keys.unflatten(2, (b.shape[1], -1)).sum(3).to(b.dtype)
        return None, grad_first, grad_c, grad_b, grad_x, grad_skip.sum((0, 2)), grad_decay, grad_steps
