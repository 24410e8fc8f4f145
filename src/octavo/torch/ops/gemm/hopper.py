"""The GEMMs on the Hopper kernels. `reference` documents the function."""

import torch
from torch import Tensor

from octavo.formats import BLOCK, FP8_BLOCK
from octavo.hopper import gemm as kernels
from octavo.torch import bridge, groups
from octavo.torch.library import opaque
from octavo.torch.quantized import Quantized, assemble, restack


@opaque(lambda *_: None, mutates="out")
def gemm(
    a: Quantized,
    b: Quantized,
    group_sizes: Tensor | None,
    bias: Tensor | None,
    out: Tensor,
    alpha: float,
    beta: float,
    fast_accumulation: bool,
) -> None:
    context = bridge.context(out)
    target = out
    if group_sizes is None:
        if a.ndim > 2 and b.ndim == 2 and not a.format.tiled:
            a, target = restack(a, lambda buffer: buffer.flatten(0, -2)), out.flatten(0, -2)
        elif a.ndim > 3:
            target = out.flatten(0, -3)
        schedule = kernels.dense(target.shape[-2], len(target) if target.ndim == 3 else 1)
    elif b.ndim == 2:
        schedule = kernels.ragged_k(bridge.plan(context, group_sizes, a.shape[1], a, b), a.shape[0])
    else:
        schedule = kernels.ragged_m(bridge.plan(context, group_sizes, a.shape[0], a, b))
        a = _by_rows(a)
    left, right = bridge.operand(context, a), bridge.operand(context, b.mT)
    result, added = bridge.array(target), bridge.optional(bias)
    kernels.multiply(context, schedule, left, right, result, fast_accumulation, added, alpha=alpha, beta=beta)
    # Flattening copies where strides cannot express it.
    if result.pointer != out.data_ptr():
        out.copy_(target.view(out.shape))


def _by_rows(q: Quantized) -> Quantized:
    """Return grouped tiles, which are laid out for a weight gradient, as the same values in 1x128 blocks."""
    if q.rows is None or q.group_sizes is None:
        return q
    blocks = groups.blocks(q.group_sizes, q.rows)
    data = blocks.scatter(q.data.view(torch.uint8).mT).view(q.data.dtype)
    scales = blocks.scatter(q.scales[:, None].expand(-1, BLOCK, -1))
    return assemble(data, scales, None, None, FP8_BLOCK, -1, q.dtype)
