"""One vLLM engine, as a Ray actor: tokens in, tokens out."""

import asyncio
import os
import tempfile
from collections.abc import Sequence
from dataclasses import dataclass
from itertools import count
from typing import Any

import numpy as np

from mcore_rl.data.images import reopen
from mcore_rl.data.sample import Picture

TRANSFER, OWNER, MEETING = "mcore_rl", "MCORE_RL_ENGINE_PID", "MCORE_RL_ENGINE_STORE"
ENVIRONMENT = {
    "VLLM_NO_USAGE_STATS": "1",
    "VLLM_HOST_IP": "127.0.0.1",
    "VLLM_LOGGING_LEVEL": "ERROR",
    "VLLM_WORKER_MULTIPROC_METHOD": "spawn",
    # These would compile C++ or CUDA code that is never needed.
    "VLLM_USE_FLASHINFER_SAMPLER": "0",
    "VLLM_USE_DEEP_GEMM": "0",
    "HUMMING_DISABLE_PARALLEL_BUILD": "1",
}
"""Defaults: what the user has set stays."""


class EngineDied(Exception):
    pass


@dataclass
class Completion:
    tokens: np.ndarray
    logprobs: np.ndarray
    truncated: bool
    cached_tokens: int
    routes: np.ndarray | None
    """[prompt and response but for the last token, layers, top k], if asked for."""


class DraftCounter:
    """One of vLLM's statistics loggers."""

    counts = 0, 0

    def record(self, scheduler_stats: Any, *_: Any, **__: Any) -> None:
        if step := scheduler_stats and scheduler_stats.spec_decoding_stats:
            self.counts = self.counts[0] + step.num_accepted_tokens, self.counts[1] + step.num_draft_tokens

    def log(self, *_: Any) -> None:
        pass

    log_engine_initialized = record_sleep_state = log


class Engine:
    def __init__(self, on_gpu: bool) -> None:
        """Does the slow imports, which overlap the trainer's start."""
        self._has_weights = asyncio.Event()
        self._folder = tempfile.TemporaryDirectory(prefix="mcore-rl-")
        os.environ |= ENVIRONMENT | os.environ | {OWNER: str(os.getpid()), MEETING: f"{self._folder.name}/store"}
        for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):  # expandable segments break sleep mode
            os.environ.pop(name, None)
        if not on_gpu:
            from mcore_rl.patches import vllm_cpu

            vllm_cpu.apply()
        import vllm.v1.engine.async_llm  # noqa: F401

    async def start(self, arguments: dict[str, Any]) -> None:
        from vllm import AsyncEngineArgs
        from vllm.config import WeightTransferConfig
        from vllm.v1.engine.async_llm import AsyncLLM

        ours = {
            "worker_cls": "mcore_rl.rollout.worker.Worker",
            "weight_transfer_config": WeightTransferConfig(TRANSFER),
        }
        self._drafts = DraftCounter()
        loggers = [lambda *_: self._drafts] if "speculative_config" in arguments else None
        self._llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments, **ours), stat_loggers=loggers)
        self._requests = count()

    async def generate(self, prompt: list[int], sampling: dict[str, Any], images: Sequence[Picture]) -> Completion:
        await self._has_weights.wait()
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        parameters = SamplingParams(
            **sampling,
            ignore_eos=True,  # the stop tokens are all in `sampling`
            detokenize=False,
            logprobs=0,
            flat_logprobs=True,
            output_kind=RequestOutputKind.FINAL_ONLY,
        )
        request: dict[str, Any] = {"prompt_token_ids": prompt}
        if images:
            request["multi_modal_data"] = {"image": [reopen(image) for image in images]}
        try:
            outputs = self._llm.generate(request, parameters, str(next(self._requests)))
            (output,) = [output async for output in outputs]
        except Exception:
            await self.check()
            raise
        (response,) = output.outputs
        if response.finish_reason not in ("stop", "length"):
            raise EngineDied(f"it ended a request with {response.finish_reason!r}")
        logprobs = np.array(response.logprobs.logprobs, np.float32)[response.logprobs.start_indices]
        truncated = response.finish_reason == "length"
        tokens = np.array(response.token_ids, np.int64)
        return Completion(tokens, logprobs, truncated, output.num_cached_tokens or 0, response.routed_experts)

    async def take_drafts(self) -> tuple[int, int]:
        """The tokens accepted and drafted since the last call."""
        counts, self._drafts.counts = self._drafts.counts, (0, 0)
        return counts

    async def check(self) -> None:
        if self._llm.errored:
            raise EngineDied("its core process ended")

    async def sleep(self) -> None:
        self._has_weights.clear()
        await self._llm.sleep(level=2)

    async def open_channel(self, opening: dict[str, Any]) -> None:
        from vllm.distributed.weight_transfer.base import WeightTransferInitRequest

        await self._llm.init_weight_transfer_engine(WeightTransferInitRequest(opening))

    async def begin_update(self, asleep: bool) -> None:
        """Requests in progress wait. Their caches are dropped, and computed again with the new weights."""
        if asleep:
            await self._llm.wake_up(["weights"])
        else:
            await self._llm.pause_generation(mode="keep", clear_cache=True)
        await self._llm.start_weight_update()

    async def update(self, bucket: dict[str, Any]) -> None:
        from vllm.distributed.weight_transfer.base import WeightTransferUpdateRequest

        await self._llm.update_weights(WeightTransferUpdateRequest(bucket))

    async def finish_update(self, asleep: bool) -> None:
        await self._llm.finish_weight_update()
        await self._llm.reset_encoder_cache()
        await (self._llm.wake_up(["kv_cache"]) if asleep else self._llm.resume_generation())
        self._has_weights.set()

    async def close(self) -> None:
        if hasattr(self, "_llm"):
            self._llm.shutdown()
        self._folder.cleanup()
