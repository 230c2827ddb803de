"""The linear layers: Megatron's own, or Transformer Engine's. Their parameters have the same names."""

from typing import Any, NamedTuple

from megatron.core import parallel_state
from megatron.core.tensor_parallel import ColumnParallelLinear, RowParallelLinear

from mcore_rl.model.layers import NormLinear


class Linears(NamedTuple):
    after_norm: Any
    column: Any
    row: Any

    def into_heads(self, config: Any, inputs: int, outputs: int, with_norm: bool = False) -> Any:
        """Returns a layer whose outputs TP divides."""
        kind = self.after_norm if with_norm else self.column
        return kind(inputs, outputs, gather_output=False, **_options(config))

    def out_of_heads(self, config: Any, inputs: int) -> Any:
        return self.row(inputs, config.hidden_size, input_is_parallel=True, **_options(config))


def _options(config: Any) -> dict[str, Any]:
    options = {"config": config, "init_method": config.init_method, "bias": False, "is_expert": False}
    return options | {"skip_bias_add": True, "tp_group": parallel_state.get_tensor_model_parallel_group()}


def linears(backend: str) -> Linears:
    if backend == "native":
        return Linears(NormLinear, ColumnParallelLinear, RowParallelLinear)
    from megatron.core.extensions import transformer_engine as te

    return Linears(te.TELayerNormColumnParallelLinear, te.TEColumnParallelLinear, te.TERowParallelLinear)
