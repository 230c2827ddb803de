"""What a model is made of, in terms that are the same for every family."""

from dataclasses import dataclass, field, replace
from functools import cached_property
from typing import Any, Literal, NamedTuple

Mixer = str
"""A key of the tables in `bridges.mixers` and `model.mixers`, or empty in a layer that has no mixer."""
FeedForward = Literal["dense", "moe", ""]


class Layer(NamedTuple):
    mixer: Mixer
    feed_forward: FeedForward


class Block(NamedTuple):
    """A mixer or a feed-forward network, with its norm and residual. Megatron counts these as layers."""

    layer: int
    kind: str


class Override(NamedTuple):
    """A field of `Architecture` that has another value in one layer."""

    layer: int
    field: str
    value: Any


@dataclass(frozen=True)
class Indexer:
    """It picks the blocks of earlier tokens that a token attends to, in Qwen4's sparse attention."""

    heads: int
    head_dim: int
    budget: int
    """In tokens. The block that the token itself has not completed comes on top."""
    block: int


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    gated: bool
    qk_norm: bool
    scale: float | None = None
    """Of the scores, if it is not 1 / sqrt(head_dim)."""
    window: int = 0
    """If set, a token sees only so many, itself included."""
    sinks: bool = False
    """Whether each head's softmax has a further, learnt logit, which has no value."""
    bias: bool = False
    value_norm: bool = False
    value_is_key: bool = False
    """Whether one projection gives both."""
    indexer: Indexer | None = None

    @property
    def most_seen(self) -> int:
        """The most tokens that one attends to, or 0 if there is no bound."""
        return self.indexer.budget + self.indexer.block - 1 if self.indexer else self.window


@dataclass(frozen=True)
class Rope:
    dim: int
    """How many of a head's channels rotate."""
    parameters: dict[str, Any] = field(hash=False)
    """transformers' `rope_parameters`: the base, the kind of scaling and, for MRoPE, the sections."""
    max_positions: int


