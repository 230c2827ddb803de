"""A model on disk, whatever its format: the config, the tokenizer's files and the tensors."""

import json
import math
import re
import shutil
from abc import ABC, abstractmethod
from collections.abc import Container
from dataclasses import replace
from functools import cached_property
from itertools import product
from pathlib import Path
from typing import Any

import torch

from mcore_rl.bridges import fingerprint
from mcore_rl.bridges.errors import BridgeError
from mcore_rl.bridges.families import family_of, read_architecture
from mcore_rl.bridges.families.blocks import EMBEDDING, HEAD, mtp
from mcore_rl.bridges.locate import COMPANION, SIDE_FILES, read_json, write_json
from mcore_rl.bridges.naming import Place, as_visual, find_place, match_names, spellings
from mcore_rl.bridges.ngram_table import NgramTable
from mcore_rl.bridges.quantised import BlockFp8, dequantiser_of, unquantised
from mcore_rl.bridges.rules import Rule, Shape, plain_shapes, replicated, tensor
from mcore_rl.bridges.tensor_files import BUCKET_BYTES, BYTES, DTYPES, FP8, Spec, TensorReader, TensorWriter

LISTING, CARRIED = "tensors.json", "carried.safetensors"
PARTS = VISION, MTP = "model.visual.", "mtp."
"""What is carried, unless a run trains it."""


class Source(ABC):
    """`stored` lists the tensors as the Hugging Face original has them; `carried` reads those that are not trained."""

    most_readers = 16
    """Threads that may call `read` at once."""
    block_fp8: BlockFp8 | None = None
    """The reader of its files, if they are in that format."""

    def __init__(self, folder: Path, stored: dict[str, Spec], carried: TensorReader) -> None:
        self.folder = folder
        config = read_json(folder / "config.json")
        self.config, self._has_other_config = unquantised(config), bool(dequantiser_of(config))
        self.model = self.declared = read_architecture(self.config)
        self.rules = family_of(self.model.model_type).rules(self.model)
        self.naming = match_names(self.model, stored, str(folder))
        # Qwen3-Next is published with a head that its config does not mention.
        if not self.model.mtp_layers and "mtp.fc.weight" in stored:
            layers = {found[0] for name in stored if (found := re.match(r"mtp\.layers\.\d+\.", name))}
            self.model = replace(self.model, mtp_layers=len(layers))
        self.carried = carried
        self.aliases: dict[str, str] = {}
        """Tensors that are read as others."""
        self.ngram_tables = self._open_ngram_tables()
        self._parts: dict[str, dict[str, tuple[Place, Shape]]] = {}
        self.chat_template: str | None = None
        """If set, it replaces the model's own template in whatever is written."""
        self.replaced_files: dict[str, str] = {}
        """Side files, by name, that take the place of the model's own in whatever is written."""

    @abstractmethod
    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        """Rows of a trained tensor, by its plain name."""

    def has(self, part: str) -> bool:
        """`part` is VISION or MTP, either of which a model may lack."""
        projection = spellings(f"{part}fc.weight", self.model)[0]  # DeepSeek stores its head among the layers
        return projection in self.naming.stored or any(as_visual(name).startswith(part) for name in self.naming.stored)

    def tensors_of(self, part: str) -> dict[str, tuple[Place, Shape]]:
        """By plain name."""
        if part not in self._parts:
            shapes, stored = plain_shapes(self._rules_of(part)), self.naming.stored
            found = {name: find_place(name, shapes[name], self.model, stored, str(self.folder)) for name in shapes}
            self._parts[part] = {name: (place, shapes[name]) for name, place in found.items() if place}
        return self._parts[part]

    def train_also(self, prefix: str) -> None:
        """Turn the carried tensors of VISION or MTP into trained ones."""
        if self.tensors_of(prefix).keys() - self.naming.shapes.keys():
            for name, (place, shape) in self.tensors_of(prefix).items():
                self.naming.shapes[name], self.naming.places[name] = shape, [place]
            taken = {place.stored for place, _ in self.tensors_of(prefix).values()}
            self.naming.carried = [name for name in self.naming.carried if name not in taken]
            self.rules += self._rules_of(prefix)

    def untie(self) -> None:
        """Gives a tied head weights of its own, as its adapter changes it and not the embedding."""
        if not self.model.tied_head:
            return
        self.model, self.aliases, naming = replace(self.model, tied_head=False), {HEAD: EMBEDDING}, self.naming
        self.rules += [rule for rule in family_of(self.model.model_type).rules(self.model) if HEAD in rule.shapes]
        naming.stored[HEAD], naming.shapes[HEAD] = (
            naming.stored[naming.places[EMBEDDING][0].stored],
            naming.shapes[EMBEDDING],
        )
        naming.places |= {EMBEDDING: naming.places[EMBEDDING][:1], HEAD: [Place(HEAD, 0)]}
        self._has_other_config = True
        for section in (self.config, self.config.get("text_config", {})):
            section |= dict.fromkeys({"tie_word_embeddings", *section.keys() & {"tie_embedding"}}, False)

    def rows(self, name: str, start: int, stop: int) -> torch.Tensor:
        """Like `read`, but also of VISION and MTP."""
        for part in (part for part in PARTS if name.startswith(part)):
            place, shape = self.tensors_of(part)[name]
            return read_rows(self.carried, *place, shape, start, stop)
        return self.read(name, start, stop)

    def _open_ngram_tables(self) -> dict[int, NgramTable]:
        layers = self.model.ngram_layers
        return {layer: NgramTable(self.carried, layer, own, self.folder) for layer, own in layers.items()}

    def _rules_of(self, part: str) -> list[Rule]:
        if part == MTP:
            return mtp(self.model)
        stored = {as_visual(name): spec.shape for name, spec in self.naming.stored.items()}
        stored = {name: shape for name, shape in stored.items() if name.startswith(part)}
        return [replicated(name.removeprefix("model."), tensor(name, *shape)) for name, shape in stored.items()]

    def verify(self, rank: int = 0, ranks: int = 1) -> None:  # noqa: B027
        """Check one rank's shard of the files against their checksums, if the format has any."""

    def dtype(self, name: str) -> torch.dtype:
        """The dtype in which the original stores a trained tensor."""
        return DTYPES[self.naming.stored[self.naming.places[name][0].stored].dtype]

    def fingerprint(self) -> str:
        """A quick hash of the architecture and a sample of the weights. Its value never changes between releases."""
        return fingerprint.outline(self, PARTS)

    @cached_property
    def checksum(self) -> str:
        """A hash of all weights, the vision tower and the MTP head included. It reads the whole model."""
        shapes = {name: shape for name, shape in self.naming.shapes.items() if name not in self.aliases}
        for part in filter(self.has, PARTS):
            shapes |= {name: shape for name, (_, shape) in self.tensors_of(part).items()}
        return fingerprint.contents(self, shapes)

    def copy_side_files(self, folder: Path) -> None:
        """Everything but the weights: config, tokenizer, templates, processors and licence."""
        copy_side_files(self.folder, folder)
        if self._has_other_config:
            write_json(folder / "config.json", self.config)
        for name, text in self.replaced_files.items():
            (folder / name).write_text(text, encoding="utf-8")
        if self.chat_template is not None:
            (folder / "chat_template.jinja").write_text(self.chat_template, encoding="utf-8")
            for name in ("tokenizer_config.json", "chat_template.json"):
                if (folder / name).exists() and "chat_template" in (settings := read_json(folder / name)):
                    write_json(folder / name, settings | {"chat_template": self.chat_template})

    def copy_carried(self, writer: TensorWriter, but: Container[str] = ()) -> None:
        for name in (name for name in self.naming.carried if name not in but):
            size, step = math.prod(self.naming.stored[name].shape), BUCKET_BYTES // 4
            for start in range(0, size, step):
                writer.write(name, self.carried.read(name, start, min(step, size - start)), start)

    def write_companion(self, checkpoint: Path, stored: dict[str, Spec] | None = None) -> None:
        """Save beside a checkpoint all that it takes to turn its trained tensors back into the original's layout."""
        folder = checkpoint / COMPANION
        folder.mkdir()
        self.copy_side_files(folder)
        (folder / LISTING).write_text(json.dumps(stored or self.naming.stored))
        writer = TensorWriter({folder / CARRIED: {name: self.naming.stored[name] for name in self.naming.carried}})
        self.copy_carried(writer)
        writer.close()


