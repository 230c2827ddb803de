"""The vision tower, which is transformers' own module, whole on each rank of the first stage."""

from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from transformers import AutoConfig, AutoModel

from mcore_rl.bridges.source import Source
from mcore_rl.kernels.choice import tuned
from mcore_rl.kernels.rotary import rotate
from mcore_rl.patches.packed_batches import obstacle


class _PatchProjection(torch.nn.Conv3d):
    """Its kernel covers its whole input, so it is a matrix product, which is far faster than cuDNN's Conv3d."""

    def forward(self, patches: torch.Tensor) -> torch.Tensor:
        return F.linear(patches.flatten(1), self.weight.flatten(1), self.bias)


def _packed_attention(
    layer: Any,
    hidden: torch.Tensor,
    cu_seqlens: torch.Tensor,
    position_embeddings: tuple[torch.Tensor, torch.Tensor],
    most_patches: int,
    **_: Any,
) -> torch.Tensor:
    """transformers' own waits for the GPU in every layer, and then runs a kernel for each image."""
    from torch.nn.attention.varlen import varlen_attn

    query, key, value = layer.qkv(hidden).unflatten(1, (3, layer.num_heads, -1)).unbind(1)
    cos, sin = (table[:, : layer.head_dim // 2].float() for table in position_embeddings)
    query, key = (rotate(x, cos, sin) for x in (query, key))
    # With enable_gqa torch takes flash attention and not cuDNN, which makes a plan for each new shape.
    output = varlen_attn(query, key, value, cu_seqlens, cu_seqlens, most_patches, most_patches, enable_gqa=True)
    assert isinstance(output, torch.Tensor)
    return layer.proj(output.flatten(1))


class _GemmaTower(torch.nn.Module):
    """Its encoder and its projection, which transformers keeps apart."""

    def __init__(self, config: Any) -> None:
        from transformers.models.gemma4.modeling_gemma4 import Gemma4MultimodalEmbedder

        super().__init__()
        self.vision_tower: Any = AutoModel.from_config(config.vision_config)
        self.embed_vision = Gemma4MultimodalEmbedder(config.vision_config, config.text_config)
        for name in ("std_bias", "std_scale") if config.vision_config.standardize else ():
            # Stored among the weights, and so loaded and saved with them. Nothing trains them.
            setattr(self.vision_tower, name, constant := torch.nn.Parameter(getattr(self.vision_tower, name)))
            constant.register_hook(torch.zeros_like)

    def forward(self, patches: tuple[torch.Tensor, torch.Tensor] | None) -> torch.Tensor:
        config, device = self.vision_tower.config, self.vision_tower.device
        if patches is None:
            side = torch.arange(config.pooling_kernel_size)
            patches = torch.zeros(1, len(side) ** 2, 3 * config.patch_size**2), torch.cartesian_prod(side, side)[None]
        return self.embed_vision(self.vision_tower(*(tensor.to(device) for tensor in patches)).last_hidden_state)


def build_tower(source: Source, dtype: torch.dtype, device: torch.device, recompute: bool = False) -> Any:
    config = AutoConfig.from_pretrained(source.folder)
    if config.model_type == "gemma4":
        config.vision_config.dtype = dtype
        with device:
            tower: Any = _GemmaTower(config)
        encoder = tower.vision_tower
        tower.embed_vision.to(dtype)
    else:
        with device:
            tower = encoder = AutoModel.from_config(config.vision_config, dtype=dtype)
        tower.patch_embed.proj.__class__ = _PatchProjection
        if tuned(tower.pos_embed.weight) and not obstacle(device):
            for block in tower.blocks:
                block.attn.forward = partial(_packed_attention, block.attn)
    if recompute:
        encoder.gradient_checkpointing_enable({"use_reentrant": False})
    return tower.train()


def encode(tower: Any, patches: tuple[torch.Tensor, torch.Tensor] | None) -> torch.Tensor:
    """[image tokens, hidden]. Without patches it still runs, on a blank: DDP waits for every rank's gradients."""
    if isinstance(tower, _GemmaTower):
        return tower(patches)
    if patches is None:
        side, width = tower.spatial_merge_size, tower.patch_embed.proj.weight[0].numel()
        patches = torch.zeros(side * side, width), torch.tensor([[1, side, side]])
    pixels, grids = patches
    return tower(pixels.to(tower.device), grids.to(tower.device), most_patches=int(grids.prod(1).max())).pooler_output
