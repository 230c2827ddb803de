"""Each further family in real vLLM, against transformers."""

import os
from copy import deepcopy
from unittest.mock import patch

import numpy as np
import pytest
import torch
import yaml

from mcore_rl import Sampler, load_recipe
from mcore_rl.bridges.formats import open_model
from mcore_rl.errors import UserError
from mcore_rl.inference.engine import EngineSpec
from mcore_rl.inference.vllm.arguments import check_model
from mcore_rl.jobs.verify.reference import load_reference, reference_logprobs
from mcore_rl.run.folder import RunFolder
from mcore_rl.toy.model import write_toy
from mcore_rl.toy.task import LEARNER, recipes, write_task
from mcore_rl.utils.logs import log
from tests.inference.test_decoding import generate
from tests.integration.rl.test_runs import assert_learnt
from tests.support.families import FAMILIES
from tests.support.models import PUBLISHED_HYBRIDS, with_published_heads
from tests.support.rl import Command

WITH_EXPERTS = ("nemotron-moe", "deepseek", "kimi", "granite-moe", "gpt-oss", "gemma-moe")
QWEN4, REWARD, GENTLY = "Qwen3.8-Flash-Next", "critic/rewards/mean", "train.steps=3 train.lr=2e-5"
STOPS = list(range(0, 256, 16))


@pytest.mark.parametrize(
    "model", [pytest.param(name, marks=[pytest.mark.full] * (name != "nemotron-moe")) for name in FAMILIES]
)
def test_vllm_samples_from_transformers_distribution(toys, model):
    recipe = load_recipe(None, [f"model.path={toys(model)}", "rollout.max_new_tokens=24", "rollout.prefix_cache=true"])
    prompts = [np.random.default_rng(size).integers(256, size=size).tolist() for size in (1, 5, 70, 150)]
    with patch.object(log, "warning", side_effect=AssertionError), Sampler(recipe, context=256) as sampler:
        responses = [one for _ in range(2) for one in generate(sampler, prompts, [24] * 4, stop_tokens=STOPS)]
    samples = [response.to_sample(prompt) for response, prompt in zip(responses, prompts * 2, strict=True)]
    with torch.no_grad():
        reference = load_reference(toys(model))
        gaps = [reference_logprobs(reference, one).numpy() - one.target_data["rollout_logprobs"] for one in samples]
    gaps = np.sort(np.abs(np.concatenate(gaps)))
    # In bf16 a router's near tie can fall the other way, which moves that token by 1 or more, in transformers too.
    flips = len(gaps) // 20 if sampler.source.model.moe else 0
    assert gaps[: len(gaps) - flips].mean() < 0.04


@pytest.mark.full
def test_a_block_of_the_prefix_cache_may_be_longer_than_a_usual_step(tmp_path):
    """One state of Nemotron 3 Nano 30B is as large as the keys and values of some 2,000 tokens."""
    toy = with_published_heads(tmp_path, "NVIDIA-Nemotron-3-Nano-30B-A3B-BF16")
    with Sampler(load_recipe(None, [f"model.path={toy}", "rollout.prefix_cache=true"]), context=4096) as sampler:
        first, second = (generate(sampler, [[5] * 2300], [2], temperature=0)[0] for _ in range(2))
    assert second.cached_tokens > 2000
    np.testing.assert_allclose(second.logprobs, first.logprobs, atol=0.05)


@pytest.mark.parametrize("model", ["lfm2", *(pytest.param(name, marks=pytest.mark.full) for name in WITH_EXPERTS)])
def test_a_toy_learns(tmp_path, model):
    """The demo's task, with router replay where there are experts."""
    write_task(tmp_path)
    config = deepcopy(FAMILIES[model])
    config.get("text_config", config).update(LEARNER, hidden_size=128, moe_intermediate_size=64)
    is_slow = model == "gemma-moe"
    for command, recipe in recipes(tmp_path, write_toy(tmp_path / "toy", config)).items():
        (tmp_path / f"{command}.yaml").write_text(yaml.safe_dump(recipe))
    Command("sft", tmp_path / "sft.yaml", *["train.steps=700"] * is_slow).finish()
    Command(
        "rl", tmp_path / "rl.yaml", f"algorithm.router_replay={model != 'lfm2'}", *["train.steps=70"] * is_slow
    ).finish()
    assert max(line["rollout/logprob_diff_mean"] for line in assert_learnt(tmp_path / "rl")) < 0.05


