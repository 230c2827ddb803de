"""`sample`: scored episodes for every row of the data, as a file that `sft` can train on."""

import asyncio
import json
from collections import deque
from contextlib import ExitStack
from dataclasses import asdict
from pathlib import Path
from typing import Any

from mcore_rl.bridges.locate import read_json
from mcore_rl.bridges.ownership import describe_file, refusal
from mcore_rl.bridges.source import Source
from mcore_rl.data.dataset import PromptDataset
from mcore_rl.data.held_out import training_rows
from mcore_rl.data.problems import plural
from mcore_rl.errors import UserError
from mcore_rl.inference.sampler import Sampler
from mcore_rl.recipe import Recipe, require
from mcore_rl.rollout.server import Purpose, WorkerSpec
from mcore_rl.rollout.task import Task
from mcore_rl.rollout.worker_group import Played, RolloutBatch, WorkerGroup
from mcore_rl.run.folder import replace_file, writing
from mcore_rl.run.inputs import load_renderer
from mcore_rl.run.run import folder_of
from mcore_rl.run.trained_model import open_trained
from mcore_rl.utils.event_loop import cancel
from mcore_rl.utils.logs import log, progress_bar
from mcore_rl.utils.processes import reaping

SAMPLES, STATE = "samples.jsonl", "sample.json"
MOST_WAITING = 8
"""Groups are written in the data's order. So many times as many as are playing may wait behind a slow one."""


def run_sample(recipe: Recipe) -> None:
    require(recipe, "model.path", "data.train", "output")
    folder = folder_of(recipe)
    path, state_path = folder.path / SAMPLES, folder.path / STATE
    with reaping(), ExitStack() as stack:
        recipe, source = open_trained(recipe)
        task, renderer = Task(recipe.rollout, recipe.reward, keeps_chats=True), load_renderer(recipe, source)
        prompts = training_rows(task.load_prompts, renderer, recipe.data)
        context = task.prepare([prompts], renderer, source)
        stack.enter_context(folder.locked(".sample.lock"))
        identity = _identity(recipe, source, prompts)
        if _is_finished(path, state_path, identity):
            log.info(f"{path} is already finished. To sample again, change output.")
            return
        log.info(prompts.summary())
        replace_file(state_path, json.dumps({"identity": identity}))
        if first := _resume(path, recipe.rollout.n):
            log.info(f"Resuming after {plural(first, 'row')} of {len(prompts):,}.")
        workers = WorkerGroup(WorkerSpec(recipe, {Purpose.SAMPLE: prompts}))
        sampler = stack.enter_context(Sampler(recipe, source, context, prompts.has_images, workers.start))
        stack.callback(workers.close)
        with writing(path):
            path.touch()
            dropped = sampler.loop.wait(_play(workers, range(first, len(prompts)), path))
        replace_file(state_path, json.dumps({"identity": identity, "finished_bytes": path.stat().st_size}))
    log.info(
        f"The episodes are in {path}." + f" {plural(dropped, 'episode')} failed, and were left out." * bool(dropped)
    )


async def _play(workers: WorkerGroup, rows: range, path: Path) -> int:
    """Appends the rows' episodes to the file. Returns the count of those that failed."""
    config, dropped, end, first = workers.config, 0, path.stat().st_size, rows.start
    at_once = -(-2 * config.max_sequences * len(workers.pool.actors) // config.n)  # so that the engines never run dry
    turns, waiting = asyncio.Semaphore(at_once), deque[asyncio.Task[Played]]()

    async def group(row: int) -> Played:
        async with turns:
            return await workers.play(Purpose.SAMPLE, [(row, row)])[0]

    try:
        with progress_bar(initial=first, total=rows.stop, unit="row") as bar:
            while first < rows.stop:
                for later in range(first + len(waiting), min(first + MOST_WAITING * at_once, rows.stop)):
                    waiting.append(asyncio.create_task(group(later)))
                ready = [await waiting.popleft()]
                while waiting and waiting[0].done() and not waiting[0].exception():
                    ready.append(waiting.popleft().result())
                end = await workers.write(Purpose.SAMPLE, path, RolloutBatch(ready), end, first)
                dropped += sum(config.n - one.report.lines for one in ready)
                first += len(ready)
                bar.update(len(ready))
    finally:
        await cancel(waiting)
    return dropped


def _identity(recipe: Recipe, source: Source, prompts: PromptDataset) -> dict[str, Any]:
    """Returns what has to stay the same for the lines of one file to be alike."""
    adapter = sorted(Path(recipe.lora.path).rglob("*.safetensors")) if recipe.lora.path else []
    identity = {
        "the model": [source.fingerprint(), source.checksum, *map(describe_file, adapter)],
        "the data": prompts.fingerprint,
        "reward.function": recipe.reward.function,
        "reward.by_source": recipe.reward.by_source,
    }
    keys = ("n", "temperature", "max_new_tokens", "max_turns", "environment", "tools")
    rollout, later = asdict(recipe.rollout), ("agent", "stop", "max_turn_tokens", "max_context", "by_source")
    identity |= {"reward.kwargs": recipe.reward.kwargs} if recipe.reward.kwargs else {}
    return identity | {f"rollout.{key}": rollout[key] for key in (*keys, *filter(rollout.get, later))}


def _is_finished(path: Path, state_path: Path, identity: dict[str, Any]) -> bool:
    state = read_json(state_path) if state_path.exists() else {}
    if "identity" not in state and (taken := [one for one in (state_path, path) if one.exists()]):
        raise refusal(taken[0], "Move it away, or change output.")
    if not (path.exists() and path.stat().st_size):
        return False
    if changed := [name for name in identity | state["identity"] if state["identity"].get(name) != identity.get(name)]:
        raise UserError(f"Cannot go on with {path}: {' and '.join(changed)} changed since it was begun. Change output.")
    return state.get("finished_bytes") == path.stat().st_size


def _resume(path: Path, n: int) -> int:
    """Cuts off the group that a kill left unfinished, and returns the index of the first row to play."""
    if not path.exists():
        return 0
    last, lines, start, end = -1, 0, 0, 0
    with path.open("r+b") as file:
        for number, line in enumerate(file, 1):
            if not line.endswith(b"\n") or b"\0" in line:  # a worker had not written its part yet
                break
            try:
                index = json.loads(line)["group"]
            except (ValueError, LookupError, TypeError):
                raise UserError(
                    f"{path}, line {number} is not one of its episodes. Remove it, or change output."
                ) from None
            if index < last:
                raise UserError(f"{path}, line {number} is out of order, so the file has been edited. Change output.")
            if index != last:
                last, lines, start = index, 0, end
            lines, end = lines + 1, end + len(line)
        whole = lines >= n or last < 0
        file.truncate(end if whole else start)
    return last + whole
