"""One self-contained HTML page about runs."""

import json
from importlib.resources import files
from itertools import groupby, islice
from pathlib import Path
from typing import Any

from mcore_rl.errors import UserError
from mcore_rl.run.folder import RunFolder

STEPS, EPISODES = 12, 64
"""How many steps' episodes a page shows, evenly spaced, and how many of each step."""


def page(folders: list[Path]) -> str:
    data = json.dumps([_run(folder) for folder in folders], separators=(",", ":"))
    # As JSON without a "<", no text can close its element. The page's script writes it only through textContent.
    return (
        files(__name__).joinpath("page.html").read_text("utf-8").replace("RUNS_AS_JSON", data.replace("<", "\\u003c"))
    )


def is_page(head: bytes) -> bool:
    """Whether a file begins as this page does, in any release."""
    return b"<title>mcore-rl" in head


def _run(folder: Path) -> dict[str, Any]:
    if not (metrics := RunFolder(folder).metrics()):
        raise UserError(f"{folder} has no steps in metrics.jsonl. Give the `output` folder of a run.")
    if (before := folder / "validation-before.json").exists():
        metrics.insert(0, {"step": 0} | json.loads(before.read_text()))
    steps = [line["step"] for line in metrics if RunFolder(folder).rollouts(line["step"]).exists()]
    shown = sorted({steps[round(at * (len(steps) - 1) / (STEPS - 1))] for at in range(STEPS)}) if steps else []
    decode = _decoder(folder)
    episodes = {}
    for step in shown:
        with RunFolder(folder).rollouts(step).open() as lines:
            episodes[step] = [
                _episode(json.loads(line), decode) for line in islice(lines, EPISODES) if line[-1] == "\n"
            ]
    return {"name": str(folder), "metrics": metrics, "episodes": episodes}


def _decoder(folder: Path) -> Any:
    from tokenizers import Tokenizer

    if (saved := folder / "tokenizer.json").exists():
        tokenizer = Tokenizer.from_file(str(saved))
        return lambda tokens: tokenizer.decode(tokens, skip_special_tokens=False)
    return lambda tokens: "".join(f" {token}" for token in tokens)


def _episode(line: dict[str, Any], decode: Any) -> dict[str, Any]:
    def spans(sample: dict[str, Any]) -> list[tuple[int, str]]:
        pairs = groupby(zip(sample["loss_mask"], sample["tokens"], strict=True), lambda pair: pair[0])
        return [(supervised, decode([token for _, token in run])) for supervised, run in pairs]

    facts = {name: line.get(name) for name in ("row", "data_source", "reward", "turns", "truncated", "failure")}
    return facts | {"samples": [spans(sample) for sample in (*line.get("earlier_samples", ()), line)]}
