"""A differentiable op on a mesh: one VJP for every forward and backward body."""

import functools
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from octavo.jax import backends, gradients, partitioning, remat, spelling
from octavo.jax.gradients import Grads
from octavo.jax.mesh import auto, plan, run
from octavo.jax.mesh.plan import Dim, Dims, Labels, Op, Result, Shard

F32 = np.dtype(np.float32)


class Compact(NamedTuple):
    """An array in fewer bytes, to gather in its place.

    Attributes:
        pack: takes the whole array, and returns arrays that broadcast against it.
        unpack: takes a shard's parts of those, and returns its part of the array.
        whole: dimensions that must not be split for that to be right.
    """

    pack: Callable[[Array], list[Array]]
    unpack: Callable[..., Array]
    whole: Dims = ()

    def serves(self, shard: Shard, dims: Dims) -> bool:
        return dims in shard.gathered and not shard.axes(*self.whole)


class Argument(NamedTuple):
    """A value, the dimensions of each of its leaves, and the labels that its gradient is summed over."""

    value: Any
    leaves: Sequence[Dims]
    summed: tuple[str, ...] = ()
    amaxes: bool = False  # whether its gradient is those of delayed scaling
    compact: Compact | None = None


def array(
    value: Array | None, dims: Dims | None = None, summed: tuple[str, ...] = (), compact: Compact | None = None
) -> Argument:
    """Describe an array that may be left out. Without `dims`, each shard holds it whole."""
    leaves = [] if value is None else [(Dim(),) * value.ndim if dims is None else dims]
    return Argument(value, leaves, summed, compact=compact)


def factors(value: Array | None, dims: Dims | None = None) -> Argument:
    """Describe the factors of delayed scaling."""
    return array(value, dims)._replace(amaxes=True)


class Carry(NamedTuple):
    """What takes a layer's products from forward to backward on Auto axes, in arrays whose shapes no plan changes.

    Attributes:
        forward: (shard, *arguments) -> its part of the layer's result, and then of each of these `results`.
        resume: (shard, grads, those parts, *arguments) -> what backward needs.
        name: that by which a `checkpoint` policy knows those parts, if any.
    """

    results: Sequence[Result]
    forward: Callable[..., Sequence[Array]]
    resume: Callable[..., Any]
    name: str = ""


@dataclass(frozen=True, eq=False)
class Layer:
    """The bodies of an op with one result. `grads` has the dtype to return for each argument's gradient, or None.

    Attributes:
        forward: (shard, grads or None, *arguments) -> (its part of the result, what backward needs).
        backward: (shard, grads, what it needs, dy, *arguments) -> its part of each gradient. With `recompute` or a
            `carry`, it must not read the first argument.
        recompute: as `forward`, but returns only what backward needs. None if that is nothing.
        carry: takes the place of `recompute` where that would need a product.
    """

    labels: Labels
    result: Result
    forward: Callable[..., tuple[Array, Any]]
    backward: Callable[..., Sequence[Array | None]]
    recompute: Callable[..., Any] | None = None
    carry: Carry | None = None


