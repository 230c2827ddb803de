"""The whole trainer in bf16 on a GPU, where the tuned kernels write straight into DDP's buffers."""

import numpy as np
import pytest
import torch

from mcore_rl.bridges.formats import open_model
from mcore_rl.cli import main
from mcore_rl.jobs.verify.compare import errors
from mcore_rl.toy.model import toy_config, write_toy
from mcore_rl.toy.shrinking import choose_every_expert
from tests.algorithms.test_critic import with_returns
from tests.support.models import PUBLISHED_HYBRIDS, on_ranks, overrides, with_published_heads
from tests.support.ranks import build, results_of
from tests.support.reference import SAMPLES

pytestmark = pytest.mark.gpu


def model(folder, heads=16, **options):
    """With the published sizes of heads, which choose the kernels."""
    sizes = {"vocab_size": 512, "hidden_size": 256, "num_attention_heads": 8, "head_dim": 256}
    sizes |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    config = toy_config(**sizes, **options, linear_num_key_heads=heads, linear_num_value_heads=heads)
    return write_toy(folder, config, noisy=True)


@pytest.mark.parametrize(
    "settings",
    [
        *("dp=2", "tp=2", "cp=2", "pp=2 vpp=2 train.recompute=full", "train.recompute=offload", "ep=2"),
        *("dp=2 fsdp=true train.recompute=auto", "dp=2 fsdp=true train.recompute=full", "tp=2 sp=false"),
    ],
)
def test_layouts_equal_transformers(settings, tmp_path):
    heads = 32 if settings.startswith(("tp=2", "cp=2")) else 16  # 16 on each rank, so that FlashQLA compiles once
    experts = {"moe": True, "num_experts_per_tok": 4} if settings == "ep=2" else {}  # rounding then changes no choice
    assert main(["verify", str(model(tmp_path, heads, **experts)), *overrides(settings)]) == 0


@pytest.mark.gpu(hopper=True)
@pytest.mark.parametrize("settings", ["dp=2 train.recompute=selective", "dp=2 fsdp=true", "dp=1 model.fp8=true"])
def test_experts_on_one_rank_equal_transformers(settings, tmp_path):
    folder = model(tmp_path, moe=True, num_experts_per_tok=4)
    assert main(["verify", str(folder), "--layers", "4", *overrides(settings)]) == 0


@pytest.mark.gpu(hopper=True)
@pytest.mark.parametrize("settings", ["dp=1", "tp=2", "tp=2 sp=false train.recompute=full", "dp=2 fsdp=true", "ep=2"])
def test_fp8_is_as_near_as_transformers_with_the_same_rounding(settings, tmp_path):
    experts = {"moe": True, "num_experts_per_tok": 4} if settings == "ep=2" else {}
    folder = model(tmp_path, 32 if "tp=2" in settings else 16, **experts)
    assert main(["verify", str(folder), "--layers", "4", "model.fp8=true", *overrides(settings)]) == 0


@pytest.mark.parametrize("settings", ["dp=1", "tp=2 cp=2"])
@pytest.mark.parametrize("name", PUBLISHED_HYBRIDS)
def test_the_other_hybrids_equal_transformers(name, settings, tmp_path):
    with_published_heads(tmp_path, name, choose_every_expert, smooth=True)
    assert main(["verify", str(tmp_path), *overrides(settings)]) == 0


def second_pass(recipe):
    """After a step, as new adapters and value heads are zero, and pass no gradient on."""
    trainer, samples = build(recipe), list(map(with_returns, SAMPLES))
    trainer.forward_backward(samples)
    trainer.step()
    return results_of(trainer, samples)


@pytest.mark.parametrize(
    ("additions", "layout"),
    [
        ("train.mtp_loss=0.3 algorithm.advantage=gae", "dp=2"),
        ("train.optimizer=muon", "dp=2"),
        ("lora.rank=8", "dp=2"),
        ("lora.rank=6", "tp=2 train.recompute=full"),
        ("lora.rank=8", "tp=2 sp=false"),
    ],
)
def test_additions_equal_the_references_in_fp32(additions, layout, tmp_path):
    """A gradient that is left out or counted twice is off by 1."""
    folder, settings = model(tmp_path, 32 if "tp=2" in layout else 16), f"{additions} train.lr=1e-3 train.eps=1e-2"
    results = (on_ranks(second_pass, folder, f"{settings} {own}") for own in (f"model.dtype=bfloat16 {layout}", ""))
    found = errors(*({name: torch.tensor(values) for name, values in one.items()} for one in results), 2)
    assert not {name: error for name, error in found.items() if not error < 0.1}


def test_the_towers_packed_attention_equals_transformers(tmp_path):
    from mcore_rl.model.vision import build_tower, encode

    config = toy_config()
    config["vision_config"] |= {"hidden_size": 144, "num_heads": 2}  # heads of 72, as the 9B's are
    source, grids = open_model(write_toy(tmp_path, config)), torch.tensor([[1, 4, 6], [1, 18, 10], [1, 2, 2]])
    ours, plain = (build_tower(source, dtype, torch.device("cuda")) for dtype in (torch.bfloat16, torch.float32))
    assert "forward" in vars(ours.blocks[0].attn) and "forward" not in vars(plain.blocks[0].attn)
    for block in ours.blocks:  # so that what a patch attends to matters
        torch.nn.init.normal_(block.attn.qkv.weight, std=0.12)
        torch.nn.init.normal_(block.attn.proj.weight, std=0.12)
    plain.load_state_dict(ours.state_dict())
    pixels, results = torch.randn(208, ours.patch_embed.proj.weight[0].numel()).bfloat16(), []
    for tower in (ours, plain):
        (features := encode(tower, (pixels.to(tower.dtype), grids))).float().square().sum().backward()
        results.append({"features": features.detach(), "qkv": tower.blocks[0].attn.qkv.weight.grad})
    assert max(errors(*results, 2).values()) < 0.05


def scores(recipe):
    return np.concatenate(build(recipe).logprobs(SAMPLES))


@pytest.mark.parametrize("additions", ["", "lora.rank=8", "train.recompute=full"])
def test_fsdp_scores_with_the_experts_that_ddp_has(additions, tmp_path):
    folder, settings = model(tmp_path, moe=True, num_experts_per_tok=4), f"model.dtype=bfloat16 dp=2 {additions}"
    np.testing.assert_array_equal(*(on_ranks(scores, folder, f"{settings} fsdp={on}") for on in (True, False)))


def test_the_state_on_the_host_equals_torchs_adamw():
    """There are more blocks than places for them on the GPU, and the last is short."""
    from mcore_rl.trainer.optim.host_adam import BLOCK, HostAdamW

    expected = torch.randn(7 * BLOCK + 5, device="cuda")
    weight, homes = torch.empty_like(expected), [expected.cpu(), *torch.zeros(2, len(expected))]
    ours, theirs = HostAdamW([weight], lr=0.1), torch.optim.AdamW([expected], lr=0.1)
    pinned = dict(zip(("master", "exp_avg", "exp_avg_sq"), (home.pin_memory() for home in homes), strict=True))
    ours.state[weight] = pinned | {"step": torch.zeros((), device="cuda")}
    for _ in range(3):
        expected.grad = torch.randn_like(expected)
        weight.grad = weight.copy_(expected.grad).detach()
        ours.step()
        theirs.step()
        torch.testing.assert_close(weight, expected)
        torch.testing.assert_close(pinned["master"], expected.cpu())
