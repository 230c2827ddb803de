"""The vision tower, which is transformers' own module, whole on each rank of the first stage."""

from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModel

from mcore_rl.bridges.source import Source


class _PatchProjection(torch.nn.Conv3d):
    """Its kernel covers its whole input, so it is a matrix product, which is far faster than cuDNN's Conv3d."""

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        return F.linear(patches.flatten(1), self.weight.flatten(1), self.bias)


def build_tower(source: Source, dtype: torch.dtype, device: torch.device, recompute: bool = False) -> Any:
    config = AutoConfig.from_pretrained(source.folder).vision_config
    with device:
        tower = AutoModel.from_config(config, dtype=dtype)
    tower.patch_embed.proj.__class__ = _PatchProjection
    if recompute:
        tower.gradient_checkpointing_enable({"use_reentrant": False})
    return tower.train()


def encode(tower: Any, patches: tuple[torch.Tensor, torch.Tensor] | None) -> torch.Tensor:
    """[image tokens, hidden]. Without patches it still runs, on a blank: DDP waits for every rank's gradients."""
    if patches is None:
        side, width = tower.spatial_merge_size, tower.patch_embed.proj.weight[0].numel()
        patches = torch.zeros(side * side, width), torch.tensor([[1, side, side]])
    return tower(*(tensor.to(tower.device) for tensor in patches)).pooler_output
