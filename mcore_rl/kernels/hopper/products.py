"""The tiles for each kind of product. They are fixed, as QuACK's search would run again for each number of tokens.

They were the fastest on an H100 for the 2B shape and 16,384 tokens.
"""

from functools import partial

import torch
from quack.gemm_config import GemmConfig
from quack.gemm_interface import gemm_tuned

_tile = partial(GemmConfig, is_dynamic_persistent=False)
FORWARD = _tile(128, 192)
BY_INPUT = _tile(192, 128, cluster_m=1, cluster_n=2)
BY_WEIGHT = _tile(256, 128, pingpong=False, cluster_m=1, cluster_n=2)
BY_MLP_INPUT = _tile(128, 256, pingpong=False, cluster_m=1, cluster_n=2)
BY_MLP_WEIGHT = _tile(128, 256, pingpong=False)
BY_HEAD = BY_INPUT


def product(a: torch.Tensor, b: torch.Tensor, tile: GemmConfig, added: torch.Tensor | None = None) -> torch.Tensor:
    """a @ b + added, for a matrix b."""
    y, added = a.new_empty(*a.shape[:-1], b.shape[1]), None if added is None else _rows(added)
    gemm_tuned.fn(_rows(a), b, _rows(y), added, config=tile)
    return y


def add_weight_gradient(
    inputs: torch.Tensor, by_output: torch.Tensor, total: torch.Tensor, tile: GemmConfig | None = None
) -> None:
    gemm_tuned.fn(_rows(by_output).T, _rows(inputs), total, add_to_output=True, config=tile or BY_WEIGHT)


def _rows(x: torch.Tensor) -> torch.Tensor:
    return x.contiguous().view(-1, x.shape[-1])
