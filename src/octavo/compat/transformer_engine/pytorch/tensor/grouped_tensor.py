"""Several matrices in one buffer."""

import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octavo.compat.transformer_engine._unsupported import check, refuse
from octavo.compat.transformer_engine.pytorch.constants import DType, TE_DType_To_Torch
from octavo.compat.transformer_engine.pytorch.tensor.base import FormatQuantizer, overwrite
from octavo.torch import Quantized, bias_gradient, checks, quantized

__all__ = ["GroupedTensor"]

PACK = "close the gaps with octavo.torch.unpad_groups, or count them in first_dims"


class GroupedTensor:
    """`num_tensors` matrices, whose rows follow each other in one of shape `shape`.

    Args:
        shapes: each member's shape, in place of `first_dims`.
        data: a tensor of that many elements; or a `Quantized`, which for weights is their stack.
        columnwise_data: the same values as a `Quantized` along axis -2, for the GEMMs that reduce the members' rows.
        quantizer: the one that made both.
        first_dims: each member's rows, on the device. By default they are equal.
        tensor_offsets: the element at which each member starts. The GEMMs take no gaps between members.
    """

    def __init__(
        self,
        shape: tuple[int, int],
        dtype: torch.dtype,
        *,
        num_tensors: int,
        data: Tensor | Quantized | None = None,
        columnwise_data: Quantized | None = None,
        quantizer: FormatQuantizer | None = None,
        shapes: Sequence[Sequence[int]] | None = None,
        first_dims: Tensor | None = None,
        tensor_offsets: Tensor | None = None,
        **others: Any,
    ) -> None:
        for name, value in others.items():
            if value is not None and value is not False:
                refuse(
                    f"{name} of a GroupedTensor", "give it equal columns, and octavo.torch.quantize's result as data"
                )
        if not isinstance(columnwise_data, Quantized | None) or (quantizer is not None and isinstance(data, Tensor)):
            refuse("a GroupedTensor of raw bytes", "call transformer_engine_torch.group_quantize")
        copies = [each for each in (data, columnwise_data) if each is not None]
        if not copies:
            raise ValueError("a GroupedTensor needs data or columnwise_data, got neither")
        for each in copies:
            if each.dtype != dtype or each.shape.numel() != shape[0] * shape[1]:
                raise ValueError(f"data must be {dtype} and fill {list(shape)}, got {each.dtype} {list(each.shape)}")
        self.device = copies[0].device
        if (
            first_dims is None
            and shapes
            and (len({*map(tuple, shapes)}) > 1 or math.prod(shapes[0]) * num_tensors != shape[0] * shape[1])
        ):
            if any(member[-1] != shape[1] for member in shapes):
                refuse("a GroupedTensor whose columns vary", "give octavo.torch.grouped_gemm its transpose")
            first_dims = torch.tensor([member[0] for member in shapes], device=self.device)
        if first_dims is None and shape[0] % num_tensors:
            raise ValueError(f"without first_dims, num_tensors must divide the {shape[0]} rows, got {num_tensors}")
        if first_dims is not None and first_dims.shape != (num_tensors,):
            raise ValueError(f"first_dims and shapes must have {num_tensors} members, got {list(first_dims.shape)}")
        if tensor_offsets is not None and tensor_offsets.shape not in ((num_tensors,), (num_tensors + 1,)):
            raise ValueError(f"tensor_offsets must have one for each member, got {list(tensor_offsets.shape)}")
        self.logical_shape, self.dtype, self.num_tensors = tuple(shape), dtype, num_tensors
        self.rowwise_data, self.first_dims, self.given_offsets = data, first_dims, tensor_offsets
        self.columnwise_data, self.quantizer = columnwise_data, quantizer

    @staticmethod
    def make_grouped_tensor(
        num_tensors: int,
        first_dims: Tensor | None,
        last_dims: Tensor | None,
        logical_first_dim: int,
        logical_last_dim: int,
        quantizer: FormatQuantizer | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> "GroupedTensor":
        """Return one that holds zeros."""
        device = ("cuda" if torch.cuda.is_available() else "cpu") if device is None else device
        zeros = torch.zeros(logical_first_dim, logical_last_dim, dtype=dtype or torch.float32, device=device)
        return group_quantize(zeros, quantizer, num_tensors, first_dims, last_dims)

    @staticmethod
    def make_grouped_tensor_with_shapes(
        num_tensors: int,
        shapes: Sequence[Sequence[int]],
        quantizer: FormatQuantizer | None = None,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
    ) -> "GroupedTensor":
        """`make_grouped_tensor`, from each member's shape."""
        checks.count("the number of shapes", len(shapes), num_tensors, num_tensors)
        rows, columns = zip(*shapes, strict=True)
        sizes, widths = (torch.tensor(each) if len(set(each)) > 1 else None for each in (rows, columns))
        options = quantizer, device, dtype
        return GroupedTensor.make_grouped_tensor(num_tensors, sizes, widths, sum(rows), columns[0], *options)

    @staticmethod
    def make_grouped_tensor_from_rowwise_data(
        *, num_tensors: int, tensor_shape: tuple[int, ...], rowwise_data: Tensor, dtype: torch.dtype | None = None
    ) -> "GroupedTensor":
        """Wrap members of one shape."""
        shape = num_tensors * tensor_shape[0], tensor_shape[1] if len(tensor_shape) == 2 else 1
        data = rowwise_data.contiguous().view(-1)
        return GroupedTensor(shape, dtype or data.dtype, num_tensors=num_tensors, data=data)

    @property
    def tensor_offsets(self) -> Tensor | None:
        """Those that were given, which the GEMMs have to check, or else those that `first_dims` imply."""
        if self.given_offsets is not None or self.first_dims is None:
            return self.given_offsets
        return splits_to_offsets(self.first_dims, self.logical_shape[1])

    @tensor_offsets.setter
    def tensor_offsets(self, offsets: Tensor | None) -> None:
        self.given_offsets = offsets

    def all_same_first_dim(self) -> bool:
        return self.first_dims is None

    all_same_shape = all_same_first_dim

    def all_same_last_dim(self) -> bool:
        return True

    def get_common_first_dim(self) -> int:
        if self.first_dims is not None:
            raise ValueError("this GroupedTensor's members have the rows that its first_dims give them")
        return self.logical_shape[0] // self.num_tensors

    def get_common_last_dim(self) -> int:
        return self.logical_shape[1]

    def clear(self) -> None:
        """Let go of the buffers and the members."""
        self.rowwise_data = self.columnwise_data = self.first_dims = self.given_offsets = self.quantizer = None
        self.logical_shape, self.num_tensors = (0, 0), 0

    def has_data(self) -> bool:
        return self.rowwise_data is not None

    def has_columnwise_data(self) -> bool:
        return self.columnwise_data is not None

    def quantize(self, tensors: Sequence[Tensor], noop_flag: Tensor | None = None) -> list[Any]:
        """Write a tensor into each member, and return the members. It reads `first_dims` on the host."""
        check({"noop_flag": noop_flag})
        members = self.split_into_quantized_tensors()
        if (given := [x.shape for x in tensors]) != [member.shape for member in members]:
            raise ValueError(f"tensors must have the shapes {[member.shape for member in members]}, got {given}")
        if self.quantizer is None:
            return [member.copy_(x) for member, x in zip(members, tensors, strict=True)]
        spare = tensors[0].new_zeros(self.logical_shape[0] - sum(map(len, tensors)), self.logical_shape[1])
        new = group_quantize(torch.cat([*tensors, spare]), self.quantizer, self.num_tensors, self.first_dims)
        overwrite((self.rowwise_data, self.columnwise_data), (new.rowwise_data, new.columnwise_data))
        return members

    def split_into_quantized_tensors(self) -> list[Any]:
        """Return views of the members. It reads `first_dims` on the host."""
        data, columns = self._either(False), self.logical_shape[1]
        if isinstance(data, Tensor):
            starts = (self._starts() if self.given_offsets is None else self.given_offsets).tolist()
            members = zip(starts, self.sizes().tolist(), strict=False)
            return [data.view(-1).narrow(0, start, rows * columns).view(rows, columns) for start, rows in members]
        if self.given_offsets is not None and not self.is_packed():
            refuse("tensor_offsets with gaps in quantised data", PACK)
        if self.quantizer is None:
            return list(data.split())
        copies: Any = self.rowwise_data, self.columnwise_data
        pairs = zip(*([None] * self.num_tensors if each is None else each.split() for each in copies), strict=True)
        kind = self.quantizer.tensor_class
        return [kind((pair[0] or pair[1]).shape, self.dtype, self.quantizer, *pair) for pair in pairs]

    def is_packed(self) -> Tensor:
        """Return, on the device, whether each member that has rows starts where the one before ends."""
        assert self.given_offsets is not None
        return ((self.given_offsets[: self.num_tensors] == self._starts()) | (self.sizes() == 0)).all()

    def _starts(self) -> Tensor:
        return splits_to_offsets(self.sizes(), self.logical_shape[1])[:-1]

    def sizes(self) -> Tensor:
        if self.first_dims is not None:
            return self.first_dims
        return torch.full((self.num_tensors,), self.get_common_first_dim(), device=self.device)

    def rows(self, columnwise: bool = False) -> Any:
        """Return the members one below another, for a GEMM that reduces the columns, or the rows."""
        data = self._read(columnwise)
        if isinstance(data, Tensor):
            return data.view(self.logical_shape)
        if data.ndim == 2:
            return data
        if columnwise or not data.format.per_line:
            refuse("tokens that are quantised as a stack of weights", "give group_quantize their first_dims")
        return quantized.restack(data, lambda buffer: buffer.flatten(0, 1))

    def stack(self, columnwise: bool = False) -> Any:
        """`rows`, with an axis for the members."""
        if self.first_dims is not None:
            refuse("first_dims of weights or their gradients", "octavo.torch.grouped_gemm needs members of one shape")
        data, (rows, columns) = self._read(columnwise), self.logical_shape
        return data if isinstance(data, Quantized) else data.view(self.num_tensors, rows // self.num_tensors, columns)

    def _read(self, columnwise: bool) -> Any:
        if self.quantizer is not None and (self.columnwise_data if columnwise else self.rowwise_data) is None:
            usage = "columnwise" if columnwise else "rowwise"
            raise ValueError(f"this GroupedTensor has no {usage} copy: quantise it with {usage}=True")
        return self._either(columnwise)

    def _either(self, columnwise: bool) -> Any:
        rowwise, other = self.rowwise_data, self.columnwise_data
        return other if rowwise is None or (columnwise and other is not None) else rowwise


def group_quantize(
    tensor: Tensor,
    quantizer: FormatQuantizer | None,
    num_tensors: int,
    first_dims: Tensor | None = None,
    last_dims: Tensor | None = None,
    tensor_offsets: Tensor | None = None,
    noop_flag: Tensor | None = None,
) -> GroupedTensor:
    """Quantise each member of `tensor` [rows, columns] on its own. `first_dims` stay on the device."""
    check({"noop_flag": noop_flag})
    checks.ranked("tensor", tensor, "[rows, columns]", 2, 2)
    checks.instance("quantizer", quantizer, FormatQuantizer | None, "a built-in quantiser or None")
    first_dims = None if first_dims is None else first_dims.to(tensor.device)
    shape = tensor.shape[0], tensor.shape[1]
    options: dict[str, Any] = {"first_dims": first_dims, "tensor_offsets": tensor_offsets}
    grouped = GroupedTensor(
        shape, tensor.dtype, num_tensors=num_tensors, data=tensor.contiguous().view(-1), last_dims=last_dims, **options
    )
    if quantizer is not None:
        members = grouped.stack() if first_dims is None else grouped.rows()
        grouped.rowwise_data, grouped.columnwise_data = quantizer.copies(members, first_dims)
        grouped.quantizer = quantizer.copy()
    return grouped


def bgrad_group_quantize(tensor: Tensor, *layout: Any, **options: Any) -> tuple[GroupedTensor, Tensor]:
    """`group_quantize`, and the sum of each member's rows."""
    grouped = group_quantize(tensor, *layout, **options)
    return grouped, bias_gradient(tensor, grouped.sizes())


def splits_to_offsets(first_dims: Tensor, logical_last_dim: int) -> Tensor:
    """Return the element at which each member starts, and then the last one's end."""
    return torch.nn.functional.pad(first_dims.cumsum(0) * logical_last_dim, (1, 0))


def splits_to_offsets_multi(
    split_sizes: Tensor,
    device: torch.device,
    *,
    strides: Sequence[int],
    include_leading_zero: Sequence[bool],
    dtypes: Sequence[torch.dtype],
    bulk_allocate: bool = False,
) -> tuple[Tensor, list[Tensor]]:
    """Return the sizes in int64 on `device`, and `splits_to_offsets` for each stride."""
    sizes, wanted = split_sizes.to(device, torch.int64), zip(strides, include_leading_zero, dtypes, strict=True)
    return sizes, [splits_to_offsets(sizes, step)[int(not zero) :].to(dtype, copy=True) for step, zero, dtype in wanted]


def group_dequantize(input: GroupedTensor, otype: DType) -> GroupedTensor:
    """Return the members' values."""
    data, dtype = input._either(False), TE_DType_To_Torch[otype]
    values = data.to(dtype) if isinstance(data, Tensor) else data.dequantize(dtype)
    layout = input.num_tensors, input.first_dims, None, input.given_offsets
    return group_quantize(values.view(input.logical_shape), None, *layout)
