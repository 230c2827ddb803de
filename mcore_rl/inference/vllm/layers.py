"""Layers that vLLM would leave to torch.compile to fuse. With these, it can start without compiling."""

import torch
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.layernorm import GemmaRMSNorm

from mcore_rl.kernels.triton import norm


@CustomOp.register_oot(name="GemmaRMSNorm")
class ZeroCentredRmsNorm(GemmaRMSNorm):
    def forward_cuda(
        self, x: torch.Tensor, residual: torch.Tensor | None = None
    ) -> torch.Tensor | tuple[torch.Tensor, torch.Tensor]:
        if residual is None:
            return norm.forward(x, self.weight, None, self.variance_epsilon, True)
        return norm.of_sum(x, residual, self.weight, self.variance_epsilon)
