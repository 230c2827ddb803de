"""TRL's and LLaMA-Factory's layouts of preferences."""

from dataclasses import replace

import pytest

from mcore_rl.data.dataset import preference_loader
from mcore_rl.errors import UserError
from mcore_rl.recipe.schema import PreferenceConfig
from tests.data.helpers import assistant, targets, user, write_jsonl

HISTORY = [user("Hi"), assistant("Hello"), user("Sky?")]
GOOD, BAD = assistant("Blue"), assistant("Green")
SHAREGPT = [{"from": who, "value": one["content"]} for who, one in zip(("human", "gpt", "human"), HISTORY, strict=True)]


@pytest.fixture
def answers(tmp_path, renderer, data):
    """For one row: each answer's whole text, its trained text, and whether it is chosen."""

    def read(row, loss="dpo", **settings):
        path = write_jsonl(tmp_path / "row.jsonl", [row])
        rows = preference_loader(PreferenceConfig(loss))(str(path), renderer, replace(data, **settings))
        return [(renderer.decode(own[-1].tokens, True), targets(own, renderer), chosen) for own, chosen in rows[0]]

    return read


@pytest.mark.parametrize(
    "row",
    [
        {"prompt": HISTORY, "chosen": [GOOD], "rejected": [BAD]},
        {"prompt": HISTORY, "chosen": "Blue", "rejected": "Green"},
        {"chosen": [*HISTORY, GOOD], "rejected": [*HISTORY, BAD]},
        {"prompt": "Sky?", "chosen": [*HISTORY, GOOD], "rejected": [*HISTORY, BAD], "messages": [*HISTORY, GOOD]},
        {"instruction": "Sky?", "input": "", "history": [["Hi", "Hello"]], "Chosen": "Blue", "Rejected": "Green"},
        {
            "conversations": SHAREGPT,
            "chosen": {"from": "gpt", "value": "Blue"},
            "rejected": {"from": "gpt", "value": "Green"},
        },
    ],
)
def test_each_layout_trains_only_the_two_answers(answers, renderer, row):
    texts = [renderer.tokenizer.apply_chat_template([*HISTORY, last], tokenize=False) for last in (GOOD, BAD)]
    assert answers(row) == [(texts[0], ["Blue<|im_end|>"], True), (texts[1], ["Green<|im_end|>"], False)]


def test_texts_without_a_prompt_part_where_they_differ(answers):
    found = answers(
        {"better": "The sky is blue", "worse": "The sky is green"}, columns={"chosen": "better", "rejected": "worse"}
    )
    assert [(own[1], own[2]) for own in found] == [(["blue<|im_end|>"], True), (["green<|im_end|>"], False)]


def test_an_answer_may_have_several_turns(answers):
    (_, chosen, _), (_, rejected, _) = answers({"chosen": [*HISTORY, GOOD], "rejected": [HISTORY[0], BAD]})
    assert (chosen, rejected) == (["Hello<|im_end|>", "Blue<|im_end|>"], ["Green<|im_end|>"])


@pytest.mark.parametrize(
    ("row", "chosen"),
    [
        ({"prompt": HISTORY, "completion": [GOOD], "label": True}, True),
        ({"messages": [*HISTORY, GOOD], "kto_tag": "FALSE"}, False),
        ({"instruction": "Sky?", "output": "Blue", "label": 0}, False),
    ],
)
def test_a_label_is_for_the_last_answer(answers, row, chosen):
    assert [own[1:] for own in answers(row, "kto")] == [(["Blue<|im_end|>"], chosen)]


@pytest.mark.parametrize(
    ("row", "message"),
    [
        ({"prompt": "Sky?", "completion": "Blue", "label": True}, "only preference.loss=kto"),
        ({"prompt": "Sky?", "completion": "Blue"}, "Give it `chosen` and `rejected`"),
        ({"prompt": "Sky?", "chosen": "Blue", "rejected": ""}, "`rejected` is empty"),
        ({"chosen": "Blue", "rejected": "Green"}, "Add a `prompt`"),
        ({"chosen": [user("Sky?"), GOOD], "rejected": [user("Grass?"), BAD]}, "part in message 1"),
    ],
)
def test_a_row_without_a_clear_preference_is_named(answers, row, message):
    with pytest.raises(UserError, match=message):
        answers(row)
