"""A run's report, as Chromium draws it."""

import json
import shutil
import subprocess
from urllib.parse import unquote

import pytest

from mcore_rl.cli import main
from mcore_rl.run.folder import RunFolder


def browse(page, script):
    """Returns what `script`, the body of an async function, returns when Chromium has drawn the page."""
    if not shutil.which("chromium"):
        pytest.skip("needs Chromium")
    helpers = """
        const all = selector => [...document.querySelectorAll(selector)];
        const texts = one => all(one).map(e => e.textContent);
        const set = (id, field, value) => {
            $(id)[field] = value;
            $(id).dispatchEvent(new Event("input", {bubbles: true}));
        };
        await new Promise(done => setTimeout(done, 100));"""
    report = "value => document.body.replaceChildren('RESULT' + encodeURIComponent(JSON.stringify(value)))"
    probe = f"<script>(async () => {{{helpers}{script}}})().catch(String).then({report})</script>"
    (probed := page.with_name("probed.html")).write_text(page.read_text() + probe)
    flags = "--headless --no-sandbox --disable-gpu --no-first-run --disable-background-networking --dump-dom"
    command = ["chromium", *flags.split(), "--virtual-time-budget=5000", "--host-resolver-rules=MAP * ~NOTFOUND"]
    dump = subprocess.check_output([*command, f"--user-data-dir={page.parent}/profile", f"file://{probed}"], text=True)
    return json.loads(unquote(dump.rpartition("RESULT")[2].partition("<")[0]))


def assert_report_shows(run, metric, *selectors):
    """The metric's curve has the run's values. Returns the texts of each selector's elements."""
    assert main(["report", str(run)]) == 0
    script = f"""
        const figure = all("#curves figure").find(one => one.firstChild.textContent === {metric!r});
        return [figure.plot.data[1].filter(Number.isFinite), ...{list(selectors)}.map(texts)];"""
    curve, *texts = browse(run / "report.html", script)
    assert curve == pytest.approx([line[metric] for line in RunFolder(run).metrics() if metric in line], rel=1e-3)
    return texts
