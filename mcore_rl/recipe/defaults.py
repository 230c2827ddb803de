"""Defaults that depend on the job, the method or the model, and the values that a stored run keeps."""

from typing import Any

from mcore_rl.bridges.architecture import Architecture
from mcore_rl.recipe.schema import Recipe

LEARNING_RATES = {"sft": 1e-5, "dpo": 5e-7, "rl": 1e-6}
LORA_FACTOR = 10
CLIPS = {"gspo": (3e-4, 4e-4), "cispo": (1.0, 4.0)}
"""GSPO's are its paper's. CISPO bounds its weight only from above."""
DRAFT_TOKENS, MTP_LOSS = 3, 0.01
"""Adam undoes the loss's scale. It is small so that the head's gradient does not weigh in the policy's clipping."""
MOST_REPLAYED = 7
"""The deepest drafts with which vLLM has ReplaySSM."""
KEPT = (
    *("train.lr", "preference.beta", "reward.function", "data.on_error", "rollout.max_turns", "rollout.agent_history"),
    *("algorithm.clip_low", "algorithm.clip_high", "algorithm.correction", "algorithm.router_replay"),
    *("logging.rollouts_gib", "train.mtp_loss", "rollout.draft_tokens"),
)
"""The keys that decide what is learnt or kept, and whose default we choose or have changed."""


def by_method(recipe: Recipe, job: str) -> dict[str, Any]:
    """What the method is published with."""
    algorithm, values = recipe.algorithm, dict[str, Any]()
    if job in LEARNING_RATES:
        values["train.lr"] = round(LEARNING_RATES[job] * (LORA_FACTOR if recipe.has_lora else 1), 12)
    if recipe.preference.loss == "simpo":
        values["preference.beta"] = 2.0
    if job == "rl" and algorithm.loss in CLIPS:
        values["algorithm.clip_low"], values["algorithm.clip_high"] = CLIPS[algorithm.loss]
    if job == "rl" and not algorithm.pairs:
        values["algorithm.correction"] = "truncate"
    if job in ("rl", "eval"):
        values |= {"validation.top_p": recipe.rollout.top_p, "validation.top_k": recipe.rollout.top_k}
    if any(one.command for one in recipe.rollout.variants):  # a model can crash or hang any command
        values |= {"rollout.on_error": "score", "rollout.episode_timeout": 1800.0}
    return values


def adapts_depth(model: Architecture, draft_tokens: int) -> bool:
    """Whether drafts have no fixed depth, and go with the prefix cache and router replay. That takes ReplaySSM."""
    return model.model_type.removesuffix("_text") in ("qwen3_5", "qwen3_5_moe") and 0 < draft_tokens <= MOST_REPLAYED


def can_replay_routes(recipe: Recipe, model: Architecture) -> bool:
    rollout = recipe.rollout
    has_cache = rollout.engine_args.get("enable_prefix_caching", rollout.prefix_cache)  # vLLM keeps the routes there
    drafts_allow = not rollout.draft_tokens or adapts_depth(model, rollout.draft_tokens)
    return bool(model.moe and rollout.engine == "vllm" and rollout.pp == 1 and has_cache and drafts_allow)


def kept_from(stored: dict[str, Any], recipe: Recipe) -> dict[str, Any]:
    """Takes a recorded recipe by dotted key. A run that changes its loss gets that loss's own values."""
    values = {key: stored[key] for key in KEPT if key in stored}
    if stored:  # a run from before that bound keeps all its episodes
        values.setdefault("logging.rollouts_gib", None)
    for loss, own in (("algorithm.loss", "algorithm.c"), ("preference.loss", "preference.beta")):
        if stored.get(loss, recipe.get(loss)) != recipe.get(loss):
            values = {key: value for key, value in values.items() if not key.startswith(own)}
    return values


def made_explicit(stored: dict[str, Any]) -> dict[str, Any]:
    """Earlier releases recorded no correction for an RL run, and took one if its samples could be stale."""
    if stored.get("algorithm.correction", "") is not None or stored.get("algorithm.loss") in ("online_dpo", "spin"):
        return stored
    was_stale = stored.get("rollout.max_staleness") or stored.get("rollout.partial")
    return stored | {"algorithm.correction": "truncate" if was_stale else "none"}
