"""Gated experts with outer scales or none, on the Hopper kernels. `reference` documents each function.

The result is that of `unfused`. What forward saves is h, then what is kept of each projection.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from octavo.hopper import maxima, outer_experts
from octavo.hopper.arrays import Array, Context
from octavo.hopper.experts import Gradients
from octavo.hopper.outer_experts import Columns, Projection
from octavo.recipes import Recipe
from octavo.torch import bridge
from octavo.torch.library import Grads, opaque
from octavo.torch.ops.activation.reference import parse
from octavo.torch.ops.arguments import spread
from octavo.torch.ops.gemm import layouts
from octavo.torch.ops.linear import hopper_outer as linear
from octavo.torch.ops.moe import reference
from octavo.torch.ops.moe.hopper import route
from octavo.torch.ops.quantize.reference import allocate_blocked
from octavo.torch.quantized import Quantized


def takes(gate_up: Tensor | Quantized, down: Tensor | Quantized, recipe: Recipe, dtype: torch.dtype) -> bool:
    """Whether rows are 16-bit and whole vectors, and any ready weight is one that the recipe's GEMMs take."""
    if dtype == torch.float32 or down.shape[1] % 8 or down.shape[2] % 8 or gate_up.ndim != 3:
        return False
    if recipe.fprop is None:
        return isinstance(gate_up, Tensor) and isinstance(down, Tensor)
    return linear.takes(gate_up, recipe) and linear.takes(down, recipe)


def _allocate_columns(like: Tensor, shape: tuple[int, int], experts: int, recipe: Recipe, side: int) -> list[Tensor]:
    """Return the buffers of a weight gradient's operand: dy on side 0, x on side 1."""
    if recipe.wgrad is None:
        return [like.new_empty(shape)]
    sizes = like.new_empty(experts, device="meta")
    return allocate_blocked(like.new_empty(()).expand(shape), recipe.wgrad[side], sizes)


def _kept_counts(weights: Sequence[Tensor | Quantized], recipe: Recipe, grads: Grads) -> list[tuple[int, int]]:
    """Return, for each projection, how many buffers hold its input, and how many its weight's maxima."""
    surveyed = recipe.fprop is not None and recipe.delayed is None
    return [
        ((trained is not None) * (1 + (recipe.wgrad is not None)), int(needed and surveyed and isinstance(w, Tensor)))
        for w, trained, needed in zip(weights, grads[2:4], (grads[0] is not None, any(grads)), strict=True)
    ]


def _kept(saved: list[Tensor], weights: Sequence[Tensor | Quantized], recipe: Recipe, grads: Grads) -> list[Any]:
    first, second = map(sum, _kept_counts(weights, recipe, grads))
    return [saved[1 : 1 + first], saved[1 + first : 1 + first + second]]


def _allocate_forward(
    x: Tensor,
    quantized_x: Quantized | None,
    expert_ids: Tensor | None,
    group_sizes: Tensor | None,
    weights: Tensor | None,
    gate_up: Tensor | Quantized,
    down: Tensor | Quantized,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
    recipe: Recipe,
    dtype: torch.dtype,
    grads: Grads,
    factors: Tensor | None,
) -> list[Tensor]:
    y = x.new_empty(x.shape, dtype=dtype)
    if not any(grads):
        return [y]
    rows, experts = x.shape[0] if expert_ids is None else expert_ids.numel(), down.shape[0]
    results = [y, y.new_empty(rows, gate_up.shape[1])]
    for weight, (columns, surveyed) in zip((gate_up, down), _kept_counts((gate_up, down), recipe, grads), strict=True):
        results += _allocate_columns(y, (rows, weight.shape[2]), experts, recipe, 1) if columns else []
        results += [linear.allocate_maxima(weight, recipe)] if surveyed else []
    return results if factors is None else [*results, factors.new_empty(2, 2, experts)]


@opaque(_allocate_forward)
def forward(
    x: Tensor,
    quantized_x: Quantized | None,
    expert_ids: Tensor | None,
    group_sizes: Tensor | None,
    weights: Tensor | None,
    gate_up: Tensor | Quantized,
    down: Tensor | Quantized,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: str,
    recipe: Recipe,
    dtype: torch.dtype,
    grads: Grads,
    factors: Tensor | None,
) -> list[Tensor]:
    routing, biases = [expert_ids, group_sizes, weights], [gate_up_bias, down_bias]
    y, *saved = results = _allocate_forward(
        x, None, expert_ids, group_sizes, weights, gate_up, down, None, None, activation, recipe, dtype, grads, factors
    )
    h, amaxes = saved[0] if saved else None, saved[-1] if saved and factors is not None else None
    layers = _readable(gate_up, down, recipe, dtype), biases, _kept(saved, (gate_up, down), recipe, grads)
    x = x.to(dtype) if recipe.fprop is None else x
    bridge.launch(_forward, x, routing, *layers, activation, recipe.key, factors, amaxes, y, h)
    return results


def _forward(
    context: Context,
    x: Tensor,
    routing: list[Any],
    weights: list[Any],
    biases: list[Tensor | None],
    kept: list[list[Tensor]],
    activation: str,
    key: str,
    factors: Tensor | None,
    amaxes: Tensor | None,
    y: Tensor,
    h: Tensor | None,
) -> None:
    found = None if amaxes is None else maxima.clear(context, bridge.array(amaxes))
    recorded = [(found and found.at(i).at(0), found and found.at(i).at(1), None) for i in range(2)]
    (experts, width, _), out = weights[0].shape, bridge.array(y)
    rows = route(context, routing[0], routing[1], routing[2], len(x), experts)
    gate_up, down = [
        _projection(key, bridge.weight(context, weights[i]), biases[i], kept[i], factors, i, recorded[i])
        for i in range(2)
    ]
    pre_activation = bridge.optional(h) or context.empty((rows.groups.rows, width), out.dtype)
    fast = linear.recipe_of(key).fast_accumulation
    outer_experts.forward(context, rows, bridge.array(x), gate_up, down, out, pre_activation, fast, parse(activation))


