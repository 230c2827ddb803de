"""With `rollout.merge_lora=false`, real vLLM keeps the base, its experts also in FP8, and gets only the adapters."""

import json
import re
from contextlib import contextmanager

import numpy as np
import pytest
import torch

from mcore_rl import load_recipe
from mcore_rl.cli import main
from mcore_rl.data.sample import Sample
from mcore_rl.errors import RunError, UserError
from mcore_rl.inference.engine import Sampling
from mcore_rl.jobs.dry_run import ConfigSource, checked_engine
from mcore_rl.planning.engine import estimate_engine
from mcore_rl.planning.memory import GIB
from mcore_rl.planning.nodes import Cluster
from mcore_rl.planning.plan import Planner
from mcore_rl.recipe.layout import resolve_layout
from mcore_rl.toy.model import write_toy
from tests.bridges import test_block_fp8
from tests.support.models import published
from tests.support.rl import in_trainer, running

TOKENS = np.arange(40, 104)
PROBE = Sample(TOKENS, np.arange(len(TOKENS)) > 0)


@contextmanager
def started(model, folder, settings):
    (folder / "text.jsonl").write_text('{"prompt": "Hello"}\n')
    common = f"""model.path={model} data.train={folder}/text.jsonl output={folder}/rl data.cache_dir={folder}
        rollout.max_new_tokens=100 reward.function=none lora.rank=4 rollout.merge_lora=false rollout.bucket_mib=0.05"""
    yield from running(f"{common} {settings}")


def in_engine(rig):
    return rig.wait(rig.pool.generate(0, TOKENS.tolist(), Sampling(scores_prompt=0))).prompt_scores[1][:, 0]


def learn_and_sync(rig):
    """Returns how far the trainer moved, and how far the engine then is from it. Medians, for a router's near ties."""
    trainer = rig.trainer.as_one
    (before,) = trainer.logprobs([PROBE])
    with rig.sync.trainers_turn():
        for _ in range(3):
            trainer.forward_backward([PROBE])
            trainer.step(1e-2)
        rig.sync.update_weights(rig.pool.version + 1)
    (after,) = trainer.logprobs([PROBE])
    return np.median(np.abs(after - before)), np.median(np.abs(after - in_engine(rig)))


def assert_follows(rig):
    moved, gap = learn_and_sync(rig)
    assert gap < min(0.06, moved / 5), (moved, gap)


def test_only_the_adapters_are_sent(toys, tmp_path):
    def scale_the_base(factor):
        def scale(rank):
            for shard in rank.trainer.weights.own(rank.trainer.source.rules):
                shard.weight.data *= factor

        in_trainer(rig, scale)

    with started(toys("short-moe"), tmp_path, "lora.targets=[experts,q_proj,in_proj_z,lm_head]") as rig:
        assert_follows(rig)
        assert_follows(rig)
        expected = in_engine(rig)
        scale_the_base(2)
        rig.sync.update_weights(3)
        np.testing.assert_array_equal(in_engine(rig), expected)

        def spoil(rank):
            rank.trainer.weights.trained[-1].weight.data[0] = torch.nan

        in_trainer(rig, spoil)
        with pytest.raises(RunError, match="not finite"):
            rig.sync.update_weights(4)


@pytest.mark.full
def test_a_restarted_engine_gets_the_base_again(toys, tmp_path):
    with started(toys("short"), tmp_path, "") as rig:
        assert_follows(rig)
        expected = in_engine(rig)
        rig.pool.actors[0].kill()
        np.testing.assert_array_equal(in_engine(rig), expected)
        assert rig.pool.restarts == 1


@pytest.mark.full
@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("moe", "parallel.pp=2 parallel.ep=2 rollout.tp=2 rollout.expert_parallel=true"),
        ("short-moe", "parallel.tp=2 parallel.etp=2 rollout.tp=2 rollout.colocate=false lora.base=fp8"),
        ("qwen3", "lora.targets=[lm_head] rollout.pp=2"),
        ("qwen3-moe", "parallel.dp=2 parallel.fsdp=true"),
        ("gemma-moe", "rollout.pp=2"),
        *((model, "") for model in ("qwen3-next", "lfm2", "gpt-oss", "granite-moe", "nemotron-latent", "deepseek")),
    ],
)
def test_the_engine_follows_the_trainer(toys, tmp_path, model, settings):
    with started(toys(model), tmp_path, settings) as rig:
        assert_follows(rig)


