"""The experts inside Megatron's MoE layer."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import tensor_parallel
from megatron.core.transformer import TransformerConfig
from megatron.core.transformer.moe.moe_layer import MoELayer

from mcore_rl.bridges.architecture import Architecture
from mcore_rl.kernels.compiled import clamped_swiglu
from mcore_rl.kernels.grouped_gemm import Collect, Routes, Spread, grouped_linear
from mcore_rl.model.layers import Norm, Replicated, activation, parameter
from mcore_rl.model.pack import Pack
from mcore_rl.model.residual import arrived, can_fuse


class Moe(MoELayer):
    """With all experts on this rank, tokens reach them by one sort. Megatron's dispatcher would wait for the GPU."""

    def __init__(self, model: Architecture, **options: Any) -> None:
        """Megatron's own latent projections need Transformer Engine."""
        super().__init__(**options)
        assert model.moe is not None
        config, hidden, latent = self.config, self.config.hidden_size, model.moe.latent
        self.fc1_latent_proj = Replicated(config, hidden, latent) if latent else torch.nn.Identity()
        self.fc2_latent_proj = Replicated(config, latent, hidden) if latent else torch.nn.Identity()
        norm = partial(Norm, config, hidden, model.norm_eps) if model.post_norms else torch.nn.Identity
        self.input_norm, self.output_norm = norm(), norm()

    def preprocess(self, hidden_states: torch.Tensor, *routes: Any, **options: Any) -> Any:
        return super().preprocess(self._to_experts(hidden_states), *routes, **options)

    def postprocess(self, output: torch.Tensor, shared_expert_output: torch.Tensor | None) -> torch.Tensor:
        output = self._from_experts(super().postprocess(output, None))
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
        routes = Routes.of(chosen, self.config.num_moe_experts)
        x, weights = self._to_experts(hidden).squeeze(1), weights.flatten().gather(0, routes.order)
        mixed = self._from_experts(self.experts(x, routes, weights)[0]).unsqueeze(1)
        return mixed + self.shared_experts(hidden) if self.use_shared_expert else mixed

    def _to_experts(self, hidden: torch.Tensor) -> torch.Tensor:
        return self.fc1_latent_proj(self.input_norm(hidden))

    def _from_experts(self, mixed: torch.Tensor) -> torch.Tensor:
        return self.output_norm(self.fc2_latent_proj(mixed))


