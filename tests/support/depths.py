"""A scheduler for vLLM that changes the drafts' depth at nearly every step."""

from itertools import cycle

from mcore_rl.inference.vllm.drafts.scheduler import Scheduler


class Restless(Scheduler):
    def __init__(self, *arguments, **options):
        super().__init__(*arguments, **options)
        self._chooser.is_timing = lambda requests: False
        depths = cycle([3, 3, 0, 3, 1, 0, 0, 1, 3])
        self._chooser.choose, self._chooser.note_verdict = lambda requests: next(depths), lambda *verdict: None
