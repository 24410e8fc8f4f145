"""The options of built-in recipes that no `octavo.Recipe` has."""

from typing import Any

import torch
from torch import Tensor

import octavo.torch as ot
from octavo.compat.transformer_engine.common.recipe import Variant
from octavo.compat.transformer_engine.pytorch.tensor import nvfp4_variants
from octavo.torch.ops.linear import hadamard


class VariantQuantizer:
    """A `Variant` as an `octavo.torch.Quantizer`."""

    def __init__(self, variant: Variant) -> None:
        self.variant = variant

    def quantize(self, x: Tensor, *, role: Any, transposed: bool) -> tuple[Any, ...]:
        variant, base = self.variant, self.variant.base
        if variant.dequantized and role == "grad_output":
            return x, None
        if variant.dequantized and transposed:
            # Backward multiplies by the values that forward did.
            seen = self.quantize(x.mT, role=role, transposed=False)[0]
            return (seen.dequantize() if isinstance(seen, ot.Quantized) else seen).mT, None
        pair, side = {
            "input": ((base.fprop, 0), (base.wgrad, 1)),
            "weight": ((base.fprop, 1), (base.dgrad, 1)),
            "grad_output": ((base.dgrad, 0), (base.wgrad, 0)),
        }[role][transposed]
        if pair is None:
            return x, None
        if base.hadamard and transposed and role != "weight":
            x = hadamard.transform(x.mT, None).mT
        by_row, stochastic = variant.row_scaled and role == "input", base.stochastic_rounding and role == "grad_output"
        return nvfp4_variants.quantize(x, pair[side], by_row, getattr(variant, role, None), stochastic), None

    def qgemm(self, qx: Any, qw: Any, m_params: Any, out_dtype: torch.dtype, *_: Any, **__: Any) -> Any:
        return ot.gemm(qx, qw.mT, out_dtype=out_dtype, fast_accumulation=self.variant.base.fast_accumulation)
