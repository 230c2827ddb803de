"""One vLLM engine: tokens in, tokens out."""

import asyncio
import fcntl
import os
import tempfile
from collections.abc import Sequence
from itertools import count
from multiprocessing import resource_tracker
from pathlib import Path
from typing import Any

import numpy as np

from mcore_rl.data.images import reopen
from mcore_rl.data.sample import ImageSpan
from mcore_rl.distributed.handle import ActorDied
from mcore_rl.distributed.placement import Slot
from mcore_rl.errors import UserError
from mcore_rl.inference.engine import Completion, EngineSpec, Sampling
from mcore_rl.inference.vllm.arguments import FIXED, decode_steps, engine_arguments, obstacle, renamed, write_folder
from mcore_rl.inference.vllm.environment import DECODE_STEPS, ENVIRONMENT, GATE, MEETING, OWNER
from mcore_rl.recipe import RolloutConfig
from mcore_rl.utils.processes import deaf_children, kill_descendants

TRANSFER = "mcore_rl"


class DraftCounter:
    """One of vLLM's statistics loggers."""

    counts = 0, 0

    def record(self, scheduler_stats: Any, *_: Any, **__: Any) -> None:
        if step := scheduler_stats and scheduler_stats.spec_decoding_stats:
            self.counts = self.counts[0] + step.num_accepted_tokens, self.counts[1] + step.num_draft_tokens

    def log(self, *_: Any) -> None:
        pass

    log_engine_initialized = record_sleep_state = log


class VllmEngine:
    """Meets the `Engine` protocol, which says what each method does."""

    def __init__(self, on_gpu: bool, followers: Sequence[Slot] = ()) -> None:
        self._asleep = False
        self._has_weights = asyncio.Event()
        self._folder = tempfile.TemporaryDirectory(prefix="mcore-rl-")
        os.environ |= ENVIRONMENT | os.environ | {OWNER: str(os.getpid()), MEETING: f"{self._folder.name}/store"}
        for name in ("PYTORCH_ALLOC_CONF", "PYTORCH_CUDA_ALLOC_CONF"):  # expandable segments break sleep mode
            os.environ.pop(name, None)
        if not on_gpu:
            from mcore_rl.patches import vllm_cpu

            vllm_cpu.apply()
        import vllm.v1.engine.async_llm  # noqa: F401

    @staticmethod
    def check_settings(config: RolloutConfig) -> None:
        if fixed := [name for name in FIXED if name in config.engine_args]:
            raise UserError(f"rollout.engine_args may not set {fixed[0]}: the sampler has to equal the trainer.")
        if config.temperature > 2:
            raise UserError(f"rollout.temperature is {config.temperature}, and vLLM takes at most 2.")

    async def prepare(self, spec: EngineSpec, seed: int) -> None:
        self._spec, self._gate = spec, Path(self._folder.name, "gate").open("w")  # noqa: SIM115
        fcntl.flock(self._gate, fcntl.LOCK_EX)
        os.environ |= {GATE: self._gate.name, DECODE_STEPS: str(decode_steps(spec))}
        os.environ["VLLM_USE_V2_MODEL_RUNNER"] = "0"  # our runner and patches build on the first
        self._booting = asyncio.create_task(asyncio.to_thread(self._boot, spec, seed))

    async def start(self) -> str | None:
        self._gate.close()
        await self._booting
        cause = obstacle(self._spec)
        if decode_steps(self._spec) > 1 and (unfit := (await self._llm.collective_rpc("unfit_backends"))[0]):
            cause = f"vLLM's {' and '.join(unfit)} attention"
        return cause and f"Multi-step decoding does not work with {cause}, so vLLM decodes a token at a time."

    def _boot(self, spec: EngineSpec, seed: int) -> None:
        from vllm import AsyncEngineArgs
        from vllm.config import WeightTransferConfig
        from vllm.v1.engine.async_llm import AsyncLLM

        write_folder(spec, folder := Path(self._folder.name, "model"))
        arguments = {"seed": seed} | engine_arguments(spec, folder)
        arguments["worker_cls"] = "mcore_rl.inference.vllm.worker.Worker"
        arguments["weight_transfer_config"] = WeightTransferConfig(TRANSFER)
        self._drafts, self._requests = DraftCounter(), count()
        self._tensors = {"shapes": spec.shapes, "renamed": renamed(spec)}
        loggers = [lambda *_: self._drafts] if spec.config.draft_tokens else None
        with deaf_children():  # starting it unblocks the signals, so that is done apart
            resource_tracker.ensure_running()
        with deaf_children():
            self._llm = AsyncLLM.from_engine_args(AsyncEngineArgs(**arguments), stat_loggers=loggers)

    async def generate(self, prompt: list[int], sampling: Sampling, images: Sequence[ImageSpan]) -> Completion:
        await self._has_weights.wait()
        from vllm import SamplingParams
        from vllm.sampling_params import RequestOutputKind

        parameters = SamplingParams(
            max_tokens=sampling.max_tokens,
            temperature=sampling.temperature,
            top_p=sampling.top_p,
            top_k=sampling.top_k,
            seed=sampling.seed,
            logit_bias=sampling.logit_bias,
            stop_token_ids=list(sampling.stop_tokens),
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
            raise ActorDied(f"it ended a request with {response.finish_reason!r}")
        logprobs = np.array(response.logprobs.logprobs, np.float32)[response.logprobs.start_indices]
        truncated = response.finish_reason == "length"
        tokens = np.array(response.token_ids, np.int64)
        return Completion(tokens, logprobs, truncated, output.num_cached_tokens or 0, response.routed_experts)

    async def take_drafts(self) -> tuple[int, int]:
        counts, self._drafts.counts = self._drafts.counts, (0, 0)
        return counts

    async def check(self) -> None:
        if self._llm.errored:
            raise ActorDied("its core process ended")

    async def sleep(self) -> None:
        self._has_weights.clear()
        await self._llm.sleep(level=2)
        self._asleep = True

    async def open_channel(self, opening: dict[str, Any]) -> None:
        from vllm.distributed.weight_transfer.base import WeightTransferInitRequest

        await self._llm.init_weight_transfer_engine(WeightTransferInitRequest(self._tensors | opening))

    async def begin_update(self) -> None:
        if self._asleep:
            await self._llm.wake_up(["weights"])
        else:
            # `clear_cache` would also clear the cache of processed images, whose two halves lie in two processes and
            # disagree if a request arrives meanwhile. Those images do not depend on the weights.
            await self._llm.pause_generation(mode="keep", clear_cache=False)
            if not await self._llm.reset_prefix_cache(reset_running_requests=True):
                raise RuntimeError("vLLM did not clear its prefix cache")
        await self._llm.start_weight_update()

    async def update(self, bucket: dict[str, Any]) -> None:
        from vllm.distributed.weight_transfer.base import WeightTransferUpdateRequest

        await self._llm.update_weights(WeightTransferUpdateRequest(bucket))

    async def finish_update(self) -> None:
        await self._llm.finish_weight_update()
        await self._llm.reset_encoder_cache()
        await (self._llm.wake_up(["kv_cache"]) if self._asleep else self._llm.resume_generation())
        self._asleep = False
        self._has_weights.set()

    async def close(self) -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # vLLM would report the end of its core as a failure
        os.dup2(2, 1)
        kill_descendants()  # they do not hear the SIGTERM of vLLM's own shutdown
        self._folder.cleanup()
