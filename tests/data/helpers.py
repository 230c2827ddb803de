import json
from itertools import groupby
from pathlib import Path

import pytest

SHARED = Path(__file__).parents[3] / "shared" / "data"
PUBLISHED_TEMPLATES = ["qwen3_5_nothink", "qwen3_5_think", "qwen3_6", "qwen3", "qwen3_instruct_2507"]
REAL_TOKENIZERS = ["smollm2", "qwen3_vocabulary"]
OWN_TEMPLATES = {
    # Like SmolLM2's: a default system turn, no trimming, and no idea of reasoning or tools.
    "plain": (
        "{% if messages[0].role != 'system' %}{{ '<|im_start|>system\\nBe kind<|im_end|>\\n' }}{% endif %}"
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>\\n' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    ),
    # Like Mistral's: no header and no generation prompt.
    "headless": (
        "{% for m in messages %}"
        "{{ '[Q]' + m.content + '[/Q]' if m.role == 'user' else m.content + '<|endoftext|>' }}{% endfor %}"
    ),
    # Like SmolLM3's: the switch is written into the system turn.
    "switch": (
        "{{ '<|im_start|>system\\n' + ('/think' if enable_thinking else '/fast') + '<|im_end|>' }}"
        "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>' }}{% endfor %}"
        "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
    ),
}
WEATHER = {"type": "function", "function": {"name": "weather", "parameters": {"type": "object"}}}


def shared(name):
    if not (SHARED / name).exists():
        pytest.skip(f"{name} is third-party data, kept outside the project in ../shared/data")
    return SHARED / name


def system(content):
    return {"role": "system", "content": content}


def user(content):
    return {"role": "user", "content": content}


def assistant(content, **fields):
    return {"role": "assistant", "content": content, **fields}


def tool(content):
    return {"role": "tool", "content": content}


def call(name, **arguments):
    return {"type": "function", "function": {"name": name, "arguments": arguments}}


def chat(*messages, **columns):
    return {"messages": list(messages), **columns}


def write_jsonl(path, rows):
    """A row that is a string is written as it is."""
    lines = [row if isinstance(row, str) else json.dumps(row, ensure_ascii=False) for row in rows]
    path.write_text("".join(line + "\n" for line in lines), encoding="utf-8")
    return path


def runs(sample, renderer):
    """The sample's text, piece by piece, each with whether it is supervised."""
    pairs = zip(sample.tokens.tolist(), sample.loss_mask.tolist(), strict=True)
    return [
        (renderer.tokenizer.decode([token for token, _ in run]), supervised)
        for supervised, run in groupby(pairs, key=lambda pair: pair[1])
    ]


def marked(sample, renderer):
    return "".join(f"«{text}»" if supervised else text for text, supervised in runs(sample, renderer))


def targets(samples, renderer):
    return [text for sample in samples for text, supervised in runs(sample, renderer) if supervised]


def template_tokens(renderer, messages, **options):
    """The reference: transformers' own path from a chat to ids."""
    return renderer.tokenizer.apply_chat_template(messages, return_dict=False, **options)


def content(dataset):
    return [[(sample.tokens.tolist(), sample.loss_mask.tolist()) for sample in row] for row in dataset]
