"""The public layers that start with a norm."""

import dataclasses
import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from octavo.jax import activations, checks
from octavo.jax.activations import AnyActivation
from octavo.jax.mesh import collective, layer, stash
from octavo.jax.mesh.collective import CollectiveOp, CollectiveOpSet
from octavo.jax.norms import normalize
from octavo.jax.ops.dense import delayed
from octavo.jax.ops.dense.api import dense, project, resolve
from octavo.jax.ops.dense.delayed import DelayedState
from octavo.jax.ops.layernorm import fused
from octavo.jax.ops.plans.layers import FeedForward
from octavo.limits import MAX_DIMENSION
from octavo.recipes import Recipe

NORMS = ("layernorm", "rmsnorm")


def layernorm_dense(
    x: Array,
    kernel: Array,
    gamma: Array,
    beta: Array | None = None,
    bias: Array | None = None,
    norm_type: str = "layernorm",
    zero_centered_gamma: bool = False,
    epsilon: float = 1e-6,
    *,
    recipe: str | Recipe | None = "fp8_block",
    state: DelayedState | None = None,
    key: Array | None = None,
    collective_op_set: CollectiveOpSet | None = None,
    sum_dtype: Any = jnp.float32,
) -> Array:
    """Return `dense` of the norm of x [..., in], which is worked out in fp32 and rounded to x's dtype.

    Args:
        gamma, beta: [in], the norm's scale and shift.
        norm_type: "layernorm" or "rmsnorm".
        zero_centered_gamma: scales by 1 + gamma.
        kernel, bias, recipe, state, key, collective_op_set, sum_dtype: as in `dense`.
    """
    normed = norm(x, gamma, beta, norm_type, zero_centered_gamma, epsilon)
    return dense(
        normed,
        kernel,
        bias,
        recipe=recipe,
        state=state,
        key=key,
        collective_op_set=collective_op_set,
        sum_dtype=sum_dtype,
    )


def layernorm_mlp(
    x: Array,
    gamma: Array,
    beta: Array | None,
    kernels: Sequence[Array],
    biases: Sequence[Array | None] | None = None,
    norm_type: str = "layernorm",
    zero_centered_gamma: bool = False,
    epsilon: float = 1e-6,
    *,
    activation: str | AnyActivation = "gelu",
    recipe: str | Recipe | None = "fp8_block",
    state: tuple[DelayedState, DelayedState] | None = None,
    key: Array | None = None,
    collective_op_set: CollectiveOpSet | None = None,
    sum_dtype: Any = jnp.float32,
) -> Array:
    """Return `layernorm_dense`, then the activation in fp32, then `dense`.

    Where `fused.takes` it, RMSNorm and a sigmoid gate run as one plan, which quantises the activation unrounded.

    Args:
        kernels: [H, F] and [F, out]. For a gated activation the first is [H, 2F] or [H, 2, F], gate first.
        biases: a pair, each None or in the shape of its kernel without the first axis.
        activation: a name, an `octavo.Activation`, or a function of the fp32 [..., columns of the first kernel].
        state: for delayed scaling, a pair, one for each kernel.
        collective_op_set: its `input_op` is the first layer's, and its `output_op` the second's.
    """
    activation, states, recipe = activations.resolve(activation), delayed.pair(state), resolve(recipe)
    ops, settings = collective.checked(collective_op_set), (norm_type, zero_centered_gamma, epsilon)
    given = mlp_arguments(x, gamma, kernels, biases, activation, settings)
    stateless = key is None and all(each is None for each in states)
    if stateless and (y := fused_mlp(given, beta, settings, activation, recipe, [ops], sum_dtype)) is not None:
        return y
    first, second, first_bias, second_bias = given[3:7]
    keys, normed = (None, None) if key is None else jax.random.split(key), norm(x, gamma, beta, *settings)
    if first.ndim == 2 and not callable(activation) and activation.gated:
        # A shard needs the same part of both halves.
        first, first_bias = layer.halves(first), None if first_bias is None else layer.halves(first_bias)
    gathering = dataclasses.replace(ops, output_op=CollectiveOp.NONE)
    h = project(normed, first, first_bias, recipe, states[0], keys[0], gathering, sum_dtype)
    scattering = dataclasses.replace(ops, input_op=CollectiveOp.NONE)
    h = activate(h, activation, first.ndim == 3)
    return project(h, second, second_bias, recipe, states[1], keys[1], scattering, sum_dtype)