@dataclass(frozen=True)
class Gdn:
    """GatedDeltaNet, the linear attention of hybrid models."""

    key_heads: int
    value_heads: int
    key_dim: int
    value_dim: int
    conv_width: int
    sigmoid_gate: bool = False
    """Whether the output's gate is a sigmoid, and not SiLU."""

    @property
    def key_channels(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_channels(self) -> int:
        return self.value_heads * self.value_dim


@dataclass(frozen=True)
class Mla:
    """Multi-head latent attention: queries, keys and values come from narrow latents."""

    query_rank: int
    """0 if the queries come straight from the input."""
    kv_rank: int
    shared_dim: int
    """The last channels of a key, which all heads share. Only these rotate."""
    value_dim: int
    interleaved: bool
    """Whether neighbouring channels rotate together, and not those half of `shared_dim` apart."""


@dataclass(frozen=True)
class Mamba:
    """Mamba-2. The heads of a group share B and C, of `state_dim` channels each."""

    heads: int
    head_dim: int
    groups: int
    state_dim: int
    conv_width: int

    @property
    def channels(self) -> int:
        return self.heads * self.head_dim

    @property
    def state_channels(self) -> int:
        return self.groups * self.state_dim


@dataclass(frozen=True)
class Kda:
    """Kimi Delta Attention: the delta rule with a decay for each channel of a key."""

    heads: int
    head_dim: int
    conv_width: int

    @property
    def channels(self) -> int:
        return self.heads * self.head_dim


@dataclass(frozen=True)
class Streams:
    """Qwen4's residual: several streams, which each block reads through a low-rank gate and writes with weights."""

    count: int
    rank: int


@dataclass(frozen=True)
class Ngrams:
    """Rows of a frozen table, found by hashing each token with those before it, which a layer adds to the streams."""

    longest: int
    heads: int
    """Hashes for each length from 2 to `longest`."""
    width: int
    """Of a token's rows together."""
    rows_per_head: int
    """About: each head has a prime number of them."""
    conv_width: int
    end_token: int
    """No n-gram reaches back beyond one."""


@dataclass(frozen=True)
class Multipliers:
    embedding: float = 1.0
    residual: float = 1.0
    """Of each block's output, before it is added."""
    logits: float = 1.0
    rounds_embedding: bool = False
    """Whether `embedding` is first rounded to the model's dtype, as Gemma's is."""


@dataclass(frozen=True)
class Moe:
    experts: int
    top_k: int
    shared_width: int
    """0 without a shared expert."""
    renormalise: bool
    """Whether the chosen experts' weights are scaled to sum to 1."""
    shared_gate: bool = True
    """Whether a sigmoid gate weighs the shared expert."""
    sigmoid: bool = False
    """Whether an expert's score is the sigmoid of its logit, and not a softmax over all."""
    biased: bool = False
    """Whether a bias is added to the scores for choosing experts, but not for weighing them."""
    scale: float = 1.0
    groups: int = 1
    top_groups: int = 1
    """Experts are chosen from so many of the groups, ranked by the sum of their two best scores."""
    latent: int = 0
    """If set, the routed experts work on a projection of this width."""
    clamped: tuple[float, float] | None = None
    """The slope and the limit of gpt-oss's SwiGLU. Such experts and their router have biases."""


@dataclass(frozen=True)
class Architecture:
    """A list of layers, and the sizes of each kind of part that occurs in them."""

    model_type: str
    vocab_size: int
    hidden_size: int
    mixers: tuple[Mixer, ...]
    mlp_width: int
    """Of the dense MLP, or of one routed expert."""
    norm_eps: float
    zero_centred_norms: bool
    """Whether norms scale by 1 + weight. GDN's output norm never does."""
    tied_head: bool
    attention: Attention
    rope: Rope
    gdn: Gdn | None = None
    moe: Moe | None = None
    mtp_layers: int = 0
    vision_blocks: int = 0
    mla: Mla | None = None
    mamba: Mamba | None = None
    kda: Kda | None = None
    short_conv: int = 0
    """The width of the gated convolution."""
    feed_forwards: tuple[FeedForward, ...] = ()
    """By layer, if they are not all alike."""
    dense_width: int = 0
    """Of the dense MLPs in a model that also has experts."""
    gated_mlp: bool = True
    """SwiGLU, or else squared ReLU."""
    multipliers: Multipliers = Multipliers()
    mtp_names: tuple[tuple[str, str], ...] = ()
    """Prefixes of the MTP head's plain names, each with its published one. The first that fits counts."""
    gelu: bool = False
    """Whether an MLP's gate is GELU, by tanh, and not SiLU."""
    post_norms: bool = False
    """Whether each block's output is normalised before it is added, and each layer's result scaled, as in Gemma 4."""
    logit_cap: float = 0.0
    streams: Streams | None = None
    ngrams: Ngrams | None = None
    overrides: tuple[Override, ...] = ()

    def at(self, layer: int) -> "Architecture":
        """Returns the model as one of its layers sees it."""
        return self._by_layer.get(layer, self)

    @cached_property
    def _by_layer(self) -> dict[int, "Architecture"]:
        changed: dict[int, Architecture] = {}
        for layer, name, value in self.overrides:
            changed[layer] = replace(changed.get(layer, self), **{name: value, "overrides": ()})
        return changed

    @property
    def is_gemma(self) -> bool:
        return self.model_type.startswith("gemma4")

    @property
    def drafter(self) -> "Architecture":
        """The layer of the MTP head, as a model."""
        return replace(self, mixers=(self.mtp_mixer,), feed_forwards=(), overrides=())

    @property
    def stream_width(self) -> int:
        """Of the hidden states between blocks."""
        return self.hidden_size * (self.streams.count if self.streams else 1)

    @property
    def ngram_layers(self) -> dict[int, Ngrams]:
        return {layer: own for layer in range(len(self.mixers)) if (own := self.at(layer).ngrams)}

    @property
    def mtp_mixer(self) -> str:
        return "mla" if self.mla else "attention"

    @property
    def layers(self) -> list[Layer]:
        alike: FeedForward = "moe" if self.moe else "dense"
        return list(map(Layer, self.mixers, self.feed_forwards or [alike] * len(self.mixers)))

    @property
    def blocks(self) -> list[Block]:
        return [Block(number, kind) for number, layer in enumerate(self.layers) for kind in layer if kind]

    @property
    def dense_channels(self) -> int:
        """The width of the dense MLPs, or 0 if there are none."""
        return self.dense_width if self.moe else self.mlp_width

    @property
    def mlp_matrices(self) -> int:
        return 2 + self.gated_mlp
