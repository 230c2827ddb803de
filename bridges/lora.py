"""LoRA's rules, and PEFT's adapter folder. Each adapted Hugging Face tensor W computes as W + scale * B @ A.

An expert's gate and value share one A, as they are one tensor to PEFT. Its factors are called `fc1` and `fc2`.
"""

import math
import re
import zlib
from collections.abc import Iterable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from itertools import groupby
from pathlib import Path

import numpy as np
import torch
from safetensors import SafetensorError, safe_open
from safetensors.torch import save_file

from mcore_rl.bridges.errors import BridgeError
from mcore_rl.bridges.families.blocks import EMBEDDING, HEAD
from mcore_rl.bridges.locate import read_json, write_json
from mcore_rl.bridges.naming import multimodal_name
from mcore_rl.bridges.ownership import MANIFEST, as_metadata
from mcore_rl.bridges.pieces import PieceReader
from mcore_rl.bridges.rules import Rule, Shape, by_columns, by_rows, plain_shapes, replicated, tensor

CONFIG, WEIGHTS, PREFIX = "adapter_config.json", "adapter_model.safetensors", "base_model.model."
UNSUPPORTED = ("use_dora", "rank_pattern", "alpha_pattern", "layer_replication", "alora_invocation_tokens")
CHANGE_THE_BASE = ("pissa", "olora", "corda", "loftq", "lora_ga")
BASE = "base_dtype"
EXPERTS, ANY_EXPERT = "experts", ".experts.{expert}."
_EXPERT = re.compile(r"\.experts\.(\d+)\.")


