"""What the trainer asks of a loss, and the one for SFT."""

from collections.abc import Mapping
from typing import Protocol

import torch

TargetData = Mapping[str, torch.Tensor]
"""One value per target: the samples' `target_data`, and `sample`, the index of its sample in the batch."""
LossTerms = tuple[torch.Tensor, dict[str, torch.Tensor]]
"""Each target's loss, and other values per target whose means are reported."""


class Loss(Protocol):
    @property
    def token_wise(self) -> bool:
        """Whether a target's loss depends on that target alone. If not, a call always holds whole samples."""

    def __call__(self, logprobs: torch.Tensor, entropy: torch.Tensor, data: TargetData) -> LossTerms:
        """The trainer weighs and sums the terms, so the result is the same however the batch is split."""


class CrossEntropy:
    token_wise = True

    def __call__(self, logprobs: torch.Tensor, entropy: torch.Tensor, data: TargetData) -> LossTerms:
        return -logprobs, {}
