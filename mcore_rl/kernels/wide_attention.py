"""Causal attention with heads too wide for flash attention, as Gemma 4's of 512 are.

The backward pass of torch's memory-efficient kernel takes twelve times as long as its forward pass there. This one is
plain GEMMs, which are efficient at such a width, on the scores of a few queries at a time.
"""

from collections.abc import Callable
from typing import Any

import torch

SCORES_AT_ONCE, MOST_QUERIES = 1 << 26, 1024


class WideAttention(torch.autograd.Function):
    """`attend` is the forward pass. All tensors are [samples, length, heads, D]. The last query sees the last key."""

    @staticmethod
    def forward(ctx: Any, attend: Callable[..., torch.Tensor], scale: float, *inputs: torch.Tensor) -> torch.Tensor:
        ctx.save_for_backward(*inputs)
        ctx.scale = scale
        return attend(*inputs)

    @staticmethod
    def backward(ctx: Any, *gradients: torch.Tensor) -> tuple[torch.Tensor | None, ...]:
        (samples, length, heads, _), (_, keys, shared, _) = (x.shape for x in ctx.saved_tensors[:2])
        # A matrix for each KV head, in which the heads that share it follow each other within a token.
        query, key, value, grad_y = (
            x.unflatten(2, (shared, -1)).transpose(1, 2).reshape(samples * shared, -1, x.shape[3])
            for x in (*ctx.saved_tensors, gradients[0])
        )
        grad_query = torch.empty_like(query)
        grad_key, grad_value = (torch.zeros_like(x, dtype=torch.float32) for x in (key, value))
        group, step = heads // shared, max(1, min(length, MOST_QUERIES, SCORES_AT_ONCE // (samples * heads * keys)))
        places = torch.arange(step * group, device=query.device)
        is_later = places[:step] > places[:, None] // group
        for start in range(0, length, step):
            count = min(step, length - start)
            rows, seen = slice(start * group, (start + count) * group), slice(keys - length + start + count)
            scores = _product(query[:, rows], key[:, seen].mT)
            scores[:, :, -count:].masked_fill_(is_later[: count * group, :count], -torch.inf)
            weights = (scores if ctx.scale == 1 else scores.mul_(ctx.scale)).softmax(2)
            grad_weights = _product(grad_y[:, rows], value[:, seen].mT)
            grad_scores = torch._softmax_backward_data(grad_weights, weights, 2, torch.float32).to(query.dtype)
            grad_query[:, rows] = ctx.scale * _product(grad_scores, key[:, seen])
            grad_key[:, seen].add_(_product(grad_scores.mT, query[:, rows]), alpha=ctx.scale)
            grad_value[:, seen].add_(_product(weights.to(query.dtype).mT, grad_y[:, rows]))
        found = zip((grad_query, grad_key, grad_value), ctx.saved_tensors, strict=True)
        by_token = (x.view(samples, shared, like.shape[1], -1).transpose(1, 2).reshape(like.shape) for x, like in found)
        return None, None, *(x.to(query.dtype) for x in by_token)


def _product(a: torch.Tensor, b: torch.Tensor) -> torch.Tensor:
    return torch.bmm(a, b) if a.dtype == torch.float32 else torch.bmm(a, b, out_dtype=torch.float32)
