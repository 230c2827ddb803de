"""What is settled for the engines and the cluster before anything starts, and what the log says."""

import json
import shutil
from contextlib import nullcontext
from dataclasses import replace

import numpy as np
import pytest
import torch

from mcore_rl.algorithms.statistics import Tally
from mcore_rl.bridges.formats import open_model
from mcore_rl.cli import main
from mcore_rl.data.episode import Episode, Score
from mcore_rl.data.sample import Sample
from mcore_rl.distributed.ray.cluster import check_addresses
from mcore_rl.errors import UserError
from mcore_rl.inference.engine import EngineSpec
from mcore_rl.inference.vllm.arguments import engine_arguments
from mcore_rl.inference.vllm.engine import VllmEngine
from mcore_rl.jobs.rl.monitor import Monitor
from mcore_rl.recipe import load_recipe
from mcore_rl.rollout.records import measure
from mcore_rl.run.folder import RunFolder
from mcore_rl.run.trackers import tracking
from mcore_rl.toy.model import write_toy
from mcore_rl.utils.logs import start_logging
from mcore_rl.utils.stopwatch import Stopwatch
from tests.support.families import FAMILIES
from tests.support.rl import Command, prompt


def gpu_arguments(model, folder, *settings):
    recipe = load_recipe(None, ["rollout.max_new_tokens=8", *settings])
    spec = EngineSpec.of(recipe, open_model(model), 512, True, False, True)
    VllmEngine.check_spec(spec)
    return engine_arguments(spec, folder)


@pytest.mark.parametrize("asked", ["rollout.prefix_cache=true", "rollout.engine_args.enable_prefix_caching=true"])
def test_drafts_without_replayssm_turn_a_recurrent_models_prefix_cache_off(toys, tmp_path, capsys, asked):
    start_logging()
    assert gpu_arguments(toys("short"), tmp_path, asked)["enable_prefix_caching"]
    assert gpu_arguments(toys("short"), tmp_path, asked, "rollout.draft_tokens=7")["enable_prefix_caching"]
    assert not gpu_arguments(toys("short"), tmp_path, asked, "rollout.draft_tokens=8")["enable_prefix_caching"]
    assert "The prefix cache is off: with rollout.draft_tokens" in capsys.readouterr().err


def test_the_states_type_reaches_vllm(toys, tmp_path):
    settings = [], ["rollout.state_dtype=float16"]
    kinds = [gpu_arguments(toys("short"), tmp_path, *own)["mamba_ssm_cache_dtype"] for own in settings]
    assert kinds == ["float32", "float16"]


def test_an_lfm2_with_a_head_of_its_own_is_refused(tmp_path):
    with pytest.raises(UserError, match="ties LFM2's head"):
        gpu_arguments(
            write_toy(tmp_path, FAMILIES["lfm2"] | {"tie_embedding": False, "max_position_embeddings": 4096}), tmp_path
        )


@pytest.mark.parametrize(
    ("model", "settings", "expected"),
    [("short", [], True), ("nemotron", [], True), ("dense", ["rollout.pp=2"], False), ("granite", [], False)],
)
def test_replay_ssm_is_on_wherever_vllm_has_it(toys, tmp_path, model, settings, expected):
    assert gpu_arguments(toys(model), tmp_path, *settings)["use_replayssm"] is expected


def test_router_replay_gets_the_prefix_cache_that_vllm_needs_for_it(toys, tmp_path):
    settings = "rollout.prefix_cache=false", "algorithm.router_replay=true"
    assert gpu_arguments(toys("short-moe"), tmp_path, *settings)["enable_prefix_caching"]


def test_offloading_an_engines_weights_is_refused():
    with pytest.raises(UserError, match="may not set cpu_offload_gb"):
        VllmEngine.check_settings(load_recipe(None, ["rollout.engine_args.cpu_offload_gb=4"]).rollout)


