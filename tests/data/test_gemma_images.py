"""Gemma 4's images, from a row to an export, against transformers' processor and model."""

import json
import re
import shutil
from copy import deepcopy
from pathlib import Path

import numpy as np
import pytest
import torch
import trl
from PIL import Image

from mcore_rl import Renderer, load_chats, load_recipe
from mcore_rl.cli import main
from mcore_rl.errors import UserError
from mcore_rl.jobs.verify.reference import load_reference, reference_logprobs
from mcore_rl.run.folder import RunFolder
from mcore_rl.toy.model import write_toy
from tests.data.helpers import assistant, user, write_jsonl
from tests.inference.test_images import gap
from tests.support.families import GEMMA_WITH_TOWER
from tests.support.models import stored_tensors
from tests.support.rl import roll_out, running

TEMPLATE = (Path(trl.__file__).with_name("chat_templates") / "gemma4.jinja").read_text()
MARKS = {"boi_token": "<|image>", "image_token": "<|image|>", "eoi_token": "<image|>"}
MARKS |= {"boa_token": "<|audio>", "audio_token": "<|audio|>", "eoa_token": "<audio|>"}
PARTS = [{"type": "text", "text": "Is \n"}, {"type": "image", "image": "wide.png"}, {"type": "text", "text": " like "}]
MESSAGES = [user([*PARTS, {"type": "image", "image": "thin.png"}]), assistant("No."), user("Sure?"), assistant("Yes.")]


def processor(folder):
    import transformers

    tokenizer = transformers.AutoTokenizer.from_pretrained(folder / "toy", extra_special_tokens=MARKS)
    images = transformers.AutoImageProcessor.from_pretrained(folder / "toy")
    parts = transformers.Gemma4AudioFeatureExtractor(), images, tokenizer, transformers.Gemma4VideoProcessor()
    return transformers.Gemma4Processor(*parts, chat_template=TEMPLATE)


@pytest.fixture(scope="module")
def folder(tmp_path_factory, renderer):
    folder, tokenizer = tmp_path_factory.mktemp("gemma"), deepcopy(renderer.tokenizer)
    tokenizer.add_tokens([*re.findall(r'<\|[\w"]+\|?>|<\w+\|>', TEMPLATE), *MARKS.values()], special_tokens=True)
    tokenizer.chat_template, tokenizer.bos_token = TEMPLATE, "<|endoftext|>"
    config = deepcopy(GEMMA_WITH_TOWER) | {f"{name}_id": tokenizer.convert_tokens_to_ids(MARKS[name]) for name in MARKS}
    config["text_config"]["vocab_size"] = len(tokenizer)
    tokenizer.save_pretrained(write_toy(folder / "toy", config, noisy=True))
    processor(folder).save_pretrained(folder / "toy")
    (folder / "toy/preprocessor_config.json").unlink()  # as published
    for name, size in {"wide": (300, 700, 3), "thin": (900, 9, 3)}.items():
        Image.fromarray(np.random.default_rng(0).integers(256, size=size, dtype="u1")).save(folder / f"{name}.png")
    write_jsonl(folder / "rows.jsonl", [{"messages": MESSAGES}])
    (folder / "recipe.yaml").write_text(
        f"{{model: {{path: {folder}/toy, dtype: float32}}, train: {{batch_size: 1, steps: 2, lr: 1.0e-3}},"
        f" data: {{train: {folder}/rows.jsonl, cache_dir: {folder}, reasoning: template}}}}"
    )
    return folder


def load(folder, rows="rows.jsonl"):
    data = load_recipe(folder / "recipe.yaml").data
    return load_chats(str(folder / rows), Renderer.load(folder / "toy", data), data)[0][0]


def test_a_chat_has_the_tokens_that_transformers_processor_gives(folder):
    tokenizer = (theirs := processor(folder)).tokenizer
    pictures = [Image.open(folder / f"{name}.png") for name in ("wide", "thin")]
    text = tokenizer.apply_chat_template(MESSAGES, tokenize=False)
    expected = theirs(text=text, images=[pictures], add_special_tokens=False)
    sample, tokens = load(folder), np.array(expected["input_ids"][0])
    np.testing.assert_array_equal(sample.tokens, tokens[: len(sample)])
    assert tokenizer.decode(sample.tokens[sample.loss_mask]) == "No.<turn|>Yes.<turn|>"
    places = np.concatenate([one.start + np.arange(one.size) for one in sample.images])
    np.testing.assert_array_equal(places, np.flatnonzero(tokens == tokenizer.image_token_id))


def test_the_images_token_as_text_is_a_bad_row(folder):
    write_jsonl(folder / "bad.jsonl", [{"messages": [user("<|image|>"), assistant("No."), *MESSAGES]}])
    with pytest.raises(UserError, match="places for one"):
        load(folder, "bad.jsonl")


@pytest.mark.parametrize("tower", ["frozen", pytest.param("trained", marks=pytest.mark.full)])
def test_sft_has_transformers_loss_and_exports_the_tower(folder, tmp_path, tower):
    assert main(["sft", str(folder / "recipe.yaml"), f"output={tmp_path}", f"train.vision_tower={tower}"]) == 0
    with torch.no_grad():
        before, after = (
            -reference_logprobs(load_reference(model), load(folder)).mean().item()
            for model in (folder / "toy", tmp_path / "hf")
        )
    assert RunFolder(tmp_path).metrics()[0]["train/loss"] == pytest.approx(before, rel=1e-4) and after < before
    old, new = stored_tensors(folder / "toy"), stored_tensors(tmp_path / "hf")
    kept = {name for name in old if "vision" in name and old[name].float().equal(new[name].float())}
    constants = {f"model.vision_tower.std_{kind}" for kind in ("bias", "scale")}
    assert kept == (constants if tower == "trained" else {name for name in new if "vision" in name})


@pytest.mark.full
@pytest.mark.parametrize("settings", ["", "lora.rank=4 rollout.merge_lora=false"])
def test_vllm_samples_from_transformers_distribution_behind_images(folder, tmp_path, settings):
    """The second group is served from the caches. The model's own settings forbid most tokens, and are not obeyed."""
    shutil.copytree(folder / "toy", tmp_path / "toy")
    (tmp_path / "toy/generation_config.json").write_text(json.dumps({"suppress_tokens": list(range(200))}))
    write_jsonl(folder / "prompts.jsonl", [{"messages": MESSAGES[:1]}])
    settings += f""" model.path={tmp_path}/toy model.dtype=float32 data.train={folder}/prompts.jsonl
        output={tmp_path}/rl data.cache_dir={tmp_path} rollout.max_new_tokens=8 reward.function=none"""
    for rig in running(settings):
        samples = [one.samples[0] for _ in range(2) for one in roll_out(rig, n=4)]
        assert {len(one.images) for one in samples} == {2} and gap(rig, samples) < 1e-3
    with torch.no_grad():
        reference = load_reference(tmp_path / "toy")
        for one in samples[::4]:
            np.testing.assert_allclose(
                one.target_data["rollout_logprobs"], reference_logprobs(reference, one), atol=1e-3
            )
