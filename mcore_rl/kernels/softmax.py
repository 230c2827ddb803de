"""The two passes over a chunk of logits: its statistics, and its gradient. z is logits / temperature, in fp32."""

import torch

from mcore_rl.kernels.choice import tuned


def statistics(logits: torch.Tensor, targets: torch.Tensor, temperature: float) -> torch.Tensor:
    """[3, T] from logits [T, V]: logsumexp(z), the softmax's mean of z, and the target's z (0 if outside 0..V)."""
    if tuned(logits):
        from mcore_rl.kernels.triton import softmax

        return softmax.statistics(logits, targets, temperature)
    return statistics_reference(logits, targets, temperature)


def gradient(logits: torch.Tensor, targets: torch.Tensor, temperature: float, terms: torch.Tensor) -> torch.Tensor:
    """The loss's gradient by the logits, which it may overwrite.

    `terms`, [4, T], holds the whole vocabulary's logsumexp and entropy, and the loss's gradients by the target's
    log-probability and by the entropy.
    """
    if tuned(logits):
        from mcore_rl.kernels.triton import softmax

        return softmax.gradient(logits, targets, temperature, terms)
    return gradient_reference(logits, targets, temperature, terms)


def statistics_reference(logits: torch.Tensor, targets: torch.Tensor, temperature: float) -> torch.Tensor:
    z = logits.float() / temperature
    index, inside = _locate(targets, z)
    return torch.stack([z.logsumexp(-1), (z.softmax(-1) * z).sum(-1), (z.gather(1, index) * inside)[:, 0]])


def gradient_reference(
    logits: torch.Tensor, targets: torch.Tensor, temperature: float, terms: torch.Tensor
) -> torch.Tensor:
    normaliser, entropy, grad_logprob, grad_entropy = terms[..., None]
    logprobs = logits.float() / temperature - normaliser
    grad_z = -logprobs.exp() * (grad_logprob + grad_entropy * (logprobs + entropy))
    index, inside = _locate(targets, grad_z)
    return (grad_z.scatter_add_(1, index, grad_logprob * inside) / temperature).to(logits.dtype)


def _locate(targets: torch.Tensor, logits: torch.Tensor) -> tuple[torch.Tensor, torch.Tensor]:
    index = targets.clamp(0, logits.shape[1] - 1)
    return index[:, None], (index == targets)[:, None]
