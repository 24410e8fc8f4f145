"""The linear layer on the Hopper kernels. `reference` documents each function."""

from collections.abc import Sequence

import torch
from torch import Tensor

from octavo.formats import cdiv
from octavo.hopper import linear, operands
from octavo.hopper.arrays import Context
from octavo.hopper.operands import Operand
from octavo.recipes import Recipe
from octavo.torch import bridge
from octavo.torch.library import Grads, opaque
from octavo.torch.ops.arguments import spread
from octavo.torch.ops.linear.reference import allocate_backward, allocate_forward
from octavo.torch.quantized import Quantized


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
    results = allocate_forward(x, quantized_x, weight, bias, group_sizes, recipe, dtype, grads)
    bridge.launch(_forward, x, quantized_x, weight, bias, group_sizes, recipe.fast_accumulation, *results)
    return results


def _forward(
    context: Context,
    x: Tensor,
    quantized_x: Quantized | None,
    weight: Tensor | Quantized,
    bias: Tensor | None,
    group_sizes: Tensor | None,
    fast: bool,
    y: Tensor,
    *saved: Tensor,
) -> None:
    tokens = x.shape[0]
    linear.forward(
        context,
        bridge.array(x),
        None if quantized_x is None else bridge.operand(context, quantized_x),
        bridge.weight(context, weight),
        bridge.optional(bias),
        None if group_sizes is None else bridge.plan(context, group_sizes, tokens, quantized_x),
        bridge.array(y),
        _columns(saved, tokens, group_sizes),
        fast,
    )


@opaque(allocate_backward)
def backward(
    dy: Tensor,
    saved: list[Tensor],
    weight: Tensor | Quantized,
    group_sizes: Tensor | None,
    recipe: Recipe,
    grads: Grads,
) -> list[Tensor]:
    results = allocate_backward(dy, saved, weight, group_sizes, recipe, grads)
    tensors = [*spread(results, grads), *[tensor.contiguous() for tensor in saved]]
    bridge.launch(_backward, dy, weight, group_sizes, recipe.fast_accumulation, *tensors)
    return results


def _backward(
    context: Context, dy: Tensor, weight: Tensor | Quantized, group_sizes: Tensor | None, fast: bool, *tensors: Tensor
) -> None:
    (dx, dweight, dbias), saved, tokens = map(bridge.optional, tensors[:3]), tensors[3:], dy.shape[0]
    linear.backward(
        context,
        bridge.array(dy),
        _columns(saved, tokens, group_sizes),
        None if dx is None else bridge.weight(context, weight, transposed=True),
        None if group_sizes is None else bridge.plan(context, group_sizes, tokens),
        dx,
        dweight,
        dbias,
        fast,
    )


def _columns(saved: Sequence[Tensor], tokens: int, group_sizes: Tensor | None) -> Operand | None:
    if not saved:
        return None
    data, scales = bridge.array(saved[0]), bridge.array(saved[1])
    return operands.blocked(data, scales, True, cdiv(tokens) if group_sizes is None else None)