class StackedExperts(torch.nn.Module):
    """This rank's experts, with each projection's weights in one tensor."""

    linear_fc1: Any
    linear_fc2: Any

    def __init__(self, count: int, config: TransformerConfig, pg_collection: Any, latent: int, **_: Any) -> None:
        super().__init__()
        hidden, width = latent or config.hidden_size, config.moe_ffn_hidden_size // pg_collection.expt_tp.size()
        self.config, rows = config, width * (1 + config.gated_linear_unit)
        self.has_kernel = config.gated_linear_unit and config.activation_func is F.silu
        # allreduce=False sends the gradient to the ranks that hold the same experts, not to all DP ranks.
        self.linear_fc1 = _StackedLinear(parameter(config, count, rows, hidden, split_axis=1, allreduce=False))
        self.linear_fc2 = _StackedLinear(parameter(config, count, hidden, width, split_axis=2, allreduce=False))

    def forward(self, x: torch.Tensor, routes: Routes | torch.Tensor, weights: torch.Tensor) -> Any:
        """Megatron's dispatcher gives rows in the experts' order and their counts, and `Moe` tokens and their routes.

        Both come through here, because it is a call of this module that makes FSDP gather its weights.
        """
        return self._mix(x, routes, weights) if isinstance(routes, Routes) else self._apply_to(x, routes, weights), None

    def _apply_to(self, rows: torch.Tensor, counts: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        return self.linear_fc2(activation(self.config, self.linear_fc1(rows, counts), weights), counts)

    def _mix(self, x: torch.Tensor, routes: Routes, weights: torch.Tensor) -> torch.Tensor:
        """Each token's weighted sum of its experts, if this rank has them all."""
        up, down = self.linear_fc1, self.linear_fc2
        is_adapted = hasattr(up, "lora") and up.lora.enabled
        if self.has_kernel and not is_adapted and can_fuse(x, up.weight, down.weight):
            from mcore_rl.kernels.hopper.experts import FusedExperts

            return FusedExperts.apply(x, weights, arrived(up).weight, arrived(down).weight, routes)
        if is_adapted and self._can_fuse_adapters(x):
            from mcore_rl.kernels.hopper.experts import AdaptedExperts

            first, last = ((one.weight, *arrived(one.lora).parameters(), one.lora.scale, routes) for one in (up, down))
            wide = AdaptedExperts.apply(x, *first, True)
            return AdaptedExperts.apply(activation(self.config, wide, weights), *last, False)
        rows = self._apply_to(Spread.apply(x, routes.tokens, routes.rows), routes.bounds.diff(), weights)
        return Collect.apply(rows, routes.tokens, routes.rows)

    def _can_fuse_adapters(self, x: torch.Tensor) -> bool:
        linears = self.linear_fc1, self.linear_fc2
        return all(not hasattr(one, "bias") and can_fuse(x, *one.lora.parameters()) for one in linears)


class ClampedExperts(StackedExperts):
    """gpt-oss's. Each ETP rank holds and adds a shard of the output's bias, since their outputs are summed."""

    def __init__(self, count: int, config: TransformerConfig, pg_collection: Any, clamp: Any, **_: Any) -> None:
        torch.nn.Module.__init__(self)
        self.etp, self.clamp, self.has_kernel = pg_collection.expt_tp, clamp, False
        hidden, width = config.hidden_size, config.moe_ffn_hidden_size // self.etp.size()
        stacked = partial(parameter, config, count, split_axis=1, allreduce=False)
        self.linear_fc1 = _BiasedLinear(stacked(hidden, 2 * width, split_axis=2), stacked(2 * width))
        self.linear_fc2 = _BiasedLinear(stacked(width, hidden), stacked(hidden // self.etp.size()))

    def _apply_to(self, rows: torch.Tensor, counts: torch.Tensor, weights: torch.Tensor) -> torch.Tensor:
        # As a product with each row's expert, a bias gets its gradient from a GEMM and not from atomic adds.
        counts, ones = (
            counts.to(rows.device, non_blocking=True),
            torch.eye(len(counts), dtype=rows.dtype, device=rows.device),
        )
        experts = ones.repeat_interleave(counts, dim=0, output_size=len(rows))
        inner = clamped_swiglu(self.linear_fc1(rows, counts, experts), weights, *self.clamp)
        return self.linear_fc2(inner, counts, experts * weights[:, None].to(rows.dtype), self.etp.rank())


class _BiasedLinear(torch.nn.Module):
    def __init__(self, weight: torch.nn.Parameter, bias: torch.nn.Parameter) -> None:
        super().__init__()
        self.weight, self.bias = weight, bias

    def forward(self, rows: torch.Tensor, counts: torch.Tensor, experts: torch.Tensor, part: int = 0) -> torch.Tensor:
        """`experts` [rows, E] weighs the biases, which are for the `part`-th shard of the outputs."""
        y, size = grouped_linear(rows, self.weight, counts, transposed=True), self.bias.shape[1]
        return torch.addmm(y, experts, F.pad(self.bias, (part * size, y.shape[1] - (part + 1) * size)))


class _StackedLinear(torch.nn.Module):
    def __init__(self, weight: torch.nn.Parameter) -> None:
        super().__init__()
        self.weight = weight

    def forward(self, rows: torch.Tensor, counts: torch.Tensor) -> torch.Tensor:
        return grouped_linear(rows, self.weight, counts)