@dataclass
class Lora:
    rank: int
    alpha: float
    adapted: dict[str, Rule]
    """Each adapted tensor's plain name, and the rule of the parameter that holds it. One name is for all experts."""
    folder: Path | None = field(default=None, compare=False)
    """A PEFT adapter, or the checkpoint of a LoRA run, to start from."""
    base: str = "bfloat16"
    """Or `fp8`, if it adapts the model as `fp8_base.py` rounds it."""

    @classmethod
    def new(cls, rules: Sequence[Rule], rank: int, alpha: float | None, targets: Sequence[str] | None) -> "Lora":
        possible = _projections(rules)
        kinds = sorted({kind_of(name) for name in possible})
        if wrong := [target for target in targets or () if target not in kinds]:
            raise BridgeError(f"lora.targets has {wrong[0]!r}, but this model's are: {', '.join(kinds)}.")
        if targets is not None and not targets:
            raise BridgeError(f"lora.targets is empty. Leave it out, or choose from: {', '.join(kinds)}.")
        chosen = {name: rule for name, rule in possible.items() if kind_of(name) in (targets or kinds)}
        if not targets:  # PEFT refuses an adapter on the output of Nemotron's Mamba layers
            chosen = {
                name: rule for name, rule in chosen.items() if not name.endswith((".mixer.out_proj.weight", HEAD))
            }
        return cls(rank, float(alpha or 2 * rank), chosen)

    @classmethod
    def open(cls, rules: Sequence[Rule], folder: Path) -> "Lora":
        is_checkpoint = (folder / MANIFEST).exists()
        config = _config_of_checkpoint(folder) if is_checkpoint else read_json(folder / CONFIG)
        rank, alpha, start = config.get("r"), config.get("lora_alpha"), config.get("init_lora_weights")
        if config.get("peft_type") != "LORA" or type(rank) is not int or type(alpha) not in (int, float):
            raise BridgeError(f"{folder / CONFIG} does not describe a LoRA adapter with an r and a lora_alpha.")
        special = [name for name in UNSUPPORTED if config.get(name)]
        if special := special + (["init_lora_weights"] if str(start).lower().startswith(CHANGE_THE_BASE) else []):
            raise BridgeError(f"{folder / CONFIG} sets {special[0]}, which is not supported. Merge it with PEFT.")
        if not _files(folder):
            raise BridgeError(f"{folder} has no {WEIGHTS}. Save the adapter with safetensors.")
        stored = {_plain(name): shape for name, shape in PieceReader(_files(folder)).shapes.items()}
        # A checkpoint may also hold an MTP head or a critic, and PEFT saves the frozen head beside its adapter.
        stored = {name: shape for name, shape in stored.items() if ".lora_" in name or not is_checkpoint}
        stored.pop("lm_head.base_layer.weight", None)

        def is_stored(name: str) -> bool:
            factor = factors_of(name)[0]
            return (factor.format(expert=0) if is_checkpoint else _in_peft(factor)) in stored

        adapted = {name: rule for name, rule in _projections(rules).items() if is_stored(name)}
        alpha = float(str(alpha)) * (math.sqrt(rank) if config.get("use_rslora") else 1)
        lora = cls(rank, alpha, adapted, folder, str(config.get(BASE) or _metadata(folder).get(BASE, cls.base)))
        expected = lora.shapes if is_checkpoint else lora.joined_shapes
        if wrong := sorted(name for name, _ in stored.items() ^ expected.items()) or ([] if stored else ["any tensor"]):
            raise BridgeError(f"The adapter {folder} does not fit the model's projections at rank {rank}: {wrong[0]}.")
        if sum(".fc1." in name for name in lora._factors) != sum(".fc2." in name for name in lora._factors):
            raise BridgeError(f"The adapter {folder} has only one of the experts' two tensors. Merge it with PEFT.")
        return lora

    @property
    def scale(self) -> float:
        return self.alpha / self.rank

    @property
    def targets(self) -> list[str]:
        return sorted(set(map(kind_of, self.adapted)))

    @property
    def description(self) -> str:
        return f"rank {self.rank}, alpha {self.alpha:g}, on {', '.join(self.targets)}"

    @cached_property
    def rules(self) -> list[Rule]:
        """Every TP rank holds a projection's factors whole. Those of experts and the head lie like their weights."""
        rules: dict[str, Rule] = {}
        for name, rule in self.adapted.items():
            at = f"{rule.parameter.removesuffix('weight')}lora."
            if rule.experts or name == HEAD:
                pair = _sharded_factors(at, name, rule, self.rank)
            else:
                (rows, columns), (a, b), at = rule.shapes[name], factors_of(name), at + kind_of(name)
                pair = (
                    replicated(f"{at}_A", tensor(a, self.rank, columns)),
                    replicated(f"{at}_B", tensor(b, rows, self.rank)),
                )
            rules |= {one.parameter: one for one in pair}
        return list(rules.values())

    @cached_property
    def shapes(self) -> dict[str, Shape]:
        return plain_shapes(self.rules)

    def factors_for(self, name: str) -> tuple[str, ...]:
        """Returns the plain names of a tensor's A and B, or nothing if it is not adapted."""
        return factors_of(name) if _EXPERT.sub(ANY_EXPERT, name) in self.adapted else ()

    def initial(self, name: str, start: int, stop: int, seed: int = 0, noise: float = 0.0) -> torch.Tensor:
        """Rows of the adapter in `folder`, or of a new one as PEFT makes it: A uniform, and B zero but for `noise`."""
        shape = self.shapes[name]
        if self.folder:
            return self._read(name)[start:stop]
        generator = torch.Generator().manual_seed(zlib.crc32(name.encode(), seed))
        bound = shape[1] ** -0.5 if name.endswith("lora_A.weight") else noise
        values = torch.empty(shape).uniform_(-bound, bound, generator=generator) if bound else torch.zeros(shape)
        return values[start:stop]

    def merge(
        self, name: str, row: int, values: torch.Tensor, factors: Mapping[str, torch.Tensor], dtype: torch.dtype
    ) -> torch.Tensor:
        """`values` are rows of a base tensor, from `row` on. The sum is in fp32, and is then rounded to `dtype`."""
        if not (names := self.factors_for(name)):
            return values
        a, b = (factors[factor].to(values.device, torch.float32) for factor in names)
        if _is_transposed(name):
            a, b = b.T, a.T
        elif _EXPERT.search(name) and ".up_proj." in name:  # its rows are the last, behind any gate's
            b = b[-self.adapted[general := _EXPERT.sub(ANY_EXPERT, name)].shapes[general][0] :]
        merged = torch.addmm(values.float(), b[row : row + len(values)], a, alpha=self.scale)
        return _round_stochastically(merged, name, row) if dtype == torch.bfloat16 else merged.to(dtype)

    def merge_stored(self, name: str, row: int, values: torch.Tensor, dtype: torch.dtype) -> torch.Tensor:
        """As `merge`, with the factors in `folder`."""
        return self.merge(name, row, values, {factor: self._read(factor) for factor in self.factors_for(name)}, dtype)

    def write(
        self, folder: Path, factors: Mapping[str, torch.Tensor], base: str, multimodal: bool, checksum: str
    ) -> None:
        """The targets are whole paths, so that PEFT fails on another class of model instead of loading nothing."""
        spell, joined = multimodal_name if multimodal else str, join_experts((one, factors[one]) for one in self.shapes)
        tensors = {peft_name(name, multimodal): whole.contiguous().cpu() for name, whole in joined}
        modules = [spell(name).removesuffix(".weight") for name, rule in self.adapted.items() if not rule.experts]
        parameters = sorted({spell(_fused_name(name, rule)) for name, rule in self.adapted.items() if rule.experts})
        config = {"peft_type": "LORA", "task_type": "CAUSAL_LM", "base_model_name_or_path": base, "r": self.rank}
        config |= {"lora_alpha": self.alpha, "target_modules": modules}
        write_json(folder / CONFIG, config | ({"target_parameters": parameters} if parameters else {}))
        metadata = {"format": "pt", "base_checksum": checksum, BASE: self.base}
        save_file(tensors, folder / WEIGHTS, metadata=metadata | as_metadata(folder))

    @cached_property
    def _factors(self) -> dict[str, Rule]:
        return {name: rule for rule in self.rules for name in rule.shapes}

    @property
    def joined_shapes(self) -> dict[str, Shape]:
        """Of what `join_experts` makes of the factors."""
        shapes: dict[str, Shape] = {}
        for name, rule in self._factors.items():
            (rows, columns), count = rule.shapes[name], rule.experts or 1
            shapes[_in_peft(name)] = (rows * count, columns) if name.endswith("A.weight") else (rows, columns * count)
        return shapes

    @cached_property
    def _stored(self) -> tuple[PieceReader, dict[str, str], dict[str, torch.Tensor]]:
        """The last is for the experts' tensors that were read last."""
        reader = PieceReader(_files(Path(self.folder or "")))
        return reader, {_plain(name): name for name in reader.shapes}, {}

    def _read(self, name: str) -> torch.Tensor:
        (reader, names, kept), found = self._stored, _EXPERT.search(name)
        if name in names or not found:
            return reader.rows(names[name], 0, self.shapes[name][0])
        if (stored := names[_in_peft(_EXPERT.sub(ANY_EXPERT, name))]) not in kept:
            if len(kept) == 4:
                kept.clear()
            kept[stored] = reader.rows(stored, 0, reader.shapes[stored][0])
        if name.endswith("A.weight"):
            return kept[stored].unflatten(0, (-1, self.rank))[int(found[1])]
        return kept[stored].unflatten(1, (self.rank, -1))[:, :, int(found[1])].contiguous()


