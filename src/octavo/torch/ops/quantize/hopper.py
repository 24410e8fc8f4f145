"""Quantisation on the Hopper kernels. `reference` documents each function."""

from torch import Tensor

from octavo.formats import FP8_BLOCK, FP8_TILE, Format
from octavo.hopper import operands
from octavo.hopper import quantize as passes
from octavo.hopper.arrays import Context
from octavo.hopper.operands import Operand
from octavo.torch import bridge
from octavo.torch.library import opaque
from octavo.torch.ops.quantize.reference import allocate, allocate_blocked


def refusal(format: Format, stochastic: bool) -> str | None:
    if stochastic or format.key not in (FP8_BLOCK.key, FP8_TILE.key):
        return "the Hopper kernels quantise only to fp8_block and fp8_tile, to nearest"
    return None


@opaque(allocate)
def quantize(
    x: Tensor, format: Format, group_sizes: Tensor | None, both_axes: bool, factor: Tensor | None, seed: Tensor | None
) -> list[Tensor]:
    data, scales, *across = results = allocate(x, format, group_sizes, both_axes)
    if not format.tiled:
        scales = scales.movedim(0, -1)
    if x.ndim > 2 and not format.tiled and x.is_contiguous():
        # Rows are independent, and short matrices would leave most of each tile empty.
        x, data, scales = x.flatten(0, -2), data.flatten(0, -2), scales.flatten(0, -2)
    elif x.ndim > 3:
        # The kernel reads two leading axes of any strides, and writes one.
        last = x.ndim - 3
        x, (data, scales, *across) = x.flatten(0, -4), [buffer.flatten(0, last) for buffer in (data, scales, *across)]
    bridge.launch(_quantize, x, format.tiled, group_sizes, data, scales, *across)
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


@opaque(allocate_blocked)
def quantize_blocked(
    x: Tensor, format: Format, group_sizes: Tensor, factor: Tensor | None, seed: Tensor | None
) -> list[Tensor]:
    results = allocate_blocked(x, format, group_sizes)
    bridge.launch(_quantize_blocked, x, format.tiled, group_sizes, *results)
    return results


def _quantize_blocked(
    context: Context, x: Tensor, tiled: bool, group_sizes: Tensor, data: Tensor, scales: Tensor
) -> None:
    columns = operands.blocked(bridge.array(data), bridge.array(scales), tiled)
    groups = bridge.plan(context, group_sizes, x.shape[0])
    passes.quantize(context, bridge.array(x), None, columns, groups=groups, fill_tail=True)
