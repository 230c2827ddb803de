"""An RL run's parts: checked before Ray starts anything, then started together."""

from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from dataclasses import dataclass

from mcore_rl.algorithms.shares import count_minibatches, deal_groups, summarise_group
from mcore_rl.algorithms.update import Parcel, check_algorithm
from mcore_rl.data.dataset import PromptDataset
from mcore_rl.data.episode import usable
from mcore_rl.distributed import cluster
from mcore_rl.distributed.placement import count_engines, trainer_gpus
from mcore_rl.errors import UserError
from mcore_rl.inference.engine import EngineSpec
from mcore_rl.inference.pool import ENGINE
from mcore_rl.recipe import Recipe
from mcore_rl.recipe.layout import world_size
from mcore_rl.rollout.queue import RolloutBatch, RolloutQueue
from mcore_rl.rollout.records import write_rollouts
from mcore_rl.rollout.task import Task
from mcore_rl.rollout.validation import play_held_out, summarise
from mcore_rl.rollout.worker import RolloutWorker
from mcore_rl.run.folder import replace_file, writing
from mcore_rl.run.inputs import Inputs
from mcore_rl.run.monitor import Monitor
from mcore_rl.run.preflight import check_memory
from mcore_rl.run.reference import ReferenceSchedule
from mcore_rl.run.run import Run, inputs_of
from mcore_rl.run.steps import Metrics, Steps
from mcore_rl.run.stopping import Stop
from mcore_rl.run.updates import Updates
from mcore_rl.utils.event_loop import EventLoop
from mcore_rl.utils.logs import log
from mcore_rl.utils.processes import reaping
from mcore_rl.utils.stopwatch import Stopwatch
from mcore_rl.weight_sync.sync import WeightSync


@dataclass
class RlRun:
    """The started parts of a run, and what the loop does with them."""

    run: Run[PromptDataset]
    sync: WeightSync
    worker: RolloutWorker
    stopwatch: Stopwatch
    stop: Stop

    @contextmanager
    def training(self) -> Iterator[Steps]:
        run, recipe, trainer = self.run, self.run.inputs.recipe, self.sync.trainer
        rollout, ranks = recipe.rollout, len(trainer.slots)
        devices = ranks + (0 if rollout.colocate else len(self.sync.pool.actors) * rollout.ranks)
        with ExitStack() as stack:
            steps = self._steps = stack.enter_context(
                run.training(trainer, self.stop, self._validate, "reward/mean", can_save=lambda: trainer.in_step)
            )
            self._monitor = Monitor(run.folder, recipe, self.stopwatch, devices, trainer.peak_flops)
            stack.callback(self._monitor.close)
            batch_size, order = recipe.train.batch_size, run.progress.order
            self._queue = RolloutQueue(
                self.worker, run.inputs.train, order, batch_size, recipe.algorithm, self.stopwatch, run.progress.pending
            )
            stack.callback(self._queue.close)  # before the save, which gets the cores to itself
            self._reference = ReferenceSchedule(recipe.algorithm, run.folder, trainer)
            trainer.set_algorithm(recipe)
            self._update = Updates(
                trainer,
                lambda: steps.apply_gradient(frozen=steps.number <= recipe.critic.warmup_steps),
                recipe.algorithm.epochs,
                self.stopwatch,
            )
            yield steps
        if recipe.ray.timeline:
            cluster.write_timeline(run.folder.path / "timeline.json")

    def take_batch(self, rows: list[int]) -> RolloutBatch:
        steps = self._steps
        self._reference.prepare(steps.number - 1)
        self.stopwatch.restart()
        batch = self._queue.take(rows, steps.left)
        steps.metrics |= self._monitor.rollouts(batch, steps.number)
        return batch

    def update(self, batch: RolloutBatch) -> Metrics:
        if not any(map(usable, batch.trained)):
            self._steps.skip(
                f"every episode or its reward failed, for the causes in {self.run.folder.path / 'rollouts'}"
            )
        recipe, step = self.run.inputs.recipe, self._steps.number
        summaries = [summarise_group(group, recipe.algorithm.resample != "none") for group in batch.trained]
        parcels = [Parcel(probe=[] if share else batch.probe) for share in range(recipe.parallel.dp or 1)]
        assignments = deal_groups(summaries, len(parcels), recipe.algorithm, [recipe.train.seed, step])
        for assignment, group in zip(assignments, batch.trained, strict=True):
            if assignment:
                parcels[assignment.share].groups.append((assignment, group))
        return self._update([[one] for one in parcels], step, count_minibatches(assignments), bool(batch.probe))

    def measure(self) -> Metrics:
        return self._monitor.timing(self._update.flops) | self.sync.pool.loop.wait(self.sync.pool.metrics())

    def _validate(self, step: int) -> Metrics:
        config, prompts = self.run.inputs.recipe.validation, self.run.inputs.val
        assert prompts is not None
        groups = play_held_out(self.worker, prompts, config)
        with writing(self.run.folder.validation(step)) as path:
            write_rollouts(path, RolloutBatch(groups))
        return summarise(groups, config.n)