@pytest.mark.parametrize("command", ["sft", "rl", "doctor"])
def test_a_driver_that_is_too_old_is_refused(demo, tmp_path, capsys, monkeypatch, command):
    monkeypatch.setattr(torch.cuda, "device_count", lambda: 8)
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    arguments = [] if command == "doctor" else [str(demo[0] / f"{command}.yaml"), f"output={tmp_path}/run"]
    assert main([command, *arguments]) == (1 if command == "doctor" else 2)
    assert "NVIDIA driver 580 or later" in "".join(capsys.readouterr())
    assert not (tmp_path / "run").exists()


def test_a_relative_model_path_is_resolved_once(toys, monkeypatch):
    monkeypatch.chdir(toys("short").parent)
    source = open_model(toys("short").name)
    monkeypatch.chdir("/")
    assert source.read("model.norm.weight", 0, 64).shape == (64,)


@pytest.mark.parametrize(
    ("address", "hosts", "refused"),
    [
        ("127.0.0.1:6379", ["127.0.0.1", "127.0.0.1"], False),
        ("127.0.0.1:6379", ["192.0.2.1"], False),
        ("192.0.2.1:6379", ["192.0.2.1", "192.0.2.2"], False),
        ("localhost:6379", ["192.0.2.1", "192.0.2.2"], True),
        ("192.0.2.1:6379", ["127.0.0.1", "192.0.2.2"], True),
    ],
)
def test_loopback_is_refused_on_a_cluster_of_several_machines(address, hosts, refused):
    with pytest.raises(UserError, match="loopback") if refused else nullcontext():
        check_addresses(address, hosts)


def test_a_fresh_run_in_the_same_place_has_another_weights_and_biases_id(tmp_path, monkeypatch):
    wandb = pytest.importorskip("wandb")
    monkeypatch.setenv("WANDB_MODE", "offline")
    monkeypatch.setenv("WANDB_ERROR_REPORTING", "false")
    recipe, ids = load_recipe(None, ["logging.wandb_project=p", "logging.tensorboard=false"]), []
    for fresh in (True, False, True):
        if fresh:
            shutil.rmtree(tmp_path / "run", ignore_errors=True)
            (tmp_path / "run").mkdir()
            RunFolder(tmp_path / "run").mark()
        with tracking(recipe, RunFolder(tmp_path / "run"), 1):
            ids.append(wandb.run.id)
    assert ids[0] == ids[1] != ids[2]


def batch_with(*rewards, truncated=False):
    sample = Sample([1, 2], [0, 1], {"rollout_logprobs": np.zeros(1)})
    episode = Episode(prompt(), 0, [sample], turn_lengths=[1], truncated=truncated)
    groups = [[replace(episode, score=Score(reward)) for reward in group] for group in rewards]
    return Tally().merge(*(measure([group], [], 1, 64) for group in groups))


def test_a_run_that_cannot_learn_says_so(tmp_path, capsys):
    start_logging()
    monitor = Monitor(RunFolder(tmp_path), load_recipe(None, ["reward.function=gsm8k"]), Stopwatch(), 1, 1.0)
    for _ in range(12):
        assert monitor.rollouts(batch_with([0, 1], [1, 1]))["rollout/flat_groups"] == 0.5
    assert not capsys.readouterr().err
    for _ in range(12):
        monitor.rollouts(batch_with([0, 0], [0, 0], truncated=True))
    said = capsys.readouterr().err
    assert said.count("within every group have been equal") == 2
    assert "100% of the responses are cut at rollout.max_new_tokens" in said and "reward.function (gsm8k)" in said


@pytest.mark.full
def test_a_data_source_stays_text_in_the_log(demo, tmp_path):
    row = {"prompt": "12345", "answer": "54321", "data_source": "a\x1b[2J\nWarning: forged"}
    (tmp_path / "rows.jsonl").write_text(json.dumps(row) + "\n")
    settings = [f"data.val={tmp_path}/rows.jsonl"]
    said = Command("rl", demo[0] / "rl.yaml", f"output={tmp_path}/run", "train.steps=1", *settings).finish().output
    assert "\x1b[2J" not in said and "\nWarning: forged" not in said
    assert said.count(r"a\x1b[2J\nWarning: forged") == 2
