"""The activation of an MLP without a gate."""

import torch


def squared_relu(x: torch.Tensor, scale: torch.Tensor | None = None) -> torch.Tensor:
    """[..., C] from [..., C]. `scale`, [...], weighs each row, as a router does."""
    y = x.float().relu().square()
    return (y if scale is None else y * scale[..., None]).to(x.dtype)
