"""The tenants' requests to the trainer. It takes one at a time: each tenant's in their order, and tenants in turn."""

import math
import secrets
from collections.abc import Callable, Coroutine
from dataclasses import dataclass, field
from typing import Any

from tinker import types

from mcore_rl.bridges.lora import Lora
from mcore_rl.errors import RunError
from mcore_rl.inference.engine import EngineSpec
from mcore_rl.inference.vllm.arguments import has_tower
from mcore_rl.jobs.serve import limits
from mcore_rl.jobs.serve.fair import Fair
from mcore_rl.jobs.serve.futures import Result
from mcore_rl.jobs.serve.limits import Refusal
from mcore_rl.jobs.serve.store import STATE, UNNAMED, Saved, Store
from mcore_rl.jobs.serve.wire import Batch, write_outcome
from mcore_rl.recipe import TrainConfig
from mcore_rl.trainer.remote import RemoteTrainer
from mcore_rl.trainer.tenants import Shape, TenantRank

type Work = Coroutine[Any, Any, Result]


@dataclass
class Tenant:
    shape: Shape
    base_model: str
    requests: int = 0
    size: int = 0
    """Of the requests that wait, in bytes."""
    unnamed: list[Saved] = field(default_factory=list)


class Training:
    """A method checks a request at once, and returns its work."""

    def __init__(self, ranks: RemoteTrainer[TenantRank], lora: Lora, spec: EngineSpec, store: Store) -> None:
        self._ranks, self._lora, self._spec, self._store, self._turns = ranks, lora, spec, store, Fair(1)
        self.tenants: dict[str, Tenant] = {}

    def tenant(self, run: str) -> Tenant:
        if run not in self.tenants:
            raise Refusal(
                "This training client's session has ended, or the server was restarted. Load a saved state.", 404
            )
        return self.tenants[run]

    def create(
        self,
        run: str,
        tenant: Tenant,
        metadata: Any,
        seed: int | None,
        saved: Saved | None = None,
        with_optimizer: bool = False,
    ) -> Work:
        if not 1 <= tenant.shape.rank <= self._lora.rank:
            raise Refusal(f"The rank has to be from 1 to the server's lora.rank, {self._lora.rank}.")
        if not tenant.shape.within(self._lora).adapted:
            raise Refusal(f"Nothing would be trained. The server adapts {', '.join(self._lora.targets)}.")
        if len(self.tenants) >= limits.TENANTS or run in self.tenants:
            raise Refusal(f"The server has this training client already, or its limit of {limits.TENANTS}.")
        self.tenants[run], seed = tenant, secrets.randbits(32) if seed is None else seed % 2**32

        async def work() -> Result:
            try:
                if saved:
                    with self._store.using(self._store.require(saved)):
                        checkpoint = self._store.folder(saved) / "checkpoint"
                        await self._call(TenantRank.create, run, tenant.shape, seed, checkpoint, with_optimizer)
                else:
                    await self._call(TenantRank.create, run, tenant.shape, seed, None, False)
                self._store.add_run(run, tenant.base_model, tenant.shape, metadata)
            except Exception:
                del self.tenants[run]
                raise
            return (
                types.LoadWeightsResponse(path=saved.path, model_id=run)
                if saved
                else types.CreateModelResponse(model_id=run)
            )

        return self._queued(run, work)

    def run(self, batch: Batch, size: int) -> Work:
        async def work() -> Result:
            return write_outcome(
                batch, *await self._call(TenantRank.run, batch.model_id, batch.samples, batch.loss, batch.backward)
            )

        return self._queued(batch.model_id, work, size)

    def step(self, run: str, given: Any) -> Work:
        if not isinstance(given, types.AdamParams):
            raise Refusal(f"The optimizer {given.type[:80]!r} is not served. Use AdamParams.")
        in_range = all(0 <= value < math.inf for value in given.model_dump().values())
        if not (in_range and max(given.beta1, given.beta2) < 1 and given.eps >= 1e-30):
            raise Refusal(
                "AdamParams needs finite values that are not negative, betas below 1, and an eps of 1e-30 or more."
            )
        adam = TrainConfig(
            lr=given.learning_rate,
            betas=[given.beta1, given.beta2],
            eps=given.eps,
            weight_decay=given.weight_decay,
            clip_grad=given.grad_clip_norm,
        )

        async def work() -> Result:
            if not math.isfinite(norm := await self._call(TenantRank.step, run, adam)):
                raise Refusal("The gradient's norm is not finite, so the step was skipped and the gradient dropped.")
            return types.OptimStepResponse(metrics={"grad_norm": norm})

        return self._queued(run, work)

    def save(self, saved: Saved, request: Any, answer: Callable[[], Result]) -> Work:
        if request.ttl_seconds is not None and not 0 < request.ttl_seconds < 2**32:
            raise Refusal("ttl_seconds has to be a positive number of seconds, or None.")
        tenant, store, folder, is_state = (
            self.tenant(saved.run),
            self._store,
            self._store.folder(saved),
            saved.kind == STATE,
        )
        # A state's adapter is for transformers' class of the model, and a sampler's for the engine's.
        multimodal = "text_config" in self._spec.source.config if is_state else has_tower(self._spec)

        async def work() -> Result:
            if store.has(saved) and not (is_state and request.overwrite):
                raise Refusal(f"{saved.path} exists. Use another name{', or overwrite=True' * is_state}.")
            with store.using(saved):
                await self._call(
                    TenantRank.save,
                    saved.run,
                    folder / "checkpoint" if is_state else None,
                    folder / "adapter",
                    multimodal,
                )
            store.record(saved, request.ttl_seconds, request.user_metadata)
            if saved.kind == UNNAMED:
                tenant.unnamed.append(saved)
                older, latest = tenant.unnamed[: -limits.UNNAMED_WEIGHTS], tenant.unnamed[-limits.UNNAMED_WEIGHTS :]
                tenant.unnamed = [one for one in older if not store.delete(one)] + latest
            return answer()

        return self._queued(saved.run, work)

    async def drop(self, run: str) -> None:
        """What the tenant has asked for so far is done first."""
        async with self._turns.place(run):
            if tenant := self.tenants.pop(run, None):
                await self._call(TenantRank.drop, run)
                for saved in tenant.unnamed:
                    self._store.delete(saved)

    def _queued(self, run: str, work: Callable[[], Work], size: int = 0) -> Work:
        tenant = self.tenant(run)
        if tenant.requests >= limits.QUEUED_REQUESTS or tenant.size + size > limits.QUEUED_BYTES:
            raise Refusal("This training client's queue is full.", 429)
        tenant.requests, tenant.size = tenant.requests + 1, tenant.size + size

        async def in_turn() -> Result:
            try:
                async with self._turns.place(run):
                    self.tenant(run)
                    return await work()
            finally:
                tenant.requests, tenant.size = tenant.requests - 1, tenant.size - size

        return in_turn()

    async def _call(self, method: Any, *arguments: Any) -> Any:
        try:
            return (await self._ranks.all(method, *arguments))[0]
        except Exception as error:
            if not self._ranks.in_step:
                self._ranks.loop.fail(RunError(f"The trainer has failed. What was saved is intact. {error}"))
            raise
