"""The pages of vLLM's cache: each holds a layer's keys and values for a block of tokens, or one recurrent state."""

import math
from typing import Any, NamedTuple

from mcore_rl.bridges.mixers import mixers_of
from mcore_rl.inference.engine import EngineSpec

BLOCK_STEP = 16
"""A block's tokens are a multiple of this."""


class Page(NamedTuple):
    tokens: int
    token_bytes: int


def page_of(spec: EngineSpec, arguments: dict[str, Any]) -> Page:
    """Pages are all of one size, so a block gets as many tokens as it takes to cover a state, which is then padded."""
    model, config = spec.source.model, spec.config
    values = {mixer.RECURRENT: mixer.cache_values(model, config.tp, config.draft_tokens) for mixer in mixers_of(model)}
    keys, (convolved, state) = values.get(False, (1, 0))[0], values.get(True, (0, 0))
    token_bytes = keys * (1 if "fp8" in arguments.get("kv_cache_dtype", "") else 2)
    state_bytes = 2 * convolved + state * (4 if arguments.get("mamba_ssm_cache_dtype") == "float32" else 2)
    return Page(BLOCK_STEP * max(1, math.ceil(state_bytes / (BLOCK_STEP * token_bytes))), token_bytes)
