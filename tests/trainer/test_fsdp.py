"""`parallel.fsdp`."""

from copy import deepcopy

import numpy as np
import pytest
import torch

from mcore_rl.toy.model import write_toy
from mcore_rl.toy.shrinking import choose_every_expert
from tests.support.models import CONFIGS, arrays, assert_close, on_ranks
from tests.support.ranks import build, one_pass, scores_of_reference
from tests.support.reference import SAMPLES, expected_pass

MATRIX = [("dense", "dp=2"), ("moe", "dp=3 train.recompute=full"), ("moe", "tp=2 dp=2 ep=2")]
LONGER = [
    ("dense", "pp=2 dp=2 train.recompute=offload"),
    ("moe", "pp=2 vpp=2 dp=2"),
    ("moe", "cp=2 dp=2 ep=4 train.recompute=selective overlap=false"),
    ("short-moe", "dp=6"),  # some ranks have no expert's rows
    ("dense", "dp=1"),
    *((family, "dp=2") for family in ("llama", "deepseek", "kimi", "nemotron-moe", "lfm2-moe", "granite-moe")),
]


@pytest.mark.parametrize(("model", "layout"), MATRIX + [pytest.param(*case, marks=pytest.mark.full) for case in LONGER])
def test_it_equals_transformers(toys, model, layout):
    assert_close(on_ranks(one_pass, toys(model), f"{layout} fsdp=true", SAMPLES), expected_pass(toys(model)))


def held_bytes(recipe):
    """Of the matrices and their gradients, at rest and at the peak of a pass."""
    trainer, peaks = build(recipe), []
    matrices = [shard for shard in trainer.weights.shards if shard.rows is not None]

    def held(*_):
        whole = [tensor for shard in matrices for tensor in (shard.weight, shard.weight.main_grad)]
        peaks.append(sum(tensor.untyped_storage().nbytes() for tensor in whole))

    def watch(_module, _inputs, output):
        held()
        if output[0].requires_grad:
            output[0].register_hook(held)

    for layer in trainer._chunks[0].module.decoder.layers:
        layer.register_forward_hook(watch)
    trainer.forward_backward(SAMPLES)
    trainer.score(SAMPLES)
    held()
    everything, sharded = (sum(one.weight.numel() for one in own) for own in (trainer.weights.shards, matrices))
    return sharded / everything, sum(len(one.stored) for one in matrices) / sharded, max(peaks) / 8 / sharded, peaks[-1]


@pytest.mark.parametrize("settings", ["", pytest.param("train.recompute=full", marks=pytest.mark.full)])
def test_a_rank_holds_its_rows_and_a_few_whole_layers(toys, settings):
    sharded, own, peak, at_rest = on_ranks(held_bytes, toys("moe"), f"dp=2 fsdp=true {settings}")
    assert sharded > 0.95 and own == pytest.approx(0.5, abs=0.01) and 0 < peak < 0.2 and at_rest == 0


def trained(recipe, steps, load=None, save=None):
    """Between its steps it does what an RL run does."""
    trainer, norms = build(recipe, checkpoint=load), []
    trainer.set_reference(trainer.source)
    for _ in range(steps):
        reference = np.concatenate(scores_of_reference(trainer, SAMPLES))
        trainer.forward_backward(SAMPLES)
        norms.append(trainer.step())
        trainer.offload()
        trainer.onload()
    if save:
        trainer.save(save / "checkpoint")
        trainer.export(save / "hf")
    scores = {"norm": np.float32(norms[-1]), "reference": reference, "now": np.concatenate(trainer.logprobs(SAMPLES))}
    return arrays(trainer.export_weights()) | scores


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("short-moe", "train.weight_decay=0.1"),
        ("short", "lora.rank=4"),
        *(
            pytest.param("qwen3-next" if "muon" in own else "moe", own, marks=pytest.mark.full)
            for own in (
                "train.optimizer=muon",
                "train.optimizer_on_host=true",
                "train.mtp_loss=0.3 algorithm.advantage=gae",
            )
        ),
    ],
)
def test_it_trains_as_one_rank_does_and_shares_checkpoints_with_other_layouts(tmp_path, model, settings):
    choose_every_expert(config := deepcopy(CONFIGS[model]))  # over several steps, some router meets a tie
    folder, common = write_toy(tmp_path / "toy", config, noisy=True), f"{settings} train.lr=1e-2 train.eps=1e-3"
    expected = on_ranks(trained, folder, common, 3)
    on_ranks(trained, folder, f"{common} dp=3 fsdp=true", 1, None, tmp_path / "first")
    on_ranks(trained, folder, f"{common} tp=2", 1, tmp_path / "first/checkpoint", tmp_path / "second")
    found = on_ranks(trained, folder, f"{common} dp=2 fsdp=true", 1, tmp_path / "second/checkpoint", tmp_path / "third")
    assert_close(found, expected)
    assert np.abs(found["now"] - found["reference"]).max() > 0.1
    assert_close({"now": expected_pass(tmp_path / "third/hf")["logprobs"]}, {"now": expected["now"]})


def test_in_bf16_it_gives_ddps_gradient(toys):
    sharded, whole = (
        on_ranks(one_pass, toys("moe"), f"dp=2 model.dtype=bfloat16 fsdp={on}", SAMPLES) for on in (True, False)
    )
    assert_close(sharded, whole, 1e-5)


def weights_offered_for_fusing(recipe):
    from mcore_rl.model import moe

    offered = []
    moe.can_fuse = lambda _, *weights: offered.extend((type(one).__name__, one.dtype) for one in weights)
    build(recipe).logprobs(SAMPLES)
    return set(offered)


def test_the_fused_experts_would_get_gathered_weights(toys):
    """Only Hopper runs them, and it would be given FSDP's shards in fp32."""
    offered = on_ranks(weights_offered_for_fusing, toys("short-moe"), "dp=2 fsdp=true model.dtype=bfloat16")
    assert offered == {("Parameter", torch.bfloat16)}
