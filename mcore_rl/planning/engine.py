"""The memory of an engine, and the sequences that its cache holds.

vLLM's cache is a pool of equal blocks. Layers of one kind form groups, and a block has a page for each layer of one.
A page holds a layer's keys and values for `block_tokens` tokens, or its recurrent state for one sequence.
"""

import math
from collections.abc import Sequence
from copy import copy
from dataclasses import dataclass
from pathlib import Path

from mcore_rl.bridges.mixers import MIXERS
from mcore_rl.inference.engine import EngineSpec
from mcore_rl.inference.layout import stages, working_bytes
from mcore_rl.inference.sglang.memory import SPARE_TOKENS, budget
from mcore_rl.inference.vllm.arguments import engine_arguments
from mcore_rl.inference.vllm.drafts.arguments import most_verified
from mcore_rl.inference.vllm.pages import page_of
from mcore_rl.planning.memory import GIB
from mcore_rl.planning.parameters import adapter_parameters, served_parameters


@dataclass
class EngineEstimate:
    gpu: dict[str, float]
    """Bytes on the GPU whose cache holds the fewest blocks, while it is awake."""
    context: int
    """The tokens of a sequence of the full length."""
    block_tokens: int
    blocks: int
    kv_blocks: int
    """Those that a sequence of the full length takes for keys and values."""
    state_blocks: int
    """Those that a sequence takes for recurrent states."""
    block_bytes: int
    max_sequences: int
    captures_states: bool
    """Whether CUDA graphs are captured for a recurrent model, for which vLLM wants a block for each sequence."""
    name: str = "vLLM"
    asleep_on_host: float = 0.0
    """The bytes that each rank moves to host memory when it sleeps."""

    @property
    def sequences(self) -> int:
        """How many of the full length the cache holds."""
        return self.blocks // (self.kv_blocks + self.state_blocks)

    def problems(self, headroom: float) -> list[str]:
        """Says why it would refuse to start, were its cache smaller by the fraction `headroom`."""
        blocks, remedy = int(self.blocks * (1 - headroom)), "rollout.tp, rollout.pp or rollout.gpu_memory"
        if blocks < self.kv_blocks + self.state_blocks:
            weights, cache = (self.gpu[part] / GIB for part in ("weights", "cache"))
            return [
                f"{self.name}'s weights take {weights:.1f} GiB a GPU, which leaves {cache:.1f} GiB for its cache: "
                f"too little for one sequence. Raise {remedy}."
            ]
        if self.captures_states and blocks < self.max_sequences:
            return [
                f"vLLM's CUDA graphs need a block of cache for each of {self.max_sequences} sequences. "
                f"Lower rollout.max_sequences to {blocks}, or raise {remedy}."
            ]
        return []


def estimate_engine(spec: EngineSpec, gpu_bytes: float) -> EngineEstimate:
    return {"vllm": _vllm, "sglang": _sglang}[spec.config.engine](spec, gpu_bytes)


def _sglang(spec: EngineSpec, gpu_bytes: float) -> EngineEstimate:
    """Its pools have the sizes that we give them. A block is one token here, and states are counted in tokens too."""
    memory = budget(spec, gpu_bytes)
    cache = memory.tokens * memory.token_bytes + memory.states * memory.state_bytes
    return EngineEstimate(
        gpu={"weights": memory.weights, "working memory": memory.working, "cache": cache},
        context=spec.context,
        block_tokens=1,
        blocks=cache // memory.token_bytes,
        kv_blocks=spec.context + SPARE_TOKENS,
        state_blocks=memory.states_per_sequence * memory.state_bytes // memory.token_bytes,
        block_bytes=memory.token_bytes,
        max_sequences=memory.sequences,
        captures_states=False,
        name=spec.config.engine_name,
    )


