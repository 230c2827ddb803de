"""The log-probability of one token in each of a few rows. Many programs share a row, so that all of the GPU works."""

import torch
import triton
import triton.language as tl

PART = 4096
LOWEST = tl.constexpr(-1e30)
"""In place of the maximum of a part that top-p has left empty."""


@triton.jit
def _log_sum_exp(x):
    most = tl.maximum(tl.max(x), LOWEST)
    return most + tl.log(tl.sum(tl.exp(x - most)))


@triton.jit
def _parts(LOGITS, SUMS, stride, V: tl.constexpr, PART: tl.constexpr):
    row, part = tl.program_id(0).to(tl.int64), tl.program_id(1)
    at = part * PART + tl.arange(0, PART)
    logits = tl.load(LOGITS + row * stride + at, at < V, float("-inf")).to(tl.float32)
    tl.store(SUMS + row * tl.num_programs(1) + part, _log_sum_exp(logits))


@triton.jit
def _chosen(LOGITS, SUMS, TOKENS, OUT, stride, PARTS: tl.constexpr, WIDTH: tl.constexpr):
    row, part = tl.program_id(0).to(tl.int64), tl.arange(0, WIDTH)
    total = _log_sum_exp(tl.load(SUMS + row * PARTS + part, part < PARTS, float("-inf")))
    tl.store(OUT + row, tl.load(LOGITS + row * stride + tl.load(TOKENS + row)).to(tl.float32) - total)


def sampled_logprobs(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
    """[rows, 1] in fp32, from logits [rows, V] and tokens [rows, 1]."""
    rows, parts = len(logits), triton.cdiv(logits.shape[1], PART)
    sums, out = (logits.new_empty(rows, width, dtype=torch.float32) for width in (parts, 1))
    _parts[rows, parts](logits, sums, logits.stride(0), logits.shape[1], PART)
    _chosen[(rows,)](
        logits, sums, tokens.long().contiguous(), out, logits.stride(0), parts, triton.next_power_of_2(parts)
    )
    return out
