"""Released names that have moved. Each old module or class asks this table, so that programs which use them go on."""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any

MOVED = {
    "mcore_rl.data.sample:Picture": "mcore_rl.data.sample:ImageSpan",
    "mcore_rl.data.images:Pictures": "mcore_rl.data.images:ImageReader",
    "mcore_rl.data.parsing:syntax_fault": "mcore_rl.data.parsing:describe_syntax_error",
    "mcore_rl.bridges.families.blocks:attention": "mcore_rl.bridges.mixers.attention:rules",
    "mcore_rl.toy.model:shrink": "mcore_rl.toy.shrinking:shrink",
    "mcore_rl.bridges.families.blocks:gdn": "mcore_rl.bridges.mixers.gdn:with_projections",
    "Architecture.flops": "mcore_rl.model.flops:training_flops",
    "Trainer.sight": "vision",
    "Encoder.pictures": "image_reader",
}


def moved(name: str) -> Any:
    return resolve_name(MOVED[name])


def moved_from(module: str) -> Callable[[str], Any]:
    """Returns the `__getattr__` of a module that has lost names."""

    def look_up(name: str) -> Any:
        if f"{module}:{name}" not in MOVED:
            raise AttributeError(f"module {module!r} has no attribute {name!r}")
        return moved(f"{module}:{name}")

    return look_up


class Moved:
    """In a class, stands for an attribute that has a new name."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._target = MOVED[f"{owner.__name__}.{name}"]

    def __get__(self, instance: Any, owner: type) -> Any:
        return self if instance is None else getattr(instance, self._target)
