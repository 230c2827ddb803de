"""Summaries of numbers, for the metrics."""

import math
from collections.abc import Sequence
from statistics import fmean


def spread(name: str, values: Sequence[float]) -> dict[str, float]:
    return {f"{name}/mean": fmean(values), f"{name}/max": max(values), f"{name}/min": min(values)} if values else {}


def pass_at(k: int, passed: int, n: int) -> float:
    """Returns the chance that k of the n responses, drawn without replacement, hold one that passed."""
    return 1 - math.comb(n - passed, k) / math.comb(n, k)
