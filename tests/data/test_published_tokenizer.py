"""The ids are those of tokenizer.json, whatever class its settings name."""

import json
import shutil

import pytest
from tokenizers import Tokenizer

from benchmarks.published_tokenizer import write_qwen3_5_tokenizer
from mcore_rl.bridges.export import write_hugging_face
from mcore_rl.bridges.formats import open_model
from mcore_rl.data.renderer import Renderer
from mcore_rl.distributed.launch import run_ranks
from mcore_rl.recipe import DataConfig, Recipe
from mcore_rl.toy.model import toy_config, write_random_model
from mcore_rl.trainer.provenance import describe_training
from mcore_rl.utils.hugging_face import quiet_transformers
from tests.data.helpers import shared

TEXTS = ["สวัสดีครับ วันนี้อากาศดีมากที่กรุงเทพ", "नमस्ते, आप कैसे हैं?", "It's 2024.\n\n<think>"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    folder = tmp_path_factory.mktemp("qwen3_5")
    write_qwen3_5_tokenizer(shared("tokenizers/qwen3_5"), folder)
    return write_random_model(folder, toy_config(num_hidden_layers=2, full_attention_interval=2))


def published(folder):
    return [one.ids for one in Tokenizer.from_file(str(folder / "tokenizer.json")).encode_batch(TEXTS)]


def test_combining_marks_are_not_cut_off(folder):
    renderer, earlier = (Renderer.load(folder, DataConfig(), legacy=legacy) for legacy in (False, True))
    assert [renderer.encode(text).ids for text in TEXTS] == published(folder)
    assert len(earlier.encode(TEXTS[0])) > 1.5 * len(renderer.encode(TEXTS[0])), "transformers alone cuts them"


def test_without_a_tokenizer_json_the_settings_give_the_rule(folder, tmp_path):
    shutil.copy(folder / "tokenizer_config.json", tmp_path)
    Tokenizer.from_file(str(folder / "tokenizer.json")).model.save(str(tmp_path))
    assert Renderer.load(tmp_path, DataConfig()).encode(TEXTS[0]).ids == published(folder)[0]


def as_vllm_serves(folder):
    """For a process of its own: vLLM puts its config classes in the place of transformers'."""
    from vllm.tokenizers import get_tokenizer

    served = get_tokenizer(folder)
    return [served.encode(text) for text in TEXTS], served.eos_token


def test_transformers_and_vllm_split_text_for_the_export_as_training_did(folder, tmp_path):
    describe_training(source := open_model(folder), Recipe())
    write_hugging_face(source, tmp_path / "hf")
    assert (tmp_path / "hf/tokenizer.json").read_bytes() == (folder / "tokenizer.json").read_bytes()
    served = quiet_transformers().AutoTokenizer.from_pretrained(tmp_path / "hf")
    expected = published(folder), json.loads((folder / "tokenizer_config.json").read_text())["eos_token"]
    assert ([served.encode(text) for text in TEXTS], served.eos_token) == expected
    assert run_ranks(1, as_vllm_serves, tmp_path / "hf") == expected
