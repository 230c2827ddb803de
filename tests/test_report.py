import json
import shutil
import subprocess

import pytest

from mcore_rl.cli import main
from mcore_rl.toy.tokenizer import write_tokenizer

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
    assert json.loads(page.partition('type="application/json">')[2].partition("</script>")[0])[0]["episodes"]["2"][0][
        "samples"
    ] == [[[0, "Hi"], [1, MARKUP]]]


@pytest.mark.skipif(not shutil.which("chromium"), reason="needs Chromium")
def test_a_browser_draws_two_runs(tmp_path):
    assert main(["report", write_run(tmp_path / "a"), write_run(tmp_path / "b"), "--output", f"{tmp_path}/r.html"]) == 0
    flags = "--headless --no-sandbox --disable-gpu --no-first-run --disable-background-networking --dump-dom"
    command = [
        "chromium",
        *flags.split(),
        "--host-resolver-rules=MAP * ~NOTFOUND",
        f"--user-data-dir={tmp_path}/profile",
    ]
    page = subprocess.check_output([*command, f"file://{tmp_path}/r.html"], text=True).partition('<script id="data"')[0]
    assert "<title>mcore-rl report</title>" in page
    assert "<mark>&lt;/script&gt;&lt;script&gt;" in page
    assert page.count("<polyline") == 6
    assert "gen 3 s" in page and "other 1 s" in page


def test_a_folder_without_a_run_is_refused(tmp_path, capsys):
    assert main(["report", str(tmp_path)]) == 2
    assert "metrics.jsonl" in capsys.readouterr().err
