"""The adapters of one Megatron linear layer, which may fuse several Hugging Face projections."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from megatron.core import parallel_state, tensor_parallel

from mcore_rl.bridges.families.blocks import HEAD
from mcore_rl.bridges.lora import Lora, kind_of
from mcore_rl.bridges.rules import Rule
from mcore_rl.kernels.grouped_gemm import adapted
from mcore_rl.kernels.norm import rms_norm
from mcore_rl.model.build import global_parameters
from mcore_rl.model.context import shard
from mcore_rl.model.layers import parameter


def add_adapters(chunk: Any, lora: Lora) -> list[Any]:
    """Freezes all that the chunk has so far."""
    chunk.requires_grad_(False)
    if chunk.pre_process:  # a recomputed layer joins the graph only if its input is in it
        chunk.embedding.register_forward_hook(lambda _module, _tokens, embedded: embedded.requires_grad_())
    owners = {weight: module for module in chunk.modules() for weight in module.parameters(recurse=False)}
    added, by_parameter = [], defaultdict(list)
    for name, rule in lora.adapted.items():
        by_parameter[rule.parameter].append(name)
    for name, weight in list(global_parameters(chunk)):
        if not (names := by_parameter.get(name)):
            continue
        linear, rule = owners[weight], lora.adapted[names[0]]
        if names == [HEAD]:
            linear.lora = HeadAdapter(chunk.config, weight, lora)
        elif rule.experts:
            linear.lora = ExpertAdapters(chunk.config, len(weight), rule, lora)
            linear.forward = partial(linear.lora, linear.forward)
        else:
            linear.lora = Adapters(chunk.config, rule, names, lora)
            linear.register_forward_hook(_adapt)
        added.append(linear.lora)
    return added


@contextmanager
def switched_off(adapters: Sequence[Any]) -> Iterator[None]:
    try:
        for one in adapters:
            one.enabled = False
        yield
    finally:
        for one in adapters:
            one.enabled = True


def _adapt(linear: Any, inputs: tuple[torch.Tensor, ...], outputs: tuple[Any, ...]) -> tuple[Any, ...]:
    if not linear.lora.enabled:
        return outputs
    x, config = inputs[0], linear.lora.config
    if (norm := getattr(linear, "layer_norm_weight", None)) is not None:
        x = rms_norm(x, norm, config.layernorm_epsilon, config.layernorm_zero_centered_gamma)
    return linear.lora(x, outputs[0]), *outputs[1:]


class HeadAdapter(torch.nn.Module):
    """The head takes its B as further columns of the weight, and its A's output as further ones of the input."""

    def __init__(self, config: Any, weight: torch.Tensor, lora: Lora) -> None:
        super().__init__()
        self.scale, self.enabled = lora.scale, True
        self.A = parameter(config, lora.rank, weight.shape[1], sum_gradients_across_tp_domain=True)
        self.B = parameter(config, len(weight), lora.rank, split_axis=0, zero_out_wgrad=False)

    def forward(self) -> tuple[torch.Tensor, torch.Tensor]:
        return self.A * self.scale, self.B


class ExpertAdapters(torch.nn.Module):
    """Those of one projection of this rank's experts."""

    def __init__(self, config: Any, count: int, rule: Rule, lora: Lora) -> None:
        super().__init__()
        self.scale, self.enabled, self.etp = lora.scale, True, parallel_state.get_expert_tensor_parallel_group()
        self._whole = []
        for own in (one for one in lora.rules if one.parameter.startswith(rule.parameter.removesuffix("weight"))):
            axis = {"rows": 1, "columns": 2, None: None}[own.split]
            factor = parameter(config, count, *own.shard_shape(self.etp.size()), split_axis=axis, allreduce=False)
            self.register_parameter(own.parameter[-1], factor)
            self._whole.append(axis is None and self.etp.size() > 1)

    def forward(self, base: Callable[..., Any], rows: torch.Tensor, counts: torch.Tensor, *others: Any) -> Any:
        """Each ETP rank has a part of the gradient of the factor that it holds whole."""
        if not self.enabled:
            return base(rows, counts, *others)
        a, b = (
            tensor_parallel.copy_to_tensor_model_parallel_region(factor, group=self.etp) if is_whole else factor
            for factor, is_whole in zip(self.parameters(), self._whole, strict=True)
        )
        if spare := -a.shape[1] % 8:  # which grouped GEMMs need
            a, b = F.pad(a, (0, 0, 0, spare)), F.pad(b, (0, spare))
        return adapted(lambda x: base(x, counts, *others), rows, a, b, counts, self.scale)


