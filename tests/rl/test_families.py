"""Each further family in real vLLM, against transformers."""

import numpy as np
import pytest
import torch

from mcore_rl import Sampler, load_recipe
from mcore_rl.inference.engine import Sampling
from mcore_rl.verify.reference import load_reference, reference_logprobs
from tests.families import FAMILIES


@pytest.mark.full
@pytest.mark.parametrize("model", FAMILIES)
def test_vllm_samples_from_transformers_distribution(toys, model):
    recipe = load_recipe(None, [f"model.path={toys(model)}", "rollout.max_new_tokens=24", "rollout.prefix_cache=true"])
    prompts = [np.random.default_rng(size).integers(256, size=size).tolist() for size in (1, 5, 70, 150)]
    with Sampler(recipe, context=256) as sampler:
        wait, pool = sampler.loop.wait, sampler.pool
        samples = [wait(pool.generate(0, prompt, Sampling(24))).to_sample(prompt) for prompt in prompts * 2]
    with torch.no_grad():
        reference = load_reference(toys(model))
        gaps = [reference_logprobs(reference, one).numpy() - one.target_data["rollout_logprobs"] for one in samples]
    print(model, [round(float(np.abs(gap).mean()), 4) for gap in gaps])
    assert max(np.abs(gap).mean() for gap in gaps) < 0.05
