"""The quantised copy that an op makes of its own result. It is the same bits as `quantize` gives."""

import functools

from torch import Tensor

from octavo.formats import Format
from octavo.torch.ops.quantize import api, reference
from octavo.torch.quantized import Quantized, assemble

parse = functools.cache(Format.from_key)


def fused_key(format: Format | None) -> str:
    """Return the key of a format that an op's kernel writes itself, and else an empty string."""
    if format is None or not format.per_line or format.block[1] is None or format.packed:
        return ""
    return format.key


def allocate(y: Tensor, key: str) -> list[Tensor]:
    """Return empty data and scales for y [..., C], in `quantize`'s layout, or nothing if there is no `key`."""
    return reference.allocate(y[None], parse(key), None, False) if key else []


def compute(y: Tensor, key: str) -> list[Tensor]:
    """Return the buffers of `allocate`, filled by the reference."""
    return reference.quantize(y[None], parse(key), None, False, None, None) if key else []


def finish(y: Tensor, buffers: list[Tensor], format: Format) -> Quantized:
    """Return the copy that `buffers` hold or, if there are none, make it in a pass of its own."""
    if not buffers:
        return api.quantize(y, format)
    data, scales = buffers
    return assemble(data[0, ..., : y.shape[-1]], scales.movedim(0, -1)[0], None, None, format, -1, y.dtype)
