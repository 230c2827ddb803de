"""The Trainer. It knows nothing of Ray, rewards or chats."""

from typing import TYPE_CHECKING, Any

import mcore_rl.kernels  # noqa: F401  its settings have to precede Megatron
from mcore_rl.patches import te_cudnn
from mcore_rl.utils.logs import hush_megatron

if TYPE_CHECKING:
    from mcore_rl.trainer.trainer import Trainer

__all__ = ["Trainer"]

hush_megatron()
te_cudnn.apply()


def __getattr__(name: str) -> Any:
    """Megatron takes long to import, and a launcher that only needs `schedule` should not wait for it."""
    if name != "Trainer":
        raise AttributeError(name)
    from mcore_rl.trainer.trainer import Trainer

    return Trainer
