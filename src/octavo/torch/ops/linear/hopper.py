"""The default recipe's linear layer on the Hopper kernels. `signature` documents each function."""

from collections.abc import Sequence

import torch
from torch import Tensor

from octavo.formats import FP8_BLOCK, FP8_TILE, cdiv
from octavo.hopper import linear, operands
from octavo.hopper.arrays import Context
from octavo.hopper.operands import Operand
from octavo.torch import bridge
from octavo.torch.library import opaque
from octavo.torch.ops.arguments import spread
from octavo.torch.ops.linear.signature import Call, allocate_gradients
from octavo.torch.ops.quantize.reference import allocate_blocked
from octavo.torch.quantized import Quantized


def _allocate_forward(
    x: Tensor, quantized_x: Quantized | None, bias: Tensor | None, dtype: torch.dtype, call: Call
) -> list[Tensor]:
    y = x.new_empty(x.shape[0], call.weight.shape[-2], dtype=dtype)
    return [y] if call.grads[1] is None else [y, *allocate_blocked(x, FP8_TILE, call.group_sizes)]


def _allocate_backward(dy: Tensor, saved: list[Tensor], seed: Tensor | None, split: bool, call: Call) -> list[Tensor]:
    results = allocate_gradients(dy, call)
    return results + allocate_blocked(dy, FP8_BLOCK, call.group_sizes) if split else results


@opaque(_allocate_forward)
def forward(
    x: Tensor, quantized_x: Quantized | None, bias: Tensor | None, dtype: torch.dtype, call: Call
) -> list[Tensor]:
    weight, group_sizes, recipe, _, _ = call
    results = _allocate_forward(x, quantized_x, bias, dtype, call)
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


@opaque(_allocate_backward)
def backward(dy: Tensor, saved: list[Tensor], seed: Tensor | None, split: bool, call: Call) -> list[Tensor]:
    weight, group_sizes, recipe, grads, _ = call
    results = _allocate_backward(dy, saved, seed, split, call)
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
