"""What an inference engine has to do: tokens in, tokens out, and new weights on request."""

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from typing import Any, NamedTuple, Protocol

import numpy as np

from mcore_rl.bridges.fp8_base import Fp8Base
from mcore_rl.bridges.lora import Lora
from mcore_rl.bridges.mixers import is_recurrent
from mcore_rl.bridges.source import MTP, VISION, Source
from mcore_rl.data.sample import ImageSpan, Sample, Support
from mcore_rl.distributed.ray.placement import Slot
from mcore_rl.errors import UserError
from mcore_rl.inference.layout import check_layout
from mcore_rl.inference.stops import StopTexts
from mcore_rl.inference.transfer.channels import Endpoint, Rendezvous
from mcore_rl.inference.transfer.routes import Location
from mcore_rl.model.lora_choice import adapters_for, require_mtp
from mcore_rl.recipe import Recipe, RolloutConfig
from mcore_rl.recipe.defaults import adapts_depth
from mcore_rl.utils.logs import warn_once

MOST_KEPT = 1024
"""The largest support. Without a bound, an uncertain model would keep most of its vocabulary at each token."""
ADAPTER_RANKS = (8, 16, 32, 64, 128, 256, 320, 512)
SMALLEST_BLOCK = 256
"""A recurrent state is cached only between blocks of hundreds of tokens, and that is paid for at every token."""


class Adapter(NamedTuple):
    number: int
    """From 1. An engine keeps what it has read under this."""
    folder: str


SYNCED = Adapter(1, "from-the-trainer")
"""The one that an update brings. It has no folder, so a request fails if the engine has lost it."""


@dataclass(frozen=True)
class Sampling:
    max_tokens: int = 1
    temperature: float = 1.0
    top_p: float = 1.0
    top_k: int = 0
    stop_tokens: Sequence[int] = ()
    seed: int | None = None
    logit_bias: dict[int, float] | None = None
    stop: StopTexts | None = None
    """An engine may end the request some tokens after one of these, as if at `max_tokens`."""
    constraint: dict[str, Any] | None = None
    """The arguments of vLLM's `StructuredOutputsParams`."""
    min_p: float = 0.0
    presence_penalty: float = 0.0
    wants_support: bool = False
    """Whether the completion is to have the sets that `top_p` and `top_k` kept."""
    adapter: Adapter | None = None
    scores_prompt: int | None = None
    """If set, the prompt's tokens are scored, each with so many of the likeliest in its place."""

    @classmethod
    def for_training(cls, config: RolloutConfig) -> "Sampling":
        return cls(1, config.temperature, config.top_p, config.top_k, wants_support=config.is_filtered)


@dataclass
class Completion:
    tokens: np.ndarray
    """The sampled ids, with the stop token if there is one."""
    logprobs: np.ndarray
    """Of each, after the temperature."""
    truncated: bool
    cached_tokens: int = 0
    routes: np.ndarray | None = None
    """[prompt and response but for the last token, layers, top k], if asked for."""
    stop_text: str | None = None
    """That which its last token completes, if it ends for that reason."""
    constrained: int = 0
    """So many of its last tokens were sampled under a constraint, and thus not from the policy."""
    support: Support | None = None
    """Under top-p or top-k, the tokens that each was drawn from. `logprobs` are then normalised over those."""
    lacks_support: bool = False
    """Whether it was so drawn, by an engine that cannot say from which tokens."""
    prompt_scores: tuple[np.ndarray, np.ndarray] | None = None
    """Ids and log-probabilities, with a row for each prompt token but the first: its own, and the likeliest."""

    @property
    def has_stop_token(self) -> bool:
        return not self.truncated and self.stop_text is None

    @property
    def content(self) -> np.ndarray:
        """The ids without the stop token."""
        return self.tokens[: -1 if self.has_stop_token else None]

    def ending_at(self, count: int, stop_text: str) -> "Completion":
        routes = None if self.routes is None else self.routes[: len(self.routes) - (len(self.tokens) - count)]
        constrained = max(0, self.constrained - (len(self.tokens) - count))
        tokens, logprobs = self.tokens[:count], self.logprobs[:count]
        support = self.support and self.support.first(count)
        return Completion(tokens, logprobs, False, self.cached_tokens, routes, stop_text, constrained, support)

    def followed_by(self, rest: "Completion") -> "Completion":
        """`rest` was sampled behind these tokens."""
        tokens, logprobs = np.concatenate([self.tokens, rest.tokens]), np.concatenate([self.logprobs, rest.logprobs])
        joined = replace(rest, tokens=tokens, logprobs=logprobs, cached_tokens=self.cached_tokens)
        if self.routes is not None and rest.routes is not None:
            joined.routes = np.concatenate([self.routes, rest.routes[len(self.routes) :]])
        if self.support and rest.support:
            joined.support = Support.joined([self.support, rest.support])
        return joined

    def to_sample(self, prompt: Sequence[int], **target_data: float | np.ndarray) -> Sample:
        """Joins it to its prompt, for the trainer. A number in `target_data` stands for every sampled token."""
        if self.lacks_support:
            raise ValueError("SGLang does not say what top_p or top_k kept, so a ratio would be biased. Use vLLM.")
        tokens, given = np.concatenate([prompt, self.tokens]), {"rollout_logprobs": self.logprobs} | target_data
        data = {
            name: np.asarray(values) if np.ndim(values) > 1 else np.full(len(self.tokens), values, np.float32)
            for name, values in given.items()
        }
        return Sample(tokens, np.arange(len(tokens)) >= len(prompt), data, routes=self.routes, support=self.support)


