"""The MTP head, against one put together from transformers' modules."""

import copy
import json
import shutil
from dataclasses import replace
from functools import cache

import numpy as np
import pytest
import torch
import torch.nn.functional as F
from safetensors.torch import save_file

from mcore_rl.algorithms.policy_loss import PolicyLoss
from mcore_rl.bridges.families.blocks import mtp
from mcore_rl.bridges.formats import open_model
from mcore_rl.bridges.rules import plain_shapes
from mcore_rl.cli import main
from mcore_rl.data.sample import Sample
from mcore_rl.jobs.verify.reference import load_reference, plain_tensors, quiet_transformers, reference_logprobs
from mcore_rl.recipe.schema import AlgorithmConfig
from mcore_rl.toy.model import write_toy
from tests.support.models import CONFIGS, arrays, assert_close, assert_identical, on_ranks, stored_tensors
from tests.support.ranks import build
from tests.support.reference import SAMPLES

WEIGHT = 0.3


def fused(tensors):
    """With the head's experts in two tensors, as transformers and Qwen3.6 have them."""
    at, tensors = "mtp.layers.0.mlp.experts", dict(tensors)
    if count := sum(name.startswith(at) for name in tensors) // 3:
        gate, up, down = (
            torch.stack([tensors.pop(f"{at}.{expert}.{kind}_proj.weight") for expert in range(count)])
            for kind in ("gate", "up", "down")
        )
        tensors |= {f"{at}.gate_up_proj": torch.cat([gate, up], 1), f"{at}.down_proj": down}
    return tensors


def load_head(folder, model):
    """Qwen4's normalises all streams together, as vLLM's drafter does."""
    config = copy.deepcopy(model.config.text_config)
    config.num_hidden_layers, config.layer_types = 1, config.layer_types[-1:]
    config.ple_layer_ids = []
    head = quiet_transformers().AutoModel.from_config(config, dtype=torch.float32, experts_implementation="eager")
    hidden, streams, norm = config.hidden_size, getattr(config, "hc_count", 1), type(head.layers[0].self_attn.q_norm)
    head.embed_tokens, head.pre_fc_norm_embedding, head.pre_fc_norm_hidden = None, norm(hidden), norm(streams * hidden)
    for name, inputs in ({"fc": 2 * hidden} if streams == 1 else {"fc_embedding": hidden, "fc_hidden": hidden}).items():
        setattr(head, name, torch.nn.Linear(inputs, hidden, bias=False))
    head.load_state_dict({n[4:]: t for n, t in fused(stored_tensors(folder)).items() if n.startswith("mtp.")})
    return head


def drafts_from_streams(text, head, tokens):
    streams = []
    with text.hyper_connection_mixer.register_forward_pre_hook(lambda _, inputs: streams.extend(inputs)):
        text(tokens, use_cache=False)
    embedded = head.fc_embedding(head.pre_fc_norm_embedding(text.embed_tokens(tokens[:, 1:-1])))
    hidden = head.fc_hidden(head.pre_fc_norm_hidden(streams[0][:, :-2]).unflatten(-1, (-1, embedded.shape[-1])))
    with head.layers[0].register_forward_pre_hook(lambda _, inputs: ((hidden + embedded[:, :, None]).flatten(2),)):
        return head(inputs_embeds=embedded, use_cache=False).last_hidden_state


def head_losses(model, head, sample):
    """The state after token i and the embedding of token i + 1 predict token i + 2."""
    text, tokens = model.model.language_model, torch.from_numpy(sample.tokens)[None]
    if hasattr(head, "fc_hidden"):
        return F.cross_entropy(
            model.lm_head(drafts_from_streams(text, head, tokens))[0], tokens[0, 2:], reduction="none"
        )
    hidden = text(tokens, use_cache=False).last_hidden_state[:, :-2]
    parts = head.pre_fc_norm_embedding(text.embed_tokens(tokens[:, 1:-1])), head.pre_fc_norm_hidden(hidden)
    logits = model.lm_head(head(inputs_embeds=head.fc(torch.cat(parts, -1)), use_cache=False).last_hidden_state)
    return F.cross_entropy(logits[0], tokens[0, 2:], reduction="none")


@cache
def expected_pass(folder, stride=1):
    model = load_reference(folder)
    head = load_head(folder, model)
    losses = [head_losses(model, head, s)[::stride][s.loss_mask[2::stride]] for s in SAMPLES if len(s) > 2]
    mtp_loss = WEIGHT * torch.cat(losses).mean()
    loss = -torch.cat([reference_logprobs(model, sample) for sample in SAMPLES]).mean()
    (loss + mtp_loss).backward()
    own = {f"mtp.{name}": gradient for name, gradient in plain_tensors(head, gradients=True).items()}
    gradients = plain_tensors(model, gradients=True) | own
    norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm()
    return arrays(gradients | {"loss": loss, "mtp_loss": mtp_loss, "norm": norm})


