"""Each further family in real vLLM, against transformers."""

import numpy as np
import pytest
import torch
import yaml

from mcore_rl import Sampler, load_recipe
from mcore_rl.inference.engine import Sampling
from mcore_rl.toy.model import write_toy
from mcore_rl.toy.task import LEARNER, recipes, write_task
from mcore_rl.verify.reference import load_reference, reference_logprobs
from tests.families import FAMILIES
from tests.rl.helpers import Command
from tests.rl.test_runs import assert_learnt


@pytest.mark.parametrize(
    "model", [pytest.param(name, marks=[pytest.mark.full] * (name != "nemotron-moe")) for name in FAMILIES]
)
def test_vllm_samples_from_transformers_distribution(toys, model):
    recipe = load_recipe(None, [f"model.path={toys(model)}", "rollout.max_new_tokens=24", "rollout.prefix_cache=true"])
    prompts = [np.random.default_rng(size).integers(256, size=size).tolist() for size in (1, 5, 70, 150)]
    with Sampler(recipe, context=256) as sampler:
        wait, pool = sampler.loop.wait, sampler.pool
        samples = [wait(pool.generate(0, prompt, Sampling(24))).to_sample(prompt) for prompt in prompts * 2]
    with torch.no_grad():
        reference = load_reference(toys(model))
        gaps = [reference_logprobs(reference, one).numpy() - one.target_data["rollout_logprobs"] for one in samples]
    assert np.abs(np.concatenate(gaps)).mean() < 0.04


@pytest.mark.full
@pytest.mark.parametrize("model", ["nemotron-moe", "deepseek", "kimi", "lfm2", "granite-moe"])
def test_a_toy_learns(tmp_path, model):
    """The demo's task, with router replay where there are experts."""
    write_task(tmp_path)
    config = FAMILIES[model] | LEARNER | {"hidden_size": 128, "moe_intermediate_size": 64}
    for command, recipe in recipes(tmp_path, write_toy(tmp_path / "toy", config)).items():
        (tmp_path / f"{command}.yaml").write_text(yaml.safe_dump(recipe))
    Command("sft", tmp_path / "sft.yaml").finish()
    Command("rl", tmp_path / "rl.yaml", f"algorithm.router_replay={model != 'lfm2'}").finish()
    assert max(line["rollout/logprob_diff_mean"] for line in assert_learnt(tmp_path / "rl")) < 0.05
