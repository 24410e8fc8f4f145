"""The public conversions between compact and swizzled scales."""

import math
from collections.abc import Sequence

import torch
from torch import Tensor

from octavo.formats import BLOCK, cdiv
from octavo.torch import checks, groups
from octavo.torch.ops.swizzle import reference
from octavo.torch.ops.swizzle.reference import COLUMNS, ROWS, TILE
from octavo.torch.quantized import Quantized, scales_by_line

_BYTES = (torch.uint8, torch.float8_e4m3fn, torch.float8_e8m0fnu)


def swizzle_scales(
    scales: Tensor | Quantized,
    row_sizes: Tensor | None = None,
    column_sizes: Tensor | None = None,
    *,
    capacity: int | None = None,
) -> Tensor:
    """Return one-byte scales in Blackwell's swizzled order, with each matrix padded by zeros to tiles of 128 x 4.

    Without sizes the result is [..., bytes]. With them it is a vector, in which the members follow each other.
    Zeros follow the last. There is room for T // 128 + E rows of tiles, or for J // 4 + E columns of them.

    Args:
        scales: [..., P, Q], with a row for each line and a column for each block along K. Or a `Quantized` in an MX
            or NVFP4 format, whose own axis is K and whose own groups are the members. A tile's scale is repeated on
            each of its lines.
        row_sizes: [E], for scales [T, Q] in groups of rows.
        column_sizes: [E], for scales [P, J] in groups of columns. With both, `scales` is a vector of row-major members.
        capacity: with sizes, the length of the result. By default it is a bound that shapes give; but with both sizes
            there is no useful one, and they are read on the host.
    """
    if isinstance(scales, Quantized):
        if row_sizes is not None or column_sizes is not None:
            raise ValueError("row_sizes and column_sizes must not come with a Quantized, which carries its own")
        scales, row_sizes, column_sizes = _compact(scales)
    checks.tensor("scales", scales, _BYTES)
    sizes = _check_groups("scales", scales.shape, row_sizes, column_sizes, scales.device)
    source = scales.detach().view(torch.uint8)
    if sizes is None:
        if capacity is not None:
            raise ValueError("capacity needs groups")
        return reference.swizzle(source).view(scales.dtype)
    if capacity is None:
        capacity = _bound(source.shape, row_sizes, column_sizes, sizes.shape[0])
    elif not isinstance(capacity, int) or capacity < 0:
        raise ValueError(f"capacity must be a number of bytes, got {capacity!r}")
    return reference.swizzle_groups(source, row_sizes, column_sizes, capacity, groups.checked(sizes)).view(scales.dtype)


def unswizzle_scales(
    swizzled: Tensor, shape: Sequence[int], row_sizes: Tensor | None = None, column_sizes: Tensor | None = None
) -> Tensor:
    """Undo `swizzle_scales` for compact scales of `shape`. Padding is ignored, and past the last group are zeros.

    `swizzled` may have any shape, and is read in row-major order.
    """
    checks.tensor("swizzled", swizzled, _BYTES)
    if not isinstance(shape, (list, tuple)) or not all(isinstance(size, int) and size >= 0 for size in shape):
        raise TypeError(f"shape must be a tuple of sizes, got {shape!r}")
    sizes = _check_groups("the compact scales", shape, row_sizes, column_sizes, swizzled.device)
    source, shape = swizzled.detach().view(torch.uint8).flatten(), list(shape)
    if sizes is not None:
        compact = reference.unswizzle_groups(source, shape, row_sizes, column_sizes, groups.checked(sizes))
        return compact.view(swizzled.dtype)
    wanted = math.prod(shape[:-2]) * cdiv(shape[-2], ROWS) * cdiv(shape[-1], COLUMNS) * TILE
    if len(source) != wanted:
        raise ValueError(f"swizzled must have {wanted} elements for scales of shape {shape}, got {len(source)}")
    return reference.unswizzle(source, shape).view(swizzled.dtype)


def _check_groups(
    name: str, shape: Sequence[int], row_sizes: Tensor | None, column_sizes: Tensor | None, device: torch.device
) -> Tensor | None:
    """Check the sizes and the compact shape, and return one of the sizes if there are any."""
    first = column_sizes if row_sizes is None else row_sizes
    if first is None:
        checks.dimensions(name, shape, "[..., P, Q]", 2)
        return None
    for label, sizes in (("row_sizes", row_sizes), ("column_sizes", column_sizes)):
        if sizes is not None:
            checks.ranked(label, sizes, "[E]", 1, 1, dtypes=checks.INTEGERS)
            checks.like(label, sizes, first.shape, device)
    checks.at_most("the number of groups", first.shape[0], checks.MAX_GROUPS)
    if row_sizes is not None and column_sizes is not None:
        checks.dimensions(name, shape, "[elements] with both sizes", 1, 1)
    else:
        checks.dimensions(name, shape, "[P, Q] with sizes", 2, 2)
    return first


def _bound(shape: Sequence[int], row_sizes: Tensor | None, column_sizes: Tensor | None, count: int) -> int:
    if column_sizes is None:
        return (shape[0] // ROWS + count) * cdiv(shape[1], COLUMNS) * TILE
    if row_sizes is None:
        return cdiv(shape[0], ROWS) * (shape[1] // COLUMNS + count) * TILE
    heights, widths = row_sizes.long().clamp(0, shape[0]), column_sizes.long().clamp(0, shape[0])
    # Sizes that overrun the scales must not decide an allocation: no scale needs more than a tile.
    return int(reference.size_in_bytes(heights, widths).clamp(max=shape[0] * TILE).sum().clamp(max=shape[0] * TILE))


def _compact(q: Quantized) -> tuple[Tensor, Tensor | None, Tensor | None]:
    """Return q's scales with a row for each line, and the sizes of their groups of rows or of columns."""
    across, along = q.format.block
    if q.scales.dtype not in _BYTES or across is None or along is None:
        raise ValueError(f"scales must be in a format with a one-byte scale for each block, got {q.format}")
    checks.dimensions("scales", q.shape, "[..., R, C]", 2)
    if q.rows is None or q.group_sizes is None:
        scales, lines = q.scales.movedim(q.axis, -1), q.data.movedim(q.axis, -1).shape[-2]
        row_sizes, column_sizes = q.group_sizes, None
    else:
        # Each group starts a new run of 128 rows, and the columns that pad a run go.
        column_sizes = (groups.offsets(q.group_sizes, q.rows).diff() + along - 1) // along
        columns, per_run = q.rows // along + q.group_sizes.shape[0], BLOCK // along
        group = groups.row_groups(column_sizes, columns)
        skipped = torch.nn.functional.pad((-column_sizes % per_run).cumsum(0), (1, 0))
        runs = scales_by_line(q)
        index = (torch.arange(columns, device=q.device) + skipped[group]).clamp(max=runs.shape[1] - 1)
        scales, lines, row_sizes = runs.view(torch.uint8)[:, index].view(runs.dtype), q.data.shape[1], None
        column_sizes = column_sizes.masked_fill(groups.bad(q.group_sizes, q.rows), -1)
    if across > 1:
        scales = scales.view(torch.uint8).repeat_interleave(across, -2)[..., :lines, :].view(scales.dtype)
    return scales, row_sizes, column_sizes
