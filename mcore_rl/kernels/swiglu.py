"""The gated activation of an MLP."""

import torch
import torch.nn.functional as F

from mcore_rl.kernels.choice import tuned


def swiglu(gate_and_up: torch.Tensor, scale: torch.Tensor | None = None) -> torch.Tensor:
    """SiLU(gate) * up, [..., C] from [..., 2C]. `scale`, [...], weighs each row, as a router does."""
    if tuned(gate_and_up):
        from mcore_rl.kernels.triton.swiglu import Swiglu

        return Swiglu.apply(gate_and_up, scale)
    return reference(gate_and_up, scale)


def reference(gate_and_up: torch.Tensor, scale: torch.Tensor | None = None) -> torch.Tensor:
    gate, up = gate_and_up.float().chunk(2, dim=-1)
    y = F.silu(gate) * up
    return (y if scale is None else y * scale[..., None]).to(gate_and_up.dtype)
