"""The check with which a run starts."""

from dataclasses import replace
from types import SimpleNamespace

import pytest

from mcore_rl.errors import UserError
from mcore_rl.planning.memory import GIB
from mcore_rl.planning.nodes import Cluster
from mcore_rl.recipe import load_recipe
from mcore_rl.run import preflight
from mcore_rl.run.dry_run import ConfigSource, checked_engine
from mcore_rl.run.inputs import Inputs, checked_for_training
from tests.planning.helpers import write_config


def inputs(folder, settings):
    source = ConfigSource(write_config(folder, "2B"))
    recipe = checked_for_training(load_recipe(None, settings.split()), source, 1)
    return Inputs(recipe, source, None, SimpleNamespace(longest=8192), None)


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
    preflight.check_fit(run, enough)
    assert not warnings
    preflight.check_fit(run, near)
    assert cause in warnings[0]
    with pytest.raises(UserError, match=cause):
        preflight.check_fit(run, short)


def test_an_engine_with_no_room_for_a_cache_is_refused(tmp_path):
    run = inputs(tmp_path, "rollout.gpu_memory=0.05")
    with pytest.raises(UserError, match=r"rollout\.gpu_memory"):
        preflight.check_fit(run, Cluster(1, 80 * GIB), checked_engine(run.recipe, run.source))


@pytest.mark.gpu
def test_this_machine_is_measured(tmp_path):
    preflight.check_memory(inputs(tmp_path, "train.recompute=full lora.rank=8"), 1)
    with pytest.raises(UserError, match="while training"):
        preflight.check_memory(inputs(tmp_path, "train.tokens_per_microbatch=500000"), 1)
