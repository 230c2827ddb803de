"""Images: finding them in a row, sizing them, and reading their pixels when a batch needs them."""

import base64
import hashlib
import io
import os
from collections.abc import Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any
from unicodedata import normalize
from urllib.parse import unquote, urlsplit
from urllib.request import urlopen
from uuid import uuid4

import numpy as np
from PIL import Image, ImageOps

from mcore_rl.bridges.atomic import replacing
from mcore_rl.data.formats.chat import ANSWER, REASONING, SYSTEM
from mcore_rl.data.formats.messages import PLACEHOLDER, ROLES
from mcore_rl.data.problems import BadRow, quote
from mcore_rl.data.sample import ImageSpan, Sample
from mcore_rl.errors import RunError, UserError

PAD = "<|image_pad|>"
KINDS = ("image", "image_url", "input_image")
NOT_CHAT = ("extra_info", "reward_model", "tools", "functions")
MAX_DOWNLOAD = 64 << 20
GEMMA_BUDGETS = (70, 140, 280, 560, 1120)
"""Its processor scales every image, up or down, to nearly one of these numbers of tokens."""


def open_image(source: str | bytes) -> Image.Image:
    """Upright and in RGB, with what was transparent white. The sampler and the trainer both get it from here."""
    with Image.open(io.BytesIO(source) if isinstance(source, bytes) else source) as file:
        image = ImageOps.exif_transpose(file)
        if image.has_transparency_data:
            image = Image.alpha_composite(Image.new("RGBA", image.size, "white"), image.convert("RGBA"))
        return image.convert("RGB")


def reopen(picture: ImageSpan) -> Image.Image:
    try:
        return open_image(picture.source)
    except OSError as error:
        raise RunError(f"An image that was readable at the start is not any more: {error}") from None


def lift_images(row: dict[str, Any]) -> tuple[dict[str, Any], list[Any]]:
    """The row with PLACEHOLDER in the text wherever an image goes, and those images in order.

    An answer or a system prompt cannot hold an image, so `<image>` there is text.
    """
    column = next((name for name in row if name.strip().lower() in ("images", "image") and row[name]), None)
    listed = [] if column is None else row[column] if isinstance(row[column], list) else [row[column]]
    inline = []

    def lifted(value: Any, marks: bool) -> Any:
        if isinstance(value, str):
            return value.replace("<image>", PLACEHOLDER) if listed and marks else value
        if isinstance(value, list):
            return [lifted(item, marks) for item in value]
        if not isinstance(value, dict):
            return value
        if str(value.get("type") or next(filter(value.get, KINDS), "")).lower() in KINDS and "role" not in value:
            if isinstance(given := value.get("source"), dict):  # Anthropic's form
                inline.append(given.get("url") or f"data:;base64,{given.get('data')}")
            elif source := next(filter(None, map(value.get, (*KINDS, "url", "path", "bytes", "value"))), None):
                inline.append(source)
            return {"type": "text", "text": PLACEHOLDER}
        parts = ("content", "value", "text")
        if role := value.get("role") or value.get("from"):
            marks = ROLES.get(str(role).strip().lower()) not in ("assistant", "system")
        return {key: lifted(item, marks) if key.strip().lower() in parts else item for key, item in value.items()}

    rest = {
        name: value if name in NOT_CHAT else lifted(value, name.strip().lower() not in ANSWER + REASONING + SYSTEM)
        for name, value in row.items()
        if name != column
    }
    if listed and inline:
        raise BadRow("bad image", f"it has images both in its messages and in `{column}`. Keep them in one place.")
    return rest, listed or inline


def check_count(messages: Sequence[dict[str, Any]], images: Sequence[Any], token: str = PAD) -> None:
    if any(PLACEHOLDER in one["content"] for one in messages if one["role"] in ("assistant", "system")):
        raise BadRow("bad image", "a system or assistant turn has an image. Move it to a user or tool turn.")
    places = sum(one["content"].count(PLACEHOLDER) for one in messages)
    if places != len(images) or any(token in one["content"].replace(PLACEHOLDER, "") for one in messages):
        raise BadRow("bad image", f"it has {len(images)} images, but {places} places for one. Give each an <image>.")


