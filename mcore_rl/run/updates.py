"""The driver's part in a step's updates: it tells the ranks when to compute a gradient, and when to apply it."""

from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from dataclasses import dataclass
from statistics import fmean
from typing import Any

from mcore_rl.algorithms.update import Metrics
from mcore_rl.errors import Interrupted
from mcore_rl.trainer.remote import RemoteTrainer
from mcore_rl.utils.logs import log
from mcore_rl.utils.stopwatch import Stopwatch


@dataclass
class Updates:
    trainer: RemoteTrainer[Any]
    apply_gradient: Callable[[], Metrics]
    """Steps the optimizer, and returns figures about that."""
    epochs: int
    stopwatch: Stopwatch
    flops: float = 0.0
    """Of the last call."""

    def __call__(
        self,
        holders: Mapping[int, Collection[int]],
        step: int,
        minibatches: int,
        has_probe: bool,
        record: Callable[[dict[int, list[float]]], object] = lambda advantages: None,
    ) -> Metrics:
        """Makes the step's updates, and returns their metrics. `record` gets the advantages before the first."""
        self.flops, updates = 0.0, minibatches * self.epochs
        if not updates:
            return {}
        metrics, seconds, advantages = self.trainer.prepare_updates(holders, step, minibatches, has_probe)
        record(advantages)
        self.stopwatch.seconds.update(seconds)
        seen = defaultdict(list)
        with self.stopwatch("update_actor"):
            for number in range(updates):
                try:
                    figures, flops = self.trainer.backward(number)
                except Interrupted:
                    if number == 0:
                        raise
                    # The weights from before this step are gone, so it is this one that has to be saved.
                    log.warning(f"Step {step} ends after {number} of its {updates} updates.")
                    break
                self.flops += flops
                figures |= {f"actor/{name}": value for name, value in self.apply_gradient().items()}
                for name, value in figures.items():
                    seen[name].append(value)
        return metrics | {name: fmean(values) for name, values in seen.items()}
