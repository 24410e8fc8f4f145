"""The public mixture-of-experts functions and their gradient."""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from octavo.formats import BLOCK
from octavo.recipes import Recipe
from octavo.torch import backends, checks
from octavo.torch.ops import arguments
from octavo.torch.ops.moe import hopper, reference, routing, unfused
from octavo.torch.quantized import Quantized, put_together, restack, take_apart

_BACKENDS = {"hopper": hopper, "reference": reference}

Activation = str | Callable[[Tensor], Tensor]


def moe(
    x: Tensor,
    expert_ids: Tensor,
    expert_weights: Tensor,
    gate_up: Tensor | Quantized,
    down: Tensor | Quantized,
    *,
    activation: Activation = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    recipe: str | Recipe | None = "fp8_block",
    quantized_x: Quantized | None = None,
    quantized_gate_up: Quantized | None = None,
    quantized_down: Quantized | None = None,
) -> Tensor:
    """Send each token through its k experts, and return the weighted sum of their outputs, [T, H].

    Args:
        x: [T, H].
        expert_ids: [T, k], int32 or int64. An id outside [0, E) adds nothing.
        expert_weights: [T, k].
        gate_up: [E, 2I, H], gate half first. A `Quantized` is frozen, and may also be [E, 2, I, H].
        down: [E, H, I]. A `Quantized` is frozen.
        activation: "swiglu", or a callable from [rows, 2I] to [rows, I], which runs unfused.
        gate_up_bias: [E, 2I].
        down_bias: [E, H].
        quantized_x, quantized_gate_up, quantized_down: ready copies, scaled by token for x and tiled for the weights.
            Gradients go to the ordinary tensors.
    """
    checks.tensor("x", x)
    checks.dimensions("x", x.shape, "[T, H]", 2, 2)
    checks.tensor("expert_ids", expert_ids, checks.INTEGERS)
    checks.dimensions("expert_ids", expert_ids.shape, "[T, k]", 2, 2)
    slots = (x.shape[0], expert_ids.shape[1])
    checks.like("expert_ids", expert_ids, slots, x.device)
    checks.at_most("top-k, the width of expert_ids,", slots[1], checks.MAX_TOP_K)
    checks.at_most("the number of elements of expert_ids", slots[0] * slots[1], checks.MAX_DIMENSION)
    checks.tensor("expert_weights", expert_weights)
    checks.like("expert_weights", expert_weights, slots, x.device)
    ready = (quantized_x, quantized_gate_up, quantized_down)
    return _experts(
        x, expert_ids, None, expert_weights, gate_up, down, gate_up_bias, down_bias, activation, recipe, ready
    )


def grouped_mlp(
    x: Tensor,
    group_sizes: Tensor,
    gate_up: Tensor | Quantized,
    down: Tensor | Quantized,
    *,
    row_weights: Tensor | None = None,
    activation: Activation = "swiglu",
    gate_up_bias: Tensor | None = None,
    down_bias: Tensor | None = None,
    recipe: str | Recipe | None = "fp8_block",
    quantized_x: Quantized | None = None,
    quantized_gate_up: Quantized | None = None,
    quantized_down: Quantized | None = None,
) -> Tensor:
    """`moe` for rows x [T, H] that are in expert order already, with optional `row_weights` [T].

    `group_sizes` [E] stays on the device. Rows past the last group are never read, and are zero in y and gradients.
    """
    checks.tensor("x", x)
    checks.dimensions("x", x.shape, "[T, H]", 2, 2)
    checks.tensor("group_sizes", group_sizes, checks.INTEGERS)
    checks.optional("row_weights", row_weights, (x.shape[0],), x.device)
    ready = (quantized_x, quantized_gate_up, quantized_down)
    return _experts(
        x, None, group_sizes, row_weights, gate_up, down, gate_up_bias, down_bias, activation, recipe, ready
    )


def check_activation(activation: Activation) -> None:
    if not callable(activation) and activation != "swiglu":
        error = ValueError if isinstance(activation, str) else TypeError
        raise error(f"activation must be 'swiglu' or a callable, got {activation!r}")


