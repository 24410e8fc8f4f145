"""Gated experts on the Hopper kernels. `signature` documents each function."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octavo.formats import BLOCK, cdiv
from octavo.hopper import experts, groups, operands
from octavo.hopper.arrays import Array, Context
from octavo.hopper.groups import Routing
from octavo.hopper.operands import Operand
from octavo.torch import bridge
from octavo.torch.library import opaque
from octavo.torch.ops.activation.reference import parse
from octavo.torch.ops.arguments import spread
from octavo.torch.ops.moe.signature import Call, allocate_backward, returned, row_count
from octavo.torch.quantized import Quantized, restack


def _allocate_forward(
    x: Tensor, quantized_x: Quantized | None, gate_up_bias: Tensor | None, dtype: torch.dtype, call: Call
) -> list[Tensor]:
    """Return y; then h, with each half padded, if any gradient is needed; then x in FP8, if that of gate_up is."""
    tokens, hidden = x.shape
    results = [x.new_empty(x.shape, dtype=dtype)]
    if any(call.grads):
        results.append(x.new_empty((row_count(x, call), 2 * cdiv(call.down.shape[2]) * BLOCK), dtype=dtype))
    if call.grads[2] is not None:
        results.append(x.new_empty((tokens, cdiv(hidden) * BLOCK), dtype=torch.float8_e4m3fn))
        results.append(x.new_empty((cdiv(hidden), tokens), dtype=torch.float32))
    return results


@opaque(_allocate_forward)
def forward(
    x: Tensor, quantized_x: Quantized | None, gate_up_bias: Tensor | None, dtype: torch.dtype, call: Call
) -> list[Tensor]:
    results = _allocate_forward(x, quantized_x, gate_up_bias, dtype, call)
    bridge.launch(_forward, x, quantized_x, gate_up_bias, *_arguments(call), *results)
    return results


def _arguments(call: Call) -> tuple[Any, ...]:
    """Return what both launch sequences take of `call`."""
    *routing, gate_up, down, down_bias, activation, recipe, _, _ = call
    return routing, _stacked(gate_up), down, down_bias, activation, recipe.fast_accumulation


def _forward(
    context: Context,
    x: Tensor,
    quantized_x: Quantized | None,
    gate_up_bias: Tensor | None,
    routing: list[Any],
    gate_up: Tensor | Quantized,
    down: Tensor | Quantized,
    down_bias: Tensor | None,
    activation: str,
    fast: bool,
    y: Tensor,
    *saved: Tensor,
) -> None:
    experts.forward(
        context,
        route(context, routing, x.shape[0], down.shape[0], quantized_x),
        bridge.array(x if quantized_x is None else quantized_x.data),
        None if quantized_x is None else bridge.array(quantized_x.scales),
        bridge.operand(context, gate_up) if isinstance(gate_up, Quantized) else _halves(gate_up),
        bridge.weight(context, down),
        bridge.optional(gate_up_bias),
        bridge.optional(down_bias),
        bridge.array(y),
        bridge.array(saved[0]) if saved else None,
        _saved_x(saved, x.shape[1]),
        fast,
        parse(activation),
    )


@opaque(allocate_backward)
def backward(dy: Tensor, saved: list[Tensor], split: bool, call: Call) -> list[Tensor]:
    results, grads = allocate_backward(dy, saved, split, call), call.grads
    # A weight's gradient is split into four buffers.
    wanted = (*returned(grads, split), *[grads[2]] * 4, *[grads[3]] * 4) if split else grads
    tensors = [*spread(results, wanted), *[tensor.contiguous() for tensor in saved]]
    bridge.launch(_backward, dy, *_arguments(call), split, *tensors)
    return results


def _backward(
    context: Context,
    dy: Tensor,
    routing: list[Any],
    gate_up: Tensor | Quantized,
    down: Tensor | Quantized,
    down_bias: Tensor | None,
    activation: str,
    fast: bool,
    split: bool,
    *tensors: Tensor,
) -> None:
    out, saved = experts.Gradients(*map(bridge.optional, tensors[:6])), tensors[14 if split else 6 :]
    experts.backward(
        context,
        # Sorting again takes microseconds, and spares backward from sharing a tile counter with forward.
        route(context, routing, dy.shape[0], down.shape[0]),
        bridge.array(dy),
        bridge.array(saved[0]),
        _saved_x(saved, dy.shape[1]),
        None if out.x is None else _transposed_halves(context, gate_up),
        bridge.weight(context, down, transposed=True),
        bridge.optional(down_bias),
        out,
        fast,
        _operands(tensors[6:10]) if split else None,
        _operands(tensors[10:14]) if split else None,
        parse(activation),
    )


def _operands(buffers: Sequence[Tensor]) -> tuple[Operand, Operand] | None:
    if buffers[0] is None:
        return None
    dy, dy_scales, x, x_scales = map(bridge.array, buffers)
    return operands.blocked(dy, dy_scales, False), operands.blocked(x, x_scales, True)


def route(
    context: Context, routing: list[Any], tokens: int, count: int, quantized_x: Quantized | None = None
) -> Routing:
    """Lay out the rows of `count` experts. `routing` is the first three fields of a `Call`."""
    expert_ids, group_sizes, weights = routing
    if group_sizes is not None:
        return Routing(bridge.plan(context, group_sizes, tokens, quantized_x), bridge.optional(weights))
    return groups.sort(context, bridge.array(expert_ids), bridge.array(weights), count)


def _halves(gate_up: Tensor) -> Array:
    if gate_up.ndim == 4:
        return bridge.array(gate_up)
    return experts.halves(bridge.array(gate_up))


def _transposed_halves(context: Context, gate_up: Tensor | Quantized) -> Array | Operand:
    return bridge.operand(context, gate_up.mT, blocked=True) if isinstance(gate_up, Quantized) else _halves(gate_up).mT


def _stacked(gate_up: Tensor | Quantized) -> Tensor | Quantized:
    """Return tiles [E, 2, I, H] as [2E, I, H], with scales that backward can read across both halves as one."""
    if not isinstance(gate_up, Quantized):
        return gate_up
    q = restack(gate_up, lambda buffer: buffer.flatten(0, 1))
    q.scales = q.scales.contiguous()
    return q


def _saved_x(saved: Sequence[Tensor], hidden: int) -> Operand | None:
    if len(saved) < 3:
        return None
    data = bridge.stack(saved[1])
    return Operand(data.view((*data.shape[:2], hidden), data.strides), bridge.stack(saved[2]).mT, False)