class Adapters(torch.nn.Module):
    """Every TP rank holds them whole, and uses the rows of B, or the columns of A, that go with its shard."""

    def __init__(self, config: Any, rule: Rule, names: Sequence[str], lora: Lora) -> None:
        super().__init__()
        self.config, self.scale, self.enabled = config, lora.scale, True
        self.tp, self.splits_rows = parallel_state.get_tensor_model_parallel_group(), rule.split == "rows"
        # The factor that a rank uses whole has a partial gradient only if the tokens are split.
        marks = [{"sequence_parallel": config.sequence_parallel}, {"sum_gradients_across_tp_domain": True}]
        of_a, of_b = marks if self.splits_rows else marks[::-1]
        firsts, total = {}, 0
        for name in names:
            rows, columns = rule.shapes[name]
            self.register_parameter(
                f"{kind_of(name)}_A", parameter(config, lora.rank, columns, split_axis=None, **of_a)
            )
            self.register_parameter(f"{kind_of(name)}_B", parameter(config, rows, lora.rank, split_axis=None, **of_b))
            firsts[name], total = total, total + rows
        own = [
            firsts[rows.name] + torch.arange(rows.start, rows.stop) if rows.name in firsts else [total] * rows.size
            for rows in rule.rows_of(self.tp.rank(), self.tp.size())
        ]
        self.rows = torch.cat([torch.as_tensor(part) for part in own]).to(torch.cuda.current_device())
        """For each output of this rank, its row among all Bs. One without an adapter has the row after them."""

    def forward(self, x: torch.Tensor, y: torch.Tensor) -> torch.Tensor:
        """`y` is what the linear layer made of `x`."""
        a, b = self._factors()
        low = self._exchange(F.linear(x, a))
        return torch.addmm(y.squeeze(1), low.squeeze(1), b.T, alpha=self.scale).unsqueeze(1)

    def for_fusing(self) -> tuple[torch.Tensor, torch.Tensor]:
        """Returns a and b whose product belongs to this rank's weight. Their rank is padded to a product's tile."""
        a, b = self._factors()
        if not self.config.sequence_parallel:  # every rank then has a part of the whole factor's gradient
            summed = tensor_parallel.copy_to_tensor_model_parallel_region(a if self.splits_rows else b, group=self.tp)
            a, b = (summed, b) if self.splits_rows else (a, summed)
        spare = -len(a) % 64
        return F.pad(a, (0, 0, 0, spare)).contiguous(), F.pad(b * self.scale, (0, spare))

    def _factors(self) -> tuple[torch.Tensor, torch.Tensor]:
        factors: list[torch.Tensor] = list(self.parameters())
        a, b = torch.cat(factors[::2]), F.pad(torch.block_diag(*factors[1::2]), (0, 0, 0, 1))
        return a if self.splits_rows else shard(a.T, self.tp).T, b.index_select(0, self.rows)

    def _exchange(self, low: torch.Tensor) -> torch.Tensor:
        """What the linear layer does with its input, or with its output."""
        exchanges = {
            (True, True): tensor_parallel.gather_from_sequence_parallel_region,
            (True, False): tensor_parallel.copy_to_tensor_model_parallel_region,
            (False, True): tensor_parallel.reduce_scatter_to_sequence_parallel_region,
            (False, False): tensor_parallel.reduce_from_tensor_model_parallel_region,
        }
        return exchanges[self.splits_rows, self.config.sequence_parallel](low, group=self.tp)
