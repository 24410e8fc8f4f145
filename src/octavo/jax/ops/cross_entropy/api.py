"""`linear_cross_entropy`.

The gradients of a sum are linear in the upstream one. So forward works them out for an upstream of one, while it has
each chunk's logits, and backward only scales them. Without a sum, backward computes the logits again.
"""

import functools
import itertools
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from octavo.formats import BLOCK, cdiv
from octavo.jax import backends, checks, gradients, partitioning, remat
from octavo.jax.mesh import plan, run
from octavo.jax.mesh.plan import Dim, Labels, Op, Result, Shard
from octavo.jax.ops.cross_entropy import hopper, reference
from octavo.jax.ops.cross_entropy.reference import Head, Settings
from octavo.jax.ops.dense.api import resolve, seed_of
from octavo.limits import MAX_DIMENSION
from octavo.plan.loss import checked, usual_chunk
from octavo.recipes import Recipe


def linear_cross_entropy(
    x: Array,
    kernel: Array,
    labels: Array,
    bias: Array | None = None,
    *,
    recipe: str | Recipe | None = "fp8_block",
    ignore_index: int = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
    z_loss: float = 0.0,
    chunk_size: int | None = None,
    key: Array | None = None,
    sum_dtype: Any = jnp.float32,
) -> Array:
    """Return the fp32 cross-entropy of the logits x @ kernel + bias, which exist a chunk of tokens at a time.

    The logits' GEMM is not quantised, and the loss sees its unrounded sums.

    Args:
        x: [..., H].
        kernel: [H, V], which is rounded to the dtype of x.
        labels: integers [...], each from 0 to V - 1, or `ignore_index`. Any other gives NaN. They are not shifted.
        bias: [V].
        recipe: that of the two GEMMs of backward. Delayed scaling goes by each chunk's own amax.
        reduction: "mean" over the labels that are not ignored, "sum", or "none" for a loss in each label's place.
        label_smoothing: the share of the target that is spread over the whole vocabulary.
        softcap: turns each logit z into softcap * tanh(z / softcap).
        logit_scale: multiplies the logits, before any cap.
        z_loss: adds this times the square of its logits' log-sum-exp to each token's loss.
        chunk_size: the most tokens in a chunk. It is rounded up to a multiple of 128.
        key, sum_dtype: as in `dense`.
    """
    x, kernel, recipe = checks.array("x", x), checks.array("kernel", kernel), resolve(recipe)
    labels = checks.narrowed(checks.array("labels", labels, checks.INTEGERS))
    checks.dimensions("x", x.shape, "[..., H]", 1)
    checks.dimensions("kernel", kernel.shape, "[H, V]", 2, 2)
    vocabulary = checks.count("the vocabulary", kernel.shape[1], 1)
    checks.like("kernel", kernel, (x.shape[-1], vocabulary))
    checks.like("labels", labels, x.shape[:-1])
    checks.at_most("the number of tokens", labels.size, MAX_DIMENSION)
    bias, ignore_index = (
        checks.optional("bias", bias, (vocabulary,)),
        checks.count("ignore_index", ignore_index, -(2**31)),
    )
    loss = checked(reduction, ignore_index, label_smoothing, softcap, logit_scale, z_loss)
    chunk = usual_chunk(vocabulary) if chunk_size is None else checks.count("chunk_size", chunk_size, 1)
    arrays, _, seed = partitioning.vary_layer((x, kernel, bias, labels), None, seed_of(key, recipe))
    options = Settings(loss, recipe, BLOCK * cdiv(chunk)), checks.sum_dtype(sum_dtype), reduction != "none"
    rules = functools.partial(_forward, options), functools.partial(_backward, options)
    result = gradients.differentiable(functools.partial(_losses, options), *rules, 3)(Head(*arrays, seed))
    if reduction != "mean":
        return result
    # The mean of no tokens is NaN, and its gradients are zero.
    count = (labels != ignore_index).sum().astype(jnp.float32)
    return jnp.where(count > 0, result / jnp.maximum(count, 1), jnp.nan)


def _losses(options: tuple[Settings, Any, bool], head: Head) -> Array:
    losses: Array = _sweep(options[:2], head)[0]
    return losses.sum() if options[2] else losses


