"""Attention on the Hopper kernels, which take packed rows as one. `reference` documents the functions."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from octavo.formats import BLOCK
from octavo.hopper import attention as kernels
from octavo.hopper.program import Context
from octavo.jax import bridge, codes, spelling
from octavo.jax.ops.attention import reference
from octavo.jax.ops.attention.reference import Problem


def refusal(problem: Problem, q: Array, k: Array, v: Array, bounds: Array | None) -> str | None:
    if q.dtype == jnp.float32 or kernels.widths(q.shape[3], v.shape[3]) is None or not kernels.takes_cap(problem.cap):
        return "attention's kernels take BF16 or FP16, heads up to 256, and a softcap from 1/16 to 2048"
    if any(map(jax.export.is_symbolic_dim, (*q.shape, *k.shape))):
        return None
    rows = q.shape[0] * (max(q.shape[1], k.shape[1]) + BLOCK * (2 if bounds is None else bounds.shape[1] + 2))
    fits = max(rows, rows // BLOCK * q.shape[2]) < kernels.MAX_TOKENS
    return None if fits else f"attention's kernels take fewer than {kernels.MAX_TOKENS} tokens"


def forward(problem: Problem, q: Array, k: Array, v: Array, bounds: Array | None) -> list[Array]:
    heads, marks = _lent([q, k, v], bounds)
    y = jax.ShapeDtypeStruct((*heads[0].shape[:3], heads[2].shape[3]), q.dtype)
    y, lse = bridge.launch(functools.partial(_forward, problem), [heads, marks], [y, reference.kept(q, bounds)])
    return [y[..., : v.shape[3]].reshape(*q.shape[:3], -1), lse]


def backward(problem: Problem, q: Array, k: Array, v: Array, bounds: Any, y: Array, lse: Array, dy: Array) -> Any:
    heads, marks = _lent([q, k, v, y, dy], bounds)
    results = [jax.ShapeDtypeStruct(x.shape, x.dtype) for x in heads[:3]]
    found = bridge.launch(functools.partial(_backward, problem), [heads, marks, lse], results)
    return [dx[..., : x.shape[3]].reshape(x.shape) for dx, x in zip(found, (q, k, v), strict=True)]


def _lent(heads: list[Array], bounds: Array | None) -> tuple[list[Array], list[Any]]:
    """Return heads in whole vectors, and the bounds and soundness of `kernels.Scores`."""
    heads = [codes.pad(x, 3, 8) for x in heads]
    if bounds is None:
        return heads, [None, None]
    joined, sound = reference.joined(bounds, heads[0].shape[1])
    return [x.reshape(1, -1, *x.shape[2:]) for x in heads], [joined, sound.astype(jnp.uint8)[None]]


def _scores(problem: Problem, bounds: Any, sound: Any) -> kernels.Scores:
    return kernels.Scores(bounds, bounds, None, None, sound, problem.left, problem.right, problem.scale, problem.cap)


@spelling.known
def _forward(problem: Problem, context: Context, inputs: list[Any], results: list[Any]) -> None:
    (q, k, v), marks = inputs
    # Symbolic sizes are known only now.
    if reason := refusal(problem, q, k, v, marks[0] and marks[0].stacked(2)):
        raise ValueError(reason)
    kernels.forward(context, q, k, v, None, _scores(problem, *marks), *results)


@spelling.known
def _backward(problem: Problem, context: Context, inputs: list[Any], results: list[Any]) -> None:
    (*heads, y, dy), marks, lse = inputs
    means = context.empty(lse.shape, "f32")
    kernels.backward(context, heads, y, dy, lse, _scores(problem, *marks), problem.ordered, results, means)
