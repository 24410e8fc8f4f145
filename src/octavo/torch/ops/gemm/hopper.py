"""The GEMMs on the Hopper kernels. `reference` documents the function.

Two FP8 operands go to the FP8 tensor cores if their scales change at most every 128 along K. Other quantised operands
are decoded to BF16, which holds them exactly.
"""

from typing import Any

import torch
from torch import Tensor

from octavo.hopper import descriptors, groups, operands
from octavo.hopper import gemm as kernels
from octavo.hopper.arrays import Context
from octavo.hopper.decode import is_exact, leaves_scales
from octavo.hopper.operands import Operand
from octavo.torch import bridge
from octavo.torch.library import Operands
from octavo.torch.ops.gemm import few_rows, layouts
from octavo.torch.ops.gemm.reference import Options, Terms, gemm_op
from octavo.torch.ops.quantize.decoded import decoded
from octavo.torch.quantized import Quantized, restack


def is_fp8(x: Tensor | Quantized) -> bool:
    return isinstance(x, Quantized) and operands.is_native(x.format)


def _sixteen_bit_type(x: Tensor | Quantized) -> torch.dtype | None:
    if not isinstance(x, Quantized):
        return None if x.dtype == torch.float32 else x.dtype
    return torch.bfloat16 if is_exact(x.format) else None


def refusal(a: Tensor | Quantized, b: Operands, out: Tensor | list[Tensor], terms: Terms) -> str | None:
    right = b[0] if isinstance(b, list) else b
    if terms.options.max_sms == 1:
        return "the Hopper GEMM runs on pairs of SMs"
    if is_fp8(a) and is_fp8(right):
        return None
    if _sixteen_bit_type(a) is None or _sixteen_bit_type(a) != _sixteen_bit_type(right):
        return "the Hopper GEMM needs two FP8 operands in blocks of 128 or more, or two that one 16-bit type holds"
    plain = not isinstance(a, Quantized) and not isinstance(right, Quantized)
    bare = terms.group_sizes is None and terms.bias is None and terms.options == Options()
    if plain and bare and isinstance(out, Tensor) and out.dtype == a.dtype:
        return "cuBLAS serves a bare dense product"
    return None


@gemm_op
def gemm(
    a: Tensor | Quantized, b: Operands, out: Tensor | list[Tensor], pre_activation: Tensor | None, terms: Terms
) -> None:
    options, group_sizes, bias, gelu_input, alphas, betas = terms
    saved = gelu_input if pre_activation is None else pre_activation
    copies: list[tuple[Tensor, Tensor]] = []
    if a.ndim > 2:
        assert isinstance(out, Tensor) and not isinstance(b, list)
        # Rows that need no scales but their own, times one matrix, are one tall GEMM. Anything else is one stack.
        last = a.ndim - (2 if b.ndim == 2 and (isinstance(a, Tensor) or a.format.per_line) else 3)
        a, b = _flatten(a, last), b if b.ndim == 2 else _flatten(b, last)
        copies = [(whole, whole.flatten(0, last)) for whole in (out, pre_activation) if whole is not None]
        out, saved = copies[0][1], copies[1][1] if len(copies) > 1 else _flatten(gelu_input, last)
    ragged_k = group_sizes is not None and not isinstance(b, list) and b.ndim == 2
    if isinstance(out, list) and not ragged_k and pre_activation is not None:
        # The kernel stops at the last member's rows.
        pre_activation[sum(map(len, out)) :].zero_()
    rows = a.shape[1 if ragged_k else 0]
    # The kernel for few rows has the plain epilogue alone, and sums in another order.
    few = alphas is None and betas is None and options.gelu == "none" and not options.batch_invariant
    few = few and isinstance(out, Tensor) and not isinstance(b, list) and few_rows.fits(a, b, group_sizes)
    lines, (a, b) = a.shape[-2], readable(a, b, group_sizes, ragged_k, few)
    bridge.launch(_gemm, a, b, group_sizes, ragged_k, few, rows, lines, bias, out, saved, alphas, betas, *options)
    # Flattening copies where strides cannot express it.
    for whole, flat in copies:
        if flat.data_ptr() != whole.data_ptr():
            whole.copy_(flat.view(whole.shape))


