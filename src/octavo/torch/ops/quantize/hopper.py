"""Quantisation on the Hopper kernels. `reference` documents each function."""

from torch import Tensor

from octavo.formats import Format
from octavo.hopper import operands
from octavo.hopper import quantize as passes
from octavo.hopper.operands import Operand
from octavo.torch import bridge
from octavo.torch.library import opaque
from octavo.torch.ops.quantize.reference import allocate, allocate_blocked


@opaque(allocate)
def quantize(x: Tensor, format: Format, group_sizes: Tensor | None, both_axes: bool) -> list[Tensor]:
    results = allocate(x, format, group_sizes, both_axes)
    context = bridge.context(x)
    scales = bridge.stack(results[1] if format.tiled else results[1].movedim(0, -1))
    rows = Operand(bridge.stack(results[0]), scales, format.tiled)
    columns = passes.without_scales(Operand(bridge.stack(results[2], 3), scales, True)) if both_axes else None
    groups = None if group_sizes is None else bridge.plan(context, group_sizes, x.shape[0])
    source = bridge.array(x if x.ndim <= 4 else x.flatten(0, -4))
    passes.quantize(context, source, rows, columns, groups=groups, fill_tail=True)
    return results


@opaque(allocate_blocked)
def quantize_blocked(x: Tensor, format: Format, group_sizes: Tensor) -> list[Tensor]:
    data, scales = results = allocate_blocked(x, format, group_sizes)
    context = bridge.context(x)
    columns = operands.blocked(bridge.array(data), bridge.array(scales), format.tiled)
    groups = bridge.plan(context, group_sizes, x.shape[0])
    passes.quantize(context, bridge.array(x), None, columns, groups=groups, fill_tail=True)
    return results
