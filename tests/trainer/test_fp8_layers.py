"""LoRA on the FP8 base, against PEFT on a model that is rounded by hand."""

import json
import math
import re
import shutil
from itertools import product

import numpy as np
import pytest
import torch
from safetensors.torch import save_file
from torch.multiprocessing.reductions import StorageWeakRef

from mcore_rl.bridges.formats import open_model
from mcore_rl.bridges.fp8_base import Fp8Base
from mcore_rl.cli import main
from mcore_rl.inference.transfer.files import read_tensors
from mcore_rl.jobs.verify.reference import load_reference, reference_logprobs
from mcore_rl.kernels.compiled import dequantise
from mcore_rl.toy.model import toy_config, write_toy
from tests.bridges.test_block_fp8 import quantise
from tests.data.helpers import write_jsonl
from tests.support.models import MOE, arrays, assert_close, on_ranks, shared, smollm2, stored_tensors
from tests.support.ranks import build, results_of
from tests.support.reference import SAMPLES
from tests.support.rl import lines
from tests.trainer.test_lora import ALL, EXPERTS, merged_tensors, peft_adapter

# Blocks end inside its matrices, and TP cuts through them.
WIDE = toy_config(
    moe=True, **MOE | {"num_hidden_layers": 4, "num_experts": 4, "hidden_size": 160, "moe_intermediate_size": 144}
)
ROUNDED = r"model\.(language_model\.)?layers\..*(_proj|in_proj_qkv|in_proj_z)(\.weight)?"


def rounded_by_hand(folder, copy):
    tensors = {name: tensor.clone() for name, tensor in stored_tensors(folder).items()}
    for name, tensor in tensors.items():
        if not re.fullmatch(ROUNDED, name):
            continue
        matrices = tensor.unbind() if tensor.dim() == 3 else [tensor]
        if name.endswith("gate_up_proj"):
            matrices = [half for both in matrices for half in both.chunk(2)]
        for matrix in matrices:
            for row, column in product(*(range(0, size, 128) for size in matrix.shape)):
                block = matrix[row : row + 128, column : column + 128]
                scale = 2.0 ** (math.floor(math.log2(block.abs().max())) - 7)
                block.copy_((block.float() / scale).to(torch.float8_e4m3fn).float() * scale)
    save_file(tensors, shutil.copytree(folder, copy) / "model.safetensors", metadata={"format": "pt"})
    return copy


@pytest.fixture(scope="module")
def wide(tmp_path_factory):
    """The model, its rounded copy, and an adapter with what PEFT computes on that copy."""
    folder = tmp_path_factory.mktemp("wide")
    model = write_toy(folder / "model", WIDE, noisy=True)
    rounded = rounded_by_hand(model, folder / "rounded")
    return model, rounded, *peft_adapter(rounded, f"{ALL}|{EXPERTS}", folder / "adapter")


def watched_pass(recipe):
    """Also returns the most bytes that the FP8 layers had in their usual form, and those of all of them."""
    trainer = build(recipe)
    weights, seen = [shard.weight for shard in trainer.weights.shards if shard.fp8], []

    def look(*_):
        seen.append(sum(weight.untyped_storage().nbytes() for weight in weights))

    look()
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: look() or tensor, lambda tensor: look() or tensor):
        results = results_of(trainer, SAMPLES)
    look()
    assert seen[0] == seen[-1] == 0
    return results, arrays(trainer.export_weights()), max(seen), sum(weight.nbytes for weight in weights)


@pytest.mark.parametrize(
    "layout",
    [
        "tp=2 ep=2 etp=2",
        *(
            pytest.param(layout, marks=pytest.mark.full)
            for layout in (
                "tp=1",
                "pp=2 vpp=2 train.recompute=full",
                "cp=2 ep=2 train.recompute=selective",
                "dp=2 train.recompute=offload",
            )
        ),
    ],
)
def test_gradients_and_merged_weights_equal_pefts_and_one_layer_at_a_time_is_dequantised(wide, layout):
    model, _, adapter, expected, merged = wide
    results, weights, most, whole = on_ranks(watched_pass, model, f"{layout} lora.path={adapter} lora.base=fp8")
    assert_close(results, expected)
    assert_close(weights, merged, 1e-6)
    assert 0 < most < whole / 2
    read = arrays(read_tensors(weights, str(model), str(adapter), "fp8"))  # as an engine does
    assert_close(read, merged, 2**-7)  # a step of bf16


def second_pass(recipe):
    """Without `lora.base`, the rounded values are read into weights of the usual kind."""
    from mcore_rl.trainer.memory import recompute

    source = open_model(recipe.model.path)
    source.rows = Fp8Base(open_model(recipe.model.path)).rows if recipe.lora.base != "fp8" else source.rows
    trainer = build(recipe, source=source)
    if recipe.train.recompute == "auto":
        recompute.free_bytes = lambda _: 0  # so a layer also runs again for the next one's input
    trainer.forward_backward(SAMPLES)
    trainer.step(1e-2)
    return results_of(trainer, SAMPLES), sum(bool(shard.fp8) for shard in trainer.weights.shards)


@pytest.mark.full
@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("short", "train.recompute=auto"),
        ("short-moe", "model.dtype=bfloat16 train.mtp_loss=0.1"),
        *product(("qwen3-next", "nemotron-latent", "deepseek", "kimi", "lfm2-moe"), ["tp=2 etp=2"]),
        *product(("granite-moe", "flash-next", "gpt-oss", "gemma-moe"), ["tp=2 etp=2"]),
    ],
)
def test_each_family_computes_the_same_as_with_those_values_in_place(toys, model, settings):
    (actual, count), (expected, _) = (
        on_ranks(second_pass, toys(model), f"{settings} lora.rank=4 lora.base={base}") for base in ("fp8", "bfloat16")
    )
    assert count >= 8
    assert_close(actual, expected, 1e-6)


