"""Sampling that reads the logits once: sum each block of a row, draw a block, and then draw a token within it."""

import torch
import triton
import triton.language as tl

BLOCK = 2048


@triton.jit
def _tempered(L, TEMPERATURE, row, block, stride, V: tl.constexpr, BLOCK: tl.constexpr):
    columns, temperature = block * BLOCK + tl.arange(0, BLOCK), tl.load(TEMPERATURE + row)
    logits = tl.load(L + row * stride + columns, columns < V, float("-inf")).to(tl.float32)
    return logits * (1 / tl.where(temperature == 0, 1.0, temperature))


@triton.jit
def _draw(masses, uniform, SIZE: tl.constexpr):
    """Returns the index drawn, and where within its mass the draw fell, which is a uniform number again."""
    index, cumulative = tl.arange(0, SIZE), tl.cumsum(masses, 0)
    target = uniform * tl.sum(masses)
    # A parallel sum rounds unevenly, so the comparison alone could choose an entry without mass, or none.
    last = tl.max(tl.where(masses > 0, index, 0))
    drawn = tl.min(tl.where((cumulative > target) & (masses > 0), index, last))
    own, end = tl.sum(tl.where(index == drawn, masses, 0)), tl.sum(tl.where(index == drawn, cumulative, 0))
    return drawn, 1 - (end - target) / own


@triton.jit
def _sum_blocks(L, TEMPERATURE, SUMS, stride, V: tl.constexpr, BLOCK: tl.constexpr):
    row, block = tl.program_id(0).to(tl.int64), tl.program_id(1)
    z = _tempered(L, TEMPERATURE, row, block, stride, V, BLOCK)
    top, at = tl.maximum(tl.max(z), -1e30), SUMS + 2 * (row * tl.num_programs(1) + block)
    tl.store(at, top)
    tl.store(at + 1, tl.sum(tl.exp(z - top)))


@triton.jit(do_not_specialize_on_alignment=["UNIFORM"])
def _choose(
    L, TEMPERATURE, UNIFORM, SUMS, TOKENS, LOGPROBS, stride, V: tl.constexpr, BLOCK: tl.constexpr, BLOCKS: tl.constexpr
):
    row, blocks, count = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCKS), tl.cdiv(V, BLOCK)
    greedy, at = tl.load(TEMPERATURE + row) == 0, SUMS + 2 * (row * count + blocks)
    tops = tl.load(at, blocks < count, -1e30)
    top = tl.max(tops)
    masses = (tl.load(at + 1, blocks < count, 0.0) * tl.exp(tops - top)).to(tl.float64)
    block, uniform = _draw(masses, tl.load(UNIFORM + row), BLOCKS)
    block = tl.where(greedy, tl.argmax(tops, 0), block)

    z = _tempered(L, TEMPERATURE, row, block, stride, V, BLOCK)
    column, _ = _draw(tl.exp(z - tl.max(z)).to(tl.float64), uniform, BLOCK)
    column = tl.where(greedy, tl.argmax(z, 0), column)
    chosen = tl.sum(tl.where(tl.arange(0, BLOCK) == column, z, 0.0))
    tl.store(TOKENS + row, tl.minimum(block * BLOCK + column, V - 1))
    tl.store(LOGPROBS + row, chosen - top - tl.log(tl.sum(masses).to(tl.float32)))


def sample(logits: torch.Tensor, temperature: torch.Tensor, uniform: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    (rows, size), stride = logits.shape, logits.stride(0)
    blocks = triton.cdiv(size, BLOCK)
    sums, logprobs = temperature.new_empty(rows, blocks, 2), temperature.new_empty(rows)
    tokens = temperature.new_empty(rows, dtype=torch.int32)
    _sum_blocks[(rows, blocks)](logits, temperature, sums, stride, size, BLOCK)
    sizes = size, BLOCK, triton.next_power_of_2(blocks)
    _choose[(rows,)](logits, temperature, uniform, sums, tokens, logprobs, stride, *sizes)
    return tokens, logprobs
