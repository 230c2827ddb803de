"""Reinforcement learning: take a batch, update, push, record."""

from contextlib import ExitStack

from mcore_rl.recipe import Recipe
from mcore_rl.run.limits import time_limit
from mcore_rl.run.rl_setup import RlRun, start_rl
from mcore_rl.run.stopping import stopping
from mcore_rl.utils.processes import reaping


def run_rl(recipe: Recipe) -> None:
    with stopping() as stop, time_limit(stop, recipe.train.max_minutes), reaping(), ExitStack() as stack:
        if run := start_rl(recipe, stop, stack):
            train(run)


def train(run: RlRun) -> None:
    with run.training() as steps:  # between steps, `steps` validates, saves and exports
        for rows in steps:
            batch = run.take_batch(rows)
            with run.sync.trainers_turn():
                steps.finished(run.update(batch))
                run.sync.push(steps.number)
            steps.metrics |= run.measure()