def _checked(recipe: Recipe, stack: ExitStack) -> tuple[Inputs[PromptDataset], Task, EngineSpec, int]:
    """Also returns the number of GPUs."""
    check_algorithm(recipe.algorithm)
    ENGINE.check_settings(recipe.rollout)
    rollout, gpus = recipe.rollout, cluster.count_gpus(recipe.ray.address, stack)
    if rollout.transport == "ipc" and not gpus:
        raise UserError("rollout.transport=ipc needs GPUs. Use auto.")
    task = Task(rollout, recipe.reward)
    inputs = inputs_of(recipe, task.load_prompts, trainer_gpus(rollout, gpus))
    recipe, context = inputs.recipe, task.prepare(inputs.datasets, inputs.renderer, inputs.source)
    spec = EngineSpec.of(recipe, inputs.source, context, gpus > 0, inputs.has_images, rollout.sleeps)
    count_engines(rollout, world_size(recipe.parallel), gpus > 0)
    if gpus:
        check_memory(inputs, gpus, spec)
    return inputs, task, spec, gpus


def _start_loop(recipe: Recipe, gpus: int, stack: ExitStack) -> EventLoop:
    if not recipe.ray.address:
        stack.enter_context(cluster.connected(None, gpus))
    loop = EventLoop()
    stack.callback(loop.close)
    return loop


def start_rl(recipe: Recipe, stop: Stop, stack: ExitStack) -> RlRun | None:
    """Everything started ends when `stack` closes. Returns None if the run is already finished."""
    inputs, task, spec, gpus = _checked(recipe, stack)
    if (run := Run.open(inputs, "rl", stack)) is None:
        return None
    recipe, tokenizer = inputs.recipe, inputs.renderer.tokenizer.backend_tokenizer
    replace_file(run.folder.path / "tokenizer.json", tokenizer.to_str())  # for `report`
    loop, stopwatch = _start_loop(recipe, gpus, stack), Stopwatch()
    stop.tell(loop.interrupt)
    sync = WeightSync.start(recipe, spec, run.checkpoint, loop, stopwatch, stack, version=run.progress.step)
    stop.tell(sync.trainer.interrupt)
    return RlRun(run, sync, task.worker(sync.pool, inputs.renderer, recipe.data, stack), stopwatch, stop)


def fill_caches(recipe: Recipe) -> None:
    """Starts the trainer and the engines, which compile their kernels, and ends them. `output` is not touched."""
    with reaping(), ExitStack() as stack:
        inputs, task, spec, gpus = _checked(recipe, stack)
        loop = _start_loop(inputs.recipe, gpus, stack)
        sync = WeightSync.start(inputs.recipe, spec, None, loop, Stopwatch(), stack)
        loop.wait(task.worker(sync.pool, inputs.renderer, recipe.data, stack).probe(inputs.train[0], [0]))
    log.info("The caches are filled.")
