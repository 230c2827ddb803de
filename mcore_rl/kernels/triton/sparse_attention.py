"""Attention over chosen blocks. A program has one token's queries for one KV head, and gathers that token's keys."""

from typing import Any

import torch
import triton
import triton.language as tl

TILE, WARPS, STAGES = 32, 4, 2
SPAN, MOST_SHARES = 8192, 16
"""The keys and values of about SPAN tokens fit into the L2 cache with their gradients."""
LOG2_E = tl.constexpr(1.4426950408889634)


@triton.jit
def _queries(KV: tl.constexpr, G: tl.constexpr, D: tl.constexpr, ROWS: tl.constexpr, WIDTH: tl.constexpr):
    """Returns the heads' numbers among all [t, H], the places of their channels, and which of those exist."""
    rows, columns = tl.arange(0, ROWS), tl.arange(0, WIDTH)[None, :]
    heads = (tl.program_id(0).to(tl.int64) * KV + tl.program_id(1)) * G + rows
    return heads, heads[:, None] * D + columns, (rows[:, None] < G) & (columns < D)


@triton.jit
def _seen(position, COUNT: tl.constexpr, BLOCK: tl.constexpr):
    return tl.minimum((position + 1) // BLOCK, COUNT) * BLOCK + (position + 1) % BLOCK


@triton.jit
def _keys(
    CHOSEN, start, position, first, KV: tl.constexpr, D: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr,
    TILE: tl.constexpr, WIDTH: tl.constexpr,
):  # fmt: skip
    """The same for a tile of the keys that the token sees: those of its chosen blocks, and then of its own."""
    numbers, columns, finished = first + tl.arange(0, TILE), tl.arange(0, WIDTH)[None, :], (position + 1) // BLOCK
    is_chosen = numbers // BLOCK < tl.minimum(finished, COUNT)
    blocks = tl.load(CHOSEN + tl.program_id(0).to(tl.int64) * COUNT + numbers // BLOCK, is_chosen, 0)
    tokens = (start + tl.where(is_chosen, blocks, finished) * BLOCK + numbers % BLOCK).to(tl.int64)
    is_seen = numbers < _seen(position, COUNT, BLOCK)
    return is_seen, (tokens * KV + tl.program_id(1))[:, None] * D + columns, is_seen[:, None] & (columns < D)


@triton.jit
def _forward(
    Q, K, V, CHOSEN, STARTS, POSITIONS, Y, NORMALISERS, scale,
    KV: tl.constexpr, G: tl.constexpr, D: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    heads, own, inside = _queries(KV, G, D, ROWS, WIDTH)
    start, position = tl.load(STARTS + tl.program_id(0)), tl.load(POSITIONS + tl.program_id(0))
    query, y = tl.load(Q + own, inside, 0.0), tl.zeros([ROWS, WIDTH], tl.float32)
    largest, total = tl.full([ROWS], float("-inf"), tl.float32), tl.zeros([ROWS], tl.float32)
    for first in range(0, _seen(position, COUNT, BLOCK), TILE):
        is_seen, places, exists = _keys(CHOSEN, start, position, first, KV, D, COUNT, BLOCK, TILE, WIDTH)
        scores = tl.dot(query, tl.trans(tl.load(K + places, exists, 0.0))) * (scale * LOG2_E)
        scores = tl.where(is_seen[None, :], scores, float("-inf"))
        raised = tl.maximum(largest, tl.max(scores, 1))
        weights, decay = tl.exp2(scores - raised[:, None]), tl.exp2(largest - raised)
        y = tl.dot(weights.to(query.dtype), tl.load(V + places, exists, 0.0), y * decay[:, None])
        largest, total = raised, total * decay + tl.sum(weights, 1)
    tl.store(Y + own, y / total[:, None], inside)
    tl.store(NORMALISERS + heads, largest + tl.log2(total), tl.arange(0, ROWS) < G)


@triton.jit
def _backward(
    Q, K, V, CHOSEN, STARTS, POSITIONS, Y, NORMALISERS, DY, DQ, DK, DV, scale,
    KV: tl.constexpr, G: tl.constexpr, D: tl.constexpr, COUNT: tl.constexpr, BLOCK: tl.constexpr,
    ROWS: tl.constexpr, WIDTH: tl.constexpr, TILE: tl.constexpr,
):  # fmt: skip
    """A program takes one share of its token's keys. They are nearly in order, so its neighbours' lie close by."""
    heads, own, inside = _queries(KV, G, D, ROWS, WIDTH)
    start, position = tl.load(STARTS + tl.program_id(0)), tl.load(POSITIONS + tl.program_id(0))
    query, grad_y = tl.load(Q + own, inside, 0.0), tl.load(DY + own, inside, 0.0)
    mean = tl.sum(grad_y.to(tl.float32) * tl.load(Y + own, inside, 0.0).to(tl.float32), 1)[:, None]
    normaliser = tl.load(NORMALISERS + heads, tl.arange(0, ROWS) < G, 0.0)[:, None]
    grad_query = tl.zeros([ROWS, WIDTH], tl.float32)
    tiles, share, shares = tl.cdiv(_seen(position, COUNT, BLOCK), TILE), tl.program_id(2), tl.num_programs(2)
    for first in range(tiles * share // shares * TILE, tiles * (share + 1) // shares * TILE, TILE):
        is_seen, places, exists = _keys(CHOSEN, start, position, first, KV, D, COUNT, BLOCK, TILE, WIDTH)
        key, value = tl.load(K + places, exists, 0.0), tl.load(V + places, exists, 0.0)
        scores = tl.dot(query, tl.trans(key)) * (scale * LOG2_E)
        weights = tl.where(is_seen[None, :], tl.exp2(scores - normaliser), 0.0)
        grad_scores = (weights * (tl.dot(grad_y, tl.trans(value)) - mean) * scale).to(query.dtype)
        grad_query = tl.dot(grad_scores, key, grad_query)
        tl.atomic_add(DK + places, tl.dot(tl.trans(grad_scores), query), exists, sem="relaxed")
        tl.atomic_add(DV + places, tl.dot(tl.trans(weights.to(query.dtype)), grad_y), exists, sem="relaxed")
    tl.atomic_add(DQ + own, grad_query, inside, sem="relaxed")


def _launch(kernel: Any, block: int, shares: int, *tensors: torch.Tensor) -> None:
    (tokens, heads, size), kv_heads, count = tensors[0].shape, tensors[1].shape[1], tensors[3].shape[1]
    padded = (max(16, triton.next_power_of_2(side)) for side in (heads // kv_heads, size))
    sizes = kv_heads, heads // kv_heads, size, count, block, *padded, TILE
    kernel[(tokens, kv_heads, shares)](*tensors, size**-0.5, *sizes, num_warps=WARPS, num_stages=STAGES)


class SparseAttention(torch.autograd.Function):
    """Takes queries, keys, values, chosen blocks, each query's first key and position, `block` and `longest`."""

    @staticmethod
    def forward(ctx: Any, *arguments: Any) -> torch.Tensor:
        inputs, (ctx.block, ctx.longest) = [x.contiguous() for x in arguments[:-2]], arguments[-2:]
        y, normalisers = torch.empty_like(inputs[0]), inputs[0].new_empty(inputs[0].shape[:2], dtype=torch.float32)
        _launch(_forward, ctx.block, 1, *inputs, y, normalisers)
        ctx.save_for_backward(*inputs, y, normalisers)
        return y

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        saved, shares = ctx.saved_tensors, min(triton.cdiv(ctx.longest, SPAN), MOST_SHARES)
        sums = [torch.zeros_like(x, dtype=torch.float32) for x in saved[:3]]
        _launch(_backward, ctx.block, shares, *saved, gradients[0].contiguous(), *sums)
        return *(one.to(saved[0].dtype) for one in sums), *[None] * 5
