"""The public attention function: its checks, and the choice between cuDNN and Octavo's own backends."""

import functools
import math
import os
import re
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from octavo.formats import BLOCK
from octavo.hopper import attention as kernels
from octavo.jax import backends, bridge, checks, partitioning, remat
from octavo.jax.gradients import Grads
from octavo.jax.mesh import layer, plan, run
from octavo.jax.mesh.plan import Dim, Labels, Result, Shard
from octavo.jax.ops.attention import hopper, reference
from octavo.jax.ops.attention.reference import Problem
from octavo.limits import MAX_DIMENSION
from octavo.plan.attention import Window, positive, reach

_ORDERED = re.compile(r"--xla_gpu_(deterministic|exclude_nondeterministic)_ops(=true|=1)?(\s|$)", re.IGNORECASE)


def attention(
    q: Array,
    k: Array,
    v: Array,
    *,
    causal: bool = False,
    window: Window | None = None,
    scale: float | None = None,
    softcap: float | None = None,
    cu_seqlens: Array | None = None,
) -> Array:
    """Return softmax(scale * q @ k.T) @ v for each head. A query that sees no key gets zeros.

    The last query stands at the last key, which places `causal` and `window`.

    Args:
        q, k, v: [B, S, heads, D], of one dtype. k and v may have another length and fewer heads, and v its own D.
        causal: hides the keys after a query.
        window: how many keys a query sees to its (left, right). None or -1 is no limit.
        scale: D ** -0.5 by default.
        softcap: turns each scaled product s into softcap * tanh(s / softcap).
        cu_seqlens: integers [B, N], the places at which each row is cut into sequences that do not see each other.
            They may repeat, and be from 0 to S. If they fall or leave that range, the result is NaN.
    """
    q, k, v = (checks.array(*each) for each in zip("qkv", (q, k, v), strict=True))
    for name, x in zip("qkv", (q, k, v), strict=True):
        checks.dimensions(name, x.shape, "[B, S, heads, D]", 4, 4)
    checks.like("k", k, (q.shape[0], *k.shape[1:3], q.shape[3]))
    checks.like("v", v, (*k.shape[:3], v.shape[3]))
    if not q.dtype == k.dtype == v.dtype:
        raise TypeError(f"q, k and v must have one dtype, got {q.dtype}, {k.dtype} and {v.dtype}")
    if q.shape[2] % k.shape[2] if k.shape[2] else q.shape[2]:
        raise ValueError(f"the heads of k and v must divide the {q.shape[2]} of q, got {k.shape[2]}")
    bounds = None if cu_seqlens is None else checks.narrowed(checks.array("cu_seqlens", cu_seqlens, checks.INTEGERS))
    if bounds is not None:
        checks.dimensions("cu_seqlens", bounds.shape, "[B, N]", 2, 2)
        checks.like("cu_seqlens", bounds, (q.shape[0], bounds.shape[1]))
        checks.like("with cu_seqlens, k", k, (*q.shape[:2], *k.shape[2:]))
        checks.at_most("the number of tokens", math.prod(q.shape[:2]), MAX_DIMENSION)
        bounds = bounds if bounds.size else None
    ordered = bool(_ORDERED.search(os.environ.get("XLA_FLAGS", "")))
    scale = max(q.shape[3], 1) ** -0.5 if scale is None else positive("scale", scale)
    problem = Problem(*reach(causal, window), scale, 0.0 if softcap is None else positive("softcap", softcap), ordered)
    own = functools.partial(_attention, problem)
    if _for_cudnn(problem, q, k, v, bounds):
        return lax.platform_dependent(q, k, v, bounds, cuda=functools.partial(_cudnn, problem), default=own)
    return own(q, k, v, bounds)


def _for_cudnn(problem: Problem, q: Array, k: Array, v: Array, bounds: Array | None) -> bool:
    """Octavo's kernels take what they do faster, and what cuDNN would need a whole mask for, unless they cannot run."""
    if backends.forced() or jax.default_backend() != "gpu" or not q.size * k.size or q.dtype == jnp.float32:
        return False
    gpu, size, masked = jax.local_devices()[0], q.shape[3], _needs_mask(problem, q, k, bounds)
    if not gpu.client.platform_version.count("cuda") or float(gpu.compute_capability) < 8:
        return False
    if size % 8 or size > 128 or v.shape[3] != size or problem.cap:
        return False
    # Unless causality hides the rest of its last tile of keys, cuDNN can get that tile wrong.
    whole = q.shape[1] % BLOCK == k.shape[1] % BLOCK == 0
    if not masked:
        return (whole or problem.right == 0) and (bridge.refusal(["cuda"]) is not None or not _pays(problem, q, k))
    # With more queries than keys, some may see none.
    return whole and q.shape[1] <= k.shape[1] and bridge.refusal(["cuda"]) is not None


