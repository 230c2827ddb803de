"""`doctor`, the example scripts, and the manual's code."""

import json
import re
import runpy
import subprocess
import sys
import tomllib
from pathlib import Path

import pytest
import torch

import mcore_rl
from mcore_rl.cli import _parser, main
from mcore_rl.cli.doctor import traps
from mcore_rl.errors import RunError
from mcore_rl.recipe import load_recipe
from mcore_rl.recipe.schema import walk
from mcore_rl.toy.model import write_toy
from mcore_rl.toy.task import write_task
from tests.support.manual import PAGES, ROOT, blocks, commands, files, snippet
from tests.support.models import published, shared
from tests.support.rl import Command

EXAMPLES = ROOT / "examples"
FOREIGN = r"\w+Warning|\b(INFO|WARNING|ERROR)\b|pid=|Traceback|\[Gloo\]|\[[WE]\d+"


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
    assert re.search(r"(?s)vllm 0\.\d+.*Kernels:.*packed_batches: ", capsys.readouterr().out)
    found = list(traps({"VLLM_USE_FLASHINFER_SAMPLER": "1", "FLA_FLASH_QLA": "0"}))
    assert [trap.split()[0] for trap in found] == ["FLA_FLASH_QLA=0", "VLLM_USE_FLASHINFER_SAMPLER=1"]


def test_running_out_of_memory_names_the_keys_to_change():
    from mcore_rl.trainer.memory.offload import explaining_memory

    with pytest.raises(RunError, match=r"Tried to allocate 2 GiB.*train\.recompute"), explaining_memory():
        raise torch.OutOfMemoryError("CUDA out of memory. Tried to allocate 2 GiB. More")


def test_the_manuals_loop_runs(tmp_path):
    write_task(tmp_path, chats=80)
    (tmp_path / "loop.py").write_text(snippet("focal.py"))
    settings = (
        f"model.path={write_toy(tmp_path / 'toy')} data.train=sft.jsonl output=out data.cache_dir=. train.lr=3e-3"
    )
    output = subprocess.check_output(
        [sys.executable, "loop.py", *settings.split(), "model.dtype=float32"], cwd=tmp_path
    )
    losses = [float(line.split()[1]) for line in output.splitlines()[-10:]]
    assert losses[-1] < losses[0] - 1
    assert list((tmp_path / "out").glob("*.safetensors"))


def test_the_verl_table_names_only_keys_that_exist():
    table = (ROOT / "docs/reference.md").read_text().partition("### Coming from verl")[2].partition("\n## ")[0]
    ours = "".join(row.split("|")[2] for row in table.splitlines() if row.startswith("| `"))
    named = set(re.findall(r"`(\w+\.\w+)`", ours))
    assert named and named <= {name for name, _, _ in walk(load_recipe())}


def test_the_readme_lists_every_page_and_the_reference_every_command():
    assert sorted(PAGES) == sorted((ROOT / "docs").glob("*.md"))
    listed = (ROOT / "docs/reference.md").read_text().partition("## Metrics")[0]
    for name, command in _parser()._subparsers._group_actions[0].choices.items():
        (row,) = (row for row in listed.splitlines() if re.match(rf"\| [^|]*`{name}[ `]", row))
        assert all(flag in row for flag in set(re.findall(r"--[a-z-]+", command.format_usage())))


def test_troubleshooting_quotes_messages_that_exist():
    source = "".join(path.read_text() for path in (ROOT / "mcore_rl").rglob("*.py"))
    quoted = re.findall(r"(?m)^\| `(.*?)`", (ROOT / "docs/troubleshooting.md").read_text())
    assert quoted and not [message for message in quoted if message not in source]


@pytest.mark.parametrize("page", [*ROOT.glob("*.md"), *PAGES], ids=lambda page: page.name)
def test_a_pages_commands_recipes_and_links_are_valid(page, tmp_path):
    for program, *words in commands(page):
        if program == "mcore-rl":
            options = _parser().parse_args(words)
            named = getattr(options, "recipe", "")
            load_recipe(ROOT / named if named.startswith("examples/") else None, getattr(options, "overrides", []))
        elif program == "make":
            subprocess.run(["make", "--dry-run", *words], cwd=ROOT, check=True, capture_output=True)
        assert all((ROOT / word).exists() for word in words if word.startswith("examples/"))
    for block in blocks(page, "yaml"):
        (tmp_path / "recipe.yaml").write_text(block)
        load_recipe(tmp_path / "recipe.yaml")
    assert set(blocks(page, "python")) <= set(files(page).values()), "A snippet needs a name, so that it is run."
    for target, anchor in re.findall(r"\]\((?!https?:)([^)#]*)#?([^)]*)\)", page.read_text()):
        linked = page.parent / target if target else page
        assert linked.exists(), target
        headings = re.findall(r"(?m)^#+ (.*)", linked.read_text()) if anchor else [""]
        assert anchor in [re.sub(r"[^\w -]", "", one.lower()).replace(" ", "-") for one in headings], (target, anchor)


