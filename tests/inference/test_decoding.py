"""Decoding in a real vLLM, against transformers. It uses a GPU if any."""

import asyncio
from functools import partial
from types import SimpleNamespace
from unittest.mock import patch

import numpy as np
import pytest
import torch
from safetensors.torch import load_file, save_file

from mcore_rl import Sampler, load_recipe
from mcore_rl.inference.engine import Sampling
from mcore_rl.toy.model import gpu_toy_config, toy_config, write_toy
from mcore_rl.utils.logs import log
from tests.support.watcher import Watcher

ON_GPU = torch.cuda.is_available()
SETTINGS = ["rollout.max_sequences=32", "rollout.gpu_memory=0.04"]
RANDOM = np.random.default_rng(0)
PROMPTS = [RANDOM.integers(256, size=size).tolist() for size in (1, 2, 5, 9, 17, 30, 31, 64)]
LENGTHS = [70, 1, 2, 32, 33, 34, 7, 66]
TIE = 0.15
"""In log-probability, what bf16 can hide."""


def give_a_fair_head(folder):
    """The toy's next token depends mostly on the last one. A head that sees only that has some drafts accepted."""
    tensors = load_file(folder / "model.safetensors")
    identity = torch.eye(len(tensors["mtp.fc.weight"]), dtype=torch.bfloat16)
    tensors["mtp.fc.weight"] = torch.cat([identity, 0 * identity], 1)
    tensors["mtp.pre_fc_norm_embedding.weight"].zero_()
    tensors["mtp.norm.weight"] = tensors["model.language_model.norm.weight"].clone()
    save_file(tensors, folder / "model.safetensors")


@pytest.fixture(scope="module")
def toy(tmp_path_factory):
    from transformers import AutoModelForCausalLM

    folder = tmp_path_factory.mktemp("toy")
    write_toy(folder, gpu_toy_config() if ON_GPU else toy_config(tied=False), noisy=True)
    give_a_fair_head(folder)
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32)

    @torch.no_grad()
    def logprobs(prompt, completion, temperature=1.0):
        """[tokens of the completion, vocabulary]"""
        logits = model(torch.tensor([[*prompt, *completion.tokens]]), use_cache=False).logits[0, len(prompt) - 1 : -1]
        return (logits / temperature).double().log_softmax(-1).numpy()

    def gap(prompt, completion, temperature=1.0):
        chosen = np.take_along_axis(logprobs(prompt, completion, temperature), completion.tokens[:, None], 1)[:, 0]
        return np.abs(chosen - completion.logprobs).mean()

    return SimpleNamespace(folder=folder, logprobs=logprobs, gap=gap)


def start(toy, *settings):
    return Sampler(load_recipe(None, [f"model.path={toy.folder}", *SETTINGS, *settings]), context=4096)


def generate(sampler, prompts, lengths, **sampling):
    async def together():
        each = [sampler.pool.seeded(Sampling(length, **sampling), [index]) for index, length in enumerate(lengths)]
        return await asyncio.gather(*map(sampler.pool.generate, [0] * len(each), prompts, each))

    return sampler.loop.wait(together())


@pytest.fixture(scope="module", params=["plain", pytest.param("drafts", marks=pytest.mark.gpu)])
def sampler(toy, request):
    drafts = ["rollout.draft_tokens=3", "rollout.engine_args.scheduler_cls=tests.support.depths.Restless"]
    settings = drafts if request.param == "drafts" else []
    with patch.object(log, "warning", side_effect=AssertionError), start(toy, *settings) as sampler:
        yield sampler


@pytest.mark.full
def test_a_state_in_float16_stays_near_transformers(toy):
    """A process has one sampler at a time, so this comes first."""
    with start(toy, "rollout.state_dtype=float16") as halved:
        responses = generate(halved, PROMPTS[4:], [200] * 4)
    assert all(toy.gap(*pair) < 0.05 for pair in zip(PROMPTS[4:], responses, strict=True))


@pytest.mark.parametrize(
    ("settings", "most"),
    [
        ("rollout.decode_steps=1", 1),
        pytest.param("rollout.decode_steps=3", 3, marks=pytest.mark.full),
        pytest.param("rollout.tp=2", 4, marks=[pytest.mark.full, pytest.mark.skipif(ON_GPU, reason="two ranks")]),
    ],
)
def test_an_engine_with_other_settings_decodes_alike(toy, settings, most):
    with start(toy, settings) as other:
        assert_decodes_together(toy, other, most)


def assert_decodes_together(toy, sampler, most):
    """A stop text that never comes is shown each output of the engine, and so how many tokens came at once."""
    prompts, lengths = PROMPTS * 4, RANDOM.integers(60, 70, 32).tolist()
    watcher = Watcher(toy.folder / "news")
    responses = generate(sampler, prompts, lengths, stop=watcher)
    for prompt, length, response in zip(prompts, lengths, responses, strict=True):
        assert len(response.tokens) == len(response.logprobs) == length
        assert toy.gap(prompt, response) < 0.1
    assert np.median(watcher.take()) == most


