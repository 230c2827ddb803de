"""vLLM's scheduler with our choice of depth. vLLM imports this module by the name of `Scheduler`."""

import time
from typing import Any

from mcore_rl.inference.vllm.decoding.scheduler import AsyncScheduler
from mcore_rl.inference.vllm.drafts.depth import DepthChooser


class Scheduler(AsyncScheduler):
    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self._chooser, self._last_output = DepthChooser(self.num_spec_tokens, self.max_num_active_reqs), 0.0

    def _update_after_schedule(self, scheduler_output: Any) -> None:
        if requests := len(scheduler_output.num_scheduled_tokens):
            scheduler_output.num_spec_tokens_to_schedule = self._chooser.choose(requests)
        scheduler_output.drafter_rests = self._chooser.gave_up
        super()._update_after_schedule(scheduler_output)

    def _passes(self, step: Any) -> int:
        """A step that goes without drafts only to be timed is not worth repeating."""
        return 1 if self._chooser.is_timing(len(step.num_scheduled_tokens)) else super()._passes(step)

    def update_from_output(self, scheduler_output: Any, model_runner_output: Any) -> Any:
        """Steps are queued behind each other, so the time between two outputs is that of the second step.

        An output also waits until the next step's passes are launched, so it counts only if that has as many.
        """
        before, self._last_output = self._last_output, time.perf_counter()
        requests, drafts = len(scheduler_output.num_scheduled_tokens), scheduler_output.scheduled_spec_decode_tokens
        depth = max(map(len, drafts.values()), default=0)
        is_uniform = requests and scheduler_output.total_num_scheduled_tokens == requests * (1 + depth)
        if is_uniform and scheduler_output.passes == self.latest_passes:
            self._chooser.note_step(requests, depth, (self._last_output - before) / scheduler_output.passes)
        return super().update_from_output(scheduler_output, model_runner_output)

    def make_spec_decoding_stats(self, stats: Any, num_draft_tokens: int, num_accepted_tokens: int, **more: int) -> Any:
        self._chooser.note_verdict(num_draft_tokens, num_accepted_tokens)
        return super().make_spec_decoding_stats(stats, num_draft_tokens, num_accepted_tokens, **more)

    def reset_prefix_cache(self, *arguments: Any, **options: Any) -> bool:
        """Every weight sync comes through here, and then the head's cache is built again too."""
        self._chooser.forget_acceptance()
        return super().reset_prefix_cache(*arguments, **options)
