"""Draws one token from each row of logits, by inverting the cumulative distribution at a given uniform number.

N rows, V tokens in the vocabulary.
"""

import torch


def sample(logits: torch.Tensor, temperature: torch.Tensor, uniform: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    """Returns the tokens [N] and their log-probabilities [N] under softmax(logits / temperature).

    `uniform` is fp64, in [0, 1): fp32 could not reach tokens rarer than 1 in 16 million. A row whose temperature is 0
    takes its largest logit, and is scored at temperature 1. A NaN among a row's logits makes its score NaN.
    """
    if logits.is_cuda:
        from mcore_rl.kernels.triton import sampling

        return sampling.sample(logits, temperature, uniform)
    return sample_reference(logits, temperature, uniform)


def sample_reference(
    logits: torch.Tensor, temperature: torch.Tensor, uniform: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    greedy = temperature == 0
    logprobs = (logits.float() / temperature.masked_fill(greedy, 1)[:, None]).log_softmax(-1)
    cumulative = logprobs.double().exp().cumsum(-1)
    drawn = torch.searchsorted(cumulative, uniform[:, None] * cumulative[:, -1:], right=True)[:, 0]
    tokens = torch.where(greedy, logits.argmax(-1), drawn.clamp(max=logits.shape[1] - 1))
    return tokens.int(), logprobs.gather(1, tokens[:, None])[:, 0]
