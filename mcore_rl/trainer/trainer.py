"""One model in training, spread over all ranks."""

import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager, nullcontext
from dataclasses import replace
from functools import cached_property, partial
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig, finalize_model_grads

from mcore_rl.algorithms.loss import Loss
from mcore_rl.bridges.families.blocks import DRAFTER, value_head
from mcore_rl.bridges.formats import open_model
from mcore_rl.bridges.fp8_base import Fp8Base
from mcore_rl.bridges.locate import read_json
from mcore_rl.bridges.ownership import MANIFEST
from mcore_rl.bridges.rules import plain_shapes
from mcore_rl.bridges.source import Source
from mcore_rl.data.sample import Sample
from mcore_rl.distributed import world
from mcore_rl.distributed.devices import keep_launch_order
from mcore_rl.distributed.interrupt import Interrupt
from mcore_rl.kernels.choice import check_device, describe_kernels
from mcore_rl.model.build import build_chunks, megatron_config
from mcore_rl.model.lora import add_adapters, switched_off
from mcore_rl.model.lora_choice import check_base_dtype, choose_lora, stored_targets
from mcore_rl.model.mtp import sum_embedding_gradients
from mcore_rl.patches import packed_batches
from mcore_rl.recipe import Recipe
from mcore_rl.recipe.layout import check_fp8
from mcore_rl.trainer.checkpoint.export import export_adapter, export_model
from mcore_rl.trainer.checkpoint.provenance import describe_training
from mcore_rl.trainer.checkpoint.saving import Save
from mcore_rl.trainer.checkpoint.state import Contents, fill, load_checkpoint, load_frozen, load_weights
from mcore_rl.trainer.memory import recompute
from mcore_rl.trainer.memory.fp8_layers import Fp8Layers, Fp8Weight
from mcore_rl.trainer.memory.fsdp import Sharding
from mcore_rl.trainer.memory.offload import FrozenOffloader, HostCopies, Offloader, Reference, explaining_memory
from mcore_rl.trainer.memory.pinned import short_nodes
from mcore_rl.trainer.optim.optimizer import Held, Optimizer
from mcore_rl.trainer.optim.overlap import WeightGathers
from mcore_rl.trainer.share import Share
from mcore_rl.trainer.step.flops import peak_flops
from mcore_rl.trainer.step.heads import add_heads
from mcore_rl.trainer.step.outcome import Outcome
from mcore_rl.trainer.step.passes import Passes
from mcore_rl.trainer.step.vision import VisionInputs
from mcore_rl.trainer.step.wanted import Wanted
from mcore_rl.trainer.weights import NamedTensors, Weights
from mcore_rl.utils.logs import log


