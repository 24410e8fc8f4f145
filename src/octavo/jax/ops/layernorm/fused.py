"""RMSNorm and a gated MLP as one plan, in which the norm's result and the activation exist only in FP8.

On a mesh, each shard runs that plan on its tokens and its part of the width. The norm's gradient is linear in dy, so
the shards' dx can be summed after it.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name
from jax.sharding import AbstractMesh

from octavo.activations import Activation
from octavo.formats import BLOCK, cdiv
from octavo.hopper import norm as kernels
from octavo.jax import backends, codes, partitioning
from octavo.jax.activations import AnyActivation
from octavo.jax.bridge import NAMES
from octavo.jax.gradients import Grads
from octavo.jax.mesh import layer, plan, run, stash
from octavo.jax.mesh.layer import Carry, Layer
from octavo.jax.mesh.plan import Dim, Labels, Result, Shard
from octavo.jax.ops.plans import executor, steps
from octavo.jax.ops.plans.layers import FeedForward
from octavo.jax.ops.quantize import wire
from octavo.plan.block_steps import Norm
from octavo.recipes import DEFAULT, Recipe

_F = Dim("f")
# H is never split. Each array's has a label, so that a result or gradient is sharded as its like is.
_HIDDEN = _H, _GAMMA, _UP, _DOWN = Dim("h"), Dim("gamma"), Dim("up"), Dim("down")


def takes(given: FeedForward, recipe: Recipe, form: AnyActivation) -> bool:
    """Whether the plan serves these arguments. Only the tokens and the width can stay split."""
    (width, outputs), hidden, dtype = given.down.shape, given.x.shape[-1], NAMES[given.x.dtype.name]
    if recipe.formats_key != DEFAULT.formats_key or callable(form) or not form.sigmoid_gate:
        return False
    if not given.x.size * width or width % BLOCK or outputs != hidden or not kernels.takes(hidden, *[dtype] * 3):
        return False
    of_width = {*plan.spec_of(given.gate_up)[-1]} & {*plan.spec_of(given.down)[0]}
    return _beyond_tokens(given) <= of_width


def _beyond_tokens(given: FeedForward) -> set[str]:
    """Return the Explicit axes that split some argument, but not the tokens."""
    mesh = partitioning.mesh_of(given)
    split = {axis for each in jax.tree.leaves(given) for axis in sum(plan.spec_of(each), ()) if mesh.shape[axis] > 1}
    return split - {*sum(plan.spec_of(given.x)[:-1], ())}


@backends.local
def feed_forward(options: tuple[Recipe, Activation, Norm, Any, str, bool], whole: FeedForward) -> Array:
    """The tokens may have any dimensions, and gate_up may be [H, 2, F]. `name` is that of what is kept."""
    (recipe, form, norm, sums, name, stashes), (whole, *_) = options, partitioning.vary_layer(whole, None, None)
    (x, _, gamma, gate_up, down, gate_up_bias, down_bias, _), mesh = whole, partitioning.mesh_of(whole)
    if gate_up.ndim == 2 and (_beyond_tokens(whole) or not run.planned_early(mesh)):
        # A shard needs the same part of both halves.
        gate_up, gate_up_bias = layer.halves(gate_up), None if gate_up_bias is None else layer.halves(gate_up_bias)
    names = tuple(f"t{i}" for i in range(x.ndim - 1))
    tokens, columns = tuple(map(Dim, names)), (Dim(), _F)[: gate_up.ndim - 1]

    def prepare(shard: Shard, grads: Grads | None, given: Sequence[Any]) -> tuple[executor.Call, FeedForward]:
        arguments = _own(shard, FeedForward(*given))
        return arguments.call(recipe, form, norm).wanting(grads), arguments

    def forward(shard: Shard, grads: Grads | None, *given: Any) -> tuple[Array, Any]:
        y, saved = executor.forward(*prepare(shard, grads, given))
        return y.reshape(given[0].shape), saved._replace(kept=checkpoint_name(saved.kept, name)) if name else saved

    def backward(shard: Shard, grads: Grads, saved: Any, dy: Array, _: Any, *others: Any) -> list[Array | None]:
        given = FeedForward(dy, *others)
        arguments = _own(shard, given)
        return layer.shaped(_cut(executor.backward(saved, grads, arguments.x, arguments), len(given.down)), given)

    # All that any gradient needs is kept for that of x.
    of_x = x.dtype, *[None] * (len(whole) - 1)

    def stow(shard: Shard, *given: Any) -> list[Array]:
        y, saved = forward(shard, of_x, *given)
        rstd, *h = _sorted(saved)
        return [y, rstd.reshape(y.shape[:-1]), *rooms.stow(shard, h)]

    def resume(shard: Shard, grads: Grads, carried: Sequence[Array], *given: Any) -> executor.Saved:
        call, arguments = prepare(shard, grads, given)
        h = rooms.fetch(shard, carried[1:], lambda: _sorted(executor.recompute(*prepare(shard, of_x, given), None))[1:])
        kept = [carried[0].ravel(), *h]
        return executor.Saved(call, arguments.x, [kept[_place(buffer)] for buffer in call.layer.kept])

    hidden, sizes = {dim.label: x.shape[-1] for dim in _HIDDEN}, dict(zip(names, x.shape, strict=False))
    rooms = _rooms(sizes, len(down), mesh) if stashes else stash.Stash([])
    carry = Carry([Result(x.shape[:-1], jnp.float32, tokens), *rooms.results], stow, resume, name)
    labels = Labels(sizes | {"f": len(down)} | hidden, hidden, first=names, sums=sums)
    return layer.apply(
        Layer(labels, Result(x.shape, x.dtype, (*tokens, _H), ("f",)), forward, backward, carry=carry),
        layer.array(x, (*tokens, _H), ("f",)),
        layer.array(None),
        layer.array(gamma, (_GAMMA,), (*names, "f")),
        layer.array(gate_up, (_UP, *columns), names, wire.compact(gate_up, recipe, x.dtype)),
        layer.array(down, (_F, _DOWN), names, wire.compact(down, recipe, x.dtype)),
        layer.array(gate_up_bias, columns, names),
        layer.array(down_bias, None, names),
    )


def _own(shard: Shard, given: FeedForward) -> FeedForward:
    """Return a shard's arguments as the plan takes them. Zeros fill its width to whole blocks."""
    gate_up, bias = (
        None if x is None else lax.collapse(codes.pad(x, -1, BLOCK), start)
        for x, start in ((given.gate_up, 1), (given.gate_up_bias, 0))
    )
    x, down = given.x.reshape(1, -1, given.x.shape[-1]), codes.pad(given.down, 0, BLOCK)
    return FeedForward(x, None, given.gamma, gate_up, down, bias, layer.once(shard, given.down_bias, _F))


