"""The unit that the trainer consumes."""

from dataclasses import dataclass, field

import numpy as np


@dataclass
class Sample:
    """One token sequence. `loss_mask[i]` says that token i is a target, predicted from the tokens before it."""

    tokens: np.ndarray
    loss_mask: np.ndarray
    target_data: dict[str, np.ndarray] = field(default_factory=dict)
    """Values for the loss, one per target, such as advantages."""
    row: int | None = None
    """The data row it came from, counting from 0."""
    episode: int | None = None
    group: int | None = None
    policy_version: int | None = None
    routes: np.ndarray | None = None
    """[tokens from the first on, layers, top k]: experts to use in place of the routers' choice."""

    def __post_init__(self) -> None:
        self.tokens = np.asarray(self.tokens, dtype=np.int64)
        self.loss_mask = np.asarray(self.loss_mask, dtype=bool)
        if self.tokens.ndim != 1 or not self.tokens.size or self.loss_mask.shape != self.tokens.shape:
            raise ValueError(
                f"A sample needs at least one token and a loss mask of the same length, "
                f"but their shapes are {self.tokens.shape} and {self.loss_mask.shape}."
            )
        if self.loss_mask[0]:
            raise ValueError("A sample's first token cannot be a target: nothing comes before it.")

    def __len__(self) -> int:
        return len(self.tokens)

    @property
    def num_targets(self) -> int:
        return int(self.loss_mask.sum())
