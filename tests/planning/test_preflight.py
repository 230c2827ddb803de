"""The check with which a run starts."""

import subprocess
import sys
from dataclasses import replace
from functools import partial
from types import SimpleNamespace

import pytest

from mcore_rl.errors import UserError
from mcore_rl.jobs import preflight
from mcore_rl.jobs.dry_run import ConfigSource, checked_engine
from mcore_rl.planning.memory import GIB
from mcore_rl.planning.nodes import Cluster
from mcore_rl.recipe import load_recipe
from mcore_rl.run.inputs import Inputs
from tests.planning.helpers import write_config

BY_HAND = ["train.recompute=none", "train.tokens_per_microbatch=16384", "train.optimizer_on_host=false"]


def inputs(folder, settings):
    source = ConfigSource(write_config(folder, "2B"))
    recipe = load_recipe(None, [*BY_HAND, *settings.split()])
    return Inputs(recipe, source, None, SimpleNamespace(longest=8192, median_length=100), None)


@pytest.fixture
def warnings(monkeypatch):
    monkeypatch.setattr(preflight.log, "warning", (said := []).append)
    return said


@pytest.mark.parametrize(
    ("settings", "kind", "sizes", "cause"),
    [
        ("", "gpu_bytes", (67, 60, 56), "while training"),  # it needs 66 GiB
        ("train.optimizer_on_host=true", "host_bytes", (26, 23, 21), "host memory"),  # 21 GiB of state, and a process
    ],
)
def test_a_near_miss_is_a_warning_and_a_wide_one_an_error(tmp_path, warnings, settings, kind, sizes, cause):
    run, (enough, near, short) = (
        inputs(tmp_path, settings),
        (replace(Cluster(1, 80 * GIB), **{kind: size * GIB}) for size in sizes),
    )
    preflight.fitted(run, enough)
    assert not warnings
    preflight.fitted(run, near)
    assert cause in warnings[0]
    with pytest.raises(UserError, match=cause):
        preflight.fitted(run, short)


def test_an_engine_with_no_room_for_a_cache_is_refused(tmp_path):
    run = inputs(tmp_path, "rollout.gpu_memory=0.05")
    with pytest.raises(UserError, match=r"rollout\.gpu_memory"):
        preflight.fitted(run, Cluster(1, 80 * GIB), partial(checked_engine, source=run.source))


@pytest.mark.gpu
def test_this_machine_is_measured(tmp_path):
    preflight.fitted(inputs(tmp_path, "train.recompute=full lora.rank=8"), preflight.local_cluster(1, False))
    with pytest.raises(UserError, match="while training"):
        preflight.fitted(inputs(tmp_path, "train.tokens_per_microbatch=500000"), preflight.local_cluster(1, False))


def test_a_run_takes_what_fits_and_keeps_it_when_it_resumes(tmp_path):
    run = replace(inputs(tmp_path, ""), recipe=load_recipe(None, ["train.tokens_per_microbatch=16384"]))
    assert preflight.fitted(run, Cluster(1, 80 * GIB)) == run.recipe
    assert preflight.fitted(run, Cluster(1, 60 * GIB)).train == replace(run.recipe.train, recompute="auto")
    assert preflight.fitted(run, Cluster(1, 80 * GIB), stored={"train.recompute": "full"}).train.recompute == "full"
    assert preflight.fitted(run, Cluster(1, 60 * GIB), stored={"train.recompute": "none"}).train.recompute == "auto"


@pytest.mark.parametrize(
    ("prompt", "settings", "least", "most"),
    [(100, "", 4096, 16384), (30000, "", 34000, 39000), (30000, "train.share_prefixes=false", 4096, 16384)],
)
def test_a_micro_batch_has_room_for_several_responses_to_a_long_prompt(tmp_path, prompt, settings, least, most):
    source = ConfigSource(write_config(tmp_path, "4B"))
    settings += f" lora.rank=16 data.max_length={prompt} rollout.max_new_tokens=1024"
    run = Inputs(load_recipe(None, settings.split()), source, None, SimpleNamespace(longest=prompt), None)
    run.train.median_length = prompt
    chosen = preflight.fitted(run, Cluster(1, 80 * GIB), partial(checked_engine, source=source))
    assert least <= chosen.train.tokens_per_microbatch <= most


def test_an_engine_without_a_trainer_takes_the_room_that_its_model_needs(tmp_path):
    source = ConfigSource(write_config(tmp_path, "9B"))
    run, engine = Inputs(load_recipe(), source, None, None, None), partial(checked_engine, source=source)
    assert preflight.fitted(run, Cluster(1, 32 * GIB), engine, learns=False).rollout.gpu_memory == 0.85
    assert preflight.fitted(run, Cluster(2, 20 * GIB), engine, learns=False).rollout.tp == 2


def test_neither_the_planner_nor_rls_driver_waits_for_megatron_to_import():
    program = "import sys, mcore_rl.cli.plan, mcore_rl.jobs.rl.loop; sys.exit('megatron.core' in sys.modules)"
    assert subprocess.run([sys.executable, "-c", program]).returncode == 0
