"""Where a GPTModel's checkpoint has each parameter, as Megatron-Bridge, verl and slime write it.

A GPTModel's layer is a mixer with its MLP. Layers that are all alike share a key, and are stacked along a first axis.
"""

import re
from collections.abc import Collection
from dataclasses import replace
from pathlib import Path

from mcore_rl.bridges.architecture import Architecture
from mcore_rl.bridges.errors import BridgeError
from mcore_rl.bridges.rules import Rule, replicated, tensor

OTHER_NAMES = {
    "self_attention.norm.weight": ["input_layernorm.weight"],
    "self_attention.q_layernorm.weight": ["self_attention.linear_q_up_proj.layer_norm_weight"],
    "self_attention.kv_layernorm.weight": ["self_attention.linear_kv_up_proj.layer_norm_weight"],
    "self_attention.linear_qkv.layer_norm_weight": ["input_layernorm.weight"],
    "self_attention.in_proj.layer_norm_weight": ["input_layernorm.weight"],
    "mlp.linear_fc1.layer_norm_weight": ["pre_mlp_layernorm.weight"],
    "mlp.router.selection_bias": ["mlp.router.expert_bias"],
}
"""A norm is a part of the linear layer behind it, or a module of its own."""
INSIDE = ("actor/model/dist_ckpt", "actor/dist_ckpt", "model/dist_ckpt", "dist_ckpt")
TRACKER = "latest_checkpointed_iteration.txt"


def checkpoint_in(folder: Path) -> Path:
    """Returns the torch_dist folder in that of a run or of a step, or else `folder`."""
    if (folder / TRACKER).is_file():
        step = (folder / TRACKER).read_text(errors="replace").strip()
        names = ["release"] if step == "release" else [f"iter_{step.zfill(7)}", f"global_step_{step}"]
        if not (found := [folder / name for name in names if re.fullmatch(r"\w+", step) and (folder / name).is_dir()]):
            raise BridgeError(f"{folder / TRACKER} names a step that is not there. Give a step's own folder.")
        folder = found[0]
    return next((folder / inner for inner in INSIDE if (folder / inner / "metadata.json").is_file()), folder)


class GptKeys:
    def __init__(self, model: Architecture, stored: Collection[str], prefix: str) -> None:
        self._model, self._stored, self._prefix = model, stored, prefix

    @classmethod
    def of(cls, model: Architecture, stored: Collection[str]) -> "GptKeys | None":
        """Returns None for another kind of model. In a vision model's checkpoint the keys have a prefix."""
        last = "decoder.final_layernorm.weight"
        prefix = next((one for one in ("", "language_model.") if one + last in stored), None)
        return None if prefix is None else cls(model, stored, prefix)

    def renamed(self, rule: Rule) -> list[tuple[Rule, list[int]]]:
        """Returns rules under the checkpoint's names, each with its layer's place on a stacked axis, if there is one."""
        if not (found := re.fullmatch(r"decoder\.layers\.(\d+)\.(.*)", rule.parameter)):
            return [
                (replace(rule, parameter=self._prefix + rule.parameter.replace("final_norm", "final_layernorm")), [])
            ]
        layer, layers = self._model.blocks[int(found[1])].layer, f"{self._prefix}decoder.layers"
        if f"{layers}.{layer}.self_attention.linear_attn.A_log" in self._stored and "self_attention" in found[2]:
            # slime runs transformers' own GDN, under its names.
            own = {
                name: re.sub(r"^model\.layers\.\d+", f"{layers}.{layer}.self_attention", name) for name in rule.shapes
            }
            return [(replicated(own[name], tensor(name, *shape)), []) for name, shape in rule.shapes.items()]
        stacked = f"{layers}.self_attention.linear_proj.weight" in self._stored
        names = [
            f"{layers}.{'' if stacked else f'{layer}.'}{name}" for name in (found[2], *OTHER_NAMES.get(found[2], ()))
        ]
        name = next((name for name in names if name in self._stored), names[0])
        return [(replace(rule, parameter=name), [layer] * stacked)]
