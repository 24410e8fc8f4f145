"""RMSNorm and a gated MLP as one plan, in which the norm's result and the activation exist only in FP8."""

from collections.abc import Sequence
from typing import Any

import jax
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from octavo.activations import Activation
from octavo.formats import BLOCK
from octavo.hopper import norm as kernels
from octavo.jax import backends, partitioning
from octavo.jax.activations import AnyActivation
from octavo.jax.bridge import NAMES
from octavo.jax.gradients import Grads
from octavo.jax.mesh import layer, plan, run
from octavo.jax.mesh.plan import Dim, Labels, Result, Shard
from octavo.jax.ops.plans import executor
from octavo.jax.ops.plans.layers import FeedForward
from octavo.jax.ops.quantize import wire
from octavo.plan.block_steps import Norm
from octavo.recipes import DEFAULT, Recipe


def takes(given: FeedForward, recipe: Recipe, form: AnyActivation) -> bool:
    """Whether the plan serves these arguments. It sums nothing over devices, so only the tokens may stay split."""
    (width, outputs), hidden, dtype = given.down.shape, given.x.shape[-1], NAMES[given.x.dtype.name]
    if recipe.formats_key != DEFAULT.formats_key or callable(form) or not form.sigmoid_gate:
        return False
    if not given.x.size * width or width % BLOCK or outputs != hidden or not kernels.takes(hidden, *[dtype] * 3):
        return False
    mesh = partitioning.mesh_of(given)
    split = {axis for each in jax.tree.leaves(given) for axis in sum(plan.spec_of(each), ()) if mesh.shape[axis] > 1}
    return run.planned_early(mesh) and split <= {*sum(plan.spec_of(given.x)[:-1], ())}


@backends.local
def feed_forward(options: tuple[Recipe, Activation, Norm, Any, str], whole: FeedForward) -> Array:
    """The tokens may have any dimensions, and gate_up may be [H, 2, F]. The last option names what is kept."""
    (recipe, form, norm, sums, name), (whole, *_) = options, partitioning.vary_layer(whole, None, None)
    x, names = whole.x, tuple(f"t{i}" for i in range(whole.x.ndim - 1))
    dims = (*map(Dim, names), Dim())

    def own(values: Array, others: Sequence[Any]) -> FeedForward:
        given = FeedForward(values.reshape(1, -1, x.shape[-1]), *others)
        bias = None if given.gate_up_bias is None else given.gate_up_bias.ravel()
        return given._replace(gate_up=lax.collapse(given.gate_up, 1), gate_up_bias=bias)

    def forward(shard: Shard, grads: Grads | None, x: Array, *others: Any) -> tuple[Array, Any]:
        arguments = own(x, others)
        y, saved = executor.forward(arguments.call(recipe, form, norm).wanting(grads), arguments)
        return y.reshape(x.shape), saved._replace(kept=checkpoint_name(saved.kept, name)) if name else saved

    def backward(shard: Shard, grads: Grads, saved: Any, dy: Array, _: Any, *others: Any) -> list[Array | None]:
        arguments = own(dy, others)
        return layer.shaped(executor.backward(saved, grads, arguments.x, arguments), [dy, *others])

    def parameter(value: Any) -> layer.Argument:
        is_kernel = value is whole.gate_up or value is whole.down
        return layer.array(value, None, names, wire.compact(value, recipe, x.dtype) if is_kernel else None)

    labels = Labels(dict(zip(names, x.shape, strict=False)), first=names, sums=sums)
    described = layer.Layer(labels, Result(x.shape, x.dtype, dims), forward, backward)
    return layer.apply(described, layer.array(x, dims), *map(parameter, whole[1:]))
