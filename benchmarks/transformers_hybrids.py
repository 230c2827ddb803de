"""transformers' other families, packed, with the fastest kernels that need nothing built.

mamba_ssm and causal-conv1d have no wheels for this torch, so fla's kernels take their places.
Liger has no patch for these models: its norm and head are put in by hand, and torch.compile fuses the activations.
"""

import sys
from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from fla.modules.causal_conv1d import causal_conv1d
from fla.ops.simple_gla import chunk_simple_gla
from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy, liger_rms_norm

from benchmarks.liger import Liger

COMPILED = ("MLP", "RMSNormGated")


class Hybrids(Liger):
    def __init__(self, folder: Path, config: dict[str, Any], options: Namespace) -> None:
        self._build(config, options)
        modelling: Any = sys.modules[type(self.model).__module__]
        modelling.causal_conv1d_fn, modelling.mamba2_chunk_scan = self._convolve, self._scan
        if config["model_type"] == "lfm2":  # the only one that rotates
            modelling.apply_rotary_pos_emb = torch.compile(modelling.apply_rotary_pos_emb, dynamic=True)
        for kind in {type(module) for module in self.model.modules()}:
            if kind.__name__.endswith("RMSNorm"):
                kind.forward = lambda norm, x: liger_rms_norm(x, norm.weight, norm.variance_epsilon, in_place=False)
            elif kind.__name__.endswith(COMPILED):
                kind.forward = torch.compile(kind.forward, dynamic=True)

    def _loss(self, tokens: torch.Tensor, **inputs: Any) -> torch.Tensor:
        hidden = self.model.model(tokens, **inputs).last_hidden_state[0]
        cap = getattr(self.model.config, "final_logit_softcapping", None)
        return liger_fused_linear_cross_entropy(hidden, self.model.lm_head.weight, tokens[0].roll(-1), softcap=cap)

    def _convolve(
        self, x: torch.Tensor, weight: torch.Tensor, bias: Any, activation: str | None = None, **_: Any
    ) -> torch.Tensor:
        return causal_conv1d(x.mT, weight, bias, activation=activation, cu_seqlens=self._bounds)[0].mT

    def _scan(self, x: torch.Tensor, *tensors: torch.Tensor, D: torch.Tensor, dt_bias: torch.Tensor, **_: Any) -> Any:
        inputs = _as_linear_attention(x, *tensors, dt_bias)
        return torch.addcmul(chunk_simple_gla(*inputs, scale=1.0, cu_seqlens=self._bounds)[0], x, D[:, None])


class Plain(Hybrids):
    """Qwen4, gpt-oss and Gemma 4, with all small steps compiled. Only SDPA takes the mask of Qwen4's indexer."""

    def __init__(self, folder: Path, config: dict[str, Any], options: Namespace) -> None:
        self.attention = "sdpa" if "indexer_budget" in config else self.attention
        torch._dynamo.config.recompile_limit = 64  # Gemma has many kinds of norm
        self._build(config, options)
        modelling: Any = sys.modules[type(self.model).__module__]
        modelling.causal_conv1d_fn = self._convolve
        modelling.apply_rotary_pos_emb = torch.compile(modelling.apply_rotary_pos_emb, dynamic=True)
        for kind in {type(module) for module in self.model.modules()}:
            if kind.__name__.endswith(("RMSNorm", "RMSNormGated", "TextMLP", "GatedResidual")):
                kind.forward = torch.compile(kind.forward, dynamic=True)
            elif hasattr(kind, "_apply_gate"):  # the experts' activation
                kind._apply_gate = torch.compile(kind._apply_gate, dynamic=True)


@torch.compile(dynamic=True)
def _as_linear_attention(*tensors: torch.Tensor) -> tuple[torch.Tensor, ...]:
    """Returns queries, keys, values and the decay's logarithm."""
    x, dt, rate, b, c, bias = tensors
    steps = F.softplus(dt.float() + bias)
    query, key = (one.repeat_interleave(x.shape[2] // b.shape[2], dim=2) for one in (c, b))
    return query, key, (x * steps[..., None]).to(x.dtype), steps * rate
