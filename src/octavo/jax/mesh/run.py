"""Runs an op on whichever kinds of axes the mesh has."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from octavo.jax import _private, partitioning
from octavo.jax.mesh import auto, plan
from octavo.jax.mesh.plan import Op, Shard, Spec


def planned_early(mesh: AbstractMesh) -> bool:
    """Whether the plan follows from types. Else the compiler picks it, which it cannot do inside `shard_map`."""
    # A shard_map cannot split an axis that an enclosing vmap runs along, and the compiler can.
    hidden = *mesh.auto_axes, *_private.vmapped_axes()
    return bool(mesh.manual_axes) or all(mesh.shape[axis] == 1 for axis in hidden)


def from_types(op: Op, operands: Sequence[Array], mesh: AbstractMesh) -> Shard:
    symbolic = any(jax.export.is_symbolic_dim(size) for x in operands for size in x.shape)
    # On Explicit axes JAX would export the program, and then end the process that runs it.
    if symbolic and (mesh.explicit_axes or not planned_early(mesh)):
        raise NotImplementedError("on a mesh, Octavo's ops cannot have symbolic sizes: export each size on its own")
    return plan.choose(op, mesh, [plan.spec_of(x) for x in operands])


def run(op: Op, operands: Sequence[Array], mesh: AbstractMesh, wanted: Sequence[Spec] = ()) -> list[Array]:
    """The results have the Explicit axes of `wanted`, or else those of the plan."""
    op = auto.made(lambda op=op: op)()
    shard = from_types(op, operands, mesh)
    specs = wanted or [shard.spec(result.dims) for result in op.results]
    return mapped(op, shard, operands, mesh, specs)[0] if planned_early(mesh) else compiled(op, operands, mesh, specs)


def compiled(op: Op, operands: Sequence[Array], mesh: AbstractMesh, wanted: Sequence[Spec]) -> list[Array]:
    """Run the op by a plan that the compiler picks. The results have the Explicit axes of `wanted`."""
    if not mesh.explicit_axes:
        return auto.run(op, operands, mesh)
    with jax.sharding.use_abstract_mesh(mesh):
        return jax.sharding.auto_axes(
            lambda *arrays: auto.run(op, arrays, jax.sharding.get_abstract_mesh()),
            out_sharding=[_explicit(mesh, spec) for spec in wanted],
        )(*operands)


def mapped(
    op: Op,
    shard: Shard,
    operands: Sequence[Array],
    mesh: AbstractMesh,
    wanted: Sequence[Spec],
    kept: Sequence[Any] = (),
) -> tuple[list[Array], list[Any]]:
    """Run the op under `shard_map`.

    What the body returns past its results has a meaning only on the shard that made it. It comes back second, and a
    later call with the same `shard` can give it as `kept`, which that body gets after its operands.
    """
    count = len(op.results)
    specs = [plan.placed(shard, result, spec, mesh) for result, spec in zip(op.results, wanted, strict=True)]

    def body(local: Sequence[Array], kept: Sequence[Any]) -> tuple[list[Array], list[Any]]:
        parts = op.body(shard, *local, *jax.tree.map(lambda leaf: leaf[0], kept))
        results = [plan.reduced(shard, *each) for each in zip(op.results, specs, parts[:count], strict=True)]
        return results, jax.tree.map(lambda leaf: leaf[None], list(parts[count:]))

    ring = (shard.ring,) if shard.ring and not shard.manual else ()
    if not (mesh.explicit_axes or ring):
        return body(operands, kept)
    inputs = [shard.spec(dims) for dims in op.operands]
    stacked = plan.partition_spec([shard.axes(*op.labels.sizes) + ring])
    in_specs = [plan.partition_spec(spec) for spec in inputs], jax.tree.map(lambda _: stacked, kept)
    with jax.sharding.use_abstract_mesh(mesh):
        arguments = list(map(functools.partial(_resharded, mesh), operands, inputs)), kept
        results, private = _shard_map(
            body,
            arguments,
            in_specs,
            out_specs=([plan.partition_spec(spec) for spec in specs], stacked),
            # The default is every axis but those that an enclosing vmap runs along.
            axis_names={*mesh.explicit_axes, *ring} if mesh.auto_axes else set(),
        )
        results = list(map(functools.partial(_resharded, mesh), results, wanted))
    return partitioning.vary(results, partitioning.varying_axes(operands)), private


def _shard_map(body: Callable[..., Any], arguments: Any, specs: Any, **options: Any) -> Any:
    """Return `body(*arguments)` under `shard_map`. Empty arguments are made inside it, since they can crash XLA."""
    mesh = jax.sharding.get_abstract_mesh()
    mesh = AbstractMesh(mesh.axis_sizes, mesh.axis_names)

    def own(x: Array, spec: PartitionSpec, given: Array | None) -> Array:
        return jnp.zeros(NamedSharding(mesh, spec).shard_shape(x.shape), x.dtype) if given is None else given

    def local(*given: Any) -> Any:
        return body(*jax.tree.map(own, arguments, specs, given))

    filled = jax.tree.map(lambda x: x if x.size else None, arguments)
    return jax.shard_map(local, in_specs=specs, check_vma=False, **options)(*filled)


def _explicit(mesh: AbstractMesh, spec: Spec) -> PartitionSpec:
    return plan.partition_spec([tuple(axis for axis in axes if axis in mesh.explicit_axes) for axes in spec])


def _resharded(mesh: AbstractMesh, x: Array, spec: Spec) -> Array:
    return jax.sharding.reshard(x, NamedSharding(mesh, _explicit(mesh, spec))) if mesh.explicit_axes else x
