"""The preference losses against TRL's trainers, and `mcore-rl dpo` as a command."""

import json
import math
import shutil
from functools import cache

import numpy as np
import pytest
import yaml

from mcore_rl.bridges.formats import open_model
from mcore_rl.cli import main
from mcore_rl.data.dataset import preference_loader
from mcore_rl.data.renderer import Renderer
from mcore_rl.jobs.preferences import Preferences
from mcore_rl.jobs.verify.reference import load_reference, plain_tensors
from mcore_rl.run.folder import RunFolder
from mcore_rl.toy.model import write_toy
from tests.data.helpers import assistant, user, write_jsonl
from tests.support.browser import assert_report_shows
from tests.support.models import CONFIGS, arrays, assert_close, on_ranks, overrides
from tests.support.ranks import build

TEMPLATE = (
    "{% for m in messages %}{{ '<|im_start|>' + m.role + '\\n' + m.content + '<|im_end|>' }}{% endfor %}"
    "{% if add_generation_prompt %}{{ '<|im_start|>assistant\\n' }}{% endif %}"
)
"""Nothing follows a turn's end token, which TRL would count into the answer."""
PROMPTS = [[user(f"Question {number}: " + "why? " * 4 * number)] for number in range(5)]
PAIRS = [
    {"prompt": prompt, "chosen": [assistant("Because" + "!" * number)], "rejected": [assistant("No" * (5 - number))]}
    for number, prompt in enumerate(PROMPTS)
]
LABELLED = [
    {"prompt": row["prompt"], "completion": row["chosen"], "label": number % 3 > 0} for number, row in enumerate(PAIRS)
]
CASES = {
    "dpo": "preference.beta=0.02",
    "ipo": "preference.loss=ipo",
    "dpo+sft": "preference.beta=0.02 preference.sft_weight=0.3",
    "simpo": "preference.loss=simpo preference.beta=2 preference.margin=0.7",
    "kto": "preference.loss=kto preference.beta=0.05 preference.undesirable_weight=1.5",
}


@pytest.fixture(scope="module")
def models(tmp_path_factory):
    """A reference, and a policy that differs from it."""
    folder = tmp_path_factory.mktemp("preferences")
    for seed, name in enumerate(("reference", "policy")):
        toy = write_toy(folder / name, CONFIGS["qwen3-next"], seed=seed, noisy=True)
        (toy / "chat_template.jinja").write_text(TEMPLATE)
    write_jsonl(folder / "pairs.jsonl", PAIRS)
    write_jsonl(folder / "labelled.jsonl", LABELLED)
    return folder


@cache
def by_trl(folder, case):
    import trl
    from datasets import Dataset
    from transformers import AutoTokenizer
    from trl.experimental.cpo import CPOConfig, CPOTrainer

    policy, reference = (load_reference(folder / name) for name in ("policy", "reference"))
    options = {"output_dir": folder / "trl", "use_cpu": True, "bf16": False, "report_to": "none"}
    options |= {"per_device_train_batch_size": len(PAIRS), "gradient_checkpointing": False}
    kind, config = {
        "dpo": lambda: (trl.DPOTrainer, trl.DPOConfig(**options, beta=0.02)),
        "ipo": lambda: (trl.DPOTrainer, trl.DPOConfig(**options, loss_type="ipo")),
        "dpo+sft": lambda: (
            trl.DPOTrainer,
            trl.DPOConfig(**options, beta=0.02, loss_type=["sigmoid", "sft"], loss_weights=[1, 0.3]),
        ),
        "simpo": lambda: (CPOTrainer, CPOConfig(**options, loss_type="simpo", cpo_alpha=0, beta=2, simpo_gamma=0.7)),
        "kto": lambda: (trl.KTOTrainer, trl.KTOConfig(**options, beta=0.05, undesirable_weight=1.5)),
    }[case]()
    rows = Dataset.from_list(LABELLED if case == "kto" else PAIRS)
    if case == "kto":  # its trainer shuffles them, which decides their partners, so they are put in the inverse order
        order = Dataset.from_dict({"row": range(len(rows))}).shuffle(seed=config.seed)["row"]
        rows = rows.select(np.argsort(order))
    trainer = kind(
        policy,
        **({} if case == "simpo" else {"ref_model": reference}),
        args=config,
        train_dataset=rows,
        processing_class=AutoTokenizer.from_pretrained(folder / "policy"),
    )
    trainer.aux_loss_enabled = False
    loss = trainer.compute_loss(policy.train(), trainer.data_collator(list(trainer.train_dataset)))
    loss.backward()
    return arrays(plain_tensors(policy, gradients=True) | {"loss": loss})


def by_us(recipe, policy):
    from mcore_rl.trainer.checkpoint.state import load_weights
    from mcore_rl.trainer.share import Share

    trainer = build(recipe)
    renderer, share = Renderer.load(trainer.source.folder, recipe.data), Share(trainer)
    rows = preference_loader(recipe.preference)(recipe.data.train, renderer, recipe.data)
    preferences = Preferences(rows, recipe, trainer.source)
    preferences.score_reference(share, preferences.unscored())
    load_weights(open_model(policy), trainer.weights, trainer.optimizer)
    outcome, metrics = preferences.forward_backward(share, range(len(rows)))
    assert metrics["train/loss"] == pytest.approx(outcome.loss, rel=1e-4) == preferences.validate(share)["val/loss"]
    assert outcome.prefix_saved > 0.1 or metrics["train/kl"] > 0
    return arrays(trainer.export_weights("gradient")) | {"loss": outcome.loss}


