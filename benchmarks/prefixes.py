"""An update with and without shared prefixes: python -m benchmarks.prefixes [SHAPE] [key=value ...]"""

import argparse
import json
import tempfile
from collections.abc import Sequence
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import torch

from benchmarks.ours import Ours
from benchmarks.timing import GPU, seconds
from benchmarks.workload import LENGTHS, config_of, samples_of
from mcore_rl.data.sample import Sample

SCALE = 1 if GPU else 32


def workloads(vocab_size: int) -> dict[str, list[Sample]]:
    draw = np.random.default_rng(0)

    def text(length: int) -> np.ndarray:
        return draw.integers(vocab_size, size=length // SCALE)

    def sample(context: np.ndarray, response: np.ndarray) -> Sample:
        return Sample(np.append(context, response), np.arange(len(context) + len(response)) >= len(context))

    turns = []
    for _ in range(4):  # as `data.reasoning: split` makes them: the history keeps an answer without its reasoning
        history = text(1024)
        for _ in range(8):
            history, reasoning, answer = np.append(history, text(128)), text(384), text(256)
            turns.append(sample(history, np.append(reasoning, answer)))
            history = np.append(history, answer)
    return {
        "groups": [sample(prompt, text(512)) for prompt in map(text, [4096] * 4) for _ in range(8)],
        "turns": turns,
        "unrelated": samples_of([length // SCALE + 1 for length in LENGTHS], vocab_size),
    }


def differences(trainer: Any, samples: Sequence[Sample]) -> dict[str, float]:
    """Of the gradient from the unshared one, over its norm. The yardstick is an unshared pass that rounds otherwise."""
    trainer.recipe.train.share_prefixes = False
    trainer.forward_backward(samples)
    unshared, results = {name: tensor.to("cpu", copy=True) for name, tensor in trainer.export_weights("gradient")}, {}
    for label, share, scale in (("shared", None, 1), ("rescaled", False, 3)):
        trainer.recipe.train.share_prefixes = share
        trainer.forward_backward(samples, None, [scale / sum(one.num_targets for one in samples)] * len(samples))
        both = ((tensor, unshared[name].to(tensor.device)) for name, tensor in trainer.export_weights("gradient"))
        pairs = ((tensor / scale - expected, expected) for tensor, expected in both)
        errors, norms = torch.stack([torch.stack([one.norm() for one in pair]) for pair in pairs]).T
        results |= {label: float(errors.norm() / norms.norm()), f"{label}_worst": float((errors / norms).max())}
    return results


def main(shape: str = "2B", *overrides: str) -> None:
    options = argparse.Namespace(pack=16384, tp=1, overrides=["train.lr=0", *overrides], no_step=False)
    with tempfile.TemporaryDirectory() as folder:
        trainer = Ours(Path(folder), config_of(shape), options).trainer
    for name, samples in workloads(trainer.model.vocab_size).items():
        times: dict[bool | None, list[float]] = {None: [], False: []}
        outcomes: list[Any] = []
        for share in [False, None] * 4:
            trainer.recipe.train.share_prefixes = share
            times[share].append(seconds(lambda: (outcomes.append(trainer.forward_backward(samples)), trainer.step())))  # noqa: B023
        times = {share: own[1:] for share, own in times.items()}  # less the warm-up
        shared, unshared = map(median, times.values())
        results = {"saved": outcomes[-1].prefix_saved, "shared_s": shared, "unshared_s": unshared}
        results["speed_up"] = unshared / shared
        results["spread"] = max((max(own) - min(own)) / median(own) for own in times.values())
        print(name, json.dumps({key: round(value, 4) for key, value in results.items()}), flush=True)
    print("gradients", json.dumps(differences(trainer, workloads(trainer.model.vocab_size)["groups"][:8])))


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape")
    parser.add_argument("overrides", nargs="*", metavar="key=value")
    main((options := parser.parse_args()).shape, *options.overrides)
