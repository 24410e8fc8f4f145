"""A grouped layer on a mesh. Each shard runs one device's plans, so blocks and scales restart at it."""

from typing import Any

from jax import Array

from octavo.jax import backends, partitioning
from octavo.jax.gradients import Grads
from octavo.jax.mesh import layer
from octavo.jax.mesh.layer import Layer
from octavo.jax.mesh.plan import Dim, Labels, Result, Shard
from octavo.jax.ops.gemm.sharded_groups import held
from octavo.jax.ops.plans import executor
from octavo.jax.ops.plans.layers import Linear
from octavo.jax.ops.quantize import wire
from octavo.recipes import Recipe

_T, _E, _K, _N = map(Dim, "tekn")


@backends.local
def grouped_dense(options: tuple[Recipe, Any], x: Array, kernel: Array, bias: Any, factors: Any, *others: Any) -> Array:
    """Return x [T, K] by kernel [E, K, N]. `others` are the seed, all groups' sizes, and the kernel's first group."""
    recipe, sums = options

    def own(shard: Shard, rows: Array, kernel: Array, bias: Any, factors: Any, seed: Any, *routing: Any) -> Any:
        """Return the shard's groups and arguments. In backward the rows are dy."""
        groups = held(shard, routing[0], routing[1], len(kernel), rows.shape[0])
        seed = partitioning.vary_seed(seed, shard.axes(_T, _E, _N))
        return groups, Linear(groups.first(rows), kernel, layer.once(shard, bias, _K), factors, seed, groups.sizes)

    def forward(shard: Shard, grads: Grads | None, *given: Any) -> tuple[Array, Any]:
        groups, arguments = own(shard, *given)
        # Each row comes from one shard of the experts, so their sum is exact in any dtype.
        y, saved = executor.forward(arguments.call(recipe, partial=bool(shard.axes(_K))).wanting(grads), arguments)
        return groups.back(y), saved

    def keep(shard: Shard, grads: Grads, *given: Any) -> Any:
        arguments = own(shard, *given)[1]
        return executor.recompute(arguments.call(recipe).wanting(grads), arguments)

    def backward(shard: Shard, grads: Grads, saved: Any, dy: Array, _: Any, *given: Any) -> list[Array | None]:
        groups, arguments = own(shard, dy, *given)
        of_x = grads[0] if grads[0] is None or shard.axes(_N) else dy.dtype
        dx, dkernel, dbias, amaxes, *_ = executor.backward(saved, (of_x, *grads[1:]), arguments.x, arguments)
        amaxes = partitioning.largest(amaxes, shard.axes(_T, _K, _N))
        return [None if dx is None else groups.back(dx), dkernel, dbias, amaxes]

    labels = Labels(dict(zip("tekn", (x.shape[0], *kernel.shape), strict=True)), first=("e",), sums=sums)
    return layer.apply(
        Layer(labels, Result((x.shape[0], kernel.shape[2]), x.dtype, (_T, _N), ("e", "k")), forward, backward, keep),
        layer.array(x, (_T, _K), ("e", "n")),
        layer.array(kernel, (_E, _K, _N), ("t",), wire.compact(kernel, recipe, x.dtype, 1, (_K, _N))),
        layer.array(bias, (_E, _N), ("t",)),
        layer.factors(factors, (Dim(), Dim(), _E)),
        *map(layer.array, others),
    )
