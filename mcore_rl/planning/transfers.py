"""The memory that moving weights takes: a push to the engines, a save and an export."""

from mcore_rl.bridges.architecture import Architecture
from mcore_rl.inference.transfer.channels import SLOTS
from mcore_rl.planning.parameters import trained_parameters
from mcore_rl.recipe import Recipe

EXPORT_BLOCKS = 2**28


def sender_bytes(recipe: Recipe, model: Architecture) -> float:
    """On a trainer's GPU during a push: the buckets, and the largest tensor both in shards and whole."""
    return receiver_bytes(recipe, model) + 2 * _largest(model) * (recipe.parallel.tp > 1)


def receiver_bytes(recipe: Recipe, model: Architecture) -> float:
    """On an engine's GPU during a push: the buckets, and a tensor that is put together from several."""
    return SLOTS * recipe.rollout.bucket_mib * 2**20 + 2 * _largest(model)


def export_bytes(recipe: Recipe, model: Architecture) -> float:
    """On a trainer's GPU during an export: a few blocks, and any adapters whole in fp32. A save takes nothing there."""
    counts = trained_parameters(recipe, model)
    adapted = not all(kind.trained for kind in counts)
    return EXPORT_BLOCKS + 4 * adapted * sum(size for kind, size in counts.items() if kind.trained)


def _largest(model: Architecture) -> int:
    return model.vocab_size * model.hidden_size
