"""vLLM passes over the parts of an adapter that it has no place for. Random adapters show that before a client does."""

from pathlib import Path

import numpy as np

from mcore_rl.algorithms.tinker_losses import TinkerLoss
from mcore_rl.bridges.lora import Lora
from mcore_rl.data.sample import Sample
from mcore_rl.errors import RunError
from mcore_rl.inference.engine import Adapter, Sampling
from mcore_rl.inference.pool import EnginePool
from mcore_rl.inference.vllm.arguments import has_tower
from mcore_rl.trainer.remote import RemoteTrainer
from mcore_rl.trainer.tenants import Shape, TenantRank
from mcore_rl.utils.logs import log

PARTS = {"mixers": (True, False, False), "MLPs": (False, True, False), "head": (False, False, True)}
SIZES = (0.002, 0.006, 0.02, 0.06, 0.2)
"""Of a B, over the root of the rank. The first whose effect stands out of the rounding is used."""


async def check_adapters(ranks: RemoteTrainer[TenantRank], pool: EnginePool, lora: Lora, folder: Path) -> None:
    """The adapters get the numbers up to `len(PARTS)`."""
    spec, loss = pool.spec, TinkerLoss("cross_entropy", {})
    tokens = np.random.default_rng(0).integers(spec.source.model.vocab_size, size=min(64, spec.context - 1))
    sample = Sample(tokens, np.arange(len(tokens)) > 0, {"weights": np.ones(len(tokens) - 1, np.float32)})

    async def in_trainer(shape: Shape, size: float) -> np.ndarray:
        await ranks.all(TenantRank.create, "", shape, 0, None, False, size * lora.rank**0.5)
        outcome = (await ranks.all(TenantRank.run, "", [sample], loss, False))[0]
        assert outcome
        return outcome[0][0]

    async def in_engine(adapter: Adapter | None) -> np.ndarray:
        completion = await pool.generate(0, tokens.tolist(), Sampling(adapter=adapter, scores_prompt=0))
        assert completion.prompt_scores
        return completion.prompt_scores[1][:, 0]

    base = await in_trainer(Shape(lora.rank), 0)
    rounding = max(np.abs(base - await in_engine(None)).mean(), 1e-3)
    for number, (part, flags) in enumerate(PARTS.items(), 1):
        if not (shape := Shape(lora.rank, *flags)).within(lora).adapted:
            continue
        for size in SIZES:
            expected = await in_trainer(shape, size)
            if (effect := np.abs(expected - base).mean()) > 8 * rounding:
                break
        await ranks.all(TenantRank.save, "", None, folder / part, has_tower(spec))
        gap = np.abs(expected - await in_engine(Adapter(number, str(folder / part)))).mean()
        log.debug(f"An adapter on the {part} moves log-probabilities by {effect:.3g}, and vLLM differs by {gap:.3g}.")
        if not gap < effect / 3 + 2 * rounding:
            raise RunError(f"vLLM does not apply an adapter on this model's {part}. Leave that out of lora.targets.")
    await ranks.all(TenantRank.drop, "")