def grpo_on_the_gpu(folder, repeats, score, settings):
    """vLLM starts from dummy weights, so a small gap also shows that syncs reach all that it derives from them."""
    rows = (f'{{"prompt": "{"".join(f"Count {n * at}. " for at in range(repeats + 4 * n))}"}}\n' for n in range(1, 9))
    (folder / "rows.jsonl").write_text("".join(rows))
    (folder / "reward.py").write_text(f"def score(solution_str, **_): return {score}")
    common = f"""model.path={folder}/toy data.train={folder}/rows.jsonl data.cache_dir={folder} output={folder}/run
        reward.function={folder}/reward.py:score train.batch_size=4 data.max_length=4096 rollout.max_new_tokens=80
        rollout.max_sequences=32 rollout.gpu_memory=0.03 rollout.engine_args.kv_cache_memory_bytes=1500000000"""
    (folder / "rl.yaml").write_text("{}")
    gpus = os.environ.get("CUDA_VISIBLE_DEVICES", "0")
    Command("rl", folder / "rl.yaml", *f"{common} {settings}".split(), CUDA_VISIBLE_DEVICES=gpus).finish()
    steps = RunFolder(folder / "run").metrics()
    gaps, rewards = ([step[name] for step in steps] for name in ("rollout/logprob_diff_mean", REWARD))
    print(gaps, rewards)
    assert max(gaps) < 0.05
    assert all(0 < step["actor/grad_norm"] < np.inf for step in steps)
    return rewards


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("model", "drafts"), [*((model, 0) for model in PUBLISHED_HYBRIDS if model != QWEN4), ("DeepSeek-V3", 1)]
)
def test_grpo_steps_on_the_gpu(tmp_path, model, drafts):
    replays = bool(open_model(with_published_heads(tmp_path / "toy", model)).model.moe) and not drafts
    settings = f"algorithm.router_replay={replays} rollout.draft_tokens={drafts} train.mtp_loss={drafts}"
    assert len(grpo_on_the_gpu(tmp_path, 0, "sum(solution_str.encode()) % 7", f"{settings} {GENTLY}")) == 3


def write_qwen4(folder, kind):
    def change(config):
        config["model_type"], config["vision_config"]["out_hidden_size"] = kind, 256
        config["text_config"] |= {"model_type": f"{kind}_text", "hidden_size": 256, "hc_lowrank": 64}
        config["text_config"] |= {"indexer_budget": 2048, "indexer_n_heads": 4}
        config["text_config"] |= {"ple_layer_ids": [], "mtp_num_hidden_layers": 0} if kind == "qwen4_moe" else {}

    return with_published_heads(folder / "toy", QWEN4, change)


@pytest.mark.gpu
@pytest.mark.parametrize(("kind", "drafts"), [("qwen4_moe", 0), ("qwen4_exp", 0), ("qwen4_exp", 1)])
def test_qwen4_learns_past_its_budget(tmp_path, kind, drafts):
    """The prompts have some 3,000 tokens, and vLLM takes no budget below 2,048."""
    write_qwen4(tmp_path, kind)
    settings = f"rollout.draft_tokens={drafts} train.mtp_loss={drafts} train.steps=6 train.lr=3e-4"
    rewards = grpo_on_the_gpu(tmp_path, 280, "sum(map(str.isdigit, solution_str))", settings)
    assert rewards[-1] > 2 * rewards[0]


@pytest.mark.parametrize(
    ("model", "settings", "on_gpu", "message"),
    [
        ("qwen4", "", True, "no dense Qwen4"),
        ("qwen4-moe", "", False, "only on GPUs"),
        ("qwen4-moe", "", True, "indexer_budget"),
        ("gemma-tower", "rollout.pp=2", False, "rollout.pp=1"),
    ],
)
def test_what_vllm_cannot_run_is_refused(toys, model, settings, on_gpu, message):
    recipe = load_recipe(None, [f"model.path={toys(model)}", *settings.split()])
    with pytest.raises(UserError, match=message):
        check_model(EngineSpec.of(recipe, open_model(toys(model)), 64, on_gpu, "tower" in model, False))
