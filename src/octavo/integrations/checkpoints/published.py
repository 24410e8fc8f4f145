"""Reading and writing quantised weights as published checkpoints spell them."""

import contextlib
import functools
from collections.abc import Callable, Collection, Iterator, Mapping
from pathlib import Path
from typing import Any

import torch
from torch import Tensor

from octavo.formats import BLOCK, FORMATS, Format, cdiv
from octavo.integrations.checkpoints.files import CheckpointError, Contents, quantization
from octavo.integrations.checkpoints.spellings import SPELLINGS, Spelling
from octavo.torch import codes
from octavo.torch.quantized import Quantized

Block = tuple[int | None, int | None]

_E4M3 = torch.float8_e4m3fn
_PAIRS = (torch.uint8, torch.int8, torch.float4_e2m1fn_x2)
_EXPONENTS = (torch.uint8, torch.float8_e8m0fnu)
# Each is widened to fp32, which holds it exactly.
_FLOATS = (torch.float32, torch.bfloat16, torch.float16)
_MX = FORMATS["mxfp8"].block
# What FP8 may have without a word in the configuration. Two blocks that fit one shape of scales mean the same.
_USUAL: list[Block] = [(BLOCK, BLOCK), (None, None), (1, None), _MX]

# Model Optimizer puts these in the header only of a file that it has reworked for ComfyUI, whose own tools do too.
_REWORKED = {"_quantization_metadata", "quantization_config"}


def gather(contents: Contents, keys: Collection[str]) -> Iterator[tuple[str, Quantized]]:
    """Take out of `contents` each quantised weight that `keys` show, and yield it under the plain weight's name."""
    blocks = functools.cache(lambda: _declared(contents.path.parent) + _USUAL)
    for name, spelling in find(contents.tensors, keys).items():
        _check_meaning(contents, name, spelling)
        yield name, _read(contents, name, spelling, blocks)


def _check_meaning(contents: Contents, name: str, spelling: Spelling) -> None:
    """Refuse a weight whose parts have the usual names and shapes, but may stand for other values."""
    keys = spelling.keys(name)
    for key in (name + ending for ending in ("_zero_point", "_g_idx", "_global_scale")):
        extra = None if key in keys else contents.tensors.get(key)
        # compressed-tensors may store the zeros of a symmetric format.
        if extra is not None and (not key.endswith("_zero_point") or extra.float().any()):
            raise contents.error(key, f"changes the values of {name!r}, and Octavo does not apply it")
    if (scales := contents.tensors.get(keys[1])) is not None and scales.element_size() == 1:
        marks = _REWORKED & contents.metadata[contents.files[keys[1]]].keys()
        marks |= {name.removesuffix("weight") + "comfy_quant"} & contents.tensors.keys()
        if marks:
            cause = f"since {min(marks)!r} marks a file for ComfyUI; export it with no options for that runtime"
            raise contents.error(keys[1], f"may be swizzled, {cause}")


def find(tensors: Mapping[str, Tensor], keys: Collection[str]) -> dict[str, Spelling]:
    """Return the spelling of each quantised weight whose last part is among `keys`."""
    found: dict[str, Spelling] = {}
    for spelling in SPELLINGS:
        ending = spelling.endings[-1]
        for name in (spelling.name(key, ending) for key in keys if key.endswith(ending)):
            data, *_, last = (tensors.get(key) for key in spelling.keys(name))
            # Bytes under floating-point scales alone are integers, which Octavo does not have.
            pairs = last is not None and (spelling.global_scale or last.dtype in _EXPONENTS)
            if not spelling.common or (data is not None and (data.dtype == _E4M3 or (pairs and data.dtype in _PAIRS))):
                found.setdefault(name, spelling)
    return found


def parts(name: str, q: Quantized, spelling: Spelling) -> dict[str, Tensor]:
    """Return the tensors that store `q`, which lies along its last axis."""
    tensors = [q.data.unflatten(-1, (-1, 16)) if spelling.boxed else q.data, q.scales]
    if q.tensor_scale is not None:
        divisor = q.tensor_scale.reciprocal().clamp(max=torch.finfo(torch.float32).max)
        tensors.append((divisor if spelling.divides else q.tensor_scale).squeeze(-1))
    return dict(zip(spelling.keys(name), tensors, strict=True))


def spell(values: Mapping[str, Tensor | Quantized], old: Contents) -> dict[str, Tensor] | None:
    """Return `values` as the file `old` spells the same weights, or None if it has no spelling for one of them."""
    stored: dict[str, Tensor] = {}
    spellings = find(old.tensors, old.tensors)
    blocks = functools.cache(lambda: _declared(old.path.parent) + _USUAL)
    for name, value in values.items():
        own = {name: value} if isinstance(value, Tensor) else _spelt(name, value, spellings.get(name), old, blocks)
        if not own or own.keys() & stored.keys():
            return None
        stored |= {key: part.contiguous() for key, part in own.items()}
    return stored


def _spelt(
    name: str, q: Quantized, spelling: Spelling | None, old: Contents, blocks: Callable[[], list[Block]]
) -> dict[str, Tensor]:
    if spelling is None or q.axis != -1 or q.odd or q.ndim < 2 or (spelling.boxed and q.shape[-1] % 32):
        return {}
    keys, was = spelling.keys(name), None
    # Another shard may hold a part.
    with contextlib.suppress(CheckpointError):
        was = _read(Contents(old.path, {k: old.tensors[k] for k in keys if k in old.tensors}), name, spelling, blocks)
    if was is None or _kind(was) != _kind(q):
        return {}
    stored = {key: _like(part, old.tensors[key]) for key, part in parts(name, q, spelling).items()}
    # Two reciprocals need not give the same bits back.
    if q.tensor_scale is not None and was.tensor_scale is not None and torch.equal(q.tensor_scale, was.tensor_scale):
        stored[keys[-1]] = old.tensors[keys[-1]]
    return stored