def join_experts(factors: Iterable[tuple[str, torch.Tensor]]) -> Iterator[tuple[str, torch.Tensor]]:
    """Gives PEFT's tensors, from the factors in their order."""
    for name, own in groupby(factors, key=lambda pair: _EXPERT.sub(ANY_EXPERT, pair[0])):
        yield _joined(name, torch.stack([factor for _, factor in own], dim=2))


def join_shards(rule: Rule, by_ep_rank: Iterable[Sequence[torch.Tensor]]) -> tuple[str, torch.Tensor]:
    """The same for one factor, from the TP ranks' shards of it, and without a step for each expert."""
    last = ([one.permute(1, 2, 0) if rule.experts else one[..., None] for one in shards] for shards in by_ep_rank)
    names, parts = zip(*(pair for shards in last for pair in rule.assemble(shards)), strict=True)
    return _joined(names[0], torch.cat(parts, dim=2))


def _joined(name: str, factors: torch.Tensor) -> tuple[str, torch.Tensor]:
    """From [rows, columns, experts]. PEFT has the As one below the other, and the columns of the Bs in turn."""
    return _in_peft(name), factors.permute(2, 0, 1).flatten(0, 1) if name.endswith("A.weight") else factors.flatten(1)


def peft_name(name: str, multimodal: bool) -> str:
    return PREFIX + (multimodal_name(name) if multimodal else name)


