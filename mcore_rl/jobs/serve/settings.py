"""Checking a recipe for the server, and choosing what it leaves out."""

from mcore_rl.bridges.lora import Lora
from mcore_rl.bridges.source import Source
from mcore_rl.distributed.ray.placement import count_engines, trainer_gpus
from mcore_rl.errors import UserError
from mcore_rl.inference.engine import EngineSpec, most_positions
from mcore_rl.inference.engines import ENGINES
from mcore_rl.jobs.dry_run import DryRun
from mcore_rl.jobs.preflight import chosen_or_refused
from mcore_rl.model.lora_choice import choose_lora
from mcore_rl.planning.nodes import Cluster
from mcore_rl.planning.plan import Planner
from mcore_rl.recipe import Recipe
from mcore_rl.recipe.layout import world_size
from mcore_rl.run.inputs import checked_for_training
from mcore_rl.run.settings import say_what_was_chosen

FIXED = {
    "lora.path": None,
    "lora.alpha": None,
    "parallel.fsdp": False,
    "train.optimizer": "adamw",
    "train.optimizer_on_host": False,
    "train.mtp_loss": 0,
    "train.init_from": None,
    "rollout.engine": "vllm",
    "rollout.draft_tokens": 0,
    "algorithm.router_replay": False,
}


def check_keys(recipe: Recipe) -> None:
    for name, value in FIXED.items():
        if recipe.get(name) != value:
            raise UserError(f"serve does not take {name}. Leave it out.")
    ENGINES["vllm"].check_settings(recipe.rollout)


def for_serving(given: Recipe, source: Source, gpus: int, cluster: Cluster | None) -> tuple[Recipe, Lora, EngineSpec]:
    """With a `cluster`, the memory keys and the layout are chosen. The trainer and the engines are awake together."""
    head = [] if source.model.short_conv else ["lm_head"]  # vLLM always ties LFM2's
    targets = given.lora.targets or [*Lora.new(source.rules, 1, None, None).targets, *head]
    awake = {"rollout.sleep": False, "rollout.offload": False}
    given = given.with_values({"lora.rank": given.lora.rank or 32, "lora.targets": targets} | awake)
    recipe = given.unless_set({"train.optimizer_on_host": False})
    # Clients' batches have any size, so each micro-batch decides for itself.
    recipe = recipe.unless_set({"train.recompute": "auto" if recipe.model.backend == "native" else "full"})
    longest = recipe.data.max_length + recipe.rollout.max_new_tokens
    context, lora = min(longest, most_positions(source, longest)), choose_lora(recipe.lora, source)
    assert lora is not None

    def engine(recipe: Recipe) -> EngineSpec:
        spec = EngineSpec.of(recipe, source, context, gpus > 0, False, sleeps=False)
        spec.serve_adapters(lora)
        return spec

    if cluster:
        recipe = chosen_or_refused(
            Planner(source.model, cluster, context), DryRun(source, cluster, True, engine), recipe
        )
        say_what_was_chosen(given, recipe)
    recipe = recipe.with_values({"parallel.overlap": False})
    recipe = checked_for_training(recipe, source, trainer_gpus(recipe.rollout, gpus))
    count_engines(recipe.rollout, world_size(recipe.parallel), gpus > 0)
    return recipe, lora, engine(recipe)
