"""The keys of `rollout` that each data source may have for itself."""

from pathlib import Path

from omegaconf import OmegaConf
from omegaconf.errors import OmegaConfBaseException

from mcore_rl.errors import UserError
from mcore_rl.recipe.schema import Recipe, RolloutConfig

KEYS = ["environment", "agent", "agent_history", "tools", "tool_timeout", "tool_output_chars", "stop"]
KEYS += ["max_turns", "max_new_tokens", "max_turn_tokens", "max_context", "episode_timeout"]
VERIFIERS, HELD_OUT = "verifiers:", ":eval"
"""Begins the name of an environment of that library, as data or as an agent, and ends that of its held-out rows."""


def verifiers_source(name: str) -> str:
    """Returns the `data_source` of an environment's rows: the name of its package or file."""
    return Path(name.removeprefix(VERIFIERS).partition("(")[0].strip()).name.removesuffix(HELD_OUT).removesuffix(".py")


def settle_sources(recipe: Recipe) -> None:
    """Gives the keys their types, and lets a `verifiers` environment play and score its own rows."""
    by_source = recipe.rollout.by_source
    for source, own in by_source.items():
        where = f"rollout.by_source.{source}"
        if not isinstance(own, dict) or own.keys() - set(KEYS):
            raise UserError(f"{where} is {own!r}, but must be a mapping with some of the keys {', '.join(KEYS)}.")
        try:
            typed = OmegaConf.to_object(OmegaConf.merge(OmegaConf.structured(RolloutConfig), own))
        except OmegaConfBaseException as error:
            raise UserError(f"{where}.{error.full_key}: {str(error).splitlines()[0]}") from None
        by_source[source] = {name: getattr(typed, name) for name in own}
    for files in (recipe.data.train, recipe.data.val):
        for name in files if isinstance(files, list | dict) else [files]:
            if isinstance(name, str) and name.startswith(VERIFIERS):
                by_source.setdefault(verifiers_source(name), {}).setdefault("agent", name.removesuffix(HELD_OUT))
                recipe.reward.by_source.setdefault(verifiers_source(name), "none")