def _forward(options: tuple[Settings, Any, bool], primals: Head) -> tuple[Array, Any]:
    (settings, sums, summed), grads, (head,) = options, gradients.needed(*primals[:3]), gradients.values(primals)
    wanted, depth = tuple(each is not None for each in grads), head.x.shape[-1]
    if not summed:
        return remat.product(_sweep(options[:2], head)[0], depth), ((gradients.Static(grads), None), head)
    head = head._replace(upstream=jnp.ones_like(head.labels, jnp.float32))
    losses, *found = remat.product(_sweep((settings._replace(wanted=(True, *wanted)), sums), head), depth)
    return losses.sum(), ((gradients.Static(grads), found), None)


@backends.lenient()
def _backward(options: tuple[Settings, Any, bool], residuals: Any, upstream: Any) -> tuple[Head]:
    (settings, sums, summed), ((grads, found), head), upstream = options, residuals, gradients.given(upstream)
    if not summed:
        wanted = False, *[each is not None for each in grads.value]
        found = _sweep((settings._replace(wanted=wanted), sums), head._replace(upstream=upstream))[1:]
    pairs, factor = zip(found, grads.value, strict=True), upstream if summed else 1
    return (Head._make([None if x is None else (x * factor).astype(dtype) for x, dtype in pairs] + [None] * 3),)


@backends.local
def _sweep(options: tuple[Settings, Any], whole: Head) -> Any:
    """`reference.sweep` of each shard's tokens, which may have several dimensions."""
    (settings, sums), names = options, tuple(f"t{i}" for i in range(whole.labels.ndim))
    whole = whole._replace(kernel=whole.kernel.astype(whole.x.dtype))
    (leaves, tree), types = jax.tree.flatten(whole), whole.results(settings.wanted)

    def body(shard: Shard, *local: Array) -> list[Array]:
        head = jax.tree.unflatten(tree, local)
        x, labels, upstream = jax.tree.map(
            lambda each: each.reshape(head.labels.size, *each.shape[len(names) :]), (head.x, head.labels, head.upstream)
        )
        flat = Head(x, head.kernel, head.bias, labels, partitioning.vary_seed(head.seed, shard.axes(*names)), upstream)
        # Where the kernels of the loss do not serve, those of its GEMMs still do.
        choice: dict[str, Any] = dict(refusal=hopper.refusal(settings, flat), plain=True)
        narrow = _narrowed if settings.wanted[0] else None
        found = backends.either(reference.sweep, hopper.sweep, settings, flat, narrow=narrow, **choice)
        return jax.tree.leaves(
            jax.tree.map(lambda y, like: y.reshape(like.shape), found, head.results(settings.wanted))
        )

    # Only the tokens are split. The other labels give each gradient the sharding of its argument.
    tokens, (h, k, v) = tuple(map(Dim, names)), map(Dim, "hkv")
    widths = dict(zip("hkv", (max(whole.x.shape[-1], 1),) * 2 + whole.kernel.shape[1:], strict=True))
    labels = Labels(dict(zip(names, whole.labels.shape, strict=True)) | widths, widths, first=names, sums=sums)
    dims = Head((*tokens, h), (k, v), (v,), tokens, (Dim(),), tokens)
    specs = [plan.spec_of(whole.x)[:-1], *[() if each is None else plan.spec_of(each) for each in whole[:3]]]
    likes = itertools.compress(zip(types, (tokens, *dims[:3]), ((), (), names, names), strict=True), settings.wanted)
    results = [Result(like.shape, like.dtype, of, summed) for like, of, summed in likes]
    op = Op(body, [of for of, each in zip(dims, whole, strict=True) if each is not None], results, labels)
    found = run.run(op, leaves, partitioning.mesh_of(leaves), [*itertools.compress(specs, settings.wanted)])
    return jax.tree.unflatten(jax.tree.structure(types), found)


def _narrowed(settings: Settings, first: bool) -> Settings:
    """Under `jax.checkpoint`, forward wants only the losses, and backward only the gradients."""
    return settings._replace(wanted=(first, *[each and not first for each in settings.wanted[1:]]))
