"""Our kernel for the linear layers of vLLM's dense models, in the decode steps that have few tokens."""

from functools import partial
from typing import Any

import torch
from vllm.model_executor.layers.activation import SiluAndMul
from vllm.model_executor.layers.linear import LinearBase, UnquantizedLinearMethod

from mcore_rl.kernels.triton.few_rows import Tiling, product

SMALLEST = 1 << 20
AHEAD = 6 << 20
"""The values of the next weight that a product has the cache fetch."""
MOST_ROWS = 64


def tiling_of(rows: int, width: int, depth: int, gated: bool) -> Tiling | None:
    if rows > MOST_ROWS or width % 64 or depth % 512:
        return None
    return Tiling(64, 128, 4, 1 if gated or width > 6000 else 4)


class Product:
    def __init__(self, layer: Any, following: Any) -> None:
        self._layer, self._following = layer, following
        self._arrived = torch.zeros(len(layer.weight) // 16, dtype=torch.int32, device=layer.weight.device)

    def __call__(self, x: torch.Tensor, gated: bool = False) -> torch.Tensor | None:
        """Outside a CUDA graph, Triton's launch would cost more than the kernel gains."""
        weight = self._layer.weight
        if not (x.dim() == 2 and x.is_contiguous() and torch.cuda.is_current_stream_capturing()):
            return None
        if not (tiling := tiling_of(len(x), len(weight) // (1 + gated), weight.shape[1], gated)):
            return None
        return product(x, weight, tiling, self._arrived, self._following.weight.view(-1)[:AHEAD], gated)


def _linear(own: Product, usual: Any, layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
    return usual(layer, x, bias) if (y := own(x)) is None else y


def _mlp(own: Product, usual: Any, mlp: Any, x: torch.Tensor) -> torch.Tensor:
    return usual(x) if (activated := own(x, gated=True)) is None else mlp.down_proj(activated)[0]


def take_over(model: torch.nn.Module) -> None:
    """Layers are defined in the order in which they run."""
    layers: list[Any] = [
        layer
        for name, layer in model.named_modules()
        if isinstance(layer, LinearBase) and type(layer.quant_method) is UnquantizedLinearMethod
        if layer.bias is None and layer.weight.numel() >= SMALLEST and "visual" not in name
    ]
    products = {
        layer: Product(layer, following) for layer, following in zip(layers, layers[1:] + layers[:1], strict=True)
    }
    for layer, own in products.items():
        layer.quant_method.apply = partial(_linear, own, layer.quant_method.apply)
    for mlp in model.modules():
        if type(getattr(mlp, "act_fn", None)) is SiluAndMul and (
            first := products.get(getattr(mlp, "gate_up_proj", None))
        ):
            mlp.forward = partial(_mlp, first, mlp.forward, mlp)