def _vllm(spec: EngineSpec, gpu_bytes: float) -> EngineEstimate:
    """Works from the arguments that vLLM would be given, so `rollout.engine_args` count."""
    text_only = copy(spec)
    text_only.vision = False  # the tower is not counted, and its arguments need files
    arguments, model = engine_arguments(text_only, Path()), spec.source.model
    tp, drafts = spec.config.tp, spec.config.draft_tokens
    kv_heads = max(1, model.attention.kv_heads // tp)  # above their number, ranks hold copies
    block_tokens, token_bytes = page_of(spec, arguments)
    recurrent = [MIXERS[mixer].RECURRENT if mixer else None for mixer in model.mixers] + ([False] if drafts else [])
    windows = [model.at(layer).attention.window for layer in range(len(recurrent))]
    widths = [MIXERS["attention"].cache_values(model.at(layer), tp, 0)[0] for layer in range(len(recurrent))]
    groups = _groups([None if own is None else (own, window) for own, window in zip(recurrent, windows, strict=True)])
    kv_groups, state_groups = ([group for group in groups if recurrent[group[0]] is kind] for kind in (False, True))
    drafted_states = 0 if arguments.get("use_replayssm") else drafts
    sequences = arguments.get("max_num_active_seqs", arguments["max_num_seqs"])
    working = working_bytes(
        model, tp, most_verified(spec) if drafts else sequences, arguments["max_num_batched_tokens"]
    )
    working += 2 * sequences * drafts * model.vocab_size  # the drafts' logits wait for their verdict
    working += spec.adapts_depth * model.vocab_size * model.hidden_size / tp  # the drafter's output layer, in FP8

    def blocks_of(layer: int) -> int:
        """A layer with narrower keys has more tokens in a block. A window holds a step's tokens beside its own."""
        tokens, window = block_tokens * (max(widths) // widths[layer]), windows[layer]
        held = min(arguments["max_model_len"], window - 1 + arguments["max_num_batched_tokens"] if window else math.inf)
        return math.ceil(held / tokens) + bool(window)

    def stage(layers: range) -> EngineEstimate:
        last = layers.stop == len(model.mixers)
        own = range(layers.start, len(recurrent) if last else layers.stop)
        copies = 2 * (kv_heads - model.attention.kv_heads / tp) * model.attention.head_dim * model.hidden_size
        weights = copies * sum(recurrent[layer] is False for layer in own)
        embeds = layers.start == 0 or (last and (model.tied_head or bool(drafts)))
        for kind, size in served_parameters(model, bool(drafts)).items():
            if kind.place in own or (embeds and kind.place == "embedding") or (last and kind.place == "end"):
                in_fp8 = spec.fp8_group and kind.expert and kind.place != "end"
                weights += size / (tp if kind.split else 1) * ((1 + 4 / spec.fp8_group) / 2 if in_fp8 else 1)
        if spec.adapter_rank:  # TP divides one of each pair of factors
            share = len(layers) / len(model.mixers) * (1 + 1 / tp) / 2
            weights += arguments["max_loras"] * adapter_parameters(model, spec.adapter_rank) * share
        left = arguments["gpu_memory_utilization"] * gpu_bytes - 2 * weights - working
        cache = arguments.get("kv_cache_memory_bytes") or max(0, left)
        pages = max(sum(layer in own for layer in group) for group in kv_groups + state_groups)
        block_bytes = pages * block_tokens * token_bytes
        return EngineEstimate(
            gpu={"weights": 2 * weights, "working memory": working, "cache": cache},
            context=arguments["max_model_len"],
            block_tokens=block_tokens,
            blocks=int(cache // block_bytes),
            kv_blocks=sum(blocks_of(group[0]) for group in kv_groups),
            # A prefix cache takes a block for the state at a block's end, and one for a checkpoint inside a prefill.
            state_blocks=len(state_groups) * (1 + 2 * spec.prefix_cache + drafted_states),
            block_bytes=block_bytes,
            max_sequences=sequences,
            captures_states=bool(state_groups) and not arguments["enforce_eager"],
            asleep_on_host=2 * weights if spec.sleeps and spec.syncs_adapter else 0,
        )

    return min(map(stage, stages(model, spec.config.pp)), key=lambda one: (one.blocks, -one.gpu["weights"]))


def _groups(kinds: Sequence[object]) -> list[list[int]]:
    """Returns vLLM's groups of layers, each of one kind. A layer without a cache has the kind None."""
    alike = [[layer for layer, own in enumerate(kinds) if own == kind] for kind in dict.fromkeys(kinds) if kind]
    counts = list(map(len, alike))
    size = max(counts) if max(counts) < 1.5 * min(counts) else min(counts)
    return [layers[i::number] for layers in alike for number in [math.ceil(len(layers) / size)] for i in range(number)]