def around_offloading(recipe):
    trainer = build(recipe)
    stored = [tensor for shard in trainer.weights.shards if shard.fp8 for tensor in shard.fp8.stored]
    first = {tensor.data_ptr() for tensor in stored}
    weights, places = arrays(trainer.export_weights()), []
    for _ in range(2):
        storages = [StorageWeakRef(tensor.untyped_storage()) for tensor in stored]
        trainer.offload()
        assert all(storage.expired() for storage in storages)
        places.append({tensor.data_ptr() for tensor in stored})
        assert_close(arrays(trainer.export_weights()), weights, 0)
        trainer.onload()
        assert not places[-1] & {tensor.data_ptr() for tensor in stored}
    assert places[0] == places[1] and not places[0] & first
    return results_of(trainer, SAMPLES), results_of(build(recipe), SAMPLES)


def test_offloading_takes_the_base_along_and_copies_it_once(toys):
    assert_close(*on_ranks(around_offloading, toys("short-moe"), "lora.rank=4 lora.base=fp8"), 0)


def base_weights(recipe):
    trainer = build(recipe)
    return arrays(trainer.export_weights()), sum(bool(shard.fp8) for shard in trainer.weights.shards)


def test_a_published_base_keeps_its_own_values(toys, tmp_path):
    folder = shutil.copytree(toys("deepseek"), tmp_path / "model")
    quantise(folder)
    weights, count = on_ranks(base_weights, folder, "tp=2 etp=2 lora.rank=2 lora.base=fp8")
    assert count >= 8
    assert_close(weights, arrays(read_tensors(weights, str(folder), None)), 0)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_every_number_is_dequantised_as_torch_converts_it(device):
    values = torch.arange(256, device=device).to(torch.uint8)
    values = values[values % 128 != 127].repeat(5, 1)  # but for NaN
    scales = torch.tensor([1, 2**-20, 3e-4, 7.3, 0], device=device)[:, None]
    dequantise(out := torch.empty_like(values, dtype=torch.bfloat16), values, scales)
    assert torch.equal(out, (values.view(torch.float8_e4m3fn).float() * scales).bfloat16())


def scores(recipe):
    return {"logprobs": np.concatenate(build(recipe, trainable=False).logprobs(SAMPLES))}


def test_whatever_takes_a_runs_adapter_gets_the_model_that_was_trained(wide, run, tmp_path, capsys):
    import peft

    model, rounded, *_ = wide
    settings = f"model.path={model} lora.rank=4 train.lr=1e-2 train.schedule=constant"
    assert run.train_alone(f"{settings} lora.base=fp8 train.steps=1") == 0
    assert run.train(f"{settings} ep=2") == 2
    assert "whether lora.base is fp8 changed" in capsys.readouterr().err
    assert run.train(f"{settings} lora.base=fp8 train.steps=2 ep=2") == 0

    adapter = run.output / "adapter"
    trained = peft.PeftModel.from_pretrained(load_reference(rounded), adapter)
    expected = arrays({"logprobs": torch.cat([reference_logprobs(trained, one) for one in SAMPLES])})
    assert_close(on_ranks(scores, model, f"lora.path={adapter}"), expected)
    for number, source in enumerate((adapter, run.output / "checkpoints/step-2")):
        assert main(["convert", str(source), str(tmp_path / f"merged-{number}"), "model.dtype=float32"]) == 0
    merged = merged_tensors(trained)
    for folder in (run.output / "hf", tmp_path / "merged-0", tmp_path / "merged-1"):
        assert_close(arrays(read_tensors(merged, str(folder), None)), merged, 1e-6)
        assert "rounded to FP8" in (folder / "README.md").read_text()
        assert "quantization_config" not in json.loads((folder / "config.json").read_text())
    assert run.at(tmp_path / "next").train(f"model.path={model} lora.path={adapter} lora.base=bfloat16") == 2
    assert "trained on the FP8 base" in capsys.readouterr().err


@pytest.mark.full
def test_smollm2_learns_as_well_as_on_bf16(run, tmp_path):
    rows, settings = lines(shared("gsm8k/train.jsonl")), f"model.path={smollm2('model.safetensors')} lora.rank=8"
    for name, own in (("train", rows[:32]), ("val", rows[32:48])):
        write_jsonl(tmp_path / f"{name}.jsonl", own)
        settings += f" data.{name}={tmp_path}/{name}.jsonl"
    losses = {}
    for base in ("bfloat16", "fp8"):
        own = run.at(tmp_path / base)
        assert own.train_alone(f"{settings} lora.base={base} train.steps=16 train.batch_size=2 train.val_every=16") == 0
        before = json.loads((own.output / "validation-before.json").read_text())
        losses[base] = before["val/loss"], own.metric("val/loss")[-1]
    print(losses)
    assert losses["fp8"][0] != losses["bfloat16"][0]
    assert losses["fp8"][1] < losses["fp8"][0] - 0.1
    assert losses["fp8"][1] == pytest.approx(losses["bfloat16"][1], rel=0.02)


@pytest.mark.parametrize(
    ("settings", "message"),
    [("", "without lora.rank"), ("lora.rank=4 dp=2 fsdp=true", "parallel.fsdp does not work with lora.base=fp8")],
)
def test_what_cannot_work_is_refused(run, capsys, settings, message):
    assert run.train(f"lora.base=fp8 {settings}") == 2
    assert message in capsys.readouterr().err
