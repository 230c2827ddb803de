from mcore_rl.recipe import Recipe
from mcore_rl.sft import run_sft


def run(recipe: Recipe) -> None:
    run_sft(recipe)
