"""The worker's side. vLLM's runner keeps each request's last token, so a further pass needs only the new lengths."""

from collections import deque
from collections.abc import Callable, Iterable, Sequence
from dataclasses import replace
from itertools import chain
from typing import Any

import numpy as np
import torch
from vllm.v1.core.sched.output import SchedulerOutput
from vllm.v1.outputs import AsyncModelRunnerOutput, LogprobsLists, SamplingMaskLists

IN_FLIGHT = 2
"""The runner hands a pass its inputs in pinned buffers, of which it has so many."""


class Passes:
    """It stands between vLLM's executor and the worker's two calls for a pass."""

    def __init__(self, execute: Callable[[Any], Any], sample: Callable[[Any], Any], on_gpu: bool) -> None:
        self._execute, self._sample, self._on_gpu = execute, sample, on_gpu
        self._ends: deque[torch.Event] = deque(maxlen=IN_FLIGHT)
        self._step: Any = None
        self._is_ahead = False

    def execute(self, step: Any) -> Any:
        if self._is_ahead and len(self._ends) == IN_FLIGHT:  # otherwise vLLM's own queue sees to the limit
            self._ends[0].synchronize()
        self._step = step
        return self._execute(step)

    def sample(self, grammar: Any) -> Any:
        first, passes = self._step, getattr(self._step, "passes", 1)
        outputs, self._is_ahead = [self._finish(grammar)], passes > 1
        if passes == 1:
            return outputs[0]
        for number in range(1, passes):
            self.execute(_further(first, number))
            outputs.append(self._finish(None))
        joined = _Joined(outputs)
        return joined if isinstance(outputs[0], AsyncModelRunnerOutput) else joined.get_output()

    def _finish(self, grammar: Any) -> Any:
        output = self._sample(grammar)
        if self._on_gpu:
            self._ends.append(end := torch.Event())
            end.record()
        return output


def _further(first: Any, number: int) -> Any:
    known = first.scheduled_cached_reqs
    step = SchedulerOutput.make_empty()
    step.num_scheduled_tokens, step.total_num_scheduled_tokens = first.num_scheduled_tokens, known.num_reqs
    step.scheduled_cached_reqs = replace(
        known,
        new_block_ids=[None] * known.num_reqs,
        num_computed_tokens=[count + number for count in known.num_computed_tokens],
        num_output_tokens=[count + number for count in known.num_output_tokens],
    )
    return step


class _Joined(AsyncModelRunnerOutput):
    def __init__(self, outputs: Sequence[Any]) -> None:
        self._outputs = outputs

    def get_kv_connector_output(self) -> None:
        """An engine with a connector has single passes."""

    def get_output(self) -> Any:
        outputs = [one.get_output() if isinstance(one, AsyncModelRunnerOutput) else one for one in self._outputs]
        first = outputs[0]
        assert all(one.req_ids == first.req_ids for one in outputs)
        tokens = np.hstack([one.sampled_token_ids for one in outputs])
        starts = list(range(0, tokens.size + 1, len(outputs)))
        logprobs = first.logprobs and LogprobsLists(*_by_request(one.logprobs[:3] for one in outputs), starts)
        masks = first.sampling_masks and SamplingMaskLists(*_supports([one.sampling_masks for one in outputs]), starts)
        return replace(first, sampled_token_ids=tokens.tolist(), logprobs=logprobs, sampling_masks=masks)


def _by_request(passes: Iterable[Sequence[np.ndarray]]) -> list[np.ndarray]:
    """Each pass has arrays with a row for each request. In the results, a request's rows lie together."""
    return [np.stack(own, 1).reshape(-1, *own[0].shape[1:]) for own in zip(*passes, strict=True)]


def _supports(masks: Sequence[Any]) -> tuple[np.ndarray, np.ndarray]:
    """Returns the ids that top-p or top-k kept, and where each token's begin."""
    split = (np.split(one.token_ids, one.offsets[1:-1]) for one in masks)
    kept = list(chain.from_iterable(zip(*split, strict=True)))
    return np.concatenate(kept), np.cumsum([0, *map(len, kept)])
