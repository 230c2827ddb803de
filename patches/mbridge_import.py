"""Defect: mbridge 0.15.1 cannot be imported on Megatron-Core 0.21, which no longer has one class that it names.

mbridge only asks whether a model is an instance of that class, so an empty one serves.
"""

from importlib import import_module


def needed() -> bool:
    return not hasattr(import_module("megatron.core.distributed.fsdp"), "FullyShardedDataParallel")


def apply() -> bool:
    if not needed():
        return False
    vars(import_module("megatron.core.distributed.fsdp"))["FullyShardedDataParallel"] = type("Absent", (), {})
    return True
