"""No key or password of a recipe reaches a file or the log."""

import pickle

import pytest

from mcore_rl.errors import UserError
from mcore_rl.recipe import dump_recipe, load_recipe
from mcore_rl.recipe.load import load_recorded
from tests.support.fixtures import run, template  # noqa: F401
from tests.support.rl import Command

SECRET = "hunter2-5f3a"
REFERRED = [
    "reward.kwargs.any_name=${oc.env:KEY}",
    "reward.kwargs.request.headers=['Bearer ${oc.env:KEY}']",
    "reward.kwargs.base_url=http://me:${oc.env:KEY}@127.0.0.1/v1",
]
WRITTEN_OUT = [
    f"reward.kwargs.api_key={SECRET}",
    f"reward.kwargs.request.headers.X-Api-Key={SECRET}",
    f"reward.kwargs.base_url=http://me:{SECRET}@127.0.0.1/v1",
    f"reward.kwargs.base_url=http://127.0.0.1/v1?token={SECRET}",
    "rollout.engine_args.hf_token=${oc.env:KEY}",
    f"data.train=verifiers:env(judge_api_key='{SECRET}')",
]


@pytest.fixture(autouse=True)
def key(monkeypatch):
    monkeypatch.setenv("KEY", SECRET)


def dumped(setting, folder):
    """As a rank does it, which gets the recipe pickled."""
    recipe = pickle.loads(pickle.dumps(load_recipe(None, [setting, "model.path=base"])))
    assert SECRET in repr(recipe)
    (path := folder / "recipe.yaml").write_text(dump_recipe(recipe))
    assert SECRET not in path.read_text()
    return recipe, path


@pytest.mark.parametrize("setting", REFERRED)
def test_a_reference_is_kept_and_gives_the_same_recipe(tmp_path, monkeypatch, setting):
    recipe, path = dumped(setting, tmp_path)
    assert load_recipe(path) == recipe
    monkeypatch.delenv("KEY")
    assert load_recorded(path).model.path == "base"


@pytest.mark.parametrize("setting", WRITTEN_OUT)
def test_one_that_is_withheld_has_to_be_given_again(tmp_path, setting):
    _, path = dumped(setting, tmp_path)
    with pytest.raises(UserError, match="Give its value"):
        load_recipe(path)
    assert load_recorded(path).model.path == "base"


def test_other_texts_are_kept():
    kwargs = {"api_key_env": "KEY", "stop_token": "x", "answer_key": "y", "base_url": "http://127.0.0.1:80/v1"}
    assert "???" not in dump_recipe(load_recipe(None, [f"reward.kwargs.{name}={own}" for name, own in kwargs.items()]))


@pytest.mark.full
def test_a_run_leaves_none_in_its_folder_or_its_log(run, monkeypatch):  # noqa: F811
    monkeypatch.setenv("WANDB_MODE", "offline")
    settings = f"logging.wandb_project=toy {REFERRED[0]} {WRITTEN_OUT[0]}"
    starts = (run.arguments(f"{settings} {own}") for own in ("train.steps=1", f"{REFERRED[2]} train.steps=2"))
    said = "".join(Command(*arguments).finish().output for arguments in starts)
    files = [path for path in run.output.rglob("*") if path.is_file()]
    assert any(path.suffix == ".wandb" for path in files)
    assert not [path for path in files if SECRET.encode() in path.read_bytes()]
    assert "reward.kwargs" in said and SECRET not in said
