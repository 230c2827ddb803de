"""What `doctor --test` checks on this machine's GPUs, or on its CPU if it has none. Each check yields rows."""

import gc
import subprocess
import sys
from collections.abc import Callable, Iterator
from contextlib import ExitStack
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from mcore_rl.bridges.formats import open_model
from mcore_rl.distributed.devices import gpu_count, gpu_places, keep_launch_order
from mcore_rl.distributed.launch import run_ranks
from mcore_rl.distributed.ray import cluster
from mcore_rl.inference.engine import EngineSpec, Sampling
from mcore_rl.inference.transfer.files import FileWeights
from mcore_rl.inference.transfer.source import WeightSource
from mcore_rl.jobs.verify import kernels
from mcore_rl.jobs.verify.compare import FP32_TOLERANCE, LOGPROBS, Finding, errors, fork, random_samples, verify_on_rank
from mcore_rl.jobs.verify.kernel_cases import GROUPS
from mcore_rl.recipe import ParallelConfig, Recipe, load_recipe
from mcore_rl.run.folder import RunFolder
from mcore_rl.toy.model import gpu_toy_config, toy_config, write_toy
from mcore_rl.toy.task import write_task
from mcore_rl.utils.processes import reaping
from mcore_rl.utils.stopwatch import Stopwatch
from mcore_rl.weight_sync.sync import WeightSync

LAYOUTS = {
    2: ["dp=2", "tp=2", "pp=2", "cp=2", "ep=2", "dp=2 fsdp=true"],
    4: ["tp=2 pp=2 ep=2", "cp=2 dp=2 ep=2 fsdp=true"],
    8: ["tp=2 pp=2 dp=2 ep=4"],
}
"""By their number of ranks."""
BF16_TOLERANCE = 0.1
"""Between layouts, which round differently. A gradient that is halved or left out is off by 0.5 or 1."""
SYNC_TOLERANCE, MISMATCH_TOLERANCE = 0.01, 0.05
SMALL_ENGINE = "rollout.gpu_memory=0.03 rollout.max_sequences=16 rollout.engine_args.kv_cache_memory_bytes=1000000000"
REWARD = "def compute_score(solution_str):\n    return sum(solution_str.encode()) % 7\n"


class Row(NamedTuple):
    check: str
    passed: bool | None
    """None if it does not apply to this machine."""
    measured: str

    @classmethod
    def of(cls, check: str, findings: list[Finding]) -> "Row":
        worst = max(findings, key=lambda finding: finding.excess)
        return cls(check, worst.excess <= 1, f"{worst.error:.1e} of {worst.tolerance:.1e} allowed: {worst.name}")


def check_kernels(group: str, _: Path) -> Iterator[Row]:
    for kernel in dict.fromkeys(case.kernel for case in GROUPS[group]):
        cases, name = [case for case in GROUPS[group] if case.kernel == kernel], f"kernel: {kernel}"
        if not gpu_count() or (cases[0].hopper and torch.cuda.get_device_capability() != (9, 0)):
            yield Row(name, None, "not used on this GPU" if gpu_count() else "needs a GPU")
            continue
        worst, differing = [], 0
        for case in cases:
            (finding, *_others), count = kernels.check(case)
            worst.append(Finding(f"{finding.name}, {case.condition}", finding.error, finding.tolerance))
            differing += count
        row, passes = Row.of(name, worst), sum(case.passes for case in cases)
        yield Row(name, row.passed and not differing, f"{row.measured}; {differing} of {passes} passes differ")


def check_layouts(folder: Path) -> Iterator[Row]:
    """Every token goes to every expert, so that rounding changes no choice."""
    keep_launch_order(ParallelConfig(tp=2))
    model = _toy(folder / "model", moe=True, num_experts_per_tok=4)
    findings, expected = run_ranks(1, _on_one_rank, _recipe(model, "dp=1"))
    yield Row.of("one rank against transformers", findings)
    tolerance = BF16_TOLERANCE if gpu_count() else FP32_TOLERANCE
    for ranks, layouts in LAYOUTS.items():
        if ranks <= max(2, gpu_count()):
            results = run_ranks(ranks, _on_layouts, [_recipe(model, layout) for layout in layouts])
            for layout, found in zip(layouts, results, strict=True):
                findings = [Finding(name, error, tolerance) for name, error in errors(found, expected, 2).items()]
                yield Row.of(f"{layout} against one rank", findings)


