"""AdamW whose state lives in host memory, and passes through the GPU a block at a time."""

from typing import Any

import torch
from torch.optim.adamw import adamw

BLOCK = 1 << 25


class HostAdamW(torch.optim.AdamW):
    """A parameter whose state has a `master` is a view of its own gradient, which a step replaces by the new weight."""

    @torch.no_grad()
    def step(self, closure: Any = None) -> None:  # type: ignore[override]
        for group in self.param_groups:
            options = {name: group[name] for name in ("lr", "weight_decay", "eps", "amsgrad", "maximize")}
            options |= {"beta1": group["betas"][0], "beta2": group["betas"][1], "fused": True}
            for weight in group["params"]:
                state = self.state[weight]
                kept = state.get("master", weight), state["exp_avg"], state["exp_avg_sq"]
                if weight.grad is None:
                    weight.copy_(kept[0])
                    continue
                for result, gradient, *homes in zip(
                    *(t.split(BLOCK) for t in (weight, weight.grad, *kept)), strict=True
                ):
                    values, mean, square = blocks = [home.to(weight.device, non_blocking=True) for home in homes]
                    adamw([values], [gradient], [mean], [square], [], [state["step"].clone()], **options)
                    for home, block in zip((*homes, result), (*blocks, values), strict=True):
                        home.copy_(block, non_blocking=True)
                state["step"] += 1
        if torch.cuda.is_available() and torch.cuda.is_initialized():
            torch.cuda.synchronize()  # the host's copies may be read next
