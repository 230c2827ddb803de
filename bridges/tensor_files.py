"""Safetensors files, read and written a few rows at a time.

The safetensors library writes only whole files from memory, and reads through a mapping whose pages stay
resident. So it validates each file here, and plain reads and writes at known offsets move the bytes.
"""

import json
import math
import mmap
import os
import struct
import warnings
from collections.abc import Callable, Iterable, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import NamedTuple

import torch
from safetensors import SafetensorError, safe_open

from mcore_rl.bridges.errors import BridgeError
from mcore_rl.bridges.locate import INDEX, LFS_REMEDY, is_lfs_pointer, read_json, write_json
from mcore_rl.bridges.ownership import as_metadata

DTYPES = {"F32": torch.float32, "BF16": torch.bfloat16, "F16": torch.float16, "F64": torch.float64, "I64": torch.int64}
FP8, BYTES = "F8_E4M3", "U8"
DTYPES |= {FP8: torch.float8_e4m3fn, BYTES: torch.uint8}
DTYPE_NAMES = {dtype: name for name, dtype in DTYPES.items()}
BUCKET_BYTES = 256 << 20
"""The most that is moved through host memory at once."""
SHARD_BYTES = 4 << 30
PIECE_BYTES = 8 << 20
READERS = 8
MOST_PINNED = 1 << 24
"""A process with a GPU reads up to so many values into pinned memory, which torch keeps for the next read."""


class Spec(NamedTuple):
    dtype: str
    shape: tuple[int, ...]

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * DTYPES[self.dtype].itemsize


def in_threads[T, R](read: Callable[[T], R], parts: Sequence[T], most: int = READERS) -> list[R]:
    """One thread copies from the page cache at 1 to 3 GB/s, far less than a GPU or a good disk takes."""
    if min(len(parts), most) < 2:
        return list(map(read, parts))
    with ThreadPoolExecutor(min(most, READERS)) as pool:
        return list(pool.map(read, parts))


class TensorReader:
    def __init__(self, files: Iterable[Path]) -> None:
        self.specs: dict[str, Spec] = {}
        self._where: dict[str, tuple[Path, int]] = {}
        for path in files:
            self._add(path)

    @classmethod
    def of_model(cls, folder: Path) -> "TensorReader":
        """The weights of a Hugging Face folder, chosen as transformers chooses them."""
        if (folder / "model.safetensors").exists():
            return cls([folder / "model.safetensors"])
        if (folder / INDEX).exists():
            return cls(folder / name for name in sorted(set(read_json(folder / INDEX).get("weight_map", {}).values())))
        pickled = " Pickled .bin weights are not read: save them as safetensors." if any(folder.glob("*.bin")) else ""
        raise BridgeError(f"{folder} has no weights: neither model.safetensors nor {INDEX} is there.{pickled}")

    def read(self, name: str, start: int = 0, count: int | None = None) -> torch.Tensor:
        """`count` elements of the flattened tensor from `start`; by default, all."""
        spec, (path, offset) = self.specs[name], self._where[name]
        count = math.prod(spec.shape) if count is None else count
        pinned = torch.cuda.is_initialized() and count <= MOST_PINNED
        values = torch.empty(count, dtype=DTYPES[spec.dtype], pin_memory=pinned)
        memory, first = values.view(torch.uint8).numpy(), offset + start * values.itemsize

        def fill(at: int) -> int:
            with path.open("rb") as file:
                file.seek(first + at)
                return file.readinto(memory[at : at + PIECE_BYTES].data)

        if sum(in_threads(fill, range(0, values.nbytes, PIECE_BYTES))) != values.nbytes:
            raise BridgeError(f"{path} is damaged: it ends inside {name}.")
        return values

    def mapped(self, name: str) -> torch.Tensor:
        """The tensor in the page cache, which all processes of a node share. It must not be written to."""
        spec, (path, offset) = self.specs[name], self._where[name]
        before = offset % mmap.ALLOCATIONGRANULARITY
        with path.open("rb") as file:  # it is read in order now, as scattered rows would come far more slowly
            flags = mmap.MAP_SHARED | mmap.MAP_POPULATE
            memory = mmap.mmap(file.fileno(), before + spec.nbytes, flags, mmap.PROT_READ, offset=offset - before)
        with warnings.catch_warnings(action="ignore"):  # that it is not writable
            return torch.frombuffer(memory, dtype=DTYPES[spec.dtype], offset=before).view(spec.shape)

    def _add(self, path: Path) -> None:
        if not path.is_file():
            raise BridgeError(f"The weights file {path} is missing. Download or copy the model again.")
        if is_lfs_pointer(path):
            raise BridgeError(f"{path} {LFS_REMEDY}")
        try:
            with safe_open(path, "np"), path.open("rb") as file:
                (length,) = struct.unpack("<Q", file.read(8))
                header = json.loads(file.read(length))
        except (SafetensorError, OSError) as error:
            raise BridgeError(f"{path} is damaged ({error}). Download or copy it again.") from None
        header.pop("__metadata__", None)
        for name, entry in header.items():
            if name in self.specs:
                raise BridgeError(f"{name} is in both {self._where[name][0]} and {path}. Remove the stale file.")
            if entry["dtype"] not in DTYPES:
                raise BridgeError(f"{name} in {path} is quantised ({entry['dtype']}). Start from bfloat16 weights.")
            self.specs[name] = Spec(entry["dtype"], tuple(entry["shape"]))
            self._where[name] = (path, 8 + length + entry["data_offsets"][0])