def _cut(found: FeedForward, width: int) -> FeedForward:
    """Return the gradients without those of the zeros."""
    if not width % BLOCK:
        return found
    gate_up, bias = jax.tree.map(lambda x: steps.unpad_halves(x, -1, width), (found.gate_up, found.gate_up_bias))
    return found._replace(gate_up=gate_up, gate_up_bias=bias, down=jax.tree.map(lambda x: x[:width], found.down))


def _place(kept: Any) -> int:
    """Return where a kept buffer lies among the norm's reciprocal RMS, the levels of h, and their steps."""
    return 0 if kept.step.kind == "normalize" else 1 + kept.step.results.index(kept)


def _sorted(saved: executor.Saved) -> list[Array]:
    found = dict(zip(map(_place, saved.call.layer.kept), saved.kept, strict=True))
    return [found[place] for place in range(3)]


def _rooms(tokens: Mapping[str, int], width: int, mesh: AbstractMesh) -> stash.Stash:
    """Return room for the levels of h and their steps, under any split of the tokens and the width."""
    rows = math.prod(tokens.values())
    if run.planned_early(mesh) or jax.export.is_symbolic_dim(rows):
        return stash.Stash([])
    padded = sorted({n * cdiv(width // n) for n in stash.counts(mesh, width)})
    # Where an axis splits both the tokens and the width, a room with both labels may lose the tokens' other axes.
    kinds = (tokens, cdiv(width)), *(({**tokens, "f": width}, blocks) for blocks in padded)
    return stash.Stash(
        [
            stash.room([(2 * rows * blocks * BLOCK, jnp.uint8), (2 * rows * blocks, jnp.float32)], lengths, mesh.size)
            for lengths, blocks in kinds
        ]
    )
