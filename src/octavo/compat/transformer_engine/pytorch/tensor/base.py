"""What the built-in quantisers share: each is an `octavo.Format`, and its tensors hold `Quantized` matrices."""

import copy
import math
import operator
from collections.abc import Sequence
from typing import Any, ClassVar, Self

import torch
from torch import Tensor

import octavo.torch as ot
from octavo.compat.transformer_engine._unsupported import check, one_of, refuse
from octavo.compat.transformer_engine.common.recipe import FourOverSix
from octavo.compat.transformer_engine.pytorch.constants import DType
from octavo.compat.transformer_engine.pytorch.quantized_tensor import (
    QuantizedTensor,
    QuantizedTensorStorage,
    Quantizer,
    plain,
    straight_through,
)
from octavo.formats import Format
from octavo.torch import checks, quantized

ELEMENTS = {DType.kFloat8E4M3: "e4m3", DType.kFloat8E5M2: "e5m2", DType.kFloat4E2M1: "e2m1"}


class FormatTensor(QuantizedTensorStorage, QuantizedTensor):
    """The values as a matrix [all the leading axes, the last], quantised for either GEMM or for both.

    Attributes:
        rowwise, columnwise: an `octavo.torch.Quantized` whose blocks lie along the last axis, and one whose blocks lie
            down the columns; or None. With tiles or one scale, they are the same.
    """

    _quantizer: "FormatQuantizer"
    rowwise: ot.Quantized | None
    columnwise: ot.Quantized | None

    def __new__(cls, shape: Any = None, dtype: Any = None, quantizer: Any = None, *copies: Any, **others: Any) -> Self:
        if others or len(copies) != 2:
            refuse(
                f"building a {cls.__name__} from its buffers", "call a quantiser, or build an octavo.torch.Quantized"
            )
        made = QuantizedTensor.__new__(cls, shape, dtype, device=(copies[0] or copies[1]).device)
        made._quantizer, (made.rowwise, made.columnwise) = quantizer, copies
        return made

    def _cloned(self) -> Tensor:
        return type(self)(self.shape, self.dtype, self._quantizer, *copy.deepcopy((self.rowwise, self.columnwise)))

    def dequantize(self, *, dtype: torch.dtype | None = None) -> Tensor:
        if self.requires_grad and torch.is_grad_enabled():
            values: Tensor = straight_through(self, lambda x: x.dequantize(dtype=dtype))
            return values
        if self.rowwise is None and self._quantizer.with_rht:
            refuse("dequantising only the columnwise copy of with_rht", "quantise with rowwise=True")
        return self.matrix(self.rowwise is None).dequantize(dtype or self.dtype).view(self.shape)

    def matrix(self, columnwise: bool) -> ot.Quantized:
        """Return the operand of a GEMM that reduces the last axis, or with `columnwise`, the others."""
        found = self.columnwise if columnwise else self.rowwise
        if found is None:
            usage = "columnwise" if columnwise else "rowwise"
            raise ValueError(f"this {type(self).__name__} has no {usage} copy: quantise it with {usage}=True")
        return found

    def get_usages(self) -> dict[str, bool]:
        return {"rowwise": self.rowwise is not None, "columnwise": self.columnwise is not None}

    def update_usage(self, rowwise_usage: bool | None = None, columnwise_usage: bool | None = None) -> None:
        """Drop a copy. One can be added only where the other serves as it is."""
        copies = self.rowwise, self.columnwise
        wanted = [
            x is not None if usage is None else usage
            for x, usage in zip(copies, (rowwise_usage, columnwise_usage), strict=True)
        ]
        if not any(wanted):
            raise ValueError("one of rowwise_usage and columnwise_usage must stay true")
        shared = self._quantizer.has_one_copy and (copies[0] or copies[1])
        self.rowwise, self.columnwise = [
            (shared or self.matrix(bool(i))) if want else None for i, want in enumerate(wanted)
        ]


