"""The public GEMMs."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.formats import Format
from octavo.torch import backends, checks, outputs
from octavo.torch.ops import arguments
from octavo.torch.ops.bias_gradient.api import sum_rows
from octavo.torch.ops.gemm import custom, hopper, operands, reference, triton
from octavo.torch.ops.gemm.reference import Options, Terms
from octavo.torch.ops.quantize.api import quantize
from octavo.torch.quantized import Quantized

_BACKENDS = {"hopper": hopper, "triton": triton, "reference": reference}


class Target(NamedTuple):
    """How a result is to be quantised."""

    format: Format
    axis: int
    group_sizes: Tensor | None
    factor: Tensor | None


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
    gelu: bool = False,
    pre_activation: Tensor | None = None,
    gelu_gradient: Tensor | None = None,
    bias_gradient: Tensor | None = None,
    out_format: str | Format | None = None,
    out_axis: int = -1,
    out_factor: Tensor | None = None,
    max_sms: int | None = None,
    batch_invariant: bool = False,
) -> Any:
    """Return f(alpha * a @ b + bias) + beta * out, worked out in fp32 and rounded once. No gradient flows.

    Args:
        a: [..., M, K]. One-dimensional blocks must lie along K. If one operand is a `CustomQuantized`, so is the other.
        b: [K, N], or a stack [..., K, N] equal to a's. Likewise.
        bias: [N].
        out: [..., M, N], which receives the result. If beta is 0, it is not read.
        out_dtype: the result's dtype if there is no `out`; by default, the dtype that `a` came from.
        fast_accumulation: lets a backend promote FP8 partial sums to fp32 less often.
        gelu: makes f GELU, in its tanh form. Without this or `gelu_gradient`, f(z) = z.
        pre_activation: [..., M, N], which with `gelu` receives the argument of f.
        gelu_gradient: a saved pre-activation h [..., M, N]. It makes f(z) = z * gelu'(h).
        bias_gradient: [M], which receives the sums of a matrix `a` along K: for dy.mT @ x, the gradient of the bias.
        out_format: returns a `Quantized`, that of `quantize(result, out_format, out_axis, factor=out_factor)`.
            The result is rounded to its dtype first, so for a single rounding ask for fp32. `out` still receives it.
        max_sms: the most SMs that the product may occupy. The reference backend cannot limit them.
        batch_invariant: makes a row's bits independent of the rows around it.
    """
    operands.check(a, b)
    if b.ndim > 2 and a.shape[:-2] != b.shape[:-2]:
        raise ValueError(f"b must be one matrix or a stack equal to a's, {list(a.shape[:-2])}, got {list(b.shape)}")
    a, b, shape = operands.ungrouped("a", a), operands.ungrouped("b", b), (*a.shape[:-1], b.shape[-1])
    checks.optional("bias", bias, shape[-1:], a.device)
    checks.optional("out", out, shape, a.device)
    if bias_gradient is not None:
        checks.dimensions("a", a.shape, "[M, K] with bias_gradient", 2, 2)
    options = checked_options(
        alpha, beta, fast_accumulation, gelu, pre_activation, gelu_gradient, max_sms, batch_invariant
    )
    target = checked_target(out_format, out_axis, out_factor, shape, None, a.device)
    terms = Terms(options, None, bias, gelu_gradient)
    return _run(a, b, out, shape, out_dtype, pre_activation, bias_gradient, terms, target)


def grouped_gemm(
    a: Tensor | Quantized,
    b: Tensor | Quantized | Sequence[Tensor] | Sequence[Quantized],
    group_sizes: Tensor,
    *,
    bias: Tensor | None = None,
    out: Tensor | Sequence[Tensor] | None = None,
    alpha: float | Tensor = 1.0,
    beta: float | Tensor = 0.0,
    out_dtype: torch.dtype | None = None,
    fast_accumulation: bool = False,
    gelu: bool = False,
    pre_activation: Tensor | None = None,
    gelu_gradient: Tensor | None = None,
    bias_gradient: Tensor | None = None,
    out_format: str | Format | None = None,
    out_axis: int = -1,
    out_factor: Tensor | None = None,
    max_sms: int | None = None,
    batch_invariant: bool = False,
) -> Any:
    """`gemm` over groups of T: [T, K] @ [E, K, N] -> [T, N], or [M, T] @ [T, N] -> [E, M, N].

    Rows past the last group are never read. Their output is beta * out, and their pre-activation is zero.

    Args:
        b: in the first form, it may be a list of E matrices [K, N] of one format and dtype.
        group_sizes: [E], which stays on the device. An operand whose blocks run along T must have been quantised with
            the same sizes.
        bias: [E, N] or [N].
        out: it may be a list of E matrices of one dtype, [group's size, N] or [M, N], which is then returned.
        alpha: a number, or fp32 [E].
        beta: likewise. With one for each group, the rows past the last stay as they are.
        pre_activation: like `gelu_gradient`, one tensor in the packed result's shape, even if `out` is a list.
        bias_gradient: [E, M], in the second form.
    """
    stack: int | None  # None for ragged K
    right: Any = operands.weights(a, b) if isinstance(b, (list, tuple)) else b
    if isinstance(right, list):
        stack, columns = len(right), right[0].shape[1]
    else:
        operands.check(a, right)
        checks.dimensions("b", right.shape, "[E, K, N] or [T, N]", 2, 3)
        stack, columns = right.shape[0] if right.ndim == 3 else None, right.shape[-1]
    checks.dimensions("a", a.shape, "[T, K] or [M, T]", 2, 2)
    if stack is None:
        operands.check_grouping("a", a, -1)
        operands.check_grouping("b", right, -2)
        group_sizes = arguments.sizes(group_sizes, None, a.shape[1], a.device, a, right)
        shape: tuple[int, ...] = (group_sizes.shape[0], a.shape[0], columns)
    else:
        operands.check_grouping("a", a, -2)
        group_sizes, shape = arguments.sizes(group_sizes, stack, a.shape[0], a.device, a), (a.shape[0], columns)
        if bias_gradient is not None:
            raise ValueError("bias_gradient needs the weight gradient's form, [M, T] @ [T, N], got a b for each group")
    if bias is not None:
        checks.tensor("bias", bias)
        checks.like("bias", bias, (columns,) if bias.ndim == 1 else (group_sizes.shape[0], columns), a.device)
        bias = bias.expand(group_sizes.shape[0], columns)
    results: Any = list(out) if isinstance(out, tuple) else out
    if isinstance(results, list):
        if out_format is not None:
            raise ValueError("out_format needs a packed result, got a list for out; split what it returns")
        group_sizes = operands.results(results, shape, group_sizes)
    else:
        checks.optional("out", results, shape, a.device)
    (alpha, alphas), (beta, betas) = _per_group("alpha", alpha, group_sizes), _per_group("beta", beta, group_sizes)
    options = checked_options(
        alpha, beta, fast_accumulation, gelu, pre_activation, gelu_gradient, max_sms, batch_invariant
    )
    target = checked_target(out_format, out_axis, out_factor, shape, None if stack is None else group_sizes, a.device)
    terms = Terms(options, group_sizes, bias, gelu_gradient, alphas, betas)
    return _run(a, right, results, shape, out_dtype, pre_activation, bias_gradient, terms, target)


def _per_group(name: str, factor: float | Tensor, group_sizes: Tensor) -> tuple[float, Tensor | None]:
    if type(factor) is float or not isinstance(factor, Tensor):
        return factor, None
    checks.shaped(name, factor, group_sizes.shape, group_sizes.device, (torch.float32,))
    return 1.0, factor


def checked_options(
    alpha: float,
    beta: float,
    fast_accumulation: bool,
    gelu: bool,
    pre_activation: Tensor | None,
    gelu_gradient: Tensor | None,
    max_sms: int | None,
    batch_invariant: bool,
) -> Options:
    for name, factor in (("alpha", alpha), ("beta", beta)):
        checks.instance(name, factor, (int, float), "a Python number")
    checks.instance("gelu", gelu, bool, "True or False")
    if gelu and gelu_gradient is not None:
        raise ValueError("gelu_gradient must not come with gelu=True: a GEMM applies GELU or its gradient")
    if pre_activation is not None and not gelu:
        raise ValueError("pre_activation is written, and needs gelu=True; for the gradient, give it as gelu_gradient")
    if max_sms is not None:
        if not isinstance(max_sms, int) or isinstance(max_sms, bool):
            raise TypeError(f"max_sms must be an int or None, got {type(max_sms).__name__}")
        if max_sms < 1:
            raise ValueError(f"max_sms must be at least 1, got {max_sms}")
    mode = "forward" if gelu else "none" if gelu_gradient is None else "gradient"
    return Options(float(alpha), float(beta), bool(fast_accumulation), mode, max_sms, bool(batch_invariant))


def checked_target(
    format: str | Format | None,
    axis: int,
    factor: Tensor | None,
    shape: tuple[int, ...],
    group_sizes: Tensor | None,
    device: torch.device,
) -> Target | None:
    """Check now what `quantize` would refuse only after buffers have been written."""
    if format is None:
        if axis != -1 or factor is not None:
            raise ValueError("out_axis and out_factor need out_format")
        return None
    format = Format.named(format)
    axis = checks.axis(axis, len(shape), format)
    if format.per_line and axis == -1:
        group_sizes = None
    if factor is not None:
        if not format.per_tensor or format.scale != "fp32" or format.packed:
            raise ValueError(f"out_factor needs an FP8 format with one fp32 scale for the tensor, got {format}")
        checks.tensor("out_factor", factor, (torch.float32,))
        each = shape[:-2] if group_sizes is None else group_sizes.shape
        checks.like("out_factor", factor, factor.shape if factor.numel() == 1 else each, device)
    return Target(format, axis, group_sizes, factor)


def _run(
    a: Any,
    b: Any,
    out: Tensor | list[Tensor] | None,
    shape: tuple[int, ...],
    out_dtype: torch.dtype | None,
    pre_activation: Tensor | None,
    sums: Tensor | None,
    terms: Terms,
    target: Target | None,
) -> Any:
    (options, group_sizes, bias, gelu_input, alphas, betas), device, given = terms, a.device, out
    checks.dtype("out_dtype", out_dtype)
    checks.optional("pre_activation", pre_activation, shape, device)
    checks.optional("gelu_gradient", gelu_input, shape, device)
    checks.optional("bias_gradient", sums, shape[:-1], device)
    customs = type(a) is custom.CustomQuantized or type(b) is custom.CustomQuantized
    if out is None:
        if options.beta != 0:
            raise ValueError(f"beta must be 0 when there is no out, got {options.beta if betas is None else betas}")
        like = torch.empty(0, device=device) if customs else a.data if isinstance(a, Quantized) else a
        out = like.new_empty(shape, dtype=out_dtype or a.dtype)
    if customs and (sums is not None or options.max_sms is not None):
        raise ValueError("bias_gradient and max_sms need built-in operands, got a CustomQuantized")
    if given is not None or pre_activation is not None or sums is not None:
        inputs: dict[str, Any]
        inputs = {"bias": bias, "group_sizes": group_sizes, "gelu_gradient": gelu_input, "alpha": alphas, "beta": betas}
        # A user's product is whole before anything is written, so its operands may lie anywhere.
        inputs |= {"out_factor": None if target is None else target.factor} | ({} if customs else {"a": a, "b": b})
        outputs.claim_when_run({"out": given, "pre_activation": pre_activation, "bias_gradient": sums}, inputs)

    if customs:
        dtype = out.dtype if isinstance(out, Tensor) and reference.is_bare(terms) else torch.float32
        with torch.no_grad():
            reference.finish(
                custom.product(a, b, group_sizes, dtype, options.fast_accumulation), out, pre_activation, terms
            )
    else:
        # A Quantized never requires a gradient, and no_grad would be a sixth of the simple call's host time.
        tracked = not (type(a) is type(b) is Quantized and bias is gelu_input is alphas is betas is None)
        _multiply(a, b, out, pre_activation, terms, tracked)
    if sums is not None:
        sum_rows(a.mT, group_sizes, sums)
    if target is None or isinstance(out, list):
        return out
    return quantize(out, target.format, target.axis, target.group_sizes, factor=target.factor)


def _multiply(a: Any, b: Any, out: Any, pre_activation: Tensor | None, terms: Terms, tracked: bool) -> None:
    member = b[0] if isinstance(b, list) else b
    # The reference cannot limit its SMs, so with a limit a fall to it must be told.
    plain = not (isinstance(a, Quantized) and isinstance(member, Quantized)) and terms.options.max_sms is None
    refusals = hopper.refusal(a, b, out, terms), triton.refusal(a, b, out, terms) if plain else None
    backend = _BACKENDS[backends.choose(a.device, checks.any_empty(a, member, terms.group_sizes), *refusals, plain)]
    if tracked:
        with torch.no_grad():
            backend.gemm(a, b, out, pre_activation, terms)
    else:
        backend.gemm(a, b, out, pre_activation, terms)
