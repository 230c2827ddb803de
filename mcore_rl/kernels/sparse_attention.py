"""Qwen4's sparse attention. A token sees the blocks that an indexer picks for it, and its own unfinished one.

Blocks are counted from a sample's start. There are queries for the t tokens from `first`, and keys for all T.
"""

from collections.abc import Callable

import torch
import torch.nn.functional as F

from mcore_rl.bridges.architecture import Indexer
from mcore_rl.kernels.attention import copied
from mcore_rl.kernels.choice import flash_4_applies, tuned
from mcore_rl.kernels.segments import Segments, to_device

SCORES_AT_ONCE = 1 << 26
MASKED_BUDGETS = 8
"""On Hopper, samples of up to so many budgets are faster with a mask than with gathered keys."""


def choose_blocks(
    query: torch.Tensor, pool: Callable[[torch.Tensor], torch.Tensor], segments: Segments, first: int, sizes: Indexer
) -> torch.Tensor:
    """[t, the budget in blocks], from queries [t, H, D]. A token with fewer finished blocks has them all, in order.

    `pool` gives the keys [blocks, D] of blocks, from their tokens' places [blocks, block].
    """
    count, block = sizes.budget // sizes.block, sizes.block
    chosen = torch.arange(count, dtype=torch.int32, device=query.device).repeat(len(query), 1)
    finished = (segments.positions[first : first + len(query)] + 1) // block
    for number, start, stop in segments.within(first, first + len(query)):
        path = segments.paths[number]
        shift = len(path) - int(segments.host_bounds[number + 1])  # from a token's place to its position
        if (start := max(start, (count + 1) * block - 1 - shift)) >= stop:
            continue
        keys = pool(to_device(path[: (stop + shift) // block * block].reshape(-1, block), query.device))
        step = max(1, SCORES_AT_ONCE // (len(keys) * (1 if tuned(query) else sizes.heads)))
        for top in range(start, stop, step):
            bottom = min(top + step, stop)
            rows, visible = slice(top - first, bottom - first), keys[: (bottom + shift) // block]
            scores = block_scores(query[rows], visible, finished[rows])
            if not scores.is_cuda:  # scores of 0 tie, and a row of transformers' length breaks ties as it does
                scores = F.pad(scores, (0, -(-len(path) // block) - len(visible)), value=-torch.inf)
            chosen[rows] = scores.topk(count, sorted=not scores.is_cuda).indices
    return chosen


def block_scores(query: torch.Tensor, keys: torch.Tensor, finished: torch.Tensor) -> torch.Tensor:
    """[t, blocks] in fp32. Beyond a token's `finished` blocks they are minus infinity."""
    if tuned(query):
        from mcore_rl.kernels.triton import indexer

        return indexer.block_scores(query, keys, finished)
    scores = F.linear(query.float(), keys.float()).relu_().sum(1)
    return scores.masked_fill_(torch.arange(len(keys), device=query.device) >= finished[:, None], -torch.inf)


def as_bits(chosen: torch.Tensor, positions: torch.Tensor, longest: int, block: int) -> torch.Tensor:
    """[words, t]: a bit for each block that a token sees, or would but for causality, 32 in a word."""
    own, count = (positions[None] + 1) // block, chosen.shape[1]
    blocks = torch.cat([chosen.T, own.clamp(min=count)])  # no block twice, so that adding sets each bit
    bits = blocks.new_zeros(max(longest // block, count) // 32 + 1, len(chosen))
    return bits.scatter_add_(0, (blocks >> 5).long(), 1 << (blocks & 31))


def sparse_attention(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    chosen: torch.Tensor,
    segments: Segments,
    first: int,
    block: int,
) -> torch.Tensor:
    """[t, H, D], from queries [t, H, D], and keys and values [T, KV heads, D]."""
    if not tuned(query):
        return reference(query, key, value, chosen, segments, first, block)
    own, longest = slice(first, first + len(query)), max(map(len, segments.paths))
    if flash_4_applies(query, key, value) and longest <= MASKED_BUDGETS * chosen.shape[1] * block:
        from mcore_rl.kernels.masked_attention import masked_attention

        seen = segments.seen(runs=((own.start, own.stop),) if len(query) < len(key) else None)
        bits = as_bits(chosen, segments.positions[own], longest, block)
        return masked_attention(query, copied(key, seen.places), copied(value, seen.places), bits, seen, block)
    from mcore_rl.kernels.triton.sparse_attention import SparseAttention

    key, value = (copied(x, segments.seen().places) for x in (key, value))
    where = segments.path_starts[own], segments.positions[own]
    return SparseAttention.apply(query, key, value, chosen, *where, block, longest)


def reference(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    chosen: torch.Tensor,
    segments: Segments,
    first: int,
    block: int,
) -> torch.Tensor:
    outputs = []
    for number, start, stop in segments.within(first, first + len(query)):
        path, rows = to_device(segments.paths[number], query.device), slice(start - first, stop - first)
        earlier, positions = torch.arange(len(path), device=query.device), segments.positions[start:stop, None]
        picked = path.new_zeros(stop - start, len(path) // block + 1 + chosen.shape[1], dtype=torch.bool)
        picked.scatter_(1, torch.cat([chosen[rows], (positions + 1) // block], 1).long(), True)
        mask = picked[:, earlier // block] & (earlier <= positions)
        own, keys, values = (x.transpose(0, 1)[None] for x in (query[rows], key[path], value[path]))
        outputs.append(F.scaled_dot_product_attention(own, keys, values, mask, enable_gqa=True)[0].transpose(0, 1))
    return torch.cat(outputs)
