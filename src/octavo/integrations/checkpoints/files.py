"""Finding and reading a checkpoint's files."""

import json
import os
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from safetensors import SafetensorError, safe_open
from torch import Tensor

PathLike = str | os.PathLike[str]
INDEX = "model.safetensors.index.json"
# safetensors' own limit on a header. The index of a trillion parameters is a seventh of it.
MAX_JSON_BYTES = 100_000_000


class CheckpointError(ValueError):
    """A checkpoint is damaged, incomplete, or does not fit."""


@dataclass
class Contents:
    """A checkpoint's tensors as they are stored, mapped into memory, and the file of each."""

    path: Path
    tensors: dict[str, Tensor] = field(default_factory=dict)
    files: dict[str, Path] = field(default_factory=dict)
    metadata: dict[Path, dict[str, str]] = field(default_factory=dict)

    def error(self, name: str, problem: str) -> CheckpointError:
        return CheckpointError(f"{self.files.get(name, self.path)}: tensor {name!r} {problem}")


def read(path: PathLike) -> Contents:
    """Read a safetensors file, an index of shards, or a folder with either."""
    path = _locate(Path(path))
    contents = Contents(path)
    shards = _shards(path) if path.suffix.lower() == ".json" else {path: []}
    for shard, names in shards.items():
        try:
            with safe_open(shard, "pt") as file:
                held = set(file.keys())
                if absent := [name for name in names if name not in held]:
                    raise CheckpointError(f"{shard}: tensor {absent[0]!r} is missing, though {path.name} lists it")
                contents.metadata[shard] = file.metadata() or {}
                for name in names or sorted(held):
                    contents.tensors[name], contents.files[name] = file.get_tensor(name), shard
        except SafetensorError as error:
            raise CheckpointError(f"{shard}: {_damage(shard) or error}") from error
    return contents


def read_json(path: Path) -> dict[str, Any]:
    if path.stat().st_size > MAX_JSON_BYTES:
        raise CheckpointError(f"{path} is larger than the limit of {MAX_JSON_BYTES:,} bytes")
    try:
        document = json.loads(path.read_bytes())
    except ValueError as error:
        raise CheckpointError(f"{path} is not valid JSON: {error}") from error
    if not isinstance(document, dict):
        raise CheckpointError(f"{path} must hold a JSON object, got {type(document).__name__}")
    return document


def _locate(path: Path) -> Path:
    if path.is_file():
        return path
    if not path.is_dir():
        raise FileNotFoundError(f"no checkpoint at {path}")
    for suffix in (".safetensors.index.json", ".safetensors"):
        found = sorted(each for each in path.iterdir() if each.name.lower().endswith(suffix))
        found = [each for each in found if each.name.lower() == f"model{suffix}"] or found
        if len(found) == 1 and "-of-" not in found[0].name:
            return found[0]
        if found:
            raise CheckpointError(f"{path} has {found[0].name} but no {INDEX}; restore it, or name one file")
    raise CheckpointError(f"{path} has no safetensors file; pickled checkpoints are never read")


def _shards(index: Path) -> dict[Path, list[str]]:
    places = read_json(index).get("weight_map")
    if not isinstance(places, dict) or not places:
        raise CheckpointError(f"{index} has no weight_map")
    shards: dict[Path, list[str]] = {}
    for name, file in places.items():
        if not isinstance(file, str) or Path(file).name != file:
            raise CheckpointError(f"{index}: tensor {name!r} must be in a file of the same folder, got {file!r}")
        shards.setdefault(index.parent / file, []).append(name)
    for shard, names in shards.items():
        if not shard.is_file():
            raise CheckpointError(f"{shard} is missing; {index.name} says that it holds tensor {names[0]!r}")
    return shards


def _damage(path: Path) -> str | None:
    """Say where a file that safetensors refuses is cut off, which its own message does not."""
    size = path.stat().st_size
    with path.open("rb") as file:
        length = int.from_bytes(file.read(8), "little")
        if length > MAX_JSON_BYTES:
            return "is not a safetensors file; if it is a Git LFS pointer, fetch the real one"
        if size < 8 + length:
            return f"is truncated inside its header, at {size:,} bytes"
        try:
            header = json.loads(file.read(length))
            ends = [(8 + length + v["data_offsets"][1], name) for name, v in header.items() if name != "__metadata__"]
        except (ValueError, TypeError, LookupError, AttributeError):
            return None
    lost = sorted(entry for entry in ends if entry[0] > size)
    return f"is truncated at {size:,} of {lost[-1][0]:,} bytes, inside tensor {lost[0][1]!r}" if lost else None