def one_step(recipe):
    trainer = build(recipe)
    outcome = trainer.forward_backward(SAMPLES)
    results = arrays(trainer.export_weights("gradient")) | {"loss": outcome.loss, "mtp_loss": outcome.mtp_loss}
    results["norm"] = trainer.step(1e-2)
    after = trainer.forward_backward(SAMPLES).mtp_loss
    trainer.save(recipe.output)
    trainer.load(recipe.output)  # which sets the last stage's copy of the embedding from the first's
    assert trainer.forward_backward(SAMPLES).mtp_loss == after < outcome.mtp_loss
    return results


@pytest.mark.parametrize(
    ("model", "layout"),
    [
        ("short", "tp=1 data.layout=padded"),
        ("short", "pp=2 tp=2 train.recompute=full"),  # tied
        ("moe", "pp=2 ep=2"),  # not tied
        pytest.param("moe", "tp=2 cp=2 ep=2 etp=2 train.recompute=selective", marks=pytest.mark.full),
        pytest.param("moe", "pp=2 vpp=2 dp=2 overlap=false", marks=pytest.mark.full),
        pytest.param("flash-next", "tp=2 pp=2", marks=pytest.mark.full),
        pytest.param("qwen4", "cp=2", marks=pytest.mark.full),
        pytest.param("moe", "pp=3", marks=pytest.mark.full),
        pytest.param("dense", "tp=4 sp=false", marks=pytest.mark.full),
        pytest.param("dense", "pp=2 vpp=2 cp=2 train.recompute=offload", marks=pytest.mark.full),
    ],
)
def test_the_loss_and_all_gradients_equal_the_reference(toys, tmp_path, model, layout):
    results = on_ranks(one_step, toys(model), f"{layout} train.mtp_loss={WEIGHT} output={tmp_path}/saved")
    assert_close(results, expected_pass(toys(model)))


def mtp_loss(recipe, samples):
    return build(recipe).forward_backward(samples).mtp_loss


def test_its_targets_are_neither_in_a_prompt_nor_in_the_next_sample(toys):
    """The pack [p p a b] [p c d] has the targets a, b and d."""
    samples = [Sample([9, 9, 1, 2], [0, 0, 1, 1]), Sample([9, 3, 4], [0, 1, 1])]
    model = load_reference(toys("short"))
    (a, b), (d,) = (head_losses(model, load_head(toys("short"), model), sample).tolist() for sample in samples)
    assert on_ranks(mtp_loss, toys("short"), "train.mtp_loss=1", samples) == pytest.approx((a + b + d) / 3, rel=1e-5)


def policy_gradient(recipe):
    trainer = build(recipe)
    for sample in SAMPLES:
        sample.target_data["advantages"] = np.ones(sample.num_targets, np.float32)
    trainer.forward_backward(SAMPLES, PolicyLoss(AlgorithmConfig()))
    return arrays(trainer.export_weights("gradient"))


def test_in_rl_it_gives_the_policy_no_gradient(toys):
    without, both = (on_ranks(policy_gradient, toys("moe"), s) for s in ("", f"pp=2 dp=2 train.mtp_loss={WEIGHT}"))
    assert_close({name: both.pop(name) for name in without}, without)
    assert_close(both, {name: expected_pass(toys("moe"), stride=4)[name] for name in both})
    assert "mtp.fc.weight" in both


def test_a_head_with_fused_experts_is_trained_resumed_exported_and_converted(toys, run, tmp_path, capsys):
    model = shutil.copytree(toys("short-moe"), tmp_path / "model")
    save_file(before := fused(stored_tensors(model)), model / "model.safetensors")
    settings = f"model.path={model} train.mtp_loss=0.5 train.schedule=constant"
    assert run.train(f"{settings} ep=2 train.steps=3") == 0
    assert run.train(f"{settings} pp=2 train.mtp_loss=0") == 2
    assert "train.mtp_loss" in capsys.readouterr().err
    assert run.train(f"{settings} pp=2 train.steps=6") == 0
    assert sum(run.metric("train/mtp_loss")[3:]) < sum(run.metric("train/mtp_loss")[:3])

    after = stored_tensors(run.output / "hf")
    assert after.keys() == before.keys()
    assert not [name for name in before if name.startswith("mtp.") and torch.equal(before[name].float(), after[name])]
    assert main(["convert", str(run.output / "checkpoints/step-6"), str(tmp_path / "converted")]) == 0
    assert_identical(stored_tensors(tmp_path / "converted"), after)