def _flatten(x: Any, last: int) -> Any:
    if isinstance(x, Quantized):
        return restack(x, lambda buffer: buffer.flatten(0, last))
    return None if x is None else x.flatten(0, last)


def readable(a: Tensor | Quantized, b: Any, group_sizes: Tensor | None, ragged_k: bool, few: bool) -> tuple[Any, Any]:
    """Return a and b.mT, both [lines, K] unless blocked, in layouts that the kernel can read together."""
    if ragged_k and group_sizes is not None:
        if isinstance(a, Tensor) and isinstance(b, Tensor):
            return layouts.along(a, -2), layouts.along(b.mT, -2)
        return layouts.blocked(a.mT, group_sizes), layouts.blocked(b, group_sizes)
    if group_sizes is not None:
        a = layouts.by_rows(a)
    if few:
        return layouts.along(a, -1), layouts.along(b.mT, -1)
    members = [member.mT for member in b] if isinstance(b, list) else [b.mT]
    # FP8 operands are copied by a kernel of the sequence, which is quicker at a transpose.
    if not (is_fp8(a) and is_fp8(members[0])):
        a = layouts.along(a, layouts.innermost(a, -1) if group_sizes is None else -1)
        axis = layouts.innermost(members[0], -1)
        members = [layouts.along(member, axis) for member in members]
    return a, members if isinstance(b, list) else members[0]


def as_operand(context: Context, x: Tensor | Quantized, fp8: bool, blocked: bool) -> Operand:
    if isinstance(x, Tensor):
        return operands.plain(bridge.stack(x, 4) if blocked else bridge.array(x))
    if fp8:
        return bridge.operand(context, x)
    values = decoded(context, x)
    data = operands.plain(values.view((1, *values.shape), (0, *values.strides)) if blocked else values).data
    scales = x.scales if leaves_scales(x.format) else x.tensor_scale
    if scales is None:
        return operands.plain(data)
    if blocked:
        runs = bridge.array(scales)
        return operands.outer(data, operands.blocked(values, runs.view(runs.shape[:2], runs.strides[:2]), False).scales)
    return operands.outer(data, bridge.stack(scales))


def _gemm(
    context: Context,
    a: Tensor | Quantized,
    b: Operands,
    group_sizes: Tensor | None,
    ragged_k: bool,
    few: bool,
    rows: int,
    lines: int,
    bias: Tensor | None,
    out: Tensor | list[Tensor],
    pre_activation: Tensor | None,
    alphas: Tensor | None,
    betas: Tensor | None,
    *fields: Any,
) -> None:
    options, members = Options(*fields), b if isinstance(b, list) else [b]
    carriers = [q for q in (a, members[0]) if isinstance(q, Quantized)]
    if group_sizes is None:
        schedule = kernels.dense(lines, rows if a.ndim == 3 else 1)
    elif ragged_k:
        schedule = kernels.ragged_k(bridge.plan(context, group_sizes, rows, *carriers), lines)
    elif isinstance(out, list):
        # Laid out by the members' heights, no group can overrun its member, whatever the sizes say.
        heights = descriptors.upload_sizes(context, [len(member) for member in out])
        expected = [group_sizes, *[q.group_sizes for q in carriers if q.group_sizes is not None]]
        schedule = kernels.ragged_m(groups.plan(context, heights, rows, [*map(bridge.array, expected)]), False)
    else:
        schedule = kernels.ragged_m(bridge.plan(context, group_sizes, rows, *carriers))
    if few:
        assert isinstance(b, Quantized) and isinstance(out, Tensor)
        left = as_operand(context, a, False, False)
        few_rows.multiply(context, left, b, schedule.groups, bias, out, options.alpha, options.beta, options.max_sms)
        return
    fp8, blocked = is_fp8(a) and is_fp8(members[0]), ragged_k and bool(carriers)
    left, *right = [as_operand(context, x, fp8, blocked) for x in (a, *members)]
    kernels.multiply(
        context, schedule, left, right if isinstance(b, list) else right[0],
        [*map(bridge.array, out)] if isinstance(out, list) else bridge.array(out),
        options.fast_accumulation, bridge.optional(bias), alpha=options.alpha, beta=options.beta,
        alphas=bridge.optional(alphas), betas=bridge.optional(betas),
        gelu=options.gelu, pre_activation=bridge.optional(pre_activation), max_sms=options.max_sms,
    )  # fmt: skip
