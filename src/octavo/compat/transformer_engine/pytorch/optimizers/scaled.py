"""Optimiser state in FP16 or FP8, with one scale for the tensor."""

from typing import Any, Self

import torch
from torch import Tensor

from octavo.compat.transformer_engine.pytorch.quantized_tensor import QuantizedTensor
from octavo.torch.ops.quantize import scaling

# TransformerEngine's name for each, and the type that holds it.
DTYPES = {torch.float16: torch.float16, torch.uint8: torch.float8_e4m3fn}


class Scaled(QuantizedTensor):
    """It has the dtype of its values, fp32. A `divisor` is never rounded to zero, which would make a step huge."""

    elements: Tensor
    factor: Tensor
    divisor: bool

    def __new__(cls, values: Tensor, dtype: torch.dtype, divisor: bool) -> Self:
        made = super().__new__(cls, values.shape, torch.float32, device=values.device)
        made.elements = values.new_empty(values.shape, dtype=DTYPES[dtype])
        made.factor, made.divisor = values.new_empty((), dtype=torch.float32), divisor
        return made.quantize_(values)

    def dequantize(self, *, dtype: torch.dtype | None = None) -> Any:
        return (self.elements.float() / self.factor).to(dtype or torch.float32)

    def quantize_(self, tensor: Tensor) -> Self:
        values, kind = tensor.float(), torch.finfo(self.elements.dtype)
        amax = values.abs().amax() if values.numel() else values.new_zeros(())
        scaled = (values * self.factor.copy_(scaling.stretch(amax, kind.max))).clamp_(-kind.max, kind.max)
        if self.divisor:
            scaled = torch.where(values > 0, scaled.clamp(min=kind.smallest_normal * kind.eps), scaled)
        self.elements.copy_(scaled)
        return self