def test_the_chart_and_the_table_have_the_benchmarks_results():
    speed, page = runpy.run_path(str(ROOT / "docs/speed.py")), (ROOT / "docs/performance.md").read_text()
    assert (ROOT / "docs/speed.svg").read_text() == speed["chart"]() and page == speed["with_tables"](page)
    rates = {"ours": 3, "ours in FP8": 8, "slow peer": 1, "fast peer": 2}
    case = {"contenders": {label: {"tokens_per_s": rate} for label, rate in rates.items()}}
    assert speed["leads"](case) == {"ours": ("fast peer", 1.5)}
    timed = {"contenders": {label: {"seconds": one} for label, one in {"ours": 2, "slow": 9, "fast": 3}.items()}}
    table = speed["sampling_table"]({"x": timed | dict.fromkeys(("title", "device", "libraries"), "T")})
    assert table[2:4] == ["| `x`: T | ours | 2.0 | 1.50 |  |", "|  | slow | 9.0 |  |  |"]


@pytest.mark.full
@pytest.mark.timeout(3600)
def test_the_manual_from_first_to_last_runs_and_prints_nothing_of_other_libraries(tmp_path, monkeypatch):
    """A toy takes the model's place. Other tests run `doctor`, `serve` and the Slurm scripts."""
    toy = str(write_toy(tmp_path / "toy"))
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    for page in PAGES:
        for name, text in files(page).items():
            (tmp_path / name).write_text(text.replace("Qwen/Qwen3.5-0.8B", toy))
        for program, *words in commands(page):
            words = [word.replace("Qwen/Qwen3.5-0.8B", toy) for word in words]
            if program == "python" and words[0] in files(page):
                subprocess.run([sys.executable, *words], check=True)
            elif program == "mcore-rl" and words[0] not in ("doctor", "serve"):
                if words[1].startswith("examples/"):
                    model = re.search(r"path: [\w-]+/([\w.-]+)", (ROOT / words[1]).read_text())[1]
                    words[1:2] = [str(ROOT / words[1]), f"model.path={published(model)}"]
                words += ["rollout.max_new_tokens=300"] if words[0] in ("rl", "eval", "sample") else []
                said = Command(*words).finish().output
                assert not re.search(FOREIGN, said), said
    assert all((tmp_path / "runs" / name / "hf/config.json").exists() for name in ("dpo", "agent", "student", "game"))
    assert all(map(Path.exists, map(Path, ["runs/rl/report.html", "runs/eval/eval.json", "shares/epoch-1", "bridged"])))


@pytest.mark.full
def test_the_manuals_benchmarks_take_their_options():
    for words in commands(ROOT / "docs/performance.md"):
        script = words[1:3] if words[1] == "-m" else words[1:2]
        usage = subprocess.check_output([sys.executable, *script, "--help"], cwd=ROOT, text=True)
        assert all(word in usage for word in words if word.startswith("--"))


@pytest.mark.full
@pytest.mark.timeout(1500)
def test_the_doctors_own_test(capsys):
    assert main(["doctor", "--test"]) == 0
    rows = [line.split(" | ") for line in capsys.readouterr().out.splitlines() if line.startswith("| ")]
    passed = " ".join(row[0] for row in rows if row[1] == "passed")
    assert all(
        check in passed for check in ("against transformers", "fsdp=true", "by broadcast", "by host", "RL steps")
    )


def test_a_check_that_crashes_is_a_failed_row(capsys, monkeypatch, tmp_path):
    from mcore_rl.jobs.verify import self_test

    monkeypatch.setattr(self_test, "CHECKS", ["no such | check"])
    monkeypatch.setattr(self_test.tempfile, "tempdir", str(tmp_path))
    assert main(["doctor", "--test"]) == 1
    said = capsys.readouterr()
    assert "| no such \\| check | **FAILED** | KeyError" in said.out and f"The logs are in {tmp_path}" in said.err


def test_the_api_page_lists_every_public_name():
    table = (ROOT / "docs/api.md").read_text().partition("\n## ")[0]
    listed = re.findall(r"`(\w+)`", " ".join(re.findall(r"(?m)^\| (.*?) \|", table)))
    assert sorted(listed) == sorted(mcore_rl.__all__) and all(callable(getattr(mcore_rl, name)) for name in listed)
    assert mcore_rl.__version__ == tomllib.loads((ROOT / "pyproject.toml").read_text())["project"]["version"]
