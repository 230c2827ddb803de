"""The endpoint benchmark's task, which each rollout worker imports."""

import json
import os
from base64 import b64encode
from io import BytesIO
from typing import Any

from openai import AsyncOpenAI
from PIL import Image, ImageDraw

from benchmarks.reward import reward
from mcore_rl.rollout.environment import Environment, Step

__all__ = ["Desk", "agent", "reward"]

TASK = json.loads(os.environ["BENCHMARK_TASK"])
CLIENT = AsyncOpenAI(base_url="http://127.0.0.1", api_key="none", timeout=None)


def reply(text: str) -> dict[str, Any]:
    """It depends on the turn, so that no cache has it."""
    content: Any = f"That had {len(text)} characters."
    if TASK["screen"]:
        ImageDraw.Draw(screen := Image.new("RGB", TASK["screen"], "white")).text((0, 0), ascii(text))
        screen.save(file := BytesIO(), "PNG", compress_level=1)
        url = f"data:image/png;base64,{b64encode(file.getvalue()).decode()}"
        content = [{"type": "image_url", "image_url": {"url": url}}]
    return {"role": "tool", "tool_call_id": "0", "content": content}


class Desk(Environment):
    async def step(self, text: str) -> Step:
        return Step([reply(text)])


async def agent(base_url: str, api_key: str, model: str, messages: list[Any]) -> None:
    client = CLIENT.with_options(base_url=base_url, api_key=api_key)
    for _ in range(TASK["turns"]):
        text = (await client.chat.completions.create(model=model, messages=messages)).choices[0].message.content
        messages += [{"role": "assistant", "content": text}, reply(text or "")]
