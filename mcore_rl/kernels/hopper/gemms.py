"""The tiles for each kind of GEMM. They are fixed, as QuACK's search would run again for each number of tokens.

They were the fastest on an H100 at its power limit, for the 2B shape and 16,384 tokens.
"""

from functools import cache, partial
from math import ceil
from typing import Any

import torch
from quack.gemm_config import GemmConfig
from quack.gemm_interface import gemm_act, gemm_dact, gemm_tuned

_tile = partial(GemmConfig, is_dynamic_persistent=False)
_together = partial(_tile, pingpong=False, cluster_m=1, cluster_n=2)
FORWARD = _tile(128, 192)
GRAD_INPUT = _tile(192, 128, cluster_m=1, cluster_n=2)
DEEP = _together(256, 128)
"""For long sums, beside which writing the result is too brief to be worth hiding behind a second tile."""
GRAD_WEIGHT = (_together(256, 192), _together(256, 160, cluster_m=2, cluster_n=1), DEEP)
GRAD_GATED = _tile(128, 128, cluster_m=1, cluster_n=2)
GRAD_MLP_INPUT = _together(128, 256)
GRAD_MLP_WEIGHT = _together(128, 256, cluster_m=2, cluster_n=1)
GRAD_HEAD = EXPERTS = GRAD_INPUT
GRAD_EXPERTS = GRAD_GATED
FETCHING = _together(128, 256, cluster_m=2, cluster_n=1)
"""For an expert's GEMM that fetches its rows by index, which needs `cluster_n=1`."""
NARROW = _together(128, 32, cluster_n=1)
"""For an expert's GEMM whose result is as wide as an adapter's rank. It can fetch its rows too."""
activated = partial(gemm_act, tuned=False)
"""Returns a GEMM and its activation."""
through_activation = partial(gemm_dact, tuned=False, dynamic_scheduler=False)
"""From the factors of an activation's gradient and its input: that input's gradient, and the activation again."""


def gemm(a: torch.Tensor, b: torch.Tensor, tile: GemmConfig, added: torch.Tensor | None = None) -> torch.Tensor:
    """a @ b + added, for a matrix b. `tile` is for short sums."""
    y, added = a.new_empty(*a.shape[:-1], b.shape[1]), None if added is None else as_rows(added)
    gemm_tuned.fn(as_rows(a), b, as_rows(y), added, config=DEEP if len(b) > 4096 else tile)
    return y


def add_weight_gradient(
    inputs: torch.Tensor, by_output: torch.Tensor, total: torch.Tensor, tile: GemmConfig | None = None
) -> None:
    tile = tile or _best_fit(*total.shape, torch.cuda.get_device_properties(total.device).multi_processor_count)
    gemm_tuned.fn(as_rows(by_output).T, as_rows(inputs), total, add_to_output=True, config=tile)


def expert_gemms(
    x: torch.Tensor,
    weights: torch.Tensor,
    bounds: torch.Tensor,
    tokens: torch.Tensor | None = None,
    tile: GemmConfig | None = None,
    **options: Any,
) -> torch.Tensor:
    """Each expert's rows of x or x[tokens], from `bounds` [E + 1], times its matrix of `weights` [E, in, out]."""
    y = x.new_empty(len(x if tokens is None else tokens), weights.shape[2])
    tile = tile or (EXPERTS if tokens is None else FETCHING)
    gemm_tuned.fn(as_rows(x), weights, y, cu_seqlens_m=bounds, A_idx=tokens, config=tile, **options)
    return y


def add_expert_gradients(
    inputs: torch.Tensor, grad_output: torch.Tensor, total: torch.Tensor, bounds: torch.Tensor
) -> None:
    """`total` is [E, out, in], and `bounds` [E + 1] are the experts' first rows. An expert's sum is a short one."""
    gemm_tuned.fn(grad_output.T, as_rows(inputs), total, cu_seqlens_k=bounds, add_to_output=True, config=GRAD_EXPERTS)


@cache
def _best_fit(rows: int, columns: int, processors: int) -> GemmConfig:
    """A weight has few tiles, so it matters how many SMs idle during the last of them."""

    def time(tile: GemmConfig) -> int:
        pairs = ceil(rows / tile.tile_m / tile.cluster_m) * ceil(columns / tile.tile_n / tile.cluster_n)
        return ceil(2 * pairs / processors) * tile.tile_m * tile.tile_n

    return min(GRAD_WEIGHT, key=time)


def as_rows(x: torch.Tensor) -> torch.Tensor:
    return x.contiguous().view(-1, x.shape[-1])


def as_vector(x: torch.Tensor) -> torch.Tensor:
    """[1, length], as an epilogue takes it. QuACK wants the first stride to be a multiple of 4."""
    return x.as_strided((1, len(x)), (0, 1))
