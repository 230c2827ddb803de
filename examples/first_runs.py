"""Two short runs of SFT and then GRPO on one GPU, to try a new machine.

python examples/first_runs.py shape FOLDER --model QWEN3_5_FILES --gsm8k GSM8K_FOLDER
python examples/first_runs.py weights FOLDER --model HuggingFaceTB/SmolLM2-135M-Instruct
"""

import argparse
import json
import shutil
import subprocess
import sys
from pathlib import Path
from typing import Any

import yaml

from mcore_rl.toy.model import write_random_model
from mcore_rl.toy.task import recipes, write_task


def shape(folder: Path, model: str, gsm8k: str) -> dict[str, Any]:
    """Random weights for the config and tokenizer in `model`."""
    if not (random := folder / "random").exists():
        shutil.copytree(model, random, copy_function=shutil.copyfile)
        write_random_model(random, json.loads((random / "config.json").read_text()))
    data = {"train": f"{gsm8k}/train.jsonl", "max_length": 1024, "enable_thinking": False}
    sft = {
        "model": {"path": str(random)},
        "data": data | {"val": f"{gsm8k}/test.jsonl"},
        "train": {"steps": 60, "lr": 3e-4, "warmup_steps": 10, "val_every": 20},
        "output": str(folder / "sft"),
    }
    rl = {
        "model": {"path": str(folder / "sft" / "hf")},
        "data": data,
        "train": {"steps": 10, "batch_size": 32, "lr": 1e-5},
        "rollout": {"max_new_tokens": 256, "gpu_memory": 0.3},
        "reward": {"function": f"{Path(__file__).with_name('rewards.py')}:digit_share"},
        "output": str(folder / "rl"),
    }
    return {"sft": sft, "rl": rl}


def weights(folder: Path, model: str, gsm8k: None) -> dict[str, Any]:
    """The demo's task, on a pretrained model."""
    write_task(folder, chats=4800, held_out=512)
    both = recipes(folder, Path(model))
    for recipe in both.values():
        recipe["model"]["dtype"] = "bfloat16"
    both["sft"]["train"] |= {"lr": 2e-4, "min_lr": 2e-5}
    both["rl"]["train"] |= {"steps": 60, "lr": 2e-5, "batch_size": 16, "val_every": 10}
    both["rl"]["rollout"] |= {"gpu_memory": 0.1, "cuda_graphs": False}
    return both


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("run", choices=("shape", "weights"))
    parser.add_argument("folder", type=Path)
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    parser.add_argument("--model", required=True)
    parser.add_argument("--gsm8k")
    options = parser.parse_args()
    if options.run == "shape" and not options.gsm8k:
        parser.error("shape needs --gsm8k, a folder with train.jsonl and test.jsonl")
    options.folder.mkdir(parents=True, exist_ok=True)
    make = shape if options.run == "shape" else weights
    for command, recipe in make(options.folder, options.model, options.gsm8k).items():
        (path := options.folder / f"{command}.yaml").write_text(yaml.safe_dump(recipe))
        subprocess.run([sys.executable, "-m", "mcore_rl", command, path, *options.overrides], check=True)
