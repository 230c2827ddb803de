"""Training speed beside the peers, on one GPU: python -m benchmarks.train [CASE ...]

A case's contenders run one after the other, and their results replace that case's in results/training.json.
"""

import argparse
import json
import os
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

RESULTS = Path(__file__).with_name("results") / "training.json"
OURS, OURS_FP8 = {"ours": "ours"}, {"ours in FP8": "ours model.fp8=true"}
MEGATRON, MEGATRON_FP8 = {"Megatron + TE": "megatron"}, {"Megatron + TE in FP8": "megatron-fp8"}
HYBRID, TRANSFORMERS = {"Megatron + TE": "megatron-hybrid"}, {"transformers": "transformers"}
PLAIN = {"transformers": "transformers-plain"}
BOTH_TYPES = OURS | MEGATRON | OURS_FP8 | MEGATRON_FP8
LORA, ON_HOST = "ours lora.rank=16 train.recompute=auto", "ours train.optimizer_on_host=true"


class Case(NamedTuple):
    title: str
    arguments: str
    """The shape, and the options of `benchmarks.measure`."""
    contenders: dict[str, str]
    """By label: a contender of `benchmarks.measure`, and its recipe keys."""


CASES = {
    "0.8B": Case("Qwen3.5-0.8B", "0.8B", OURS | MEGATRON),
    "2B": Case("Qwen3.5-2B", "2B", OURS | MEGATRON | {"ours on TE": "ours model.backend=te"}),
    "9B": Case("Qwen3.5-9B, 8 layers", "9B-8-layers --no-step", BOTH_TYPES),
    "27B": Case("Qwen3.5-27B, 4 layers", "27B-4-layers --no-step", BOTH_TYPES),
    "shard": Case("Qwen3.5-27B, 16 layers, one rank of TP 4", "27B-16-layers --tp 4 --no-step", BOTH_TYPES),
    "moe": Case("Qwen3.5-35B-A3B, 4 layers", "35B-A3B-4-layers --no-step", OURS | MEGATRON | OURS_FP8),
    "moe-host": Case("The same, with the optimizer on the host", "35B-A3B-4-layers", {"ours": ON_HOST}),
    "lora": Case(
        "Qwen3.5-9B, LoRA, 32,768 tokens",
        "9B --length 32768 --recomputed 24",
        {"ours": LORA, "transformers + PEFT": "peft"},
    ),
    "expert-lora": Case(
        "Qwen3.5-35B-A3B, 4 layers, LoRA on the experts too",
        "35B-A3B-4-layers --recomputed 0",
        {"ours": "ours lora.rank=16", "transformers + PEFT": "peft", "Unsloth": "unsloth"},
    ),
    "moe-lora": Case(
        "Qwen3.5-35B-A3B, LoRA on an FP8 base, 32,768 tokens",
        "35B-A3B --length 32768 --repeats 2",
        {"ours": f"{LORA} lora.base=fp8"},
    ),
    "2B-lora": Case("Qwen3.5-2B", "2B", {"ours with LoRA": "ours lora.rank=16", "ours, all weights": "ours"}),
    "long": Case(
        "Qwen3.5-2B, 131,072 tokens, optimizer on the host",
        "2B --length 131072 --repeats 1",
        {"ours": f"{ON_HOST} train.recompute=auto"},
    ),
    "longest": Case("Qwen3.5-9B, LoRA, 262,144 tokens", "9B --length 262144 --repeats 1", {"ours": LORA}),
    "nemotron": Case("Nemotron-3-Nano-4B", "Nemotron-3-Nano-4B --pack 8192 --no-step", OURS | TRANSFORMERS),
    "lfm2": Case("LFM2.5-350M", "LFM2.5-350M --no-step", OURS | TRANSFORMERS),
    "granite": Case("granite-4.0-h-tiny, 10 layers", "Granite-4-H-Tiny-10-layers --no-step", OURS | TRANSFORMERS),
    "deepseek": Case("DeepSeek-V3, 3 layers, 32 experts", "DeepSeek-V3-3-layers --no-step", OURS | HYBRID),
    "kimi": Case("Kimi-Linear-48B-A3B, 4 layers", "Kimi-Linear-4-layers --no-step", OURS | HYBRID),
    "qwen4": Case(
        "Qwen4-35B-A3B, 4 layers without n-grams, 8 samples of 8,192 tokens",
        "Qwen4-35B-A3B-4-layers --length 8192 --samples 8 --no-step",
        OURS | {"transformers": "transformers-plain --pack 8192"},  # its mask grows with the square of a pack
    ),
    "gpt-oss": Case("gpt-oss-20b, 4 layers", "gpt-oss-20b-4-layers --pack 8192 --no-step", OURS | PLAIN),
    "gemma": Case("Gemma 4 26B-A4B, 6 layers", "Gemma-4-26B-A4B-6-layers --pack 8192 --no-step", OURS | PLAIN),
}


def run(case: Case, unsloth: Path | None) -> dict[str, Any]:
    (shape, *options), rows, device = case.arguments.split(), {}, None
    for label, (contender, *keys) in zip(case.contenders, map(str.split, case.contenders.values()), strict=True):
        command = [sys.executable, "-m", "benchmarks.measure", contender, shape, *keys, *options]
        environment = dict(os.environ)
        if contender == "unsloth":
            if not unsloth:
                continue
            environment["PYTHONPATH"] = os.pathsep.join([str(unsloth.absolute()), *sys.path])
        rows[label] = json.loads(subprocess.check_output(command, text=True, env=environment).splitlines()[-1])
        device = rows[label].pop("device")
        print(f"{case.title}, {label}: {rows[label]}", flush=True)
    libraries = f"torch {version('torch').partition('+')[0]}, FlashQLA {version('flash-qla')}"
    return {"title": case.title, "device": device, "libraries": libraries, "contenders": rows}


def record(path: Path, name: str, result: dict[str, Any]) -> None:
    path.write_text(json.dumps(json.loads(path.read_text()) | {name: result}, indent=1) + "\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("cases", nargs="*", choices=CASES, metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--unsloth", type=Path, help="see benchmarks/unsloth_lora.py")
    options = parser.parse_args()
    for name in options.cases or CASES:
        record(RESULTS, name, run(CASES[name], options.unsloth))
