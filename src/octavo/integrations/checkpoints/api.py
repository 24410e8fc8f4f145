"""`load` and `save`."""

from collections.abc import Mapping
from pathlib import Path

import torch
from torch import Tensor
from torch.utils import _pytree

from octavo import drafts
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
    if len(stored) > files.MAX_TENSORS:
        raise ValueError(f"a checkpoint may have {files.MAX_TENSORS:,} tensors, got {len(stored):,}")
    with drafts.replacing(target) as draft:
        files.write(stored, draft, metadata)