def test_several_passes_share_a_turn_of_the_scheduler(toy, sampler):
    if not sampler.recipe.rollout.draft_tokens:
        assert_decodes_together(toy, sampler, 4)


def test_passes_end_where_the_context_does(toy, sampler):
    prompt = RANDOM.integers(256, size=4096 - 21).tolist()
    generate(sampler, [prompt], [1])
    responses = generate(sampler, [prompt, *PROMPTS * 3], [21, *[150] * 24])
    assert len(responses[0].tokens) == 21 and toy.gap(prompt, responses[0]) < 0.1


def test_greedy_output_is_transformers_up_to_ties(toy, sampler):
    responses = generate(sampler, PROMPTS, LENGTHS, temperature=0)
    for prompt, length, ours in zip(PROMPTS, LENGTHS, responses, strict=True):
        assert (len(ours.tokens), ours.truncated) == (length, True)
        exact = toy.logprobs(prompt, ours)
        assert (exact.max(1) - exact[np.arange(length), ours.tokens]).max() < TIE


def test_tokens_are_drawn_from_the_tempered_softmax(toy, sampler):
    """With tokens ordered by probability, the mass before a drawn one, plus a random part of its own, is uniform."""
    prompts = PROMPTS * 4
    responses = generate(sampler, prompts, [80] * len(prompts), temperature=0.7)

    def p_value(temperature):
        places = []
        for prompt, response in zip(prompts, responses, strict=True):
            masses = np.exp(toy.logprobs(prompt, response, temperature))
            own = np.take_along_axis(masses, response.tokens[:, None], 1)
            places += list((masses * (masses > own)).sum(1) + own[:, 0] * RANDOM.random(len(own)))
        counts = np.histogram(places, 16, (0, 1))[0]
        chi_square = ((counts - counts.mean()) ** 2 / counts.mean()).sum()
        return torch.special.gammaincc(torch.tensor(15 / 2), torch.tensor(chi_square / 2))

    if sampler.recipe.rollout.draft_tokens:
        assert 0.1 < sampler.loop.wait(sampler.pool.metrics())["rollout/draft_acceptance"] < 0.9
    assert max(map(partial(toy.gap, temperature=0.7), prompts, responses)) < 0.1
    assert p_value(0.7) > 1e-4
    assert max(p_value(0.55), p_value(0.9)) < 1e-6


def test_a_response_ends_at_its_first_stop_token_and_leaves_nothing_behind(toy, sampler):
    stops, prompts = list(range(0, 256, 16)), PROMPTS * 6  # more than fit at once, so seats and blocks are reused
    responses = generate(sampler, prompts, [40] * len(prompts), stop_tokens=stops)
    for prompt, response in zip(prompts, responses, strict=True):
        is_stop = np.isin(response.tokens, stops)
        assert not is_stop[:-1].any()
        assert is_stop[-1] != response.truncated
        assert len(response.logprobs) == len(response.tokens)
        assert toy.gap(prompt, response) < 0.1
    assert len({len(response.tokens) for response in responses}) > 10


def test_a_first_token_that_comes_alone_starts_from_an_empty_state(toy, sampler):
    generate(sampler, PROMPTS[4:] * 8, [1] * 32)  # leaves states in the blocks that are handed out next
    assert all(toy.gap([7], response) < 0.1 for response in generate(sampler, [[7]] * 4, [4] * 4))


def test_a_state_cached_in_mid_response_is_that_at_its_blocks_end(toy, sampler):
    long = RANDOM.integers(256, size=1600).tolist()
    generate(sampler, [long], [1])
    block = generate(sampler, [long], [1])[0].cached_tokens
    assert block > 0
    prompt = RANDOM.integers(256, size=block - 11).tolist()
    beyond = len(long) - block if sampler.recipe.rollout.draft_tokens else 1  # vLLM drops a hit's end for the head
    first, *_ = generate(sampler, [prompt, *PROMPTS * 3], [beyond + 39, *[50] * 24])  # with several passes a turn
    assert toy.gap(prompt, first) < 0.05
    prompt += first.tokens[: 11 + beyond].tolist()
    (second,) = generate(sampler, [prompt], [4])
    assert second.cached_tokens == block
    assert toy.gap(prompt, second) < 0.05


def test_a_support_holds_its_token_and_gives_its_log_probability(toy, sampler):
    for prompt, (response,) in zip(PROMPTS * 3, sampler.generate(PROMPTS * 3, 1, 30, top_p=0.8), strict=True):
        rows = zip(toy.logprobs(prompt, response), response.tokens, response.support, strict=True)
        within = [row[token] - np.logaddexp.reduce(row[kept]) for row, token, kept in rows if token in kept]
        assert len(within) == len(response.tokens)
        assert np.abs(within - response.logprobs).mean() < 0.05


def test_top_k_and_top_p_hold_at_every_step(toy, sampler):
    for options in ({"top_k": 2}, {"top_p": 0.01}):
        (response,) = generate(sampler, PROMPTS[3:4], [40], **options)
        exact = toy.logprobs(PROMPTS[3], response)
        assert (exact[np.arange(40), response.tokens] > np.sort(exact)[:, -3] - TIE).all()
