import sys
from dataclasses import replace

from mcore_rl.bridges.families import read_architecture
from mcore_rl.bridges.locate import config_folder, read_json
from mcore_rl.planning.memory import GIB, RESERVE
from mcore_rl.planning.plan import Planner, overrides
from mcore_rl.recipe import Recipe, require


def run(recipe: Recipe, gpus: int, gpu_memory: float, gpus_per_node: int = 8, host_memory: float | None = None) -> int:
    require(recipe, "model.path")
    model = read_architecture(read_json(config_folder(recipe.model.path) / "config.json"))
    if model.model_type == "qwen3_next":  # its config does not mention the head that it is published with
        model = replace(model, mtp_layers=model.mtp_layers or 1)
    rl = recipe.asks_for_rl
    planner = Planner(model, gpus, gpu_memory * GIB, rl, recipe.data.max_length + rl * recipe.rollout.max_new_tokens)
    try:
        plan = planner.plan(recipe)
        print(f"{'RL' if rl else 'SFT'} with {overrides(plan.recipe)}\n\n{'GiB':<16}{'GPU':>8}{'host':>8}")
        for name, size in (plan.memory.gpu | {"reserve": RESERVE}).items():
            print(f"{name:<16}{size / GIB:8.1f}{plan.memory.host.get(name, 0) / GIB:8.1f}")
        total, host = plan.memory.peak + RESERVE, sum(plan.memory.host.values())
        print(f"{'fullest rank':<16}{total / GIB:8.1f}{host / GIB:8.1f}")
        if rl:
            print(f"vLLM, awake, takes {recipe.rollout.gpu_memory * gpu_memory:.1f} GiB of each of its GPUs.")
    finally:  # an impossible layout gets proposals too
        proposals = planner.proposals(recipe)
        print(
            "\nLayouts that fit, the likely fastest first:" if proposals else f"\nNo layout fits on {gpus} such GPUs."
        )
        for one in proposals:
            print(f"  {(one.memory.peak + RESERVE) / GIB:5.1f} GiB  {overrides(one.recipe)}")
    if plan.problems:
        print("\nThe recipe does not fit.", *plan.problems, file=sys.stderr)
        return 1
    print("\nThe recipe fits.")
    return 0
