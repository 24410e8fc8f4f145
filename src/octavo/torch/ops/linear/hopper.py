"""The default recipe's linear layer on the Hopper kernels. `composed` documents each function."""

from collections.abc import Sequence

import torch
from torch import Tensor

from octavo.formats import FP8_BLOCK, FP8_TILE, cdiv
from octavo.hopper import linear, operands
from octavo.hopper.arrays import Context
from octavo.hopper.operands import Operand
from octavo.recipes import Recipe
from octavo.torch import bridge
from octavo.torch.library import Grads, opaque
from octavo.torch.ops.arguments import spread
from octavo.torch.ops.quantize.reference import allocate_blocked
from octavo.torch.quantized import Quantized


def allocate_forward(
    x: Tensor,
    quantized_x: Quantized | None,
    weight: Tensor | Quantized,
    bias: Tensor | None,
    group_sizes: Tensor | None,
    recipe: Recipe,
    dtype: torch.dtype,
    grads: Grads,
    factors: Tensor | None,
) -> list[Tensor]:
    y = x.new_empty(x.shape[0], weight.shape[-2], dtype=dtype)
    return [y] if grads[1] is None else [y, *allocate_blocked(x, FP8_TILE, group_sizes)]


def allocate_backward(
    dy: Tensor,
    saved: list[Tensor],
    weight: Tensor | Quantized,
    group_sizes: Tensor | None,
    recipe: Recipe,
    grads: Grads,
    factors: Tensor | None,
    seed: Tensor | None,
    split: bool,
) -> list[Tensor]:
    shapes = ((dy.shape[0], weight.shape[-1]), weight.shape, weight.shape[:-1])
    results = [dy.new_empty(*shape, dtype=kind) for shape, kind in zip(shapes, grads, strict=True) if kind is not None]
    return results + allocate_blocked(dy, FP8_BLOCK, group_sizes) if split else results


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
    factors: Tensor | None,
) -> list[Tensor]:
    results = allocate_forward(x, quantized_x, weight, bias, group_sizes, recipe, dtype, grads, factors)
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
    factors: Tensor | None,
    seed: Tensor | None,
    split: bool,
) -> list[Tensor]:
    results = allocate_backward(dy, saved, weight, group_sizes, recipe, grads, factors, seed, split)
    tensors = [*spread(results, grads), *(results[-2:] if split else [tensor.contiguous() for tensor in saved])]
    bridge.launch(_backward, dy, weight, group_sizes, recipe.fast_accumulation, split, *tensors)
    return results


def _backward(
    context: Context,
    dy: Tensor,
    weight: Tensor | Quantized,
    group_sizes: Tensor | None,
    fast: bool,
    split: bool,
    *tensors: Tensor,
) -> None:
    (dx, dweight, dbias), columns, tokens = map(bridge.optional, tensors[:3]), tensors[3:], dy.shape[0]
    linear.backward(
        context,
        bridge.array(dy),
        None if split else _columns(columns, tokens, group_sizes),
        None if dx is None else bridge.weight(context, weight, transposed=True),
        None if group_sizes is None else bridge.plan(context, group_sizes, tokens),
        dx,
        dweight,
        dbias,
        fast,
        _columns(columns, tokens, group_sizes, tiled=False) if split else None,
    )


def _columns(saved: Sequence[Tensor], tokens: int, group_sizes: Tensor | None, tiled: bool = True) -> Operand | None:
    if not saved:
        return None
    data, scales = bridge.array(saved[0]), bridge.array(saved[1])
    return operands.blocked(data, scales, tiled, cdiv(tokens) if group_sizes is None else None)
