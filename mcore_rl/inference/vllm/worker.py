"""The process in which vLLM runs a model. vLLM imports this module there, by the name of `Worker`."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, nullcontext
from pathlib import Path
from typing import Any

import torch
from vllm.config import set_current_vllm_config
from vllm.platforms import current_platform

from mcore_rl.bridges.families.blocks import EMBEDDING
from mcore_rl.bridges.formats import open_model
from mcore_rl.bridges.locate import COMPANION
from mcore_rl.bridges.naming import multimodal_name
from mcore_rl.bridges.source import VISION
from mcore_rl.distributed.devices import as_own_host, ranks_per_gpu
from mcore_rl.inference.layout import OUTSIDE_TORCH
from mcore_rl.inference.processes import exit_with_owner, wait_at_gate
from mcore_rl.inference.rope import Rotation
from mcore_rl.inference.transfer.buckets import first_line
from mcore_rl.inference.transfer.channels import Endpoint, Rendezvous, locate
from mcore_rl.inference.transfer.loader import Loader
from mcore_rl.inference.transfer.receiver import Receiver
from mcore_rl.inference.transfer.routes import HEAD, Location, TensorSet
from mcore_rl.inference.vllm import fp8_experts
from mcore_rl.inference.vllm.adapter import load_adapter, receive_factors
from mcore_rl.inference.vllm.decoding.passes import Passes
from mcore_rl.inference.vllm.drafts.drafter import Drafter
from mcore_rl.inference.vllm.environment import FP8_GROUP, OUR_KERNELS, RENDEZVOUS
from mcore_rl.patches import adapted_heads, flashinfer_jit, parallel_autotuning

flashinfer_jit.apply()

if current_platform.is_cpu():
    from mcore_rl.patches.vllm_cpu.worker import TorchCpuWorker as Base
else:
    from vllm.v1.worker.gpu_worker import Worker as Base  # type: ignore[no-redef]

    from mcore_rl.inference.vllm import layers

ON_EVERY_STAGE = {"embed_tokens.": EMBEDDING, "visual.": VISION, "vision_tower.": VISION, "embed_vision.": VISION}
ON_EVERY_STAGE["model.norm."] = HEAD
"""vLLM may build these modules, with such names, also on the pipeline stages that never run them."""


class Worker(Base):
    """Its calls for updates return their failures: after an exception, vLLM leaves the other ranks' answers unread."""

    _drafter: Drafter | None = None

    def __init__(self, **options: Any) -> None:
        exit_with_owner()
        if ranks_per_gpu() > 1 and not current_platform.is_cpu():
            os.environ |= as_own_host(f"{os.environ['NCCL_HOSTID']}-{options['rank']}")
            options["local_rank"] %= current_platform.device_count()
        # On one node, vLLM's ranks would meet at a TCP store, which listens on every interface whatever its address.
        super().__init__(**options | {"distributed_init_method": f"file://{os.environ[RENDEZVOUS]}"})

    def init_device(self) -> None:
        wait_at_gate()
        super().init_device()
        self._receiver = Receiver(self.device)
        self._passes = Passes(super().execute_model, super().sample_tokens, not current_platform.is_cpu())
        if not current_platform.is_cpu():
            parallel_autotuning.apply()

    def load_model(self, **options: Any) -> None:
        lora, drafts = self.vllm_config.lora_config, self.speculative_config
        adapts_depth = drafts and drafts.uses_dynamic_speculative_decoding()
        if adapts_depth and current_platform.supports_fp8():
            drafts.draft_lm_head_quantization = "fp8"  # most of a draft's time. The model verifies with its own
        self._fp8_group = self.vllm_config.additional_config.get(FP8_GROUP, 0)
        if self._fp8_group:
            fp8_experts.install(self._fp8_group)
        with adapted_heads.loading(lora, current_platform.is_cpu()) if lora else nullcontext():
            super().load_model(**options)
        if adapts_depth:
            drafts.draft_lm_head_quantization = None  # or vLLM refuses to reload in place. See `_reloading`
            self._drafter = Drafter(self.model_runner.speculator)
        if self.vllm_config.additional_config.get(OUR_KERNELS):
            layers.use_our_logprobs()
            layers.use_our_adapters(self.get_model())
            fp8_experts.fuse_adapter()

    def execute_model(self, scheduler_output: Any) -> Any:
        if self._drafter:
            self._drafter.rests = getattr(scheduler_output, "drafter_rests", False)
        return self._passes.execute(scheduler_output)

    def sample_tokens(self, grammar_output: Any) -> Any:
        return self._passes.sample(grammar_output)

    def determine_available_memory(self) -> int:
        """Counts this process alone. vLLM measures the whole GPU, on which the trainer is warming up meanwhile."""
        if current_platform.is_cpu() or self.cache_config.kv_cache_memory_bytes:
            return super().determine_available_memory()
        torch.cuda.reset_peak_memory_stats()
        with set_current_vllm_config(self.vllm_config):
            self.model_runner.profile_run()
        torch.cuda.empty_cache()
        return self.requested_memory - torch.cuda.max_memory_allocated() - OUTSIDE_TORCH

    def sleep(self, level: int = 1) -> None:
        """vLLM ends by asserting that the GPU has more free memory, which any other process on it can undo."""
        try:
            super().sleep(level)
        except AssertionError as error:
            if "Memory usage increased" not in str(error):
                raise

    def set_rotation(self, rotation: list[Any]) -> None:
        for model in filter(None, (self.get_model(), self.get_draft_model())):
            Rotation(*rotation).write_into(model)

    def return_supports(self, on: bool) -> None:
        if sampler := getattr(self.model_runner, "sampler", None):  # only the last stage has one
            sampler.return_sampling_mask = on

    def locate(self) -> Location:
        return locate(self.device)

    def expect(self, shards: list[dict[str, Any]], shapes: dict[str, list[int]], renamed: dict[str, str]) -> None:
        shard = self._shard = TensorSet(**{field: frozenset(members) for field, members in shards[self.rank].items()})
        own = {name: shape for name, shape in shapes.items() if name in shard}
        unused = [theirs for theirs, module in ON_EVERY_STAGE.items() if module not in shard.dense]
        unused += [".ngram_embedding.", "mtp_head.lm_head."]  # no update has them; vLLM derives the second
        self._loader = Loader(self.get_model(), self.get_draft_model(), own, renamed, unused, self._reloading)

    @torch.no_grad()
    def read_ngram_tables(self, folder: str) -> None:
        """They are frozen, and vLLM keeps them in host memory, also while it sleeps."""
        path = Path(folder)
        for table in open_model(path.parent if path.name == COMPANION else path).ngram_tables.values():
            self.get_model().load_weights((multimodal_name(name), tensor) for name, tensor in table.tensors())

    def open_channels(self, rendezvous: list[Any], ends: list[list[Any]]) -> str | None:
        return self._receiver.open(Rendezvous(*rendezvous), [Endpoint(*end) for end in ends[self.rank]])

    def take_update(self, files: list[Any] | None) -> str | None:
        return self._loader.update(self._receiver, files, self._fp8_group)

    def take_adapter(self, shapes: dict[str, list[int]], rank: int, alpha: float, multimodal: bool) -> str | None:
        own = {name: shape for name, shape in shapes.items() if name in self._shard}
        try:
            load_adapter(self.model_runner, receive_factors(self._receiver, own), rank, alpha, multimodal)
        except Exception as error:
            return first_line(error)
        return None

    @contextmanager
    def _reloading(self) -> Iterator[None]:
        """vLLM rearranges some weights after loading, and derives tensors from others, such as latent attention's."""
        from vllm.model_executor.layers.quantization.online import lm_head
        from vllm.model_executor.model_loader.reload import finish_reload, start_reload

        models = [(self.get_model(), self.model_config)]
        if mtp_head := self.get_draft_model():
            models.append((mtp_head, self.speculative_config.draft_model_config))
            lm_head.share_source_lm_heads(mtp_head)  # or its FP8 copy would be written over the model's output layer
        with set_current_vllm_config(self.vllm_config):
            for model, _ in models:
                start_reload(model)
            with _without_adapters(self.get_model()):
                yield
            for model, config in models:
                finish_reload(model, config, self.device)
        if mtp_head:
            lm_head.restore_quantized_lm_heads(mtp_head, refresh=False)
        self.model_runner.on_target_weights_replaced()


@contextmanager
def _without_adapters(model: torch.nn.Module) -> Iterator[None]:
    """The layers that hold adapters change the parameters' names, by which some families load their weights."""
    from vllm.lora.layers import BaseLayerWithLoRA

    wrapped = [(name, one) for name, one in model.named_modules() if isinstance(one, BaseLayerWithLoRA)]
    for name, one in wrapped:
        model.set_submodule(name, one.base_layer)
    try:
        yield
    finally:
        for name, one in wrapped:
            model.set_submodule(name, one)