def _kind(q: Quantized) -> tuple[Any, ...]:
    return q.format.element, q.format.block, q.scales.dtype


def _like(part: Tensor, old: Tensor) -> Tensor:
    """Return a part in its stored dtype and shape, if those hold it."""
    if part.element_size() == 1:
        part = part.view(old.dtype)
    else:
        narrow = part.to(torch.float8_e8m0fnu if old.dtype == torch.uint8 else old.dtype)
        part = narrow.view(old.dtype) if torch.equal(narrow.float(), part) else part
    return part.reshape(old.shape) if part.numel() == old.numel() else part


def _declared(folder: Path) -> list[Block]:
    """Return the blocks that a folder's configuration gives for FP8 weights."""
    config, settings = quantization(folder)
    try:
        found = [settings.get("weight_block_size")]
        for group in (settings.get("config_groups") or {}).values():
            # A group may also be a list of targets, under a preset's name.
            weights = (group.get("weights") if isinstance(group, dict) else None) or {}
            if (weights.get("type"), weights.get("num_bits")) == ("float", 8):
                length, block = weights.get("group_size") or 0, weights.get("block_structure")
                found.append([1, length] if length > 0 else block.split("x") if isinstance(block, str) else block)
        # JSON has one kind of number, so 128 may come as 128.0.
        sizes: list[Any] = [tuple(map(float, block)) for block in found if block]
        return [Format("e4m3", block, "fp32").block for block in sizes]
    except (AttributeError, OverflowError, TypeError, ValueError) as error:
        raise CheckpointError(f"{config}: its weight_block_size or config_groups are not supported: {error}") from error


def _read(contents: Contents, name: str, spelling: Spelling, blocks: Callable[[], list[Block]]) -> Quantized:
    data_key, scales_key, *global_key = spelling.keys(name)
    data = _take(contents, data_key, _PAIRS if global_key or spelling.boxed else (_E4M3, *_PAIRS))
    if data.ndim < 2 + spelling.boxed or (spelling.boxed and data.shape[-1] != 16):
        wanted = "[..., N, K / 32, 16]" if spelling.boxed else "[..., N, K]"
        raise contents.error(data_key, f"must have shape {wanted}, got {list(data.shape)}")
    if data.dtype == _E4M3:
        scales = _take(contents, scales_key, _FLOATS + _EXPONENTS)
        block, scales = _fit(contents, scales_key, scales, data.shape, blocks())
        if scales.dtype not in _EXPONENTS:
            return Quantized(data, scales.float(), Format("e4m3", block, "fp32"))
        if block == _MX:
            return Quantized(data, scales.view(torch.uint8), "mxfp8")
        return Quantized(data, codes.multipliers(scales.view(torch.uint8)), Format("e4m3", block, "fp32"))

    data, format = data.view(torch.uint8).flatten(-1 - spelling.boxed), FORMATS["nvfp4" if global_key else "mxfp4"]
    shape = (*data.shape[:-1], 2 * data.shape[-1])
    scales = _take(contents, scales_key, (_E4M3,) if global_key else _EXPONENTS)
    scales = _fit(contents, scales_key, scales, shape, [format.block])[1]
    if not global_key:
        return Quantized(data, scales.view(torch.uint8), format)
    outer = _take(contents, global_key[0], _FLOATS)
    outer = _fit(contents, global_key[0], outer, shape, [(None, None)])[1].float()
    outer = outer.reciprocal() if spelling.divides else outer
    if not outer.isfinite().all():
        raise contents.error(global_key[0], "must give a finite scale")
    return Quantized(data, scales, format, tensor_scale=outer)


def _take(contents: Contents, key: str, dtypes: tuple[torch.dtype, ...]) -> Tensor:
    if key not in contents.tensors:
        raise contents.error(key, "is missing, though the rest of its quantised weight is there")
    tensor = contents.tensors.pop(key)
    if tensor.dtype not in dtypes:
        raise contents.error(key, f"must be {' or '.join(map(str, dtypes))}, got {tensor.dtype}")
    return tensor


def _fit(
    contents: Contents, key: str, scales: Tensor, shape: tuple[int, ...], blocks: list[Block]
) -> tuple[Block, Tensor]:
    """Return the first of `blocks` for which `scales` fit a weight of `shape`, and them as [..., rows, columns]."""
    stack, grids = tuple(shape[:-2]), [(cdiv(shape[-2], block[0]), cdiv(shape[-1], block[1])) for block in blocks]
    for block, (rows, columns) in zip(blocks, grids, strict=True):
        # Model Optimizer keeps an axis for each side of a tile. An axis that a block spans whole may be left out.
        forms = [(rows, columns), (rows, 1, columns, 1), (rows,), ()][: 2 + block.count(None)]
        if scales.shape in [(*stack, *form) for form in forms]:
            return block, scales.reshape(*stack, rows, columns)
    fault = f"must have shape {[*stack, *grids[0]]}, got {list(scales.shape)}"
    raise contents.error(key, f"{fault}, so a weight of {list(shape)} is damaged or in a format that is not supported")
