"""The loss in plain array code, around a linear layer's plans on whichever backend serves those."""

from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from octavo.formats import cdiv
from octavo.jax import groups, spelling
from octavo.jax.ops.plans import executor
from octavo.jax.ops.plans.layers import Linear
from octavo.plan.loss import Loss, chunk_length
from octavo.recipes import Recipe

spelling.known(Loss)


@spelling.known
class Settings(NamedTuple):
    """`chunk` is the most tokens whose logits exist at once. `wanted` says which results `sweep` gives."""

    loss: Loss
    recipe: Recipe
    chunk: int
    wanted: tuple[bool, ...] = (True, False, False, False)


@spelling.known
class Head(NamedTuple):
    x: Any  # [T, H]
    kernel: Any  # [H, V], in the dtype of x
    bias: Any  # [V]
    labels: Any  # int32 [T]. The row of x that an ignored label has does not matter.
    seed: Any
    upstream: Any = None  # fp32 [T], the gradient of the losses, if any other is wanted

    def results(self, wanted: tuple[bool, ...]) -> list[Any]:
        """Describe those that `sweep` gives. Of the 16-bit types, only BF16 has the range for an unscaled gradient."""
        dtypes = jnp.float32, jnp.bfloat16 if self.x.dtype == jnp.bfloat16 else jnp.float32, jnp.float32, jnp.float32
        arrays = zip((self.labels, *self[:3]), dtypes, wanted, strict=True)
        return [jax.ShapeDtypeStruct(x.shape, dtype) if needed else None for x, dtype, needed in arrays]


def token_losses(products: Array, labels: Array, loss: Loss) -> Array:
    """The definition, for fp32 products [T, V]. A label that is out of range gives NaN, in the gradient too."""
    logits = loss.cap * jnp.tanh(products * (loss.scale / loss.cap)) if loss.cap else products * loss.scale
    total, chosen = jax.nn.logsumexp(logits, 1), labels[:, None] == jnp.arange(logits.shape[1], dtype=labels.dtype)
    losses = total - (1 - loss.smoothing) * jnp.where(chosen, logits, 0).sum(1)
    if loss.smoothing:
        losses -= loss.smoothing * logits.mean(1)
    if loss.z_loss:
        losses += loss.z_loss * jnp.square(total)
    counted = labels != loss.ignore_index
    return jnp.where(counted, losses * jnp.where(counted & ~chosen.any(1), jnp.nan, 1), 0)


def chunk_size(settings: Settings, tokens: int) -> int:
    return chunk_length(settings.chunk if jax.export.is_symbolic_dim(tokens) else tokens, settings.chunk)


def sweep(settings: Settings, head: Head) -> list[Array | None]:
    """Return those that are wanted of the losses [T], and of the gradients of x, the kernel and the bias."""
    tokens, loss, results = head.x.shape[0], settings.loss, head.results(settings.wanted)
    zeros: list[Any] = jax.tree.map(jnp.zeros_like, results)
    if tokens == 0:
        return zeros
    size = jax.core.min_dim(chunk_size(settings, tokens), tokens)
    grads = tuple(jax.tree.map(jnp.result_type, zeros[1:]))
    upstream, gain = jnp.zeros(tokens, jnp.float32) if head.upstream is None else head.upstream, jnp.float32(1)
    if head.x.dtype == jnp.float16:
        # This keeps the gradients of small probabilities in range.
        gain = 256 / (loss.scale * (1 + 100 * loss.z_loss)) / jnp.maximum(jnp.abs(upstream).max(), 1e-30)
    recipe, trains = settings.recipe.replace(fprop=None, delayed=None), any(settings.wanted[1:])

    def chunk(sums: Any, given: Any) -> Any:
        x, labels, upstream, index = given
        seed = None if head.seed is None else head.seed.at[0].add(index)
        own = Linear(jnp.where(labels[:, None] == loss.ignore_index, 0, x), head.kernel, head.bias, seed=seed)
        products, saved = executor.forward(own.call(recipe, True).wanting(grads if trains else None), own)
        losses, pull = jax.vjp(lambda products: token_losses(products, labels, loss), products)
        if not trains:
            return sums, (losses, None)
        found = executor.backward(saved, grads, pull(upstream * gain)[0].astype(x.dtype), own)
        return jax.tree.map(jnp.add, sums, [*found[1:3]]), (losses, found.x)

    count = jax.core.max_dim(cdiv(tokens, size), 1)
    rows = groups.count_up(count * size).reshape(count, size)
    chunks = [groups.take(x, rows, fill) for x, fill in ((head.x, 0), (head.labels, loss.ignore_index), (upstream, 0))]
    sums, parts = lax.scan(chunk, zeros[2:], (*chunks, jnp.arange(count, dtype=jnp.uint32)))
    losses, dx = jax.tree.map(lambda each: groups.take(lax.collapse(each, 0, 2), groups.count_up(tokens)), parts)
    return [
        losses if settings.wanted[0] else None,
        *jax.tree.map(lambda each: (each / gain).astype(each.dtype), [dx, *sums]),
    ]