class TensorWriter:
    """Files whose tensors are declared first, then filled in any order and in parts."""

    def __init__(self, files: Mapping[Path, Mapping[str, Spec]], metadata: Mapping[str, str] | None = None) -> None:
        self._metadata = {"format": "pt", **(metadata or {})}
        self._specs = {name: spec for specs in files.values() for name, spec in specs.items()}
        self.written = dict.fromkeys(self._specs, 0)
        """The bytes of each tensor so far."""
        self.shared = False
        """Set it where copies of this writer in other processes fill other parts of the same files."""
        self.headers: dict[Path, bytes] = {}
        self._where: dict[str, tuple[Path, int]] = {}
        for path, specs in files.items():
            self._create(path, specs)

    @classmethod
    def of_model(cls, folder: Path, specs: Mapping[str, Spec]) -> "TensorWriter":
        """Shards and an index, named as transformers names them. They record the files that are in `folder` by now."""
        shards: list[dict[str, Spec]] = [{}]
        used = 0
        for name, spec in specs.items():
            if used and used + spec.nbytes > SHARD_BYTES:
                shards.append({})
                used = 0
            shards[-1][name] = spec
            used += spec.nbytes
        if len(shards) == 1:
            return cls({folder / "model.safetensors": shards[0]}, as_metadata(folder))
        files = {f"model-{n:05}-of-{len(shards):05}.safetensors": shard for n, shard in enumerate(shards, 1)}
        weight_map = {name: file for file, shard in files.items() for name in shard}
        total = sum(spec.nbytes for spec in specs.values())
        write_json(folder / INDEX, {"metadata": {"total_size": total}, "weight_map": weight_map})
        return cls({folder / file: shard for file, shard in files.items()}, as_metadata(folder))

    def write(self, name: str, values: torch.Tensor, start: int = 0) -> None:
        """Store `values`, from any device and in the declared dtype, at element `start` of the flattened tensor."""
        dtype, (path, offset) = DTYPES[self._specs[name].dtype], self._where[name]
        # Otherwise an NFS client may write back a whole page, with stale bytes beside its own.
        with open(os.open(path, os.O_WRONLY | os.O_DSYNC * self.shared), "wb") as file:
            file.seek(offset + start * dtype.itemsize)
            for part in values.detach().reshape(-1).split(BUCKET_BYTES // 4) if values.numel() else ():
                file.write(part.to(dtype).cpu().contiguous().view(torch.uint8).numpy().data)
        self.written[name] += values.numel() * dtype.itemsize

    def close(self) -> None:
        if wrong := [name for name, size in self.written.items() if size != self._specs[name].nbytes]:
            raise BridgeError(f"{len(wrong)} tensors were not written exactly once, such as {wrong[0]}.")

    def _create(self, path: Path, specs: Mapping[str, Spec]) -> None:
        entries, end = {}, 0
        for name, spec in sorted(specs.items(), key=lambda item: -DTYPES[item[1].dtype].itemsize):  # keeps alignment
            entries[name] = {"dtype": spec.dtype, "shape": spec.shape, "data_offsets": (end, end + spec.nbytes)}
            end += spec.nbytes
        header = json.dumps({"__metadata__": self._metadata, **entries}, separators=(",", ":")).encode()
        header += b" " * (-len(header) % 8)
        self.headers[path] = struct.pack("<Q", len(header)) + header
        path.write_bytes(self.headers[path])
        os.truncate(path, 8 + len(header) + end)
        self._where |= {name: (path, 8 + len(header) + entry["data_offsets"][0]) for name, entry in entries.items()}  # type: ignore[operator]
