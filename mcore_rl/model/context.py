"""Context parallelism: between mixers a rank holds a shard of the tokens; inside one, a shard of the heads."""

import math

import torch
from megatron.core.tensor_parallel import all_to_all, gather_from_sequence_parallel_region
from torch.distributed import ProcessGroup

from mcore_rl.kernels.attention import attention
from mcore_rl.kernels.image_attention import with_whole_images
from mcore_rl.kernels.segments import Runs, Segments


class HeadSplit:
    """How a group's ranks divide some heads: into `size()` shards, each of which `copies` ranks hold.

    Ranks with the same heads of attention divide the queries. Those of a recurrent mixer all run the recurrence.
    """

    def __init__(self, group: ProcessGroup, heads: int) -> None:
        self.group, self.copies = group, group.size() // math.gcd(group.size(), heads)

    def size(self) -> int:
        return self.group.size() // self.copies

    def rank(self) -> int:
        return self.group.rank() // self.copies


def to_heads(x: torch.Tensor, split: HeadSplit) -> torch.Tensor:
    """[T / ranks, H, ...] to [T, H / shards, ...]."""
    if split.group.size() == 1:
        return x
    by_shard = x.unflatten(1, (split.size(), -1)).transpose(0, 1)[:, None]
    by_rank = by_shard.expand(-1, split.copies, *by_shard.shape[2:])
    return all_to_all(split.group, by_rank.flatten(0, 2).contiguous())


def to_tokens(x: torch.Tensor, split: HeadSplit) -> torch.Tensor:
    """[T, H / shards, ...] to [T / ranks, H, ...]."""
    if split.group.size() == 1:
        return x
    by_rank = all_to_all(split.group, x.contiguous()).unflatten(0, (split.size(), split.copies, -1))
    return by_rank[:, 0].transpose(0, 1).flatten(1, 2)


def attend(
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    split: HeadSplit,
    segments: Segments,
    scale: float | None,
    window: int = 0,
    sinks: torch.Tensor | None = None,
) -> torch.Tensor:
    """Attention for this rank's tokens, which are [T / ranks, heads, D] on the way in and out."""
    if (repeats := split.size() // math.gcd(split.size(), key.shape[1])) > 1:  # shards that share a KV head
        key, value = key.repeat_interleave(repeats, dim=1), value.repeat_interleave(repeats, dim=1)
    sinks = None if sinks is None else shard(sinks, split)

    def mix(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor, runs: Runs = None) -> torch.Tensor:
        causal = attention(query, key, value, segments, scale, window, sinks, runs)
        return with_whole_images(causal, query, key, value, segments, scale, window, runs)

    if split.copies == 1:
        return to_tokens(mix(to_heads(query, split), to_heads(key, split), to_heads(value, split)), split)

    # Each rank deals its queries out in pieces. Later ones see more keys, so every other rank deals in reverse.
    group, copies, size = split.group, split.copies, len(query) // split.copies
    own, reverse = group.rank() % copies, [1] if group.rank() % 2 else []
    starts = [rank * len(query) + size * (copies - 1 - own if rank % 2 else own) for rank in range(group.size())]
    pieces = query.unflatten(1, (split.size(), -1)).unflatten(0, (copies, size)).movedim(2, 0).flip(reverse)
    inputs = all_to_all(group, pieces.flatten(0, 2).contiguous()), to_heads(key, split), to_heads(value, split)
    mixed = mix(*inputs, runs=tuple((start, start + size) for start in starts))
    pieces = all_to_all(group, mixed.contiguous()).unflatten(0, (split.size(), copies, size))
    return pieces.flip(reverse).movedim(0, 2).flatten(2, 3).flatten(0, 1)


def all_tokens(x: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
    """[T / ranks, ...] to [T, ...]. The gradient is summed over the ranks."""
    return x if group.size() == 1 else gather_from_sequence_parallel_region(x.contiguous(), group=group)


def all_channels(x: torch.Tensor, group: ProcessGroup) -> torch.Tensor:
    """[T, C / ranks] to [T, C]. The gradient is summed over the ranks."""
    return all_tokens(x.T, group).T


def shard(x: torch.Tensor, group: ProcessGroup | HeadSplit) -> torch.Tensor:
    """This rank's consecutive part of the first axis."""
    return x if group.size() == 1 else x.chunk(group.size())[group.rank()]
