"""The GEMMs on the Hopper kernels. `reference` documents the function."""

import torch
from torch import Tensor

from octavo.formats import BLOCK, FP8_BLOCK
from octavo.hopper import gemm as kernels
from octavo.hopper.arrays import Context
from octavo.torch import backends, bridge, groups
from octavo.torch.library import Operands
from octavo.torch.ops.gemm.reference import Options, gemm_op
from octavo.torch.quantized import Quantized, assemble, restack


def refusal(
    a: Tensor | Quantized,
    b: Operands,
    group_sizes: Tensor | None,
    bias: Tensor | None,
    out: Tensor | list[Tensor],
    pre_activation: Tensor | None,
    gelu_input: Tensor | None,
    alphas: Tensor | None,
    betas: Tensor | None,
    options: Options,
) -> str | None:
    if isinstance(b, list) or isinstance(out, list):
        return "the Hopper kernels take no lists"
    if not isinstance(a, Quantized) or not isinstance(b, Quantized):
        return "the Hopper kernels multiply only quantised operands"
    if options.gelu != "none" or options.max_sms is not None or alphas is not None or betas is not None:
        return "the Hopper kernels have no GELU, limit on SMs, or alpha and beta for each group"
    return backends.unserved(None, backends.foreign(a, b))


@gemm_op
def gemm(
    a: Tensor | Quantized,
    b: Operands,
    group_sizes: Tensor | None,
    bias: Tensor | None,
    out: Tensor | list[Tensor],
    pre_activation: Tensor | None,
    gelu_input: Tensor | None,
    alphas: Tensor | None,
    betas: Tensor | None,
    options: Options,
) -> None:
    assert isinstance(a, Quantized) and isinstance(b, Quantized) and isinstance(out, Tensor)
    target = out
    if group_sizes is not None:
        a, b = (_contiguous(a), _contiguous(b)) if b.ndim == 2 else (_by_rows(a), b)
    elif a.ndim > 2:
        # Rows with scales of their own, times one matrix, are one tall GEMM. Anything else is one stack.
        last = a.ndim - (2 if b.ndim == 2 and not a.format.tiled else 3)
        a, target = restack(a, lambda buffer: buffer.flatten(0, last)), out.flatten(0, last)
        b = b if b.ndim == 2 else restack(b, lambda buffer: buffer.flatten(0, last))
    bridge.launch(_gemm, target, a, b, group_sizes, bias, options.alpha, options.beta, options.fast_accumulation)
    # Flattening copies where strides cannot express it.
    if target.data_ptr() != out.data_ptr():
        out.copy_(target.view(out.shape))


def _gemm(
    context: Context,
    out: Tensor,
    a: Quantized,
    b: Quantized,
    group_sizes: Tensor | None,
    bias: Tensor | None,
    alpha: float,
    beta: float,
    fast: bool,
) -> None:
    if group_sizes is None:
        schedule = kernels.dense(out.shape[-2], len(out) if out.ndim == 3 else 1)
    elif b.ndim == 2:
        schedule = kernels.ragged_k(bridge.plan(context, group_sizes, a.shape[1], a, b), a.shape[0])
    else:
        schedule = kernels.ragged_m(bridge.plan(context, group_sizes, a.shape[0], a, b))
    left, right, added = bridge.operand(context, a), bridge.operand(context, b.mT), bridge.optional(bias)
    kernels.multiply(context, schedule, left, right, bridge.array(out), fast, added, alpha=alpha, beta=beta)


def _contiguous(q: Quantized) -> Quantized:
    return assemble(q.data.contiguous(), q.scales, q.group_sizes, None, q.format, q.axis, q.dtype, q.rows)


def _by_rows(q: Quantized) -> Quantized:
    """Return grouped tiles, which are laid out for a weight gradient, as the same values in 1x128 blocks."""
    if q.rows is None or q.group_sizes is None:
        return q
    blocks = groups.blocks(q.group_sizes, q.rows)
    data = blocks.scatter(q.data.view(torch.uint8).mT).view(q.data.dtype)
    scales = blocks.scatter(q.scales[:, None].expand(-1, BLOCK, -1))
    return assemble(data, scales, q.group_sizes, None, FP8_BLOCK, -1, q.dtype)
