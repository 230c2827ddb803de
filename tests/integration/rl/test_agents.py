"""Whole runs on a task of two turns with a tool: as our own tools, and as agents that know nothing of us."""

import random
from statistics import fmean

import pytest
import yaml

from mcore_rl.cli import main
from mcore_rl.distributed.ray.cluster import is_loopback
from mcore_rl.toy.model import toy_config, write_toy
from mcore_rl.toy.task import LEARNER, recipes
from mcore_rl.toy.tokenizer import CHAT_TEMPLATE
from tests.data.helpers import assistant, user, write_jsonl
from tests.integration.rl.test_runs import assert_learnt
from tests.support.browser import assert_report_shows
from tests.support.rl import HERE, Command, lines

AGENTS = HERE / "user_agents.py"


@pytest.fixture(scope="module")
def recipe(tmp_path_factory):
    """SFT has shown the toy both giving up and calling the tool, so RL has to find the call."""
    folder, draw = tmp_path_factory.mktemp("products"), random.Random(0)

    def chat(a, b):
        call = {"function": {"name": "calculator", "arguments": {"expression": f"{a}*{b}"}}}
        turns = [{"role": "assistant", "tool_calls": [call]}, {"role": "tool", "content": str(a * b)}]
        return [user(f"{a}*{b}"), *([assistant("?")] if draw.random() < 0.6 else [*turns, assistant(str(a * b))])]

    pairs = [(a, b) for a in range(10, 32) for b in range(10, 32)]
    draw.shuffle(pairs)
    write_jsonl(
        folder / "sft.jsonl", [{"messages": chat(*pair), "tools": [{"name": "calculator"}]} for pair in pairs[64:] * 4]
    )
    for name, own in (("rl", pairs[64:]), ("val", pairs[:64])):
        write_jsonl(folder / f"{name}.jsonl", [{"prompt": f"{a}*{b}", "answer": str(a * b)} for a, b in own])
    both = recipes(folder, write_toy(folder / "toy", toy_config(**LEARNER)))
    # Without the long schema or a system prompt, the toy learns several times sooner.
    template = "{{- tools[0].function.name if tools }}" + CHAT_TEMPLATE.replace(
        "{%- if tools %}", "{%- if false %}"
    ).replace("elif system is not none", "elif false")
    (folder / "toy" / "chat_template.jinja").write_text(template)
    both["sft"]["data"]["max_length"] = 256
    both["sft"]["train"] |= {"steps": 450, "batch_size": 24, "lr": 2.5e-3}
    both["rl"]["train"] |= {"steps": 28, "batch_size": 8, "lr": 1e-4}  # faster, it may confuse its two turns
    both["rl"]["rollout"]["max_new_tokens"], both["rl"]["reward"]["function"] = 128, "none"
    for command, own in both.items():
        (folder / f"{command}.yaml").write_text(yaml.safe_dump(own))
    Command("sft", folder / "sft.yaml").finish()
    return folder / "rl.yaml"


@pytest.mark.full
@pytest.mark.parametrize(
    "settings",
    [
        f"rollout.tools=calculator rollout.max_turns=2 reward.function={HERE}/user_code.py:last_line",
        f"rollout.agent={AGENTS}:with_openai",
    ],
    ids=["tools", "agent"],
)
def test_a_toy_learns_to_use_the_calculator(recipe, tmp_path, settings):
    command = Command("rl", recipe, f"output={tmp_path}", *settings.split()).finish()
    metrics = assert_learnt(tmp_path)
    calls = [line["num_turns/mean"] - 1 for line in metrics]
    assert fmean(calls[-5:]) > 1.3 * fmean(calls[:5])
    assert max(line["rollout/logprob_diff_mean"] for line in metrics) < 0.05
    assert all(is_loopback(host.removeprefix("::ffff:")) for host in command.listening) and not command.survivors()
    assert_report_shows(recipe.with_name("sft"), "train/loss")
    rewards, calls = assert_report_shows(tmp_path, "reward/mean", "article > b", ".call")
    assert "reward 1" in rewards and any("calculator" in call for call in calls)


