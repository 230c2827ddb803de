"""Sharing a prefix changes what is computed, and no result."""

import logging
from dataclasses import replace

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from mcore_rl.algorithms.policy_loss import PolicyLoss
from mcore_rl.data.images import ImageReader
from mcore_rl.data.packing.prefixes import Prefixes
from mcore_rl.data.sample import ImageSpan, Sample
from mcore_rl.jobs.verify.compare import fork, random_samples, with_images
from mcore_rl.jobs.verify.reference import load_reference, plain_tensors, reference_backward
from mcore_rl.recipe.schema import AlgorithmConfig
from mcore_rl.toy.tokenizer import TOKEN_IDS
from tests.support.models import arrays, assert_close, on_ranks
from tests.support.ranks import build, results_of
from tests.support.reference import random_forest

SHARING = "train.share_prefixes=true train.shortest_prefix=1 train.tokens_per_microbatch=400"


def plain(*tokens, **fields):
    return Sample(list(tokens), [False] * len(tokens), **fields)


@settings(max_examples=200, derandomize=True, deadline=None)
@given(st.lists(st.lists(st.integers(0, 1), min_size=1, max_size=9), min_size=1, max_size=9), st.integers(1, 4))
def test_a_forest_spells_its_samples_and_bundles_keep_the_budget(rows, shortest):
    prefixes = Prefixes([plain(*row) for row in rows], shortest)
    bundles = prefixes.bundles([[index] for index in range(len(rows))], 12)
    assert sorted(index for bundle in bundles for index in bundle) == list(range(len(rows)))
    for members in (*bundles, range(len(rows))):
        forest, spelt = prefixes.forest(members), {}
        for index, segment in zip(members, forest.leaves, strict=True):
            tokens = rows[index]
            while segment >= 0:
                tokens, own = tokens[: -forest.lengths[segment]], tokens[-forest.lengths[segment] :]
                assert spelt.setdefault(segment, own) == own and len(own) == forest.lengths[segment]
                segment = forest.parents[segment]
            assert not tokens
        assert sum(forest.lengths) == prefixes.size(members) <= (12 if members in bundles else 81)
        assert all(forest.lengths[parent] >= shortest for parent in forest.parents if parent >= 0)
    if shortest == 1:
        assert sum(forest.lengths) == len({tuple(row[:stop]) for row in rows for stop in range(1, len(row) + 1)})


def test_a_group_is_not_split_for_the_sake_of_a_system_prompt():
    samples = [plain(*[7] * 40, *[group] * 60, *[member] * 10) for member in range(4) for group in range(3)]
    bundles = Prefixes(samples, 32).bundles([[index] for index in range(12)], 220)
    assert sorted(map(sorted, bundles)) == [[0, 3, 6, 9], [1, 4, 7, 10], [2, 5, 8, 11]]


def test_equal_tokens_with_other_images_or_experts_are_not_shared():
    def saved(left, right):
        return Prefixes([plain(*range(9), **left), plain(*range(9), **right)], 1).saved([0, 1])

    red, blue = ({"images": [ImageSpan(colour, 2, 2, 2)]} for colour in (b"red", b"blue"))
    routes = np.tile([1, 2], (8, 3, 1))
    other = routes.copy()
    other[4, 2] = 1, 3
    assert (saved(red, red), saved(red, blue)) == (9, 2)
    assert (saved({"routes": routes}, {"routes": routes[..., ::-1]}), saved({"routes": routes}, {})) == (9, 0)
    assert saved({"routes": routes}, {"routes": other}) == 4
    assert saved(red | {"routes": routes}, red | {"routes": other}) == 2  # an image is shared whole or not at all


def with_routes(sample):
    """Mostly a function of the tokens so far, as a sampler's are, but different late in some samples."""
    seeds = np.cumsum(sample.tokens[:-1]) + (np.arange(len(sample) - 1) > 66) * (len(sample) % 2)
    routes = [np.random.default_rng(seed).random((8, 12)).argsort(-1)[:, :2] for seed in seeds]
    return replace(sample, routes=np.array(routes).reshape(-1, 8, 2))


