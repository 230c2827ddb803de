"""Matrix products that torch's modules do not offer."""

import torch
import torch.nn.functional as F

from mcore_rl.kernels.choice import tuned


def accumulate_product(total: torch.Tensor, left: torch.Tensor, right: torch.Tensor) -> None:
    """total += left @ right, for an fp32 total, with no rounding to bf16 in between."""
    if tuned(left):
        torch.addmm(total, left, right, out_dtype=torch.float32, out=total)
    else:
        total.addmm_(left.float(), right.float())


def grouped_linear(x: torch.Tensor, weight: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    """Each expert's weight, of [E, out, in], applied to its `counts[e]` consecutive rows of x [T, in]."""
    if tuned(x) and len(x):
        ends = counts.to(x.device, non_blocking=True).cumsum(0, dtype=torch.int32)
        return F.grouped_mm(x, weight.mT, offs=ends)
    return grouped_reference(x, weight, counts)


def grouped_reference(x: torch.Tensor, weight: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
    return torch.cat([F.linear(rows, one) for rows, one in zip(x.split(counts.tolist()), weight, strict=True)])
