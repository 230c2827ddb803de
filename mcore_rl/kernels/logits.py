"""The logits of a chunk of targets, in either of two forms. Both give the scores, and then the gradient."""

import math
from collections.abc import Callable

import torch

from mcore_rl.kernels import softmax
from mcore_rl.kernels.choice import hopper
from mcore_rl.kernels.compiled import cap_logits, through_cap
from mcore_rl.patches.weight_gradients import add_weight_gradient

TILE = 128
Gradient = tuple[torch.Tensor, torch.Tensor | None]
"""By the logits, [T, V], and a factor for each of its rows that is yet to be applied, [T, 1]."""


def largest(values: torch.Tensor, k: int) -> torch.Tensor:
    """Returns the columns of each row's k largest, in order. They lie in the k tiles with the largest maxima."""
    if values.shape[1] % TILE or values.shape[1] < 4 * k * TILE:
        return values.topk(k).indices
    tiles = values.unflatten(1, (-1, TILE))
    best = tiles.amax(2).topk(k).indices
    places = tiles.gather(1, best[:, :, None].expand(-1, -1, TILE)).flatten(1).topk(k).indices
    return best.gather(1, places // TILE) * TILE + places % TILE


class Logits:
    """As they are. `combine` makes the whole vocabulary's statistics of those of these `rows`."""

    add_weight_gradient = staticmethod(add_weight_gradient)

    def __init__(
        self,
        hidden: torch.Tensor,
        rows: torch.Tensor,
        targets: torch.Tensor,
        temperature: float,
        combine: Callable[[torch.Tensor], torch.Tensor] = lambda own: own,
        cap: float = 0.0,
    ) -> None:
        logits, self._cap = hidden @ rows.T, cap
        self._uncapped = logits if cap else None
        self._own = cap_logits(logits, cap) if cap else logits, targets.contiguous(), temperature
        self._normaliser, mean, target = combine(softmax.statistics(*self._own))
        self.logprobs, self.entropy = target - self._normaliser, self._normaliser - mean

    def gradient(self, by_logprob: torch.Tensor, by_entropy: torch.Tensor | None) -> Gradient:
        by_entropy = torch.zeros_like(by_logprob) if by_entropy is None else by_entropy
        return softmax.gradient(*self._own, torch.stack([self._normaliser, self.entropy, by_logprob, by_entropy])), None

    def before_cap(self, gradient: torch.Tensor) -> torch.Tensor:
        """The other methods give the gradient by the capped logits."""
        return gradient if self._uncapped is None else through_cap(gradient, self._uncapped, self._cap)

    def logprobs_at(self, columns: torch.Tensor) -> torch.Tensor:
        logits, _, temperature = self._own
        return logits.gather(1, columns).float() / temperature - self._normaliser[:, None]

    def likeliest(self, k: int) -> torch.Tensor:
        return largest(self._own[0], k)

    def gradient_of_normaliser(self, by_normaliser: torch.Tensor, by_entropy: torch.Tensor | None) -> torch.Tensor:
        """By the logits, for a loss of the softmax's log-normaliser and the entropy."""
        logits, targets, temperature = self._own
        self._own = logits, torch.full_like(targets, -1), temperature
        return self.gradient(-by_normaliser, by_entropy)[0]


class FusedSoftmax:
    """Exponentiated by the GEMM that makes them. Unless the loss uses the entropy, no pass over them follows."""

    @staticmethod
    def applies(rows: torch.Tensor) -> bool:
        return hopper(rows) and len(rows) % 128 == rows.shape[1] % 8 == 0

    @staticmethod
    def add_weight_gradient(inputs: torch.Tensor, by_output: torch.Tensor, total: torch.Tensor) -> None:
        from mcore_rl.kernels.hopper import gemms

        gemms.add_weight_gradient(inputs, by_output, total, gemms.GRAD_HEAD)

    def __init__(self, hidden: torch.Tensor, rows: torch.Tensor, targets: torch.Tensor, temperature: float) -> None:
        from mcore_rl.kernels.hopper.exponentials import exponentials
        from mcore_rl.kernels.triton.fused_softmax import MARGIN, finish

        self._targets = targets = targets.contiguous()
        factor, self._temperature = 1 / math.log(2) / temperature, temperature
        shift = (rows[targets].float() * hidden).sum(1) * factor + MARGIN.value
        self._exps, parts = exponentials(hidden, rows, factor, shift)
        self._terms = self.logprobs, self.entropy, self._totals = finish(
            hidden, rows, factor, targets, self._exps, parts
        )

    def logprobs_at(self, columns: torch.Tensor) -> torch.Tensor:
        """A token that is over 37 nats less likely than the target gets that bound."""
        exps = self._exps.gather(1, columns).float().clamp(min=2.0**-126)
        others = exps.log() - self._totals.log()[:, None]
        return torch.where(columns == self._targets[:, None], self.logprobs[:, None], others)

    def likeliest(self, k: int) -> torch.Tensor:
        excess = self._restore_targets()
        columns = largest(self._exps, k)
        self._exps.scatter_(1, self._targets[:, None], excess)
        return columns

    def gradient_of_normaliser(self, by_normaliser: torch.Tensor, by_entropy: torch.Tensor | None) -> torch.Tensor:
        self._restore_targets()
        return self.gradient(-by_normaliser, torch.zeros_like(by_normaliser) if by_entropy is None else by_entropy)[0]

    def _restore_targets(self) -> torch.Tensor:
        """A target's entry has its probability less 1. This gives it the probability, and returns what it had."""
        excess, own = self._exps.gather(1, self._targets[:, None]), (self.logprobs + self._totals.log()).exp()
        self._exps.scatter_(1, self._targets[:, None], own[:, None].to(excess.dtype))
        return excess

    def gradient(self, by_logprob: torch.Tensor, by_entropy: torch.Tensor | None) -> Gradient:
        from mcore_rl.kernels.triton.fused_softmax import with_entropy

        if by_entropy is None:
            return self._exps, (by_logprob / self._totals / -self._temperature)[:, None]
        terms = torch.cat([self._terms, torch.stack([by_logprob, by_entropy]) / self._temperature])
        return with_entropy(self._exps, self._targets, terms), None
