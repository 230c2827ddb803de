"""The weight rules of each kind of token mixer. `mcore_rl.model.mixers` has the layers, under the same names."""

from typing import Any, Protocol

from mcore_rl.bridges.architecture import Architecture
from mcore_rl.bridges.mixers import attention, gdn
from mcore_rl.bridges.rules import Rule


class MixerRules(Protocol):
    RECURRENT: bool
    """Whether it carries a state of fixed size from token to token, in place of a KV cache."""

    def heads(self, model: Architecture) -> tuple[int, str]:
        """Returns the count of the heads that TP and CP divide among their ranks, and what they are called."""

    def rules(self, at: str, hf: str, model: Architecture, projections: Any) -> list[Rule]:
        """Maps the Hugging Face layer `hf` to the Megatron module `at`. `projections` is the family's own layout."""


MIXERS: dict[str, MixerRules] = {"attention": attention, "gdn": gdn}


def mixers_of(model: Architecture) -> list[MixerRules]:
    return [rules for kind, rules in MIXERS.items() if kind in model.mixers]


def is_recurrent(model: Architecture) -> bool:
    return any(mixer.RECURRENT for mixer in mixers_of(model))
