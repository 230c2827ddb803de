"""What every contender is given: a published shape with random weights, and the same samples."""

import json
import zlib
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch

from mcore_rl.bridges.families import family_of, read_architecture
from mcore_rl.bridges.locate import write_json
from mcore_rl.bridges.naming import as_published
from mcore_rl.bridges.rules import plain_shapes
from mcore_rl.bridges.source import Source
from mcore_rl.bridges.tensor_files import Spec, TensorReader
from mcore_rl.data.packing.packer import pack
from mcore_rl.data.sample import Sample
from mcore_rl.recipe import Recipe
from mcore_rl.toy.model import toy_config

LENGTHS: list[int] = json.loads(Path(__file__).with_name("chat_lengths.json").read_text())
_KEYS = ("num_hidden_layers", "hidden_size", "num_attention_heads", "num_key_value_heads", "linear_num_value_heads")
_EXPERTS = {"num_experts": 256, "num_experts_per_tok": 8, "moe_intermediate_size": 512}
SHAPES: dict[str, tuple[tuple[int, ...], dict[str, Any]]] = {
    "0.8B": ((24, 1024, 8, 2, 16), {"intermediate_size": 3584}),
    "2B": ((24, 2048, 8, 2, 16), {"intermediate_size": 6144}),
    "4B": ((32, 2560, 16, 4, 32), {"intermediate_size": 9216}),
    "9B-8-layers": ((8, 4096, 16, 4, 32), {"intermediate_size": 12288, "tied": False}),
    "9B": ((32, 4096, 16, 4, 32), {"intermediate_size": 12288, "tied": False}),
    "27B-4-layers": ((4, 5120, 24, 4, 48), {"intermediate_size": 17408, "tied": False}),
    "27B-16-layers": ((16, 5120, 24, 4, 48), {"intermediate_size": 17408, "tied": False}),
    "35B-A3B-4-layers": (
        (4, 2048, 16, 2, 32),
        _EXPERTS | {"shared_expert_intermediate_size": 512, "moe": True, "tied": False},
    ),
}
SHAPES["35B-A3B"] = (40, *SHAPES["35B-A3B-4-layers"][0][1:]), SHAPES["35B-A3B-4-layers"][1]


def device() -> str:
    return "cuda" if torch.cuda.is_available() else "cpu"


def config_of(shape: str) -> dict[str, Any]:
    """The text model's config.json. `toy` and `toy-moe` are for trying a benchmark on CPU."""
    if (published := Path(__file__).with_name("shapes") / f"{shape}.json").exists():
        return json.loads(published.read_text())
    if shape.startswith("toy"):
        return toy_config(moe=shape == "toy-moe")["text_config"]
    sizes, others = SHAPES[shape]
    shared = {"vocab_size": 248320, "head_dim": 256, "linear_num_key_heads": 16, "max_position_embeddings": 262144}
    shared |= {"linear_key_head_dim": 128, "linear_value_head_dim": 128}
    config = toy_config(**shared, **others, **dict(zip(_KEYS, sizes, strict=True)))["text_config"]
    config["rope_parameters"] |= {"rope_theta": 1e7, "mrope_section": [11, 11, 10]}
    return config


class RandomSource(Source):
    """Weights that are drawn as they are read, so that nothing large is written."""

    most_readers = 1

    def __init__(self, folder: Path, config: dict[str, Any]) -> None:
        write_json(folder / "config.json", config)
        model = read_architecture(config)
        shapes = plain_shapes(family_of(model.model_type).rules(model))
        stored = dict(as_published(name, shape, model) for name, shape in shapes.items())
        super().__init__(folder, {name: Spec("BF16", shape) for name, shape in stored.items()}, TensorReader([]))

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        generator = torch.Generator(device()).manual_seed(zlib.crc32(name.encode()) + start)
        values = torch.randn(stop - start, *self.naming.shapes[name][1:], generator=generator, device=device())
        scales = "norm" in name and (not self.model.zero_centred_norms or "linear_attn" in name)
        return (0.02 * values + scales).bfloat16()


def samples_of(lengths: list[int], vocab_size: int, supervised: float = 1.0, seed: int = 0) -> list[Sample]:
    """Random tokens, of which the last `supervised` share of each sample are targets."""
    draw = np.random.default_rng(seed)
    return [Sample(draw.integers(vocab_size, size=n), np.arange(n) > int(n * (1 - supervised))) for n in lengths]


def packed(samples: list[Sample], size: int, multiple: int = 1) -> list[tuple[torch.Tensor, torch.Tensor, list[int]]]:
    """For a peer, the packs that the Trainer would make: tokens [1, T], boundaries, and the samples' lengths.

    Where T has to be a multiple, the last sample is cut, in the peer's favour.
    """
    batches = []
    for members in pack([len(sample) for sample in samples], size)[0]:
        lengths = [len(samples[index]) for index in members]
        lengths[-1] -= sum(lengths) % multiple
        tokens = torch.from_numpy(np.concatenate([samples[index].tokens for index in members]))[: sum(lengths)]
        bounds = torch.tensor([0, *lengths]).cumsum(0).int()
        batches.append((tokens[None].to(device()), bounds.to(device()), lengths))
    return batches


def fresh_lengths(seed: int) -> list[int]:
    """As many tokens as LENGTHS has, drawn from a log-normal fit of them."""
    draw, logs = np.random.default_rng(seed), np.log(LENGTHS)
    lengths = np.exp(draw.normal(logs.mean(), logs.std(), 10 * len(LENGTHS))).astype(int).clip(16, 8192)
    return lengths[lengths.cumsum() <= sum(LENGTHS)].tolist()


class Responses(NamedTuple):
    """Those of one step, 8 to each prompt."""

    prompts: int
    median: int
    longest: int

    @property
    def lengths(self) -> list[int]:
        """Long-tailed, as real responses are."""
        drawn = np.random.default_rng(0).lognormal(np.log(self.median), 0.8, 8 * self.prompts)
        return drawn.clip(2, self.longest).astype(int).tolist()


RESPONSES = {"short": Responses(64, 256, 1024), "medium": Responses(16, 640, 2560), "long": Responses(8, 2048, 8192)}
RESPONSES["toy"] = Responses(2, 8, 16)
ACCEPTANCES = {"good": [0.82, 0.66, 0.52], "useless": [0.0, 0.0, 0.0]}
"""For each of three drafts, how often it is accepted. `good` comes to 3.0 tokens a step."""


def fix_acceptance(recipe: Recipe, name: str) -> None:
    """Random weights have no real acceptance, so vLLM pretends one. That biases the samples, and a run refuses it."""
    from mcore_rl.inference.vllm import engine

    engine.FIXED = tuple(argument for argument in engine.FIXED if argument != "speculative_config")
    synthetic = {"rejection_sample_method": "synthetic", "synthetic_acceptance_rates": ACCEPTANCES[name]}
    recipe.rollout.engine_args["speculative_config"] = synthetic
