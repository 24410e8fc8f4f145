"""The container for a quantised tensor."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.utils import _pytree

from octavo.formats import BLOCK, Format, cdiv
from octavo.torch import checks, groups


class Quantized:
    """Block-scaled values: a pytree of tensors, and on purpose no tensor itself, so that misuse raises.

    `quantize` makes one, and so does this constructor, from data and scales with any strides.

    Attributes:
        data: the E4M3 elements, in the shape of the values.
        scales: one fp32 multiplier a block, in the same orientation. Any values, not only powers of two.
        format: the element type and block shape.
        axis: the axis that blocks lie along, counted from the end.
        dtype: the dtype that the values came from, and a GEMM's default for its output.
        group_sizes: the sizes at which blocks restart, or None. With them, the layout is private.

    For backends:
        rows: None in the plain layout above. In the blocked layout it is T, the length of `axis`; `data` is then
            [T // 128 + E, C, 128] and `scales` [blocks, C] or [blocks, ceil(C / 128)], whatever the orientation.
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

    def __init__(
        self, data: Tensor, scales: Tensor, format: str | Format, axis: int = -1, dtype: torch.dtype = torch.bfloat16
    ) -> None:
        format = Format.named(format)
        checks.tensor("data", data, (torch.float8_e4m3fn,))
        checks.tensor("scales", scales, (torch.float32,))
        checks.dimensions("data", data.shape, "[..., C]", 1)
        axis = checks.axis(axis, data.ndim, format.tiled)
        if dtype not in checks.FLOATS:
            raise TypeError(f"dtype must be one of {list(checks.FLOATS)}, got {dtype}")
        blocks = list(data.shape)
        for dim in (-2, -1) if format.tiled else (axis,):
            blocks[dim] = cdiv(blocks[dim])
        checks.like("scales", scales, tuple(blocks), data.device)
        self.data, self.scales, self.group_sizes, self.across = data.detach(), scales.detach(), None, None
        self.format, self.axis, self.dtype, self.rows = format, axis, dtype, None

    @property
    def shape(self) -> torch.Size:
        if self.rows is None:
            return self.data.shape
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
        data, scales = (self.data.mT, self.scales.mT) if self.rows is None else (self.data, self.scales)
        axis = self.axis if self.axis < -2 else -3 - self.axis
        return assemble(data, scales, self.group_sizes, self.across, self.format, axis, self.dtype, self.rows)

    def dequantize(self, dtype: torch.dtype | None = None) -> Tensor:
        """Return data times scales as a contiguous tensor of `dtype`, by default the one the values came from."""
        dtype = self.dtype if dtype is None else dtype
        if not isinstance(dtype, torch.dtype) or not dtype.is_floating_point:
            raise TypeError(f"dtype must be a floating-point dtype, got {dtype}")
        data, scales = self.data.to(torch.float64 if dtype == torch.float64 else torch.float32), self.scales
        if self.group_sizes is None or self.rows is None:
            for dim in (-2, -1) if self.format.tiled else (self.axis,):
                scales = _spread(scales, dim, data.shape[dim])
            return (data * scales).to(dtype).contiguous()
        if self.format.tiled:
            scales = _spread(scales, 1, data.shape[1])
        values = groups.blocks(self.group_sizes, self.rows).scatter((data * scales[..., None]).mT)
        return (values if self.axis == -2 else values.mT).to(dtype).contiguous()

    def __repr__(self) -> str:
        return f"Quantized(shape={list(self.shape)}, format={self.format}, axis={self.axis}, device={self.device})"


def _spread(scales: Tensor, dim: int, size: int) -> Tensor:
    return scales.repeat_interleave(BLOCK, dim).narrow(dim, 0, size)


def assemble(
    data: Tensor,
    scales: Tensor,
    group_sizes: Tensor | None,
    across: Tensor | None,
    format: Format,
    axis: int,
    dtype: torch.dtype,
    rows: int | None = None,
) -> Quantized:
    """Build a `Quantized` from parts that are known to fit."""
    q = object.__new__(Quantized)
    q.data, q.scales, q.group_sizes, q.across = data, scales, group_sizes, across
    q.format, q.axis, q.dtype, q.rows = format, axis, dtype, rows
    return q


def restack(q: Quantized, change: Callable[[Tensor], Tensor]) -> Quantized:
    """Apply to each buffer of `q`, which has the plain layout, one change of the leading dimensions."""
    across = None if q.across is None else change(q.across)
    return assemble(change(q.data), change(q.scales), q.group_sizes, across, q.format, q.axis, q.dtype)


def take_apart(operand: Tensor | Quantized | None) -> tuple[tuple[Tensor | None, ...], tuple[Any, ...] | None]:
    """Split an operand into four tensors or Nones, fit for `save_for_backward`, and the rest."""
    if isinstance(operand, Quantized):
        tensors = (operand.data, operand.scales, operand.group_sizes, operand.across)
        return tensors, (operand.format, operand.axis, operand.dtype, operand.rows)
    return (operand, None, None, None), None


def put_together(tensors: Iterable[Any], rest: tuple[Any, ...] | None) -> Any:
    """Undo `take_apart`."""
    data, scales, group_sizes, across = tensors
    return data if rest is None else assemble(data, scales, group_sizes, across, *rest)


_BUFFERS = ("data", "scales", "group_sizes", "across")


def _flatten(q: Quantized) -> tuple[list[Tensor], tuple[Any, ...]]:
    # Absent buffers stay out of the leaves, so that a tree_map sees only tensors.
    names = tuple(name for name in _BUFFERS if getattr(q, name) is not None)
    return [getattr(q, name) for name in names], (names, q.format, q.axis, q.dtype, q.rows)


def _flatten_with_keys(q: Quantized) -> tuple[list[tuple[Any, Tensor]], tuple[Any, ...]]:
    leaves, context = _flatten(q)
    return [(_pytree.GetAttrKey(name), leaf) for name, leaf in zip(context[0], leaves, strict=True)], context


def _unflatten(leaves: Iterable[Tensor], context: tuple[Any, ...]) -> Any:
    buffers = dict(zip(context[0], leaves, strict=True))
    return put_together([buffers.get(name) for name in _BUFFERS], context[1:])


_pytree.register_pytree_node(
    Quantized, _flatten, _unflatten, serialized_type_name="octavo.Quantized", flatten_with_keys_fn=_flatten_with_keys
)
