"""What a recipe reveals on its own: values out of range, and required keys left out."""

import math
from collections.abc import Iterator
from dataclasses import Field, fields, is_dataclass
from importlib.util import find_spec
from typing import Any

from mcore_rl.errors import UserError
from mcore_rl.recipe.schema import CriticConfig, Recipe


def walk(section: Any, prefix: str = "") -> Iterator[tuple[str, Field[Any], Any]]:
    """The dotted name, declaration and value of every key."""
    for spec in fields(section):
        value = getattr(section, spec.name)
        if is_dataclass(value):
            yield from walk(value, f"{prefix}{spec.name}.")
        else:
            yield prefix + spec.name, spec, value


def check_values(recipe: Recipe) -> None:
    for name, spec, value in walk(recipe):
        if value is not None and (expected := _broken_limit(value, spec)):
            raise UserError(f"{name} is {value!r}, but must be {expected}. {spec.metadata['help']}")
    betas = recipe.train.betas
    if len(betas) != 2 or not all(0 <= beta < 1 for beta in betas):
        raise UserError(f"train.betas is {betas}, but must be two numbers from 0 to below 1, such as [0.9, 0.999].")
    if recipe.model.fp8 and (recipe.model.backend, recipe.model.dtype) != ("te", "bfloat16"):
        raise UserError("model.fp8 needs model.backend=te and model.dtype=bfloat16.")
    if recipe.model.backend == "te" and not find_spec("transformer_engine"):
        raise UserError("model.backend=te needs Transformer Engine. `make te` builds it.")
    if recipe.train.min_lr > recipe.train.lr:
        raise UserError(f"train.min_lr ({recipe.train.min_lr}) is above train.lr ({recipe.train.lr}). Lower it.")
    for name, value in (("data.train", recipe.data.train), ("data.val", recipe.data.val)):
        items = value if isinstance(value, list) else [value]
        if value is not None and not all(isinstance(item, str) and item for item in items):
            raise UserError(f"{name} is {value!r}, but must be a file, a glob, a hub data set, or a list of these.")
    adapted = recipe.lora.rank or recipe.lora.path
    if not adapted and (recipe.lora.alpha or recipe.lora.targets):
        raise UserError("lora.alpha or lora.targets is set, but without lora.rank all weights would train. Set it.")
    if adapted and recipe.train.vision_tower == "trained":
        raise UserError("LoRA leaves the vision tower as it is, or the adapter would not be whole. Freeze the tower.")
    _check_rl(recipe)


def _check_rl(recipe: Recipe) -> None:
    rollout, algorithm = recipe.rollout, recipe.algorithm
    if rollout.tools and rollout.environment:
        raise UserError("rollout.tools and rollout.environment are both set. Keep one: tools are an environment.")
    if rollout.tools and rollout.max_turns == 1:
        raise UserError("rollout.tools is set, but with rollout.max_turns=1 no call would be answered. Raise it.")
    if rollout.max_turns > 1 and not (rollout.tools or rollout.environment):
        raise UserError("rollout.max_turns is above 1, but nothing answers. Set rollout.tools or rollout.environment.")
    if rollout.partial and rollout.max_staleness:
        raise UserError("rollout.partial and rollout.max_staleness are both set. Keep one: either hides the long tail.")
    if algorithm.length_buffer > rollout.max_new_tokens:
        raise UserError(f"algorithm.length_buffer is above rollout.max_new_tokens ({rollout.max_new_tokens}).")
    if algorithm.minibatches > recipe.train.batch_size:
        raise UserError(f"algorithm.minibatches is above the {recipe.train.batch_size} groups of train.batch_size.")
    if algorithm.reference_reset_every and not algorithm.kl_coef:
        raise UserError("algorithm.reference_reset_every is set, but there is no reference. Set algorithm.kl_coef.")
    if algorithm.filter_groups and rollout.n == 1:
        raise UserError("algorithm.filter_groups would drop every group of one. Raise rollout.n.")
    if recipe.critic != CriticConfig() and not recipe.has_critic:
        raise UserError(f"A key of critic is set, which needs algorithm.advantage=gae, not {algorithm.advantage!r}.")
    if rollout.transport in ("ipc", "host") and not rollout.colocate:
        raise UserError(f"rollout.transport={rollout.transport} needs rollout.colocate=true.")


def require(recipe: Recipe, *names: str) -> None:
    for name, spec, value in walk(recipe):
        if name in names and not value:
            raise UserError(f"{name} is not set. Add it to the recipe, or pass {name}=... {spec.metadata['help']}")


def _broken_limit(value: Any, spec: Field[Any]) -> str | None:
    limits = spec.metadata
    if isinstance(value, float) and not math.isfinite(value):
        return "a finite number"
    if "choices" in limits and value not in limits["choices"]:
        return "one of " + ", ".join(limits["choices"])
    if "min" in limits and value < limits["min"]:
        return f"at least {limits['min']}"
    if "above" in limits and value <= limits["above"]:
        return f"above {limits['above']}"
    if "max" in limits and value > limits["max"]:
        return f"at most {limits['max']}"
    return None