def mlp_arguments(x: Any, gamma: Any, kernels: Any, biases: Any, activation: AnyActivation, norm: Any) -> FeedForward:
    """Check them, and the `norm`'s type, centring and epsilon."""
    x, gamma = _norm_arguments(x, gamma, *norm)
    first, second = checks.pair("kernels", kernels)
    first_bias, second_bias = checks.pair("biases", (None, None) if biases is None else biases)
    first, second = checks.array("kernels[0]", first), checks.array("kernels[1]", second)
    checks.dimensions("kernels[0]", first.shape, "[H, F], [H, 2F] or [H, 2, F]", 2, 3)
    checks.dimensions("kernels[1]", second.shape, "[F, out]", 2, 2)
    checks.at_most("the number of tokens", math.prod(x.shape[:-1]), MAX_DIMENSION)
    checks.at_most("the first kernel's width", math.prod(first.shape[1:]), MAX_DIMENSION)
    if not callable(activation):
        hidden, parts, width = x.shape[-1], activation.inputs, len(second)
        checks.like("kernels[0]", first, (hidden, parts * width), (hidden, parts, width))
    first_bias = checks.optional("biases[0]", first_bias, first.shape[1:])
    second_bias = checks.optional("biases[1]", second_bias, second.shape[1:])
    return FeedForward(x, None, gamma, first, second, first_bias, second_bias)


def fused_mlp(
    given: FeedForward, beta: Any, norm: Any, form: Any, recipe: Recipe, ops: Sequence[Any], sums: Any, name: str = ""
) -> Array | None:
    """Return the result of the fused plan, if that serves. A `checkpoint` policy knows what it keeps by `name`."""
    norm_type, zero_centered, epsilon = norm
    rings = any(op != CollectiveOp.NONE for each in ops for op in (each.input_op, each.output_op))
    if norm_type != "rmsnorm" or beta is not None or rings or not fused.takes(given, recipe, form):
        return None
    settings = float(epsilon), bool(zero_centered)
    return fused.feed_forward((recipe, form, settings, checks.sum_dtype(sums), name, stash.serves(given)), given)


# Backward works the fp32 values out again, so that only h is kept.
@functools.partial(jax.checkpoint, static_argnums=(1, 2))
def activate(h: Array, activation: AnyActivation, in_parts: bool) -> Array:
    wide = h.astype(jnp.float32)
    if not callable(activation) and activation.gated:
        gate, up = jnp.unstack(wide, axis=-2)
        return activations.gated(gate, up, activation).astype(h.dtype)
    return activations.apply(jax.lax.collapse(wide, h.ndim - 2) if in_parts else wide, activation).astype(h.dtype)


def norm(x: Array, gamma: Array, beta: Array | None, norm_type: str, zero_centered: bool, epsilon: float) -> Array:
    x, gamma = _norm_arguments(x, gamma, norm_type, zero_centered, epsilon)
    beta = checks.optional("beta", beta, x.shape[-1:])
    return normalize(x, gamma, beta, norm_type == "layernorm", bool(zero_centered), float(epsilon))


def _norm_arguments(x: Array, gamma: Array, norm_type: str, _: bool, epsilon: float) -> tuple[Array, Array]:
    x, gamma = checks.array("x", x), checks.array("gamma", gamma)
    checks.dimensions("x", x.shape, "[..., in]", 1)
    checks.like("gamma", gamma, x.shape[-1:])
    if norm_type not in NORMS:
        raise ValueError(f"norm_type must be one of {list(NORMS)}, got {norm_type!r}")
    if not isinstance(epsilon, int | float) or not 0 <= epsilon < math.inf:
        raise ValueError(f"epsilon must be a finite number that is not negative, got {epsilon!r}")
    return x, gamma
