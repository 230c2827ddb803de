"""Toys of the families beyond Qwen's and Llama, with the keys that their published configs use."""

from mcore_rl.toy.model import GEMMA_VISION, toy_config
from mcore_rl.toy.tokenizer import TOKEN_IDS

COMMON = {"vocab_size": 321, "hidden_size": 64, "num_attention_heads": 8, "max_position_embeddings": 512}
COMMON |= {
    "intermediate_size": 96,
    "pad_token_id": None,
    "bos_token_id": None,
    "eos_token_id": TOKEN_IDS["<|endoftext|>"],
}
ROUTER = {"n_routed_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "routed_scaling_factor": 2.5}
NEMOTRON = COMMON | {"model_type": "nemotron_h", "architectures": ["NemotronHForCausalLM"], "head_dim": 32}
NEMOTRON |= {"num_key_value_heads": 2, "mamba_num_heads": 8, "mamba_head_dim": 16, "n_groups": 2, "conv_kernel": 4}
NEMOTRON |= {"ssm_state_size": 16, "chunk_size": 32, "mlp_hidden_act": "relu2", "layer_norm_epsilon": 1e-5}
NEMOTRON_MOE = NEMOTRON | ROUTER | {"moe_shared_expert_intermediate_size": 32, "n_group": 1, "topk_group": 1}
NEMOTRON_MOE |= {"n_shared_experts": 1, "norm_topk_prob": True}
MLA = {"num_key_value_heads": 8, "kv_lora_rank": 24, "qk_nope_head_dim": 24, "qk_rope_head_dim": 8, "v_head_dim": 16}
YARN = {"type": "yarn", "factor": 8, "mscale": 1.0, "mscale_all_dim": 1.0, "original_max_position_embeddings": 64}
DEEPSEEK = COMMON | ROUTER | MLA | {"model_type": "deepseek_v3", "architectures": ["DeepseekV3ForCausalLM"]}
DEEPSEEK |= {"num_hidden_layers": 4, "first_k_dense_replace": 1, "scoring_func": "sigmoid", "topk_method": "noaux_tc"}
KIMI = COMMON | MLA | {"model_type": "kimi_linear", "architectures": ["KimiLinearForCausalLM"], "q_lora_rank": None}
KIMI |= {"num_experts": 8, "num_experts_per_token": 2, "num_shared_experts": 1, "moe_intermediate_size": 16}
KIMI |= {"num_expert_group": 1, "topk_group": 1, "moe_renormalize": True, "moe_router_activation_func": "sigmoid"}
KIMI |= {"routed_scaling_factor": 2.446, "first_k_dense_replace": 1, "mla_use_nope": True, "rms_norm_eps": 1e-5}
KDA = {"full_attn_layers": [2, 4], "kda_layers": [1, 3], "head_dim": 16, "num_heads": 4, "short_conv_kernel_size": 4}
LFM2 = COMMON | {"num_hidden_layers": 4, "layer_types": ["conv", "full_attention"] * 2, "conv_L_cache": 3}
LFM2 |= {"num_attention_heads": 4, "hidden_size": 128, "num_key_value_heads": 2, "norm_eps": 1e-5, "conv_bias": False}
LFM2_DENSE = {"block_ff_dim": 120, "block_multiple_of": 32, "block_dim": 128, "conv_dim": 128, "tie_embedding": True}
LFM2_MOE = {"num_experts": 8, "num_experts_per_tok": 2, "moe_intermediate_size": 16, "num_dense_layers": 1}
GRANITE = COMMON | {"model_type": "granitemoehybrid", "architectures": ["GraniteMoeHybridForCausalLM"]}
GRANITE |= {"hidden_size": 128, "num_attention_heads": 4, "num_key_value_heads": 2, "num_hidden_layers": 4}
GRANITE |= {"layer_types": ["mamba", "attention"] * 2, "shared_intermediate_size": 48, "intermediate_size": 16}
GRANITE |= {"mamba_n_heads": 8, "mamba_d_head": 32, "mamba_expand": 2, "mamba_n_groups": 1, "mamba_d_state": 16}
GRANITE |= {"mamba_d_conv": 4, "mamba_chunk_size": 32, "tie_word_embeddings": True, "num_experts_per_tok": 2}
GRANITE |= {"embedding_multiplier": 3, "residual_multiplier": 0.6, "attention_multiplier": 0.1, "logits_scaling": 2}

FAMILIES = {
    "nemotron": NEMOTRON | {"num_hidden_layers": 7, "hybrid_override_pattern": "M*-MM*-"},
    "nemotron-moe": NEMOTRON_MOE | {"num_hidden_layers": 6, "hybrid_override_pattern": "M*EM*E"},
    "nemotron-latent": NEMOTRON_MOE
    | {"num_hidden_layers": 5, "hybrid_override_pattern": "ME*-E", "moe_latent_size": 32},
    "deepseek": DEEPSEEK
    | {"q_lora_rank": 40, "n_group": 4, "topk_group": 2, "rope_scaling": YARN, "n_shared_experts": 1}
    | {"num_nextn_predict_layers": 1},
    "moonlight": DEEPSEEK | {"q_lora_rank": None, "n_group": 1, "topk_group": 1, "n_shared_experts": 2},
    "kimi": KIMI | {"num_hidden_layers": 4, "linear_attn_config": KDA},
    "lfm2": LFM2 | LFM2_DENSE | {"model_type": "lfm2", "architectures": ["Lfm2ForCausalLM"]},
    "lfm2-moe": LFM2 | LFM2_MOE | {"model_type": "lfm2_moe", "architectures": ["Lfm2MoeForCausalLM"]},
    "granite": GRANITE | {"num_local_experts": 0, "position_embedding_type": "rope"},
    "granite-moe": GRANITE | {"num_local_experts": 8, "position_embedding_type": "nope"},
}

# Their windows and budgets are well below the samples' lengths. Many heads keep an indexer's scores from tying at 0.
QWEN4 = {"num_hidden_layers": 4, "layer_types": ["linear_attention", "full_attention"] * 2, "hidden_size": 64}
QWEN4 |= {"vocab_size": 321, "num_attention_heads": 4, "linear_key_head_dim": 16, "linear_value_head_dim": 8}
QWEN4 |= {"indexer_n_heads": 24, "indexer_head_dim": 16, "indexer_budget": 24, "hc_count": 3, "hc_lowrank": 8}
QWEN4 |= {"indexer_kv_heads": 1, "indexer_compress_ratio": 4}
NGRAMS = {"ple_layer_ids": [1, 3], "ngram_vocab_size_base": 97, "split_ngram_parts": 3, "heads_per_ngram": 2}
NGRAMS |= {"ple_embed_dim": 24, "output_gate_type": "sigmoid", "eos_token_id": 7, "moe_intermediate_size": 16}
GPT_OSS = COMMON | {"model_type": "gpt_oss", "num_hidden_layers": 4, "num_key_value_heads": 2, "head_dim": 32}
GPT_OSS |= {"num_local_experts": 8, "num_experts_per_tok": 2, "intermediate_size": 32, "sliding_window": 12}
GPT_OSS |= {"rope_scaling": {"rope_type": "yarn", "factor": 8.0, "original_max_position_embeddings": 64}}
GPT_OSS["rope_scaling"] |= {"beta_fast": 32.0, "beta_slow": 1.0, "truncate": False}
GEMMA = COMMON | {"model_type": "gemma4_text", "num_hidden_layers": 4, "hidden_size_per_layer_input": 0}
GEMMA |= {"layer_types": ["sliding_attention", "full_attention"] * 2, "sliding_window": 12, "head_dim": 32}
GEMMA |= {"global_head_dim": 64, "num_key_value_heads": 4, "final_logit_softcapping": 5.0, "hidden_size": 72}
GEMMA_MOE = {"enable_moe_block": True, "num_experts": 8, "top_k_experts": 2, "moe_intermediate_size": 16}
GEMMA_MOE |= {"attention_k_eq_v": True, "num_global_key_value_heads": 1}


def qwen4(kind, **text):
    config = toy_config(moe=kind != "qwen4", tied=kind == "qwen4", **QWEN4 | text | {"model_type": f"{kind}_text"})
    del config["architectures"]
    return config | {"model_type": kind}


FAMILIES |= {
    "gpt-oss": GPT_OSS,
    "gemma": GEMMA,
    "gemma-moe": {
        "model_type": "gemma4",
        "text_config": GEMMA | GEMMA_MOE | {"pad_token_id": TOKEN_IDS["<|endoftext|>"]},
        "tie_word_embeddings": True,
    },
}
GEMMA_WITH_TOWER = FAMILIES["gemma-moe"] | {"vision_config": GEMMA_VISION | {"standardize": True}}
GEMMA_WITH_TOWER["text_config"] = GEMMA_WITH_TOWER["text_config"] | {"use_bidirectional_attention": "vision"}
GEMMA_WITH_TOWER["image_token_id"] = TOKEN_IDS["<|image_pad|>"]
ON_GPU_ONLY = {"qwen4": qwen4("qwen4"), "qwen4-moe": qwen4("qwen4_moe"), "flash-next": qwen4("qwen4_exp", **NGRAMS)}
"""vLLM cannot sample from these on a CPU."""
