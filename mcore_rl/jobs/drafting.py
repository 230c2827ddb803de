"""Whether a job that samples drafts with the MTP head, and trains it, where its recipe does not say."""

from collections.abc import Callable
from contextlib import suppress

from mcore_rl.bridges.source import Source
from mcore_rl.errors import UserError
from mcore_rl.model.lora_choice import require_mtp
from mcore_rl.recipe import Recipe
from mcore_rl.recipe.defaults import DRAFT_TOKENS, MTP_LOSS, adapts_depth


def with_drafts(recipe: Recipe, source: Source, learns: bool, fit: Callable[[Recipe], Recipe | None]) -> Recipe | None:
    """Returns what `fit` makes of the recipe with drafts, or None if they do not apply or leave it too little room."""
    can_draft = adapts_depth(source.model, DRAFT_TOKENS) and recipe.rollout.engine == "vllm"
    if recipe.is_set("rollout.draft_tokens") or not can_draft:
        return None
    # Adapters move a model little, and a head that is trained whole would outweigh them in every checkpoint.
    values = {"train.mtp_loss": MTP_LOSS} if learns and not recipe.has_lora else {}
    with suppress(UserError):
        require_mtp(source, "rollout.draft_tokens")
        return fit(recipe.unless_set(values | {"rollout.draft_tokens": DRAFT_TOKENS}))
    return None
