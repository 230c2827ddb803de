"""What vLLM does only on a GPU: sleep, drafts, CUDA graphs and NCCL."""

import asyncio
import subprocess
import sys
from contextlib import contextmanager
from dataclasses import replace

import numpy as np
import pytest

from mcore_rl.algorithms.policy_loss import PolicyLoss
from mcore_rl.distributed.devices import RANKS_PER_GPU
from mcore_rl.inference.engine import Sampling
from mcore_rl.jobs.verify.machine import check_rl
from mcore_rl.recipe.schema import AlgorithmConfig
from mcore_rl.toy.model import gpu_toy_config, write_toy
from tests.inference.test_images import EXAMPLES, gap
from tests.support import rl
from tests.support.rl import change_the_tower, in_trainer, running
from tests.weight_sync.test_adapters import assert_follows

pytestmark = pytest.mark.gpu


@contextmanager
def started(folder, settings, **model):
    subprocess.run([sys.executable, EXAMPLES / "pictures.py", folder], check=True)
    (folder / "text.jsonl").write_text('{"prompt": "Hello"}\n')
    write_toy(folder / "toy", gpu_toy_config(**model), noisy=True)
    common = f"""model.path={folder}/toy data.train={folder}/text.jsonl output={folder}/rl data.cache_dir={folder}
        data.max_length=256 rollout.max_new_tokens=32 reward.function=none
        rollout.gpu_memory=0.03 rollout.max_sequences=32 rollout.engine_args.kv_cache_memory_bytes=1000000000"""
    yield from running(f"{common} {settings}")


def roll_out(rig, temperature=1.0):
    return [one.samples[0] for one in rl.roll_out(rig, temperature=temperature)]


def while_asleep(rig, function):
    with rig.sync.trainers_turn():
        in_trainer(rig, function)
        rig.sync.update_weights(rig.pool.version + 1)


def test_a_frozen_tower_outlives_sleep_and_its_features_do_not(tmp_path):
    """The weights pass through host memory, and the optimizer leaves the GPU."""
    settings = f"data.train={tmp_path}/rl.jsonl rollout.transport=host rollout.offload=true"
    with started(tmp_path, settings) as rig:
        stale = roll_out(rig)
        while_asleep(rig, lambda rank: None)
        assert gap(rig, roll_out(rig)) < 0.05
        while_asleep(rig, change_the_tower)
        assert gap(rig, roll_out(rig)) < min(0.05, gap(rig, stale) / 3)


def test_the_mtp_head_in_vllm_follows_the_trainer(tmp_path):
    """Over NCCL. The head learns the policy's own greedy text, so vLLM comes to accept its drafts."""
    with started(
        tmp_path, "rollout.draft_tokens=1 rollout.cuda_graphs=false train.mtp_loss=1 rollout.transport=broadcast"
    ) as rig:
        greedy = roll_out(rig, 0.0)
        before = rig.wait(rig.pool.metrics())["rollout/draft_acceptance"]

        def learn(rank):
            for sample in greedy:
                sample.target_data = {"advantages": np.zeros(sample.num_targets, np.float32)}
            for _ in range(40):
                rank.trainer.forward_backward(greedy, PolicyLoss(AlgorithmConfig()))
                rank.trainer.step(2e-3)

        while_asleep(rig, learn)
        roll_out(rig, 0.0)
        after = rig.wait(rig.pool.metrics())["rollout/draft_acceptance"]
        print(f"Accepted drafts: {before:.3f}, then {after:.3f}")
        assert after > before + 0.4
        assert gap(rig, roll_out(rig)) < 0.05


def test_routes_and_a_sync_in_flight_hold_in_cuda_graphs(tmp_path):
    settings = "algorithm.router_replay=true rollout.partial=true rollout.max_new_tokens=2000"
    settings += " rollout.draft_tokens=3 rollout.engine_args.scheduler_cls=tests.support.depths.Restless"
    with started(tmp_path, settings, moe=True) as rig:

        async def begin():
            requests = [rig.pool.generate(0, [5, 6, 7], Sampling(length)) for length in (40, 1500, 2000)]
            tasks = list(map(asyncio.create_task, requests))
            await tasks[0]
            return tasks

        async def finish(tasks):
            return [(await task).to_sample([5, 6, 7]) for task in tasks]

        tasks = rig.wait(begin())
        assert not tasks[-1].done()
        rig.sync.update_weights(1)
        samples = rig.wait(finish(tasks))
        assert [len(sample.routes) for sample in samples] == [42, 1502, 2002]
        shifted = [replace(sample, routes=np.roll(sample.routes, 1, 0)) for sample in samples]
        assert gap(rig, samples) < min(0.05, gap(rig, shifted) / 1.5)


@pytest.mark.parametrize(
    "settings",
    [
        "parallel.tp=2 rollout.tp=2",
        "parallel.dp=2 rollout.engines=2",
        "rollout.colocate=false rollout.max_staleness=1",
    ],
)
def test_rl_with_ranks_that_share_a_card(tmp_path, monkeypatch, settings):
    monkeypatch.setenv(RANKS_PER_GPU, "2")
    monkeypatch.setenv("CUDA_VISIBLE_DEVICES", "0")
    (row,) = check_rl(tmp_path, settings)
    print(row)
    assert row.passed


@pytest.mark.parametrize(
    "settings", ["rollout.draft_tokens=0", "rollout.draft_tokens=3", "lora.base=fp8 rollout.offload=true"]
)
def test_the_base_of_a_synced_adapter_outlives_sleep(tmp_path, settings):
    with started(
        tmp_path, f"lora.rank=16 rollout.merge_lora=false rollout.max_new_tokens=100 {settings}", moe=True
    ) as rig:
        assert_follows(rig)
        assert_follows(rig)
