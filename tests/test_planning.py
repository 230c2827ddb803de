"""`plan`, `doctor`, `--rehearse`, and the examples."""

import json
import os
import re
import subprocess
import sys
from contextlib import nullcontext
from dataclasses import replace
from pathlib import Path

import pytest
import torch

from benchmarks.workload import config_of
from mcore_rl.bridges.families import read_architecture
from mcore_rl.cli import _parser, main
from mcore_rl.cli.doctor import traps
from mcore_rl.errors import RunError, UserError
from mcore_rl.planning.memory import GIB, estimate
from mcore_rl.planning.plan import Planner
from mcore_rl.recipe import load_recipe
from mcore_rl.recipe.checks import walk
from mcore_rl.recipe.layout import resolve_layout
from mcore_rl.toy.model import toy_config, write_toy
from mcore_rl.toy.task import write_task
from tests.helpers import shared

ROOT = Path(__file__).parents[1]
EXAMPLES = ROOT / "examples"


def memory(shape, *overrides, tokens=16384):
    model, recipe = read_architecture(config_of(shape)), load_recipe(None, overrides)
    return estimate(replace(recipe, parallel=resolve_layout(recipe.parallel, model)), model, tokens)


@pytest.mark.parametrize(
    ("shape", "setting", "tokens", "measured"),
    [
        ("0.8B", "train.recompute=none", 16384, 38.4),
        ("2B", "train.recompute=none", 16384, 64.2),
        ("2B", "train.recompute=full", 131072, 65.6),
        ("2B", "train.recompute=offload", 262144, 53.3),
        ("9B-8-layers", "train.optimizer_on_host=true", 16384, 42.3),
        ("35B-A3B-4-layers", "train.optimizer_on_host=true", 16384, 41.8),
        ("9B", "train.recompute=full lora.rank=16", 32768, 38.0),
    ],
)
def test_estimates_are_near_the_peaks_measured_on_an_h100(shape, setting, tokens, measured):
    assert memory(shape, *setting.split(), tokens=tokens).peak / GIB == pytest.approx(measured, rel=0.1)


def test_each_kind_of_parallelism_divides_its_part():
    one, by_dp, by_tp, by_cp = (memory("2B", f"parallel.{key}").gpu for key in ("dp=1", "dp=4", "tp=2", "cp=2"))
    assert (by_dp["optimizer"], by_dp["gradients"]) == (one["optimizer"] / 4, one["gradients"])
    assert by_tp["weights"] == pytest.approx(one["weights"] / 2, rel=0.01)
    assert by_cp["activations"] == pytest.approx(one["activations"] / 2, rel=0.1)


def test_adapters_and_heads_are_counted():
    keys = ("lora.rank=0", "lora.rank=16 lora.targets=[down_proj]", "train.mtp_loss=0.1", "algorithm.advantage=gae")
    plain, lora, mtp, critic = (memory("2B", *key.split()).gpu for key in keys)
    assert (lora["gradients"], lora["optimizer"]) == tuple(size * 24 * 16 * (6144 + 2048) for size in (4, 12))
    layer = 2048 * (256 * (3 * 8 + 2 * 2) + 3 * 6144)
    assert mtp["weights"] - plain["weights"] == pytest.approx(2 * (layer + 2 * 2048**2), rel=1e-3)
    assert critic["weights"] - plain["weights"] == 2 * 2049
    assert mtp["activations"] > critic["activations"] > plain["activations"]


@pytest.mark.parametrize("recipe", sorted(EXAMPLES.glob("*.yaml")), ids=lambda path: path.stem)
def test_every_example_fits_the_gpus_that_it_names(recipe):
    gpus, model = (re.search(pattern, recipe.read_text())[1] for pattern in (r"--gpus (\d+)", r"Qwen/([\w.-]+)"))
    assert main(["plan", str(recipe), f"model.path={shared(f'models/{model}')}", "--gpus", gpus]) == 0


def test_a_plan_that_fails_proposes_one_that_works(tmp_path, capsys):
    (tmp_path / "config.json").write_text(json.dumps(config_of("2B")))
    command = ["plan", str(EXAMPLES / "sft_0.8b.yaml"), f"model.path={tmp_path}", "--gpus", "2", "--gpu-memory", "24"]
    assert main([*command, "parallel.tp=3"]) == 2
    assert main(command) == 1
    assert main([*command, *re.search(r"GiB  (parallel.*)", capsys.readouterr().out)[1].split()]) == 0


@pytest.mark.parametrize("script", sorted(EXAMPLES.glob("*.sh")), ids=lambda path: path.stem)
def test_every_script_makes_a_valid_command_line(script, tmp_path):
    """The launchers are replaced by programs that print what they are given."""
    programs = {"torchrun": 'printf "%s\\n" "$@"', "mcore-rl": 'printf "%s\\n" mcore_rl "$@"', "srun": '"$@" 2>&-'}
    for name, body in (programs | {"scontrol": "echo a; sleep 0.2; echo b", "python": "true"}).items():
        (tmp_path / name).write_text(f"#!/bin/sh\n{body}\n")
        (tmp_path / name).chmod(0o755)
    slurm = {"SLURM_JOB_NODELIST": "a,b", "SLURM_JOB_NUM_NODES": "2", "SLURM_JOB_ID": "1"}
    given = [EXAMPLES / "sft.yaml"] * script.name.startswith("slurm") + ["output=my run"]
    environment = os.environ | slurm | {"PATH": f"{tmp_path}:/usr/bin:/bin"}
    words = subprocess.check_output([script, *given], env=environment, text=True).splitlines()
    options = _parser().parse_args(words[words.index("mcore_rl") + 1 :])
    assert load_recipe(options.recipe, options.overrides).output == "my run"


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


@pytest.mark.full
@pytest.mark.parametrize(("command", "recipe"), [("sft", "sft_35b_a3b"), ("rl", "grpo_dense")])
def test_a_rehearsal_needs_no_weights_and_leaves_the_output_alone(tmp_path, command, recipe):
    write_task(tmp_path, chats=8, prompts=8, held_out=8)
    (
        write_toy(
            tmp_path / "model", toy_config(moe=command == "sft", **{"num_experts": 8} if command == "sft" else {})
        )
        / "model.safetensors"
    ).unlink()
    settings = [
        f"model.path={tmp_path}/model",
        f"data.train={tmp_path}/{command}.jsonl",
        f"data.val={tmp_path}/{command}.jsonl",
    ]
    settings += [f"output={tmp_path}/run", f"data.cache_dir={tmp_path}/cache"]
    assert main([command, str(EXAMPLES / f"{recipe}.yaml"), "--rehearse", *settings]) == 0
    assert not (tmp_path / "run").exists()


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


@pytest.mark.parametrize(("tp", "refused"), [(2, False), (4, True)])
def test_fp8_is_refused_where_a_ranks_weight_is_no_multiple_of_16(tp, refused):
    model = read_architecture(json.loads(shared("models/Qwen3.5-27B/config.json").read_text()))
    recipe = load_recipe(None, [f"parallel.tp={tp}"])
    recipe.model.fp8 = True  # the recipe's own check would ask for Transformer Engine
    with pytest.raises(UserError, match=r"4120 x 5120.*parallel\.tp to 1 or 2") if refused else nullcontext():
        Planner(model, 8, 80 * GIB, False, 8192).plan(recipe)
