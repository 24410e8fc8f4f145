"""`load` and `save`."""

import os
import tempfile
from collections.abc import Mapping
from pathlib import Path

import torch
from safetensors import SafetensorError
from safetensors.torch import save_file
from torch import Tensor
from torch.utils import _pytree

from octavo.integrations.checkpoints import files, native, published
from octavo.integrations.checkpoints.files import Contents, PathLike
from octavo.torch.quantized import Quantized


def load(path: PathLike, device: torch.device | str = "cpu") -> dict[str, Tensor | Quantized]:
    """Return the tensors of a safetensors file, index or folder, with each quantised weight as one `Quantized`.

    On the CPU they are mapped from the files, and read when they are used.
    """
    return _pytree.tree_map(lambda tensor: tensor.to(device), decode(files.read(path)))


def decode(contents: Contents) -> dict[str, Tensor | Quantized]:
    quantized = dict((native if native.is_native(contents) else published).gather(contents))
    for name in quantized:
        if name in contents.tensors:
            raise contents.error(name, "is there both plain and quantised")
    return {**contents.tensors, **quantized}


def save(tensors: Mapping[str, Tensor | Quantized], path: PathLike) -> None:
    """Write one safetensors file that `load` gives back exactly. If this fails, an old file at `path` stays whole."""
    if not isinstance(tensors, Mapping):
        raise TypeError(f"tensors must be a mapping from names, got {type(tensors).__name__}")
    target = Path(path).resolve()
    if not target.parent.is_dir() or (target.exists() and not target.is_file()):
        raise ValueError(f"path must be a regular file in a folder that exists, got {str(path)!r}")
    stored, metadata = native.encode(tensors)
    with tempfile.TemporaryDirectory(dir=target.parent) as folder:
        draft = Path(folder, target.name)
        write(stored, draft, metadata)
        draft.replace(target)


def write(tensors: dict[str, Tensor], path: Path, metadata: dict[str, str]) -> None:
    """Return only when the file is on the disk, so that a rename cannot overtake it."""
    path.touch()
    usual = path.stat().st_mode
    try:
        save_file(tensors, path, metadata)
    except SafetensorError as error:
        raise OSError(f"cannot write {path.name}: {error}") from error
    path.chmod(usual)  # safetensors leaves a file that only its owner can read.
    with path.open("r+b") as file:
        os.fsync(file.fileno())