def compare(recipe, seeds):
    trainer = build(recipe)
    for seed in seeds:
        samples, loss, results = random_forest(seed), None, []
        if trainer.model.moe:
            samples = list(map(with_routes, samples))
        if seed % 2:  # a loss over episodes, which have to stay in one micro-batch
            loss, random = PolicyLoss(AlgorithmConfig(loss="gspo", clip_low=9, clip_high=9)), np.random.default_rng(0)
            for number, sample in enumerate(samples):
                advantages, old, returns = random.normal(size=(3, sample.num_targets)).astype(np.float32)
                sample.episode = number % 6
                sample.target_data = {"advantages": advantages, "old_logprobs": old - 7, "returns": returns}
        for recipe.train.share_prefixes in (True, False):
            outcome = trainer.forward_backward(samples, loss)
            assert (outcome.prefix_saved > 0.1) == recipe.train.share_prefixes
            scores = {"logprobs": np.concatenate(outcome.logprobs), "router": outcome.router_loss}
            results.append(arrays(trainer.export_weights("gradient")) | scores | {"mtp": outcome.mtp_loss})
        assert_close(*results)


@pytest.mark.parametrize(
    ("model", "layout", "seeds"),
    [
        ("dense", "train.mtp_loss=0.5 algorithm.advantage=gae", 6),
        ("dense", "tp=2 cp=2 train.mtp_loss=0.5 algorithm.advantage=gae", 2),
        ("moe", "pp=2 ep=2 train.recompute=full train.router_aux_loss=0.5 train.mtp_loss=0.5", 2),
        pytest.param("moe", "tp=2 train.recompute=selective train.router_aux_loss=0.5", 6, marks=pytest.mark.full),
        pytest.param("dense", "pp=2 vpp=2 train.recompute=offload", 4, marks=pytest.mark.full),
        pytest.param("dense", "tp=4 sp=false", 2, marks=pytest.mark.full),
        pytest.param("llama", "dp=2", 4, marks=pytest.mark.full),
    ],
)
def test_random_forests_equal_the_unshared_run(toys, model, layout, seeds):
    on_ranks(compare, toys(model), f"{SHARING} {layout}", range(seeds))


def count_patches(recipe, samples):
    trainer, seen = build(recipe), []
    trainer.vision.tower.register_forward_hook(lambda _tower, inputs, _output: seen.append(len(inputs[1])))
    return results_of(trainer, samples), seen


def test_images_in_a_prefix_are_encoded_once_and_equal_transformers(toys):
    folder, pad = toys("short"), TOKEN_IDS["<|image_pad|>"]
    first, rest = with_images(random_samples(321, (60, 20)), ImageReader(folder, 2**16), pad)
    samples = [first, *(replace(fork(first, len(first) - cut, rest), images=first.images) for cut in (3, 9))]
    model = load_reference(folder)
    logprobs = reference_backward(model, samples)
    expected = arrays(plain_tensors(model, True, vision=True) | {"logprobs": logprobs, "loss": -logprobs.mean()})
    results, images = on_ranks(count_patches, folder, "train.vision_tower=trained", samples)
    assert images == [2]
    assert_close(results, expected)


def savings(recipe, batches):
    said = []
    logging.getLogger("mcore_rl").addFilter(lambda record: said.append(record.getMessage()))
    logging.getLogger("mcore_rl").setLevel("INFO")
    trainer = build(recipe)
    return [trainer.score(batch).prefix_saved for batch in batches], said


def test_it_is_on_where_it_saves_enough_and_padding_says_once_that_it_cannot(toys):
    group = [plain(*[1] * 40, *[member] * 10) for member in range(2, 6)]
    batches = [group, group, group[:2] + random_samples(321, [100] * 8)]
    assert on_ranks(savings, toys("short"), "", batches) == ([0.6, 0.6, 0], [])
    saved, said = on_ranks(savings, toys("short"), "data.layout=padded", batches)
    assert saved == [0, 0, 0] and len(said) == 1 and "cannot share" in said[0]


def test_samples_above_the_budget_share_within_the_longest_ones_length(toys):
    batch = [plain(*[1] * 40, *[member] * length) for member, length in ((2, 30), (3, 10), (4, 10))]
    (saved,), _ = on_ranks(savings, toys("short"), "train.tokens_per_microbatch=32", [batch])
    assert saved == 40 / 170