@pytest.mark.full
def test_the_other_clients_and_a_verifiers_environment_train_in_one_mix(recipe, tmp_path):
    mixed, library = yaml.safe_load(recipe.read_text()), f"verifiers:{AGENTS}"
    rows = [row | {"stream": number % 2} for number, row in enumerate(lines(recipe.with_name("rl.jsonl")))]
    agents = {"anthropic": "with_anthropic", "sdk": "with_the_sdk"}
    files = [write_jsonl(tmp_path / f"{name}.jsonl", [row | {"data_source": name} for row in rows]) for name in agents]
    mixed["data"] |= {"train": dict.fromkeys([*map(str, files), library], 1), "val": library}
    mixed["rollout"]["by_source"] = {source: {"agent": f"{AGENTS}:{name}"} for source, name in agents.items()}
    mixed["train"] |= {"steps": 3, "batch_size": 6}
    (tmp_path / "mixed.yaml").write_text(yaml.safe_dump(mixed | {"output": str(tmp_path / "run")}))
    Command("rl", tmp_path / "mixed.yaml", "rollout.workers=2").finish()
    metrics = lines(tmp_path / "run/metrics.jsonl")
    assert "val-core/user_agents/reward/mean@1" in metrics[-1]
    assert all(line["rollout/logprob_diff_mean"] < 0.05 and line["actor/grad_norm"] > 0 for line in metrics)
    episodes = [one for step in (1, 2, 3) for one in lines(tmp_path / f"run/rollouts/step-{step}.jsonl")]
    for source in (*agents, "user_agents"):
        won = [one for one in episodes if one["data_source"] == source and one["reward"] == 1]
        assert won and all(one["turns"] == 2 and "earlier_samples" not in one for one in won)
        assert any(one["advantage"] > 0 for one in won) and metrics[0][f"source/{source}/episodes"] == 16


@pytest.mark.parametrize(
    ("setting", "message"),
    [
        (f"rollout.agent={AGENTS}:calculator", "is called by keyword with base_url"),
        (f"rollout.agent={HERE}/user_code.py:not_a_number", "has to take base_url and api_key"),
        (f"rollout.agent={AGENTS}:blocking rollout.tools=calculator", "runs its own tools"),
        ("rollout.by_source.a.n=2", "some of the keys environment, agent"),
        ("rollout.by_source.a.max_turns=two", "rollout.by_source.a.max_turns"),
        ("rollout.by_source.a.max_new_tokens=0", "rollout.by_source.a.max_new_tokens is 0"),
        ("rollout.by_source.a.tools=calculator rollout.max_turns=1", "rollout.by_source.a.max_turns=1"),
        ("rollout.max_context=99", "is for agents"),
        (f"data.train=verifiers:{AGENTS}(3)", "write the arguments by name"),
    ],
)
def test_what_cannot_work_is_refused_before_anything_starts(toys, tmp_path, capsys, setting, message):
    (tmp_path / "rl.yaml").write_text(f"model: {{path: {toys('short')}}}\ndata: {{train: rows.jsonl}}")
    assert main(["rl", str(tmp_path / "rl.yaml"), f"output={tmp_path}/run", *setting.split()]) == 2
    assert message in capsys.readouterr().err


@pytest.mark.full
def test_an_agents_episodes_are_sampled_as_rows_for_sft_and_it_rehearses(recipe, tmp_path):
    settings = [f"rollout.agent={AGENTS}:with_anthropic", f"data.train={recipe.with_name('val.jsonl')}", "rollout.n=1"]
    Command("sample", recipe, f"output={tmp_path}", *settings).finish()
    sft = [str(recipe.with_name("sft.yaml")), f"data.train={tmp_path}/samples.jsonl", "data.on_error=skip"]
    assert main(["data", *sft, "--dump", str(tmp_path / "dump.jsonl")]) == 0
    read = {one["row"]: one for one in lines(tmp_path / "dump.jsonl")}
    won = [(one, read[row]) for row, one in enumerate(lines(tmp_path / "samples.jsonl")) if one["reward"]]
    assert won and all(
        (one["tokens"], one["loss_mask"]) == (own["tokens"][:-1], own["loss_mask"][:-1]) for one, own in won
    )
    Command("rl", recipe, *settings, "data.val=null", "--rehearse").finish()