class Trainer:
    """Every rank makes the same calls with the same arguments, the whole batch included, and gets the same results.

    It reads the recipe's `model`, `parallel`, `train`, `lora`, `critic` and `data.layout`. A process has one at a time.
    """

    interrupt: Interrupt | None = None
    """Set on every rank, it lets a pass or an export be given up, with `Interrupted`, when a stop is requested."""

    has_optimizer = True
    """A benchmark's subclass may do without, to time the passes of a model whose optimizer would not fit."""

    @explaining_memory()
    def __init__(
        self, recipe: Recipe, source: Source | None = None, checkpoint: Path | None = None, trainable: bool = True
    ) -> None:
        """Start from `source`, by default the model at `model.path`, or resume it from `checkpoint`.

        Unless it is `trainable` it has no gradients and no optimizer, and can only score.
        """
        self.recipe, self.source = recipe, source or open_model(recipe.model.path)
        if checkpoint is None and trainable and recipe.train.init_from:
            checkpoint = Path(recipe.train.init_from).expanduser()
        checkpoint = Path(checkpoint) if checkpoint else None
        if not dist.is_initialized():
            keep_launch_order(recipe.parallel)
            world.join()
        self.rank, self.device = dist.get_rank(), world.current_device()
        manifest = read_json(checkpoint / MANIFEST) if checkpoint and (checkpoint / MANIFEST).is_file() else {}
        targets = stored_targets(recipe.lora, self.source, manifest.get("lora", {}).get("adapters"))
        self.lora = choose_lora(replace(recipe.lora, targets=targets or recipe.lora.targets), self.source)
        check_base_dtype(recipe, self.lora)
        self.model, self.dtype = self.source.model, getattr(torch, recipe.model.dtype)
        self.parallel = world.layout_for_ranks(recipe.parallel, self.model, dist.get_world_size())
        if recipe.model.fp8:
            check_fp8(self.parallel.tp, self.model, recipe.model.backend)
        self._start_megatron()
        self.share = Share(self)

        backend, fp8 = recipe.model.backend, recipe.model.fp8
        check_device(backend, fp8, self.device)
        layout = packed_batches.apply(recipe.data.layout, self.device)
        self.kernels = describe_kernels(self.model, self.device, self.dtype, layout, fp8)

        by_megatron = "none" if recompute.is_ours(recipe) else recipe.train.recompute
        config = megatron_config(self.model, self.parallel, self.dtype, by_megatron, fp8 and backend == "te")
        in_fp8 = Fp8Base(self.source).parameters if self.lora and self.lora.base == "fp8" else frozenset()
        chunks = build_chunks(self.model, self.parallel, config, backend, fp8, hollow=in_fp8)
        self.vision = VisionInputs(recipe, self.source, self.device, self.parallel.sp and self.parallel.tp > 1)
        self.vision.attach(chunks[0])
        self._adapters = [one for chunk in chunks for one in add_adapters(chunk, self.lora)] if self.lora else []
        added = add_heads(chunks, recipe, self.source) + (self.lora.rules if self.lora else [])
        self.weights = Weights(chunks, self.source, added)
        self._reference: Reference | None = None
        self._adapts_reference, self._reference_tables = False, self.source.ngram_tables
        for shard in self.weights.shards:
            frozen = shard.rule.frozen or (recipe.train.freeze_router and ".router." in shard.rule.parameter)
            shard.weight.frozen = frozen  # type: ignore[attr-defined]
            shard.fp8 = Fp8Weight(shard.weight) if shard.rule.parameter in in_fp8 else None
        self.fp8_layers = Fp8Layers(chunks, [shard.fp8 for shard in self.weights.shards if shard.fp8])
        self._overlap = trainable and self.parallel.overlap and (self.parallel.dp or 1) * self.parallel.cp > 1
        self._optimizer: Optimizer | None = None
        self._chunks, self.sharding = chunks, self._shard(chunks, trainable) if self.parallel.fsdp else None
        if trainable:
            settings = recipe.train, self.dtype, self._overlap, self.weights.trained, self.parallel.fsdp
            with self.sharding.hidden() if self.sharding else nullcontext():
                self._chunks = self._distribute(chunks, config)
                self._optimizer = Optimizer(self._chunks, *settings) if self.has_optimizer else None
        self._gathers = WeightGathers(self._chunks if self._overlap else [])
        self.passes = Passes(self, self._chunks, padded=layout == "padded")
        self._save: Save | None = None
        self._copies: HostCopies | None = None
        self._prepared = self._saves_live_state = False
        if trainable and recipe.output:
            self.prepare_save()
        load_weights(self.source, self.weights, self._optimizer, frozen_only=trainable and checkpoint is not None)
        if checkpoint is None:
            new = [shard for shard in self.weights.shards if shard.rule.parameter in self.weights.added]
            fill(new, self._initial, self._optimizer)
        else:
            self.load(checkpoint)

    @property
    def optimizer(self) -> Optimizer:
        if self._optimizer is None:
            raise ValueError("This Trainer was made with trainable=False, and can only score.")
        return self._optimizer

    @property
    def peak_flops(self) -> float:
        """The operations a second that all ranks' devices could do together."""
        return peak_flops(self.device, self.dtype) * dist.get_world_size()

    def forward_backward(
        self,
        samples: Sequence[Sample],
        loss: Loss | Callable[..., Any] | None = None,
        weights: Sequence[float] | None = None,
        temperature: float = 1.0,
    ) -> Outcome:
        """Replace the gradient by that of this batch's loss, by default cross-entropy.

        The loss is the sum over targets, each times its sample's weight. Without `weights` it is their mean.
        """
        return self.passes.forward_backward(samples, loss, weights, temperature)

    def zero_gradients(self) -> None:
        if self.has_optimizer:
            self.optimizer.free_sharded_gradients()
        for chunk in self._chunks:
            chunk.zero_grad_buffer()

    def score(
        self, samples: Sequence[Sample], temperature: float = 1.0, top_k: int = 0, ids: str | None = None
    ) -> Outcome:
        """The log-probabilities, entropies and values, without a gradient.

        It can also score the `top_k` likeliest tokens at each target, and those in the target data named `ids`.
        """
        return self.passes.score(samples, temperature, Wanted(ids, top_k))

    def logprobs(self, samples: Sequence[Sample], temperature: float = 1.0) -> list[np.ndarray]:
        """For each sample, the log-probability of each target."""
        return self.score(samples, temperature).logprobs

    def set_reference(self, source: Source) -> None:
        """Keep a second model's weights, in host memory, for `as_reference`."""
        if self.lora and self.lora.base == "fp8" and source is not self.source:
            raise ValueError("With lora.base=fp8 the reference can only be the model that the trainer began with.")
        own = {rule.parameter for rule in self.source.rules if not rule.parameter.startswith(DRAFTER)}
        shards = [shard for shard in self.weights.shards if shard.rule.parameter in own]
        self._reference, self._adapts_reference = None, False  # its memory is free for the next
        self._reference_tables = source.ngram_tables
        if self.source.aliases:
            source.untie()
        if not (self.lora and source is self.source):
            self._reference = Reference(shards, source.rows)
        elif self.lora.folder:  # the run began with this adapter on the base
            factors = {rule.parameter for rule in self.lora.rules}
            shards = [shard for shard in self.weights.shards if shard.rule.parameter in factors]
            self._reference, self._adapts_reference = Reference(shards, self.lora.initial), True

    @contextmanager
    def as_reference(self) -> Iterator[None]:
        """Passes inside the block run the reference. With LoRA it is the starting model, unless one has been set."""
        if not (self._reference or self.lora):
            raise ValueError("There is no reference. Call set_reference first.")
        if self.lora and self.lora.folder and not self._reference:
            self.set_reference(self.source)
        self.await_weights()  # a gather ends by copying into the parameters, so none may be left for this pass
        if self.sharding and self._reference and self._save and self._saves_live_state:
            self._save.wait_for_own_files()
        unused = [] if self._adapts_reference else self._adapters
        with self._reference.swapped_in() if self._reference else nullcontext(), switched_off(unused):
            batcher = self.passes.batcher
            own, batcher.ngram_tables = batcher.ngram_tables, self._reference_tables
            try:
                yield
            finally:
                batcher.ngram_tables = own

    @explaining_memory()
    def step(self, lr: float | None = None) -> float:
        """Update the weights. Returns the gradient's norm before clipping; if not finite, the step is skipped."""
        self.await_weights()
        if self._save and self._saves_live_state:
            self._save.wait_for_own_files()
        norm = self.optimizer.step(self.recipe.train.lr if lr is None else lr, self.recipe.critic.lr)
        self._gathers.start()
        return norm

    def scale_adapters(self, scale: float) -> None:
        assert self.lora is not None
        self.lora.alpha = scale * self.lora.rank
        for adapter in self._adapters:
            adapter.scale = scale

    def await_weights(self) -> None:
        """Gather the last step's weights now, not during the next pass. All ranks call it before reading parameters."""
        self._gathers.finish()

    def export_weights(self, held: Held | None = None) -> NamedTensors:
        """The weights, or something that the optimizer holds for them, whole and under plain Hugging Face names.

        The weights are the model's, with adapters merged. The optimizer holds only what is trained, adapters and
        value head included. A tensor may be a view of the trainer's memory: copy what has to outlast the next step.
        """
        self.await_weights()
        if held:
            return self.weights.stream(partial(self.optimizer.gather, held=held), self.weights.trained_rules)
        tensors = self.weights.stream(rules=self.source.rules)
        if not (lora := self.lora):
            return tensors
        factors = dict(self.weights.stream(rules=lora.rules))
        return ((name, lora.merge(name, 0, tensor, factors, tensor.dtype)) for name, tensor in tensors)

    def export(self, folder: str | Path) -> None:
        """Write a Hugging Face folder with all of the source's tensors and files."""
        self.await_weights()
        self._describe()
        if Path(folder).resolve() == self.source.folder.resolve():  # a save reads the untrained tensors from there
            self.finish_save()
        export_model(Path(folder), self.weights, self.optimizer, self.source, self.dtype, self.lora, self.interrupt)

    def export_adapter(self, folder: str | Path) -> None:
        """Write the adapters, in fp32, as a folder that PEFT loads."""
        if not self.lora:
            raise ValueError("There are no adapters. Set lora.rank.")
        export_adapter(Path(folder), self.weights, self.optimizer, self.source, self.recipe.model.path, self.lora)

    def prepare_save(self) -> None:
        """Begin to pin the host memory for saves that do not wait. A recipe with an `output` has it done at once."""
        if not self._prepared:
            self._prepared = True
            self._describe()
            size = 0 if self._copies else sum(tensor.nbytes for tensor in self.optimizer.state().values())
            if not (short := short_nodes(size)):
                self._host_copies()
            elif self.rank == 0:  # under Ray no rank is the main process, and only this level is shown
                log.error(f"{short[0]} has no room for a copy of the optimizer's state, so steps will wait for saves.")

    def save(self, folder: str | Path, progress: dict[str, Any] | None = None, wait: bool = True) -> None:
        """Write a training checkpoint. `progress` is any JSON that `load` should return.

        Without `wait` it returns once the state is copied to the host. Call `finish_save` before the process ends.
        """
        if self._save and not self._save.settled:
            self.finish_save()
        began, self._save = time.monotonic(), None
        self._describe()
        if not wait:
            self.prepare_save()
        manifest = self._contents.manifest(progress or {})
        self._saves_live_state = not self._copies
        jobs = self._contents.jobs(self._copies.refreshed() if self._copies else {})
        self._save = Save(Path(folder), jobs, manifest, began)
        if wait:
            self.finish_save()

    def finish_save(self, wait: bool = True) -> bool:
        """Returns whether the last checkpoint is whole and in its place. Raises RunError if it could not be written."""
        return self._save is None or self._save.finish(wait)

    def load(self, folder: str | Path) -> dict[str, Any]:
        """Take weights and optimizer state from a training checkpoint of any layout.

        A trainer that is not trainable takes only the weights, and also from any other folder that `model.path` takes.
        """
        self.await_weights()
        if self._optimizer is None:
            return load_frozen(Path(folder).expanduser(), self.weights, self.source, self.lora)
        if self._save and not self._save.settled:
            self.finish_save()
        return load_checkpoint(Path(folder), self.weights, self.optimizer, self.source, self.lora)

    def offload(self) -> None:
        """Leave only the weights on the GPU, and of an FP8 base only what is not rounded.

        Until `onload`, the trainer can score, save and export, but not train.
        """
        self.await_weights()
        self.optimizer.free_sharded_gradients()
        if not self._offloader.away:
            if self._save and self._offloader.kept:
                self._save.wait_for_own_files()
            self._offloader.offload(self._host_copies().refreshed() if self._offloader.kept else {})
            self._base_offloader.offload(self._base_offloader.copies)
        self.release_memory()

    @explaining_memory()
    def onload(self) -> None:
        if self._offloader.away:
            self._offloader.onload()
            self._base_offloader.onload()

    def start_trace(self) -> None:
        """Profiles the ranks of the first data-parallel replica, until `write_trace`."""
        self._profiler = None if self.share.index else torch.profiler.profile()
        if self._profiler:
            self._profiler.start()

    def write_trace(self, folder: Path) -> None:
        if profiler := vars(self).pop("_profiler"):
            profiler.stop()
            folder.mkdir(parents=True, exist_ok=True)
            profiler.export_chrome_trace(str(folder / f"rank-{self.rank}.json.gz"))

    def release_memory(self) -> None:
        """Give what torch has cached back to the GPU, for another process."""
        torch.cuda.empty_cache()

    @cached_property
    def _offloader(self) -> Offloader:
        buffers = [buffer for chunk in self._chunks for buffer in chunk.buffers + chunk.expert_parallel_buffers]
        return Offloader(self.optimizer.own_tensors(), [buffer.grad_data for buffer in buffers], self.device)

    @cached_property
    def _base_offloader(self) -> FrozenOffloader:
        stored = [tensor for shard in self.weights.shards if shard.fp8 for tensor in shard.fp8.stored]
        return FrozenOffloader(stored, self.device)

    @cached_property
    def _contents(self) -> Contents:
        return Contents(self.weights, self.optimizer, self.source, self.dtype, self.lora)

    def _host_copies(self) -> HostCopies:
        self._copies = self._copies or HostCopies(list(self.optimizer.state().values()), self.device)
        return self._copies

    def _start_megatron(self) -> None:
        world.start_megatron(self.parallel, self.recipe.train.seed)

    def _describe(self) -> None:
        if self.rank == 0 and not self.source.replaced_files:
            describe_training(self.source, self.recipe)

    def _initial(self, name: str, start: int, stop: int) -> torch.Tensor:
        if self.lora and name in self.lora.shapes:
            return self.lora.initial(name, start, stop, self.recipe.train.seed)
        return torch.zeros(plain_shapes(value_head(self.model))[name])

    def _shard(self, chunks: list[Any], trainable: bool) -> Sharding:
        embeds_once = not (self.model.tied_head or (self.recipe.train.mtp_loss and self.parallel.pp > 1))
        return Sharding(chunks, self.weights.shards, self.dtype, trainable, embeds_once)

    def _distribute(self, chunks: list[Any], config: Any) -> list[Any]:
        options = DistributedDataParallelConfig(
            use_distributed_optimizer=True,
            grad_reduce_in_fp32=True,
            overlap_grad_reduce=self._overlap,
            overlap_param_gather=self._overlap,
        )
        wrapped = [DistributedDataParallel(config, options, chunk) for chunk in chunks]
        # Without the count of tokens, Megatron leaves the gradient's scale alone.
        config.finalize_model_grads_func = lambda model, _tokens, **options: self._finish_gradients(model, **options)
        if self._overlap:
            config.no_sync_func = [chunk.no_sync for chunk in wrapped] if len(wrapped) > 1 else wrapped[0].no_sync
        return wrapped

    def _finish_gradients(self, chunks: list[Any], **options: Any) -> None:
        self._gathers.finish()
        finalize_model_grads(chunks, **options)
        self._gathers.mark_current()
        if self.recipe.train.mtp_loss:
            sum_embedding_gradients([chunk.module for chunk in chunks])
