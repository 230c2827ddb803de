"""The steps between latent attention's projections and the attention itself. A head's last channels are shared."""

import torch

from mcore_rl.kernels.choice import tuned


def rotate_tail(x: torch.Tensor, cos: torch.Tensor, sin: torch.Tensor, interleaved: bool) -> torch.Tensor:
    """Turns the last 2 R channels of x [T, H, D] by the tables [T, R]. It may overwrite x, and later its gradient."""
    if not (pairs := cos.shape[-1]):
        return x
    if tuned(x):
        from mcore_rl.kernels.triton.latent import RotateTail

        return RotateTail.apply(x, cos, sin, interleaved)
    still, tail = x.float().split([x.shape[-1] - 2 * pairs, 2 * pairs], dim=-1)
    axis, cos, sin = -1 if interleaved else -2, cos[:, None], sin[:, None]
    first, second = tail.unflatten(-1, (pairs, 2) if interleaved else (2, pairs)).unbind(axis)
    turned = torch.stack([first * cos - second * sin, second * cos + first * sin], axis)
    return torch.cat([still, turned.flatten(-2)], dim=-1).to(x.dtype)


def keys_and_values(expanded: torch.Tensor, shared: torch.Tensor, own: int) -> tuple[torch.Tensor, torch.Tensor]:
    """A key is the first `own` channels of `expanded` [T, H, D] and then `shared` [T, 1, S]. The rest is the value."""
    if tuned(expanded):
        from mcore_rl.kernels.triton.latent import KeysAndValues

        return KeysAndValues.apply(expanded, shared, own)
    return torch.cat([expanded[..., :own], shared.expand(-1, expanded.shape[1], -1)], dim=-1), expanded[..., own:]
