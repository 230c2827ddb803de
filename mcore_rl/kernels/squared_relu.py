"""The activation of an MLP without a gate."""

import torch

from mcore_rl.kernels.choice import tuned


def squared_relu(x: torch.Tensor, scale: torch.Tensor | None = None) -> torch.Tensor:
    """[..., C] from [..., C]. `scale`, [...], weighs each row, as a router does."""
    if tuned(x):
        from mcore_rl.kernels.triton.squared_relu import SquaredRelu

        return SquaredRelu.apply(x, scale)
    y = x.float().relu().square()
    return (y if scale is None else y * scale[..., None]).to(x.dtype)
