from mcore_rl.recipe import Recipe
from mcore_rl.run.sampling import run_sample


def run(recipe: Recipe) -> None:
    run_sample(recipe)
