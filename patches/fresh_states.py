"""Defect: vLLM takes any single token for a decode step, which continues the recurrent state in the request's block.

A request's first token can come alone: as a prompt of one token, or as what still fitted into a batch. It then begins
from the state that another request has left in that block. Such blocks are zeroed here.
"""

from typing import Any


def apply(runner: Any) -> None:
    """Takes vLLM's V1 model runner."""
    from vllm.v1.kv_cache_interface import MambaSpec

    def zero(block_ids: tuple[list[int], ...]) -> None:
        for group, blocks in zip(runner.kv_cache_config.kv_cache_groups, block_ids, strict=True):
            for layer in group.layer_names if isinstance(group.kv_cache_spec, MambaSpec) else ():
                for states in runner.compilation_config.static_forward_context[layer].kv_cache:
                    states[blocks] = 0

    def update_and_zero(scheduled: Any) -> Any:
        result = type(runner)._update_states(runner, scheduled)
        for name, tokens in scheduled.num_scheduled_tokens.items():
            if tokens == 1 and not runner.requests[name].num_computed_tokens:
                zero(runner.requests[name].block_ids)
        return result

    runner._update_states = update_and_zero
