"""Defect: vLLM loads Granite's experts one by one into parameters that it has since moved, and raises a KeyError.

A push sends them one by one, as each rank holds only some. The table is corrected here.
"""

from typing import Any


def apply(model: Any) -> None:
    """Takes vLLM's `GraniteMoeHybridModel`."""
    table = [(own.replace("experts.w", "experts.routed_experts.w"), *rest) for own, *rest in model.get_expert_mapping()]
    model.get_expert_mapping = lambda: table