@pytest.mark.full
@pytest.mark.parametrize("model", ["qwen3-next", "lfm2-moe", "gpt-oss", "nemotron-latent", "granite-moe"])
def test_the_engine_follows_the_trainer_on_the_fp8_base(toys, tmp_path, model):
    with started(toys(model), tmp_path, "lora.base=fp8") as rig:
        assert rig.pool.spec.fp8_group == (0 if model == "gpt-oss" else 16)
        assert_follows(rig)


@pytest.mark.parametrize(
    ("toy", "is_published", "settings", "group"),
    [
        ("qwen3-moe", False, "", 32),
        pytest.param("gemma-moe", False, "rollout.tp=2", 16, marks=pytest.mark.full),
        pytest.param("qwen3-moe", True, "rollout.tp=2 rollout.expert_parallel=true", 32, marks=pytest.mark.full),
    ],
)
def test_fp8_experts_have_the_trainers_values(toys, tmp_path, monkeypatch, toy, is_published, settings, group):
    """Both sides compute in fp32. Blocks end inside the experts, and TP cuts through them."""
    config = json.loads((toys(toy) / "config.json").read_text())
    config.get("text_config", config).update(hidden_size=160, moe_intermediate_size=160)
    model = write_toy(tmp_path / "toy", config, noisy=True)
    if is_published:
        monkeypatch.setattr(test_block_fp8, "BLOCK", (128, 128))
        test_block_fp8.quantise(model)
    with started(model, tmp_path, f"model.dtype=float32 lora.base=fp8 rollout.merge_lora=null {settings}") as rig:
        assert (rig.pool.spec.syncs_adapter, rig.pool.spec.fp8_group) == (True, group)
        moved, gap = learn_and_sync(rig)
    assert moved > 0.1 and gap < (5e-3 if is_published else 1e-4), gap  # the trainer rounds such products to bf16


@pytest.mark.full
def test_factors_that_no_layer_takes_stop_the_run(toys, tmp_path):
    settings = "rollout.engine_args.lora_target_modules=[o_proj]"
    with pytest.raises(RunError, match="no place for the adapter"), started(toys("qwen3"), tmp_path, settings):
        pass


def engine_of(settings):
    recipe = load_recipe(None, f"lora.rank=16 rollout.merge_lora=false {settings}".split())
    return recipe, checked_engine(recipe, ConfigSource(published("Qwen3.5-9B")))


@pytest.mark.parametrize("settings", ["rollout.engine=sglang", "train.mtp_loss=1 rollout.draft_tokens=3"])
def test_what_needs_more_than_the_adapters_is_refused(settings):
    with pytest.raises(UserError, match=f"sends only adapters.*{settings.partition('=')[0]}"):
        engine_of(settings)


@pytest.mark.parametrize(("settings", "gib"), [("", 16.8), ("rollout.sleep=false", 0), ("rollout.merge_lora=true", 0)])
def test_the_plan_has_room_on_the_host_for_a_sleeping_engines_base(settings, gib):
    """The 9B's text model has 8.95 billion weights, and its adapters 43 million."""
    (recipe, spec), cluster = engine_of(settings), Cluster(1, 80 * GIB, 8)
    recipe.parallel = resolve_layout(recipe.parallel, spec.source.model, 1)
    plan = Planner(spec.source.model, cluster, 1024).plan(recipe, estimate_engine(spec, cluster.gpu_bytes))
    assert plan.host.get("sleeping engines", 0) / GIB == pytest.approx(gib, abs=0.1)


def test_rl_of_the_35b_fits_on_one_gpu_with_three_keys(tmp_path, capsys):
    """It has 32.2 billion weights in routed experts, which take 30.9 GiB in FP8, and 60 in bf16."""
    (tmp_path / "rl.yaml").write_text("{data: {max_length: 512}, rollout: {max_new_tokens: 4096}}")
    words = f"plan {tmp_path}/rl.yaml model.path={published('Qwen3.5-35B-A3B')} lora.rank=16 --gpus 1".split()
    assert main(words) == 1
    assert "It fits with lora.base=fp8" in capsys.readouterr().err
    assert main([*words, "--host-memory", "128", "lora.base=fp8"]) == 0
    printed = capsys.readouterr().out
    assert "No layout fits" not in printed
    assert 30.9 + 4.6 < float(re.search(r"vLLM, GiB +GPU\nweights +(\S+)", printed)[1]) < 40
    assert main([*words, "lora.base=fp8", "rollout.merge_lora=true"]) == 1
