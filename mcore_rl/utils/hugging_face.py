"""transformers, imported when it is needed and without its progress bars."""

from typing import Any


def quiet_transformers() -> Any:
    import transformers

    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    return transformers


def model_class(config: dict[str, Any]) -> Any:
    transformers = quiet_transformers()
    return transformers.AutoModelForImageTextToText if "text_config" in config else transformers.AutoModelForCausalLM
