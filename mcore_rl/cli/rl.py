from mcore_rl.recipe import Recipe


def run(recipe: Recipe, rehearse: bool = False) -> None:
    if rehearse:
        from mcore_rl.verify import rehearsal

        rehearsal.rehearse("rl", recipe)
    else:
        from mcore_rl.rl import run_rl

        run_rl(recipe)
