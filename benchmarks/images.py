"""SFT on images beside the same samples as text: python -m benchmarks.images MODEL

Each of 64 samples has a JPEG of about 650 tokens, and 96 tokens of text. The tower is frozen.
"""

import argparse
import json
import tempfile
from dataclasses import replace
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
from PIL import Image

from benchmarks.timing import DEVICE, GPU, profile, seconds
from benchmarks.turns import Turn
from mcore_rl import Sample, Trainer, load_recipe
from mcore_rl.data.images import ImageReader

TEXT = 96


def pictured(folder: Path, trainer: Any, count: int) -> list[Sample]:
    draw, samples = np.random.default_rng(0), []
    reader = ImageReader(trainer.source.folder, trainer.recipe.data.max_pixels)
    for number in range(count):
        size = draw.integers(700, 950, 2) // (1 if GPU else 8)
        coarse = Image.fromarray(draw.integers(256, size=(96, 96, 3), dtype=np.uint8))
        coarse.resize((int(size[0]), int(size[1]))).save(path := folder / f"{number}.jpg", quality=90)
        image = replace(reader.read(path, folder)[0], start=8)
        tokens = draw.integers(trainer.model.vocab_size, size=image.size + TEXT)
        samples.append(Sample(tokens, np.arange(len(tokens)) >= len(tokens) - TEXT // 2, images=[image]))
    return samples


def main(model: str, profiles: bool) -> None:
    turn, trainer = Turn(), Trainer(load_recipe(None, [f"model.path={model}", "train.lr=0"]))
    with tempfile.TemporaryDirectory() as folder:
        samples = pictured(Path(folder), trainer, 64 if GPU else 4)
        work = {"images": samples, "text": [replace(sample, images=[]) for sample in samples]}

        def update(name: str) -> Any:
            return lambda: (trainer.forward_backward(work[name]), trainer.step())

        for name in work:
            update(name)()
        turn.wait()
        rates = {name: sum(map(len, samples)) / median(seconds(update(name)) for _ in range(3)) for name in work}
        print(DEVICE, json.dumps(rates | {"ratio": round(rates["images"] / rates["text"], 3)}), flush=True)
        if profiles:
            print(*profile(update("images"), 30), sep="\n")


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model")
    parser.add_argument("--profile", action="store_true")
    main((options := parser.parse_args()).model, options.profile)