@dataclass
class EngineSpec:
    """What is served and how, in terms that are the same for every engine."""

    source: Source
    config: RolloutConfig
    context: int
    """The most tokens of a prompt and its response."""
    on_gpu: bool
    vision: bool
    max_pixels: int
    return_routes: bool
    sleeps: bool
    seed: int
    may_filter: bool = False
    """Whether a request may want its support, though the recipe does not filter."""
    adapter_rank: int = 0
    """If set, the engines can apply adapters of up to this rank."""
    syncs_adapter: bool = False
    """Whether all requests take the one adapter that an update brings. Otherwise each may name its own."""
    base: str = "bfloat16"
    """The `lora.base` beneath those adapters."""
    fp8_group: int = 0
    """If set, the routed experts stay in FP8, and so many of a row's values share a scale."""
    prefix_cache: bool = field(init=False)
    shapes: dict[str, list[int]] = field(init=False)
    """Of every tensor that an update has to bring, by plain name."""

    @classmethod
    def of(cls, recipe: Recipe, source: Source, context: int, on_gpu: bool, vision: bool, sleeps: bool) -> "EngineSpec":
        settings = recipe.data.max_pixels, recipe.algorithm.router_replay, sleeps and on_gpu, recipe.train.seed
        return cls(source, recipe.rollout, context, on_gpu, vision, *settings)

    @property
    def can_constrain(self) -> bool:
        """Whether agents may ask for a grammar, for which the engine loads the tokenizer."""
        has_tokenizer = (self.source.folder / "tokenizer.json").exists()
        return self.config.serves_agents and self.config.engine == "vllm" and has_tokenizer

    @property
    def returns_supports(self) -> bool:
        return self.config.engine == "vllm" and (self.may_filter or self.config.is_filtered)

    @property
    def family(self) -> str:
        """The model's `model_type`, which is the same with and without a vision tower."""
        return self.source.config["model_type"].removesuffix("_text")

    @property
    def adapts_depth(self) -> bool:
        return adapts_depth(self.source.model, self.config.draft_tokens)

    def __post_init__(self) -> None:
        self._check()
        config, source, recurrent = self.config, self.source, is_recurrent(self.source.model)
        can_hit = not recurrent or config.has_turns or self.context - config.max_new_tokens > SMALLEST_BLOCK
        self.prefix_cache = config.engine_args.get("enable_prefix_caching", config.prefix_cache and can_hit)
        self.prefix_cache |= self.return_routes  # vLLM keeps the routes with the cache's blocks
        if self.prefix_cache and recurrent and config.draft_tokens and not self.adapts_depth:
            warn_once(
                "The prefix cache is off: with rollout.draft_tokens, vLLM can cache a recurrent state that has seen "
                "rejected drafts, which corrupts later responses. Set rollout.draft_tokens=0 to have the cache."
            )
            self.prefix_cache = False
        self.shapes = {
            name: list(shape) for name, shape in source.naming.shapes.items() if not name.startswith((VISION, MTP))
        }
        for part in ([VISION] if self.vision else []) + ([MTP] if config.draft_tokens else []):
            self.shapes |= {name: list(shape) for name, (_, shape) in source.tensors_of(part).items()}

    def serve_adapters(self, lora: Lora) -> None:
        if self.source.model.model_type == "kimi_linear":
            raise UserError("vLLM has no adapters for Kimi Linear, so it can only sample from merged weights.")
        if lora.rank > ADAPTER_RANKS[-1]:
            raise UserError(f"vLLM serves adapters of up to rank {ADAPTER_RANKS[-1]}. Lower lora.rank.")
        self.adapter_rank = next(one for one in ADAPTER_RANKS if one >= lora.rank)
        self.base, self.fp8_group = lora.base, self._fp8_group(lora)

    def sync_adapter(self, recipe: Recipe) -> None:
        """For a run whose trainer sends weights. Unless the recipe says, adapters go unmerged if that saves memory."""
        if self.config.merge_lora or not (lora := adapters_for(recipe.lora, self.source.rules)):
            return
        if self.config.merge_lora is not None:
            self._sync_unmerged(recipe, lora)
        elif self._fp8_group(lora):
            with suppress(UserError):
                self._sync_unmerged(recipe, lora)

    def _sync_unmerged(self, recipe: Recipe, lora: Lora) -> None:
        obstacles = {
            "rollout.engine=sglang": self.config.engine != "vllm",
            "drafts from a head that train.mtp_loss trains": self.config.draft_tokens and recipe.train.mtp_loss,
            "train.vision_tower=trained": self.vision and recipe.train.vision_tower == "trained",
        }
        if found := [what for what, applies in obstacles.items() if applies]:
            raise UserError(f"rollout.merge_lora=false sends only adapters, which does not work with {found[0]}.")
        self.serve_adapters(lora)
        self.syncs_adapter = True

    def _fp8_group(self, lora: Lora) -> int:
        ranks = 1 if self.config.expert_parallel else self.config.tp
        return Fp8Base(self.source).expert_group(ranks) if lora.base == "fp8" else 0

    def _check(self) -> None:
        config, model = self.config, self.source.model
        check_layout(config, model, self.return_routes)
        if self.context > (limit := most_positions(self.source, self.context)):
            raise UserError(
                f"The longest prompt and rollout.max_new_tokens come to {self.context} tokens, but the model takes "
                f"{limit}. Lower rollout.max_new_tokens, data.max_length or an agent's rollout.max_context."
            )
        if self.vision and not self.source.has(VISION):
            raise UserError(f"There are images, but the model in {self.source.folder} has no vision tower that we run.")
        if self.return_routes and not model.moe:
            raise UserError("algorithm.router_replay is set, but the model has no router.")
        if config.draft_tokens:
            require_mtp(self.source, "rollout.draft_tokens")
            if self.return_routes and not self.adapts_depth:
                raise UserError("For this model, router replay does not work with rollout.draft_tokens. Keep one.")
            if not self.on_gpu:
                raise UserError("rollout.draft_tokens needs GPUs: vLLM drafts only there. Set it to 0.")


