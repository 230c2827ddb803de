"""Defect: vLLM looks Granite's layers up as `mamba` and `attention`, which transformers renames on loading a config.

The model then fails to build, with a KeyError. The new names are added here.
"""

NAMES = {"linear_attention": "mamba", "full_attention": "attention"}


def apply() -> bool:
    from vllm.model_executor.models.granitemoehybrid import ALL_DECODER_LAYER_TYPES as kinds

    missing = {new: kinds[old] for new, old in NAMES.items() if new not in kinds}
    kinds.update(missing)
    return bool(missing)
