"""Rewards that a recipe can name. Each gives 1 or 0, and all but `format` look only at what follows the reasoning."""

import re
from collections.abc import Callable
from decimal import Decimal
from typing import Any

OPEN, CLOSE = "<think>", "</think>"
NUMBER = r"-?\$?(?:\d[\d,]*(?:\.\d+)?|\.\d+)"


def gsm8k(solution_str: str, ground_truth: Any, prompt_str: str = "") -> float:
    """The number after the last `####`. The ground truth is a number, or a worked answer that ends in that way."""
    expected = gsm8k_truth(ground_truth)
    marked = re.findall(rf"####\s*({NUMBER})", answer_of(solution_str, prompt_str))
    return float(bool(marked) and _number(marked[-1]) == expected)


def gsm8k_truth(ground_truth: Any) -> Decimal:
    text = str(ground_truth).rpartition("####")[2].strip()
    if not re.fullmatch(NUMBER, text):
        raise ValueError(f"the ground truth {text[:80]!r} is not a number")
    return _number(text)


def exact(solution_str: str, ground_truth: Any, prompt_str: str = "") -> float:
    """The answer, without the white space around it, is the ground truth, or one of them if that is a list."""
    accepted = ground_truth if isinstance(ground_truth, list) else [ground_truth]
    return float(answer_of(solution_str, prompt_str).strip() in [str(truth).strip() for truth in accepted])


def math(solution_str: str, ground_truth: Any, prompt_str: str = "") -> float:
    """The final expression equals the ground truth, as math-verify judges it."""
    from math_verify import parse, verify

    truth = str(ground_truth)
    if not (expected := parse(truth if "$" in truth or "\\boxed" in truth else f"${truth}$")):
        raise ValueError(f"the ground truth {truth[:80]!r} is not an expression")
    return float(verify(expected, parse(answer_of(solution_str, prompt_str))))


def well_formed(solution_str: str, prompt_str: str = "") -> float:
    """One closed think block, then an answer. The template may have opened the block, or closed it too."""
    tail = prompt_str.rstrip()
    text = (OPEN if tail.endswith(OPEN) else OPEN + CLOSE if tail.endswith(CLOSE) else "") + solution_str.lstrip()
    one_block = text.startswith(OPEN) and text.count(OPEN) == text.count(CLOSE) == 1
    return float(one_block and bool(text.partition(CLOSE)[2].strip()))


def nothing() -> float:
    """For an environment that gives all the reward itself."""
    return 0.0


BUILT_IN: dict[str, Callable[..., float]] = {
    "gsm8k": gsm8k,
    "math": math,
    "exact": exact,
    "format": well_formed,
    "none": nothing,
}


def answer_of(response: str, prompt: str = "") -> str:
    """What follows the reasoning. A response that ends inside its think block has no answer."""
    _, closed, answer = response.rpartition(CLOSE)
    still_open = OPEN in answer or (not closed and prompt.rstrip().endswith(OPEN))
    return "" if still_open else answer


def _number(text: str) -> Decimal:
    return Decimal(text.replace(",", "").replace("$", ""))