@pytest.mark.parametrize(
    ("case", "layout"),
    [
        *zip(CASES, ("tp=2 cp=2", "pp=2", "dp=2", "tp=1", "dp=2"), strict=True),
        *(pytest.param(case, "dp=6", marks=pytest.mark.full) for case in ("dpo", "kto")),  # one rank has no row
    ],
)
def test_the_loss_and_its_gradient_equal_trls(models, tmp_path, case, layout):
    rows = models / ("labelled.jsonl" if case == "kto" else "pairs.jsonl")
    settings = f"{layout} {CASES[case]} data.train={rows} data.cache_dir={tmp_path} train.tokens_per_microbatch=300"
    assert_close(on_ranks(by_us, models / "reference", settings, models / "policy"), by_trl(models, case))


@pytest.fixture
def dpo(toys, tmp_path):
    """Runs the command on pairs in which the better answer is the one of vowels. Returns the exit status."""
    random = np.random.default_rng(0)

    def word(letters):
        return "".join(random.choice(list(letters), random.integers(3, 6)))

    rows = [{"prompt": f"Word {n}?", "chosen": word("aeiou"), "rejected": word("bcdfg")} for n in range(80)]
    recipe = {
        "model": {"path": str(toys("short")), "dtype": "float32"},
        "data": {
            "train": str(write_jsonl(tmp_path / "rows.jsonl", rows)),
            "val": 0.25,
            "cache_dir": str(tmp_path / "cache"),
        },
        "train": {"batch_size": 8, "lr": 1e-3, "eps": 1e-6},
        "parallel": {"dp": 2},
        "preference": {"beta": 0.1},
        "logging": {"tensorboard": False},
    }
    (tmp_path / "dpo.yaml").write_text(yaml.safe_dump(recipe))
    return lambda name, settings: main(
        ["dpo", str(tmp_path / "dpo.yaml"), f"output={tmp_path / name}", *overrides(settings)]
    )


@pytest.mark.parametrize(
    "settings",
    [
        "preference.loss=dpo",
        *(
            pytest.param(own, marks=pytest.mark.full)
            for own in ("preference.loss=kto", "preference.loss=ipo", "lora.rank=8 train.lr=1e-2")
        ),
    ],
)
def test_it_raises_held_out_accuracy_and_resumes_without_its_cache(dpo, tmp_path, settings):
    assert dpo("whole", f"{settings} train.steps=6") == 0
    steps, before = (
        RunFolder(tmp_path / "whole").metrics(),
        json.loads((tmp_path / "whole/validation-before.json").read_text()),
    )
    assert steps[0]["train/loss"] == pytest.approx({"kto": 0.5, "ipo": 25}.get(settings[-3:], math.log(2)), abs=1e-3)
    assert before["val/accuracy"] < 0.7 and steps[-1]["val/accuracy"] > 0.85

    assert dpo("parts", f"{settings} train.steps=3") == 0
    shutil.rmtree(tmp_path / "cache")
    assert dpo("parts", f"{settings} train.steps=6 dp=1 tp=2") == 0
    resumed = RunFolder(tmp_path / "parts").metrics()
    assert [step["train/loss"] for step in resumed] == pytest.approx([step["train/loss"] for step in steps], rel=5e-3)


@pytest.mark.full
def test_a_browser_draws_its_report(dpo, tmp_path):
    assert dpo("run", "train.steps=3 dp=1") == 0
    (scores,) = assert_report_shows(tmp_path / "run", "train/loss", "#scores th")
    assert "val/accuracy" in scores


def test_the_reference_is_scored_once_and_eval_finds_it(dpo, tmp_path, capfd):
    def written():
        return [(path, path.stat().st_mtime_ns) for path in sorted(tmp_path.glob("cache/**/reference-*"))]

    assert dpo("first", "train.steps=1") == 0 and len(first := written()) == 2
    assert dpo("second", "train.steps=1 preference.beta=0.5") == 0 and written() == first

    shutil.rmtree(tmp_path / "cache")
    evaluate = ["eval", str(tmp_path / "dpo.yaml"), f"output={tmp_path}/eval"]
    assert main(evaluate) == 2 and "is not in a run's folder" in capfd.readouterr().err
    assert main([*evaluate, f"model.path={tmp_path}/first/hf"]) == 0
    logged = {name: value for name, value in RunFolder(tmp_path / "first").metrics()[0].items() if "val/" in name}
    scores = json.loads((tmp_path / "eval/eval.json").read_text())
    assert {name: scores[name] for name in scores if "val/" in name} == pytest.approx(logged, abs=1e-4)

    recipe = tmp_path / "first/recipe.yaml"
    stored = yaml.safe_load(recipe.read_text())
    stored["model"]["path"] = f"{tmp_path}/second/hf"  # as if the base had been replaced on disk
    recipe.write_text(yaml.safe_dump(stored))
    assert main([*evaluate, f"model.path={tmp_path}/first/hf"]) == 2
    assert "is no longer the model that the run" in capfd.readouterr().err


@pytest.mark.full
def test_it_is_planned_and_rehearses(dpo, tmp_path, capsys):
    assert main(["plan", str(tmp_path / "dpo.yaml"), "--gpus", "2"]) == 0
    assert "DPO on 1 node" in capsys.readouterr().out
    assert main(["dpo", str(tmp_path / "dpo.yaml"), "--rehearse"]) == 0
