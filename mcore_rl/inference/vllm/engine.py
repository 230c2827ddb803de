"""One vLLM engine: tokens in, tokens out."""

import asyncio
import os
import sys
from collections.abc import Awaitable, Sequence
from contextlib import aclosing
from dataclasses import asdict
from itertools import count
from typing import Any

import numpy as np

from mcore_rl.data.sample import ImageSpan, Support
from mcore_rl.distributed.network import serve_store
from mcore_rl.distributed.ray.handle import Actor, ActorDied
from mcore_rl.distributed.ray.placement import HOST, Slot
from mcore_rl.errors import UserError
from mcore_rl.inference.engine import SYNCED, Adapter, Completion, EngineSpec, Sampling, refuse_arguments
from mcore_rl.inference.layout import shards
from mcore_rl.inference.rope import Rotation
from mcore_rl.inference.stops import StopTexts
from mcore_rl.inference.transfer.buckets import SyncError, first_line
from mcore_rl.inference.transfer.channels import Endpoint, Rendezvous
from mcore_rl.inference.transfer.routes import Location
from mcore_rl.inference.vllm.arguments import EXPERT_PLACEMENT, FIXED, OFFLOAD, check_model, has_tower, renamed
from mcore_rl.inference.vllm.host import EngineNode, Follower, Span
from mcore_rl.inference.vllm.images import ImageInputs
from mcore_rl.inference.vllm.supports import SupportSwitch
from mcore_rl.recipe import RolloutConfig


class DraftCounter:
    """One of vLLM's statistics loggers."""

    counts = 0, 0

    def record(self, scheduler_stats: Any, *_: Any, **__: Any) -> None:
        if step := scheduler_stats and scheduler_stats.spec_decoding_stats:
            self.counts = self.counts[0] + step.num_accepted_tokens, self.counts[1] + step.num_draft_tokens

    def log(self, *_: Any) -> None:
        pass

    log_engine_initialized = record_sleep_state = log


