"""What a model is made of, in terms that are the same for every family."""

from dataclasses import dataclass, field
from typing import Any, Literal

Mixer = Literal["attention", "gdn"]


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
        """The operations of a forward and a backward pass over samples of these lengths, with the head on all."""
        hidden, attention = self.hidden_size, self.attention
        full = self.mixers.count("attention")
        projections = (2 + attention.gated) * attention.heads + 2 * attention.kv_heads
        products = full * hidden * attention.head_dim * projections + hidden * self.vocab_size
        if gdn := self.gdn:
            projected = 2 * gdn.key_channels + 3 * gdn.value_channels + 2 * gdn.value_heads
            products += (len(self.mixers) - full) * (hidden * projected + 3 * gdn.value_channels * gdn.key_dim)
        if moe := self.moe:
            products += len(self.mixers) * hidden * (3 * (self.mlp_width * moe.top_k + moe.shared_width) + moe.experts)
        else:
            products += len(self.mixers) * hidden * 3 * self.mlp_width
        scores = full * attention.heads * attention.head_dim
        return 6 * sum(n * (products + scores * n) for n in lengths)
