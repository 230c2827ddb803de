"""One trainer rank, as a Ray actor."""

import socket
from collections.abc import Iterator
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import Any

from mcore_rl.logs import start_logging


class Rank:
    """torch is imported only inside, where Ray has set the visible GPU."""

    def listen(self, host: str) -> int:
        """Host the store at which all processes meet. Left to itself, torch would listen on every interface."""
        import torch.distributed as dist

        with socket.create_server((host, 0), backlog=4096) as server:
            port = server.getsockname()[1]
            self._server = dist.TCPStore(
                host, port, None, True, wait_for_workers=False, master_listen_fd=server.detach()
            )
        return port

    def start(self, rank: int, ranks: int, host: str, port: int, arguments: dict[str, Any]) -> tuple[str, float]:
        start_logging(main=False)
        import torch.distributed as dist

        from mcore_rl.performance import peak_flops
        from mcore_rl.trainer import Trainer, world

        world.join(rank, ranks, store=dist.PrefixStore("trainer", dist.TCPStore(host, port, timeout=world.TIMEOUT)))
        self.trainer = Trainer(**arguments)
        self._channel: Any = None
        return self.trainer.kernels, peak_flops(self.trainer.device, self.trainer.dtype)

    def call(self, method: str, arguments: tuple[Any, ...]) -> Any:
        answer = getattr(self.trainer, method)(*arguments)
        return answer if self.trainer.rank == 0 else None

    def read_reference(self, folder: Path | None) -> None:
        from mcore_rl.bridges.formats import open_model

        self.trainer.set_reference(open_model(str(folder)) if folder else self.trainer.source)

    def free_share(self) -> float:
        """Of this GPU's memory."""
        import torch

        torch.cuda.empty_cache()
        free, total = torch.cuda.mem_get_info()
        return free / total

    def offer(self, transport: str | None, options: dict[str, Any]) -> dict[str, Any]:
        """Without a transport, this rank only helps to gather the tensors."""
        from mcore_rl.rollout.sync.channels import CHANNELS

        self._channel = transport and CHANNELS[transport](device=self.trainer.device, **options)
        return self._channel.offer() if self._channel else {}

    def on_channel(self, method: str) -> None:
        if self._channel:
            getattr(self._channel, method)()

    def begin_push(self, size: int, vision: bool) -> None:
        from mcore_rl.bridges.source import MTP, VISION
        from mcore_rl.rollout.sync.channels import Channel
        from mcore_rl.rollout.sync.sender import send

        # A rank without a channel fills buckets too: all have to stop after the same collective.
        channel = self._channel or Channel(size, self.trainer.device)
        unwanted = (VISION,) * (not vision) + (MTP,) * (not self.trainer.recipe.rollout.draft_tokens)
        tensors = (pair for pair in self.trainer.export_weights() if not pair[0].startswith(unwanted))
        frozen = self.trainer.sight.frozen_weights() if vision else ()  # sleep discards these too
        drafter = ((name, tensor.to(self.trainer.device)) for name, tensor in self._untrained_drafter.items())
        self._buckets: Iterator[dict] = send(chain(tensors, frozen, drafter), channel, channel.buckets())

    def next_bucket(self) -> dict | None:
        bucket = next(self._buckets, None)
        return bucket if self.trainer.rank == 0 else None

    @cached_property
    def _untrained_drafter(self) -> dict[str, Any]:
        """In host memory."""
        from mcore_rl.bridges.source import MTP

        recipe, source = self.trainer.recipe, self.trainer.source
        tensors = source.tensors_of(MTP) if recipe.rollout.draft_tokens and not recipe.train.mtp_loss else {}
        return {name: source.rows(name, 0, shape[0]) for name, (_, shape) in tensors.items()}