def _sharded_factors(at: str, name: str, rule: Rule, rank: int) -> tuple[Rule, Rule]:
    """The factor on the side of the weight that TP divides is divided like it."""
    (outputs, inputs), (a, b) = rule.shard_shape(1)[:: -1 if _is_transposed(name) else 1], factors_of(name)
    first, second = tensor(a, rank, inputs), tensor(b, outputs, rank)
    if ".fc2." in a:
        pair = by_columns(f"{at}A", first), replicated(f"{at}B", second)
    else:
        pair = replicated(f"{at}A", first), by_rows(f"{at}B", *second.split(outputs // len(rule.sections)))
    return replace(pair[0], experts=rule.experts), replace(pair[1], experts=rule.experts)


def _is_transposed(name: str) -> bool:
    """gpt-oss's experts are [in, out]."""
    return not name.endswith(".weight")


def _in_peft(factor: str) -> str:
    """PEFT wraps the experts' module once for each of its two tensors."""
    return factor.replace(f"{ANY_EXPERT}fc1.", ".experts.base_layer.").replace(f"{ANY_EXPERT}fc2.", ".experts.")


def _fused_name(name: str, rule: Rule) -> str:
    module, _, own = name.partition(ANY_EXPERT)
    return f"{module}.experts.{'gate_up_proj' if len(rule.shapes) == 2 else own.removesuffix('.weight')}"


def _round_stochastically(rows: torch.Tensor, name: str, first: int) -> torch.Tensor:
    """To bf16. Most of an update is below half a step of its weight, and rounding to the nearest would remove it.

    An element's draw depends on its place alone, so a sync, an export and `convert` agree under any layout. It is the
    sum of one for its row and one for its column, which is cheap and leaves any two elements independent.
    """
    for_rows, for_columns = (
        torch.from_numpy(np.random.default_rng([zlib.crc32(name.encode()), axis]).integers(2**16, size=size)).int()
        for axis, size in enumerate((first + len(rows), rows.shape[1]))
    )
    draws = (for_rows[first:, None].to(rows.device) + for_columns.to(rows.device)).bitwise_and_(2**16 - 1)
    rounded = draws.add_(rows.view(torch.int32)).bitwise_and_(-(2**16)).view(torch.float32)
    return torch.where(rows.isnan(), rows, rounded).bfloat16()


def base_checksum(folder: Path) -> str | None:
    """Returns that of the weights for which an adapter was trained, if it says."""
    return _metadata(folder).get("base_checksum")


def _metadata(folder: Path) -> dict[str, str]:
    with suppress(OSError, SafetensorError), safe_open(folder / WEIGHTS, "pt") as file:
        return file.metadata() or {}
    return {}


def kind_of(name: str) -> str:
    """Such as q_proj."""
    return EXPERTS if ".experts." in name else name.split(".")[-2]


def factors_of(name: str) -> tuple[str, str]:
    module = name.removesuffix(".weight")
    if ".experts." in name:
        module = f"{module.rpartition('.')[0]}.{'fc2' if module.endswith('down_proj') else 'fc1'}"
    return f"{module}.lora_A.weight", f"{module}.lora_B.weight"


def _files(folder: Path) -> list[Path]:
    return sorted(folder.glob("master/*.safetensors" if (folder / MANIFEST).exists() else WEIGHTS))


def _config_of_checkpoint(folder: Path) -> dict[str, object]:
    manifest = read_json(folder / MANIFEST)
    if not (found := re.match(r"rank (\d+), alpha ([^,]+),", manifest.get("lora", {}).get("adapters", ""))):
        raise BridgeError(f"{folder} holds a whole model, not adapters. Give it as model.path.")
    alpha, base = manifest.get("alpha", float(found[2])), manifest["lora"].get(BASE)
    return {"peft_type": "LORA", "r": int(found[1]), "lora_alpha": alpha, BASE: base}


def _projections(rules: Sequence[Rule]) -> dict[str, Rule]:
    in_layers = (rule for rule in rules if rule.parameter.startswith("decoder.") and rule.split)
    found = {name: rule for rule in in_layers for name, shape in rule.shapes.items() if len(shape) == 2}
    return found | {HEAD: by_rows("output_layer.weight", tensor(HEAD, *rules[0].shapes[EMBEDDING]))}


def _plain(name: str) -> str:
    return name.removeprefix(PREFIX).replace(".language_model.", ".")
