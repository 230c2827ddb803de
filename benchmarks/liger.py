"""transformers with fla and Liger, packed. Its weights, gradients and Adam's state are all bf16."""

from argparse import Namespace
from pathlib import Path
from typing import Any

import torch
from fla.modules.causal_conv1d import causal_conv1d
from liger_kernel.transformers import apply_liger_kernel_to_qwen3_5, apply_liger_kernel_to_qwen3_5_moe
from torch.nn.attention.varlen import varlen_attn
from transformers import AttentionInterface, AutoConfig, AutoModelForCausalLM
from transformers.models.qwen3_5 import modeling_qwen3_5
from transformers.models.qwen3_5_moe import modeling_qwen3_5_moe

from benchmarks.workload import device, packed
from mcore_rl.data.sample import Sample


class Liger:
    attention = "torch_varlen"

    def __init__(self, folder: Path, config: dict[str, Any], options: Namespace) -> None:
        # flash-attn and causal-conv1d have no wheels for this torch, so torch's and fla's kernels take their places.
        modeling_qwen3_5.causal_conv1d_fn = modeling_qwen3_5_moe.causal_conv1d_fn = self._convolve
        (apply_liger_kernel_to_qwen3_5_moe if "num_experts" in config else apply_liger_kernel_to_qwen3_5)()
        self._build(config, options)

    def _build(self, config: dict[str, Any], options: Namespace) -> None:
        AttentionInterface.register("torch_varlen", self._attend)
        self.pack, settings = options.pack, {"dtype": torch.bfloat16, "attn_implementation": self.attention}
        with torch.device(device()):
            self.model = AutoModelForCausalLM.from_config(AutoConfig.for_model(**config), **settings).train()

    def forward_backward(self, samples: list[Sample]) -> float:
        self.model.zero_grad()
        losses = []
        for batch in packed(samples, self.pack):
            tokens, self._bounds, self._longest = batch
            starts = self._bounds[:-1].repeat_interleave(self._bounds.diff(), output_size=tokens.numel())
            positions = (torch.arange(tokens.numel(), device=device()) - starts)[None]
            pack = {"cu_seq_lens_q": self._bounds, "cu_seq_lens_k": self._bounds}
            pack |= {"max_length_q": self._longest, "max_length_k": self._longest}
            loss = self._loss(tokens, position_ids=positions, use_cache=False, **pack)
            loss.backward()
            losses.append(loss.detach())
        return torch.stack(losses).mean().item()

    def make_optimizer(self) -> Any:
        return torch.optim.AdamW(self.model.parameters(), 1e-5, fused=True).step

    def _loss(self, tokens: torch.Tensor, **inputs: Any) -> torch.Tensor:
        return self.model(tokens, labels=tokens, **inputs).loss

    def _attend(self, module: Any, *tensors: torch.Tensor, **_: Any) -> tuple[torch.Tensor, None]:
        by_token = (tensor[0].transpose(0, 1) for tensor in tensors[:3])
        return varlen_attn(*by_token, *[self._bounds] * 2, *[self._longest] * 2, window_size=(-1, 0))[None], None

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
