"""Makes the README's chart, and the tables in performance.md, from the benchmarks' results: python docs/speed.py"""

import json
import re
from html import escape
from pathlib import Path
from typing import Any

FOLDER = Path(__file__).parent
RESULTS, SAMPLING = (
    json.loads((FOLDER.parent / f"benchmarks/results/{name}.json").read_text()) for name in ("training", "sampling")
)
PEAK_TFLOPS = 989
LEFT, SCALE, ROW = 580, 90, 24


def leads(case: dict[str, Any]) -> dict[str, tuple[str, float]]:
    """Sets our default path against the case's fastest peer in the same precision. Returns the peer and the ratio."""
    rates, found = {label: row["tokens_per_s"] for label, row in case["contenders"].items()}, {}
    for ours in ("ours", "ours in FP8"):
        peers = [one for one in rates if not one.startswith("ours") and ("FP8" in one) == ("FP8" in ours)]
        if ours in rates and peers:
            peer = max(peers, key=rates.__getitem__)
            found[ours] = peer, rates[ours] / rates[peer]
    return found


def lead_in_time(case: dict[str, Any]) -> dict[str, float]:
    """Returns the fastest peer's seconds over ours, by that peer, or nothing if no peer ran."""
    seconds = {label: row["seconds"] for label, row in case["contenders"].items()}
    ours = seconds.pop("ours")
    return {peer: seconds[peer] / ours for peer in sorted(seconds, key=seconds.__getitem__)[:1]}


def with_tables(page: str) -> str:
    for name, lines in (("training", training_table()), ("sampling", sampling_table(SAMPLING))):
        mark = f"<!-- Generated from benchmarks/results/{name}.json by: python docs/speed.py -->"
        page = re.sub(f"(?s){mark}.*?<!-- End -->", "\n".join([mark, "", *lines, "", "<!-- End -->"]), page)
    return page


def setups(results: dict[str, Any]) -> list[str]:
    cases: dict[str, list[str]] = {}
    for name, case in results.items():
        cases.setdefault(f"{case['device']}, with {case['libraries']}", []).append(f"`{name}`")
    return [f"{', '.join(names) if len(cases) > 1 else 'All'} ran on an {setup}." for setup, names in cases.items()]


def sampling_table(results: dict[str, Any]) -> list[str]:
    if not results:
        return ["**These have not been timed beside their peers on vLLM 0.36,** so we claim no lead in them."]
    lines = ["| Case | Contender | Seconds | Ratio | GPU busy |", "|---" * 5 + "|"]
    for name, case in results.items():
        for label, row in case["contenders"].items():
            ratio = "".join(f"{one:.2f}" for one in lead_in_time(case).values())
            title, ratio = (f"`{name}`: {case['title']}", ratio) if label == "ours" else ("", "")
            busy = f"{row['gpu_busy']:.0%}" if "gpu_busy" in row else ""
            lines.append(f"| {title} | {label} | {row['seconds']:.1f} | {ratio} | {busy} |")
    return [*lines, "", *setups(results)]


def training_table() -> list[str]:
    lines = ["| Case | Contender | Tokens/s | Ratio | Spread | MFU | With the optimizer | Activations, GiB |"]
    lines.append("|---" * 8 + "|")
    for name, case in RESULTS.items():
        for place, (label, row) in enumerate(case["contenders"].items()):
            cells = [
                "" if place else f"`{name}`: {case['title']}",
                label,
                f"{row['tokens_per_s']:,.0f}",
                f"{leads(case)[label][1]:.2f}" if label in leads(case) else "",
                f"{row['spread']:.1%}" if row.get("spread") else "",
                f"{row['tflops'] / PEAK_TFLOPS:.0%}",
                f"{row['with_optimizer']:,.0f}" if "with_optimizer" in row else "",
                f"{row['activations_gib']:.1f}",
            ]
            lines.append(f"| {' | '.join(cells)} |")
    return [*lines, "", *setups(RESULTS)]


def chart() -> str:
    bars = [
        (f"{case['title']}, against {peer}", ratio) for case in RESULTS.values() for peer, ratio in leads(case).values()
    ]
    for case in (case for case in SAMPLING.values() if case["fair"]):
        bars += [(f"{case['title']}, against {peer}", ratio) for peer, ratio in lead_in_time(case).items()]
    height, parts = ROW * len(bars) + 34, []
    for place, (label, ratio) in enumerate(bars):
        y = ROW * place + 6
        parts += [
            f'<text x="{LEFT - 8}" y="{y + 14}" text-anchor="end">{escape(label)}</text>',
            f'<rect x="{LEFT}" y="{y}" width="{ratio * SCALE:.0f}" height="18" fill="#1c7ed6"/>',
            f'<text x="{LEFT + ratio * SCALE + 6:.0f}" y="{y + 14}">{ratio:.2f}&#215;</text>',
        ]
    parts += [
        f'<path d="M{LEFT + SCALE} 2V{height - 24}" stroke="#888" stroke-dasharray="3"/>',
        f'<text x="{LEFT + SCALE}" y="{height - 8}" text-anchor="middle">the peer, in the same precision</text>',
    ]
    style = 'font-family="sans-serif" font-size="13" fill="#808080"'
    return "\n".join(
        [f'<svg xmlns="http://www.w3.org/2000/svg" width="940" height="{height}" {style}>', *parts, "</svg>\n"]
    )


if __name__ == "__main__":
    (FOLDER / "speed.svg").write_text(chart())
    (page := FOLDER / "performance.md").write_text(with_tables(page.read_text("utf-8")), "utf-8")
