"""Images and text in one pack, against transformers, with the tower's gradients."""

import pytest

from mcore_rl.jobs.verify import compare as verify
from tests.support.models import on_ranks


def worst(recipe, lengths):
    draw = verify.random_samples
    verify.random_samples = lambda size, seed: draw(size, lengths, seed)
    findings = verify.verify_on_rank(recipe)
    return findings and (findings[0].excess, sum(".visual." in finding.name for finding in findings))


@pytest.mark.parametrize(
    ("model", "layout", "lengths"),
    [
        ("dense", "dp=2 train.share_prefixes=false", (60, 50)),  # only one rank has an image
        ("moe", "tp=2 cp=2", (40, 60, 33, 9)),
        pytest.param("moe", "dp=2 fsdp=true train.share_prefixes=false", (60, 50), marks=pytest.mark.full),
        pytest.param("dense", "pp=2 tp=2 sp=false train.recompute=full", verify.LENGTHS, marks=pytest.mark.full),
        pytest.param("moe", "pp=2 ep=2 data.layout=padded", verify.LENGTHS, marks=pytest.mark.full),
        pytest.param("flash-next", "tp=2", (70, 60, 33, 9), marks=pytest.mark.full),  # past the indexer's budget
        ("gemma-tower", "tp=2", (40, 60, 33, 9)),  # its images are longer than its window
        pytest.param("gemma-tower", "cp=3 train.recompute=full", verify.LENGTHS, marks=pytest.mark.full),
        pytest.param("gemma-tower", "dp=2 pp=2 data.layout=padded", (60, 50, 9, 9), marks=pytest.mark.full),
        pytest.param("qwen4", "cp=2", (70, 60, 33, 9), marks=pytest.mark.full),
    ],
)
def test_a_trained_tower_equals_transformers(toys, model, layout, lengths):
    excess, tower_tensors = on_ranks(worst, toys(model), f"{layout} train.vision_tower=trained", lengths)
    assert excess <= 1
    assert tower_tensors == (18 if model == "gemma-tower" else 21)
