"""vLLM's arguments for drafting."""

from typing import Any

from mcore_rl.inference.engine import EngineSpec
from mcore_rl.inference.vllm.drafts.depth import SPARE_SEQUENCES, largest_batches


def draft_arguments(spec: EngineSpec) -> dict[str, Any]:
    """`engine_args.scheduler_cls: null` leaves the depth to the schedule, which goes by the batch alone."""
    most, given = spec.config.draft_tokens, spec.config.engine_args
    sequences = given.get("max_num_seqs", spec.config.max_sequences)
    drafting: dict[str, Any] = {"method": "mtp", "num_speculative_tokens": most, "draft_sample_method": "probabilistic"}
    drafting |= given.get("speculative_config", {})  # only a benchmark can set it
    if not spec.adapts_depth:
        return {"speculative_config": drafting}
    limits = largest_batches(most, sequences)
    starts = [1, *(limit + 1 for limit in limits.values())]
    schedule = [(start, limit, depth) for start, (depth, limit) in zip(starts, limits.items(), strict=False)]
    arguments = {
        "speculative_config": drafting | {"num_speculative_tokens_per_batch_size": schedule},
        "max_num_seqs": sequences + SPARE_SEQUENCES,
        "max_num_active_seqs": sequences,
    }
    if given.get("async_scheduling", True):
        arguments["async_scheduling"] = True
        arguments["scheduler_cls"] = "mcore_rl.inference.vllm.drafts.scheduler.Scheduler"
    return arguments


def most_verified(spec: EngineSpec) -> int:
    """Returns the most tokens of a decode step."""
    most, sequences = spec.config.draft_tokens, spec.config.max_sequences
    limits = largest_batches(most, sequences) if spec.adapts_depth else {most: sequences}
    return max(min(limit, sequences) * (1 + depth) for depth, limit in limits.items())
