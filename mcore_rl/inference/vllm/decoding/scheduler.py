"""The scheduler's side. vLLM imports this module by the names of its classes.

Further passes are booked as accepted drafts are: their tokens count as computed and in flight, and a stop trims them.
"""

from dataclasses import replace
from typing import Any

from vllm.v1.core.sched import async_scheduler, scheduler

from mcore_rl.inference.vllm.environment import DECODE_STEPS

REQUESTS_PER_PASS = 8
"""A small batch costs the scheduler little, and its requests are the ones for which latency matters."""


class Scheduler(scheduler.Scheduler):
    latest_passes = 1

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        # Routes are asked for a pass at a time, and a pipeline's first stage learns its tokens from the scheduler.
        is_single = self.aux_output_connector or self.connector or self.parallel_config.pipeline_parallel_size > 1
        self._most = 1 if is_single else self.vllm_config.additional_config[DECODE_STEPS]
        self.num_lookahead_tokens += self._most - 1  # so the KV cache has room for every pass

    def schedule(self, *arguments: Any, **options: Any) -> Any:
        step = super().schedule(*arguments, **options)
        step.passes = self.latest_passes = self._passes(step)
        for name in step.num_scheduled_tokens if step.passes > 1 else ():
            request = self.requests[name]
            request.num_computed_tokens += step.passes - 1
            request.num_in_flight_tokens += step.passes - 1
            if self.scheduler_config.async_scheduling:
                request.num_output_placeholders += step.passes - 1
        return step

    def update_from_output(self, step: Any, output: Any) -> Any:
        if step.passes > 1:
            step = replace(step, num_scheduled_tokens=dict.fromkeys(step.num_scheduled_tokens, step.passes))
        return super().update_from_output(step, output)

    def _passes(self, step: Any) -> int:
        count = len(step.num_scheduled_tokens)
        only_decodes = step.total_num_scheduled_tokens == count and not step.scheduled_new_reqs
        if not only_decodes or step.num_spec_tokens_to_schedule or step.has_structured_output_requests:
            return 1
        if (most := min(self._most, count // REQUESTS_PER_PASS)) < 2:
            return 1
        return min(most, 1 + min(self._room(self.requests[name]) for name in step.num_scheduled_tokens))

    def _room(self, request: Any) -> int:
        """Returns how many passes may follow the one that has just been scheduled."""
        computed = request.num_computed_tokens
        if request.is_prefill_chunk or computed <= request.num_prompt_tokens:
            return 0
        room = self.max_model_len - 1 - computed
        if self.need_mamba_block_aligned_split:  # the prefix cache keeps a recurrent state where its block ends
            room = min(room, -computed % self.cache_config.mamba_block_size)
        return room


class AsyncScheduler(Scheduler, async_scheduler.AsyncScheduler):
    pass
