import json
import shutil
import subprocess
import sys

import pytest

from mcore_rl.data.renderer import Renderer
from mcore_rl.errors import UserError
from mcore_rl.recipe import DataConfig
from mcore_rl.toy.tokenizer import TOKEN_IDS, VOCAB_SIZE
from tests.data.helpers import OWN_TEMPLATES, assistant, call, system, template_tokens, tool, user

END, END_OF_TEXT = TOKEN_IDS["<|im_end|>"], TOKEN_IDS["<|endoftext|>"]


@pytest.fixture
def folder(toy_folder, tmp_path):
    return shutil.copytree(toy_folder, tmp_path / "model")


def test_toy_tokenizer_encodes_anything_and_each_digit_alone(renderer):
    tokenizer = renderer.tokenizer
    assert len(tokenizer) == renderer.vocab_size == VOCAB_SIZE < 300
    assert {token: tokenizer.convert_tokens_to_ids(token) for token in TOKEN_IDS} == TOKEN_IDS
    assert [tokenizer.decode([token]) for token in tokenizer.encode("user 120")] == ["user", " ", "1", "2", "0"]
    assert tokenizer.decode(tokenizer.encode("Zürich 沉 🔧\x00\t")) == "Zürich 沉 🔧\x00\t"


@pytest.mark.parametrize("thinking", [None, True, False])
def test_toy_template_agrees_with_the_published_one(renderer, renderer_for, thinking):
    messages = [
        system(" Be brief. "),
        user("One?"),
        assistant("<think>\nHm.\n</think>\n\n1"),
        user("Two?"),
        assistant("Wait.", reasoning_content="Look.", tool_calls=[call("f", a=[1], b="x"), call("g")]),
        tool("2"),
        tool("3"),
    ]
    published = renderer_for("qwen3_5_nothink")
    assert renderer.prompt_tokens(messages, None, thinking) == published.prompt_tokens(messages, None, thinking)


def test_prompt_opens_the_think_block_only_when_thinking(renderer):
    on, default = (renderer.prompt_tokens([user("Hi")], enable_thinking=flag) for flag in (True, None))
    assert on == template_tokens(renderer, [user("Hi")], add_generation_prompt=True, enable_thinking=True)
    assert renderer.tokenizer.decode(on).endswith("<|im_start|>assistant\n<think>\n")
    assert renderer.tokenizer.decode(default).endswith("<|im_start|>assistant\n<think>\n\n</think>\n\n")


def test_every_end_token_stops_a_response(folder):
    (folder / "config.json").write_text(json.dumps({"eos_token_id": 7, "text_config": {"eos_token_id": END_OF_TEXT}}))
    (folder / "generation_config.json").write_text(json.dumps({"eos_token_id": [END, 9]}))
    assert Renderer.load(folder, DataConfig()).stop_tokens == [END, 7, END_OF_TEXT, 9]


def test_the_templates_end_of_turn_stops_though_no_config_names_it(renderer_for):
    assert renderer_for("headless").stop_tokens == [END_OF_TEXT, END]


def test_decode_skips_special_tokens_and_ids_without_a_token(renderer):
    tokens = renderer.tokenizer.encode("a</think>b<|image_pad|><|im_end|>")
    assert renderer.decode([VOCAB_SIZE, *tokens, VOCAB_SIZE + 242, 2**40, -1]) == "a</think>b"


def test_truncation_saved_with_the_tokenizer_is_ignored(folder):
    saved = json.loads((folder / "tokenizer.json").read_bytes())
    saved["truncation"] = {"direction": "Right", "max_length": 4, "strategy": "LongestFirst", "stride": 0}
    (folder / "tokenizer.json").write_text(json.dumps(saved))
    (folder / "tokenizer_config.json").write_text(json.dumps({"tokenizer_class": "PreTrainedTokenizerFast"}))
    (folder / "config.json").write_text("{}")
    assert len(Renderer.load(folder, DataConfig()).encode("123456789")) == 9


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_template_file_replaces_the_models(folder, encoding):
    (folder / "chat_template.jinja").unlink()
    (folder / "mine.txt").write_text(OWN_TEMPLATES["headless"].replace("[Q]", "[Ü]"), encoding)
    renderer = Renderer.load(folder, DataConfig(chat_template=str(folder / "mine.txt")))
    assert renderer.decode(renderer.prompt_tokens([user("Hi")])) == "[Ü]Hi[/Q]"


@pytest.mark.parametrize(
    ("name", "text", "message"),
    [
        ("tokenizer.json", None, "has no tokenizer"),
        ("tokenizer.json", "{", "Cannot load the tokenizer"),
        ("chat_template.jinja", None, "has no chat template.*data.chat_template"),
        ("chat_template.jinja", "{% for %}", "fails on a plain question"),
        ("chat_template.jinja", "{% for m in messages %}{{ m.content }}{% endfor %}", "cannot learn to stop"),
        ("generation_config.json", '{"eos_token_id": "end"}', "eos_token_id.*generation_config.json"),
    ],
)
def test_an_unusable_folder_is_refused(folder, name, text, message):
    (folder / name).unlink() if text is None else (folder / name).write_text(text)
    with pytest.raises(UserError, match=message):
        Renderer.load(folder, DataConfig())


def test_a_missing_template_file_is_refused(toy_folder):
    with pytest.raises(UserError, match=r"data.chat_template.*absent.jinja"):
        Renderer.load(toy_folder, DataConfig(chat_template="absent.jinja"))


def test_importing_the_data_layer_leaves_heavy_packages_alone():
    code = "import sys, mcore_rl.cli.data; print(sorted({'torch', 'transformers'} & sys.modules.keys()))"
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "[]\n"
