"""The GEMM of an engine's experts, whose weights are in FP8. Activations stay in bf16, as they do in the trainer.

An adapter takes one more kernel, for its A. As in `adapted_linear`, the GEMM runs beside that, and adds B's share.
"""

import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
import triton
import triton.language as tl
from triton.tools.tensor_descriptor import TensorDescriptor

from mcore_rl.kernels.triton.tiles import can_overlap

DECODING = {"OUTPUTS": 64, "num_warps": 4}
PREFILLING = {"OUTPUTS": 128, "num_warps": 8}
"""OUTPUTS are the rows of an expert's weight that one program reads."""


class Blocks(NamedTuple):
    """Pairs of a token and one of its experts, numbered token by token, in blocks that each go to one expert."""

    size: int
    pairs: torch.Tensor | None
    """Block by block, padded with numbers that no pair has. If None, each pair is a block of its own."""
    experts: torch.Tensor
    """Of each block, or -1 for another rank's."""
    used: torch.Tensor
    """The length of `pairs` that counts."""


class Adapter(NamedTuple):
    a: torch.Tensor
    """[experts, rank, inputs]"""
    b: Sequence[torch.Tensor]
    """[experts, outputs, rank], or its two halves."""
    slots: torch.Tensor
    """Of each token: 0 if it takes the adapter, or else -1."""


@triton.jit
def _widened(codes):
    """E4M3's bits, in their places in an fp32, give 2^-120 of its value. Unlike a cast, this also works on Ampere."""
    bits = (codes.to(tl.int8, bitcast=True).to(tl.int32) << 20) & ~0x78000000
    return bits.to(tl.float32, bitcast=True) * 2.0**120


@triton.jit
def _pairs(PAIRS, block, count, SIZE: tl.constexpr):
    places = tl.arange(0, SIZE)
    pairs = tl.where(places == 0, block, count) if PAIRS is None else tl.load(PAIRS + block * SIZE + places)
    return pairs.to(tl.int64)


@triton.jit(do_not_specialize=["count"])
def _narrow(
    X, A, SLOTS, LOW, PAIRS, EXPERTS, USED, count, top_k,
    K: tl.constexpr, SHARING: tl.constexpr, SIZE: tl.constexpr, RANK: tl.constexpr, PADDED: tl.constexpr,
    OVERLAPS: tl.constexpr, DEPTH: tl.constexpr,
):  # fmt: skip
    if OVERLAPS:
        tl.extra.cuda.gdc_launch_dependents()
    block = tl.program_id(0)
    if block * SIZE >= tl.load(USED):
        return
    pairs, expert = _pairs(PAIRS, block, count, SIZE), tl.load(EXPERTS + block).to(tl.int64)
    if expert >= 0:
        real, rank, columns = pairs < count, tl.arange(0, PADDED), tl.arange(0, DEPTH)
        total = tl.zeros((PADDED, SIZE), tl.float32)
        for start in range(0, K, DEPTH):
            x = tl.load(X + (pairs // SHARING * K)[None, :] + (start + columns)[:, None], real[None, :], 0.0)
            a = tl.load(A + (expert * RANK + rank % RANK)[:, None] * K + (start + columns)[None, :])
            total = tl.dot(a, x, total)
        total = tl.where((tl.load(SLOTS + pairs // top_k, real) >= 0)[None, :] & (rank < RANK)[:, None], total, 0.0)
        tl.store(LOW + pairs[None, :] * PADDED + rank[:, None], total, real[None, :])


@triton.jit(do_not_specialize=["count"])
def _multiply(
    X, W, S, FACTORS, BS, LOW, OUT, PAIRS, EXPERTS, USED, count,
    K: tl.constexpr, SHARING: tl.constexpr, SIZE: tl.constexpr, RANK: tl.constexpr, PADDED: tl.constexpr,
    OVERLAPS: tl.constexpr, N: tl.constexpr, GROUP: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    """The weights are the left operand, which Hopper takes from registers, and which has to have many rows."""
    parts: tl.constexpr = (N + OUTPUTS - 1) // OUTPUTS
    block, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    if block * SIZE >= tl.load(USED):
        return
    pairs, expert = _pairs(PAIRS, block, count, SIZE), tl.load(EXPERTS + block).to(tl.int64)
    outputs, real = part * OUTPUTS + tl.arange(0, OUTPUTS), pairs < count
    total = tl.zeros((OUTPUTS, SIZE), tl.float32)
    if expert >= 0:
        rows, columns, rank = expert * N + outputs % N, tl.arange(0, GROUP), tl.arange(0, PADDED)
        if LOW is not None:  # ahead, to hide its latency
            height: tl.constexpr = N // len(BS)
            at = (expert * height + outputs % height)[:, None] * RANK + (rank % RANK)[None, :]
            b = tl.load(BS[0] + at, (outputs < height)[:, None], 0.0)
            if len(BS) > 1:
                b += tl.load(BS[1] + at, (outputs >= height)[:, None], 0.0)
        for start in range(0, K, GROUP):
            x = tl.load(X + (pairs // SHARING * K)[None, :] + (start + columns)[:, None], real[None, :], 0.0)
            values = _widened(W.load([(expert * N).to(tl.int32) + part * OUTPUTS, start])).to(x.dtype)
            total += tl.dot(values, x) * tl.load(S + rows * (K // GROUP) + start // GROUP)[:, None]
        if LOW is not None:
            if OVERLAPS:
                tl.extra.cuda.gdc_wait()
            low = tl.load(LOW + pairs[None, :] * PADDED + rank[:, None], real[None, :], 0.0, cache_modifier=".cg")
            total = tl.dot(b, low, total)
        if FACTORS is not None:
            total *= tl.load(FACTORS + pairs, real, 0.0)[None, :]
    tl.store(OUT + (pairs * N)[None, :] + outputs[:, None], total, real[None, :] & (outputs < N)[:, None])


def multiply(
    x: torch.Tensor,
    values: torch.Tensor,
    scales: torch.Tensor,
    factors: torch.Tensor | None,
    blocks: Blocks,
    out: torch.Tensor,
    adapter: Adapter | None = None,
) -> None:
    """Writes a row of `out` for each pair, times its factor. `x` has a row for each token, or for each pair.

    `values` are [experts, outputs, inputs], as bytes. `scales` has one for each of a row's equal groups of inputs.
    """
    _, outputs, inputs = values.shape
    count, tiles = out.numel() // outputs, DECODING if blocks.size < 64 else PREFILLING
    rank, overlaps = (adapter.a.shape[1], can_overlap(x.device)) if adapter else (0, False)
    padded, most_blocks = max(16, rank), min(len(blocks.experts), count)
    routes = blocks.pairs, blocks.experts, blocks.used, count
    sizes = inputs, count // len(x), blocks.size, rank, padded, overlaps
    b = low = None
    if adapter:
        b, low, top_k = tuple(adapter.b), x.new_empty(count, padded), count // len(adapter.slots)
        depth = math.gcd(inputs, 256 if blocks.size < 64 else 64)
        _narrow[(most_blocks,)](x, adapter.a, adapter.slots, low, *routes, top_k, *sizes, depth)
    grid = (most_blocks * triton.cdiv(outputs, tiles["OUTPUTS"]),)
    group = inputs // scales.shape[2]
    tensors = (
        x,
        TensorDescriptor.from_tensor(values.flatten(0, 1), [tiles["OUTPUTS"], group]),
        scales,
        factors,
        b,
        low,
        out,
    )
    _multiply[grid](*tensors, *routes, *sizes, outputs, group, **tiles, launch_pdl=overlaps)
