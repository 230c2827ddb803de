"""The experts inside Megatron's MoE layer."""

from functools import partial
from typing import Any

import torch
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer

from mcore_rl.kernels.products import Collect, Spread, grouped_linear
from mcore_rl.model.layers import Replicated, activation, parameter
from mcore_rl.model.pack import Pack


class Moe(MoELayer):
    """With all experts on this rank, tokens reach them by one sort. Megatron's dispatcher would wait for the GPU."""

    def __init__(self, latent: int, **options: Any) -> None:
        """Megatron's own latent projections need Transformer Engine."""
        super().__init__(**options)
        config, hidden = self.config, self.config.hidden_size
        self.fc1_latent_proj = Replicated(config, hidden, latent) if latent else torch.nn.Identity()
        self.fc2_latent_proj = Replicated(config, latent, hidden) if latent else torch.nn.Identity()

    def preprocess(self, hidden_states: torch.Tensor, *routes: Any, **options: Any) -> Any:
        return super().preprocess(self.fc1_latent_proj(hidden_states), *routes, **options)

    def postprocess(self, output: torch.Tensor, shared_expert_output: torch.Tensor | None) -> torch.Tensor:
        output = self.fc2_latent_proj(super().postprocess(output, None))
        return output if shared_expert_output is None else output + shared_expert_output

    def forward(self, hidden_states: torch.Tensor, packed_seq_params: Pack, **options: Any) -> Any:
        if self.config.expert_model_parallel_size * self.config.expert_tensor_parallel_size > 1:
            return super().forward(hidden_states, packed_seq_params=packed_seq_params, **options)
        mix = partial(self._mix, packed_seq_params)
        return tensor_parallel.checkpoint(mix, False, hidden_states) if self.moe_layer_recompute else mix(
            hidden_states
        ), None

    def _mix(self, pack: Pack, hidden: torch.Tensor) -> torch.Tensor:
        weights, chosen = self.router(hidden, packed_seq_params=pack, dense=False)
        experts, order = chosen.flatten().to(torch.int16).sort(stable=True)
        numbers = torch.arange(len(order), device=order.device)
        places = order // chosen.shape[1], torch.empty_like(order).scatter_(0, order, numbers).view_as(chosen)
        starts = torch.arange(self.config.num_moe_experts + 1, dtype=torch.int16, device=order.device)
        counts = torch.searchsorted(experts, starts).diff()
        rows = Spread.apply(self.fc1_latent_proj(hidden).squeeze(1), *places)
        rows, _ = self.experts(rows, counts, weights.flatten().gather(0, order))
        mixed = self.fc2_latent_proj(Collect.apply(rows, *places)).unsqueeze(1)
        return mixed + self.shared_experts(hidden) if self.use_shared_expert else mixed


class StackedExperts(torch.nn.Module):
    """This rank's experts, with each projection's weights in one tensor."""

    def __init__(self, count: int, config: TransformerConfig, pg_collection: Any, latent: int, **_: Any) -> None:
        super().__init__()
        hidden, width = latent or config.hidden_size, config.moe_ffn_hidden_size // pg_collection.expt_tp.size()
        self.config, rows = config, width * (1 + config.gated_linear_unit)
        # allreduce=False sends the gradient to the ranks that hold the same experts, not to all DP ranks.
        self.linear_fc1 = _StackedLinear(parameter(config, count, rows, hidden, split_axis=1, allreduce=False))
        self.linear_fc2 = _StackedLinear(parameter(config, count, hidden, width, split_axis=2, allreduce=False))

    def forward(self, rows: torch.Tensor, counts: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, None]:
        return self.linear_fc2(activation(self.config, self.linear_fc1(rows, counts), weights), counts), None


class _StackedLinear(torch.nn.Module):
    def __init__(self, weight: torch.nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        return grouped_linear(rows, self.weight, counts)
