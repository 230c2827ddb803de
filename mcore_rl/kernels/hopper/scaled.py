"""The product of two FP8 matrices, with a scale for each of their rows."""

from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

import cutlass
import torch
from cutlass import cute
from quack import gemm_tvm_ffi_utils as launch
from quack.cache import jit_cache
from quack.compile_utils import make_fake_tensor
from quack.cute_dsl_utils import get_max_active_clusters, mlir_namedtuple
from quack.epi_ops import ColVecLoad, RowVecLoad
from quack.gemm_default_epi import GemmDefaultSm90
from quack.rounding import RoundingMode

from mcore_rl.kernels.triton.fp8 import Rows

SOURCE = Path(__file__).read_text()
"""A part of the key under which the compiled kernel is kept on disk."""
TYPES = {
    torch.float8_e4m3fn: cutlass.Float8E4M3FN,
    torch.float8_e5m2: cutlass.Float8E5M2,
    torch.bfloat16: cutlass.BFloat16,
    torch.float32: cutlass.Float32,
}


class Tile(NamedTuple):
    shape: tuple[int, ...]
    cluster: tuple[int, int, int]
    pingpong: bool = False
    promotes: bool = False
    """Tensor cores keep about 14 bits of a sum of FP8 products. This moves the sum to fp32 after every tile."""


SHORT = Tile((192, 128), (1, 2, 1), pingpong=True)
LONG = Tile((128, 192), (2, 1, 1), promotes=True)
LONGEST_SHORT_SUM = 36864
"""Up to here, not promoting is off by about 0.5%, where rounding the factors to FP8 is off by 4%."""
SWIZZLE = 8


@mlir_namedtuple
class _Arguments(NamedTuple):
    left: cute.Tensor
    right: cute.Tensor
    add_to_output: cutlass.Constexpr[bool] = None


class _Product(GemmDefaultSm90):
    _epi_ops = (ColVecLoad("left"), RowVecLoad("right"))

    def epi_to_underlying_arguments(self, args: _Arguments, **_: Any) -> Any:
        self.rounding_mode = RoundingMode.RN
        return self.EpilogueParams(**self._epi_ops_to_params_dict(args))

    @cute.jit
    def epi_visit_subtile(self, params: Any, row: Any, values: Any, addend: Any = None) -> None:
        left, right = row["left"], row["right"]
        for index in cutlass.range(cute.size(values), unroll_full=True):
            values[index] = values[index] * left[index] * right[index]
        if cutlass.const_expr(addend is not None):
            values.store(values.load() + addend.load().to(cutlass.Float32))


@jit_cache
def _compiled(source: str, tile: Tile, first: torch.dtype, output: torch.dtype, adds: bool) -> Any:
    types = TYPES[first], cutlass.Float8E4M3FN, TYPES[output], cutlass.BFloat16 if adds else None
    *matrices, rows, columns, _, batch = launch.make_fake_gemm_tensors(*types, "k", "k", "n", "n")
    left, right = (make_fake_tensor(cutlass.Float32, (batch, size), leading_dim=1) for size in (rows, columns))
    others = (
        _Arguments(left, right, output == torch.float32),
        launch.make_fake_scheduler_args(False, False, batch),
        None,
    )
    kind, shapes = partial(_Product, fp8_fast_accum=not tile.promotes), (tile.shape, tile.cluster, tile.pingpong)
    return launch.compile_gemm_kernel(kind, types[0], *shapes, True, False, False, (9, 0), *matrices, *others)


def multiply(a: Rows, b: Rows, out: torch.Tensor, added: torch.Tensor | None = None) -> torch.Tensor:
    """Writes a @ b.T + added into a bf16 `out`, or adds a @ b.T to one in fp32. Rows beyond its shape are padding."""
    (rows, columns), tile = out.shape, SHORT if a.values.shape[1] <= LONGEST_SHORT_SUM else LONG
    given = a.values[:rows], b.values[:columns], out, added
    matrices = (None if matrix is None else matrix[None].permute(1, 2, 0) for matrix in given)
    scheduler = launch.make_scheduler_args(get_max_active_clusters(tile.cluster[0] * tile.cluster[1]), SWIZZLE, None)
    kernel = _compiled(SOURCE, tile, a.values.dtype, out.dtype, added is not None)
    kernel(*matrices, _Arguments(a.scales[None, :rows], b.scales[None, :columns]), scheduler, None, None)
    return out
