import json
import shutil

import pytest
from PIL import Image

from mcore_rl.cli import main
from mcore_rl.data.episode import Episode, Score
from mcore_rl.data.formats.messages import PLACEHOLDER
from mcore_rl.data.sample import ImageSpan
from mcore_rl.rollout.records import episode_lines, line_start, thumbnails
from mcore_rl.toy.tokenizer import write_tokenizer
from tests.data.helpers import assistant, user
from tests.support.browser import browse
from tests.support.rl import prompt

MARKUP = "</script><script>document.title='ran'</script><img src=x>"


def write_run(folder):
    from tokenizers import Tokenizer

    write_tokenizer(folder)
    prompt, response = (Tokenizer.from_file(str(folder / "tokenizer.json")).encode(text).ids for text in ("Hi", MARKUP))
    episode = {
        "tokens": prompt + response,
        "loss_mask": [0] * len(prompt) + [1] * len(response),
        "reward": 0.5,
        "row": 7,
    }
    (folder / "rollouts").mkdir()
    (folder / "rollouts" / "step-2.jsonl").write_text(json.dumps(episode) + "\n")
    lines = [
        {"step": step, "reward/mean": step / 4, "timing_s/step": 4, "timing_s/gen": 3, MARKUP: None} for step in (1, 2)
    ]
    (folder / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in lines))
    return str(folder)


def test_model_output_stays_text(tmp_path):
    assert main(["report", write_run(tmp_path)]) == 0
    page = (tmp_path / "report.html").read_text()
    assert "<img" not in page
    assert data_of(tmp_path / "report.html")["files"][0]["episodes"][0]["samples"] == [[[0, "Hi"], [1, MARKUP]]]


def data_of(page):
    return json.loads(page.read_text().partition('type="application/json">')[2].partition("</script>")[0])["runs"][0]


def test_a_browser_draws_two_runs_with_round_ticks_that_fit(tmp_path):
    assert main(["report", write_run(tmp_path / "a"), write_run(tmp_path / "b"), "--output", f"{tmp_path}/r.html"]) == 0
    script = """
        const plots = all("#curves figure").map(figure => figure.plot), axes = plots[0].axes;
        plots[0].ctx.font = FONT;
        const fits = axes[1]._values.every(label => plots[0].ctx.measureText(label).width < axes[1]._size);
        const turns = texts(".sampled pre");
        set("tokens", "checked", true);
        return [document.title, plots.map(plot => plot.data), axes.map(one => one._values), fits, turns,
            texts("article mark"), $("time").textContent];"""
    title, data, (steps, values), fits, turns, marked, time = browse(tmp_path / "r.html", script)
    assert (title, data, steps, fits) == ("mcore-rl report", [[[1, 2], [0.25, 0.5], [0.25, 0.5]]], ["1", "2"], True)
    assert len(values) > 1 and set(values) <= {"0.2", "0.3", "0.4", "0.5"}
    assert turns == marked == [MARKUP] and "gen 3 s" in time and "other 1 s" in time


