"""The GRPO benchmark's reward file. Each rollout worker imports it, and then gives every response a set length."""

import json
import os
from collections.abc import Sequence
from dataclasses import replace

from benchmarks.reward import reward
from mcore_rl.inference.engine import Sampling
from mcore_rl.inference.pool import Engines
from mcore_rl.rollout.server import Purpose

__all__ = ["reward"]

LENGTHS: list[int] = json.loads(os.environ["BENCHMARK_LENGTHS"])
seeded = Engines.seeded


def limited(engines: Engines, sampling: Sampling, key: Sequence[int]) -> Sampling:
    """The key names the request, so its length does not depend on which worker makes it."""
    match key:
        case [_, Purpose.TRAIN, position, episode]:
            length = LENGTHS[(position * engines.spec.config.n + episode) % len(LENGTHS)]
            sampling = replace(sampling, max_tokens=length)
    return seeded(engines, replace(sampling, stop_tokens=()), key)


Engines.seeded = limited
