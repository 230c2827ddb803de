"""PPO's value loss, and PF-PPO's resampling."""

import numpy as np
import torch

from mcore_rl.algorithms.advantages import Total, moments
from mcore_rl.algorithms.loss import LossTerms, TargetData


def value_loss(values: torch.Tensor, data: TargetData, clip: float) -> LossTerms:
    """Reads `returns` and `old_values`. A value gains nothing by moving further than `clip` from the old one."""
    old = data.get("old_values", values.detach())
    plain, bounded = ((v - data["returns"]).square() for v in (values, values.clamp(old - clip, old + clip)))
    return torch.where(bounded > plain, bounded, plain) / 2, {"vf_clipfrac": bounded > plain}


def explained_variance(values: torch.Tensor, returns: torch.Tensor, total: Total = torch.clone) -> float:
    return 1 - moments(returns - values, total, correction=0)[1] / (moments(returns, total, correction=0)[1] + 1e-5)


def resample(scores: np.ndarray, method: str, power: float, random: np.random.Generator) -> np.ndarray:
    """How often each episode comes up in as many draws as there are episodes."""
    best, worst = scores == scores.max(), scores == scores.min()
    by_method = {"pow": np.abs(scores) ** power, "max_min": best | worst, "max_random": np.where(best, 0.4, 0.1)}
    weights = by_method[method] + 1e-8
    return random.multinomial(len(scores), weights / weights.sum())
