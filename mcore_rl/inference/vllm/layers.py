"""Our kernels in vLLM. With the norm, which it would leave to torch.compile to fuse, it starts without compiling."""

import torch
from vllm.model_executor.custom_op import CustomOp
from vllm.model_executor.layers.layernorm import GemmaRMSNorm
from vllm.v1.worker.gpu.sample import logprob

from mcore_rl.kernels.triton import norm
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
