"""A request's images. An episode sends all its earlier ones again with each turn, and vLLM has those in a cache."""

import hashlib
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from cachetools import LRUCache

from mcore_rl.data.images import reopen
from mcore_rl.data.sample import ImageSpan
from mcore_rl.errors import RunError

REMEMBERED = 2**16


class ImageInputs:
    def __init__(self) -> None:
        self._sent = LRUCache[str, bool](REMEMBERED)

    def of(self, images: Sequence[ImageSpan], trusts_cache: bool) -> dict[str, Any]:
        """With `trusts_cache`, one that was sent before is only named. vLLM refuses that if it has dropped it."""
        if not images:
            return {}
        names = list(map(_digest, images))
        pairs = zip(names, images, strict=True)
        pixels = [None if trusts_cache and self._sent.get(name) else reopen(image) for name, image in pairs]
        self._sent.update(dict.fromkeys(names, True))
        return {"multi_modal_data": {"image": pixels}, "multi_modal_uuids": {"image": names}}


def _digest(image: ImageSpan) -> str:
    try:
        return hashlib.sha256(
            image.source if isinstance(image.source, bytes) else Path(image.source).read_bytes()
        ).hexdigest()
    except OSError as error:
        raise RunError(f"An image that was readable at the start is not any more: {error}") from None
