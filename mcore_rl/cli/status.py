from mcore_rl.recipe import Recipe
from mcore_rl.run.standing import standing_of


def run(recipe: Recipe) -> int:
    _, step, finished = standing_of(recipe)
    print(f"Finished at step {step}." if finished else f"Not finished: step {step} is saved." if step else "Not begun.")
    return 0 if finished else 3
