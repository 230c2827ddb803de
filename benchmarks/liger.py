"""transformers with fla and Liger, packed. Its weights, gradients and Adam's state are all bf16."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from fla.modules.causal_conv1d import causal_conv1d
from liger_kernel.transformers import apply_liger_kernel_to_qwen3_5, apply_liger_kernel_to_qwen3_5_moe
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM
from transformers.models.qwen3_5 import modeling_qwen3_5
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe

from benchmarks.workload import device, packed
from mcore_rl.data.sample import Sample
from mcore_rl.kernels.flash_attention import flash_attn_varlen_func


class Liger:
    attention = "packed"

    def __init__(self, folder: Path, config: dict[str, Any], options: Namespace) -> None:
        # causal-conv1d has no wheel for this torch, so fla's kernel takes its place.
        modeling_qwen3_5.causal_conv1d_fn = modeling_qwen3_5_moe.causal_conv1d_fn = self._convolve
        (apply_liger_kernel_to_qwen3_5_moe if "num_experts" in config else apply_liger_kernel_to_qwen3_5)()
        self._build(config, options)

    def _build(self, config: dict[str, Any], options: Namespace) -> None:
        AttentionInterface.register("packed", self._attend)
        self.pack, settings = options.pack, {"dtype": torch.bfloat16, "attn_implementation": self.attention}
        with torch.device(device()):
            self.model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), **settings).train()

    def forward_backward(self, samples: list[Sample]) -> float:
        self.model.zero_grad()
        losses = []
        for batch in packed(samples, self.pack):
            tokens, self._bounds, self._lengths = batch
            starts = self._bounds[:-1].repeat_interleave(self._bounds.diff(), output_size=tokens.numel())
            positions = (torch.arange(tokens.numel(), device=device()) - starts)[None]
            pack = {"cu_seq_lens_q": self._bounds, "cu_seq_lens_k": self._bounds}
            pack |= dict.fromkeys(("max_length_q", "max_length_k"), max(self._lengths))
            loss = self._loss(tokens, position_ids=positions, use_cache=False, **pack)
            loss.backward()
            losses.append(loss.detach())
        return torch.stack(losses).mean().item()

    def make_optimizer(self) -> Any:
        return torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True).step

    def _loss(self, tokens: torch.Tensor, **inputs: Any) -> torch.Tensor:
        return self.model(tokens, labels=tokens, **inputs).loss

    def _attend(self, module: Any, *tensors: torch.Tensor, scaling: float, **given: Any) -> tuple[torch.Tensor, None]:
        """FlashAttention 4, or for wider heads than it has, SDPA on each sample."""
        if tensors[0].shape[3] > 256:
            query, *others = tensors[:3]
            repeated = query, *(x.repeat_interleave(query.shape[1] // x.shape[1], 1) for x in others)
            samples = zip(*(x.split(self._lengths, 2) for x in repeated), strict=True)
            outputs = [F.scaled_dot_product_attention(*one, is_causal=True, scale=scaling) for one in samples]
            return torch.cat([one.transpose(1, 2) for one in outputs], 1), None
        window, longest = given.get("sliding_window"), max(256, *self._lengths)
        options = {"cu_seqlens_q": self._bounds, "cu_seqlens_k": self._bounds, "max_seqlen_q": longest}
        options |= {"max_seqlen_k": longest, "window_size": (window - 1, 0) if window else (None, None)}
        options |= {"softmax_scale": scaling, "causal": True, "learnable_sink": given.get("s_aux"), "return_lse": True}
        return flash_attn_varlen_func(*(x[0].transpose(0, 1) for x in tensors[:3]), **options)[0][None], None

    def _convolve(self, x: torch.Tensor, weight: torch.Tensor, *_: Any, **__: Any) -> torch.Tensor:
        return causal_conv1d(x.mT, weight, activation="silu", cu_seqlens=self._bounds)[0].mT


class Peft(Liger):
    """With PEFT's LoRA of rank 16 in bf16. It recomputes --recomputed layers, which should be the fewest that fit."""

    def _build(self, config: dict[str, Any], options: Namespace) -> None:
        from peft import LoraConfig, get_peft_model

        super()._build(config, options)
        self.model.gradient_checkpointing_enable({"use_reentrant": False})
        for layer in self.model.model.layers[options.recomputed :]:
            layer.gradient_checkpointing = False
        experts = ["mlp.experts.gate_up_proj", "mlp.experts.down_proj"] if "num_experts" in config else None
        adapters = LoraConfig(r=16, lora_alpha=32, target_modules="all-linear", target_parameters=experts)
        get_peft_model(self.model, adapters, autocast_adapter_dtype=False)  # it changes the model in place
