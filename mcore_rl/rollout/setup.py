"""An RL run's parts: checked before Ray starts anything, then started together."""

import asyncio
from collections.abc import AsyncIterator, Callable
from contextlib import AsyncExitStack, asynccontextmanager
from dataclasses import dataclass
from functools import partial
from itertools import chain

from mcore_rl.algorithms.advantages import ESTIMATORS
from mcore_rl.algorithms.surrogates import SURROGATES
from mcore_rl.data.dataset import PromptDataset, load_prompts
from mcore_rl.data.images import Pictures
from mcore_rl.errors import UserError
from mcore_rl.job import Job, prepare
from mcore_rl.launch import gpu_count
from mcore_rl.logs import log
from mcore_rl.planning.preflight import check_memory
from mcore_rl.recipe import Recipe
from mcore_rl.recipe.layout import world_size
from mcore_rl.rewards.scorer import Scorer
from mcore_rl.rollout.engine_model import check_engine, most_positions, present
from mcore_rl.rollout.environment import Environment
from mcore_rl.rollout.episode import Player, cancel
from mcore_rl.rollout.placement import count_engines, place, trainer_gpus
from mcore_rl.rollout.pool import Engines
from mcore_rl.rollout.tools.toolbox import Toolbox, load_tools
from mcore_rl.rollout.trainers import Trainers
from mcore_rl.user_code import resolve


@dataclass
class Setup:
    job: Job[PromptDataset]
    scorer: Scorer
    make_environment: Callable[[], Environment]
    context: int
    on_gpu: bool
    devices: int

    @asynccontextmanager
    async def started(self) -> AsyncIterator[tuple[Trainers, Engines, Player]]:
        job, recipe = self.job, self.job.recipe
        model = present(recipe, job.source, job.folder.path / ".engine", self.context, self.on_gpu, job.has_images)
        trainer_seats, engine_seats = place(recipe.rollout, world_size(recipe.parallel), self.on_gpu)
        async with AsyncExitStack() as stack:
            stack.callback(self.scorer.close)
            trainers = Trainers(trainer_seats)
            stack.callback(trainers.close)
            engines = Engines(recipe, model, engine_seats, trainers, self.on_gpu)
            stack.push_async_callback(engines.close)
            engines.version = job.step

            ready = asyncio.create_task(trainers.start(recipe=recipe, source=job.source, checkpoint=job.checkpoint))
            stack.push_async_callback(cancel, [ready])
            transport = await engines.start(ready)
            log.info(f"{ready.result()}\nWeights reach vLLM by {transport}.")
            pictures = Pictures(job.source.folder, recipe.data.max_pixels, recipe.data.fetch_images)
            yield (
                trainers,
                engines,
                Player(recipe, job.renderer, pictures, engines, self.scorer, self.make_environment, self.context),
            )


def count_gpus(recipe: Recipe) -> int:
    if not recipe.ray.address:
        return gpu_count()
    import ray

    return int(ray.cluster_resources().get("GPU", 0))


def check_run(recipe: Recipe, gpus: int) -> Setup:
    rollout = recipe.rollout
    resolve("algorithm.advantage", recipe.algorithm.advantage, ESTIMATORS)
    resolve("algorithm.loss", recipe.algorithm.loss, SURROGATES)
    if rollout.transport == "ipc" and not gpus:
        raise UserError("rollout.transport=ipc needs GPUs. Use auto.")
    if rollout.draft_tokens and not gpus:
        raise UserError("rollout.draft_tokens needs GPUs: vLLM drafts only there. Set it to 0.")
    scorer = Scorer(recipe.reward)
    make_environment = resolve("rollout.environment", rollout.environment, {}) if rollout.environment else Environment
    tools = load_tools(rollout.tools) if rollout.tools else []
    if tools:
        make_environment = partial(Toolbox, tools, rollout)

    load = partial(load_prompts, tools=[tool.schema for tool in tools] or None)
    job = prepare(recipe, "rl", load, trainer_gpus(rollout, gpus))
    datasets = [data for data in (job.train, job.val) if data]
    scorer.check(chain(*datasets))
    context = max(data.longest for data in datasets) + rollout.max_new_tokens
    check_engine(job.recipe, job.source, context)
    if gpus:
        check_memory(job, gpus, rollout.max_new_tokens)
    if rollout.environment:  # it may begin with a longer chat than the row's
        context = min(recipe.data.max_length + rollout.max_new_tokens, most_positions(job.source, context))

    ranks = world_size(job.recipe.parallel)
    engine_ranks = count_engines(rollout, ranks, gpus > 0) * rollout.tp
    return Setup(job, scorer, make_environment, context, gpus > 0, ranks + (0 if rollout.colocate else engine_ranks))