def _allocate_backward(
    dy: Tensor,
    saved: list[Tensor],
    expert_ids: Tensor | None,
    group_sizes: Tensor | None,
    weights: Tensor | None,
    gate_up: Tensor | Quantized,
    down: Tensor | Quantized,
    down_bias: Tensor | None,
    activation: str,
    recipe: Recipe,
    grads: Grads,
    factors: Tensor | None,
    split: bool,
) -> list[Tensor]:
    routing, returned = (expert_ids, group_sizes, weights), reference.returned(grads, split)
    results = reference.allocate_backward(
        dy, saved, *routing, gate_up, down, down_bias, activation, recipe, returned, None, False
    )
    for weight, dtype in zip((gate_up, down), grads[2:4], strict=True):
        if split and dtype is not None:
            results += _allocate_columns(saved[0], (saved[0].shape[0], weight.shape[1]), down.shape[0], recipe, 0)
    return results if factors is None else [*results, factors.new_empty(2, down.shape[0])]


def backward(*arguments: Any) -> list[Tensor]:
    """`_gradients`, and with `split` the operands that forward kept, which a custom op could return only as copies."""
    _, saved, _, _, _, gate_up, down, _, _, recipe, grads, _, split = arguments
    results = _gradients(*arguments)
    if split:
        place = sum([dtype is not None for dtype in reference.returned(grads, split)])
        counts = _kept_counts((gate_up, down), recipe, grads)
        for buffers, (count, _) in zip(_kept(saved, (gate_up, down), recipe, grads), counts, strict=True):
            results[place + count : place + count] = buffers[:count]
            place += 2 * count
    return results


@opaque(_allocate_backward)
def _gradients(
    dy: Tensor,
    saved: list[Tensor],
    expert_ids: Tensor | None,
    group_sizes: Tensor | None,
    weights: Tensor | None,
    gate_up: Tensor | Quantized,
    down: Tensor | Quantized,
    down_bias: Tensor | None,
    activation: str,
    recipe: Recipe,
    grads: Grads,
    factors: Tensor | None,
    split: bool,
) -> list[Tensor]:
    routing, saved = [expert_ids, group_sizes, weights], [tensor.contiguous() for tensor in saved]
    results = _allocate_backward(
        dy, saved, expert_ids, group_sizes, weights, gate_up, down, down_bias, activation, recipe, grads, factors, split
    )
    remaining = iter(results)
    gradients = spread(remaining, reference.returned(grads, split))
    columns = [[next(remaining) for _ in range(split * n)] for n, _ in _kept_counts((gate_up, down), recipe, grads)]
    layers = _readable(gate_up, down, recipe, dy.dtype), down_bias, _kept(saved, (gate_up, down), recipe, grads)
    bridge.launch(
        _backward,
        dy,
        routing,
        *layers,
        activation,
        recipe.key,
        factors,
        next(remaining, None),
        saved[0],
        gradients,
        columns,
    )
    return results


def _backward(
    context: Context,
    dy: Tensor,
    routing: list[Any],
    weights: list[Any],
    down_bias: Tensor | None,
    kept: list[list[Tensor]],
    activation: str,
    key: str,
    factors: Tensor | None,
    amaxes: Tensor | None,
    h: Tensor,
    gradients: list[Tensor | None],
    columns: list[list[Tensor]],
) -> None:
    found = None if amaxes is None else maxima.clear(context, bridge.array(amaxes))
    operands = [bridge.weight(context, w, transposed=isinstance(w, Quantized)) for w in weights]
    gate_up, down = [
        _projection(key, operands[i], bias, kept[i], factors, i, (None, None, found and found.at(i)))
        for i, bias in enumerate((None, down_bias))
    ]
    outer_experts.backward(
        context,
        route(context, routing[0], routing[1], routing[2], len(dy), weights[0].shape[0]),
        bridge.array(dy),
        bridge.array(h),
        gate_up,
        down,
        Gradients(*map(bridge.optional, gradients)),
        linear.recipe_of(key).fast_accumulation,
        _buffers(key, columns[0])[0],
        _buffers(key, columns[1])[0],
        parse(activation),
    )


def _readable(gate_up: Tensor | Quantized, down: Tensor | Quantized, recipe: Recipe, dtype: torch.dtype) -> list[Any]:
    """Return the weights, which the GEMM reads where they lie if they are not to be quantised."""
    if recipe.fprop is not None:
        return [gate_up, down]
    cast = [w.to(dtype) for w in (gate_up, down) if isinstance(w, Tensor)]
    return [layouts.along(w, layouts.innermost(w, -1)) for w in cast]


def _buffers(key: str, buffers: list[Tensor]) -> tuple[Columns, Array | None]:
    if linear.recipe_of(key).wgrad is None:
        return bridge.array(buffers[0]) if buffers else None, None
    return linear.kept(buffers)


def _projection(
    key: str,
    weight: Any,
    bias: Tensor | None,
    kept: list[Tensor],
    factors: Tensor | None,
    index: int,
    amaxes: Sequence[Array | None],
) -> Projection:
    given = None if factors is None else bridge.array(factors).at(index)
    rules = None if linear.recipe_of(key).fprop is None else linear.rules(key, given, amaxes)
    return Projection(rules, weight, bridge.optional(bias), *_buffers(key, kept))
