"""Images in a micro-batch: their positions, and their features in place of their tokens' embeddings."""

from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import cached_property, partial
from typing import Any

import numpy as np
import torch
from megatron.core import parallel_state

from mcore_rl.bridges.source import VISION, Source
from mcore_rl.data.images import ImageReader
from mcore_rl.data.sample import ImageSpan
from mcore_rl.kernels.segments import to_device
from mcore_rl.recipe import Recipe
from mcore_rl.trainer.step.microbatch import MicroBatch, Planned

DECODERS = 8


class VisionInputs:
    """A trained tower is a part of the model's first chunk. A frozen one is loaded when the first image comes."""

    def __init__(self, recipe: Recipe, source: Source, device: torch.device, sequence_parallel: bool) -> None:
        self.trained = recipe.train.vision_tower == "trained"
        self._recipe, self._source, self._device, self._sequence_parallel = recipe, source, device, sequence_parallel
        self._reader = ImageReader(source.folder, recipe.data.max_pixels)
        self._decoders = ThreadPoolExecutor(DECODERS, "images")
        if self.trained:
            source.train_also(VISION)

    def attach(self, chunk: Any) -> None:
        if self.trained and chunk.pre_process:
            chunk.visual = self.tower
            for weight in self.tower.parameters():
                weight.sequence_parallel = self._sequence_parallel  # each TP rank sees only its own tokens' images

    @cached_property
    def tower(self) -> Any:
        from mcore_rl.model.vision import build_tower

        recompute = self.trained and self._recipe.train.recompute != "none"
        tower = build_tower(self._source, getattr(torch, self._recipe.model.dtype), self._device, recompute)
        if not self.trained:
            for name, weight in tower.named_parameters():
                weight.data.copy_(self._source.rows(VISION + name, 0, len(weight)))
        return tower.requires_grad_(self.trained)

    def decoding_ahead(self, batches: Sequence[Planned]) -> list[Planned]:
        """Building one of these also has threads decode its images and the next one's, while the GPU works."""

        def build(number: int) -> MicroBatch:
            for batch in (planned() for planned in batches[number : number + 2]):
                if batch.patches is None:
                    batch.patches = [self._decoders.submit(self._decode, one) for one in self._own(batch)[0]]
            return batches[number]()

        _ = self._reader.processor  # loaded once, and not by every thread
        return [Planned(planned.tokens, partial(build, number)) for number, planned in enumerate(batches)]

    def embed(self, model: Any, batch: MicroBatch) -> torch.Tensor | None:
        """The decoder's input, or None if it is the plain embedding."""
        if not model.pre_process or not (batch.images or self.trained):
            return None
        from mcore_rl.model.vision import encode

        hidden, (own, first), patches = model.embedding(batch.tokens, None), self._own(batch), None
        if batch.patches:
            pixels, grids = zip(*(future.result() for future in batch.patches), strict=True)
            patches = torch.cat([one.to(self._device, non_blocking=True) for one in pixels]), torch.cat(grids)
            batch.patches = []
        features = encode(self.tower, patches)
        places = np.concatenate([np.zeros(0, int), *(one.start - first + np.arange(one.size) for one in own)])
        rows = np.flatnonzero((places >= 0) & (places < len(hidden)))
        chosen = features.index_select(0, to_device(rows, self._device))
        return hidden.index_copy(0, to_device(places[rows], self._device), chosen.unsqueeze(1))

    def _own(self, batch: MicroBatch) -> tuple[list[ImageSpan], int]:
        """Returns the images among this rank's tokens, and the place of its first token in the pack."""
        count = batch.tokens.shape[1]
        first = parallel_state.get_context_parallel_rank() * count
        if self._sequence_parallel:
            count //= parallel_state.get_tensor_model_parallel_world_size()
            first += parallel_state.get_tensor_model_parallel_rank() * count
        return [one for one in batch.images if one.start < first + count and one.start + one.size > first], first

    def _decode(self, image: ImageSpan) -> tuple[torch.Tensor, torch.Tensor]:
        pixels, grid = self._reader.patches([image])
        pixels = pixels.to(getattr(torch, self._recipe.model.dtype))
        if self._device.type == "cuda":
            with torch.cuda.device(self._device):  # a new thread would make a context on the first GPU
                pixels = pixels.pin_memory()
        return pixels, grid