@dataclass
class ImageReader:
    """The model's own image processor, under the recipe's limit."""

    model: Path
    max_pixels: int
    fetch: bool = False
    store: Path | None = None
    """Where images that are no files become files. Without it they stay bytes."""
    opened: list[str] = field(default_factory=list)
    """The files asked for, found or not, on which a cache depends."""

    @cached_property
    def processor(self) -> Any:
        from transformers import AutoImageProcessor

        try:
            processor = AutoImageProcessor.from_pretrained(self.model, local_files_only=True)
        except (OSError, ValueError) as error:
            raise UserError(f"The data has images, but {self.model} has no image processor: {error}") from None
        if hasattr(processor, "max_soft_tokens"):
            fitting = (count for count in GEMMA_BUDGETS if count * _side(processor) ** 2 <= self.max_pixels)
            processor.max_soft_tokens = min(processor.max_soft_tokens, max(fitting, default=GEMMA_BUDGETS[0]))
            return processor
        least, most = processor.size["shortest_edge"], min(processor.size["longest_edge"], self.max_pixels)
        processor.size = type(processor.size)(shortest_edge=min(least, most), longest_edge=most)
        return processor

    @property
    def limits(self) -> dict[str, Any]:
        """The arguments with which the model's own processor sizes images as this one does."""
        if hasattr(own := self.processor, "max_soft_tokens"):
            return {"max_soft_tokens": own.max_soft_tokens}
        return {"size": {edge: own.size[edge] for edge in ("shortest_edge", "longest_edge")}}

    def read(self, given: Any, folder: Path) -> tuple[ImageSpan, str]:
        """Returns the image, without a place yet, and a hash of its file. Relative paths start at `folder`."""
        side = _side(self.processor)
        try:
            source = self._locate(given, folder)
            content = source if isinstance(source, bytes) else Path(source).read_bytes()
            height, width = self._resized(*open_image(content).size[::-1])
        except (OSError, ValueError, SyntaxError, Image.DecompressionBombError) as error:
            cause = "it is no image" if isinstance(error, Image.UnidentifiedImageError) else str(error)[:200]
            raise BadRow("bad image", f"cannot read the image {quote(str(given))}: {cause}. Mend it.") from None
        digest = hashlib.sha256(content).hexdigest()
        if isinstance(source, bytes) and self.store:
            self.store.mkdir(parents=True, exist_ok=True)
            with replacing(self.store / digest, uuid4()) as draft:
                draft.write_bytes(content)
            source = str(self.store / digest)
        return ImageSpan(source, 0, height // side, width // side), digest

    def patches(self, pictures: Sequence[ImageSpan]) -> tuple[Any, Any]:
        """The tower's inputs: pixels [patches, values], and each image's grid of patches.

        Gemma's has the same number of patches for each image, with padding, and every patch's column and row.
        """
        batch = self.processor(images=[reopen(one) for one in pictures], return_tensors="pt")
        if (places := batch.get("image_position_ids")) is None:
            grids = (places := batch["image_grid_thw"])[:, 1:]
        else:
            grids = places.amax(1).flip(1) + 1
        merged = grids * self.processor.patch_size // _side(self.processor)
        if merged.tolist() != [[one.rows, one.columns] for one in pictures]:
            raise RunError("An image has another size than when it was tokenised. Run again, to tokenise it anew.")
        return batch["pixel_values"], places

    def _resized(self, height: int, width: int) -> tuple[int, int]:
        own = self.processor
        if hasattr(own, "max_soft_tokens"):
            from transformers.models.gemma4.image_processing_gemma4 import get_aspect_ratio_preserving_size

            patches = own.max_soft_tokens * own.pooling_kernel_size**2
            return get_aspect_ratio_preserving_size(height, width, own.patch_size, patches, own.pooling_kernel_size)
        from transformers.models.qwen2_vl.image_processing_qwen2_vl import smart_resize

        return smart_resize(height, width, _side(own), own.size["shortest_edge"], own.size["longest_edge"])

    def _locate(self, given: Any, folder: Path) -> str | bytes:
        if isinstance(given, dict):
            return self._locate(next(filter(None, map(given.get, ("bytes", "url", "path", *KINDS))), None), folder)
        if isinstance(given, Image.Image):
            given.save(buffer := io.BytesIO(), "PNG")
            return buffer.getvalue()
        if isinstance(given, bytes):
            return given
        if not isinstance(given, str | Path):
            raise ValueError("it is no path, URL or bytes")
        if (given := str(given)).startswith("data:"):
            return base64.b64decode(given.partition(",")[2])
        if given.lower().startswith(("http://", "https://")):
            if not self.fetch:
                raise ValueError("it is a URL, and data.fetch_images is not set")
            with urlopen(given, timeout=60) as response:
                if len(content := response.read(MAX_DOWNLOAD + 1)) > MAX_DOWNLOAD:
                    raise ValueError("it has more than 64 MiB")
            return content
        path = unquote(urlsplit(given).path) if given.startswith("file://") else given
        path = str((folder / Path(path).expanduser()).absolute())
        spellings = dict.fromkeys([path, normalize("NFC", path), normalize("NFD", path)])  # macOS decomposes accents
        self.opened += spellings
        return next(filter(os.path.exists, spellings), path)


def _side(processor: Any) -> int:
    """Returns the pixels along one side of a token."""
    return processor.patch_size * (getattr(processor, "pooling_kernel_size", None) or processor.merge_size)


def expand(sample: Sample, pad: int, pictures: Sequence[ImageSpan]) -> Sample:
    """Give each placeholder all its image's tokens. A sample that ends early in its chat has only the first images."""
    places = np.flatnonzero(sample.tokens == pad)[: len(pictures)]
    repeats = np.ones(len(sample), int)
    repeats[places] = [one.size for one in pictures[: len(places)]]
    starts = (repeats.cumsum() - repeats)[places].tolist()
    placed = [replace(one, start=start) for one, start in zip(pictures, starts, strict=False)]
    return Sample(sample.tokens.repeat(repeats), sample.loss_mask.repeat(repeats), images=placed)


def keep(sample: Sample, kept: np.ndarray) -> Sample:
    """The tokens where `kept` is true. An image that would lose any, its two delimiters included, goes whole."""
    kept, whole = kept.copy(), []
    for one in sample.images:
        if (span := kept[one.start - 1 : one.start + one.size + 1]).all():
            whole.append(one)
        else:
            span[:] = False
    if not kept.any():
        raise BadRow("bad image", "an image alone passes data.max_length. Raise that, or lower data.max_pixels.")
    mask = sample.loss_mask[kept]
    mask[0] = False  # nothing is left to predict it from
    return Sample(sample.tokens[kept], mask, images=[replace(one, start=int(kept[: one.start].sum())) for one in whole])
