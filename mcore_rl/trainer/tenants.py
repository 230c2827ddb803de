"""Several users' adapters on one Trainer. One of them is in its place at a time, and the others wait on the host.

The Trainer has the largest rank and all targets. What a tenant lacks of these is zero in both factors, and so gets no
gradient and stays zero.
"""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import TYPE_CHECKING

import numpy as np
import torch
import torch.nn.functional as F

from mcore_rl.algorithms.tinker_losses import TinkerLoss
from mcore_rl.bridges.atomic import staged
from mcore_rl.bridges.families.blocks import HEAD
from mcore_rl.bridges.lora import Lora
from mcore_rl.data.sample import Sample
from mcore_rl.distributed.collectives import raise_together
from mcore_rl.errors import EXPECTED, RunError, UserError
from mcore_rl.trainer.memory.pinned import zeros_on_host
from mcore_rl.trainer.rank import TrainerRank

if TYPE_CHECKING:
    from mcore_rl.recipe import TrainConfig

ALPHA = 32.0
"""Tinker's, at every rank."""
LARGEST_WEIGHT = 1e4
"""An adapter beyond this has diverged, and could overflow in an engine whose cache others use next."""


@dataclass(frozen=True)
class Shape:
    rank: int
    train_attn: bool = True
    train_mlp: bool = True
    train_unembed: bool = True

    def within(self, whole: Lora) -> Lora:
        def is_trained(name: str, parameter: str) -> bool:
            if name == HEAD:
                return self.train_unembed
            return self.train_attn if ".self_attention." in parameter else self.train_mlp

        adapted = {name: rule for name, rule in whole.adapted.items() if is_trained(name, rule.parameter)}
        return Lora(self.rank, ALPHA, adapted, base=whole.base)


@dataclass
class _Tenant:
    lora: Lora
    steps: int = 0
    state: list[torch.Tensor] = field(default_factory=list)
    """On the host, as it was when the tenant last made way."""
    gradients: list[torch.Tensor] = field(default_factory=list)
    """This rank's spans of the sum since the last step. Empty while that is zero."""


