"""transformers, imported when it is needed and without its progress bars."""

from copy import deepcopy
from typing import Any


def quiet_transformers() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def model_class(config: dict[str, Any]) -> Any:
    transformers = quiet_transformers()
    return transformers.AutoModelForImageTextToText if "text_config" in config else transformers.AutoModelForCausalLM


def built_in_type(model_type: str) -> str:
    """Returns the type under which transformers and vLLM have a model's code. Kimi K2's is DeepSeek-V3's."""
    return model_type.replace("kimi_k2", "deepseek_v3")


def config_of(config: dict[str, Any]) -> Any:
    """Returns transformers' own class for a config.json, whatever code the model ships."""
    settings = {name: value for name, value in deepcopy(config).items() if name not in ("auto_map", "model_type")}
    return quiet_transformers().CONFIG_MAPPING[built_in_type(config["model_type"])].from_dict(settings)
