"""A run's LoRA adapter, unmerged, in one rank of vLLM."""

from collections.abc import Sequence
from typing import Any

import torch

from mcore_rl.bridges.lora import peft_name
from mcore_rl.inference.engine import Adapter
from mcore_rl.inference.transfer.buckets import BucketEntry, SyncError, Unpacker
from mcore_rl.inference.transfer.receiver import Receiver

SYNCED = Adapter(1, "from-the-trainer")
"""It has no folder, so a request fails if vLLM has lost it."""


def receive_factors(receiver: Receiver, shapes: dict[str, list[int]]) -> dict[str, torch.Tensor]:
    unpacker, factors = Unpacker(shapes), dict[str, torch.Tensor]()

    def take(bucket: torch.Tensor, manifest: Sequence[BucketEntry]) -> None:
        factors.update((name, one.clone()) for name, one in unpacker.unpack(bucket, manifest))  # it is filled again

    if failure := receiver.receive(take):
        raise SyncError(failure)
    unpacker.finish()
    if not torch.nn.utils.get_total_norm(factors.values(), torch.inf).isfinite():
        raise SyncError("the adapter has values that are not finite")
    return factors


def load_adapter(runner: Any, factors: dict[str, torch.Tensor], rank: int, alpha: float, multimodal: bool) -> None:
    """Puts it in the place of the last one. vLLM would pass over the factors for which it has no layer."""
    from vllm.lora.request import LoRARequest, _TensorLoRARequest

    if not factors:  # this stage has no adapted layer, and gets zeros
        runner.lora_manager.add_dummy_lora(LoRARequest(str(SYNCED.number), *SYNCED), rank)
        return
    tensors = {peft_name(name, multimodal): factor for name, factor in factors.items()}
    given = {"_lora_tensors": tensors, "_peft_config": {"r": rank, "lora_alpha": alpha, "target_modules": []}}
    runner.add_lora(_TensorLoRARequest(str(SYNCED.number), *SYNCED, load_inplace=True, is_3d_lora_weight=True, **given))
    manager = runner.lora_manager._adapter_manager
    loaded = manager.get_adapter(SYNCED.number)
    used = {id(manager._get_lora_layer_weights(loaded, module)) for module in manager.modules}
    if unused := [name for name, pair in loaded.loras.items() if id(pair) not in used]:
        raise SyncError(f"vLLM has no place for the adapter on {unused[0]}. Set rollout.merge_lora=true")
