"""Each way of writing a chat gives the tokens of the same chat in the form that transformers takes."""

import json

import pytest

from mcore_rl.errors import UserError
from tests.data.helpers import (
    PUBLISHED_TEMPLATES,
    WEATHER,
    assistant,
    call,
    chat,
    shared,
    system,
    targets,
    template_tokens,
    tool,
    user,
)

SIMPLE = [user("Q"), assistant("A")]
BRIEFED = [system("S"), *SIMPLE]
REASONED = [user("Q"), assistant("A", reasoning_content="R")]
CALLING = [user("Q"), assistant("", tool_calls=[call("weather", city="Oslo")]), tool('{"c": 3}'), assistant("A")]
AS_STRING = {"name": "weather", "arguments": '{"city": "Oslo"}'}


def sharegpt(*turns, **columns):
    return {"conversations": [{"from": role, "value": value} for role, value in turns], **columns}


def parts(*texts):
    return [{"type": "text", "text": text} for text in texts]


LAYOUTS = {
    "developer": (chat({"role": "developer", "content": "S"}, *SIMPLE), BRIEFED),
    "system and developer": (
        chat(system("S"), {"role": "developer", "content": "D"}, *SIMPLE),
        [system("S\n\nD"), *SIMPLE],
    ),
    "other case": ({"Messages": [{"Role": "USER", "Content": "Q"}, {"role": " Assistant", "content": "A"}]}, SIMPLE),
    "parts": (chat(user(parts("Q", "")), assistant(parts("A", "B"))), [user("Q"), assistant("AB")]),
    "thinking part": (chat(user("Q"), assistant([{"type": "thinking", "thinking": "R"}, *parts("A")])), REASONED),
    "reasoning": (chat(user("Q"), assistant("A", reasoning="R")), REASONED),
    "nulls": (chat(user("Q"), assistant("A", tool_calls=None, weight=None), tools=None, images=[]), SIMPLE),
    "NaN": (chat(*SIMPLE, tools=float("nan"), system=float("nan")), SIMPLE),
    "messages as a string": ({"messages": json.dumps(SIMPLE)}, SIMPLE),
    "bare list": (SIMPLE, SIMPLE),
    "messages beside a prompt": (chat(*SIMPLE, prompt="other"), SIMPLE),
    "sharegpt": (sharegpt(("human", "Q"), ("gpt", "A"), system="S"), BRIEFED),
    "alpaca": ({"instruction": "Q", "input": "", "output": "A", "system": "S"}, BRIEFED),
    "alpaca with input and history": (
        {"instruction": "Add", "input": "1 2", "output": 3, "history": [["Q", "A"]]},
        [*SIMPLE, user("Add\n1 2"), assistant("3")],
    ),
    "input and output": ({"input": "Q", "output": "A"}, SIMPLE),
    "prompt and completion": ({"prompt": "Q", "completion": "A"}, SIMPLE),
    "prompt and completion as messages": ({"prompt": BRIEFED[:2], "completion": BRIEFED[2:]}, BRIEFED),
    "question and answer": ({"question": "Q", "answer": "A", "reasoning": "R"}, REASONED),
    "an answer of zero": ({"question": "Q", "answer": 0}, [user("Q"), assistant("0")]),
}
TOOL_LAYOUTS = {
    "objects": chat(*CALLING, tools=[WEATHER]),
    "strings, no content": chat(
        user("Q"),
        {"role": "assistant", "tool_calls": [{"id": "1", "type": "function", "function": AS_STRING}]},
        {"role": "tool", "tool_call_id": "1", "content": {"c": 3}},
        assistant("A"),
        tools=json.dumps([WEATHER]),
    ),
    "legacy functions": chat(
        user("Q"),
        assistant(None, function_call=AS_STRING),
        {"role": "function", "name": "weather", "content": '{"c": 3}'},
        assistant("A"),
        functions=[WEATHER["function"]],
    ),
    "sharegpt": sharegpt(
        ("human", "Q"),
        ("function_call", '{"name": "weather", "arguments": {"city": "Oslo"}}'),
        ("observation", '{"c": 3}'),
        ("gpt", "A"),
        tools=json.dumps([WEATHER["function"]]),
    ),
}


@pytest.mark.parametrize("name", LAYOUTS)
def test_layout(chats, renderer, name):
    row, messages = LAYOUTS[name]
    assert chats([row, row])[0][-1].tokens.tolist() == template_tokens(renderer, messages)


@pytest.mark.parametrize("name", TOOL_LAYOUTS)
def test_layout_with_tools(chats, renderer, name):
    [sample] = chats([TOOL_LAYOUTS[name]])[0]
    assert sample.tokens.tolist() == template_tokens(renderer, CALLING, tools=[WEATHER])


def test_sharegpt_text_and_calls_are_one_turn(chats, renderer):
    row = sharegpt(("human", "Q"), ("gpt", "Wait"), *[("function_call", json.dumps(AS_STRING))] * 2)
    expected = [user("Q"), assistant("Wait", tool_calls=[call("weather", city="Oslo")] * 2)]
    assert chats([row])[0][0].tokens.tolist() == template_tokens(renderer, expected)


def test_answers_inside_a_prompt_are_context(chats, renderer):
    assert targets(chats([{"prompt": [*SIMPLE, user("Q2")], "completion": "B"}])[0], renderer) == ["B<|im_end|>"]


def test_mapped_columns_win_and_the_rest_are_reported(chats, renderer):
    row = {"messages": [user("no"), assistant("no")], "meta": {"ask": "Q"}, "best": "A", "completion": "no"}
    dataset = chats([row], columns={"question": "meta.ask", "answer": "best"})
    assert dataset[0][0].tokens.tolist() == template_tokens(renderer, SIMPLE)
    assert "Columns not used: 'messages', 'completion'." in dataset.summary()


def test_a_mapping_the_wrong_way_round_is_refused(chats):
    with pytest.raises(UserError, match=r"'dialog'.*standard name first"):
        chats([{"dialog": SIMPLE}], columns={"dialog": "messages"})


@pytest.mark.parametrize("template", ["toy", *PUBLISHED_TEMPLATES[:1], "qwen3"])
@pytest.mark.parametrize(
    ("name", "rows", "answers"),
    [
        ("chat/alpaca_identity.json", 91, lambda row: [row["output"]]),
        (
            "chat/sharegpt_glaive_toolcall.json",
            100,
            lambda row: [
                turn["value"] if turn["from"] == "gpt" else json.loads(turn["value"])["name"]
                for turn in row["conversations"]
                if turn["from"] in ("gpt", "function_call")
            ],
        ),
        (
            "chat/openai_tools_drone_training.jsonl",
            103,
            lambda row: [row["messages"][-1]["tool_calls"][0]["function"]["name"]],
        ),
        ("gsm8k/test.jsonl", 1319, lambda row: [row["answer"]]),
    ],
    ids=["alpaca", "sharegpt", "openai", "gsm8k"],
)
def test_real_files_load_unedited(chats, renderer, template, name, rows, answers):
    path = shared(name)
    text = path.read_text("utf-8")
    originals = json.loads(text) if path.suffix == ".json" else [json.loads(line) for line in text.split("\n") if line]
    dataset = chats(path, template, max_length=32768)
    assert len(dataset) == rows
    for samples, original in zip(dataset, originals[:150], strict=False):
        for target, answer in zip(targets(samples, renderer), answers(original), strict=True):
            assert answer.strip() in target
            assert target.endswith("<|im_end|>")
            assert "<|im_start|>" not in target
