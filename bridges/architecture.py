"""What a model is made of, in terms that are the same for every family."""

from dataclasses import dataclass, field
from typing import Any, Literal, NamedTuple

from mcore_rl.utils.renamed import moved

Mixer = str
"""A key of the tables in `bridges.mixers` and `model.mixers`."""


class Layer(NamedTuple):
    mixer: Mixer
    feed_forward: Literal["dense", "moe"]


@dataclass(frozen=True)
class Attention:
    heads: int
    kv_heads: int
    head_dim: int
    gated: bool
    qk_norm: bool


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

    @property
    def key_channels(self) -> int:
        return self.key_heads * self.key_dim

    @property
    def value_channels(self) -> int:
        return self.value_heads * self.value_dim


@dataclass(frozen=True)
class Moe:
    experts: int
    top_k: int
    shared_width: int
    """0 without a shared expert."""
    renormalise: bool
    """Whether the chosen experts' weights are scaled to sum to 1."""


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

    def flops(self, lengths: list[int]) -> int:
        return moved("Architecture.flops")(self, lengths)

    @property
    def layers(self) -> list[Layer]:
        return [Layer(mixer, "moe" if self.moe else "dense") for mixer in self.mixers]
