"""The whole job on a toy, through the same commands that a user runs."""

import json
import os
import subprocess
import sys
import time
from pathlib import Path

import yaml

from mcore_rl.errors import RunError, UserError
from mcore_rl.run.folder import RunFolder
from mcore_rl.toy.model import toy_config, write_toy
from mcore_rl.toy.task import LEARNER, recipes, write_task

REWARD = "val-core/default/reward/mean@1"


def run(output: str | None) -> None:
    folder = Path(output or time.strftime("runs/demo-%Y%m%d-%H%M%S")).expanduser().absolute()
    try:
        if folder.exists() and any(folder.iterdir()):
            raise UserError(f"{folder} is not empty. Give --output a new folder.")
        write_task(folder)
    except OSError as error:
        raise UserError(f"Cannot write to {folder}: {error.strerror}.") from None
    print("Making a toy Qwen3.5. Its task is to reverse five digits; most of its SFT answers merely copy them.")
    for command, recipe in recipes(folder, write_toy(folder / "toy", toy_config(**LEARNER))).items():
        path = folder / f"{command}.yaml"
        path.write_text(yaml.safe_dump(recipe, sort_keys=False))
        print(f"\nmcore-rl {command} {path}", flush=True)
        on_cpu = os.environ | {"CUDA_VISIBLE_DEVICES": ""}  # compiling GPU kernels would take longer than the demo
        if status := subprocess.call([sys.executable, "-m", "mcore_rl", command, path], env=on_cpu):
            raise RunError(f"mcore-rl {command} ended with status {status}.")

    sft, rl = (RunFolder(folder / name).metrics() for name in ("sft", "rl"))
    before = json.loads((folder / "rl" / "validation-before.json").read_text())[REWARD]
    print(f"\nSFT loss: {sft[0]['train/loss']:.2f} before, {sft[-1]['train/loss']:.2f} after.")
    print(f"Held-out reward: {before:.2f} before GRPO, {rl[-1][REWARD]:.2f} after.")
    print(f"The exported model is in {folder / 'rl' / 'hf'}.")
