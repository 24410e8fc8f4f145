"""The container for a quantised tensor."""

import itertools
import math
import operator
from collections.abc import Callable, Iterable, Sequence
from typing import Any, TypeVar

import torch
from torch import Tensor

from octavo.formats import BLOCK, Format, cdiv
from octavo.torch import _private, checks, codes, groups


class Quantized:
    """Block-scaled values: a pytree of tensors, and on purpose no tensor itself, so that misuse raises.

    `quantize` makes one, and so does this constructor, from data and scales with any strides.

    Attributes:
        data: the elements, in the shape of the values. E2M1 is uint8, two to a byte along `axis`, low half first.
        scales: one multiplier a block, in the same orientation: any fp32, E8M0 in uint8, or E4M3, as the format says.
        tensor_scale: with two levels of scales, a further fp32 multiplier for each matrix, [..., 1, 1]; else None.
        odd: whether the last byte of E2M1 data along `axis` holds only one element.
        format: the element type and block shape.
        axis: the axis that blocks lie along, counted from the end.
        dtype: the dtype that the values came from, and a GEMM's default for its output.
        group_sizes: the sizes at which blocks restart, or None. With them, the layout is private.

    For backends:
        rows: None in the plain layout above. In the blocked layout it is T, the length of `axis`; `data` is then
            [T // 128 + E, C, 128 elements], whatever the orientation. `quantize_blocked` describes it.
        across: None, or a second copy of tiled data for a reduction over the matrix axis that is not `axis`. With
            R the length of that axis and C that of `axis`, it is [..., ceil(R / 128), C, 128].
    """

    data: Tensor
    scales: Tensor
    format: Format
    axis: int
    dtype: torch.dtype
    group_sizes: Tensor | None
    across: Tensor | None
    rows: int | None
    tensor_scale: Tensor | None = None
    odd: bool = False

    def __init__(
        self,
        data: Tensor,
        scales: Tensor,
        format: str | Format,
        axis: int = -1,
        dtype: torch.dtype = torch.bfloat16,
        *,
        tensor_scale: Tensor | None = None,
        odd: bool = False,
    ) -> None:
        format = Format.named(format)
        checks.tensor("data", data, (codes.DATA_DTYPES[format.element],))
        checks.tensor("scales", scales, (codes.SCALE_DTYPES[format.scale],))
        checks.dimensions("data", data.shape, "[..., C]", 1)
        axis = checks.axis(axis, data.ndim, format)
        if dtype not in checks.FLOATS:
            raise TypeError(f"dtype must be one of {list(checks.FLOATS)}, got {dtype}")
        if odd and not (format.packed and data.shape[axis]):
            raise ValueError(f"odd needs some E2M1 data, got {format.element} of shape {list(data.shape)}")
        if format.scale == "two_level":
            checks.tensor("tensor_scale", tensor_scale, (torch.float32,))
            checks.like("tensor_scale", tensor_scale, (*data.shape[:-2], 1, 1)[: data.ndim], data.device)
        elif tensor_scale is not None:
            raise ValueError(f"tensor_scale needs the scale rule 'two_level', got {format.scale!r}")
        self.data, self.scales, self.group_sizes, self.across = data.detach(), scales.detach(), None, None
        self.format, self.axis, self.dtype, self.rows = format, axis, dtype, None
        self.tensor_scale, self.odd = None if tensor_scale is None else tensor_scale.detach(), bool(odd)
        blocks = list(self.shape)
        for dim in (-2, -1)[-data.ndim :] if format.tiled else (axis,):
            blocks[dim] = cdiv(blocks[dim], format.block[1])
        checks.like("scales", scales, tuple(blocks), data.device)

    @property
    def shape(self) -> torch.Size:
        if self.rows is None:
            if not self.format.packed:
                return self.data.shape
            shape = list(self.data.shape)
            shape[self.axis] = 2 * shape[self.axis] - int(self.odd)
            return torch.Size(shape)
        channels = self.data.shape[1]
        return torch.Size((self.rows, channels) if self.axis == -2 else (channels, self.rows))

    @property
    def ndim(self) -> int:
        return self.data.ndim if self.rows is None else 2

    @property
    def device(self) -> torch.device:
        return self.data.device

    @property
    def mT(self) -> "Quantized":
        """A view with the last two axes swapped."""
        if self.ndim < 2:
            raise ValueError(f"mT needs at least two dimensions, got shape {list(self.shape)}")
        data, scales, global_scale = self.data, self.scales, self.tensor_scale
        if self.rows is None:
            data, scales, global_scale = data.mT, scales.mT, None if global_scale is None else global_scale.mT
        axis = self.axis if self.axis < -2 else -3 - self.axis
        sizes, across = self.group_sizes, self.across
        return assemble(data, scales, sizes, across, self.format, axis, self.dtype, self.rows, self.odd, global_scale)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Return data times scales as a contiguous tensor of `dtype`, by default the one the values came from."""
        dtype = self.dtype if dtype is None else dtype
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise TypeError(f"dtype must be a floating-point dtype, got {dtype}")
        if self.group_sizes is None or self.rows is None:
            return self._values(self.scales, self.axis, self.shape[self.axis], dtype).to(dtype).contiguous()
        across, along = self.format.block
        scales = self.scales.unflatten(1, (cdiv(self.data.shape[1], across), cdiv(BLOCK, along)))
        values = groups.blocks(self.group_sizes, self.rows).scatter(self._values(scales, -1, BLOCK, dtype).mT)
        return (values if self.axis == -2 else values.mT).to(dtype).contiguous()

    def split(self, sizes: Sequence[int] | None = None) -> list["Quantized"]:
        """Return views of the groups, or of a stack along its first axis.

        The group sizes are read on the host, which waits for a GPU. Giving them as `sizes` saves the wait. The
        scales are then a copy, which is NaN if this was quantised with other sizes.

        A member whose blocks ran along the groups, or were tiles, carries its own size as a single group.
        `grouped_gemm(a.mT, b, a.group_sizes)` reads it in place, while `gemm` first copies its bytes.
        """
        if self.group_sizes is None:
            if self.ndim < 3 or self.axis == -self.ndim or sizes is not None:
                raise ValueError(
                    f"split needs group sizes from quantize, or a stack of matrices and no sizes, got {self}"
                )
            return [restack(self, operator.itemgetter(index)) for index in range(self.shape[0])]
        ragged = self.axis if self.rows is not None else -3 - self.axis
        q, carried, given = self, self.group_sizes, sizes
        sizes = groups.on_host(carried, self.shape[ragged], given)
        if given and not groups.checked_now(carried):
            wrong = groups.differ(carried, sizes)
            q, carried = _spoilt(self, wrong), carried.masked_fill(wrong, -1)
        if self.rows is None:
            return [_rows(q, ragged, *group) for group in zip([0, *itertools.accumulate(sizes)], sizes, strict=False)]
        firsts = [0, *itertools.accumulate([cdiv(size) for size in sizes])]
        return [_blocks(q, carried[g : g + 1], firsts[g], size) for g, size in enumerate(sizes)]

    def _values(self, scales: Tensor, axis: int, size: int, dtype: torch.dtype) -> Tensor:
        """Return the data, with `size` elements along `axis`, times the scales, in fp32 or a wider `dtype`."""
        data, scales = codes.elements(self.data, self.format, axis, size), codes.multipliers(scales, self.tensor_scale)
        length = self.format.block[1]
        if length is not None:
            for dim in (-2, -1) if self.format.tiled else (axis,):
                scales = scales.repeat_interleave(length, dim).narrow(dim, 0, data.shape[dim])
        return (data.double() if dtype == torch.float64 else data) * scales

    def __repr__(self) -> str:
        return f"Quantized(shape={list(self.shape)}, format={self.format}, axis={self.axis}, device={self.device})"


Operand = TypeVar("Operand", bound=Tensor | Quantized)


def assemble(
    data: Tensor,
    scales: Tensor,
    group_sizes: Tensor | None,
    across: Tensor | None,
    format: Format,
    axis: int,
    dtype: torch.dtype,
    rows: int | None = None,
    odd: bool = False,
    tensor_scale: Tensor | None = None,
) -> Quantized:
    """Build a `Quantized` from parts that are known to fit."""
    q = object.__new__(Quantized)
    q.data, q.scales, q.group_sizes, q.across = data, scales, group_sizes, across
    q.format, q.axis, q.dtype, q.rows = format, axis, dtype, rows
    q.odd, q.tensor_scale = odd, tensor_scale
    return q


def is_odd(format: Format, length: int) -> bool:
    """Return `Quantized.odd` for `length` elements. The branch makes it a plain bool even if that is symbolic."""
    return True if format.packed and length % 2 else False  # noqa: SIM210


def restack(q: Operand, change: Callable[[Tensor], Tensor]) -> Operand:
    """Apply one change of the leading dimensions to a tensor, or to each buffer of a plainly laid out `q`."""
    (data, scales, group_sizes, *others), rest = take_apart(q)
    data, scales, *others = [None if part is None else change(part) for part in (data, scales, *others)]
    return put_together((data, scales, group_sizes, *others), rest)


def values(operand: Tensor | Quantized) -> Tensor:
    return operand.dequantize(torch.float32) if isinstance(operand, Quantized) else operand


def spoil_if_regrouped(result: Tensor, group_sizes: Tensor, rows: int, *operands: Tensor | Quantized | None) -> None:
    """Fill `result` with NaN if an operand was quantised in other groups: a device cannot raise."""
    for q in operands:
        if isinstance(q, Quantized) and q.group_sizes is not None:
            differs = groups.offsets(q.group_sizes, rows) != groups.offsets(group_sizes, rows)
            result.masked_fill_(differs.any(), math.nan)


def _spoilt(q: Quantized, wrong: Tensor) -> Quantized:
    """Return q with scales of NaN if `wrong`. Bits that are all ones are NaN in each type of scale."""
    bits = q.scales.view(torch.int32 if q.scales.dtype == torch.float32 else torch.int8)
    scales = torch.where(wrong, -1, bits).view(q.scales.dtype)
    return assemble(q.data, scales, q.group_sizes, None, q.format, q.axis, q.dtype, q.rows, q.odd, q.tensor_scale)


def _rows(q: Quantized, ragged: int, start: int, size: int) -> Quantized:
    data, scales, global_scale = (
        q.data.narrow(ragged, start, size),
        q.scales.narrow(ragged, start, size),
        q.tensor_scale,
    )
    if global_scale is not None:
        global_scale = global_scale.narrow(ragged, start, 1) if size else global_scale.new_ones(1, 1)
    return assemble(data, scales, None, None, q.format, q.axis, q.dtype, None, q.odd, global_scale)


def _blocks(q: Quantized, group_sizes: Tensor, first: int, size: int) -> Quantized:
    # The layout of one group may end in a spare block. Here it is the next group's first, and nothing reads it.
    blocks = slice(first, first + size // BLOCK + 1)
    global_scale = None if q.tensor_scale is None else q.tensor_scale[blocks]
    return assemble(
        q.data[blocks], q.scales[blocks], group_sizes, None, q.format, q.axis, q.dtype, size, False, global_scale
    )


def scales_by_line(q: Quantized) -> Tensor:
    """Return the scales of the blocked layout as [blocks across C, blocks along all runs]."""
    across, along = q.format.block
    return q.scales.unflatten(1, (cdiv(q.data.shape[1], across), cdiv(BLOCK, along))).movedim(0, 1).flatten(1)


def unblock(q: Quantized, rows: int) -> Quantized:
    """Return a copy in the plain layout of `q`, which has one group in a blocked layout of `rows`."""
    data = q.data.movedim(0, 1).flatten(1)[:, : cdiv(rows, 2) if q.format.packed else rows]
    scales, odd = scales_by_line(q)[:, : cdiv(rows, q.format.block[1])], is_odd(q.format, rows)
    global_scale = None if q.tensor_scale is None else q.tensor_scale[0]
    plain = assemble(data, scales, None, None, q.format, -1, q.dtype, None, odd, global_scale)
    return plain if q.axis == -1 else plain.mT


def take_apart(operand: Tensor | Quantized | None) -> tuple[tuple[Tensor | None, ...], tuple[Any, ...] | None]:
    """Split an operand into five tensors or Nones, fit for `save_for_backward`, and the rest."""
    if isinstance(operand, Quantized):
        tensors = (operand.data, operand.scales, operand.group_sizes, operand.across, operand.tensor_scale)
        return tensors, (operand.format, operand.axis, operand.dtype, operand.rows, operand.odd)
    return (operand, None, None, None, None), None


def put_together(tensors: Iterable[Any], rest: tuple[Any, ...] | None) -> Any:
    """Undo `take_apart`."""
    data, scales, group_sizes, across, tensor_scale = tensors
    if rest is None:
        return data
    format, axis, dtype, rows, odd = rest
    return assemble(data, scales, group_sizes, across, format, axis, dtype, rows, odd, tensor_scale)


def buffers(operand: Tensor | Quantized) -> list[Tensor]:
    """Return what holds an operand's values: its data, and any scales and tensor scale."""
    data, scales, _, _, tensor_scale = take_apart(operand)[0]
    return [part for part in (data, scales, tensor_scale) if part is not None]


_BUFFERS = ("data", "scales", "group_sizes", "across", "tensor_scale")
PARTS = len(_BUFFERS)


def flatten(q: Quantized) -> tuple[list[Tensor], tuple[Any, ...]]:
    """`take_apart`, as a pytree's node. Absent buffers stay out of the leaves, so that a tree_map sees only tensors."""
    parts, rest = take_apart(q)
    present = {name: part for name, part in zip(_BUFFERS, parts, strict=True) if part is not None}
    return list(present.values()), (tuple(present), rest)


def unflatten(leaves: Iterable[Tensor], context: tuple[Any, ...]) -> Any:
    present = dict(zip(context[0], leaves, strict=True))
    return put_together([present.get(name) for name in _BUFFERS], context[1])


_private.register_tree(Quantized, flatten, unflatten, "octavo.Quantized")