def _experts(
    x: Tensor,
    ids: Tensor | None,
    sizes: Tensor | None,
    weights: Tensor | None,
    gate_up: Tensor | Quantized,
    down: Tensor | Quantized,
    gate_up_bias: Tensor | None,
    down_bias: Tensor | None,
    activation: Activation,
    recipe: str | Recipe | None,
    ready: tuple[Quantized | None, ...],
) -> Tensor:
    recipe = None if recipe is None else Recipe.named(recipe)
    check_activation(activation)
    qx = ready[0]
    first = arguments.weight("gate_up", gate_up, ready[1], recipe)
    second = arguments.weight("down", down, ready[2], recipe)
    checks.dimensions("down", down.shape, "[E, H, I]", 3, 3)
    (tokens, hidden), (experts, _, width), device = x.shape, down.shape, x.device
    checks.at_most("the number of experts", experts, checks.MAX_GROUPS)
    checks.at_most("gate_up's width 2I", 2 * width, checks.MAX_DIMENSION)
    for name, w in (("down", down), ("quantized_down", ready[2])):
        if w is not None:
            checks.like(name, w, (experts, hidden, width), device)
    for name, w in (("gate_up", gate_up), ("quantized_gate_up", ready[1])):
        if w is not None:
            split = isinstance(w, Quantized) and w.ndim == 4
            checks.like(name, w, (experts, 2, width, hidden) if split else (experts, 2 * width, hidden), device)
    checks.optional("gate_up_bias", gate_up_bias, (experts, 2 * width), device)
    checks.optional("down_bias", down_bias, (experts, hidden), device)
    if qx is not None:
        arguments.ready_x(qx, x, recipe, sizes is not None)
    if sizes is not None:
        sizes = arguments.sizes(sizes, experts, tokens, device, qx)

    dtype = arguments.output_dtype(x)
    w1, w2 = (None if isinstance(w, Quantized) else w for w in (gate_up, down))
    q1, q2 = (w if isinstance(w, Quantized) else None for w in (first, second))
    # A tile that straddles the gate and up halves cannot be split without changing its values' scales.
    straddles = q1 is not None and q1.ndim == 3 and width % BLOCK != 0
    if recipe is None or not recipe.fused or callable(activation) or straddles or backends.foreign(qx, q1, q2):
        order = routing.order(ids, sizes, tokens, experts)
        function = activation if callable(activation) else unfused.swiglu
        layers = (w1, q1, gate_up_bias), (w2, q2, down_bias)
        return unfused.experts(x, qx, order, weights, *layers, function, recipe, dtype)

    if q1 is not None and q1.ndim == 3:
        first = q1 = restack(q1, lambda buffer: buffer.unflatten(1, (2, buffer.shape[1] // 2)))
    backend = backends.choose(device, checks.any_empty(x, ids, down), backends.unserved(recipe.formats_key))
    grads = arguments.grads(x, weights, w1, w2, gate_up_bias, down_bias)
    y: Tensor
    if grads is None:
        forward = _BACKENDS[backend].forward
        y = forward(x, qx, ids, sizes, weights, first, second, gate_up_bias, down_bias, recipe, dtype, (None,) * 6)[0]
    else:
        options = (qx, q1, q2, backend, recipe, dtype, grads)
        y = _Experts.apply(x, weights, w1, w2, gate_up_bias, down_bias, ids, sizes, options)
    return y


class _Experts(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weights: Any,
        gate_up: Any,
        down: Any,
        gate_up_bias: Any,
        down_bias: Any,
        ids: Any,
        sizes: Any,
        options: tuple[Any, ...],
    ) -> Any:
        qx, ready_gate_up, ready_down, backend, recipe, dtype, grads = options
        gate_up = gate_up if ready_gate_up is None else ready_gate_up
        down = down if ready_down is None else ready_down
        y, *saved = _BACKENDS[backend].forward(
            x, qx, ids, sizes, weights, gate_up, down, gate_up_bias, down_bias, recipe, dtype, grads
        )
        (first, first_rest), (second, second_rest) = take_apart(gate_up), take_apart(down)
        ctx.save_for_backward(*first, *second, ids, sizes, weights, down_bias, *saved)
        ctx.options = first_rest, second_rest, backend, recipe, grads
        return y

    @staticmethod
    @arguments.first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        first_rest, second_rest, backend, recipe, grads = ctx.options
        tensors = ctx.saved_tensors
        gate_up, down = put_together(tensors[:5], first_rest), put_together(tensors[5:10], second_rest)
        ids, sizes, weights, down_bias, *saved = tensors[10:]
        gradients = _BACKENDS[backend].backward(dy, saved, ids, sizes, weights, gate_up, down, down_bias, recipe, grads)
        return *arguments.spread(gradients, grads), None, None, None
