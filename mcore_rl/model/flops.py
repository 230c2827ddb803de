"""Counting a model's floating-point operations."""

from collections import Counter

from mcore_rl.bridges.architecture import Architecture
from mcore_rl.model.mixers import MIXERS


def training_flops(model: Architecture, lengths: list[int]) -> int:
    """Counts a forward and a backward pass over samples of these lengths, with the head on every token."""
    total = sum(lengths) * model.hidden_size * model.vocab_size
    for layer, count in Counter(model.layers).items():
        width = 3 * model.mlp_width
        if layer.feed_forward == "moe" and (moe := model.moe):
            width = width * moe.top_k + 3 * moe.shared_width + moe.experts
        mixing = sum(MIXERS[layer.mixer].multiply_adds(model, length) for length in lengths)
        total += count * (mixing + sum(lengths) * model.hidden_size * width)
    return 6 * total  # two operations for a multiply-add, and two products backward for each one forward
