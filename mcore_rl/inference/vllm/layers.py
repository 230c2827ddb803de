"""Our kernels in vLLM. With the norm, which it would leave to torch.compile to fuse, it starts without compiling."""

from functools import partial
from typing import Any

import torch
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.model_executor.layers.linear import UnquantizedLinearMethod
from vllm.v1.worker.gpu.sample import logprob

from mcore_rl.kernels.triton import norm
from mcore_rl.kernels.triton.adapted_linear import MOST_RANK, MOST_ROWS, AdaptedLinear
from mcore_rl.kernels.triton.sampled import sampled_logprobs


@CustomOp.register_oot(name="GemmaRMSNorm")
class ZeroCentredRmsNorm(GemmaRMSNorm):
    def forward_cuda(
        self, x: torch.Tensor, residual: torch.Tensor | None = None
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        if residual is None:
            return norm.forward(x, self.weight, None, self.variance_epsilon, True)
        return norm.of_sum(x, residual, self.weight, self.variance_epsilon)


def use_our_logprobs() -> None:
    """vLLM gives a row of logits to one program, which takes 4% of a decode step of the 4B."""
    usual = logprob.compute_token_logprobs

    def compute(logits: torch.Tensor, tokens: torch.Tensor) -> torch.Tensor:
        return (sampled_logprobs if tokens.shape[1] == 1 else usual)(logits, tokens)

    logprob.compute_token_logprobs = compute


def use_our_adapters(model: torch.nn.Module) -> None:
    """vLLM gives a layer's adapter five kernels, which in a decode step find no room beside the layer's GEMM."""
    for layer in model.modules():
        if isinstance(layer, BaseLinearLayerWithLoRA) and _is_plain(layer):
            a, b = ([one[:, 0] for one in stacks] for stacks in (layer.lora_a_stacked, layer.lora_b_stacked))
            layer.apply = partial(_apply, layer, AdaptedLinear(a, b), layer.apply)


def _is_plain(layer: Any) -> bool:
    base, config, b = layer.base_layer, layer.lora_config, layer.lora_b_stacked
    return (
        type(base.quant_method) is UnquantizedLinearMethod
        and type(base).__module__ == UnquantizedLinearMethod.__module__  # a subclass may compute otherwise
        and base.weight.dtype == b[0].dtype
        and len(base.weight) == sum(one.shape[2] for one in b)
        and config.max_lora_rank <= MOST_RANK
        and not config.fully_sharded_loras
    )


def _apply(layer: Any, ours: AdaptedLinear, usual: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> Any:
    batch = layer.punica_wrapper.token_mapping_meta
    if bias is not None or x.dim() > 2 or not 0 < len(x) <= MOST_ROWS or batch.no_lora_flag_cpu:
        return usual(x, bias)
    return ours(x.contiguous(), layer.base_layer.weight, batch.token_lora_mapping)