def apply(layer: Layer, *arguments: Argument) -> Array:
    """Return the layer's result.

    What a shard keeps for backward has a shape that depends on the plan. So it can be kept only if types tell the
    plan; on Auto axes, backward makes it again from the arguments and any `carry`.
    """
    leaves = jax.tree.leaves([argument.value for argument in arguments])
    mesh = partitioning.mesh_of(leaves)
    dims = [each for argument in arguments for each in argument.leaves]
    shard = run.from_types(Op(layer.forward, dims, [layer.result], layer.labels), leaves, mesh)
    early, depth = run.planned_early(mesh), leaves[0].shape[-1]
    # A sum over axes that split the first argument too is scattered, so that the result is split as that is.
    held = {dim.label: axes for dim, axes in zip(dims[0], plan.spec_of(leaves[0]), strict=True) if dim.label}
    place = [plan.placed(shard, layer.result, tuple(held.get(dim.label, ()) for dim in layer.result.dims), mesh)]
    # On Auto axes the layer gets both forms, and XLA drops whichever the plan leaves unread.
    forms = {i: (a.compact, a.leaves[0]) for i, a in enumerate(arguments) if a.compact}
    forms = {i: (form, of) for i, (form, of) in forms.items() if not early or form.serves(shard, of)}
    count, arguments = len(arguments), (*arguments, *[_packed(arguments[i].value, *forms[i]) for i in forms])
    values, described = tuple(a.value for a in arguments), [a._replace(value=None) for a in arguments]
    dims, tree = [each for argument in arguments for each in argument.leaves], jax.tree.structure(values)
    types = [(v.shape, plan.spec_of(v)) if isinstance(v, Array) else ((), ()) for v in values]
    shapes, carry = spelling.types(values), None if early else layer.carry
    stowed = carry.results if carry else []

    def unpacked(shard: Shard, local: Sequence[Any]) -> list[Any]:
        given = list(local[:count])
        for (i, (form, of)), parts in zip(forms.items(), local[count:], strict=True):
            given[i] = form.unpack(*parts) if form.serves(shard, of) else given[i]
        return given

    def widened(shard: Shard, grads: Grads) -> Grads:
        pairs = zip(grads[:count], described, strict=False)
        return tuple(F32 if dtype is not None and shard.summed(a.leaves[0], a.summed) else dtype for dtype, a in pairs)

    def forward_op(grads: Grads | None) -> Op:
        @backends.lenient()
        def body(shard: Shard, *local: Array) -> Sequence[Any]:
            given = unpacked(shard, jax.tree.unflatten(tree, local))
            if carry and grads:
                return carry.forward(shard, *given)
            y, saved = layer.forward(shard, widened(shard, grads) if early and grads else None, *given)
            return (y, saved) if early and grads else (y,)

        return Op(body, dims, [layer.result, *(stowed if grads else ())], layer.labels)

    def backward_op(grads: Grads) -> Op:
        needed, (flat, structure) = _needed(grads), jax.tree.flatten(held_for_backward(shapes))

        @backends.lenient()
        def body(shard: Shard, dy: Array, *local: Any) -> list[Any]:
            wide, given = widened(shard, grads), unpacked(shard, jax.tree.unflatten(structure, local[: len(flat)]))
            recompute = functools.partial(layer.recompute or (lambda *_: None), shard, wide, *given)
            kept = local[len(flat) :]
            saved = carry.resume(shard, wide, kept, *given) if carry else kept[0] if early else recompute()
            parts = layer.backward(shard, wide, saved, dy, *given)
            return [parts[i] for i in needed]

        pairs = zip(described, held_for_backward(shapes), strict=True)
        operands = [each for a, v in pairs if v is not None for each in a.leaves]
        results = [Result(types[i][0], grads[i], described[i].leaves[0], described[i].summed) for i in needed]
        return Op(body, [layer.result.dims, *operands, *(each.dims for each in stowed)], results, layer.labels)

    def held_for_backward(values: Any) -> Any:
        return (None, *values[1:]) if early and (layer.recompute or layer.carry) else values

    make = auto.made(lambda backward, grads: backward_op(grads) if backward else forward_op(grads))

    def forward(grads: Grads | None, *values: Any) -> tuple[Array, list[Any]]:
        op, flat = make(False, grads), jax.tree.leaves(values)
        if early:
            (y,), kept = run.mapped(op, shard, flat, mesh, place)
        else:
            y, *kept = run.compiled(op, flat, mesh, [*place, *(shard.spec(each.dims) for each in op.results[1:])])
            kept = remat.product(checkpoint_name(kept, carry.name) if carry and carry.name else kept, depth)
        return y, kept

    def with_residuals(*primals: Any) -> tuple[Array, Any]:
        grads, values = gradients.needed(*primals), gradients.values(*primals)
        y, kept = forward(grads, *values)
        y = remat.product(y, depth)
        return y, ((gradients.Static(grads), kept), held_for_backward(values))

    def backward(residuals: Any, dy: Any) -> tuple[Array | None, ...]:
        (static, kept), values = residuals
        grads, needed = static.value, _needed(static.value)
        op, wanted = make(True, grads), [types[i][1] for i in needed]
        arrays = [gradients.given(dy), *jax.tree.leaves(values)]
        if early:
            found = run.mapped(op, shard, arrays, mesh, wanted, kept)[0]
        else:
            found = run.compiled(op, arrays + kept, mesh, wanted)
        final = {
            i: gradients.of_factors(each, values[i]) if described[i].amaxes else each
            for i, each in zip(needed, found, strict=True)
        }
        return tuple(map(final.get, range(len(grads))))

    rules = with_residuals, backward, gradients.ROOM if early else len(stowed)
    return gradients.differentiable(lambda *values: forward(None, *values)[0], *rules)(*values)


def _needed(grads: Grads) -> list[int]:
    return [i for i, dtype in enumerate(grads) if dtype is not None]


def _packed(value: Array, form: Compact, dims: Dims) -> Argument:
    """Being a list, it gets no gradient."""
    parts = form.pack(value)
    return Argument(
        parts, [tuple(dim if size > 1 else Dim() for dim, size in zip(dims, x.shape, strict=True)) for x in parts]
    )


def once(shard: Shard, bias: Array | None, *summed: Dim | str) -> Array | None:
    """Return a bias on the first of the shards whose parts are summed, and zeros on the others."""
    return bias if bias is None or not shard.axes(*summed) else jnp.where(shard.index(*summed) == 0, bias, 0)


def shaped(found: Sequence[Any], arguments: Sequence[Any]) -> list[Array | None]:
    """Return the gradients of flattened arguments in the shapes of the arguments."""
    return [None if each is None else each.reshape(like.shape) for each, like in zip(found, arguments, strict=False)]


def split_as(y: Array, spec: plan.Spec) -> Array:
    """Return y with these Explicit axes."""
    if plan.spec_of(y) == spec:
        return y
    return jax.sharding.reshard(y, jax.NamedSharding(jax.typeof(y).sharding.mesh, plan.partition_spec(spec)))


def halves(x: Array) -> Array:
    """[..., 2I] -> [..., 2, I], with the Explicit axes of the last dimension on I."""
    shape, (*others, last) = (*x.shape[:-1], 2, x.shape[-1] // 2), plan.spec_of(x)
    if not last:
        return x.reshape(shape)
    mesh = jax.typeof(x).sharding.mesh
    spec = plan.partition_spec([*others, (), last if shape[-1] % plan.count(mesh, last) == 0 else ()])
    return lax.reshape(x, shape, out_sharding=jax.NamedSharding(mesh, spec))
