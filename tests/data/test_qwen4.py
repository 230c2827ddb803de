"""Qwen4's chat format against Tinker's renderer of it, token by token."""

import json
import random
from copy import deepcopy

import pytest
from tml_renderers import chat, renderers, tokenizers

from benchmarks.published_tokenizer import write_qwen3_5_tokenizer
from mcore_rl import Renderer, load_chats
from mcore_rl.data.encoding.dialect import TOOL
from mcore_rl.errors import UserError
from mcore_rl.recipe import DataConfig, RolloutConfig
from mcore_rl.rollout.episode.parser import Parsers
from tests.support.models import shared

TINKERS = tokenizers.Qwen4Tokenizer()
PIECES = ["Hello", " ", "\n", "\n\n", ".", "a user\n", "日本語", "cafe\u0301", "12", "\t", ">", '"', "}\n", "ก่อนที่"]


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    """Its tokenizer's class is in code that is not there."""
    write_qwen3_5_tokenizer(shared("tokenizers/qwen3_5"), folder := tmp_path_factory.mktemp("qwen4"))
    settings = {"tokenizer_class": "OwnTokenizer", "auto_map": {"AutoTokenizer": ["own.OwnTokenizer", None]}}
    (folder / "tokenizer_config.json").write_text(json.dumps(settings))
    (folder / "config.json").write_text('{"model_type": "qwen4_moe"}')
    return folder


@pytest.fixture(scope="module")
def renderer(folder):
    return Renderer.load(folder, DataConfig())


def drawn_chat(seed):
    draw = random.Random(seed)

    def text():
        return "".join([*draw.choices(PIECES, k=draw.randint(1, 4)), "x", *draw.choices(PIECES, k=draw.randint(0, 3))])

    def call(name):
        arguments = {"city": text(), "days": draw.choice([3, 0.5, None, [True, {"é": 1}]])}
        return {"id": name, "type": "function", "function": {"name": "forecast", "arguments": arguments}}

    messages = [{"role": "system", "content": text()}] * draw.randint(0, 1)
    for _ in range(draw.randint(1, 2)):
        messages.append({"role": "user", "content": text()})
        if names := ["a", "b", "c"][: draw.randint(0, 3)]:
            messages.append(
                {"role": "assistant", "content": draw.choice(["", text()]), "tool_calls": [*map(call, names)]}
            )
            messages += [
                {"role": "tool", "tool_call_id": one, "content": text()} for one in draw.sample(names, len(names))
            ]
        messages.append({"role": "assistant", "content": text(), "reasoning_content": draw.choice(["", text()])})
    return messages


def for_tinker(messages, tools):
    messages = deepcopy(messages)
    for call in (call for one in messages for call in one.get("tool_calls", ())):
        call["function"]["arguments"] = json.dumps(call["function"]["arguments"])
    return chat.MessageList.from_openai_chat_dicts(messages, tools)


def tokens_of(spans):
    return [token for one in spans for token in one.span.tokens]


def assert_same(renderer, found, expected):
    """By their texts, as the vocabulary that is rebuilt from the merges has some at other ids."""
    assert [renderer.decode([one], True) for one in found] == [TINKERS.decode([one]) for one in expected]


def test_qwen3_5s_vocabulary_is_qwen4s():
    older, ids = tokenizers.Qwen35Tokenizer(), range(248077)
    assert [older.decode_bytes([one]) for one in ids] == [TINKERS.decode_bytes([one]) for one in ids]


@pytest.mark.parametrize(("thinking", "effort"), [(None, "high"), (True, "xhigh"), (False, "low")])
def test_prompts_are_tinkers(renderer, thinking, effort):
    ours, theirs = renderer.with_options({"reasoning_effort": effort}), renderers.Qwen4(effort, thinking is not False)
    for seed in range(200):
        messages, tools = drawn_chat(seed)[:-1], [TOOL] * (seed % 3) or None
        expected = tokens_of(theirs.render_for_completion(for_tinker(messages, tools))[0])
        assert_same(ours, ours.prompt_tokens(messages, tools, thinking), expected)


def test_samples_and_their_targets_are_tinkers(renderer, tmp_path):
    chats = [drawn_chat(seed) for seed in range(100)]
    (tmp_path / "chats.jsonl").write_text(
        "".join(json.dumps({"messages": one, "tools": [TOOL]}) + "\n" for one in chats)
    )
    samples = load_chats(
        str(tmp_path / "chats.jsonl"), renderer, DataConfig(cache_dir=str(tmp_path), workers=1, enable_thinking=True)
    )
    assert len(samples) == len(chats)
    for messages, (sample,) in zip(chats, samples, strict=True):
        (expected,) = renderers.Qwen4().render_for_sft(for_tinker(messages, [TOOL]))
        tokens, weights = tokens_of(expected.input_token_spans), expected.per_token_loss_weight_unshifted
        targets = [token for token, weight in zip(tokens, weights, strict=True) if weight]
        assert_same(renderer, sample.tokens[: len(tokens)], tokens)  # ours has the line break after the last turn
        assert_same(renderer, sample.tokens[sample.loss_mask], targets)


def test_vllms_parsers_read_a_turn_back(renderer):
    parser, call = Parsers(renderer, RolloutConfig())[[TOOL]], "<tool_call>\n<function=forecast>\n<parameter=days>\n"
    reasoning, rest = parser.split(f"Why.</think>Look:{call}3\n</parameter>\n</function>\n</tool_call>", True)
    text, (found,) = parser.calls(rest)
    assert (reasoning, text, found.name, found.arguments) == ("Why.", "Look:", "forecast", {"days": 3})


def test_a_folder_without_a_tokenizer_json_is_told_where_to_get_one(tmp_path):
    (tmp_path / "config.json").write_text('{"model_type": "qwen4_moe"}')
    with pytest.raises(UserError, match=r"from Qwen3\.5"):
        Renderer.load(tmp_path, DataConfig())