class VllmEngine(EngineNode):
    """Meets the `Engine` protocol, which says what each method does."""

    def __init__(self, on_gpu: bool, followers: Sequence[Slot] = ()) -> None:
        self._followers = [Actor(slot, Follower, on_gpu) for slot in followers]  # Ray ends them with this process
        super().__init__(on_gpu, spans_nodes=bool(followers))
        self._asleep, self._has_weights = False, asyncio.Event()
        self._drafts, self._requests = DraftCounter(), count()
        self._watches: list[asyncio.Task[None]] = []

    @staticmethod
    def check_settings(config: RolloutConfig) -> None:
        refuse_arguments(config, FIXED)
        refuse_arguments(config, OFFLOAD, "vLLM cannot update offloaded weights in place")
        if config.expert_parallel:
            refuse_arguments(config, EXPERT_PLACEMENT, "rollout.expert_parallel places the experts")
        if config.temperature > 2:
            raise UserError(f"rollout.temperature is {config.temperature}, and vLLM takes at most 2.")

    @staticmethod
    def check_spec(spec: EngineSpec) -> None:
        check_model(spec)

    @staticmethod
    def installation_problems() -> list[str]:
        return []

    async def prepare(self, spec: EngineSpec, seed: int) -> None:
        self._spec, self._images, span = spec, ImageInputs(spec.source.config), None
        if self._followers:
            self._store = serve_store(os.environ[HOST])
            span = Span(1 + len(self._followers), 0, os.environ[HOST], self._store.port)
            for node, follower in enumerate(self._followers, 1):
                running = follower.remote.run(spec, seed, span._replace(node_rank=node))
                self._watches.append(asyncio.create_task(self._end_with(running)))
        self._begin_boot(spec, seed, span)

    async def start(self) -> None:
        self._gate.close()
        await asyncio.gather(self._booting, *(follower.remote.start() for follower in self._followers))
        await self._llm.collective_rpc("set_rotation", args=(Rotation.of(self._spec.source.model),))
        await self._expect(renamed(self._spec))
        if self._spec.source.ngram_tables:
            await self._llm.collective_rpc("read_ngram_tables", args=(str(self._spec.source.folder),))
        self._supports = SupportSwitch(self._llm, self._spec.returns_supports)

    async def generate(self, prompt: list[int], sampling: Sampling, images: Sequence[ImageSpan]) -> Completion:
        await self._has_weights.wait()
        async with self._supports.request(sampling) as bounded:
            return await self._generate(prompt, bounded, images)

    async def _generate(self, prompt: list[int], sampling: Sampling, images: Sequence[ImageSpan]) -> Completion:
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind, StructuredOutputsParams

        # An aborted request has neither routes nor supports.
        stop = None if self._spec.return_routes or sampling.wants_support else sampling.stop
        parameters = SamplingParams(
            max_tokens=sampling.max_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            min_p=sampling.min_p,
            presence_penalty=sampling.presence_penalty,
            seed=sampling.seed,
            logit_bias=sampling.logit_bias,
            structured_outputs=StructuredOutputsParams(**sampling.constraint) if sampling.constraint else None,
            stop_token_ids=list(sampling.stop_tokens),
            ignore_eos=True,  # the stop tokens are all in `sampling`
            detokenize=False,
            logprobs=0,
            prompt_logprobs=sampling.scores_prompt,
            flat_logprobs=True,
            output_kind=RequestOutputKind.CUMULATIVE if stop else RequestOutputKind.FINAL_ONLY,
        )
        adapter = SYNCED if self._spec.syncs_adapter else sampling.adapter
        for trusts_cache in (True, False):
            request = self._images.request(prompt, images, trusts_cache)
            try:
                output = await self._last_output(request, parameters, stop, adapter)
                break
            except Exception:
                await self.check()
                if not (images and trusts_cache):
                    raise
        (response,) = output.outputs
        if response.finish_reason not in ("stop", "length", None):
            raise ActorDied(f"it ended a request with {response.finish_reason!r}")
        logprobs = np.array(response.logprobs.logprobs, np.float32)[response.logprobs.start_indices]
        truncated = response.finish_reason != "stop"
        tokens = np.array(response.token_ids, np.int64)
        cached, constrained = output.num_cached_tokens or 0, len(tokens) if sampling.constraint else 0
        support = Support.of(response.sampling_mask.token_ids) if sampling.wants_support else None
        completion = Completion(
            tokens, logprobs, truncated, cached, response.routed_experts, None, constrained, support
        )
        if sampling.scores_prompt is not None:
            found, width = output.prompt_logprobs, 1 + sampling.scores_prompt
            ids, scores = np.array(found.token_ids, np.int32), np.array(found.logprobs, np.float32)
            completion.prompt_scores = ids.reshape(-1, width), scores.reshape(-1, width)
        return completion

    async def _last_output(
        self, request: dict[str, Any], parameters: Any, stop: StopTexts | None, adapter: Adapter | None
    ) -> Any:
        from vllm.lora.request import LoRARequest

        lora = adapter and LoRARequest(str(adapter.number), *adapter, is_3d_lora_weight=True)
        name = str(next(self._requests))
        async with aclosing(self._llm.generate(request, parameters, name, lora_request=lora)) as outputs:
            seen = 0
            async for output in outputs:
                if stop and stop.are_near(output.outputs[0].token_ids, seen):
                    break  # which aborts the request
                seen = len(output.outputs[0].token_ids)
        return output

    async def take_drafts(self) -> tuple[int, int]:
        counts, self._drafts.counts = self._drafts.counts, (0, 0)
        return counts

    async def check(self) -> None:
        if self._llm.errored:
            raise ActorDied("its core process ended")

    async def sleep(self) -> None:
        self._has_weights.clear()
        await self._llm.sleep(level=1 if self._spec.syncs_adapter else 2)
        self._asleep = True

    async def locate(self) -> list[Location]:
        return [Location(*fields) for fields in await self._llm.collective_rpc("locate")]

    async def open_channels(self, rendezvous: Rendezvous, ends: list[list[Endpoint]]) -> str | None:
        return next(filter(None, await self._llm.collective_rpc("open_channels", args=(rendezvous, ends))), None)

    async def begin_update(self) -> None:
        if self._asleep:
            await self._llm.wake_up(["weights"])
        else:
            # `clear_cache` would also clear the cache of processed images, whose two halves lie in two processes and
            # disagree if a request arrives meanwhile. Those images do not depend on the weights.
            await self._llm.pause_generation(mode="keep", clear_cache=False)
            if not await self._llm.reset_prefix_cache(reset_running_requests=True):
                raise RuntimeError("vLLM did not clear its prefix cache")

    async def update(self, files: tuple[str, str | None, str] | None = None) -> None:
        await self._take("take_update", files)

    async def update_adapter(self, shapes: dict[str, list[int]], rank: int, alpha: float) -> None:
        await self._take("take_adapter", shapes, rank, alpha, has_tower(self._spec))

    async def finish_update(self) -> None:
        await self._llm.reset_encoder_cache()
        await (self._llm.wake_up(["kv_cache"]) if self._asleep else self._llm.resume_generation())
        self._asleep = False
        self._has_weights.set()

    async def close(self) -> None:
        for watch in self._watches:
            watch.cancel()
        closed = [follower.remote.close() for follower in self._followers]
        await super().close()
        await asyncio.gather(*closed, return_exceptions=True)

    def _launch(self, arguments: Any) -> None:
        from vllm.v1.engine.async_llm import AsyncLLM

        loggers = [lambda *_: self._drafts] if self._spec.config.draft_tokens else None
        self._llm = AsyncLLM.from_engine_args(arguments, stat_loggers=loggers)

    async def _take(self, method: str, *arguments: Any) -> None:
        for failure in filter(None, await self._llm.collective_rpc(method, args=arguments)):
            raise SyncError(failure)

    async def _expect(self, names: dict[str, str]) -> None:
        """Tells each rank the tensors that an update has to bring it, and vLLM's `names` for them."""
        held = [asdict(shard) for shard in shards(self._spec.config, self._spec.source.model)]
        await self._llm.collective_rpc("expect", args=(held, self._spec.shapes, names))

    async def _end_with(self, follower: Awaitable[None]) -> None:
        """vLLM does not watch its ranks on other nodes, and would wait for a dead one."""
        try:
            await follower
            cause = "one of its ranks ended"
        except Exception as error:
            cause = first_line(error)
        print(f"The engine has lost a node: {cause}", file=sys.stderr, flush=True)
        os._exit(1)
