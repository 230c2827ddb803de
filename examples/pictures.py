"""Generated pictures for examples/image_sft.yaml and image_grpo.yaml: python examples/pictures.py data/pictures

The model is shown a grey card and asked for the colour on its back, which it sees if it says "flip".
"""

import json
import random
import sys
from pathlib import Path

from PIL import Image, ImageDraw

from mcore_rl.data.prompt import Prompt
from mcore_rl.rollout.environment import Environment, Step

COLOURS = ("red", "green", "blue", "yellow")
QUESTION = "<image>What colour is the back of this card? Say flip to see it."


def card(colour: str, seed: int) -> Image.Image:
    draw = random.Random(seed)
    image = Image.new("RGB", (32 * draw.randint(2, 4), 32 * draw.randint(2, 4)), "white")
    ImageDraw.Draw(image).ellipse((4, 4, image.width - 4, image.height - 4), colour)
    return image


class Cards(Environment):
    async def reset(self, prompt: Prompt) -> None:
        self.prompt = prompt

    async def step(self, text: str) -> Step:
        if text != "flip":
            return Step(reward=float(text == self.prompt.ground_truth))
        back = card(self.prompt.ground_truth, self.prompt.row)
        return Step([{"role": "user", "content": [{"type": "image", "image": back}]}])


def write(folder: Path, rows: int = 512) -> None:
    """Half of the chats guess without looking, so that RL has something to mend."""
    folder.mkdir(parents=True, exist_ok=True)
    draw = random.Random(0)
    with (folder / "sft.jsonl").open("w") as chats, (folder / "rl.jsonl").open("w") as prompts:
        for row in range(rows):
            colour, files = draw.choice(COLOURS), [f"{row}-front.png", f"{row}-back.png"]
            card("grey", row).save(folder / files[0])
            card(colour, row).save(folder / files[1])
            texts = [QUESTION, "flip", "<image>", colour] if row % 2 else [QUESTION, colour]
            messages = [{"role": ("user", "assistant")[turn % 2], "content": text} for turn, text in enumerate(texts)]
            print(json.dumps({"messages": messages, "images": files[: len(texts) // 2]}), file=chats)
            print(json.dumps({"prompt": QUESTION, "images": files[:1], "answer": colour}), file=prompts)


if __name__ == "__main__":
    write(Path(sys.argv[1]))