def test_a_browser_shows_groups_as_turns_and_filters_them(tmp_path):
    write_run(tmp_path)
    Image.new("RGB", (512, 256), "red").save(tmp_path / "red.png")
    call = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": "look", "arguments": {"at": MARKUP}}}],
    }
    shown = {"role": "tool", "content": f"Here: {PLACEHOLDER}"}

    def episode(source, answer, reward, **fields):
        chat = {"messages": [user("Which colour?"), call, shown, assistant(answer) | {"reasoning_content": "Hm"}]}
        chat["thumbnails"] = thumbnails([ImageSpan(str(tmp_path / "red.png"), 0, 1, 1)])
        score = Score(reward, {"style": 0.25}, notes={"rationale": MARKUP})
        return Episode(prompt(data_source=source, ground_truth=MARKUP), 0, chat=chat, score=score, **fields)

    groups = [[episode("maths", "red", 1), episode("maths", "blue", 0, truncated=True)] for _ in range(3)]
    groups += [[episode(MARKUP, "green", 0.5), episode(MARKUP, "", 0, failure=MARKUP)]]
    (tmp_path / "validation").mkdir()
    for path, own in (("rollouts/step-2.jsonl", groups), ("validation/step-2.jsonl", groups[:1])):
        lines = (
            line_start(number, False, 0.7 - index) + line
            for number, group in enumerate(own)
            for index, line in enumerate(episode_lines(group))
        )
        (tmp_path / path).write_bytes(b"".join(lines))
    assert main(["report", str(tmp_path), "--episodes", "4"]) == 0
    script = """
        const [left, right] = all("article").map(one => one.getBoundingClientRect());
        const found = {title: document.title, beside: left.top === right.top && left.right < right.left};
        found.group = texts(".group")[0], found.widths = all("img").map(one => one.naturalWidth);
        const kept = (id, field, value) => {
            const before = $(id)[field];
            set(id, field, value);
            const rewards = texts("article > b");
            set(id, field, before);
            return rewards.map(text => Number(text.slice(7)));
        };
        found.kept = [kept("search", "value", "BLUE"), kept("source", "selectedIndex", 2),
            kept("lowest", "value", "0.5"),
            kept("highest", "value", "0.5"), kept("ending", "value", "truncated"), kept("ending", "value", "failed"),
            kept("order", "value", "1"), kept("step", "selectedIndex", 1)];
        return found;"""
    found = browse(tmp_path / "report.html", script)
    assert (found["title"], found["beside"], found["widths"]) == ("mcore-rl report", True, [256] * 4)
    assert found["kept"] == [[0, 0], [1, 0], [0.5, 1], [0.5, 0, 0], [0], [0], [0, 0.5, 0, 1], [1, 0]]
    parts = [f"ground truth: {MARKUP}", f"rationale: {MARKUP}", f"lookat{MARKUP}", "style 0.25", "Hm"]
    assert all(part in found["group"] for part in [*parts, "advantage 0.7", "advantage -0.3"])
    assert found["group"].count("Which colour?") == 1


