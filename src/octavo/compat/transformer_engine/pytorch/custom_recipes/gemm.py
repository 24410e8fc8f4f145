"""The product of two tensors that a user's quantiser made."""

from typing import Any

import torch
from torch import Tensor

from octavo.compat.transformer_engine._unsupported import one_of, refuse
from octavo.torch import GEMMType, MMParams

__all__ = ["GEMMType", "MMParams", "custom_gemm"]

WAY = "give octavo.torch.gemm two CustomQuantized operands"
_GRADIENTS = {"NN": GEMMType.DGRAD, "NT": GEMMType.WGRAD}


def custom_gemm(
    A: Any,
    B: Any,
    workspace: Tensor | None,
    out_dtype: torch.dtype | None = None,
    quantization_params: Any = None,
    gelu: bool = False,
    gelu_in: Tensor | None = None,
    accumulate: bool = False,
    layout: str = "TN",
    out: Tensor | None = None,
    bias: Tensor | None = None,
    use_split_accumulator: bool = False,
    grad: bool = False,
) -> tuple[Tensor, None, None, None]:
    """Return the `qgemm` of B's quantiser, or else A's, and three Nones. A is the weight, or x in the layout "NT".

    The options that TransformerEngine ignores here raise.
    """
    if not (is_custom(A) and is_custom(B)):
        raise TypeError(f"A and B must both be custom tensors, got {type(A).__name__} and {type(B).__name__}")
    one_of("layout", layout, "TN", "NN", "NT")
    kind = _GRADIENTS.get(layout, GEMMType.FPROP) if grad else GEMMType.FPROP
    ignored = {"quantization_params": quantization_params, "gelu": gelu, "gelu_in": gelu_in, "accumulate": accumulate}
    for name, value in (ignored | {"out": out, "bias": None if kind is GEMMType.FPROP else bias}).items():
        if value is not None and value is not False:
            refuse(f"{name} with custom tensors", WAY)
    quantizers = [q for q in (getattr(B, "_quantizer", None), getattr(A, "_quantizer", None)) if q is not None]
    if not quantizers:
        raise ValueError("A or B must have a _quantizer, got neither")
    qx, sx = _pieces("B", B, kind, transposed=kind is GEMMType.WGRAD)
    qw, sw = _pieces("A", A, kind, transposed=kind is not GEMMType.FPROP)
    if kind is GEMMType.FPROP and B.original_shape is None:
        raise ValueError("the fprop GEMM needs B.original_shape, got None")
    params = MMParams(out_dtype, use_split_accumulator)
    y = quantizers[0].qgemm(
        qx, qw, params, out_dtype or B.dtype, sx, sw, bias, gemm_type=kind, qresult_x=B, qresult_w=A
    )
    if kind is GEMMType.FPROP and len(B.original_shape) > 2:
        y = y.reshape(*B.original_shape[:-1], y.shape[-1])
    return y, None, None, None


def is_custom(x: Any) -> bool:
    return bool(getattr(x, "custom", False))


def _pieces(name: str, x: Any, kind: GEMMType, transposed: bool) -> list[Any]:
    fields = ("data_t", "scale_t") if transposed else ("data", "scale")
    for field in fields:
        if getattr(x, field, None) is None:
            raise ValueError(f"the {kind.value} GEMM needs {name}.{field}, got None")
    return [getattr(x, field) for field in fields]
