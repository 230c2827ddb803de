"""All headline benchmarks, on one GPU, and then the manual's tables and the chart.

python -m benchmarks.headline MODELS PROMPTS.jsonl [CASE ...] [--verl FOLDER] [--unsloth FOLDER]

MODELS has the folders Qwen3.5-0.8B, -4B and -9B, whose weights may be random. PROMPTS has GSM8K's `question`.
A case's results replace its earlier ones in results/. The cases of `benchmarks.train` can be named too.
"""

import argparse
import json
import re
import subprocess
import sys
from importlib.metadata import version
from pathlib import Path
from typing import Any, NamedTuple

from benchmarks import train
from mcore_rl.recipe.defaults import MTP_LOSS

RESULTS = train.RESULTS.with_name("sampling.json")
LABELS = {"ours": "ours", "vllm": "plain vLLM", "trl": "TRL", "verl": "verl"}


class Case(NamedTuple):
    benchmark: str
    size: str
    work: str
    drafts: bool = False

    @property
    def title(self) -> str:
        what = "generation" if self.benchmark == "generation" else "a GRPO step"
        return f"Qwen3.5-{self.size}, {what}, {self.work} responses{', synthetic drafts' if self.drafts else ''}"


_CASES = [
    Case("generation", size, work, drafts)
    for size in ("4B", "9B")
    for work in ("medium", "long")
    for drafts in (False, True)
]
_CASES += [Case("grpo", "0.8B", "short"), Case("grpo", "4B", "medium"), Case("grpo", "4B", "medium", True)]
CASES = {"-".join(case[:3]) + ("-drafts" if case.drafts else ""): case for case in _CASES}


def run(case: Case, options: argparse.Namespace) -> dict[str, Any]:
    command = [sys.executable, "-m", f"benchmarks.{case.benchmark}", options.models / f"Qwen3.5-{case.size}"]
    if case.benchmark == "grpo":
        command += [options.prompts, f"rollout.draft_tokens={3 if case.drafts else 0}"]
        command += [
            f"train.mtp_loss={MTP_LOSS if case.drafts else 0}",
            *(["--verl", options.verl] if options.verl else []),
        ]
        command += ["--peer-recomputes", "--peer-rows=8"] if case.size == "4B" else []
    command += ["--work", case.work, *(["--drafts", "good"] if case.drafts else [])]
    done = subprocess.run(command, stdout=subprocess.PIPE, text=True)  # a peer may not fit on the card
    found = re.findall(rf"(?m)^({'|'.join(LABELS)}) .*?({{.*}})$", done.stdout)
    rows = {LABELS[name]: json.loads(row) for name, row in sorted(found)}
    if "ours" not in rows:
        sys.exit(f"{case.title} failed:\n{done.stdout[-2000:]}")
    print(f"{case.title}: {rows}", flush=True)
    from benchmarks.timing import DEVICE

    is_fair = not (case.drafts and case.benchmark == "grpo")  # those peers do not draft
    libraries = f"torch {version('torch').partition('+')[0]}, vLLM {version('vllm')}"
    return {"title": case.title, "device": DEVICE, "libraries": libraries, "fair": is_fair, "contenders": rows}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("models", type=Path)
    parser.add_argument("prompts", type=Path)
    parser.add_argument("cases", nargs="*", choices=[*CASES, *train.CASES], metavar="CASE", help=", ".join(CASES))
    parser.add_argument("--verl", type=Path, help="see benchmarks/grpo_verl.py")
    parser.add_argument("--unsloth", type=Path, help="see benchmarks/unsloth_lora.py")
    options = parser.parse_args()
    for name in options.cases or [*CASES, *train.CASES]:
        if name in CASES:
            train.record(RESULTS, name, run(CASES[name], options))
        else:
            train.record(train.RESULTS, name, train.run(train.CASES[name], options.unsloth))
    subprocess.run([sys.executable, Path(__file__).parents[1] / "docs/speed.py"], check=True)


if __name__ == "__main__":
    main()
