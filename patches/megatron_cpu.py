"""Defect: Megatron-Core calls CUDA by name throughout, so it cannot run on a CPU over gloo.

This gives those calls a meaning on a CPU, for the whole process. It is never applied where there is a GPU.
"""

import contextlib
import sys
from collections.abc import Callable, Sequence
from importlib.machinery import ModuleSpec, PathFinder, SourceFileLoader
from types import ModuleType
from typing import Any

import torch
import torch.distributed as dist


def needed() -> bool:
    return not torch.cuda.is_available() and torch.cuda.Stream is not _InOrder


def apply() -> bool:
    if not needed():
        return False
    from megatron.core.tensor_parallel import random
    from megatron.core.transformer.moe import token_dispatcher

    replacements: list[tuple[Any, str, Any]] = [
        (torch.cuda, "current_device", torch.get_default_device),
        (torch.cuda, "synchronize", lambda *_: None),
        (torch.cuda, "is_current_stream_capturing", lambda: False),
        (torch.cuda, "Stream", _InOrder),
        (torch.cuda, "Event", _InOrder),
        (torch.cuda, "current_stream", _InOrder),
        (torch.cuda, "stream", contextlib.nullcontext),
        (torch.Tensor, "cuda", lambda tensor, *_, **__: tensor),
        (torch.Tensor, "type", _reporting_cuda(torch.Tensor.type)),
        # Megatron's seed tracker swaps generator states, which the CPU's generator does as well.
        (torch.cuda, "manual_seed", torch.default_generator.manual_seed),
        (torch.cuda, "get_rng_state", _generator_state),
        (random, "_get_cuda_rng_state", _generator_state),
        (random, "_set_cuda_rng_state", lambda state, *_, **__: torch.set_rng_state(state)),
        # It turns all-to-all sizes into arrays only when it copies them from a GPU.
        (token_dispatcher, "maybe_move_tensor_to_cpu", _on_host),
        # Expert TP exchanges unequal numbers of tokens, and gloo takes only equal ones.
        (dist, "all_gather", _or_if_uneven(dist.all_gather, _gather_by_broadcasts, parts_at=0)),
        (dist, "reduce_scatter", _or_if_uneven(dist.reduce_scatter, _scatter_a_sum, parts_at=1)),
        # Its fused functions would each wait for a C++ compiler.
        (torch._dynamo.config, "disable", True),
    ]
    for owner, name, replacement in replacements:
        setattr(owner, name, replacement)
    for name, module in list(sys.modules.items()):
        if name.startswith("megatron."):
            _hide_cuda(module)
    sys.meta_path.insert(0, _LaterImports)
    return True


def _hide_cuda(module: ModuleType) -> None:
    if vars(module).get("torch") is torch:
        vars(module)["torch"] = _TorchWithoutCuda("torch")


class _LaterImports(SourceFileLoader):
    """Finds and loads the Megatron modules that are imported after `apply`."""

    @classmethod
    def find_spec(cls, name: str, path: Sequence[str] | None, target: ModuleType | None = None) -> ModuleSpec | None:
        spec = PathFinder.find_spec(name, path) if name.startswith("megatron.") else None
        if spec and isinstance(spec.loader, SourceFileLoader):
            spec.loader = cls(name, spec.loader.path)
        return spec

    def exec_module(self, module: ModuleType) -> None:
        super().exec_module(module)
        _hide_cuda(module)


class _InOrder:
    """A stream or an event, for a device that finishes each operation before the next."""

    def __init__(self, *args: Any, **kwargs: Any) -> None: ...

    def record_event(self, *args: Any) -> "_InOrder":
        return self

    record = synchronize = wait = wait_event = wait_stream = record_event


class _TorchWithoutCuda(ModuleType):
    """torch as Megatron's modules see it: a tensor asked for on "cuda" is made on the default device.

    Replacing torch's own functions instead would break `with torch.device("meta")`, which knows them by identity,
    and transformers would then load models with uninitialised rotary frequencies.
    """

    def __getattr__(self, name: str) -> Any:
        original = getattr(torch, name)
        if name not in ("empty", "empty_like", "tensor", "zeros"):
            return original

        def create(*args: Any, **kwargs: Any) -> torch.Tensor:
            if str(kwargs.get("device")).startswith("cuda"):
                kwargs["device"] = torch.get_default_device()
            return original(*args, **kwargs)

        return create


def _reporting_cuda(method: Callable[..., Any]) -> Callable[..., Any]:
    """The optimizer tells dtypes apart by names such as torch.cuda.FloatTensor."""

    def type_of(tensor: torch.Tensor, *args: Any, **kwargs: Any) -> Any:
        result = method(tensor, *args, **kwargs)
        if isinstance(result, str) and sys._getframe(1).f_globals.get("__name__", "").startswith("megatron."):
            return result.replace("torch.", "torch.cuda.")
        return result

    return type_of


def _or_if_uneven(collective: Callable[..., Any], substitute: Callable[..., None], parts_at: int) -> Callable[..., Any]:
    def either(*args: Any, **kwargs: Any) -> Any:
        uneven = len(args) > parts_at and len({part.shape for part in args[parts_at]}) > 1
        return (substitute if uneven else collective)(*args, **kwargs)

    return either


def _gather_by_broadcasts(parts: list[torch.Tensor], own: torch.Tensor, group: Any = None) -> None:
    parts[dist.get_rank(group)].copy_(own)
    for rank, part in enumerate(parts):
        dist.broadcast(part, group=group, group_src=rank)


def _scatter_a_sum(own: torch.Tensor, parts: list[torch.Tensor], group: Any = None) -> None:
    total = torch.cat(parts)
    dist.all_reduce(total, group=group)
    own.copy_(total.split([len(part) for part in parts])[dist.get_rank(group)])


def _generator_state(*args: Any, **kwargs: Any) -> torch.Tensor:
    return torch.get_rng_state()


def _on_host(value: Any, as_numpy: bool = False, record_stream: bool = False) -> Any:
    return value.numpy() if as_numpy and isinstance(value, torch.Tensor) else value
