"""A run's LoRA adapter, unmerged, in one rank of vLLM."""

from collections.abc import Sequence
from typing import Any

import torch
from vllm.lora.lora_model import LoRAModel
from vllm.lora.request import LoRARequest, _TensorLoRARequest

from mcore_rl.bridges.lora import peft_name
from mcore_rl.inference.engine import SYNCED
from mcore_rl.inference.transfer.buckets import BucketEntry, SyncError, Unpacker
from mcore_rl.inference.transfer.receiver import Receiver


class _WhereItIs(LoRAModel):
    """vLLM would take the factors to the host, rearrange them there, and bring them back."""

    @classmethod
    def from_lora_tensors(cls, **options: Any) -> Any:
        return LoRAModel.from_lora_tensors(**options | {"device": next(iter(options["tensors"].values())).device})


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
    if not factors:  # this stage has no adapted layer, and gets zeros
        runner.lora_manager.add_dummy_lora(LoRARequest(str(SYNCED.number), *SYNCED), rank)
        return
    tensors = {peft_name(name, multimodal): factor for name, factor in factors.items()}
    given = {"_lora_tensors": tensors, "_peft_config": {"r": rank, "lora_alpha": alpha, "target_modules": []}}
    runner.lora_manager._lora_model_cls = _WhereItIs
    runner.add_lora(_TensorLoRARequest(str(SYNCED.number), *SYNCED, load_inplace=True, is_3d_lora_weight=True, **given))
    manager = runner.lora_manager._adapter_manager
    loaded = manager.get_adapter(SYNCED.number)
    used = {id(manager._get_lora_layer_weights(loaded, module)) for module in manager.modules}
    if unused := [name for name, pair in loaded.loras.items() if id(pair) not in used]:
        raise SyncError(f"vLLM has no place for the adapter on {unused[0]}. Set rollout.merge_lora=true")
    del loaded.loras  # the layers have their copies, which outlive sleep
