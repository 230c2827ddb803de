from mcore_rl.recipe import Recipe
from mcore_rl.rl import run_rl


def run(recipe: Recipe) -> None:
    run_rl(recipe)