def test_a_model_without_the_head_is_refused(toys, run, tmp_path, capsys):
    model = shutil.copytree(toys("short"), tmp_path / "model")
    save_file({n: t for n, t in stored_tensors(model).items() if not n.startswith("mtp.")}, model / "model.safetensors")
    assert run.train(f"model.path={model} train.mtp_loss=0.5") == 2
    assert "has no MTP head" in capsys.readouterr().err


def test_qwen3_nexts_head_is_found_though_its_config_does_not_mention_it(run, tmp_path):
    folder = write_toy(tmp_path / "next", CONFIGS["qwen3-next"], noisy=True)
    shapes = plain_shapes(mtp(replace(open_model(folder).model, mtp_layers=1)))
    head = {name: 0.05 * torch.randn(shape) for name, shape in shapes.items()}
    save_file({name: t.clone() for name, t in (stored_tensors(folder) | head).items()}, folder / "model.safetensors")
    assert run.train_alone(f"model.path={folder} train.mtp_loss=0.5 train.steps=2") == 0
    exported = stored_tensors(run.output / "hf")
    assert all(
        not exported[name].equal(head[name]) for name in ("mtp.fc.weight", "mtp.layers.0.self_attn.q_proj.weight")
    )


def deepseeks_pass(folder, scratch):
    """The head's layer and last norm are loaded as a model of one layer, and the rest is written out."""
    model, at = load_reference(folder), "model.layers.4."
    own = {name.removeprefix(at): t.float() for name, t in stored_tensors(folder).items() if name.startswith(at)}
    outer = {"shared_head.norm": "model.norm", "shared_head.head": "lm_head", "embed_tokens": "model.embed_tokens"}
    names = {"eh_proj": "fc", "enorm": "pre_fc_norm_embedding", "hnorm": "pre_fc_norm_hidden"}
    joining = {f"mtp.{plain}.weight": own.pop(f"{name}.weight").requires_grad_() for name, plain in names.items()}
    layer = {f"{plain}.weight": own.pop(f"{name}.weight") for name, plain in outer.items()}
    save_file(layer | {f"model.layers.0.{name}": t for name, t in own.items()}, scratch / "model.safetensors")
    config = CONFIGS["deepseek"] | {"num_hidden_layers": 1, "first_k_dense_replace": 0}
    (scratch / "config.json").write_text(json.dumps(config))
    head, (projection, *norms) = load_reference(scratch), joining.values()

    def losses(sample):
        tokens = torch.from_numpy(sample.tokens)[None]
        parts = model.model.embed_tokens(tokens[:, 1:-1]), model.model(tokens).last_hidden_state[:, :-2]
        joined = torch.cat([F.rms_norm(x, [64], norm, 1e-6) for x, norm in zip(parts, norms, strict=True)], -1)
        logits = model.lm_head(head.model(inputs_embeds=joined @ projection.T).last_hidden_state)
        return F.cross_entropy(logits[0], tokens[0, 2:], reduction="none")[sample.loss_mask[2:]]

    mtp_loss = WEIGHT * torch.cat([losses(sample) for sample in SAMPLES if len(sample) > 2]).mean()
    loss = -torch.cat([reference_logprobs(model, sample) for sample in SAMPLES]).mean()
    (loss + mtp_loss).backward()
    gradients = plain_tensors(model, gradients=True) | {name: weight.grad for name, weight in joining.items()}
    for name, gradient in plain_tensors(head, gradients=True).items():
        if name.startswith(("model.layers.", "model.norm")):
            gradients[name.replace("model.", "mtp.").replace("shared_experts", "shared_expert")] = gradient
    norm = torch.cat([gradient.flatten() for gradient in gradients.values()]).norm()
    return arrays(gradients | {"loss": loss, "mtp_loss": mtp_loss, "norm": norm})


@pytest.mark.parametrize("layout", ["tp=2 ep=2", pytest.param("pp=2 cp=2", marks=pytest.mark.full)])
def test_deepseeks_head_equals_the_reference(toys, tmp_path, layout):
    results = on_ranks(one_step, toys("deepseek"), f"{layout} train.mtp_loss={WEIGHT} output={tmp_path}/saved")
    assert_close(results, deepseeks_pass(toys("deepseek"), tmp_path))


def test_deepseeks_head_is_exported_under_its_published_names(toys, run, tmp_path):
    assert run.train(f"model.path={toys('deepseek')} train.mtp_loss=0.5 train.steps=2 ep=2") == 0
    before, after = stored_tensors(toys("deepseek")), stored_tensors(run.output / "hf")
    assert after.keys() == before.keys()
    kept = [name for name in before if ".layers.4." in name and before[name].float().equal(after[name].float())]
    assert sorted(name.split(".")[-2] for name in kept) == ["embed_tokens", "gate", "head"]  # the gate's bias
    assert main(["convert", str(run.output / "checkpoints/step-2"), str(tmp_path / "converted")]) == 0
    assert_identical(stored_tensors(tmp_path / "converted"), after)
