"""The rules that the families have in common.

HybridModel counts a mixer and its MLP as two layers, so Hugging Face's layer i is Megatron's 2i and 2i + 1.
In each function `at` is a Megatron module and `hf` a Hugging Face layer.
"""

from dataclasses import replace

from mcore_rl.bridges.architecture import Architecture
from mcore_rl.bridges.mixers import MIXERS
from mcore_rl.bridges.mixers.gdn import Projections as GdnProjections
from mcore_rl.bridges.rules import Rule, by_columns, by_rows, plain_shapes, replicated, tensor
from mcore_rl.utils.renamed import moved_from

EMBEDDING = "model.embed_tokens.weight"
VALUE_HEAD = "value_head."
DRAFTER = "drafter."
"""The name of our MTP head's module. Megatron would take one named `mtp` for its own."""


def decoder(model: Architecture, gdn_projections: GdnProjections | None = None) -> list[Rule]:
    hidden = model.hidden_size
    rules = [by_rows("embedding.word_embeddings.weight", tensor(EMBEDDING, model.vocab_size, hidden))]
    for number, layer in enumerate(model.layers):
        at, hf = f"decoder.layers.{2 * number}.self_attention", f"model.layers.{number}"
        rules += MIXERS[layer.mixer].rules(at, hf, model, gdn_projections)
        rules += feed_forward(f"decoder.layers.{2 * number + 1}", hf, model)
    rules.append(replicated("decoder.final_norm.weight", tensor("model.norm.weight", hidden)))
    if not model.tied_head:
        rules.append(by_rows("output_layer.weight", tensor("lm_head.weight", model.vocab_size, hidden)))
    return rules


def feed_forward(at: str, hf: str, model: Architecture) -> list[Rule]:
    hidden, moe = model.hidden_size, model.moe
    norm = tensor(f"{hf}.post_attention_layernorm.weight", hidden)
    if moe is None:
        dense = swiglu(f"{at}.mlp", f"{hf}.mlp", hidden, model.mlp_width)
        return [replicated(f"{at}.mlp.linear_fc1.layer_norm_weight", norm), *dense]
    experts = swiglu(f"{at}.mlp.experts", f"{hf}.mlp.experts.{{expert}}", hidden, model.mlp_width)
    rules = [
        replicated(f"{at}.pre_mlp_layernorm.weight", norm),
        replicated(f"{at}.mlp.router.weight", tensor(f"{hf}.mlp.gate.weight", moe.experts, hidden)),
        *(replace(rule, experts=moe.experts) for rule in experts),
    ]
    if moe.shared_width:
        gate = tensor(f"{hf}.mlp.shared_expert_gate.weight", 1, hidden)
        rules += swiglu(f"{at}.mlp.shared_experts", f"{hf}.mlp.shared_expert", hidden, moe.shared_width)
        rules.append(replicated(f"{at}.mlp.shared_experts.gate_weight", gate))
    return rules


def swiglu(at: str, module: str, hidden: int, width: int) -> list[Rule]:
    gate, up = (tensor(f"{module}.{x}_proj.weight", width, hidden) for x in ("gate", "up"))
    return [
        by_rows(f"{at}.linear_fc1.weight", gate, up),
        by_columns(f"{at}.linear_fc2.weight", tensor(f"{module}.down_proj.weight", hidden, width)),
    ]


def mtp(model: Architecture) -> list[Rule]:
    """The multi-token-prediction head, if the config declares one."""
    if not model.mtp_layers:
        return []
    hidden, norms = model.hidden_size, [f"pre_fc_norm_{x}.weight" for x in ("embedding", "hidden")]
    rules = [replicated(f"{DRAFTER}fc.weight", tensor("mtp.fc.weight", hidden, 2 * hidden))]
    rules += [replicated(DRAFTER + name, tensor(f"mtp.{name}", hidden)) for name in norms]
    for layer in range(model.mtp_layers):
        at = f"{DRAFTER}stack.layers.{2 * layer}.self_attention"
        rules += MIXERS["attention"].rules(at, f"mtp.layers.{layer}", model, None)
        rules += feed_forward(f"{DRAFTER}stack.layers.{2 * layer + 1}", f"mtp.layers.{layer}", model)
    return [*rules, replicated(f"{DRAFTER}stack.final_norm.weight", tensor("mtp.norm.weight", hidden))]


def mtp_tensors(model: Architecture) -> list[str]:
    return list(plain_shapes(mtp(model)))


def value_head(model: Architecture) -> list[Rule]:
    """The critic's, which no Hugging Face model has."""
    weight, bias = tensor(f"{VALUE_HEAD}weight", 1, model.hidden_size), tensor(f"{VALUE_HEAD}bias", 1)
    return [replicated(rows.name, rows) for rows in (weight, bias)]


__getattr__ = moved_from(__name__)
