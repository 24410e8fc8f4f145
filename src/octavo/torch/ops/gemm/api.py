"""The public GEMMs."""

import torch
from torch import Tensor

from octavo.torch import backends, checks
from octavo.torch.library import is_eager
from octavo.torch.ops import arguments
from octavo.torch.ops.gemm import hopper, reference
from octavo.torch.quantized import Quantized, take_apart

_BACKENDS = {"hopper": hopper, "reference": reference}


def gemm(
    a: Tensor | Quantized,
    b: Tensor | Quantized,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    out_dtype: torch.dtype | None = None,
    fast_accumulation: bool = False,
) -> Tensor:
    """Return alpha * a @ b + beta * out + bias, summed in fp32 and rounded once. No gradient flows.

    Args:
        a: [..., M, K]. One-dimensional blocks must lie along K.
        b: [K, N], or a stack [..., K, N] equal to a's. Likewise.
        bias: [N].
        out: [..., M, N], which receives the result. If beta is 0, it is not read.
        out_dtype: the result's dtype if there is no `out`; by default, the dtype that `a` came from.
        fast_accumulation: lets a backend promote FP8 partial sums to fp32 less often.
    """
    _check_operands(a, b)
    if b.ndim > 2 and a.shape[:-2] != b.shape[:-2]:
        raise ValueError(f"b must be one matrix or a stack equal to a's, {list(a.shape[:-2])}, got {list(b.shape)}")
    for name, q in (("a", a), ("b", b)):
        if isinstance(q, Quantized) and q.rows is not None:
            raise ValueError(f"{name} must have no blocks that restart at groups in gemm; use grouped_gemm")
    checks.optional("bias", bias, (b.shape[-1],), a.device)
    return _run(a, b, None, bias, out, (*a.shape[:-1], b.shape[-1]), alpha, beta, out_dtype, fast_accumulation)


def grouped_gemm(
    a: Tensor | Quantized,
    b: Tensor | Quantized,
    group_sizes: Tensor,
    *,
    bias: Tensor | None = None,
    out: Tensor | None = None,
    alpha: float = 1.0,
    beta: float = 0.0,
    out_dtype: torch.dtype | None = None,
    fast_accumulation: bool = False,
) -> Tensor:
    """`gemm` over groups of T: [T, K] @ [E, K, N] -> [T, N], or [M, T] @ [T, N] -> [E, M, N].

    `group_sizes` [E] stays on the device. An operand whose blocks run along T must have been quantised with the same
    sizes. `bias` is [E, N] or [N]. Rows past the last group are never read, and their output is beta * out.
    """
    _check_operands(a, b)
    checks.dimensions("a", a.shape, "[T, K] or [M, T]", 2, 2)
    checks.dimensions("b", b.shape, "[E, K, N] or [T, N]", 2, 3)
    ragged_k = b.ndim == 2
    _check_grouping("a", a, -1 if ragged_k else -2)
    if ragged_k:
        _check_grouping("b", b, -2)
    count, rows = (None, a.shape[1]) if ragged_k else (b.shape[0], a.shape[0])
    group_sizes = arguments.sizes(group_sizes, count, rows, a.device, a, b)
    count, columns = group_sizes.shape[0], b.shape[-1]
    if bias is not None:
        checks.tensor("bias", bias)
        checks.like("bias", bias, (columns,) if bias.ndim == 1 else (count, columns), a.device)
        bias = bias.expand(count, columns)
    shape = (count, a.shape[0], columns) if ragged_k else (rows, columns)
    return _run(a, b, group_sizes, bias, out, shape, alpha, beta, out_dtype, fast_accumulation)


def _run(
    a: Tensor | Quantized,
    b: Tensor | Quantized,
    group_sizes: Tensor | None,
    bias: Tensor | None,
    out: Tensor | None,
    shape: tuple[int, ...],
    alpha: float,
    beta: float,
    out_dtype: torch.dtype | None,
    fast_accumulation: bool,
) -> Tensor:
    for name, factor in (("alpha", alpha), ("beta", beta)):
        if not isinstance(factor, (int, float)):
            raise TypeError(f"{name} must be a Python number, got {type(factor).__name__}")
    if out_dtype is not None and out_dtype not in checks.FLOATS:
        raise TypeError(f"out_dtype must be one of {list(checks.FLOATS)}, got {out_dtype}")
    if out is not None:
        checks.optional("out", out, shape, a.device)
        if out.requires_grad and torch.is_grad_enabled():
            raise ValueError("out must not require a gradient, since none flows through a GEMM")
        if not torch.compiler.is_compiling() and out.is_neg():
            raise ValueError("out must not be a lazily negated view; call resolve_neg() first")
        if is_eager(out, a, b):
            _check_overlap(out, a=a, b=b, bias=bias, group_sizes=group_sizes)
            # A kernel that writes through a pointer leaves autograd unaware.
            torch.autograd.graph.increment_version(out)
    elif beta != 0:
        raise ValueError(f"beta must be 0 when there is no out, got {beta}")
    else:
        out = (a.data if isinstance(a, Quantized) else a).new_empty(shape, dtype=out_dtype or a.dtype)
    options = reference.Options(float(alpha), float(beta), bool(fast_accumulation))
    call = a, b, group_sizes, bias, out, None, None, None, None, options
    plain = not isinstance(a, Quantized) and not isinstance(b, Quantized)
    backend = backends.choose(a.device, checks.any_empty(a, b, group_sizes), hopper.refusal(*call), None, plain)
    with torch.no_grad():
        _BACKENDS[backend].gemm(*call)
    return out


def _check_operands(a: Tensor | Quantized, b: Tensor | Quantized) -> None:
    for name, q, layout, reduced in (("a", a, "[..., M, K]", -1), ("b", b, "[..., K, N]", -2)):
        arguments.operand(name, q)
        checks.dimensions(name, q.shape, layout, 2)
        if isinstance(q, Quantized) and not q.format.tiled and q.axis != reduced:
            raise ValueError(f"{name}'s blocks must lie along the reduced axis, {reduced}, got axis {q.axis}")
    checks.like("b", b, (*b.shape[:-2], a.shape[-1], b.shape[-1]), a.device)


def _check_grouping(name: str, q: Tensor | Quantized, ragged: int) -> None:
    """Check that no block of `q` crosses a group, where groups divide the axis `ragged`."""
    if not isinstance(q, Quantized):
        return
    if q.group_sizes is None:
        if not q.format.per_line or q.axis == ragged:
            raise ValueError(f"{name}'s blocks must not cross groups; quantise it with group_sizes")
    elif (q.axis == ragged) != (q.rows is not None):
        raise ValueError(f"{name} must have been quantised with its groups along axis {ragged}, got the other axis")


def _check_overlap(out: Tensor, **inputs: Tensor | Quantized | None) -> None:
    if not out.numel():
        return
    reach = 0
    for stride, size in sorted(zip(out.stride(), out.shape, strict=True)):
        if size > 1 and stride <= reach:
            raise ValueError(f"out must not overlap itself, got shape {list(out.shape)} with strides {out.stride()}")
        reach += (size - 1) * stride
    start, end = _span(out)
    for name, operand in inputs.items():
        for tensor in take_apart(operand)[0]:
            if tensor is not None and tensor.numel():
                first, last = _span(tensor)
                if first < end and start < last:
                    raise ValueError(f"out must not overlap the memory that {name} spans")


def _span(x: Tensor) -> tuple[int, int]:
    elements = 1 + sum((size - 1) * stride for size, stride in zip(x.shape, x.stride(), strict=True))
    return x.data_ptr(), x.data_ptr() + elements * x.element_size()