def refuse_arguments(
    config: RolloutConfig, names: Iterable[str], reason: str = "the sampler has to equal the trainer"
) -> None:
    if fixed := [name for name in names if name in config.engine_args]:
        raise UserError(f"rollout.engine_args may not set {fixed[0]}: {reason}.")


def most_positions(source: Source, default: int) -> int:
    return source.config.get("text_config", source.config).get("max_position_embeddings", default)


class Engine(Protocol):
    """It runs in a process of its own. Once its work can go on no longer, its methods raise `ActorDied`."""

    def __init__(self, on_gpu: bool, followers: Sequence[Slot] = ()) -> None:
        """Does the slow imports, and touches no GPU. It starts its ranks on other nodes itself, in `followers`."""

    @staticmethod
    def check_settings(config: RolloutConfig) -> None:
        """Refuses, before any file is read, what this engine cannot do."""

    @staticmethod
    def check_spec(spec: EngineSpec) -> None:
        """Refuses a model, data or a device that it cannot serve."""

    @staticmethod
    def installation_problems() -> Iterable[str]:
        """Says what would keep it from starting on this machine."""

    async def prepare(self, spec: EngineSpec, seed: int) -> None:
        """Begins, in the background, as much of its start as needs no GPU memory."""

    async def start(self) -> None:
        """It starts without weights, and holds requests back until the first update has ended."""

    async def generate(self, prompt: list[int], sampling: Sampling, images: Sequence[ImageSpan]) -> Completion:
        """`prompt` has one token for each image."""

    async def check(self) -> None: ...

    async def sleep(self) -> None:
        """Frees the GPU until the next update. The weights are dropped, but for the base of a synced adapter."""

    async def locate(self) -> list[Location]:
        """Returns where each of its ranks is. They hold what `layout.shards` says."""

    async def open_channels(self, rendezvous: Rendezvous, ends: list[list[Endpoint]]) -> str | None:
        """Opens each rank's ends of the weight-transfer channels. Returns the reason if memory could not be shared."""

    async def begin_update(self) -> None:
        """Requests in progress wait. Their caches are dropped, and computed again with the new weights."""

    async def update(self, files: tuple[str, str | None, str] | None = None) -> None:
        """Receives all weights from the channels, or reads them from a model's and an adapter's folder.

        Raises unless every tensor has arrived intact.
        """

    async def finish_update(self) -> None:
        """Requests go on."""

    async def take_drafts(self) -> tuple[int, int]:
        """Returns the tokens accepted and drafted since the last call."""

    async def close(self) -> None: ...


class AdapterEngine(Engine, Protocol):
    """One that can keep a base, and apply an adapter beside it."""

    async def update_adapter(self, shapes: dict[str, list[int]], rank: int, alpha: float) -> None:
        """As `update`, for factors of these `shapes`."""
