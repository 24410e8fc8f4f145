"""Attention in plain array code, which holds all the scores. Heads are [B, S, count, D]."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from octavo.formats import BLOCK
from octavo.hopper import attention as kernels
from octavo.jax import groups, spelling


@spelling.known
class Problem(NamedTuple):
    """A query sees from `left` keys before its own place to `right` after it, where -1 is no limit.

    A `cap` of zero is none. If `ordered`, backward sums in a fixed order.
    """

    left: int
    right: int
    scale: float
    cap: float
    ordered: bool


def joined(bounds: Array, length: int) -> tuple[Array, Array]:
    """Return the rows' bounds [B, N] as those of one row, from 0 to its end; and whether they were all sound."""
    own = jnp.pad(bounds, ((0, 0), (1, 0)))
    sound = ((own[:, :-1] <= bounds) & (bounds <= length)).all()
    starts = jnp.where(sound, own, 0) + length * jnp.arange(own.shape[0], dtype=own.dtype)[:, None]
    return jnp.pad(starts.ravel(), (0, 1), constant_values=own.shape[0] * length), sound


def visible(problem: Problem, queries: int, keys: int, bounds: Array | None) -> Array:
    """Return which keys each query sees, [B or 1, 1, queries, keys]."""
    ahead = jnp.arange(keys) - jnp.arange(keys - queries, keys)[None, None, :, None]
    seen = ((problem.left < 0) | (-ahead <= problem.left)) & ((problem.right < 0) | (ahead <= problem.right))
    if bounds is None:
        return seen
    sequence = (bounds[:, None, None] <= jnp.arange(keys, dtype=bounds.dtype)[:, None]).sum(-1)
    return seen & (sequence[..., None] == sequence[..., None, :])


def spoilt(y: Array, bounds: Array | None) -> Array:
    """Make y and its gradient NaN unless the bounds are sound."""
    return y if bounds is None else y * jnp.where(joined(bounds, y.shape[1])[1], 1, jnp.nan).astype(y.dtype)


def kept(q: Array, bounds: Array | None) -> jax.ShapeDtypeStruct:
    """Describe what the kernels keep for each query."""
    batch, length, heads, _ = q.shape
    if bounds is None:
        return jax.ShapeDtypeStruct((heads, batch * kernels.slots(length, None, None) * BLOCK), jnp.float32)
    count = kernels.slots(batch * length, jax.eval_shape(lambda bounds: joined(bounds, length)[0], bounds), None)
    return jax.ShapeDtypeStruct((heads, count * BLOCK), jnp.float32)


def places(q: Array, bounds: Array | None) -> Array:
    """Return where in `kept` each query lies, [B, S]. A sequence's last query ends one of its tiles."""
    batch, length = q.shape[:2]
    tokens = groups.count_up(batch * length).reshape(batch, length)
    if bounds is None:
        return tokens + (groups.count_up(batch)[:, None] + 1) * (-length % BLOCK)
    cuts = joined(bounds, length)[0]
    index = groups.owners(cuts, tokens.size).reshape(tokens.shape)
    start, end = groups.take(cuts, index), groups.take(cuts, index + 1)
    return (start // BLOCK + index + (end - start + BLOCK - 1) // BLOCK) * BLOCK - end + tokens


def forward(problem: Problem, q: Array, k: Array, v: Array, bounds: Array | None) -> list[Array]:
    """Return y, and what `backward` needs beside it, which here is nothing."""
    (batch, queries, heads, size), (keys, shared) = q.shape, k.shape[1:3]
    grouped = q.reshape(batch, queries, shared, heads // max(shared, 1), size).astype(jnp.float32)
    scores = jnp.einsum("bqgmd,bkgd->bgmqk", grouped, k.astype(jnp.float32), precision=lax.Precision.HIGHEST)
    scores = problem.cap * jnp.tanh(scores * (problem.scale / problem.cap)) if problem.cap else scores * problem.scale
    weights = jax.nn.softmax(scores, where=visible(problem, queries, keys, bounds)[:, None])
    y = jnp.einsum("bgmqk,bkgd->bqgmd", weights, v.astype(jnp.float32), precision=lax.Precision.HIGHEST)
    y = spoilt(y.reshape(batch, queries, heads, v.shape[3]), bounds)
    return [y.astype(q.dtype), jnp.zeros(kept(q, bounds).shape, jnp.float32)]


def backward(problem: Problem, q: Array, k: Array, v: Array, bounds: Any, y: Array, _: Array, dy: Array) -> Any:
    """Return the gradients of q, k and v."""
    return [*jax.vjp(lambda q, k, v: forward(problem, q, k, v, bounds)[0], q, k, v)[1](dy)]
