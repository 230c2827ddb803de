"""The supported families. Each is a module with its `MODEL_TYPES`, `architecture`, `rules` and `carried`."""

from typing import Any, Protocol

from mcore_rl.bridges.architecture import Architecture
from mcore_rl.bridges.errors import BridgeError
from mcore_rl.bridges.families import llama, qwen3, qwen3_5, qwen3_next
from mcore_rl.bridges.rules import Rule


class Family(Protocol):
    MODEL_TYPES: tuple[str, ...]

    def architecture(self, config: dict[str, Any]) -> Architecture: ...

    def rules(self, model: Architecture) -> list[Rule]: ...

    def carried(self, model: Architecture) -> dict[str, list[str]]:
        """The parts that are not trained: for the prefix of each, the tensors that it should have."""


FAMILIES: list[Family] = [qwen3_5, qwen3_next, qwen3, llama]


def family_of(model_type: str | None) -> Family:
    for family in FAMILIES:
        if model_type in family.MODEL_TYPES:
            return family
    supported = ", ".join(name for family in FAMILIES for name in family.MODEL_TYPES)
    raise BridgeError(f"The architecture {model_type!r} (config.json's model_type) is not supported. Use: {supported}.")


def read_architecture(config: dict[str, Any]) -> Architecture:
    """The architecture that a config.json describes."""
    if quantisation := config.get("quantization_config") or config.get("text_config", {}).get("quantization_config"):
        raise BridgeError(
            f"The model is quantised ({quantisation.get('quant_method', 'unknown method')}), so it cannot be "
            "trained. Start from its bfloat16 release."
        )
    return family_of(config.get("model_type")).architecture(config)
