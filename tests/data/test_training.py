"""Published data sets train as they are, through the command line."""

import json
import math
import subprocess
import sys

import pytest

from tests.data.helpers import shared

# Each with its number of rows.
FILES = {
    "chat/alpaca_identity.json": 91,
    "chat/openai_tools_drone_training.jsonl": 103,
    "chat/sharegpt_glaive_toolcall.json": 100,
    "gsm8k/test.jsonl": 1319,
    "gsm8k/train.jsonl": 7473,
}
RECIPE = """
model: {path: toy, dtype: float32}
data: {shuffle: false, cache_dir: cache, max_length: 32768}  # the toy's tokens are bytes
train: {steps: 1, batch_size: 1, lr: 1.0e-3}
logging: {tensorboard: false}
"""
# Megatron takes over its process, and takes long to import, so all runs share one of their own.
SCRIPT = """
import sys
from pathlib import Path
from mcore_rl.cli import main
from mcore_rl.toy.model import toy_config, write_toy

write_toy(Path("toy"), toy_config(num_hidden_layers=2, full_attention_interval=2))
for path in sys.argv[1:]:
    assert main(["sft", "recipe.yaml", f"data.train={path}", f"output={Path(path).stem}"]) == 0
"""


@pytest.fixture(scope="module")
def runs(tmp_path_factory):
    paths, folder = [shared(name) for name in FILES], tmp_path_factory.mktemp("runs")
    assert set(shared("chat").glob("*.json*")) <= set(paths)
    (folder / "recipe.yaml").write_text(RECIPE)
    done = subprocess.run([sys.executable, "-c", SCRIPT, *paths], cwd=folder, capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
    return folder, done.stderr


def first_answers(path):
    """What the first row's assistant says, read without the data layer."""
    text = path.read_text("utf-8")
    row = json.loads(text)[0] if path.suffix == ".json" else json.loads(text.partition("\n")[0])
    if "conversations" in row:
        turns = [turn for turn in row["conversations"] if turn["from"] in ("gpt", "function_call")]
        return [turn["value"] if turn["from"] == "gpt" else as_call(**json.loads(turn["value"])) for turn in turns]
    if "messages" in row:
        function = row["messages"][-1]["tool_calls"][0]["function"]
        return [as_call(function["name"], json.loads(function["arguments"]))]
    return [row.get("output") or row["answer"]]


def as_call(name, arguments):
    texts = {key: value if isinstance(value, str) else json.dumps(value) for key, value in arguments.items()}
    body = "".join(f"<parameter={key}>\n{text}\n</parameter>\n" for key, text in texts.items())
    return f"<tool_call>\n<function={name}>\n{body}</function>\n</tool_call>"


@pytest.mark.parametrize("name", FILES)
def test_a_published_file_trains_unedited(runs, renderer, name):
    (folder, log), path = runs, shared(name)
    assert f"{path}: {FILES[name]:,} rows, " in log
    step = json.loads((folder / path.stem / "metrics.jsonl").read_text())
    answers = [renderer.tokenizer.encode(answer + "<|im_end|>") for answer in first_answers(path)]
    assert step["train/tokens"] == sum(map(len, answers))
    assert step["train/loss"] == pytest.approx(math.log(320), rel=0.05)  # a random model guesses evenly
    assert 0 < step["train/grad_norm"] < math.inf
    assert list((folder / path.stem / "hf").glob("*.safetensors"))
