"""The router and the experts inside Megatron's MoE layer."""

from functools import partial
from typing import Any

import torch
import torch.distributed as dist
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.moe_utils import MoEAuxLossAutoScaler
from megatron.core.transformer.moe.router import Router

from mcore_rl.kernels.products import Collect, Spread, grouped_linear
from mcore_rl.kernels.swiglu import swiglu
from mcore_rl.model.context import share
from mcore_rl.model.layers import parameter
from mcore_rl.model.pack import Balance, Pack


class Moe(MoELayer):
    """With all experts on this rank, tokens reach them by one sort. Megatron's dispatcher would wait for the GPU."""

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
        rows, _ = self.experts(Spread.apply(hidden.squeeze(1), *places), counts, weights.flatten().gather(0, order))
        mixed = Collect.apply(rows, *places).unsqueeze(1)
        return mixed + self.shared_experts(hidden) if self.use_shared_expert else mixed


class SoftmaxRouter(Router):
    def forward(
        self, hidden: torch.Tensor, *_: Any, packed_seq_params: Pack, dense: bool = True, **__: Any
    ) -> tuple[torch.Tensor, ...]:
        """Each token's weight for every expert, and whether it goes there: both [T, E].

        If not `dense`, its weights and its experts: both [T, top k].
        """
        replayed = packed_seq_params.routes
        if replayed is not None:  # Megatron counts mixers and MLPs as layers, from 1
            replayed = share(share(replayed[:, self.layer_number // 2 - 1], self.cp_group), self.tp_group)
        probabilities, weights, chosen = self.routing(F.linear(hidden.squeeze(1), self.weight), replayed)
        if balance := packed_seq_params.balance:
            loss = self._balance_loss(probabilities, chosen, balance)
            balance.losses[self.layer_number] = loss.detach()
            weights = MoEAuxLossAutoScaler.apply(weights, loss)
        if not dense:
            return weights, chosen
        nothing = torch.zeros_like(probabilities)
        return nothing.scatter(1, chosen, weights), nothing.bool().scatter_(1, chosen, True)

    def routing(
        self, logits: torch.Tensor, replayed: torch.Tensor | None = None
    ) -> tuple[torch.Tensor, torch.Tensor, torch.Tensor]:
        probabilities = logits.softmax(-1, dtype=torch.float32)
        weights, chosen = probabilities.topk(self.config.moe_router_topk, dim=-1)
        if replayed is not None:
            chosen = torch.where(replayed >= 0, replayed, chosen)
            weights = probabilities.gather(1, chosen)
        if not self.config.moe_router_pre_softmax:
            weights = weights / weights.sum(-1, keepdim=True)
        return probabilities, weights, chosen

    def _balance_loss(self, probabilities: torch.Tensor, chosen: torch.Tensor, balance: Balance) -> torch.Tensor:
        """This rank's part of the Switch loss, E * sum(load * probability), with each sample's own load.

        Megatron takes the load of a micro-batch, which changes with the packing and the layout.
        """
        own = (share(share(x, self.cp_group), self.tp_group) for x in (balance.token_weights, balance.segment_of))
        token_weights, segment_of = own
        routed = torch.zeros_like(probabilities).scatter_(1, chosen, 1.0) * (token_weights[:, None] > 0)
        counts = routed.new_zeros(balance.members.shape[1], self.num_experts).index_add_(0, segment_of, routed)
        dist.all_reduce(counts, group=self.tp_cp_group)
        counts = balance.members @ counts
        load = balance.members.T @ (counts * self.config.moe_router_topk / counts.sum(-1, keepdim=True))
        return self.num_experts * (token_weights * (load[segment_of] * probabilities).sum(-1)).sum()


class StackedExperts(torch.nn.Module):
    """This rank's experts, with each projection's weights in one tensor."""

    def __init__(self, count: int, config: TransformerConfig, pg_collection: Any, **_: Any) -> None:
        super().__init__()
        hidden, width = config.hidden_size, config.moe_ffn_hidden_size // pg_collection.expt_tp.size()
        # allreduce=False sends the gradient to the ranks that hold the same experts, not to all DP ranks.
        self.linear_fc1 = _StackedLinear(parameter(config, count, 2 * width, hidden, split_axis=1, allreduce=False))
        self.linear_fc2 = _StackedLinear(parameter(config, count, hidden, width, split_axis=2, allreduce=False))

    def forward(self, rows: torch.Tensor, counts: torch.Tensor, weights: torch.Tensor) -> tuple[torch.Tensor, None]:
        return self.linear_fc2(swiglu(self.linear_fc1(rows, counts), weights), counts), None


class _StackedLinear(torch.nn.Module):
    def __init__(self, weight: torch.nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        return grouped_linear(rows, self.weight, counts)