def _pays(problem: Problem, q: Array, k: Array) -> bool:
    """On Auto axes the size of a shard is unknown."""
    mesh, size = partitioning.mesh_of(q), q.shape[3]
    scores = math.prod(q.shape[:3]) * k.shape[1] // plan.count(mesh, sum(plan.spec_of(q), ()))
    known = isinstance(scores, int) and run.planned_early(mesh)
    return known and hopper.refusal(problem, q, k, k, None) is None and kernels.pays(scores, size, size)


def _needs_mask(problem: Problem, q: Array, k: Array, bounds: Array | None) -> bool:
    causal = problem.right == 0 and q.shape[1] == k.shape[1]
    return bounds is not None or not (causal or problem.left == problem.right == -1)


@backends.lenient()
def _cudnn(problem: Problem, q: Array, k: Array, v: Array, bounds: Array | None) -> Array:
    options: dict[str, Any] = dict(
        is_causal=problem.right == 0, local_window_size=None if problem.left < 0 else (problem.left, 0)
    )
    if _needs_mask(problem, q, k, bounds):
        options = dict(mask=reference.visible(problem, q.shape[1], k.shape[1], bounds))
    return reference.spoilt(
        jax.nn.dot_product_attention(q, k, v, scale=problem.scale, implementation="cudnn", **options), bounds
    )


@backends.local
def _attention(problem: Problem, q: Array, k: Array, v: Array, bounds: Array | None) -> Array:
    """Each shard takes whole sequences, and whole groups of heads."""
    (q, k, v, bounds), *_ = partitioning.vary_layer((q, k, v, bounds), None, None)
    group = max(q.shape[2] // max(k.shape[2], 1), 1)
    of_q, of_k = ((Dim("b"), Dim(), Dim("h", block), Dim()) for block in (1, group))

    def forward(shard: Shard, grads: Grads | None, *given: Any) -> tuple[Array, Any]:
        y, lse = backends.either(
            reference.forward, hopper.forward, problem, *given, refusal=hopper.refusal(problem, *given)
        )
        return y, (given[0], *remat.product((y, lse), k.shape[1]))

    def backward(shard: Shard, grads: Grads, saved: Any, dy: Array, _: Any, *others: Any) -> Any:
        given, functions = (saved[0], *others), (reference.backward, hopper.backward)
        return backends.either(*functions, problem, *given, *saved[1:], dy, refusal=hopper.refusal(problem, *given))

    def by_query(shard: Shard, q: Array, k: Array, v: Array, bounds: Array | None) -> list[Array]:
        """The kernels' own layout of the log-sum-exp depends on which rows a shard has."""
        y, (_, _, lse) = forward(shard, None, q, k, v, bounds)
        return [y, y, lse[:, reference.places(q, bounds)]]

    def resume(shard: Shard, grads: Grads, carried: Any, q: Array, k: Array, v: Array, bounds: Array | None) -> Any:
        # Infinity marks a query that sees nothing.
        (y, lse), blank = carried, jnp.full(reference.kept(q, bounds).shape, jnp.inf, jnp.float32)
        return q, y, blank.at[:, reference.places(q, bounds)].set(lse, unique_indices=True)

    labels = Labels({"b": q.shape[0], "h": q.shape[2]}, {"h": group})
    result = Result((*q.shape[:3], v.shape[3]), q.dtype, of_q)
    sums = Result((q.shape[2], *q.shape[:2]), jnp.float32, (Dim("h"), Dim("b"), Dim()))
    y = layer.apply(
        layer.Layer(labels, result, forward, backward, carry=layer.Carry([result, sums], by_query, resume)),
        *map(layer.array, (q, k, v, bounds), (of_q, of_k, of_k, of_q[:2])),
    )
    return layer.split_as(y, (*plan.spec_of(q)[:3], ()))
