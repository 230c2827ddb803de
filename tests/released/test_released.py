"""What release 0.1.0 stored opens and resumes. write.py made the archive, with that release's code."""

import tarfile
from pathlib import Path

import pytest

from mcore_rl.bridges.formats import open_model
from mcore_rl.cli import main
from tests.helpers import assert_identical, contents, said_on_a_rank, stored_tensors
from tests.rl.helpers import Command, lines


@pytest.fixture
def folder(tmp_path, monkeypatch):
    with tarfile.open(Path(__file__).with_name("0.1.0.tar.xz")) as archive:
        archive.extractall(tmp_path, filter="data")
    monkeypatch.chdir(tmp_path)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    return tmp_path


def column(path, name):
    return [line[name] for line in lines(path)]


@pytest.mark.parametrize(("name", "misread"), [("sft", True), ("lora", False)])
def test_a_run_goes_on_as_it_would_have_under_that_release(folder, name, misread):
    earlier = (folder / name / "hf/model.safetensors").read_bytes()
    for steps in (3, 4):
        said = said_on_a_rank(["sft", f"{name}.yaml", f"train.steps={steps}"], folder)
        assert ("goes on with the same tokens" in said) == misread
    for metric in ("train/tokens", "train/loss", "train/grad_norm"):
        expected = column(folder / f"{name}-resumed.jsonl", metric)
        assert column(folder / name / "metrics.jsonl", metric) == pytest.approx(expected, rel=1e-4)
    assert (folder / name / "hf/model.safetensors").read_bytes() != earlier
    assert "supervised fine-tuning" in (folder / name / "hf/README.md").read_text()
    assert sorted(path.name for path in (folder / name / "checkpoints").iterdir()) == ["step-3", "step-4"]


@pytest.mark.full
def test_an_rl_run_goes_on_with_the_same_prompts(folder):
    assert "Resuming after step 2" in Command("rl", "rl.yaml", "train.steps=4").finish().output
    for metric in ("step", "prompt_length/mean"):
        assert column(folder / "rl/metrics.jsonl", metric) == column(folder / "rl-resumed.jsonl", metric)
    assert len({line["row"] for step in range(1, 5) for line in lines(folder / f"rl/rollouts/step-{step}.jsonl")}) == 8
    assert main(["report", "rl"]) == 0


@pytest.mark.parametrize("name", ["sft", "lora", "rl"])
def test_a_finished_run_is_known_to_be(folder, capsys, name):
    before = contents(folder / name)
    assert main(["rl" if name == "rl" else "sft", f"{name}.yaml"]) == 0
    assert "already finished" in capsys.readouterr().err
    assert contents(folder / name) == before


def test_other_data_is_still_refused(folder, capsys):
    (folder / "chats.jsonl").write_text((folder / "chats.jsonl").read_text().replace('"j"', '"z"'))
    assert main(["sft", "sft.yaml", "train.steps=4"]) == 2
    assert "the training data changed" in capsys.readouterr().err


@pytest.mark.parametrize(("stored", "expected"), [("megatron", "model"), ("sft/checkpoints/step-2", "sft/hf")])
def test_its_checkpoints_convert(folder, stored, expected):
    assert main(["convert", stored, "converted"]) == 0
    assert_identical(stored_tensors(folder / "converted"), stored_tensors(folder / expected))


def test_a_new_field_of_the_architecture_does_not_change_a_fingerprint(folder, monkeypatch):
    source = open_model("model")
    before = source.fingerprint()
    monkeypatch.setattr(type(source.model), "__repr__", lambda self: "Architecture(with a new field)")
    assert source.fingerprint() == before


def test_renamed_names_still_work():
    from mcore_rl import Trainer
    from mcore_rl.bridges.families import blocks, read_architecture
    from mcore_rl.data.images import ImageReader, Pictures
    from mcore_rl.data.sample import ImageSpan, Picture
    from mcore_rl.model.flops import training_flops
    from mcore_rl.toy.model import toy_config

    model = read_architecture(toy_config())
    assert (Picture, Pictures) == (ImageSpan, ImageReader)
    assert model.flops(lengths=[5]) == training_flops(model, [5])
    assert blocks.attention("at", "hf", model)[0].parameter.startswith("at.")
    (trainer := object.__new__(Trainer)).vision = "the tower"
    assert trainer.sight == "the tower"
