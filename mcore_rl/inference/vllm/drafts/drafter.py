"""The worker's side: at a depth of 0 vLLM still runs the head to fill its cache, which a useless head is spared."""

from typing import Any


class Drafter:
    def __init__(self, speculator: Any) -> None:
        self.rests, self._speculator, self._propose = False, speculator, speculator.propose
        speculator.propose = self.propose

    def propose(self, input_batch: Any, *arguments: Any, **options: Any) -> Any:
        if self.rests:
            return self._speculator.draft_tokens[: input_batch.num_reqs]  # at a depth of 0 the runner overwrites them
        return self._propose(input_batch, *arguments, **options)
