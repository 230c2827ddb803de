"""Megatron's distributed optimizer, with access to each parameter's share of its state."""

import math
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
import torch.distributed as dist
from megatron.core import parallel_state
from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

from mcore_rl.bridges.training_format import STATES, State
from mcore_rl.distributed.world import current_device
from mcore_rl.recipe import TrainConfig
from mcore_rl.trainer.host_adam import HostAdamW
from mcore_rl.trainer.pinned import zeros_on_host
from mcore_rl.trainer.weights import Shard

Held = State | Literal["gradient"]


@dataclass
class _Share:
    """The run of a flattened parameter that this rank updates."""

    span: slice
    handle: torch.Tensor
    """The optimizer's parameter, which has the gradient."""
    adam: dict[str, torch.Tensor]

    @property
    def master(self) -> torch.Tensor:
        return self.adam.get("master", self.handle)

    def state(self, state: State) -> torch.Tensor:
        return self.master if state == "master" else self.adam[state]


class Optimizer:
    def __init__(
        self, chunks: list[Any], train: TrainConfig, dtype: torch.dtype, overlap: bool, shards: Sequence[Shard] = ()
    ) -> None:
        """Muon needs the trained `shards`."""
        config = OptimizerConfig(
            lr=train.lr,
            weight_decay=train.weight_decay,
            clip_grad=train.clip_grad,
            bf16=dtype == torch.bfloat16,
            params_dtype=dtype,
            use_distributed_optimizer=True,
            overlap_param_gather=overlap,
        )
        self.train, self._chunks, self._shards = train, chunks, shards
        self._megatron = get_megatron_optimizer(config, chunks, use_gloo_process_groups=False)
        self._adams: list[torch.optim.AdamW] = []
        self._shares: dict[torch.Tensor, _Share] = {}
        self._steps = 0
        for part in getattr(self._megatron, "chained_optimizers", [self._megatron]):
            if not part.is_stub_optimizer:
                self._adopt(part)

    @property
    def steps(self) -> int:
        """Adam's count of updates, which leaves out skipped steps."""
        return self._steps

    @steps.setter
    def steps(self, steps: int) -> None:
        self._steps = steps
        for share in self._shares.values():
            share.adam["step"].fill_(steps)

    def zero_gradients(self) -> None:
        for chunk in self._chunks:
            chunk.zero_grad_buffer()

    def step(self, lr: float, critic_lr: float = 0.0) -> float:
        """Returns the gradient's norm before clipping. If that is not finite, nothing changes."""
        self._megatron.prepare_grads()
        for weight, share in self._shares.items():
            if getattr(weight, "frozen", False):
                share.handle.grad = None  # Adam then skips it, and so does the norm
        norm = float(self._megatron.get_grad_norm())
        if not math.isfinite(norm):
            return norm
        if 0 < self.train.clip_grad < norm:
            handles = [share.handle for share in self._shares.values()]
            torch.nn.utils.clip_grads_with_norm_(handles, self.train.clip_grad, torch.tensor(norm))
        if self.train.optimizer == "muon":
            from mcore_rl.trainer import muon

            muon.step(self, list(filter(muon.is_matrix, self._shards)), lr)
        for group in (group for adam in self._adams for group in adam.param_groups):
            group["lr"] = critic_lr if group["critic"] else lr
        self._megatron.step_with_ready_grads()
        self._steps += 1
        return norm

    def span(self, weight: torch.Tensor) -> slice:
        """The elements of the flattened weight that this rank updates."""
        return share.span if (share := self._shares.get(weight)) else slice(0, 0)

    def state(self) -> dict[tuple[torch.Tensor, State], torch.Tensor]:
        """All that this rank holds, by weight and kind."""
        return {(weight, state): share.state(state) for weight, share in self._shares.items() for state in STATES}

    def own_tensors(self) -> list[torch.Tensor]:
        """The state that is no view of the model: an fp32 weight is its own master."""
        if self.train.optimizer_on_host:
            return []
        masters = [share.master for weight, share in self._shares.items() if weight.dtype != torch.float32]
        return masters + [share.adam[name] for share in self._shares.values() for name in ("exp_avg", "exp_avg_sq")]

    def gather(self, weight: Any, held: Held) -> torch.Tensor:
        """Something held in fp32 for `weight`, whole. All the DP ranks that have this weight must ask together."""
        return self.joined(weight, self.own(weight, held) if weight in self._shares else None)

    def take_gradient(self, weight: torch.Tensor) -> torch.Tensor | None:
        """Returns this rank's span of the clipped gradient, if it has one. Adam then skips the weight."""
        if not (share := self._shares.get(weight)):
            return None
        gradient, share.handle.grad = share.handle.grad, None
        return gradient

    def joined(self, weight: Any, own: torch.Tensor | None) -> torch.Tensor:
        """Puts the ranks' spans of something in fp32 together."""
        if getattr(weight, "allreduce", True):
            group = parallel_state.get_data_parallel_group(with_context_parallel=True)
        else:
            group = parallel_state.get_expert_data_parallel_group()
        if own is not None and group.size() == 1:
            return own.view(weight.shape).to(weight.device)
        whole = torch.zeros(weight.numel(), device=weight.device)
        if own is not None:
            whole[self.span(weight)] = own
        dist.all_reduce(whole.view(torch.int32), group=group)  # adding integers to zeros keeps every bit
        return whole.view(weight.shape)

    def assign(self, weight: torch.Tensor, state: State, values: torch.Tensor, start: int) -> None:
        """Take this rank's share of `values`, which begin at element `start` of the flattened weight."""
        if share := self._shares.get(weight):
            first, last = max(start, share.span.start), min(start + values.numel(), share.span.stop)
            if first < last:
                own = self.own(weight, state)[first - share.span.start : last - share.span.start]
                own.copy_(values.reshape(-1)[first - start : last - start])

    def own(self, weight: Any, held: Held) -> torch.Tensor:
        """This rank's span of something held for `weight`."""
        share = self._shares[weight]
        if held == "gradient":
            return weight.main_grad.view(-1)[share.span]
        return share.state(held).detach()

    def _adopt(self, part: Any) -> None:
        """Use torch's fused AdamW whatever else is installed, so that the state has one form."""
        weights = [weight for group in part.model_float16_groups + part.model_fp32_groups for weight in group]
        masters = [master for group in part.shard_fp32_from_float16_groups + part.shard_fp32_groups for master in group]
        critics = {master for weight, master in zip(weights, masters, strict=True) if hasattr(weight, "critic")}
        groups = [
            {
                "params": [master for master in group["params"] if (master in critics) == critic],
                "weight_decay": self.train.weight_decay * group["wd_mult"],  # which exempts vectors
                "critic": critic,
            }
            for group in part.optimizer.param_groups
            for critic in (False, True)
        ]
        betas = (self.train.betas[0], self.train.betas[1])
        on_host = self.train.optimizer_on_host
        adam = part.optimizer = (HostAdamW if on_host else torch.optim.AdamW)(
            groups, betas=betas, eps=self.train.eps, fused=True
        )
        self._adams.append(adam)
        wanted = []
        for weight, master in zip(weights, masters, strict=True):
            # Each gets its own step tensor. With a shared one, Adam would count a step once per parameter.
            adam.state[master] = {"step": master.new_zeros(())}
            span = part._get_model_param_range_map(weight)["param"]
            names = ["exp_avg", "exp_avg_sq"]
            if on_host and weight.dtype != torch.float32:
                names.append("master")
                master.data = weight.main_grad.view(-1)[span.start : span.end]
            wanted += [(master, name) for name in names]
            self._shares[weight] = _Share(slice(span.start, span.end), master, adam.state[master])
        likes = [master for master, _ in wanted]
        zeros = zeros_on_host(likes, current_device()) if on_host else map(torch.zeros_like, likes)
        for (master, name), tensor in zip(wanted, zeros, strict=True):
            adam.state[master][name] = tensor
