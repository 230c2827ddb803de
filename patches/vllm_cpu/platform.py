"""vLLM's CPU platform, told not to look for compiled code."""

from typing import Any

from vllm.platforms.cpu import CpuPlatform


class TorchCpuPlatform(CpuPlatform):
    ranks_on_node = 1

    @classmethod
    def device_count(cls) -> int:
        """By this vLLM tells which ranks of an engine share a node."""
        return cls.ranks_on_node

    @classmethod
    def import_kernels(cls) -> None:
        pass

    @classmethod
    def check_and_update_config(cls, config: Any) -> None:
        if config.parallel_config.worker_cls == "auto":
            config.parallel_config.worker_cls = f"{__package__}.worker.TorchCpuWorker"
        super().check_and_update_config(config)
        config.compilation_config.custom_ops = ["none"]
        if config.parallel_config.world_size == 1:  # a process of its own would only serve to bind threads
            config.parallel_config.distributed_executor_backend = "uni"

    @classmethod
    def get_device_communicator_cls(cls) -> str:
        return "vllm.distributed.device_communicators.base_device_communicator.DeviceCommunicatorBase"
