"""Megatron's own GPTModel on Transformer Engine, with its fusions on, under its DDP and optimizer."""

from argparse import Namespace
from functools import partial
from pathlib import Path
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
from megatron.core.models.gpt import GPTModel, experimental_attention_variant_module_specs
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer
from megatron.core.packed_seq_params import PackedSeqParams
from megatron.core.transformer import TransformerConfig

from benchmarks.workload import packed
from mcore_rl.data.sample import Sample
from mcore_rl.distributed import world
from mcore_rl.patches import weight_gradients

SAME_MEANING = {
    "num_layers": "num_hidden_layers",
    "hidden_size": "hidden_size",
    "ffn_hidden_size": "intermediate_size",
    "num_attention_heads": "num_attention_heads",
    "num_query_groups": "num_key_value_heads",
    "kv_channels": "head_dim",
    "linear_attention_freq": "full_attention_interval",
    "linear_num_key_heads": "linear_num_key_heads",
    "linear_num_value_heads": "linear_num_value_heads",
    "num_moe_experts": "num_experts",
    "moe_router_topk": "num_experts_per_tok",
    "moe_ffn_hidden_size": "moe_intermediate_size",
    "moe_shared_expert_intermediate_size": "shared_expert_intermediate_size",
}
ON = """bf16 qk_layernorm gated_linear_unit bias_activation_fusion apply_rope_fusion bias_dropout_fusion
    cross_entropy_loss_fusion gradient_accumulation_fusion"""
COMMON = dict.fromkeys(ON.split(), True) | {"normalization": "RMSNorm", "activation_func": F.silu}
COMMON |= {"add_bias_linear": False, "hidden_dropout": 0.0, "attention_dropout": 0.0, "params_dtype": torch.bfloat16}
MOE = {"moe_grouped_gemm": True, "moe_permute_fusion": True, "moe_router_dtype": "fp32"}
MOE |= {"moe_token_dispatcher_type": "alltoall", "moe_router_load_balancing_type": "none"}


class Packed:
    options: dict[str, Any] = {"cross_entropy_fusion_impl": "te"}  # noqa: RUF012

    def __init__(self, folder: Path, config: dict[str, Any], options: Namespace) -> None:
        if options.tp == 1:
            world.join()
        parallel_state.initialize_model_parallel(options.tp, create_gloo_process_groups=False)
        layout = {"tensor_model_parallel_size": options.tp, "sequence_parallel": options.tp > 1}
        self.options = self.options | layout
        tensor_parallel.model_parallel_cuda_manual_seed(0)
        weight_gradients.apply(embedding=False)  # in place of Apex, for its output layer
        self.pack, model = options.pack, self._build(config)
        ddp = DistributedDataParallelConfig(grad_reduce_in_fp32=True, use_distributed_optimizer=True)
        self.model = DistributedDataParallel(model.config, ddp, model.cuda())
        self.model.finish_grad_sync()  # NCCL starts at its first use, and after a pass torch may hold the whole card

    def _build(self, config: dict[str, Any]) -> Any:
        settings = TransformerConfig(
            **{ours: config[theirs] for ours, theirs in SAME_MEANING.items() if theirs in config},
            **(MOE | {"moe_shared_expert_gate": True} if "num_experts" in config else {}),
            **COMMON | self.options,
            experimental_attention_variant="gdn",
            layernorm_zero_centered_gamma=True,
            attention_output_gate=True,
        )
        specs = experimental_attention_variant_module_specs
        return GPTModel(
            settings,
            specs.get_transformer_block_with_experimental_attention_variant_spec(settings),
            config["vocab_size"],
            config["max_position_embeddings"],
            position_embedding_type="rope",
            rotary_percent=config["rope_parameters"]["partial_rotary_factor"],
            share_embeddings_and_output_weights=config["tie_word_embeddings"],
        )

    def forward_backward(self, samples: list[Sample]) -> float:
        self.model.zero_grad_buffer()
        losses = []
        for tokens, pack in self._batches(samples):
            loss = self.model(tokens, None, None, labels=tokens.roll(-1, 1), packed_seq_params=pack).mean()
            loss.backward()
            losses.append(loss.detach())
        self.model.finish_grad_sync()
        return torch.stack(losses).mean().item()

    def make_optimizer(self) -> Any:
        options = OptimizerConfig(lr=1e-5, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=True)
        return get_megatron_optimizer(options, [self.model], use_gloo_process_groups=False).step

    def _batches(self, samples: list[Sample]) -> list[tuple[torch.Tensor, Any]]:
        multiple = 16 * self.model.config.tensor_model_parallel_size  # for FP8 and sequence parallelism
        return [
            (tokens, PackedSeqParams("thd", bounds, bounds, max_seqlen_q=max(lengths), max_seqlen_kv=max(lengths)))
            for tokens, bounds, lengths in packed(samples, self.pack, multiple)
        ]


class Fp8(Packed):
    """With delayed scaling, which needs no pass for a tensor's largest value, and FP8 weights kept for the pass."""

    options = Packed.options | {"fp8": "hybrid", "fp8_recipe": "delayed", "fp8_amax_history_len": 16}

    def _build(self, config: dict[str, Any]) -> Any:
        """Transformer Engine's FP8 needs sides that are multiples of 16. Other layers stay in bf16."""
        from transformer_engine.pytorch import LayerNormLinear, fp8_autocast

        def in_bf16(forward: Any, x: torch.Tensor) -> Any:
            with fp8_autocast(enabled=False):
                return forward(x)

        for layer in (model := super()._build(config)).modules():
            if isinstance(layer, LayerNormLinear) and len(layer.weight) % 16:
                layer.forward = partial(in_bf16, layer.forward)
        return model

    def forward_backward(self, samples: list[Sample]) -> float:
        self.model.module.set_is_first_microbatch()
        return super().forward_backward(samples)


class Bshd(Packed):
    """As verl's recipe for Qwen3.5 sets it up: one sample at a time, and everything recomputed."""

    options = {"recompute_granularity": "full", "recompute_method": "uniform", "recompute_num_layers": 1}  # noqa: RUF012

    def _batches(self, samples: list[Sample]) -> list[tuple[torch.Tensor, Any]]:
        return [(torch.from_numpy(sample.tokens)[None].cuda(), None) for sample in samples]
