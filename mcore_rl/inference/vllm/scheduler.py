"""vLLM's scheduler, for a runner that answers one scheduled token with several. vLLM imports it by name."""

import os
from typing import Any

from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.core.sched.scheduler import Scheduler
from vllm.v1.core.sched.utils import check_stop
from vllm.v1.outputs import ModelRunnerOutput
from vllm.v1.request import Request

from mcore_rl.inference.vllm.environment import DECODE_STEPS


class MultiStepScheduler(Scheduler):
    max_num_running_reqs: int

    def __init__(self, *arguments: Any, **options: Any) -> None:
        super().__init__(*arguments, **options)
        self.num_lookahead_tokens = int(os.environ[DECODE_STEPS]) - 1  # so the KV cache has room for every step
        self._decode_next = False

    def schedule(self, *arguments: Any, **options: Any) -> SchedulerOutput:
        """A batch with a prefill advances by one token only, and a trickle of new requests would make every batch such.

        So after a light prefill, new requests wait for one batch that only decodes.
        """
        seats = self.max_num_running_reqs
        if self._decode_next and self.running and not any(request.is_prefill_chunk for request in self.running):
            self.max_num_running_reqs = len(self.running)
        output = super().schedule(*arguments, **options)
        self.max_num_running_reqs = seats
        prefilled = output.total_num_scheduled_tokens - len(output.num_scheduled_tokens)
        self._decode_next = (
            bool(prefilled or output.scheduled_new_reqs) and prefilled < self.max_num_scheduled_tokens / 2
        )
        return output

    def update_from_output(self, scheduled: SchedulerOutput, output: ModelRunnerOutput) -> Any:
        """Books the further steps as if they had been scheduled."""
        for name, tokens in zip(output.req_ids, output.sampled_token_ids, strict=True):
            if len(tokens) > 1:
                scheduled.num_scheduled_tokens[name] = len(tokens)
                if request := self.requests.get(name):  # unless it was aborted meanwhile
                    request.num_computed_tokens += len(tokens) - 1
        return super().update_from_output(scheduled, output)

    def _update_request_with_output(self, request: Request, tokens: list[int]) -> tuple[list[int], bool]:
        """Looks at the last token only: the runner has ended the list at any stop."""
        request.append_output_token_ids(tokens)
        return tokens, check_stop(request, self.max_model_len)
