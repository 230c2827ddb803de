"""Which implementation each operation takes."""

import os

import torch

from mcore_rl.bridges.architecture import Architecture


def tuned(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and tensor.dtype == torch.bfloat16


def flash_qla_applies(key_dim: int, value_dim: int) -> bool:
    """FlashQLA has kernels for heads of 128 on Hopper and Blackwell. It obeys fla's switch."""
    supported = torch.cuda.get_device_capability() in ((9, 0), (10, 0)) and key_dim == value_dim == 128
    return supported and os.environ.get("FLA_FLASH_QLA") != "0"


def describe_kernels(model: Architecture, device: torch.device, dtype: torch.dtype, layout: str) -> str:
    if device.type != "cuda":
        return "Kernels: the torch references, as there is no GPU."
    if dtype != torch.bfloat16:
        return "Kernels: the slow torch references, as the tuned ones take bfloat16 only. Set model.dtype=bfloat16."
    chosen = {"attention": "variable-length flash attention" if layout == "packed" else "SDPA on padded batches"}
    if model.gdn:
        chosen["delta rule"] = "FlashQLA" if flash_qla_applies(model.gdn.key_dim, model.gdn.value_dim) else "fla"
        chosen["convolution"] = "Triton"
    if model.moe:
        chosen["experts"] = "grouped matrix products"
    chosen["norms, gates and head"] = "Triton"
    return "Kernels: " + "; ".join(f"{operation}: {kernel}" for operation, kernel in chosen.items()) + "."