class TenantRank(TrainerRank):
    """A call that fails for one tenant raises on every rank, and leaves the others as they were."""

    def __init__(self) -> None:
        self._tenants: dict[str, _Tenant] = {}
        self._active: _Tenant | None = None

    def create(
        self, name: str, shape: Shape, seed: int, checkpoint: Path | None, with_optimizer: bool, noise: float = 0
    ) -> None:
        """A new tenant begins with `checkpoint`, or else with Bs of the size `noise`."""
        from mcore_rl.trainer.checkpoint.state import fill

        trainer, whole, own = self.trainer, self._whole, shape.within(self._whole)

        def initial(factor: str, start: int, stop: int) -> torch.Tensor:
            rows, columns = whole.shapes[factor]
            if factor not in own.shapes:
                return torch.zeros(stop - start, columns)
            values = own.initial(factor, 0, own.shapes[factor][0], seed, noise)
            return F.pad(values, (0, columns - values.shape[1], 0, rows - len(values)))[start:stop]

        self._activate(tenant := _Tenant(own))
        with _together():
            if checkpoint:
                trainer.load(checkpoint)
            else:
                fill(trainer.weights.trained, initial, trainer.optimizer)
        if not (checkpoint and with_optimizer):
            torch._foreach_zero_(
                [own for (_, kind), own in trainer.optimizer.state().items() if kind != "master"] or [torch.empty(0)]
            )
            trainer.optimizer.steps = 0
        self._tenants[name] = tenant

    def drop(self, name: str) -> None:
        if self._tenants.pop(name, None) is self._active:
            self._active = None

    def run(
        self, name: str, samples: Sequence[Sample], loss: TinkerLoss, backward: bool
    ) -> tuple[list[np.ndarray], float] | None:
        """Returns the targets' log-probabilities, and the loss. A gradient is added to the tenant's."""
        self._activate(tenant := self._tenants[name])
        trainer = self.trainer
        if loss.ids or not backward:
            scored = trainer.score(samples, ids=loss.ids)
        if backward:
            outcome = trainer.forward_backward(samples, loss, [1.0] * len(samples))
            scored, found = scored if loss.ids else outcome, self._gradients()
            with _together():
                if not torch.nn.utils.get_total_norm(found).isfinite():
                    raise UserError("The gradient is not finite, so it was left out. Check the inputs of the loss.")
            if tenant.gradients:
                torch._foreach_add_(tenant.gradients, found)
            else:
                tenant.gradients = [one.clone() for one in found]
        if trainer.rank:
            return None
        logprobs = scored.id_logprobs if loss.ids else scored.logprobs
        data = {
            key: torch.from_numpy(np.concatenate([one.target_data[key] for one in samples]))
            for key in samples[0].target_data
        }
        return logprobs, loss.of(torch.from_numpy(np.concatenate(logprobs)), data).double().sum().item()

    def step(self, name: str, adam: "TrainConfig") -> float:
        """Returns the gradient's norm before clipping."""
        self._activate(tenant := self._tenants[name])
        self.trainer.zero_gradients()
        if tenant.gradients:
            torch._foreach_copy_(self._gradients(), tenant.gradients)
        tenant.gradients = []
        self.trainer.optimizer.use(adam)
        return self.trainer.step(adam.lr)

    def save(self, name: str, checkpoint: Path | None, adapter: Path, multimodal: bool) -> None:
        """The adapter has the tenant's own rank and targets, and the checkpoint the Trainer's."""
        from mcore_rl.trainer.checkpoint.export import master_factors

        self._activate(tenant := self._tenants[name])
        trainer, shapes = self.trainer, tenant.lora.shapes
        padded = master_factors(trainer.weights, trainer.optimizer, self._whole)
        factors = {factor: padded[factor][:rows, :columns] for factor, (rows, columns) in shapes.items()}
        if not all(
            -LARGEST_WEIGHT < low <= high < LARGEST_WEIGHT for low, high in map(torch.aminmax, factors.values())
        ):
            raise_together(UserError("The adapter has diverged. Go back to a saved state, with a lower learning rate."))
        if checkpoint:
            trainer.save(checkpoint)
        with _together():
            if trainer.rank == 0:
                with staged(adapter) as staging:
                    tenant.lora.write(staging, factors, trainer.recipe.model.path, multimodal, trainer.source.checksum)

    @property
    def _whole(self) -> Lora:
        assert self.trainer.lora is not None
        return self.trainer.lora

    def _gradients(self) -> list[torch.Tensor]:
        optimizer = self.trainer.optimizer
        return [optimizer.own(weight, "gradient") for weight, kind in optimizer.state() if kind == "master"]

    @torch.no_grad()
    def _activate(self, tenant: _Tenant) -> None:
        if tenant is self._active:
            return
        trainer = self.trainer
        trainer.await_weights()
        live = [*trainer.optimizer.state().values(), *(shard.weight for shard in trainer.weights.trained)]
        if idle := self._active:
            idle.state = _copy(idle.state or zeros_on_host(live, trainer.device), live)
            idle.steps, idle.gradients = trainer.optimizer.steps, _moved(idle.gradients, "cpu")
        _copy(live, tenant.state)
        trainer.optimizer.steps, tenant.gradients = tenant.steps, _moved(tenant.gradients, trainer.device)
        trainer.scale_adapters(tenant.lora.scale)
        self._active = tenant


def _copy(targets: list[torch.Tensor], sources: list[torch.Tensor]) -> list[torch.Tensor]:
    if sources:
        torch._foreach_copy_(targets, sources, non_blocking=True)
    return targets


def _moved(spans: list[torch.Tensor], device: torch.device | str) -> list[torch.Tensor]:
    """Nothing waits for the copies, as only later copies on the same stream read them."""
    return [one.to(device, non_blocking=True) for one in spans]


@contextmanager
def _together() -> Iterator[None]:
    failure: Exception | None = None
    try:
        yield
    except OSError as error:
        failure = RunError(f"A file could not be read or written: {error}.")
    except EXPECTED as error:
        failure = error
    raise_together(failure)
