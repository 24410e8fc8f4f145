"""Experts on a mesh. Each shard runs one device's plans on its tokens, experts and part of their width."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import AbstractMesh

from octavo.jax import backends, partitioning
from octavo.jax.activations import AnyActivation
from octavo.jax.gradients import Grads
from octavo.jax.mesh import layer, plan, run, stash
from octavo.jax.mesh.layer import Carry, Layer
from octavo.jax.mesh.plan import Dim, Labels, Result, Shard
from octavo.jax.ops.moe import exchange
from octavo.jax.ops.plans import executor
from octavo.jax.ops.plans.layers import Experts
from octavo.jax.ops.quantize import wire
from octavo.plan.linear import DY, X
from octavo.recipes import Recipe

_E, _I = map(Dim, "ei")
# The H of x and of each kernel is never split. It has a label so that a result or gradient is sharded as its like is.
_HIDDEN = _H, _UP, _DOWN = Dim("h"), Dim("up"), Dim("down")
_WHOLE = Dim()


@backends.local
def moe(options: tuple[Recipe, AnyActivation, Any, bool], whole: Experts) -> Array:
    """The tokens may have several dimensions. gate_up may be [E, H, 2, I], and its bias alike."""
    recipe, activation, sums, stashes = options
    x, weights, gate_up, down, gate_up_bias, down_bias, factors, seed, ids = whole
    if not callable(activation) and activation.gated and gate_up.ndim == 3:
        # A shard needs the same part of both halves.
        gate_up, gate_up_bias = layer.halves(gate_up), None if gate_up_bias is None else layer.halves(gate_up_bias)
    # Nothing says which columns a function of the user's joins.
    width = _WHOLE if callable(activation) else _I
    columns = (*[_WHOLE] * (gate_up.ndim - 3), width)
    names = tuple(f"t{i}" for i in range(x.ndim - 1))
    tokens, part = tuple(map(Dim, names)), functools.partial(_Part, recipe, activation, names)

    def forward(shard: Shard, grads: Grads | None, *given: Any) -> tuple[Array, Any]:
        return part(shard, Experts(*given)).forward(grads)

    def backward(shard: Shard, grads: Grads, saved: Any, dy: Array, *given: Any) -> list[Array | None]:
        found = part(shard, Experts(*given)).backward(grads, saved, dy)
        return layer.shaped(found, [dy, *given[1:]])

    def stow(shard: Shard, *given: Any) -> list[Array]:
        y, h = part(shard, Experts(*given)).forward_with_product()
        return [y, *rooms.stow(shard, [h])]

    def resume(shard: Shard, grads: Grads, stowed: Sequence[Array], *given: Any) -> Any:
        return part(shard, Experts(*given)).resume(grads, functools.partial(rooms.fetch, shard, stowed))

    hidden = {dim.label: max(x.shape[-1], 1) for dim in _HIDDEN}
    sizes = dict(zip((*names, "e", "i"), (*x.shape[:-1], *down.shape[:2]), strict=True))
    labels = Labels(sizes | hidden, hidden, first=("e", *names), shared="e", sums=sums)
    result = Result(x.shape, x.dtype, (*tokens, _H), ("e", "i"))
    split = {label: size for label, size in sizes.items() if label != "i" or width == _I}
    size = ids.size * math.prod(gate_up.shape[2:]) if stashes else 0
    rooms = _rooms(size, ids.shape[-1], x.dtype, split, partitioning.mesh_of(whole))
    y = layer.apply(
        Layer(labels, result, forward, backward, carry=Carry(rooms.results, stow, resume)),
        layer.array(x, (*tokens, _H), ("e", "i")),
        layer.array(weights, (*tokens, _WHOLE), ("e", "i")),
        layer.array(gate_up, (_E, _UP, *columns), names, wire.compact(gate_up, recipe, x.dtype, 1, (_I,))),
        layer.array(down, (_E, width, _DOWN), names, wire.compact(down, recipe, x.dtype, 1, (_I,))),
        layer.array(gate_up_bias, (_E, *columns), names),
        layer.array(down_bias, (_E, _WHOLE), names),
        layer.factors(factors, (_WHOLE, _WHOLE, _E)),
        layer.array(seed),
        layer.array(ids, (*tokens, _WHOLE)),
    )
    return layer.split_as(y, plan.spec_of(x))


def _rooms(size: Any, top_k: int, dtype: Any, lengths: Mapping[str, int], mesh: AbstractMesh) -> stash.Stash:
    """Return room for h, which on one device has `size` elements, under any split of the labels.

    All shards together have a row for each slot, or those that an all-to-all brings. Without that exchange, every
    shard of the experts has rows for the same slots.
    """
    if run.planned_early(mesh) or jax.export.is_symbolic_dim(size) or not size:
        return stash.Stash([])
    counts = stash.counts(mesh, lengths["e"])
    exchanged = [1, exchange.ROOM, *(n for n in counts if n <= exchange.ROOM * top_k)]
    # Where an axis splits both the tokens and a kernel, a room with both labels may lose the tokens' other axes.
    kinds = (("e", "i"), exchanged), (("e",), exchanged), ((), counts)
    return stash.Stash(
        [
            stash.room([(math.ceil(size * n), dtype)], {k: lengths[k] for k in lengths if k not in without}, mesh.size)
            for without, factors in kinds
            for n in factors
        ]
    )


class _Part:
    """One shard's work. Backward has what the first round of the exchange kept, and runs any others again."""

    def __init__(
        self, recipe: Recipe, form: AnyActivation, tokens: Sequence[str], shard: Shard, given: Experts
    ) -> None:
        self.recipe, self.form, self.shape = recipe, form, given.ids.shape[:-1]
        seed = partitioning.vary_seed(given.seed, shard.axes(*tokens, _E, _I))
        self.own = own = given.flat()._replace(down_bias=layer.once(shard, given.down_bias, _I), seed=seed)
        self.others = tuple(axis for axis in shard.axes(*tokens, _I) if axis not in shard.axes(_E))
        shared = tuple(axis for axis in shard.axes(_E) if axis in shard.axes(*tokens))
        self.exchange = exchange.between(shared, own.ids, shard.axes(_E), len(own.down))
        self.late = shard.late
        self.summed = bool(shard.axes(_E, _I))

    def forward(self, grads: Grads | None) -> tuple[Array, Any]:
        x = self._packed(self.own.x, X)

        def part(round: Any, grads: Grads | None) -> tuple[Array, Any]:
            y, saved = executor.forward(*self._call(x, round, grads))
            return self.exchange.to_tokens(y, round) if self.summed else y, saved

        y, saved = part(0, grads)
        y = self.exchange.later(y, lambda round, y: y + part(round, None)[0], self.others)
        return y.reshape(*self.shape, y.shape[1]), self._kept(saved, x)

    def forward_with_product(self) -> tuple[Array, Array]:
        """Return y, and the first round's h."""
        y, (saved, _) = self.forward(self._of_x)
        return y, self.own.product(saved)

    def resume(self, grads: Grads, fetch: Callable[[Callable[[], list[Array]]], list[Array]]) -> Any:
        """Return what `forward` keeps. `fetch` returns h, given a function that works it out again."""
        x = self._packed(self.own.x, X)
        call, arguments = self._call(x, 0, None)
        (h,) = fetch(lambda: [arguments.product(executor.recompute(call.wanting(self._of_x), arguments, None))])
        return self._kept(arguments.resume(call.wanting(grads), h), x)

    @property
    def _of_x(self) -> Grads:
        return self.own.x.dtype, *[None] * (len(self.own) - 1)

    def _kept(self, saved: Any, x: Any) -> Any:
        return saved, x if isinstance(self.exchange, exchange.AllToAll) else None

    def backward(self, grads: Grads, kept: Any, dy: Array) -> Experts:
        (saved, x), exchange = kept, self.exchange
        # The kernels give dx only in the dtype of x. The gradient of down's bias sums dy as it is.
        narrow, dy = (None if grads[0] is None else dy.dtype, *grads[1:]), lax.collapse(dy, 0, -1)
        sent = self._packed(dy, DY) if self.own.down_bias is None else dy

        def part(round: Any, saved: Any) -> Experts:
            rows = wire.unpacked(exchange.tokens(sent, round))
            found: Experts = executor.backward(saved, narrow, rows, self._arguments(None, round))
            dx = found.x if found.x is None or not self.summed else exchange.to_tokens(found.x, round)
            return found._replace(
                x=dx, weights=None if found.weights is None else exchange.to_slots(found.weights, round)
            )

        def more(round: Any, total: Experts) -> Experts:
            found = part(round, executor.forward(*self._call(x, round, grads))[1])
            amaxes = jax.tree.map(jnp.maximum, total.factors, found.factors)
            return jax.tree.map(jnp.add, total, found)._replace(factors=amaxes)

        found = exchange.later(part(0, saved), more, self.others)
        return found._replace(factors=partitioning.largest(found.factors, self.others))

    def _packed(self, values: Array, tensor: int) -> Any:
        return wire.packed(values, self.recipe.formats_by_tensor()[tensor]) if self.exchange.axes else values

    def _call(self, x: Any, round: Any, grads: Grads | None) -> tuple[executor.Call, Experts]:
        arguments = self._arguments(wire.unpacked(self._brought(self.exchange.tokens, x, round)), round)
        return arguments.call(self.recipe, self.form).wanting(grads), arguments

    def _brought(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Return an exchange's result. On Auto axes it comes from a loop of one turn, which XLA then unrolls.

        The partitioner gives new channels to the collectives outside loops. XLA would then not merge backward's
        exchange with forward's.
        """
        bring = functools.partial(function, *arguments)
        if not (self.late and self.exchange.axes):
            return bring()
        start = 0, jax.tree.map(jnp.zeros_like, jax.eval_shape(bring))
        return lax.while_loop(lambda turn: turn[0] < 1, lambda turn: (turn[0] + 1, bring()), start)[1]

    def _arguments(self, x: Array | None, round: Any) -> Experts:
        own, exchange = self.own, self.exchange
        ids = self._brought(exchange.slots, own.ids, round, -1) - exchange.first
        seed = None if own.seed is None else own.seed.at[0].add(jnp.uint32(round))
        return own._replace(x=x, weights=self._brought(exchange.slots, own.weights, round), ids=ids, seed=seed)
