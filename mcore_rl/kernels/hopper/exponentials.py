"""The head's product, which writes exp(logits) and their sums in place of the logits."""

from pathlib import Path
from typing import Any, NamedTuple

import cutlass
import torch
from cutlass import cute
from quack import gemm_tvm_ffi_utils as launch
from quack.cache import jit_cache
from quack.compile_utils import make_fake_tensor
from quack.cute_dsl_utils import get_max_active_clusters, mlir_namedtuple
from quack.epi_ops import ColVecLoad, ColVecReduce, Scalar
from quack.gemm_default_epi import GemmDefaultSm90
from quack.rounding import RoundingMode

TILE = (192, 128)
CLUSTER = (1, 2, 1)
PINGPONG = True
SWIZZLE = 8
SOURCE = Path(__file__).read_text()
"""A part of the key under which the compiled kernel is kept on disk."""


@mlir_namedtuple
class _Arguments(NamedTuple):
    alpha: cutlass.Float32
    shift: cute.Tensor
    sums: cute.Tensor
    moments: cute.Tensor


class _Product(GemmDefaultSm90):
    _epi_ops = (Scalar("alpha"), ColVecLoad("shift"), ColVecReduce("sums"), ColVecReduce("moments"))

    def epi_to_underlying_arguments(self, args: _Arguments, **_: Any) -> Any:
        self.rounding_mode = RoundingMode.RN
        return self.EpilogueParams(**self._epi_ops_to_params_dict(args))

    @cute.jit
    def epi_visit_subtile(self, params: Any, row: Any, values: Any, addend: Any = None) -> None:
        shift, sums, moments = row["shift"], row["sums"], row["moments"]
        for index in cutlass.range(cute.size(values), unroll_full=True):
            exponent = values[index] * row["alpha"] - shift[index]
            power = cute.math.exp2(exponent, fastmath=True)
            values[index] = power
            sums[index] += power
            moments[index] += power * exponent


@jit_cache
def _compiled(source: str, tile: tuple[int, int], cluster: tuple[int, int, int], pingpong: bool) -> Any:
    half, single = cutlass.BFloat16, cutlass.Float32
    *matrices, tokens, _, _, batch = launch.make_fake_gemm_tensors(half, half, half, None, "k", "k", "n", None)
    shift = make_fake_tensor(single, (batch, tokens), leading_dim=1)
    parts = [make_fake_tensor(single, (batch, tokens, cute.sym_int()), leading_dim=1) for _ in range(2)]
    others = _Arguments(single(1), shift, *parts), launch.make_fake_scheduler_args(False, False, batch), None
    return launch.compile_gemm_kernel(
        _Product, half, tile, cluster, pingpong, True, False, False, (9, 0), *matrices, *others
    )


def exponentials(
    hidden: torch.Tensor, rows: torch.Tensor, factor: float, shift: torch.Tensor
) -> tuple[torch.Tensor, torch.Tensor]:
    """For d = factor * hidden @ rows.T - shift: 2^d, [T, V], and its and d 2^d's sums by tile, [2, V / tile, T]."""
    powers, parts = hidden.new_empty(len(hidden), len(rows)), shift.new_empty(2, len(rows) // TILE[1], len(hidden))
    matrices = (matrix[None].permute(1, 2, 0) for matrix in (hidden, rows, powers))
    arguments = _Arguments(cutlass.Float32(factor), shift[None], parts[:1].mT, parts[1:].mT)
    scheduler = launch.make_scheduler_args(get_max_active_clusters(2), SWIZZLE, None)
    _compiled(SOURCE, TILE, CLUSTER, PINGPONG)(*matrices, None, arguments, scheduler, None, None)
    return powers, parts
