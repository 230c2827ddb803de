"""The processes that start vLLM's ranks, one on each node of an engine. vLLM's own executor joins them."""

import asyncio
import os
import tempfile
from abc import ABC, abstractmethod
from multiprocessing.connection import wait
from pathlib import Path
from typing import Any, NamedTuple

from mcore_rl.distributed.devices import ranks_per_gpu
from mcore_rl.distributed.network import interface_of
from mcore_rl.distributed.ray.placement import HOST
from mcore_rl.inference.engine import EngineSpec
from mcore_rl.inference.layout import stages
from mcore_rl.inference.processes import lock_gate, own_children
from mcore_rl.inference.vllm.arguments import engine_arguments, write_folder
from mcore_rl.inference.vllm.environment import ENVIRONMENT, RENDEZVOUS
from mcore_rl.patches import flashinfer_jit
from mcore_rl.utils.processes import deaf_multiprocessing, kill_descendants


class Span(NamedTuple):
    """vLLM's arguments for one node of an engine that has several. Its ranks meet at a store that the first hosts."""

    nnodes: int
    node_rank: int
    master_addr: str
    master_port: int


class EngineNode(ABC):
    """What the first node of an engine and the others do alike. Their methods mean what `Engine` says."""

    def __init__(self, on_gpu: bool, spans_nodes: bool) -> None:
        self._folder = tempfile.TemporaryDirectory(prefix="mcore-rl-")
        defaults = dict(ENVIRONMENT)
        defaults["VLLM_LORA_ENABLE_DUAL_STREAM"] = str(int(on_gpu))  # adapters run beside their layers
        if spans_nodes:
            defaults["VLLM_HOST_IP"] = os.environ[HOST]
            if interface := interface_of(os.environ[HOST]):  # gloo would take the host's name, which may be loopback
                defaults["GLOO_SOCKET_IFNAME"] = interface
        os.environ |= defaults | os.environ | {RENDEZVOUS: f"{self._folder.name}/store"}
        os.environ["VLLM_RELOAD_MODE"] = "direct"  # the other mode keeps tensors whose bucket is being refilled
        own_children()
        flashinfer_jit.apply()
        if not on_gpu:
            from mcore_rl.patches import vllm_cpu

            vllm_cpu.apply()
        import vllm.v1.engine.async_llm  # noqa: F401

    async def close(self) -> None:
        os.dup2(os.open(os.devnull, os.O_WRONLY), 2)  # vLLM would report the end of its core as a failure
        os.dup2(2, 1)
        kill_descendants()  # they do not hear the SIGTERM of vLLM's own shutdown
        self._folder.cleanup()

    def _begin_boot(self, spec: EngineSpec, seed: int, span: Span | None) -> None:
        """The ranks take no GPU memory until `_gate` is closed."""
        self._gate = lock_gate(Path(self._folder.name))
        if span:  # torch takes the store for a launcher's. Otherwise rank 0 would host one, on every interface.
            store = {"MASTER_ADDR": span.master_addr, "MASTER_PORT": str(span.master_port)}
            os.environ |= store | {"TORCHELASTIC_USE_AGENT_STORE": "True"}
        layers = stages(spec.source.model, spec.config.pp)
        if len(layers) > 1:
            os.environ["VLLM_PP_LAYER_PARTITION"] = ",".join(str(len(own)) for own in layers)
        self._booting = asyncio.create_task(asyncio.to_thread(self._boot, spec, seed, span))

    def _boot(self, spec: EngineSpec, seed: int, span: Span | None) -> None:
        from vllm import AsyncEngineArgs

        write_folder(spec, folder := Path(self._folder.name, "model"))
        arguments = {"seed": seed} | engine_arguments(spec, folder)
        arguments["worker_cls"] = "mcore_rl.inference.vllm.worker.Worker"
        if ranks_per_gpu() > 1:  # vLLM's own all-reduces map the other ranks' GPUs
            arguments["disable_custom_all_reduce"], os.environ["VLLM_ALLREDUCE_USE_SYMM_MEM"] = True, "0"
        if span:
            arguments |= span._asdict()
            if span.nnodes > spec.config.pp:  # parts of a TP group may share a machine and not see each other's GPUs
                arguments["disable_custom_all_reduce"] = True
        with deaf_multiprocessing():
            self._launch(AsyncEngineArgs(**arguments))

    @abstractmethod
    def _launch(self, arguments: Any) -> None:
        """Starts vLLM's processes from its `AsyncEngineArgs`."""


class Follower(EngineNode):
    """A node other than the first. It has ranks and no scheduler, as with `vllm serve --headless`."""

    def __init__(self, on_gpu: bool) -> None:
        super().__init__(on_gpu, spans_nodes=True)
        self._prepared = asyncio.Event()

    async def run(self, spec: EngineSpec, seed: int, span: Span) -> None:
        """Returns only when one of its ranks has ended."""
        self._begin_boot(spec, seed, span)
        self._prepared.set()
        await self._booting
        await asyncio.to_thread(wait, [worker.proc.sentinel for worker in self._executor.workers])

    async def start(self) -> None:
        await self._prepared.wait()
        self._gate.close()

    def _launch(self, arguments: Any) -> None:
        from vllm.v1.executor.multiproc_executor import MultiprocExecutor

        self._executor = MultiprocExecutor(arguments.create_engine_config(headless=True), monitor_workers=False)
