"""What top-k distillation and top-p add to an update: python -m benchmarks.wide_losses [SHAPE]

The samples are the training benchmark's, all supervised. The sizes of the sampler's sets are log-normal with a median
of 4, and reach the limit of 1,024.
"""

import argparse
import json
import tempfile
from argparse import Namespace
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np

from benchmarks.ours import Ours
from benchmarks.timing import DEVICE, GPU, profile, seconds
from benchmarks.turns import Turn
from benchmarks.workload import LENGTHS, config_of, samples_of
from mcore_rl.algorithms.policy_loss import PolicyLoss
from mcore_rl.data.sample import Sample, Support
from mcore_rl.recipe.schema import AlgorithmConfig, TeacherConfig

TOP_K = 64


def cases(vocab_size: int) -> dict[str, tuple[list[Sample], PolicyLoss]]:
    draw, plain, taught, filtered = np.random.default_rng(0), [], [], []
    for sample in samples_of(LENGTHS if GPU else [length // 64 + 2 for length in LENGTHS], vocab_size):
        count, targets = sample.num_targets, sample.tokens[sample.loss_mask]
        data = {"advantages": draw.normal(size=count).astype(np.float32)}
        plain.append(replace(sample, target_data=data))
        teacher = {"teacher_ids": ((targets[:, None] + np.arange(TOP_K)) % vocab_size).astype(np.int32)}
        teacher["teacher_top_logprobs"] = np.full((count, TOP_K), -5, np.float32)
        teacher["teacher_logprobs"] = np.full(count, -5, np.float32)
        taught.append(replace(sample, target_data=data | teacher))
        sizes = draw.lognormal(np.log(4), 2, count).clip(1, min(1024, vocab_size)).astype(int)
        sets = [(target + np.arange(size)) % vocab_size for target, size in zip(targets, sizes, strict=True)]
        filtered.append(replace(sample, target_data=data, support=Support.of(sets)))
    return {
        "plain": (plain, PolicyLoss(AlgorithmConfig())),
        "top_k": (taught, PolicyLoss(AlgorithmConfig(), TeacherConfig(top_k=TOP_K))),
        "top_p": (filtered, PolicyLoss(AlgorithmConfig())),
    }


def main(options: Namespace) -> None:
    turn, given = Turn(), Namespace(pack=options.pack, tp=1, overrides=["train.lr=0"], no_step=False)
    with tempfile.TemporaryDirectory() as folder:
        trainer = Ours(Path(folder), config_of(options.shape), given).trainer
    work = cases(trainer.model.vocab_size)

    def update(name: str) -> Any:
        return lambda: (trainer.forward_backward(*work[name]), trainer.step())

    for name in work:
        update(name)()
    turn.wait()
    rounds = [{name: seconds(update(name)) for name in work} for _ in range(3)]
    print(*rounds, sep="\n")
    times = {name: median(one[name] for one in rounds) for name in work}
    added = {f"{name}_adds": times[name] / times["plain"] - 1 for name in ("top_k", "top_p")}
    print(DEVICE, json.dumps({name: round(value, 4) for name, value in (times | added).items()}), flush=True)
    for name in ("top_k", "top_p") if options.profile else ():
        print(name, *profile(update(name), 25), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("shape", nargs="?", default="2B")
    parser.add_argument("--pack", type=int, default=16384, help="tokens in a micro-batch")
    parser.add_argument("--profile", action="store_true")
    main(parser.parse_args())
