"""Gemma 4's windowed layers, in which an image's tokens also attend to the later ones of that image."""

from functools import lru_cache
from typing import NamedTuple

import numpy as np
import torch
import torch.nn.functional as F

from mcore_rl.kernels.segments import Runs, Segments, to_device


class _Image(NamedTuple):
    queries: torch.Tensor
    """Its tokens' rows among the queries."""
    keys: torch.Tensor
    """The places of its tokens, and of those before it that the window reaches."""
    mask: torch.Tensor


def with_whole_images(
    causal: torch.Tensor,
    query: torch.Tensor,
    key: torch.Tensor,
    value: torch.Tensor,
    segments: Segments,
    scale: float | None,
    window: int,
    runs: Runs = None,
) -> torch.Tensor:
    """Computes the images' rows of `causal` again. That is what `attention` made of the other arguments."""
    images = _images(segments, window, runs) if window and segments.images else []
    if not images:
        return causal
    rows, places = (torch.cat([image[part] for image in images]) for part in (0, 1))
    queries = query.index_select(0, rows).split([len(image.queries) for image in images])
    group, lengths = query.shape[1] // key.shape[1], [len(image.keys) for image in images]
    keys, values = (x.index_select(0, places).repeat_interleave(group, 1).split(lengths) for x in (key, value))
    heads_first = ([x.transpose(0, 1)[None] for x in parts] for parts in (queries, keys, values))
    outputs = [
        F.scaled_dot_product_attention(q, k, v, image.mask, scale=scale)[0]
        for image, q, k, v in zip(images, *heads_first, strict=True)
    ]
    return causal.index_copy(0, rows, torch.cat(outputs, 1).transpose(0, 1))


@lru_cache(maxsize=4)
def _images(segments: Segments, window: int, runs: Runs) -> list[_Image]:
    """No image is cut by a fork, so each lies in one segment."""
    places = np.concatenate([np.arange(*run) for run in runs or [(0, segments.host_bounds[-1])]])
    positions, images = segments.host_positions, []
    for start, stop in segments.images:
        if (rows := np.flatnonzero((places >= start) & (places < stop))).size:
            path = segments.paths[next(segments.within(start, stop))[0]]
            keys = path[max(0, positions[start] - window + 1) : positions[stop - 1] + 1]
            mask = positions[keys] > positions[places[rows], None] - window
            images.append(_Image(*(to_device(array, segments.device) for array in (rows, keys, mask))))
    return images
