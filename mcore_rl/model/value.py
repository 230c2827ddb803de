"""The critic: one linear layer on the policy's last hidden state."""

from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel

from mcore_rl.model.layers import parameter


class ValueHead(torch.nn.Module):
    def __init__(self, config: Any) -> None:
        super().__init__()
        self.sequence_parallel = config.sequence_parallel
        self.weight = parameter(config, 1, config.hidden_size, sequence_parallel=config.sequence_parallel, critic=True)
        self.bias = parameter(config, 1, sequence_parallel=config.sequence_parallel, critic=True)

    def forward(self, hidden: torch.Tensor, positions: torch.Tensor) -> torch.Tensor:
        """The value of the state before each target, in fp32."""
        values = F.linear(hidden.float(), self.weight.float(), self.bias.float())
        if self.sequence_parallel:  # every TP rank computes the whole loss, so their gradients are not summed
            tp = parallel_state.get_tensor_model_parallel_group()
            values = tensor_parallel.gather_from_sequence_parallel_region(values, False, group=tp)
        return values.flatten().index_select(0, positions)
