"""The default recipe's gated experts on the Hopper kernels. `signature` documents both functions."""

import functools
from typing import Any

import jax.numpy as jnp
from jax import Array

from octavo.formats import BLOCK, FP8_BLOCK
from octavo.hopper import experts, groups
from octavo.hopper.arrays import Context, round_up
from octavo.jax import bridge, buffers
from octavo.jax.ops.moe.signature import Backward, Forward, Options, Saved


def forward(
    options: Options,
    x: Array,
    ids: Array,
    weights: Array,
    gate_up: Array,
    down: Array,
    gate_up_bias: Array | None,
    down_bias: Array | None,
    factors: None,
) -> Forward:
    grads = options.grads
    results = (
        bridge.empty(x.shape, x.dtype),
        grads and bridge.empty((ids.size, 2 * round_up(down.shape[1], BLOCK)), x.dtype),
        None if grads is None or grads[2] is None else buffers.empty(x, FP8_BLOCK, -1),
    )
    inputs = x, ids, weights, gate_up, down, gate_up_bias, down_bias
    y, h, kept = bridge.launch(
        functools.partial(_forward, options.recipe.fast_accumulation, options.activation), inputs, results
    )
    return Forward(
        y, None if h is None else Saved(h, kept and buffers.to_quantized(kept, x, FP8_BLOCK, -1), None), None
    )


def _forward(fast: bool, form: Any, context: Context, inputs: Any, results: Any) -> None:
    (x, ids, weights, gate_up, down, gate_up_bias, down_bias), (y, h, kept) = inputs, results
    routing, saved = groups.sort(context, ids, weights, down.shape[0]), kept and kept.operand(FP8_BLOCK, x.shape[1])
    layers = experts.halves(gate_up.mT), down.mT, gate_up_bias, down_bias
    experts.forward(context, routing, x, None, *layers, y, h, saved, fast, form)


def backward(
    options: Options,
    dy: Array,
    saved: Any,
    ids: Array,
    weights: Array,
    gate_up: Array,
    down: Array,
    down_bias: Array | None,
    factors: None,
    seed: None,
) -> Backward:
    inputs = dy, saved.h, saved.x and buffers.from_quantized(saved.x), ids, weights, gate_up, down, down_bias
    results = empty_gradients(options, dy, ids, gate_up, down)
    return bridge.launch(
        functools.partial(_backward, options.recipe.fast_accumulation, options.activation), inputs, results
    )


def _backward(fast: bool, form: Any, context: Context, inputs: Any, results: Backward) -> None:
    dy, h, kept, ids, weights, gate_up, down, down_bias = inputs
    routing, saved = groups.sort(context, ids, weights, down.shape[0]), kept and kept.operand(FP8_BLOCK, dy.shape[1])
    layers = experts.halves(gate_up.mT).mT, down, down_bias
    experts.backward(context, routing, dy, h, saved, *layers, gradients(results), fast, form=form)


def empty_gradients(options: Options, dy: Array, ids: Array, gate_up: Array, down: Array) -> Backward:
    """Describe the results of `backward`."""
    assert options.grads is not None
    shapes = dy.shape, ids.shape, gate_up.shape, down.shape, gate_up.shape[::2], down.shape[::2]
    amaxes = bridge.empty((2, len(down)), options.recipe.delayed and jnp.float32)
    return Backward(*map(bridge.empty, shapes, options.grads))._replace(amaxes=amaxes)


def gradients(results: Any) -> experts.Gradients:
    """View their raw arrays for the sequences, whose weights are [out, in]."""
    x, weights, gate_up, down, gate_up_bias, down_bias, _ = results
    return experts.Gradients(x, weights, gate_up and gate_up.mT, down and down.mT, gate_up_bias, down_bias)
