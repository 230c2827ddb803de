"""A request's images. An episode sends all its earlier ones again with each turn, and vLLM has those in a cache."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from mcore_rl.data.images import reopen
from mcore_rl.data.sample import ImageSpan
from mcore_rl.errors import RunError
from mcore_rl.utils.hugging_face import config_of

REMEMBERED = 2**16


class ImageInputs:
    def __init__(self, config: dict[str, Any]) -> None:
        self._delimited = config_of(config).image_token_id if config["model_type"] == "gemma4" else None
        """The image's token, if vLLM puts the two delimiters around it itself."""
        self._sent = LRUCache[str, bool](REMEMBERED)

    def request(self, prompt: list[int], images: Sequence[ImageSpan], trusts_cache: bool) -> dict[str, Any]:
        """With `trusts_cache`, one that was sent before is only named. vLLM refuses that if it has dropped it."""
        if not images:
            return {"prompt_token_ids": prompt}
        if self._delimited is not None:
            places = [place for place, token in enumerate(prompt) if token == self._delimited][: len(images)]
            delimiters = {place + side for place in places for side in (-1, 1)}
            prompt = [token for place, token in enumerate(prompt) if place not in delimiters]
        names = list(map(_digest, images))
        pairs = zip(names, images, strict=True)
        pixels = [None if trusts_cache and self._sent.get(name) else reopen(image) for name, image in pairs]
        self._sent.update(dict.fromkeys(names, True))
        return {
            "prompt_token_ids": prompt,
            "multi_modal_data": {"image": pixels},
            "multi_modal_uuids": {"image": names},
        }


def _digest(image: ImageSpan) -> str:
    try:
        return hashlib.sha256(
            image.source if isinstance(image.source, bytes) else Path(image.source).read_bytes()
        ).hexdigest()
    except OSError as error:
        raise RunError(f"An image that was readable at the start is not any more: {error}") from None