class FormatQuantizer(Quantizer):
    """`octavo.torch.quantize` in one `format`."""

    tensor_class: ClassVar[type[FormatTensor]]
    with_rht = stochastic_rounding = row_scaled_nvfp4 = False
    four_over_six: FourOverSix | None = None

    def __init__(self, dtype: DType, rowwise: bool, columnwise: bool, *allowed: DType) -> None:
        one_of("the quantiser's dtype", dtype, *(allowed or (DType.kFloat8E4M3, DType.kFloat8E5M2)))
        super().__init__(rowwise=rowwise, columnwise=columnwise)
        self.dtype = DType(dtype)

    @property
    def format(self) -> Format:
        raise NotImplementedError

    @property
    def has_one_copy(self) -> bool:
        return self.format.tiled and not self.with_rht

    def along(self, x: Tensor, axis: int, group_sizes: Tensor | None = None) -> ot.Quantized:
        """Quantise a matrix, a stack of them or groups of rows, for a GEMM that reduces `axis`."""
        return ot.quantize(x, self.format, axis, group_sizes, stochastic=self.stochastic_rounding)

    def copies(self, x: Tensor, group_sizes: Tensor | None = None) -> tuple[ot.Quantized | None, ot.Quantized | None]:
        """Return the rowwise and the columnwise copy, or None for one that is not in use."""
        if not (self.rowwise_usage or self.columnwise_usage):
            raise ValueError("a quantiser needs rowwise or columnwise usage, got neither")
        rowwise = self.along(x, -1, group_sizes) if self.rowwise_usage else None
        if not self.columnwise_usage:
            return rowwise, None
        return rowwise, rowwise if rowwise and self.has_one_copy else self.along(x, -2, group_sizes)

    def quantize_impl(self, tensor: Tensor) -> FormatTensor:
        checks.tensor("tensor", tensor)
        x = plain(tensor).reshape(math.prod(tensor.shape[:-1]), math.prod(tensor.shape[-1:]))
        return self.tensor_class(tensor.shape, tensor.dtype, self.copy(), *self.copies(x))

    def update_quantized(self, src: Tensor, dst: Any, *, noop_flag: Tensor | None = None) -> Any:
        """Write `src` into the copies that `dst` has."""
        check({"noop_flag": noop_flag})
        layout = operator.attrgetter("format", "with_rht", "row_scaled_nvfp4")
        if not isinstance(dst, self.tensor_class) or layout(dst._quantizer) != layout(self):
            raise ValueError(f"dst must be a {self.tensor_class.__name__} in this quantiser's format, got {dst!r}")
        checks.like("src", src, dst.shape, dst.device)
        quantizer = self.copy()
        quantizer.set_usage(**dst.get_usages())
        new = quantizer.quantize_impl(src)
        overwrite((dst.rowwise, dst.columnwise), (new.rowwise, new.columnwise))
        return dst

    def make_empty(
        self,
        shape: Sequence[int],
        *,
        dtype: torch.dtype = torch.float32,
        device: torch.device | str | None = None,
        requires_grad: bool = False,
    ) -> Tensor:
        """Return zeros."""
        device = ("cuda" if torch.cuda.is_available() else "cpu") if device is None else device
        return self.quantize_impl(torch.zeros(shape, dtype=dtype, device=device)).requires_grad_(requires_grad)


def overwrite(copies: Sequence[Any], new: Sequence[Any]) -> None:
    """Write into each `Quantized` that there is, so that its views and any captured graph see the new values."""
    for ours, theirs in zip(copies, new, strict=True):
        if ours is not None:
            for target, source in zip(quantized.buffers(ours), quantized.buffers(theirs), strict=True):
                target.copy_(source)
                # Under `__torch_dispatch__` nothing else would tell a backward that what it saved has changed.
                torch.autograd.graph.increment_version(target)


def operand(x: Any, columnwise: bool) -> Any:
    """Return what a GEMM reads of x."""
    return x.matrix(columnwise) if isinstance(x, FormatTensor) else plain(x)