def check_weight_sync(folder: Path) -> Iterator[Row]:
    """Two ranks with TP and EP replace other weights in an engine. It must then answer as it does from the files."""
    trained, other = (_toy(folder / str(seed), seed, moe=True) for seed in (0, 1))
    engine = f"rollout.engines=1 rollout.transport=broadcast rollout.bucket_mib=1 {SMALL_ENGINE}"
    recipe, on_gpu = _recipe(trained, "tp=2 ep=2 dp=1", engine), bool(gpu_count())
    spec = EngineSpec.of(recipe, open_model(trained), 64, on_gpu, vision=False, sleeps=True)
    with reaping(), ExitStack() as stack:
        loop = cluster.start(None, gpu_places(), stack)
        sync = WeightSync(recipe, spec, loop, Stopwatch(), stack)
        trainer, pool = sync.trainer, sync.pool
        loop.wait(pool.start(loop.asyncio.create_task(trainer.start(recipe, spec.source, None))))

        def logprobs_after(weights: WeightSource) -> np.ndarray:
            if spec.sleeps:
                loop.wait(pool.sleep())
            loop.wait(pool.update_weights(weights))
            return loop.wait(pool.generate(0, [5, 6, 7], Sampling(16, temperature=0))).logprobs

        expected, weights = logprobs_after(FileWeights(spec, trained, None)), sync.weights
        for weights.transport in ("broadcast", "host", "ipc") if on_gpu else ("broadcast", "host"):
            sources = FileWeights(spec, other, None), weights, weights
            before, *after = (float(np.abs(logprobs_after(source) - expected).max()) for source in sources)
            passed = all(difference < SYNC_TOLERANCE < before for difference in after)
            measured = f"log-probabilities off by {before:.1e} before, and {max(after):.1e} after"
            yield Row(f"weight sync by {weights.transport}", passed, measured)


def check_rl(folder: Path, settings: str = "parallel.tp=2 rollout.tp=2") -> Iterator[Row]:
    """The command itself, on all GPUs that make pairs."""
    pairs = max(1, gpu_count() // 2)
    write_task(folder, chats=0)
    (folder / "reward.py").write_text(REWARD)
    (folder / "rl.yaml").write_text("{data: {train: rl.jsonl, cache_dir: cache}, reward: {function: reward.py}}")
    overrides = f"""model.path={_toy(folder / "model").name} output=run train.steps=3 train.batch_size={4 * pairs}
        train.lr=1e-4 rollout.n=4 rollout.max_new_tokens=24 parallel.dp={pairs} {SMALL_ENGINE} {settings}"""
    subprocess.run([sys.executable, "-m", "mcore_rl", "rl", "rl.yaml", *overrides.split()], cwd=folder, check=True)
    steps = RunFolder(folder / "run").metrics()
    mismatch = max(step["rollout/logprob_diff_mean"] for step in steps)
    learns = len(steps) == 3 and all(step["actor/grad_norm"] for step in steps)  # one that is not finite is null
    measured = f"sampler and trainer differ by {mismatch:.1e} of {MISMATCH_TOLERANCE:.1e} allowed"
    yield Row(f"3 RL steps, {settings}", learns and mismatch < MISMATCH_TOLERANCE, measured)


CHECKS: dict[str, Callable[[Path], Iterator[Row]]] = {
    **{f"kernels: {group}": partial(check_kernels, group) for group in GROUPS},
    "layouts": check_layouts,
    "weight sync": check_weight_sync,
    "RL": check_rl,
}


def _toy(folder: Path, seed: int = 0, **options: Any) -> Path:
    config = gpu_toy_config(**options) if gpu_count() else toy_config(tied=False, **options)
    return write_toy(folder, config, seed=seed, noisy=True)


def _recipe(model: Path, layout: str, settings: str = "") -> Recipe:
    own = [f"model.dtype={'bfloat16' if gpu_count() else 'float32'}", "train.tokens_per_microbatch=160"]
    recipe = load_recipe(None, [*own, *(f"parallel.{key}" for key in layout.split()), *settings.split()])
    recipe.model.path = str(model)
    return recipe


def _on_one_rank(recipe: Recipe) -> tuple[list[Finding], dict[str, torch.Tensor]]:
    return verify_on_rank(recipe), _on_layouts([recipe])[0]


def _on_layouts(recipes: list[Recipe]) -> list[dict[str, torch.Tensor]]:
    """For each, the gradients of one pass, and the log-probabilities of a pass without gradients."""
    from mcore_rl.trainer import Trainer

    results = []
    for recipe in recipes:
        trainer = Trainer(recipe)
        samples = random_samples(trainer.model.vocab_size)
        samples += [fork(samples[1], length, samples[3]) for length in (40, 50)]
        logprobs = torch.from_numpy(np.concatenate(trainer.logprobs(samples)))
        trainer.forward_backward(samples)
        gradients = {name: tensor.to("cpu", copy=True) for name, tensor in trainer.export_weights("gradient")}
        results.append(gradients | {LOGPROBS: logprobs})
        del trainer
        gc.collect()
    return results
