"""Quantisation on the Hopper kernels. `reference` documents each function.

The default recipe's two formats have a kernel of their own, and every other goes to `octavo.hopper.encode`.
"""

import math

from torch import Tensor

from octavo.formats import FP8_BLOCK, FP8_TILE, Format
from octavo.hopper import fold as folding
from octavo.hopper import maxima, operands
from octavo.hopper import quantize as passes
from octavo.hopper.arrays import Context
from octavo.hopper.encode import Encoded, encode
from octavo.hopper.operands import Operand
from octavo.torch import bridge
from octavo.torch.library import opaque
from octavo.torch.ops.quantize.decoded import blocked_scales, coded
from octavo.torch.ops.quantize.reference import allocate, allocate_amax, allocate_blocked, allocate_folded
from octavo.torch.quantized import Quantized, restack

_TUNED = (FP8_BLOCK.key, FP8_TILE.key)


@opaque(allocate_amax)
def amax(x: Tensor, group_sizes: Tensor | None) -> Tensor:
    result = allocate_amax(x, group_sizes)
    bridge.launch(_amax, x.flatten(0, -4) if x.ndim > 4 else x, group_sizes, result)
    return result


def _amax(context: Context, x: Tensor, group_sizes: Tensor | None, result: Tensor) -> None:
    groups = None if group_sizes is None else bridge.plan(context, group_sizes, x.shape[0])
    maxima.find(context, bridge.array(x), maxima.Maxima(whole=maxima.clear(context, bridge.array(result))), groups)


@opaque(allocate)
def quantize(
    x: Tensor,
    format: Format,
    group_sizes: Tensor | None,
    both_axes: bool,
    factor: Tensor | None = None,
    seed: Tensor | None = None,
) -> list[Tensor]:
    data, scales, *extra = results = allocate(x, format, group_sizes, both_axes)
    if not format.tiled:
        scales = scales.movedim(0, -1)
    if x.ndim > 2 and format.per_line and x.is_contiguous():
        # Rows are independent, and short matrices would leave most of each tile empty.
        x, data, scales = x.flatten(0, -2), data.flatten(0, -2), scales.flatten(0, -2)
    elif x.ndim > 3:
        # The kernel reads two leading axes of any strides, and writes one.
        last = x.ndim - 3
        x, (data, scales, *extra) = x.flatten(0, -4), [buffer.flatten(0, last) for buffer in (data, scales, *extra)]
    if seed is None and format.key in _TUNED:
        bridge.launch(_quantize, x, format.tiled, group_sizes, data, scales, *extra)
    else:
        factor = None if factor is None else factor.flatten()
        bridge.launch(_encode, x, format.key, group_sizes, factor, seed, data, scales, *extra)
    return results


def _quantize(
    context: Context,
    x: Tensor,
    tiled: bool,
    group_sizes: Tensor | None,
    data: Tensor,
    scales: Tensor,
    across: Tensor | None = None,
) -> None:
    rows = Operand(bridge.stack(data), bridge.stack(scales), tiled)
    columns = None if across is None else passes.without_scales(rows._replace(data=bridge.stack(across, 4)))
    groups = None if group_sizes is None else bridge.plan(context, group_sizes, x.shape[0])
    passes.quantize(context, bridge.array(x), rows, columns, groups=groups, fill_tail=True)


def _encode(
    context: Context,
    x: Tensor,
    key: str,
    group_sizes: Tensor | None,
    factor: Tensor | None,
    seed: Tensor | None,
    *buffers: Tensor,
) -> None:
    format = Format.from_key(key)
    across = bridge.stack(buffers[2], 4) if len(buffers) > 2 and format.scale != "two_level" else None
    target = Encoded(*map(bridge.stack, buffers if across is None else buffers[:2]))
    groups = None if group_sizes is None else bridge.plan(context, group_sizes, x.shape[0])
    encode(context, bridge.array(x), format, target, groups, False, bridge.optional(factor), bridge.optional(seed))
    if across is not None:
        data = target.data._replace(shape=(math.prod(x.shape[:-2]), *x.shape[-2:]))
        passes.quantize(context, data, None, passes.without_scales(Operand(across, target.scales, True)))


@opaque(allocate_blocked)
def quantize_blocked(
    x: Tensor, format: Format, group_sizes: Tensor, factor: Tensor | None = None, seed: Tensor | None = None
) -> list[Tensor]:
    results = allocate_blocked(x, format, group_sizes)
    if seed is None and format.key in _TUNED:
        bridge.launch(_quantize_blocked, x, format.tiled, group_sizes, *results)
    else:
        bridge.launch(_encode_blocked, x, format.key, group_sizes, factor, seed, *results)
    return results


def _quantize_blocked(
    context: Context, x: Tensor, tiled: bool, group_sizes: Tensor, data: Tensor, scales: Tensor
) -> None:
    columns = operands.blocked(bridge.array(data), bridge.array(scales), tiled)
    groups = bridge.plan(context, group_sizes, x.shape[0])
    passes.quantize(context, bridge.array(x), None, columns, groups=groups, fill_tail=True)


def _encode_blocked(
    context: Context,
    x: Tensor,
    key: str,
    group_sizes: Tensor,
    factor: Tensor | None,
    seed: Tensor | None,
    data: Tensor,
    scales: Tensor,
    tensor_scale: Tensor | None = None,
) -> None:
    format = Format.from_key(key)
    target = Encoded(bridge.array(data), blocked_scales(scales, format), bridge.optional(tensor_scale))
    groups = bridge.plan(context, group_sizes, x.shape[0])
    encode(context, bridge.array(x), format, target, groups, True, bridge.optional(factor), bridge.optional(seed))


@opaque(allocate_folded)
def fold(q: Quantized, format: Format) -> list[Tensor]:
    data, scales = results = allocate_folded(q, format)
    if not format.tiled:
        scales = scales.movedim(0, -1)
    if q.ndim > 3:
        last = q.ndim - 3
        q, data, scales = restack(q, lambda part: part.flatten(0, last)), data.flatten(0, last), scales.flatten(0, last)
    bridge.launch(_fold, data, scales, format.tiled, q)
    return results


def _fold(context: Context, data: Tensor, scales: Tensor, tiled: bool, q: Quantized) -> None:
    folding.fold(context, coded(q), Operand(bridge.stack(data), bridge.stack(scales), tiled))