def test_a_folder_without_a_run_is_refused(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2
    assert "metrics.jsonl" in capsys.readouterr().err


@pytest.mark.parametrize(("name", "line"), [("metrics.jsonl", "[]"), ("rollouts/step-1.jsonl", '{"group":0,"rew')])
def test_a_damaged_line_is_named(tmp_path, capsys, name, line):
    (tmp_path / "rollouts").mkdir()
    (tmp_path / "metrics.jsonl").write_text('{"step": 1}\n')
    (tmp_path / name).write_text(f"\n{line}\n")
    assert main(["report", str(tmp_path)]) == 2
    assert f"{name}, line 2 is not" in capsys.readouterr().err


@pytest.fixture
def long_run(tmp_path):
    """30 steps of 50 groups. Step 7's last groups have failed, and step 18 alone has a needle."""
    (tmp_path / "rollouts").mkdir()
    code = {
        "role": "assistant",
        "content": "",
        "tool_calls": [{"function": {"name": "run", "arguments": {"code": "a\n b"}}}],
    }
    for step in range(1, 31):
        lines = []
        for number in range(50):
            fields = {"score": Score(0.0 if number == 20 else 1.0), "truncated": number == 30}
            fields |= {"failure": "It hung", "lost": True} if step == 7 and number > 42 else {}
            text = "NEEDLE é" if (step, number) == (18, 41) else "hay"
            first = Episode(prompt(row=number), 0, chat={"messages": [user("?"), code, assistant(text)]}, **fields)
            lines += [line_start(number, False) + line for line in episode_lines([first])]
        (tmp_path / f"rollouts/step-{step}.jsonl").write_bytes(b"".join(lines))
    metrics = [
        {"step": step, "reward/mean": step % 20, "actor/grad_norm": None if step == 9 else 1} for step in range(1, 31)
    ]
    (tmp_path / "metrics.jsonl").write_text("".join(json.dumps(line) + "\n" for line in metrics))
    (tmp_path / "recipe.yaml").write_text("algorithm: {loss: ppo}\nreward: {kwargs: {api_key: sk-secret}}")
    return tmp_path


def test_all_episodes_are_counted_and_the_bad_ones_come_first(long_run):
    assert main(["report", str(long_run), "--episodes", "9", "--steps", "12"]) == 0
    files = {file["step"]: file for file in data_of(long_run / "report.html")["files"]}
    assert [one["row"] for one in files[7]["episodes"]] == [*range(43, 50), 30, 20]
    assert (files[7]["total"], files[7]["failed"], files[7]["cut"], files[7]["causes"]) == (50, 7, 1, {"It hung": 7})
    assert [len(file["episodes"]) for file in files.values()] == [9] * 11 + [50] + [9] * 18
    assert main(["report", str(long_run), "--search", "needle É"]) == 0
    found = [
        (file["step"], one["row"]) for file in data_of(long_run / "report.html")["files"] for one in file["episodes"]
    ]
    assert found == [(18, 41)] and main(["report", str(long_run), "--steps", "31"]) == 2


def test_a_full_page_keeps_the_steps_with_failures(long_run, monkeypatch):
    monkeypatch.setattr("mcore_rl.run.report.PAGE_CHARS", 1)
    assert main(["report", str(long_run)]) == 0
    assert [file["step"] for file in data_of(long_run / "report.html")["files"] if file["episodes"]] == [7]


def test_a_browser_leads_to_the_failures_and_compares_two_runs(long_run, tmp_path_factory):
    other = shutil.copytree(long_run, tmp_path_factory.mktemp("other") / "run")
    (other / "recipe.yaml").write_text("algorithm: {loss: gspo}\nreward: {kwargs: {api_key: sk-other}}")
    assert main(["report", str(long_run), str(other)]) == 0
    assert "sk-secret" not in (long_run / "report.html").read_text()
    script = """
        const moved = action => new Promise(done => (addEventListener("popstate", done, {once: true}), action()));
        const rows = id => all(`#${id} tr`).map(row => [...row.children].map(cell => cell.textContent));
        const found = {problems: texts("#problems li").slice(0, 2), settings: rows("settings")[1]};
        found.scores = rows("scores")[1];
        await moved(() => all("#problems a")[0].click());
        found.failed = [$("step").value, texts("article > b")];
        set("ending", "value", "");
        set("step", "selectedIndex", 0);
        await moved(() => history.back());
        found.back = [$("step").value, $("count").textContent, texts(".call pre")[0]];
        set("search", "value", "needle");
        found.search = texts(".group > b");
        set("search", "value", "assistant");
        found.hidden = all("article").length;
        const figure = all("#curves figure").find(one => one.firstChild.textContent === "actor/grad_norm");
        for (const key of ["Home", "PageDown", "ArrowLeft", "ArrowLeft"])
            figure.dispatchEvent(new KeyboardEvent("keydown", {key}));
        const [readout, plot] = [".readout", ".uplot"].map(part => figure.querySelector(part));
        const isClear = readout.getBoundingClientRect().bottom <= plot.getBoundingClientRect().top;
        found.curve = [readout.textContent, isClear, figure.plot.data[1][8], figure.plot.series[1].spanGaps];
        return found;"""
    found = browse(long_run / "report.html", script)
    assert "not finite in step 9" in found["problems"][0]
    assert "7 of 1,500 training episodes failed" in found["problems"][1] and "It hung" in found["problems"][1]
    assert found["settings"] == ["algorithm.loss", "ppo", "gspo"]
    assert found["scores"][2:] == ["1 at step 1", "19 at step 19", "10 at step 30"]
    assert found["failed"] == [f"{long_run}, step 7 (7 failed)", ["not scored"] * 7]
    assert found["back"][0] == found["failed"][0] and "50 episodes: 7 failed" in found["back"][1]
    assert (found["back"][2], found["search"], found["hidden"]) == ("a\n b", [f"{long_run}, step 18, row 41"], 0)
    assert found["curve"] == ["step 9 not finitenot finite", True, None, False]
