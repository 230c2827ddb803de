"""Which implementation each operation takes."""

import os

import torch

from mcore_rl.bridges.architecture import Architecture
from mcore_rl.errors import UserError

FLASH_4_HEADS = {(64, 64), (128, 128), (192, 128), (256, 256)}
"""The widths of keys and values at which FlashAttention 4 has been tested on Hopper."""


def tuned(tensor: torch.Tensor) -> bool:
    return tensor.is_cuda and tensor.dtype == torch.bfloat16


def hopper(tensor: torch.Tensor) -> bool:
    return tuned(tensor) and torch.cuda.get_device_capability(tensor.device) == (9, 0)


def flash_4_applies(query: torch.Tensor, key: torch.Tensor, value: torch.Tensor) -> bool:
    return hopper(query) and (key.shape[-1], value.shape[-1]) in FLASH_4_HEADS


def flash_qla_applies(key_dim: int, value_dim: int) -> bool:
    """FlashQLA has kernels for heads of 128 on Hopper and Blackwell. It obeys fla's switch."""
    supported = torch.cuda.get_device_capability() in ((9, 0), (10, 0), (10, 3)) and key_dim == value_dim == 128
    return supported and os.environ.get("FLA_FLASH_QLA") != "0"


def check_device(backend: str, fp8: bool, device: torch.device) -> None:
    if backend == "te" and device.type != "cuda":
        raise UserError("model.backend=te needs a GPU. Use native: checkpoints are the same.")
    if fp8 and backend == "native" and (device.type != "cuda" or torch.cuda.get_device_capability(device) != (9, 0)):
        raise UserError("model.fp8 needs a Hopper GPU, or model.backend=te. Checkpoints are the same without it.")


def describe_kernels(
    model: Architecture, device: torch.device, dtype: torch.dtype, layout: str, fp8: bool = False
) -> str:
    if device.type != "cuda":
        return "Kernels: the torch references, as there is no GPU."
    if dtype != torch.bfloat16:
        return "Kernels: the slow torch references, as the tuned ones take bfloat16 only. Set model.dtype=bfloat16."
    chosen = {"attention": "variable-length flash attention" if layout == "packed" else "SDPA on padded batches"}
    on_hopper = torch.cuda.get_device_capability() == (9, 0)
    for size in sorted({model.at(layer).attention.head_dim for layer in range(len(model.mixers))}):
        if on_hopper and layout == "packed" and (size, model.mla.value_dim if model.mla else size) in FLASH_4_HEADS:
            chosen["attention"] = "FlashAttention 4"
        elif size > 256 or model.attention.sinks:
            chosen[f"heads of {size}"] = "SDPA"
    if model.attention.indexer:
        chosen["sparse attention"] = "Triton" + ", and FlashAttention 4 on short samples" * on_hopper
    if model.gdn:
        chosen["delta rule"] = "FlashQLA" if flash_qla_applies(model.gdn.key_dim, model.gdn.value_dim) else "fla"
    if model.kda:
        chosen["KDA"] = "fla"
    if model.mamba:
        chosen["Mamba-2"] = "Triton"
    if model.gdn or model.kda or model.mamba or model.short_conv:
        chosen["convolution"] = "Triton"
    if model.moe:
        chosen["experts"] = "grouped GEMMs"
    chosen["norms, gates and head"] = "Triton"
    if on_hopper:
        chosen["fused GEMMs"] = "QuACK"
    if fp8:
        chosen["linear layers"] = "FP8"
    return "Kernels: " + "; ".join(f"{operation}: {kernel}" for operation, kernel in chosen.items()) + "."
