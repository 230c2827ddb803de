"""The linear layers: Megatron's own, or Transformer Engine's. Their parameters have the same names."""

from typing import Any, NamedTuple

from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

from mcore_rl.model.layers import NormLinear


class Linears(NamedTuple):
    after_norm: Any
    column: Any
    row: Any


def linears(backend: str) -> Linears:
    if backend == "native":
        return Linears(NormLinear, ColumnParallelLinear, RowParallelLinear)
    from megatron.core.extensions import transformer_engine as te

    return Linears(te.TELayerNormColumnParallelLinear, te.TEColumnParallelLinear, te.TERowParallelLinear)
