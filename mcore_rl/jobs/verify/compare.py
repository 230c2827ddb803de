"""Compare the trainer's log-probabilities and gradients with transformers', on any layout."""

import math
import re
from collections import defaultdict
from collections.abc import Iterable
from dataclasses import dataclass, replace
from pathlib import Path

import numpy as np
import torch
from PIL import Image

from mcore_rl.bridges.families import family_of
from mcore_rl.bridges.formats import open_model
from mcore_rl.bridges.source import Source
from mcore_rl.data.images import ImageReader, expand
from mcore_rl.data.sample import Sample
from mcore_rl.jobs.verify.reference import load_reference, plain_tensors, reference_backward, round_as_fp8
from mcore_rl.recipe import Recipe
from mcore_rl.utils.logs import log

FP32_TOLERANCE = 5e-4
BF16_MARGIN = 3.0
"""In bf16, how many times transformers' own error is allowed."""
FP8_MARGIN = 1.5
"""In FP8, how many times the error of transformers with the same rounding."""
LOOSEST_TOLERANCE = 0.5
"""A gradient that is halved or left out is off by 0.5 or 1, so a looser bound shows nothing."""
LOGPROBS = "log-probabilities"
LENGTHS = (150, 65, 64, 37, 90, 3, 2, 1)
"""Around the delta rule's chunk of 64 and below the convolution's width of 4."""


@dataclass
class Finding:
    name: str
    error: float
    tolerance: float

    @property
    def excess(self) -> float:
        """Above 1 for a mismatch."""
        return self.error / self.tolerance if math.isfinite(self.error) else math.inf


def random_samples(vocab_size: int, lengths: Iterable[int] = LENGTHS, seed: int = 0) -> list[Sample]:
    random = np.random.default_rng(seed)
    masks = [np.append(False, random.random(length - 1) < 0.7) for length in lengths]
    return [Sample(random.integers(vocab_size, size=len(mask)), mask) for mask in masks]


def fork(sample: Sample, length: int, rest: Sample) -> Sample:
    """The first tokens of `sample`, and then all of `rest`."""
    return Sample(np.append(sample.tokens[:length], rest.tokens), np.append(sample.loss_mask[:length], rest.loss_mask))


def with_images(samples: list[Sample], reader: ImageReader, token: int, seed: int = 0) -> list[Sample]:
    """Every other sample that is long enough gets images of noise, the first two."""
    random = np.random.default_rng(seed)
    least = math.ceil(((reader.processor.size or {}).get("shortest_edge", 1) / 32**2) ** 0.5)
    for number, sample in enumerate(samples):
        sample.tokens[sample.tokens == token] = 0
        if number % 2 == 0 and len(sample) > 30:
            places = [3, 20][: 2 - bool(number)]
            sample.tokens[places], sample.loss_mask[places] = token, False
            noise = (
                random.integers(256, size=(32 * (least + 1), 32 * (least + at % 3), 3), dtype="u1") for at in places
            )
            samples[number] = expand(sample, token, [reader.read(Image.fromarray(one), Path())[0] for one in noise])
    return samples


def first_layers(source: Source, layers: int | None) -> Source:
    source.model = replace(source.model, mixers=source.model.mixers[:layers])
    source.rules = family_of(source.model.model_type).rules(source.model)
    return source


def verify_on_rank(recipe: Recipe, layers: int | None = None) -> list[Finding]:
    """Run by every rank. Rank 0 returns a finding for each tensor, the worst first."""
    from mcore_rl.trainer import Trainer

    trainer = Trainer(recipe, first_layers(open_model(recipe.model.path), layers))
    log.info(trainer.kernels)
    samples = random_samples(trainer.model.vocab_size, seed=recipe.train.seed)
    media = [trainer.source.config.get(f"{kind}_token_id") or 0 for kind in ("image", "video", "audio")]
    for sample in samples:  # transformers takes no such token for text
        sample.tokens[np.isin(sample.tokens, media)] = 0
    if vision := trainer.vision.trained:
        reader = ImageReader(trainer.source.folder, recipe.data.max_pixels)
        samples = with_images(samples, reader, trainer.source.config["image_token_id"], recipe.train.seed)
    if recipe.train.share_prefixes is not False:
        samples += [fork(samples[1], length, samples[3]) for length in (40, 50)]
    logprobs = torch.from_numpy(np.concatenate(trainer.forward_backward(samples).logprobs))
    ours = {name: tensor.cpu() for name, tensor in trainer.export_weights("gradient") if trainer.rank == 0}
    if trainer.rank:
        return []
    ours[LOGPROBS] = logprobs

    def reference(dtype: torch.dtype) -> dict[str, torch.Tensor]:
        model = load_reference(Path(recipe.model.path), dtype, layers).to(trainer.device)
        if recipe.model.fp8 and dtype == torch.bfloat16:
            round_as_fp8(model, recipe.model.backend)
        with torch.backends.cudnn.flags(enabled=True, allow_tf32=False):
            results = {LOGPROBS: reference_backward(model, samples)} | plain_tensors(model, True, vision)
        return {name: tensor.cpu() for name, tensor in results.items()}

    exact = reference(torch.float32)
    if trainer.dtype == torch.float32:
        findings = [Finding(name, error, FP32_TOLERANCE) for name, error in errors(ours, exact, math.inf).items()]
    else:
        # One small tensor's rounding error is a matter of luck, so take the worst of its kind over all layers.
        rounding: dict[str, float] = defaultdict(lambda: 2.0**-9)
        for name, error in errors(reference(torch.bfloat16), exact, 2).items():
            rounding[_kind(name)] = max(rounding[_kind(name)], error)
        found, margin = errors(ours, exact, 2).items(), FP8_MARGIN if recipe.model.fp8 else BF16_MARGIN
        findings = [Finding(name, error, margin * rounding[_kind(name)]) for name, error in found]
    return sorted(findings, key=lambda finding: -finding.excess)


def errors(actual: dict[str, torch.Tensor], expected: dict[str, torch.Tensor], order: float) -> dict[str, float]:
    """The norm of each tensor's difference over the norm of the tensor. A layer's experts count as one tensor."""
    norms: dict[str, list[list[float]]] = defaultdict(list)
    for name in actual.keys() | expected.keys():
        pair = [math.inf, 1.0]  # a tensor that only one side has
        if name in actual and name in expected:
            difference = actual[name].float() - expected[name].float()
            pair = [torch.linalg.vector_norm(t.float(), order).item() for t in (difference, expected[name])]
        norms[re.sub(r"\.experts\.\d+\.", ".experts.*.", name)].append(pair)
    totals = {name: np.linalg.norm(pairs, order, axis=0) for name, pairs in norms.items()}
    return {name: float(difference / max(size, 1e-30)) for name, (difference, size) in totals.items()}


def _kind(name: str) -> str:
    return re.sub(r"\d+", "", name)
