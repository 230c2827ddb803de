"""Where each plain name lies among a checkpoint's stored tensors.

Qwen3.5 is published with its text model under `model.language_model`, and with each layer's experts fused into
two tensors. transformers saves experts one by one, and text-only models with or without the longer prefix.
"""

import math
import re
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import NamedTuple

from mcore_rl.bridges.architecture import Architecture
from mcore_rl.bridges.errors import BridgeError
from mcore_rl.bridges.families import family_of, gemma4
from mcore_rl.bridges.families.blocks import EMBEDDING
from mcore_rl.bridges.rules import Shape, plain_shapes
from mcore_rl.bridges.tensor_files import Spec

EXPERT = re.compile(r"(.*\.experts)\.(\d+)\.(?:(gate|up|down)_proj\.weight|((?:gate_up|down)_proj(?:_bias)?))")
"""The second form is an expert's slice of one of gpt-oss's tensors."""


class Place(NamedTuple):
    stored: str
    start: int
    """The first element, in the flattened stored tensor."""


@dataclass
class Naming:
    stored: dict[str, Spec]
    shapes: dict[str, Shape]
    """Of every trained tensor, by plain name."""
    places: dict[str, list[Place]]
    """For each plain name; a tied embedding that is also stored as the head has two."""
    carried: list[str]
    """Stored tensors that are not trained."""


def multimodal_name(name: str) -> str:
    return re.sub(r"^model\.", "model.language_model.", name)


def as_visual(stored: str) -> str:
    """Returns the plain name of a vision tower's tensor, and any other name as it is."""
    return stored.replace("model.", "model.visual.", 1) if stored.startswith(gemma4.TOWER) else stored


def spellings(name: str, model: Architecture) -> list[str]:
    """Returns the names under which a tensor may be stored, the published one first."""
    for plain, published in model.mtp_names:
        if name.startswith(plain):
            return [published + name.removeprefix(plain)]
    return family_of(model.model_type).spellings(name)


def match_names(model: Architecture, stored: Mapping[str, Spec], origin: str) -> Naming:
    """Account for every tensor on both sides. One that is missing, misshapen or unknown is an error."""
    family = family_of(model.model_type)
    shapes = plain_shapes(family.rules(model))
    places, missing = {}, []
    for name, shape in shapes.items():
        if place := find_place(name, shape, model, stored, origin):
            places[name] = [place]
        else:
            missing.append(multimodal_name(name) if multimodal_name(EMBEDDING) in stored else family.spellings(name)[0])
    if model.tied_head and "lm_head.weight" in stored and EMBEDDING in places:
        places[EMBEDDING].append(_checked(Place("lm_head.weight", 0), shapes[EMBEDDING], stored, origin))

    carried = []
    for prefix, expected in family.carried(model).items():
        if present := [name for name in stored if name.startswith(prefix)]:  # a part may be left out as a whole
            carried += present
            missing += [n for n in expected if not any(place.stored in stored for place, _ in _options(n, (1,), model))]
    used = {place.stored for found in places.values() for place in found}
    unknown = sorted(set(stored) - used - set(carried))
    if missing and unknown:
        raise BridgeError(
            f"{origin} lacks {_some(missing)}, which config.json calls for, and has {_some(unknown)}, for which it has "
            "no place. If a wrapper such as torch.compile, DDP or PEFT changed the names, unwrap the model and save it "
            "again."
        )
    if missing:
        raise BridgeError(f"{origin} lacks {_some(missing)}, which config.json calls for. Copy the model again.")
    if unknown:
        raise BridgeError(f"{origin} has {_some(unknown)}, for which the model in config.json has no place.")
    return Naming(dict(stored), shapes, places, carried)


def find_place(name: str, shape: Shape, model: Architecture, stored: Mapping[str, Spec], origin: str) -> Place | None:
    found = next((option for option in _options(name, shape, model) if option[0].stored in stored), None)
    return _checked(*found, stored, origin) if found else None


def as_published(name: str, shape: Shape, model: Architecture) -> tuple[str, Shape]:
    """The stored tensor that holds a plain one in the family's published files."""
    place, whole = next(_options(name, shape, model))
    return place.stored, whole


def _options(name: str, shape: Shape, model: Architecture) -> Iterator[tuple[Place, Shape]]:
    """Each way in which the tensor may be stored, with the shape that the stored tensor then has."""
    forms = [(name, 0, shape)]
    if model.moe and (match := EXPERT.fullmatch(name)):
        module, expert, kind, size = match[1], int(match[2]), match[3], math.prod(shape)
        if not kind:
            forms = [(f"{module}.{match[4]}", expert * size, (model.moe.experts, *shape))]
        elif kind == "down" or not model.gated_mlp:
            forms.append((f"{module}.{kind}_proj", expert * size, (model.moe.experts, *shape)))
        else:
            start = (2 * expert + (kind == "up")) * size
            forms.append((f"{module}.gate_up_proj", start, (model.moe.experts, 2 * shape[0], *shape[1:])))
    for form, start, whole in forms:
        for spelling in (*spellings(form, model), form, multimodal_name(form)):
            yield Place(spelling, start), whole


def _checked(place: Place, shape: Shape, stored: Mapping[str, Spec], origin: str) -> Place:
    if (actual := stored[place.stored].shape) != shape:
        raise BridgeError(f"{origin}: {place.stored} has shape {list(actual)}, but config.json implies {list(shape)}.")
    return place


def _some(names: list[str]) -> str:
    return f"the tensor {names[0]}" if len(names) == 1 else f"{len(names)} tensors, such as {', '.join(names[:3])}"
