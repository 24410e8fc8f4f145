"""The amax pass, and transposes of quantised data."""

from functools import partial

import torch
from torch import Tensor

import octavo.torch as ot
from octavo.cli.bench.case import normal
from octavo.cli.bench.op import Function, Op, errors
from octavo.formats import FP8_BLOCK, FP8_TILE, Format
from octavo.torch import codes
from octavo.torch.ops.quantize.api import amax
from octavo.torch.ops.quantize.scaling import scale
from octavo.torch.ops.transpose.api import transpose


def _amax(tokens: int, width: int) -> Op:
    x = normal(tokens, width)
    return Op((x,), amax, lambda x: x.abs().amax().float(), x.nbytes, limit=0)


def _moved(q: ot.Quantized) -> tuple[Tensor, Tensor]:
    data = q.data.view(torch.uint8)
    if q.format.packed:
        upper, lower = data[::2], data[1::2]
        data = torch.stack([upper & 15 | lower << 4, upper >> 4 | lower & 240], -1).flatten(-2)
    return data.mT.contiguous().view(q.data.dtype), q.scales.mT


def _requantized(q: ot.Quantized) -> tuple[Tensor, Tensor]:
    rows, columns = q.shape
    values, scales, _ = scale(q.dequantize(torch.float32).mT, q.format)
    data = values.reshape(columns, -1)[:, :rows].to(codes.DATA_DTYPES[q.format.element])
    return data.contiguous(), scales.reshape(columns, -1)


def _transpose(format: Format, tokens: int, width: int) -> Op:
    # FP4 packs pairs along either axis.
    step = 1 + format.packed
    q = ot.quantize(normal(tokens + tokens % step, width + width % step), format)
    reference = _moved if format.tiled else _requantized

    def octavo(q: ot.Quantized) -> tuple[Tensor, Tensor]:
        result = transpose(q)
        return result.data, result.scales

    def check(function: Function) -> dict[str, float]:
        got, want = (ot.Quantized(data, scales, format) for data, scales in (function(q), reference(q)))
        return errors([got], [want], 0)

    return Op((q,), octavo, reference, 2 * (q.data.nbytes + (0 if format.tiled else q.scales.nbytes)), check=check)


CASES = {
    "amax": _amax,
    "transpose": partial(_transpose, FP8_TILE),
    "transpose-fp4": partial(_transpose, Format("e2m1", (32, 32), "e8m0")),
    "transpose-blocks": partial(_transpose, FP8_BLOCK),
}
