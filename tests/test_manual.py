"""`doctor`, the example scripts, and the manual's code."""

import json
import re
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from mcore_rl.cli import _parser, main
from mcore_rl.cli.doctor import traps
from mcore_rl.errors import RunError
from mcore_rl.recipe import load_recipe
from mcore_rl.recipe.checks import walk
from mcore_rl.toy.model import write_toy
from mcore_rl.toy.task import write_task
from tests.helpers import shared

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.sh")), ids=lambda path: path.stem)
def test_every_script_makes_a_valid_command_line(script, tmp_path):
    """The launchers are replaced by programs that print what they are given."""
    for name, first in (("torchrun", ""), ("mcore-rl", "mcore_rl")):
        (tmp_path / name).write_text(f'#!/bin/sh\nprintf "%s\\n" {first} "$@"\n')
        (tmp_path / name).chmod(0o755)
    given = [EXAMPLES / "sft.yaml"] * script.name.startswith("slurm") + ["output=my run"]
    words = subprocess.check_output([script, *given], env={"PATH": f"{tmp_path}:/usr/bin:/bin"}, text=True).splitlines()
    options = _parser().parse_args(words[words.index("mcore_rl") + 1 :])
    assert load_recipe(getattr(options, "recipe", None) or options.recipe_file, options.overrides).output == "my run"


def test_gsm8k_is_prepared(tmp_path):
    subprocess.run([sys.executable, EXAMPLES / "prepare_gsm8k.py", tmp_path, "--source", shared("gsm8k")], check=True)
    rows = [json.loads(line) for line in (tmp_path / "test.jsonl").read_text().splitlines()]
    assert len(rows) == 1319
    assert "####" in rows[0]["prompt"] and rows[0]["answer"].endswith("#### 18")


def test_a_missing_gsm8k_is_explained(tmp_path):
    command = [sys.executable, EXAMPLES / "prepare_gsm8k.py", tmp_path / "out", "--source", tmp_path]
    result = subprocess.run(command, capture_output=True, text=True)
    assert result.returncode == 2 and "Give --source" in result.stderr
    assert not (tmp_path / "out").exists()


def test_the_doctor(capsys):
    assert main(["doctor"]) == 0
    assert re.search(r"(?s)vllm 0\.25.*Kernels:.*gate_slicing: idle", capsys.readouterr().out)
    found = list(traps({"transformer-engine": "2.13.0", "vllm": "0.25.1"}, {"FLA_FLASH_QLA": "0"}))
    assert [trap.split()[0] for trap in found] == ["Transformer", "FLA_FLASH_QLA=0"]


def test_running_out_of_memory_names_the_keys_to_change():
    from mcore_rl.trainer.memory import explaining_memory

    with pytest.raises(RunError, match=r"Tried to allocate 2 GiB.*train\.recompute"), explaining_memory():
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB. More")


def test_the_manuals_loop_runs(tmp_path):
    write_task(tmp_path, chats=80)
    (tmp_path / "loop.py").write_text(re.search(r"(?s)```python\n(.*?)```", (ROOT / "docs" / "api.md").read_text())[1])
    settings = (
        f"model.path={write_toy(tmp_path / 'toy')} data.train=sft.jsonl output=out data.cache_dir=. train.lr=3e-3"
    )
    output = subprocess.check_output(
        [sys.executable, "loop.py", *settings.split(), "model.dtype=float32"], cwd=tmp_path
    )
    losses = [float(line.split()[1]) for line in output.splitlines()[-10:]]
    assert losses[-1] < losses[0] - 1
    assert list((tmp_path / "out").glob("*.safetensors"))


def test_the_verl_page_names_only_keys_that_exist():
    ours = "".join(
        row.split("|")[2] for row in (ROOT / "docs" / "verl.md").read_text().splitlines() if row.startswith("| `")
    )
    named = set(re.findall(r"`(\w+\.\w+)`", ours))
    assert named and named <= {name for name, _, _ in walk(load_recipe())}
