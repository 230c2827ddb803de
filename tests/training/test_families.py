"""Each further family against transformers. Its batch is a forest, so shared prefixes are tested on every layout."""

from functools import cache

import pytest

from mcore_rl.verify.reference import load_reference, plain_tensors, reference_backward
from tests.families import FAMILIES
from tests.helpers import arrays, assert_close, on_ranks
from tests.training.ranks import one_pass
from tests.training.reference import SAMPLES, random_forest

BATCH = [*SAMPLES[:1], *SAMPLES[3:], *random_forest(0)[:8]]
SHARING = "train.share_prefixes=true train.shortest_prefix=1"
QUICK = [
    ("nemotron", "tp=4"),  # above the 2 groups
    ("nemotron-latent", "tp=2 ep=2"),
    ("deepseek", "tp=2 ep=2"),
    ("kimi", "tp=2 cp=2"),
    ("lfm2-moe", "cp=2"),
    ("granite-moe", "tp=2 cp=2"),  # one group on four ranks
]
LONGER = [
    *((model, "tp=1") for model in FAMILIES),
    *((model, "pp=2 train.recompute=full dp=2") for model in ("nemotron-moe", "deepseek", "kimi", "lfm2", "granite")),
    ("nemotron", "tp=2 sp=false data.layout=padded"),
    ("nemotron", "cp=2"),
    ("nemotron-moe", "pp=2 vpp=2 ep=2"),
    ("nemotron-latent", "tp=2 etp=2 train.recompute=selective"),
    ("deepseek", "cp=2 train.recompute=selective"),
    ("moonlight", "tp=2 etp=2 data.layout=padded"),
    ("kimi", "ep=2"),
    ("lfm2", "tp=4 sp=false"),
    ("lfm2-moe", "tp=2 ep=2"),
    ("granite", "tp=4 sp=false"),
    ("granite-moe", "ep=2 etp=2"),
]


@cache
def expected(folder):
    model = load_reference(folder)
    logprobs = reference_backward(model, BATCH)
    return arrays(plain_tensors(model, gradients=True) | {"logprobs": logprobs, "loss": -logprobs.mean()})


@pytest.mark.parametrize(("model", "layout"), QUICK + [pytest.param(*case, marks=pytest.mark.full) for case in LONGER])
def test_a_layout_equals_transformers(toys, model, layout):
    sharing = SHARING * ("padded" not in layout)
    assert_close(on_ranks(one_pass, toys(model), f"{layout} {sharing}", BATCH), expected(toys(model)))
