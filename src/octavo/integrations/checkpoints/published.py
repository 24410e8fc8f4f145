"""How published checkpoints spell a quantised weight."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from octavo.formats import BLOCK, FORMATS, Format, cdiv
from octavo.integrations.checkpoints.files import CheckpointError, Contents, find, read_json
from octavo.torch.quantized import Quantized

_E4M3, _BYTE = (torch.float8_e4m3fn,), (torch.uint8,)
# Each is widened to fp32, which holds it exactly.
_MULTIPLIERS = (torch.float32, torch.bfloat16, torch.float16, torch.float8_e8m0fnu)


def gather(contents: Contents) -> Iterator[tuple[str, Quantized]]:
    """Take each quantised weight's tensors out of `contents`, and yield it under the name of the plain weight."""
    tiles = None
    for key in list(contents.tensors):
        if key not in contents.tensors:
            continue
        if key.endswith("_scale_inv"):
            name, tiles = key.removesuffix("_scale_inv"), tiles or _tiles(contents.path.parent)
            yield name, _block_fp8(contents, name, tiles)
        elif key.endswith("_blocks") and contents.tensors[key].dtype == torch.uint8:
            name = key.removesuffix("_blocks")
            yield name, _mxfp4(contents, name)
        elif key.endswith("weight_scale_2"):
            name = key.removesuffix("_scale_2")
            yield name, _nvfp4(contents, name, name, key)
        elif key.endswith("weight_global_scale"):
            name = key.removesuffix("_global_scale")
            yield name, _nvfp4(contents, name, f"{name}_packed", key)


def _tiles(folder: Path) -> Format:
    config = next(iter(find(folder, "config.json")), None)
    document = {} if config is None else read_json(config)
    settings = document.get("quantization_config") or {}
    block: Any = settings.get("weight_block_size", [BLOCK, BLOCK]) if isinstance(settings, dict) else settings
    try:
        # JSON has one kind of number, so 128 may come as 128.0.
        sizes: Any = tuple(int(n) if isinstance(n, float) and n.is_integer() else n for n in block or (None, None))
        return Format("e4m3", sizes, "fp32")
    except (TypeError, ValueError) as error:
        raise CheckpointError(f"{config}: weight_block_size is not supported: {error}") from error


def _take(contents: Contents, name: str, dtypes: tuple[torch.dtype, ...], *shapes: tuple[int, ...]) -> Tensor:
    """With no `shapes`, it may be any matrix or stack of them."""
    if name not in contents.tensors:
        raise contents.error(name, "is missing, though the rest of its quantised weight is there")
    tensor = contents.tensors.pop(name)
    if tensor.dtype not in dtypes:
        raise contents.error(name, f"must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    if tensor.shape not in shapes if shapes else tensor.ndim < 2:
        wanted = list(shapes[0]) if shapes else "[..., N, K]"
        raise contents.error(name, f"must have shape {wanted}, got {list(tensor.shape)}")
    return tensor


def _block_fp8(contents: Contents, name: str, tiles: Format) -> Quantized:
    data = _take(contents, name, _E4M3)
    shape = (*data.shape[:-2], cdiv(data.shape[-2], tiles.block[0]), cdiv(data.shape[-1], tiles.block[1]))
    others = (shape[:-2], shape[:-1]) if tiles.per_tensor else ()
    # In spite of their name, these multiply.
    scales = _take(contents, f"{name}_scale_inv", _MULTIPLIERS, shape, *others)
    return Quantized(data, scales.float().reshape(shape), tiles)


def _mxfp4(contents: Contents, name: str) -> Quantized:
    key = f"{name}_blocks"
    shape = contents.tensors[key].shape
    if len(shape) < 3 or shape[-1] != 16:
        raise contents.error(key, f"must have shape [..., N, K / 32, 16], got {list(shape)}")
    data, scales = _take(contents, key, _BYTE), _take(contents, f"{name}_scales", _BYTE, shape[:-1])
    return Quantized(data.flatten(-2), scales, FORMATS["mxfp4"])


def _nvfp4(contents: Contents, name: str, data_key: str, outer_key: str) -> Quantized:
    data = _take(contents, data_key, _BYTE)
    scales = _take(contents, f"{name}_scale", _E4M3, (*data.shape[:-1], cdiv(data.shape[-1], 8)))
    stack = tuple(data.shape[:-2])
    outer = _take(contents, outer_key, _MULTIPLIERS, stack, (*stack, 1), (*stack, 1, 1)).float().reshape(*stack, 1, 1)
    # Model Optimizer stores the multiplier, and compressed-tensors the divisor.
    outer = outer if data_key == name else outer.reciprocal()
    if not outer.isfinite().all():
        raise contents.error(outer_key, "must give a finite scale")
    return Quantized(data, scales, FORMATS["nvfp4"], tensor_scale=outer)
