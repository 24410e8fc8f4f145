"""TransformerEngine's GEMMs. The layout "TN" is B @ A.T, "NN" is B @ A, and "NT" is B.T @ A."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

import octavo
import octavo.torch as ot
from octavo.compat.transformer_engine._unsupported import check, one_of, refuse
from octavo.compat.transformer_engine.pytorch.custom_recipes.gemm import WAY, custom_gemm, is_custom
from octavo.compat.transformer_engine.pytorch.quantized_tensor import Quantizer, plain
from octavo.compat.transformer_engine.pytorch.tensor.base import FormatTensor, operand
from octavo.compat.transformer_engine.pytorch.tensor.grouped_tensor import PACK, GroupedTensor
from octavo.torch import groups

__all__ = ["general_gemm", "general_grouped_gemm", "general_grouped_gemm_for_grouped_tensor"]


def general_gemm(
    A: Any,
    B: Any,
    out_dtype: torch.dtype | None = None,
    quantization_params: str | octavo.Format | Quantizer | None = None,
    gelu: bool | None = False,
    gelu_in: Tensor | None = None,
    alpha: float = 1.0,
    beta: float | None = None,
    accumulate: bool = False,
    layout: str = "TN",
    out: Tensor | None = None,
    bias: Tensor | None = None,
    use_split_accumulator: bool = False,
    grad: bool = False,
    ub: Any = None,
    ub_type: Any = None,
    extra_output: Tensor | None = None,
    bulk_overlap: bool = False,
) -> tuple[Any, Tensor | None, Tensor | None, None]:
    """Return the product, the bias's gradient, GELU's input, and None.

    Args:
        A, B: tensors, a quantiser's results, `octavo.torch.Quantized` values, or two custom tensors.
        quantization_params: a quantiser or an Octavo format, for the product.
        grad: makes `bias` ask for its gradient, and `gelu` multiply by the gradient at `gelu_in`.
    """
    check({"ub": ub, "ub_type": ub_type, "extra_output": extra_output, "bulk_overlap": bulk_overlap})
    one_of("layout", layout, "TN", "NN", "NT")
    gelu = bool(gelu)
    if beta and not accumulate:
        raise ValueError(f"beta needs accumulate=True, got {beta}")
    if is_custom(A) or is_custom(B):
        if alpha != 1:
            refuse("alpha with custom tensors", WAY)
        return custom_gemm(
            A,
            B,
            None,
            out_dtype,
            quantization_params,
            gelu,
            gelu_in,
            accumulate,
            layout,
            out,
            bias,
            use_split_accumulator,
            grad,
        )
    if not isinstance(quantization_params, str | octavo.Format | Quantizer | None):
        refuse(f"a {type(quantization_params).__name__} as quantization_params", "give a quantiser or an octavo.Format")
    if gelu and accumulate:
        refuse("gelu with accumulate", "octavo.torch.gemm adds out after GELU, so call it if that is what you want")
    if (gelu_in is not None) != (gelu and grad):
        raise ValueError("gelu_in goes with gelu=True and grad=True, and only with both")
    mixed = [isinstance(x, FormatTensor) and x._quantizer.with_rht for x in (A, B)]
    if mixed[0] != mixed[1] if layout == "NT" else layout == "NN" and mixed[0]:
        raise ValueError(f"with_rht cancels only between both operands of the layout 'NT', got {mixed} in {layout!r}")
    if isinstance(quantization_params, Quantizer) and out is not None:
        refuse("out with a quantiser as quantization_params", "call the quantiser on the product, with its own out")
    a, b = _matrix(operand(A, layout != "TN")), operand(B, layout == "NT")
    left, right = (_matrix(b).mT, a) if layout == "NT" else (b, a.mT if layout == "TN" else a)
    whole = (*(left.shape[:-1] if layout == "NT" else B.shape[:-1]), right.shape[-1])
    if isinstance(B, FormatTensor) and layout != "NT":
        out, gelu_in = (None if x is None else x.view(left.shape[0], whole[-1]) for x in (out, gelu_in))
    dtype = (out_dtype or A.dtype) if out is None else out.dtype
    shape = (*left.shape[:-1], right.shape[-1])
    pre_activation = torch.empty(shape, dtype=dtype, device=B.device) if gelu and not grad else None
    product = ot.gemm(
        left,
        right,
        bias=None if grad else bias,
        out=out,
        alpha=alpha,
        beta=float(accumulate) if beta is None else beta,
        out_dtype=dtype,
        fast_accumulation=_is_fast(use_split_accumulator, a, b),
        gelu=gelu and not grad,
        pre_activation=pre_activation,
        gelu_gradient=gelu_in,
        out_format=None if isinstance(quantization_params, Quantizer) else quantization_params,
    )
    if isinstance(B, FormatTensor) and isinstance(product, Tensor):
        product, pre_activation = product.view(whole), None if pre_activation is None else pre_activation.view(whole)
    if isinstance(quantization_params, Quantizer):
        product = quantization_params(product)
    bias_gradient = ot.bias_gradient(plain(B), out_dtype=dtype) if grad and bias is not None else None
    return product, bias_gradient, pre_activation, None


def _is_fast(use_split_accumulator: bool, *operands: Any) -> bool:
    """TransformerEngine promotes the sums of block-scaled operands, whatever the argument says."""
    blocked = any(isinstance(q, ot.Quantized) and q.format.block[1] is not None for q in operands)
    return not (use_split_accumulator or blocked)


def _matrix(x: Any) -> Any:
    return x.flatten(0, -2) if isinstance(x, Tensor) and x.ndim > 2 else x


def general_grouped_gemm(
    A: Sequence[Any],
    B: Sequence[Any],
    out: list[Tensor],
    quantization_params: Sequence[None] | None,
    out_dtype: torch.dtype,
    layout: str = "TN",
    m_splits: Sequence[int] | None = None,
    gelu: bool = False,
    grad: bool = False,
    accumulate: bool = False,
    bias: Sequence[Tensor] | None = None,
    use_bias: bool = False,
    use_split_accumulator: bool = False,
    D_dtype: Any = None,
    single_output: bool = False,
) -> tuple[list[Tensor], list[Tensor], list[Tensor]]:
    """One `general_gemm` for each pair. Return `out`, the biases or with `grad` their gradients, and GELU's inputs.

    With `single_output`, `out` is one tensor in a list, whose rows `m_splits` shares out.
    """
    check({"D_dtype": D_dtype})
    if any(params is not None for params in quantization_params or ()):
        refuse("quantization_params of a grouped GEMM", "give octavo.torch.grouped_gemm an out_format")
    if single_output and m_splits is None:
        raise ValueError("single_output needs m_splits")
    targets = _matrix(out[0]).split(list(m_splits or ())) if single_output else out
    nothing = [torch.empty(0)] * len(A)
    biases = list(bias or ()) if use_bias and not grad else nothing
    if len({len(A), len(B), len(targets), len(biases)}) > 1:
        raise ValueError(f"B, out and any bias must have a member for each of the {len(A)} in A")
    options: dict[str, Any] = {"gelu": gelu, "grad": grad, "accumulate": accumulate, "layout": layout}
    results = [
        general_gemm(
            a, b, out=target, bias=added if use_bias else None, use_split_accumulator=use_split_accumulator, **options
        )
        for a, b, target, added in zip(A, B, targets, biases, strict=True)
    ]
    gradients, inputs = ([part for result in results if (part := result[index]) is not None] for index in (1, 2))
    return out, gradients or biases, inputs or nothing


def general_grouped_gemm_for_grouped_tensor(
    A: GroupedTensor | Sequence[Any],
    B: GroupedTensor,
    out: GroupedTensor | Sequence[Tensor],
    *,
    layout: str = "TN",
    accumulate: bool = False,
    use_split_accumulator: bool = False,
    bias: GroupedTensor | None = None,
    bias_scale: Tensor | None = None,
    grad: bool = False,
    alpha: Tensor | None = None,
    beta: Tensor | None = None,
) -> Any:
    """Set each member of `out` to alpha * its product + beta * itself, and return `out`. Sizes stay on the device.

    Args:
        bias: a row for each group, which `bias_scale` [T] scales for each token.
        alpha, beta: fp32, one for all the groups or one for each.
    """
    one_of("layout", layout, "TN", "NN", "NT")
    if grad:
        refuse("grad=True", "get the bias's gradient from octavo.torch.bias_gradient")
    if not isinstance(B, GroupedTensor) or (layout == "NT" and not isinstance(A, GroupedTensor)):
        raise TypeError("B, and in the layout 'NT' also A, must be a GroupedTensor")
    if bias_scale is not None and (bias is None or layout == "NT"):
        raise ValueError("bias_scale needs a bias, and a layout with a row of out for each token")
    sizes, left = B.sizes(), B.rows(layout == "NT")
    if (sound := _agree(B, A if layout == "NT" else out, [A, B, out, bias])) is not None:
        alpha = torch.where(sound, 1.0 if alpha is None else alpha, torch.nan)
    right: Any
    if isinstance(A, GroupedTensor) and layout == "NT":
        left, right = left.mT, A.rows(True)
    elif isinstance(A, GroupedTensor):
        right = A.stack().mT if layout == "TN" else A.stack(True)
    else:
        right = [operand(weight, False).mT if layout == "TN" else operand(weight, True) for weight in A]
    target = (out.stack() if layout == "NT" else out.rows()) if isinstance(out, GroupedTensor) else out
    biases: Any = None if bias is None else bias.stack().flatten(1)
    if bias_scale is not None and bias_scale.shape != left.shape[:1]:
        raise ValueError(f"bias_scale must have shape {list(left.shape[:1])}, got {list(bias_scale.shape)}")
    ot.grouped_gemm(
        left,
        right,
        sizes,
        bias=biases if bias_scale is None else None,
        out=target,
        alpha=1.0 if alpha is None else alpha.expand(sizes.shape),
        beta=float(accumulate) if beta is None else beta.expand(sizes.shape),
        fast_accumulation=_is_fast(use_split_accumulator, left, *(right if isinstance(right, list) else [right])),
    )
    if bias_scale is not None:
        ot.grouped_gemm(bias_scale[:, None], biases[:, None], sizes, out=target, beta=1.0)
    return out


def _agree(B: GroupedTensor, other: Any, operands: list[Any]) -> Tensor | None:
    """Check that `other` has B's rows, and that no operand has gaps. Return what only the device can tell, if any."""
    checks = [
        (each.is_packed(), "tensor_offsets with gaps between members", PACK)
        for each in operands
        if isinstance(each, GroupedTensor) and each.given_offsets is not None
    ]
    if isinstance(other, GroupedTensor):
        if other.num_tensors != B.num_tensors:
            raise ValueError(f"each GroupedTensor must have B's {B.num_tensors} members, got {other.num_tensors}")
        if other.first_dims is not B.first_dims:
            what = "first_dims that differ between operands"
            checks.append(
                ((other.sizes() == B.sizes()).all(), what, "give each that has a row for each token the same")
            )
    for sound, what, way in checks:
        if groups.checked_now(sound) and not sound:
            refuse(what, way)
    return torch.stack([sound for sound, *_ in checks]).all() if checks else None
