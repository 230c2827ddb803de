"""Reinforcement learning: sample, score, update, push."""

import asyncio
from contextlib import ExitStack, aclosing
from functools import partial
from pathlib import Path

from mcore_rl.bridges.atomic import remove
from mcore_rl.bridges.locate import write_json
from mcore_rl.calls import in_thread
from mcore_rl.data.dataset import PromptDataset
from mcore_rl.job import Job
from mcore_rl.logs import log
from mcore_rl.performance import Stopwatch
from mcore_rl.policy_update import PolicyUpdate
from mcore_rl.recipe import Recipe
from mcore_rl.rollout import cluster
from mcore_rl.rollout.records import measure, write_rollouts
from mcore_rl.rollout.setup import Setup, check_run, count_gpus
from mcore_rl.rollout.supply import Supply
from mcore_rl.rollout.trainers import Trainers
from mcore_rl.rollout.validation import validate


def run_rl(recipe: Recipe) -> None:
    with ExitStack() as stack:
        if recipe.ray.address:
            stack.enter_context(cluster.connected(recipe.ray.address))
        gpus = count_gpus(recipe)
        setup = check_run(recipe, gpus)
        job = setup.job
        stack.enter_context(job.folder.locked())
        job.resume()
        for data in filter(None, (job.train, job.val)):
            log.info(data.summary())
        job.folder.begin(job.recipe, job.step)
        job.renderer.tokenizer.backend_tokenizer.save(str(job.folder.path / "tokenizer.json"))  # for `report`
        if not recipe.ray.address:
            stack.enter_context(cluster.connected(None, gpus))
        asyncio.run(train(setup))
        if recipe.ray.timeline:
            cluster.write_timeline(job.folder.path / "timeline.json")


async def train(setup: Setup) -> None:
    job, recipe = setup.job, setup.job.recipe
    async with setup.started() as (trainers, engines, player), aclosing(Supply(job, player)) as supply:
        if recipe.algorithm.kl_coef:
            await trainers.all("read_reference", reference_folder(job, job.step))
        if job.val and job.step == 0:
            before = await validate(player, job.val)
            write_json(job.folder.path / "validation-before.json", before)
            log_validation(0, before)

        for rows in job.steps():
            watch = Stopwatch()
            with watch("step"):
                with watch("gen"):
                    harvest = await supply.take(len(rows))
                written = in_thread(partial(write_rollouts, job.folder.rollouts(job.step), harvest))
                update = PolicyUpdate(job, trainers, watch)
                try:
                    async with engines.lent_to_trainer():
                        metrics = await update.run([supply.usable(group) for group in harvest.trained])
                        with watch("update_weights"):
                            await engines.push(job.step)
                finally:
                    await written

            metrics |= measure(harvest, job.step, recipe.data.max_length) | watch.metrics()
            tokens = sum(len(sample) for group in harvest.trained for one in group for sample in one.samples)
            metrics["perf/throughput"] = tokens / watch.seconds["step"] / setup.devices
            peak = trainers.peak_flops * len(trainers.seats)
            metrics["perf/mfu/actor"] = update.flops / watch.seconds["update_actor"] / peak
            metrics |= await engines.metrics()
            if job.val and job.due(recipe.train.val_every):
                metrics |= log_validation(job.step, await validate(player, job.val))
            async with engines.undisturbed():
                await reset_reference(job, trainers)
                await in_thread(partial(job.end_step, trainers, metrics, ["reward/mean"], job.terminated))
        await in_thread(partial(job.finish, trainers))


def log_validation(step: int, metrics: dict[str, float]) -> dict[str, float]:
    means = (
        f"{name} {value:.4f}" for name, value in metrics.items() if name.startswith("val-core") and "mean@" in name
    )
    log.info(f"Step {step}: {', '.join(means)}")
    return metrics


def reference_folder(job: Job[PromptDataset], step: int) -> Path | None:
    """Where the reference in force after `step` lies; None for the model that the run began with."""
    earlier = [saved for saved in job.folder.references() if saved <= step]
    return job.folder.reference(earlier[-1]) if earlier else None


async def reset_reference(job: Job[PromptDataset], trainers: Trainers) -> None:
    if (every := job.recipe.algorithm.reference_reset_every) and job.step % every == 0:
        await trainers.call("export", job.folder.reference(job.step))
        await trainers.all("read_reference", job.folder.reference(job.step))
        needed = {reference_folder(job, step) for step in (*job.folder.saved_steps(), job.step)}
        for folder in set(map(job.folder.reference, job.folder.references())) - needed:
            remove(folder)
