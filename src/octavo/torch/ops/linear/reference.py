"""The definition of a quantised linear layer, dense or grouped."""

import torch
from torch import Tensor

from octavo.formats import Format
from octavo.recipes import Recipe
from octavo.torch.library import Grads, opaque
from octavo.torch.ops.gemm.products import column_sums, product
from octavo.torch.ops.gemm.reference import broadcast, spoil_if_regrouped
from octavo.torch.ops.quantize.reference import allocate_blocked, emulate, quantize_blocked
from octavo.torch.quantized import Quantized, assemble


def allocate_forward(
    x: Tensor,
    quantized_x: Quantized | None,
    weight: Tensor | Quantized,
    bias: Tensor | None,
    group_sizes: Tensor | None,
    recipe: Recipe,
    dtype: torch.dtype,
    grads: Grads,
) -> list[Tensor]:
    y = x.new_empty(x.shape[0], weight.shape[-2], dtype=dtype)
    return [y] if grads[1] is None else [y, *allocate_blocked(x, recipe.wgrad[1], group_sizes)]


def allocate_backward(
    dy: Tensor,
    saved: list[Tensor],
    weight: Tensor | Quantized,
    group_sizes: Tensor | None,
    recipe: Recipe,
    grads: Grads,
) -> list[Tensor]:
    """Return empty results of `backward`."""
    shapes = ((dy.shape[0], weight.shape[-1]), weight.shape, weight.shape[:-1])
    return [dy.new_empty(*shape, dtype=dtype) for shape, dtype in zip(shapes, grads, strict=True) if dtype is not None]


@opaque(allocate_forward)
def forward(
    x: Tensor,
    quantized_x: Quantized | None,
    weight: Tensor | Quantized,
    bias: Tensor | None,
    group_sizes: Tensor | None,
    recipe: Recipe,
    dtype: torch.dtype,
    grads: Grads,
) -> list[Tensor]:
    """Return [y, *saved]: y [T, N] in `dtype`, contiguous and no view, then what this backend's `backward` wants.

    x is [T, K]. Weight and bias are [N, K] and [N], or with `group_sizes` [E, N, K] and [E, N]. `quantized_x`, scaled
    by token, stands in for x in this product only; a `Quantized` weight is tiled. `grads` is for (x, weight, bias).
    Every tensor may have any strides, and any size may be zero.
    """
    rows = operand(x if quantized_x is None else quantized_x, recipe.fprop[0], -1, group_sizes)
    y = product(rows, operand(weight, recipe.fprop[1]).mT, group_sizes, recipe.batch_invariant)
    if bias is not None:
        y += broadcast(bias, group_sizes, y)
    if group_sizes is not None:
        y = spoil_if_regrouped(y, group_sizes, len(x), quantized_x)
    saved = [] if grads[1] is None else quantize_blocked(x, recipe.wgrad[1], _or_one_group(group_sizes, x))
    return [rounded(y, dtype), *saved]


@opaque(allocate_backward)
def backward(
    dy: Tensor,
    saved: list[Tensor],
    weight: Tensor | Quantized,
    group_sizes: Tensor | None,
    recipe: Recipe,
    grads: Grads,
) -> list[Tensor]:
    """Return those of (dx, dweight, dbias) that have a dtype in `grads`, contiguous and in that dtype."""
    dx_dtype, dweight_dtype, dbias_dtype = grads
    results = []
    if dx_dtype is not None:
        left, right = emulate(dy, recipe.dgrad[0], -1, group_sizes), operand(weight, recipe.dgrad[1], -2)
        results.append(rounded(product(left, right, group_sizes, recipe.batch_invariant), dx_dtype))
    if dweight_dtype is not None:
        sizes = _or_one_group(group_sizes, dy)
        data, scales, *outer = saved
        x = assemble(data, scales, sizes, None, recipe.wgrad[1], -2, torch.float32, len(dy), False, *outer).dequantize()
        left = emulate(dy, recipe.wgrad[0], -2, group_sizes)
        results.append(rounded(product(left.mT, x, group_sizes), dweight_dtype))
    if dbias_dtype is not None:
        results.append(rounded(column_sums(dy, group_sizes), dbias_dtype))
    return results


def operand(x: Tensor | Quantized, format: Format, axis: int = -1, group_sizes: Tensor | None = None) -> Tensor:
    """Return the fp32 values that a GEMM multiplies: a ready copy's own, or those of x quantised."""
    return x.dequantize(torch.float32) if isinstance(x, Quantized) else emulate(x, format, axis, group_sizes)


def rounded(x: Tensor, dtype: torch.dtype) -> Tensor:
    """Return x in a new contiguous tensor. Autograd would forbid in-place changes to an output that is a view."""
    return x.new_empty(x.shape, dtype=dtype).copy_(x)


def _or_one_group(group_sizes: Tensor | None, x: Tensor) -> Tensor:
    return x.new_full((1,), len(x), dtype=torch.int64) if group_sizes is None else group_sizes
