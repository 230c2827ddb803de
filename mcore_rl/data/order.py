"""Which rows each step trains on."""

from dataclasses import dataclass
from functools import lru_cache

import numpy as np


@dataclass
class RowOrder:
    """An endless, seeded stream of row numbers. `position`, the count of rows drawn, is all of its state."""

    rows: int
    shuffle: bool
    seed: int
    position: int = 0

    def take(self, batch_size: int) -> list[int]:
        """The next batch. It stops short at the end of an epoch."""
        epoch, start = divmod(self.position, self.rows)
        stop = min(start + batch_size, self.rows)
        self.position += stop - start
        if not self.shuffle:
            return list(range(start, stop))
        return _permutation(self.rows, self.seed, epoch)[start:stop].tolist()

    def steps_until(self, epochs: int, batch_size: int) -> int:
        """How many more batches it takes to finish `epochs` passes."""
        epoch, start = divmod(self.position, self.rows)
        if epoch >= epochs:
            return 0
        return -(-(self.rows - start) // batch_size) + (epochs - epoch - 1) * -(-self.rows // batch_size)


@lru_cache(maxsize=1)
def _permutation(rows: int, seed: int, epoch: int) -> np.ndarray:
    # RandomState's stream is frozen across NumPy releases, so a run resumes in order after an upgrade.
    return np.random.RandomState([seed, epoch]).permutation(rows)
