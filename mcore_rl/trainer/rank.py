"""One trainer rank in a process that a driver calls."""

import socket
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist

from mcore_rl.algorithms.loss import Loss
from mcore_rl.bridges.formats import open_model
from mcore_rl.bridges.source import Source
from mcore_rl.data.sample import Sample
from mcore_rl.distributed import world
from mcore_rl.distributed.interrupt import Interrupt
from mcore_rl.recipe import Recipe
from mcore_rl.trainer.outcome import Outcome
from mcore_rl.utils.logs import start_logging


class TrainerRank:
    """Has `Trainer`'s methods, without importing Megatron where it is only named. Only rank 0 returns scores."""

    def listen(self, host: str) -> int:
        """Hosts the store at which all processes meet. Left to itself, torch would listen on every interface."""
        with socket.create_server((host, 0), backlog=4096) as server:
            port = server.getsockname()[1]
            self._server = dist.TCPStore(
                host, port, None, True, wait_for_workers=False, master_listen_fd=server.detach()
            )
        return port

    def join(self, place: tuple[int, int, str, int]) -> None:
        """Takes the rank, the number of ranks, and the store's host and port."""
        start_logging(main=False)
        rank, ranks, host, port = place
        self._store = dist.TCPStore(host, port, timeout=world.TIMEOUT)
        world.join(rank, ranks, store=dist.PrefixStore("trainer", self._store))

    def build(self, recipe: Recipe, source: Source, checkpoint: Path | None) -> tuple[str, float]:
        """Returns a description of the kernels, and all devices' peak FLOP/s."""
        from mcore_rl.trainer.trainer import Trainer

        self.trainer = Trainer(recipe, source, checkpoint)
        self.trainer.interrupt = Interrupt(self._store)
        return self.trainer.kernels, self.trainer.peak_flops

    def warm_up(self) -> None:
        from mcore_rl.trainer.warm_up import warm_up

        warm_up(self.trainer)

    def forward_backward(
        self, samples: Sequence[Sample], loss: Loss, weights: Sequence[float] | None, temperature: float
    ) -> Outcome:
        return self._on_rank_0(self.trainer.forward_backward(samples, loss, weights, temperature))

    def score(self, samples: Sequence[Sample], temperature: float = 1.0) -> Outcome:
        return self._on_rank_0(self.trainer.score(samples, temperature))

    def reference_logprobs(self, samples: Sequence[Sample], temperature: float) -> list[np.ndarray]:
        logprobs = self.trainer.reference_logprobs(samples, temperature)
        return logprobs if self.trainer.rank == 0 else []

    def read_reference(self, folder: Path | None) -> None:
        """None stands for the model that the run began with."""
        self.trainer.set_reference(open_model(folder) if folder else self.trainer.source)

    def step(self, lr: float) -> float:
        return self.trainer.step(lr)

    def save(self, folder: Path, progress: dict[str, Any], wait: bool = True) -> None:
        self.trainer.save(folder, progress, wait)

    def finish_save(self, wait: bool = True) -> bool:
        return self.trainer.finish_save(wait)

    def export(self, folder: Path) -> None:
        self.trainer.export(folder)

    def export_adapter(self, folder: Path) -> None:
        self.trainer.export_adapter(folder)

    def offload(self) -> None:
        self.trainer.offload()

    def onload(self) -> None:
        self.trainer.onload()

    def release_memory(self) -> None:
        self.trainer.release_memory()

    def free_share(self) -> float:
        """Returns the share of this GPU's memory that is free."""
        self.trainer.release_memory()
        free, total = torch.cuda.mem_get_info()
        return free / total

    def _on_rank_0(self, outcome: Outcome) -> Outcome:
        return outcome if self.trainer.rank == 0 else Outcome([], [])
