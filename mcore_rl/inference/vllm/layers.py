"""Our kernels in vLLM. With the norm, which it would leave to torch.compile to fuse, it starts without compiling."""

from typing import Any

import torch
from vllm.lora.layers.base_linear import BaseLinearLayerWithLoRA
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.utils.multi_stream_utils import maybe_execute_in_parallel
from vllm.v1.worker.gpu.sample import logprob

from mcore_rl.kernels.triton import adapters, norm
from mcore_rl.kernels.triton.sampled import sampled_logprobs

FEW_TOKENS, RANKS = 256, (16, 32, 64)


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


def use_our_adapters() -> None:
    """After a layer's GEMM, vLLM still has two slow kernels to run, where we have one quick one."""

    def apply(layer: Any, x: torch.Tensor, bias: torch.Tensor | None = None) -> torch.Tensor:
        a, b = layer.lora_a_stacked, layer.lora_b_stacked
        if x.ndim != 2 or x.stride(1) != 1 or len(x) > FEW_TOKENS or a[0].shape[2] not in RANKS:
            return layer._apply_sync(x, bias)
        slots, low = layer.punica_wrapper.token_mapping_meta.token_lora_mapping, adapters.room_for(x, a)
        y, _ = maybe_execute_in_parallel(
            lambda: layer._get_quant_method().apply(layer.base_layer, x, bias),
            lambda: adapters.narrow(x, a, slots, low),
            *layer._events,
            layer._lora_stream,
        )
        adapters.widen(low, b, slots, y)
        return y

    BaseLinearLayerWithLoRA._apply_async_impl = apply
