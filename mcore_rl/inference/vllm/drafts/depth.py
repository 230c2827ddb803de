"""How many tokens to draft in the next decode step. It only measures, so it suits any model and any card."""

from bisect import bisect_left
from collections import Counter, defaultdict, deque
from statistics import median

from mcore_rl.inference.layout import graph_sizes

MOST_ROWS = 1024
"""The most tokens that one step verifies. Their logits take memory, and beyond this the GEMMs have no time to spare."""
SPARE_SEQUENCES = 2
"""vLLM has a depth's CUDA graphs up to the largest batch that its schedule gives that depth, so each needs its own."""
MEMORY = 2048
"""The drafts over which an acceptance is averaged."""
USELESS, EVIDENCE = 0.3, 512
"""Below this acceptance, over so many drafts, the head does not pay for keeping its own cache."""
TIMINGS, RETRY_EVERY = 3, 100


def largest_batches(most: int, sequences: int) -> dict[int, int]:
    """Returns each depth, the deepest first, with the most requests that it is used for."""
    depths = sorted({most, 1, 0}, reverse=True)
    return {
        depth: min(sequences + place, MOST_ROWS // (1 + depth)) if depth else sequences + SPARE_SEQUENCES
        for place, depth in enumerate(depths)
    }


class DepthChooser:
    """Takes the depth with the most tokens a second: the tokens of a step, by acceptance, over the time of one."""

    def __init__(self, most: int, sequences: int) -> None:
        self._limits, self._sizes = largest_batches(most, sequences), graph_sizes(sequences)
        self._seconds: dict[tuple[int, int], deque[float]] = defaultdict(lambda: deque(maxlen=TIMINGS))
        self._steps = Counter[int]()
        self.forget_acceptance()

    def forget_acceptance(self) -> None:
        """For new weights. Each place starts as if its one draft had been accepted, so that it is tried."""
        most = max(self._limits)
        self._drafted, self._accepted, self.gave_up = [1.0] * most, [1.0] * most, False

    def note_verdict(self, drafted: int, accepted: int) -> None:
        for place in range(drafted):
            self._drafted[place] += 1 - self._drafted[place] / MEMORY
            self._accepted[place] += (place < accepted) - self._accepted[place] / MEMORY
        self.gave_up |= self._drafted[0] > EVIDENCE and self._accepted[0] < USELESS * self._drafted[0]

    def note_step(self, requests: int, depth: int, seconds: float) -> None:
        self._seconds[self._graph(requests), depth].append(seconds)

    def is_timing(self, requests: int) -> bool:
        """Whether a depth has yet to be timed for such a batch."""
        return not self.gave_up and bool(self._untimed(requests))

    def choose(self, requests: int) -> int:
        if self.gave_up:
            return 0
        graph = self._graph(requests)
        depths = self._depths(requests)
        self._steps[graph] += 1
        if untimed := self._untimed(requests):
            return untimed[0]
        retry, since = divmod(self._steps[graph], RETRY_EVERY)
        if not since:  # times change with the contexts' lengths, and only a deep step shows the later acceptances
            return depths[retry % len(depths)]
        return max(depths, key=lambda depth: self._tokens(depth) / median(self._seconds[graph, depth]))

    def _depths(self, requests: int) -> list[int]:
        return [depth for depth, limit in self._limits.items() if requests <= limit]

    def _untimed(self, requests: int) -> list[int]:
        return [depth for depth in self._depths(requests) if len(self._seconds[self._graph(requests), depth]) < TIMINGS]

    def _graph(self, requests: int) -> int:
        """Batches that are padded to one CUDA graph take about equally long."""
        return bisect_left(self._sizes, requests)

    def _tokens(self, depth: int) -> float:
        return 1 + sum(self._accepted[place] / self._drafted[place] for place in range(depth))
