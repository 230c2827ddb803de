"""Several decode steps of one batch, with the next inputs and the stops worked out on the device.

N requests, K steps, S the most stop tokens of a request, V tokens in the vocabulary.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass

import torch
from torch import Tensor


@dataclass
class DecodeInputs:
    """Views of the buffers that the model, or its CUDA graph, reads. They are changed in place between steps."""

    feed: Callable[[Tensor], object]
    """Writes the next tokens [N], or their embeddings."""
    counters: list[Tensor]
    """[..., N] each: positions and context lengths, which grow by one with every token."""
    slots: list[tuple[Tensor, Tensor]]
    """For each group of attention layers: where this step [N], and all steps [K, N], write keys and values."""
    states: list[Tensor]
    """For each group of recurrent layers: the block [N] that holds each request's state."""

    def advance(self, step: int, tokens: Tensor, live: Tensor) -> None:
        """A request that has ended keeps its row, but writes nothing: vLLM skips slot -1 and state block 0."""
        self.feed(tokens)
        for counter in self.counters:
            counter += live
        for current, planned in self.slots:
            current.copy_(torch.where(live, planned[step], -1))
        for blocks in self.states:
            blocks *= live


def distinct(tensors: Iterable[Tensor]) -> list[Tensor]:
    """Layers share their buffers, each of which must advance only once."""
    return list({tensor.data_ptr(): tensor for tensor in tensors}.values())


def decode(
    logits: Tensor,
    forward: Callable[[], Tensor],
    sample: Callable[[Tensor, int], tuple[Tensor, Tensor]],
    inputs: DecodeInputs,
    allowed: Tensor,
    stops: Tensor,
) -> tuple[Tensor, Tensor]:
    """Goes on from the first step's `logits` [N, V]. Returns tokens, -1 past a request's end, and log-probabilities.

    Both are [N, at most K], on the host. `allowed` [K, N] says which steps a request has room for, and `stops` is
    [N, S], padded with -1.
    """
    # Without CUDA graphs these are views of vLLM's block table, which has to come out unchanged.
    state_blocks = [blocks.clone() for blocks in inputs.states]
    live, census = allowed[0], _Census(allowed)
    sampled = [sample(logits, 0)]
    for step in range(1, len(allowed)):
        tokens = sampled[-1][0]
        live = live & allowed[step] & (tokens[:, None] != stops).all(1)
        if census.half_have_ended(step, live):
            break
        inputs.advance(step, tokens, live)
        sampled.append(sample(forward(), step))
    for blocks, original in zip(inputs.states, state_blocks, strict=True):
        blocks.copy_(original)
    tokens, logprobs = (torch.stack(column, 1).cpu() for column in zip(*sampled, strict=True))
    return tokens.masked_fill(~census.live[: len(sampled)].T, -1), logprobs


class _Census:
    """Tells the host which requests are live. It looks one step back, so the GPU always has a step to work on."""

    def __init__(self, allowed: Tensor) -> None:
        self.live = torch.ones(allowed.shape, dtype=torch.bool, device="cpu", pin_memory=allowed.is_cuda)
        self._copied = [torch.cuda.Event() for _ in allowed] if allowed.is_cuda else None

    def half_have_ended(self, step: int, live: Tensor) -> bool:
        """By then a smaller batch repays the scheduler's time."""
        self.live[step].copy_(live, non_blocking=True)
        if self._copied:
            self._copied[step].record()
            self._copied[step - 1].synchronize()
        return 2 * int(self.live[step - 1].numpy().sum()) <= len(live)
