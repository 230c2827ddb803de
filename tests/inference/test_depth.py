"""The choice of a depth, against an engine whose step times and acceptances are known."""

from collections import Counter

import numpy as np
import pytest

from mcore_rl.inference.vllm.drafts.depth import MOST_ROWS, DepthChooser, largest_batches


def run(chooser, requests, seconds, acceptances, steps=1000):
    """Returns how often each depth was used. A draft counts only if all before it were accepted."""
    draw, used = np.random.default_rng(0), Counter()
    for _ in range(steps):
        used[depth := chooser.choose(requests)] += 1
        chooser.note_step(requests, depth, seconds[depth])
        for chance in draw.random(requests if depth else 0):
            chooser.note_verdict(depth, sum(chance < rate for rate in acceptances[:depth]))
    return used


@pytest.mark.parametrize(
    ("seconds", "acceptances", "best"),
    [
        ({0: 4, 1: 5, 3: 6}, [0.8, 0.65, 0.5], 3),  # 1/4, 1.8/5 and 2.95/6 tokens in the same time
        ({0: 4, 1: 5, 3: 9}, [0.6, 0.2, 0.1], 1),  # 1/4, 1.6/5 and 1.9/9
        ({0: 4, 1: 8, 3: 16}, [0.8, 0.65, 0.5], 0),  # 1/4, 1.8/8 and 2.95/16
    ],
)
def test_the_depth_with_the_most_tokens_a_second_is_taken(seconds, acceptances, best):
    assert run(DepthChooser(3, 64), 16, seconds, acceptances)[best] > 970


def test_each_size_of_batch_has_its_own_depth():
    chooser, good = DepthChooser(3, 256), [0.8, 0.65, 0.5]
    assert run(chooser, 200, {0: 4, 1: 8, 3: 16}, good, 200)[0] > 190
    assert run(chooser, 4, {0: 4, 1: 5, 3: 6}, good, 200)[3] > 190


def test_timing_ends_with_the_last_depth_of_a_batch_size():
    chooser, seconds, good = DepthChooser(3, 256), {0: 4, 1: 5, 3: 6}, [0.8, 0.65, 0.5]
    run(chooser, 16, seconds, good, 8)
    assert chooser.is_timing(16)
    run(chooser, 16, seconds, good, 1)
    assert not chooser.is_timing(16) and chooser.is_timing(64)


def test_a_useless_head_is_given_up_until_the_weights_change():
    chooser, seconds = DepthChooser(3, 64), {0: 4, 1: 5, 3: 6}
    assert run(chooser, 64, seconds, [0.02, 0, 0])[0] > 985 and chooser.gave_up
    chooser.forget_acceptance()
    assert run(chooser, 64, seconds, [0.8, 0.65, 0.5])[3] > 970 and not chooser.gave_up


@pytest.mark.parametrize("most", [1, 2, 3, 7])
@pytest.mark.parametrize("sequences", [1, 128, 256, 511, 512, 2048])
def test_every_depth_has_batches_of_its_own_and_no_step_is_too_wide(most, sequences):
    limits = largest_batches(most, sequences)
    assert list(limits.values()) == sorted(set(limits.values())) and limits[0] >= sequences
    chooser = DepthChooser(most, sequences)
    for requests in range(1, sequences + 1):
        assert not (depth := chooser.choose(requests)) or requests * (1 + depth) <= MOST_ROWS
