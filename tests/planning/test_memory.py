"""The estimate for a trainer's rank."""

from dataclasses import replace

import pytest

from benchmarks.workload import config_of
from mcore_rl.bridges.families import read_architecture
from mcore_rl.model.activations import Activations
from mcore_rl.planning.memory import GIB, estimate_stages
from mcore_rl.recipe import load_recipe
from mcore_rl.recipe.layout import resolve_layout


def resolved(shape, *overrides):
    model, recipe = read_architecture(config_of(shape)), load_recipe(None, overrides)
    return replace(recipe, parallel=resolve_layout(recipe.parallel, model)), model


def memory(shape, *overrides, tokens=16384):
    recipe, model = resolved(shape, *overrides)
    (only,) = estimate_stages(recipe, model, tokens)
    return only


@pytest.mark.parametrize(
    ("shape", "setting", "tokens", "measured"),
    [
        ("0.8B", "train.recompute=none", 16384, 38.4),
        ("2B", "train.recompute=none", 16384, 64.2),
        ("2B", "train.recompute=full", 131072, 65.6),
        ("2B", "train.recompute=offload", 262144, 53.3),
        ("9B-8-layers", "train.optimizer_on_host=true", 16384, 42.3),
        ("35B-A3B-4-layers", "train.optimizer_on_host=true", 16384, 41.8),
        ("9B", "train.recompute=full lora.rank=16", 32768, 38.0),
    ],
)
def test_estimates_are_near_the_peaks_measured_on_an_h100(shape, setting, tokens, measured):
    assert memory(shape, *setting.split(), tokens=tokens).peak / GIB == pytest.approx(measured, rel=0.1)


def test_the_estimate_for_a_whole_context_covers_what_was_measured():
    estimate = memory("9B", "train.recompute=auto", "lora.rank=16", tokens=262144)
    allocated, reserved, host_growth = 59.7, 69.7, 82.0
    assert allocated < estimate.peak / GIB < reserved
    assert estimate.host["activations"] / GIB == pytest.approx(host_growth, rel=0.05)


@pytest.mark.parametrize(
    ("shape", "tokens", "measured"),
    [
        ("Nemotron-3-Nano-4B", 8192, 24.5),
        ("DeepSeek-V3-3-layers", 16384, 23.0),
        ("Kimi-Linear-4-layers", 16384, 17.1),
        ("LFM2.5-350M", 16384, 11.4),
        ("Granite-4-H-Tiny-10-layers", 16384, 15.5),
    ],
)
def test_the_other_hybrids_activations_are_near_those_measured_without_fused_experts(shape, tokens, measured):
    assert memory(shape, tokens=tokens).gpu["activations"] / GIB == pytest.approx(measured, rel=0.12)


@pytest.mark.parametrize(
    ("shape", "measured"),
    [
        ("35B-A3B-4-layers", 8.9),
        ("DeepSeek-V3-3-layers", 19.3),
        ("Kimi-Linear-4-layers", 14.7),
        ("Granite-4-H-Tiny-10-layers", 11.8),
    ],
)
def test_activations_cover_those_measured_with_fused_experts(shape, measured):
    assert measured < memory(shape).gpu["activations"] / GIB < 1.35 * measured


@pytest.mark.parametrize(("shape", "measured"), [("9B-8-layers", 26.0), ("27B-4-layers", 20.5)])
def test_activations_in_fp8_cover_those_measured(shape, measured):
    assert measured < memory(shape, "model.fp8=true").gpu["activations"] / GIB < 1.1 * measured


@pytest.mark.parametrize(("fp8", "measured"), [("false", 15.1), ("true", 15.2)])
def test_a_tp_ranks_activations_are_near_those_measured(fp8, measured):
    estimate = memory("27B-16-layers", "parallel.tp=4", f"model.fp8={fp8}")
    assert estimate.gpu["activations"] / GIB == pytest.approx(measured, rel=0.03)


@pytest.mark.parametrize("tp", [2, 4])
@pytest.mark.parametrize("fp8", ["false", "true"])
def test_each_tp_rank_holds_a_whole_chunk_of_logits_in_bf16(tp, fp8):
    """A rank has fewer of the head's rows, so it scores more targets at a time."""
    recipe, model = resolved("0.8B", f"parallel.tp={tp}", f"model.fp8={fp8}")
    activations = Activations(recipe, model, stage=0)
    assert activations.working_bytes(32768, recomputes=False) == 2 * GIB
    assert activations.working_bytes(1000, recomputes=False) == 2 * 1000 * 248320 / tp


def test_each_kind_of_parallelism_divides_its_part():
    one, by_dp, by_tp, by_cp = (memory("2B", f"parallel.{key}").gpu for key in ("dp=1", "dp=4", "tp=2", "cp=2"))
    assert (by_dp["optimizer"], by_dp["gradients"]) == (one["optimizer"] / 4, one["gradients"])
    assert by_tp["weights"] == pytest.approx(one["weights"] / 2, rel=0.01)
    assert by_cp["activations"] == pytest.approx(one["activations"] / 2, rel=0.1)


def test_adapters_and_heads_are_counted():
    keys = ("lora.rank=0", "lora.rank=16 lora.targets=[down_proj]", "train.mtp_loss=0.1", "algorithm.advantage=gae")
    plain, lora, mtp, critic = (memory("2B", *key.split()).gpu for key in keys)
    assert (lora["gradients"], lora["optimizer"]) == tuple(size * 24 * 16 * (6144 + 2048) for size in (4, 12))
    layer = 2048 * (256 * (3 * 8 + 2 * 2) + 3 * 6144)
    assert mtp["weights"] - plain["weights"] == pytest.approx(2 * (layer + 2 * 2048**2), rel=1e-3)
    assert critic["weights"] - plain["weights"] == 2 * 2049
    assert mtp["activations"] > critic["activations"] > plain["activations"]


def test_a_reference_lives_on_the_host_and_visits_the_gpu():
    kl = "algorithm.kl_coef=0.1", "train.recompute=full"
    plain, full, lora = memory("9B", kl[1]), memory("9B", *kl), memory("9B", *kl, "lora.rank=8")
    assert full.host["reference"] == full.gpu["weights"]
    assert full.peak > plain.peak - plain.gpu["activations"] + plain.gpu["weights"] > plain.peak
    assert "reference" not in lora.host | lora.gpu  # the base is its own


def test_offloaded_activations_are_rounded_up_as_torch_pins_them():
    """Each of the 2B's 48 half-layers keeps 3,000 x 2,048 x 2 bytes, or 11.7 MiB."""
    assert memory("2B", "train.recompute=offload", tokens=3000).host["activations"] == 48 * 16 * 2**20


def test_auto_recomputes_more_as_samples_grow_and_no_more_than_fills_the_room():
    recipe, model = resolved("2B", "train.recompute=auto")
    short, longer, long, longest = (estimate_stages(recipe, model, 2**power, 70 * GIB)[0] for power in (14, 15, 16, 18))
    assert 0 == short.recomputed < longer.recomputed < long.recomputed < longest.recomputed == 1
    assert all(67 * GIB < one.peak <= 70 * GIB for one in (longer, long))
    assert "activations" in longest.host and "activations" not in long.host
