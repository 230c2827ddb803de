"""The GEMM of an engine's experts, whose weights are in FP8. Activations stay in bf16, as they do in the trainer."""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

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


@triton.jit
def _widened(codes):
    """E4M3's bits, in their places in an fp32, give 2^-120 of its value. Unlike a cast, this also works on Ampere."""
    bits = (codes.to(tl.int8, bitcast=True).to(tl.int32) << 20) & ~0x78000000
    return bits.to(tl.float32, bitcast=True) * 2.0**120


@triton.jit(do_not_specialize=["count"])
def _multiply(
    X, W, S, FACTORS, OUT, PAIRS, EXPERTS, USED, count,
    N: tl.constexpr, K: tl.constexpr, GROUP: tl.constexpr, SHARING: tl.constexpr,
    SIZE: tl.constexpr, OUTPUTS: tl.constexpr,
):  # fmt: skip
    """The weights are the left operand, which Hopper takes from registers, and which has to have many rows."""
    parts: tl.constexpr = (N + OUTPUTS - 1) // OUTPUTS
    block, part = tl.program_id(0) // parts, tl.program_id(0) % parts
    if block * SIZE >= tl.load(USED):
        return
    places = tl.arange(0, SIZE)
    pairs = tl.where(places == 0, block, count) if PAIRS is None else tl.load(PAIRS + block * SIZE + places)
    pairs, expert = pairs.to(tl.int64), tl.load(EXPERTS + block).to(tl.int64)
    outputs, real = part * OUTPUTS + tl.arange(0, OUTPUTS), pairs < count
    total = tl.zeros((OUTPUTS, SIZE), tl.float32)
    if expert >= 0:
        rows, columns = expert * N + outputs % N, tl.arange(0, GROUP)
        for start in range(0, K, GROUP):
            x = tl.load(X + (pairs // SHARING * K)[None, :] + (start + columns)[:, None], real[None, :], 0.0)
            values = _widened(tl.load(W + (rows * K)[:, None] + (start + columns)[None, :])).to(x.dtype)
            total += tl.dot(values, x) * tl.load(S + rows * (K // GROUP) + start // GROUP)[:, None]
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
) -> None:
    """Writes a row of `out` for each pair, times its factor. `x` has a row for each token, or for each pair.

    `values` are [experts, outputs, inputs], as bytes. `scales` has one for each of a row's equal groups of inputs.
    """
    _, outputs, inputs = values.shape
    count, tiles = out.numel() // outputs, DECODING if blocks.size < 64 else PREFILLING
    grid = (min(len(blocks.experts), count) * triton.cdiv(outputs, tiles["OUTPUTS"]),)
    tensors = x, values, scales, factors, out, blocks.pairs, blocks.experts, blocks.used
    sizes = outputs, inputs, inputs // scales.shape[2], count // len(x), blocks.size
    _multiply[grid](*tensors, count, *sizes, **tiles)
