"""The head's two passes over logits. Each reads them once."""

import torch
import triton
import triton.language as tl

BLOCK = 4096


@triton.jit(do_not_specialize=["count"])
def _statistics(L, TARGETS, OUT, count, inverse_temperature, V: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    top, total, weighted = -1e30, 0.0, 0.0
    for first in range(0, V, BLOCK):
        columns = first + tl.arange(0, BLOCK)
        z = tl.where(
            columns < V, tl.load(L + row * V + columns, columns < V).to(tl.float32) * inverse_temperature, -1e30
        )
        new_top = tl.maximum(top, tl.max(z))
        shrink, terms = tl.exp(top - new_top), tl.exp(z - new_top)
        top, total, weighted = new_top, total * shrink + tl.sum(terms), weighted * shrink + tl.sum(terms * z)
    target = tl.load(TARGETS + row)
    tl.store(OUT + row, top + tl.log(total))
    tl.store(OUT + count + row, weighted / total)
    chosen = tl.load(L + row * V + target, (target >= 0) & (target < V), 0.0)
    tl.store(OUT + 2 * count + row, chosen.to(tl.float32) * inverse_temperature)


@triton.jit(do_not_specialize=["count"])
def _gradient(L, TARGETS, TERMS, count, inverse_temperature, V: tl.constexpr, BLOCK: tl.constexpr):
    row, columns = tl.program_id(0).to(tl.int64), tl.program_id(1) * BLOCK + tl.arange(0, BLOCK)
    normaliser, entropy = tl.load(TERMS + row), tl.load(TERMS + count + row)
    grad_logprob, grad_entropy = tl.load(TERMS + 2 * count + row), tl.load(TERMS + 3 * count + row)
    logprobs = tl.load(L + row * V + columns, columns < V).to(tl.float32) * inverse_temperature - normaliser
    grad_z = -tl.exp(logprobs) * (grad_logprob + grad_entropy * (logprobs + entropy))
    grad_z += tl.where(columns == tl.load(TARGETS + row), grad_logprob, 0.0)
    tl.store(L + row * V + columns, grad_z * inverse_temperature, columns < V)


def statistics(logits: torch.Tensor, targets: torch.Tensor, temperature: float) -> torch.Tensor:
    (count, size), out = logits.shape, torch.empty(3, len(logits), device=logits.device)
    _statistics[(count,)](logits.contiguous(), targets, out, count, 1 / temperature, size, BLOCK, num_warps=4)
    return out


def gradient(logits: torch.Tensor, targets: torch.Tensor, temperature: float, terms: torch.Tensor) -> torch.Tensor:
    (count, size), logits = logits.shape, logits.contiguous()
    grid = (count, triton.cdiv(size, BLOCK))
    _gradient[grid](logits, targets, terms.contiguous(), count, 1 / temperature, size, BLOCK, num_warps=8)
    return logits
