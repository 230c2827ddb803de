"""What vLLM does only on a GPU: sleep, drafts, and the transports there."""

import asyncio
import os
import subprocess
import sys
from contextlib import ExitStack, contextmanager
from dataclasses import replace

import numpy as np
import pytest
import torch

from mcore_rl.algorithms.policy_loss import PolicyLoss
from mcore_rl.bridges.formats import open_model
from mcore_rl.distributed import cluster
from mcore_rl.distributed.placement import place
from mcore_rl.inference.engine import EngineSpec, Sampling
from mcore_rl.inference.pool import EnginePool
from mcore_rl.inference.transfer.files import FileWeights
from mcore_rl.recipe import load_recipe
from mcore_rl.recipe.schema import AlgorithmConfig
from mcore_rl.toy.model import write_toy
from mcore_rl.trainer.remote import RemoteTrainer
from mcore_rl.utils.event_loop import EventLoop
from mcore_rl.utils.processes import reaping
from mcore_rl.weight_sync.rank import SendingRank
from mcore_rl.weight_sync.source import TrainerWeights
from tests.rl import helpers
from tests.rl.helpers import change_the_tower, gpu_toy_config, in_trainer, running
from tests.rl.test_images import EXAMPLES, gap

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


def play(rig, temperature=1.0):
    return [one.samples[0] for one in helpers.play(rig, temperature=temperature)]


def while_asleep(rig, function):
    with rig.sync.trainers_turn():
        in_trainer(rig, function)
        rig.sync.push(rig.pool.version + 1)


def test_a_frozen_tower_outlives_sleep_and_its_features_do_not(tmp_path):
    """The weights pass through host memory, and the optimizer leaves the GPU."""
    settings = f"data.train={tmp_path}/rl.jsonl rollout.transport=host rollout.offload=true"
    with started(tmp_path, settings) as rig:
        stale = play(rig)
        while_asleep(rig, lambda rank: None)
        assert gap(rig, play(rig)) < 0.05
        while_asleep(rig, change_the_tower)
        assert gap(rig, play(rig)) < min(0.05, gap(rig, stale) / 3)


def test_the_mtp_head_in_vllm_follows_the_trainer(tmp_path):
    """Over NCCL. The head learns the policy's own greedy text, so vLLM comes to accept its drafts."""
    with started(
        tmp_path, "rollout.draft_tokens=1 rollout.cuda_graphs=false train.mtp_loss=1 rollout.transport=broadcast"
    ) as rig:
        greedy = play(rig, 0.0)
        before = rig.wait(rig.pool.metrics())["rollout/draft_acceptance"]

        def learn(rank):
            for sample in greedy:
                sample.target_data = {"advantages": np.zeros(sample.num_targets, np.float32)}
            for _ in range(40):
                rank.trainer.forward_backward(greedy, PolicyLoss(AlgorithmConfig()))
                rank.trainer.step(2e-3)

        while_asleep(rig, learn)
        play(rig, 0.0)
        after = rig.wait(rig.pool.metrics())["rollout/draft_acceptance"]
        print(f"Accepted drafts: {before:.3f}, then {after:.3f}")
        assert after > before + 0.4
        assert gap(rig, play(rig)) < 0.05


def test_routes_and_a_push_in_flight_hold_in_cuda_graphs(tmp_path):
    settings = "algorithm.router_replay=true rollout.partial=true rollout.max_new_tokens=2000"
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
        rig.sync.push(1)
        samples = rig.wait(finish(tasks))
        assert [len(sample.routes) for sample in samples] == [42, 1502, 2002]
        shifted = [replace(sample, routes=np.roll(sample.routes, 1, 0)) for sample in samples]
        assert gap(rig, samples) < min(0.05, gap(rig, shifted) / 1.5)


def test_ranks_that_share_the_card_push_in_parallel(tmp_path):
    """Two ranks with TP and EP send over NCCL, then by each other transport. The reference is a load from the files."""
    on_gpu = torch.cuda.is_available()
    trained, other = (
        write_toy(tmp_path / str(seed), gpu_toy_config(moe=True), seed=seed, noisy=True) for seed in (0, 1)
    )
    settings = f"""model.path={trained} parallel.tp=2 parallel.ep=2 parallel.dp=1 rollout.transport=broadcast
        rollout.bucket_mib=1 rollout.cuda_graphs=false rollout.gpu_memory=0.03 rollout.max_sequences=32
        rollout.engine_args.kv_cache_memory_bytes=1000000000"""
    recipe = load_recipe(None, settings.split())
    spec = EngineSpec.of(recipe, open_model(trained), 288, on_gpu, vision=False, sleeps=True)
    with reaping(), cluster.connected(None, int(on_gpu)), ExitStack() as stack:
        (slot,), engine_slots = place(recipe.rollout, 1, on_gpu)
        # NCCL refuses two ranks on one GPU, unless it takes them for different hosts.
        hosts = [{"NCCL_HOSTID": f"trainer-{os.getpid()}-{rank}"} for rank in range(2)]
        stack.callback((loop := EventLoop()).close)
        trainer = RemoteTrainer(loop, [replace(slot, environment=slot.environment | own) for own in hosts], SendingRank)
        stack.callback(trainer.close)
        stack.callback((pool := EnginePool(loop, spec, engine_slots)).close)
        loop.wait(pool.start(loop.asyncio.create_task(trainer.start(recipe, spec.source, None))))

        def greedy_after(weights):
            if spec.sleeps:
                loop.wait(pool.sleep())
            loop.wait(pool.push(weights))
            return loop.wait(pool.generate(0, [5, 6, 7], Sampling(16, temperature=0)))

        expected, weights = greedy_after(FileWeights(spec, trained, None)), TrainerWeights(spec, trainer)
        for weights.transport in ["broadcast", "host"] + ["ipc"] * on_gpu:
            assert greedy_after(FileWeights(spec, other, None)).tokens.tolist() != expected.tokens.tolist()
            for pushed in (greedy_after(weights), greedy_after(weights)):
                assert pushed.tokens.tolist() == expected.tokens.tolist()
                assert np.abs(pushed.logprobs - expected.logprobs).max() < 0.01
            assert [(route.sender, route.transport) for route in weights.routes] == [
                (0, weights.transport),
                (1, weights.transport),
            ]
            print(weights.describe())