def copy_side_files(source: Path, folder: Path) -> None:
    for path in (path for pattern in SIDE_FILES for path in source.glob(pattern)):
        if path.is_file() and path.name != LISTING and not path.name.endswith(".index.json"):
            shutil.copyfile(path, folder / path.name)
    if (templates := source / "additional_chat_templates").is_dir():
        shutil.copytree(templates, folder / templates.name)


def read_companion(checkpoint: Path) -> tuple[Path, dict[str, Spec], TensorReader]:
    """The arguments of `Source`, from what `write_companion` saved."""
    folder = checkpoint / COMPANION
    listing: dict[str, Any] = read_json(folder / LISTING)
    stored = {name: Spec(dtype, tuple(shape)) for name, (dtype, shape) in listing.items()}
    return folder, stored, TensorReader([folder / CARRIED])


def read_rows(
    reader: TensorReader, name: str, offset: int, shape: tuple[int, ...], start: int, stop: int
) -> torch.Tensor:
    """Rows of a tensor of `shape` that begins at element `offset` of a stored one."""
    width = math.prod(shape[1:])
    return reader.read(name, offset + start * width, (stop - start) * width).view(stop - start, *shape[1:])


class HuggingFaceSource(Source):
    def __init__(self, folder: Path) -> None:
        config = read_json(folder / "config.json")
        read_architecture(config)  # an unsupported model is the first thing to say
        self._reader = TensorReader.of_model(folder)
        if dequantiser := dequantiser_of(config):
            self._reader = dequantiser(self._reader, folder)
            self.block_fp8 = self._reader if isinstance(self._reader, BlockFp8) else None
        for name, (dtype, _) in self._reader.specs.items():
            if dtype in (FP8, BYTES):
                raise BridgeError(
                    f"{name} in {folder} is quantised ({dtype}), but config.json has no quantization_config for it."
                )
        super().__init__(folder, self._reader.specs, self._reader)
        if not self._head_equals_embedding():
            raise BridgeError(
                f"{folder}: config.json ties the head to the embedding, but lm_head.weight differs from it. "
                "Set tie_word_embeddings to false to keep both."
            )

    def read(self, name: str, start: int, stop: int) -> torch.Tensor:
        name = self.aliases.get(name, name)
        return read_rows(self._reader, *self.naming.places[name][0], self.naming.shapes[name], start, stop)

    def _head_equals_embedding(self) -> bool:
        shape, (first, *copies) = self.naming.shapes[EMBEDDING], self.naming.places[EMBEDDING]
        step = max(1, BUCKET_BYTES // 16 // shape[1])
        for copy, start in product(copies, range(0, shape[0], step)):
            pair = (read_rows(self._reader, *at, shape, start, min(start + step, shape[0])) for at in (first, copy))
            if not torch.equal(*(rows.float() for rows in pair)):
                return False
        return True
