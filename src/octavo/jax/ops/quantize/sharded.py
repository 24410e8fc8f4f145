"""Quantisation on a mesh."""

from collections.abc import Iterable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from octavo.formats import Format
from octavo.jax import backends, gradients, groups, partitioning
from octavo.jax.mesh import run
from octavo.jax.mesh.plan import Axes, Dim, Dims, Labels, Op, Result, Shard
from octavo.jax.ops.quantize import local, reference
from octavo.jax.ops.quantize.reference import Options
from octavo.jax.quantized import Quantized


@backends.local
def quantize(options: Options, x: Array, sizes: Array | None, factor: Array | None, seed: Array | None) -> Quantized:
    """`local.quantize`, with the values that one device gives. A dimension is gathered if shards cut its blocks.

    A scale that spans shards costs an all-reduce of amaxes. With groups, a scale for the tensor gathers x.
    """
    format, axis = options
    dims = [Dim(f"x{i}") for i in range(x.ndim)]
    if sizes is not None:
        # Blocks that restart at groups have no place that is known in advance.
        rows = format.per_line and axis == -1
        spanned = format.scale == "two_level" or format.per_tensor
        dims = [dims[0] if rows else Dim(), Dim() if spanned else dims[1]]
    along, across = dims[axis], dims[-3 - axis] if axis >= -2 else Dim()
    shapes = backends.results_of(reference.quantize, options, x, sizes, factor, seed)
    leaves = jax.tree.leaves(shapes.replace(group_sizes=None))
    given, tree = jax.tree.flatten((x, sizes, factor, seed))

    @backends.lenient()
    def body(shard: Shard, *arrays: Array) -> list[Array]:
        x, sizes, factor, seed = jax.tree.unflatten(tree, arrays)
        seed = partitioning.vary_seed(seed, shard.axes(*dims))
        if sizes is None:
            q = of_shard(x, format, axis, shard.axes(along), shard.axes(across), factor, seed)
        elif format.block[1] is None and axis == -1 and shard.axes(along):
            live = groups.live(x, own_sizes(shard, dims[0], sizes, x.shape[0]))
            q = of_shard(live, format, axis, shard.axes(along), (), None, seed)
        else:
            q = local.quantize(options, x, own_sizes(shard, dims[0], sizes, x.shape[0]), factor, seed)
        return jax.tree.leaves(q.replace(group_sizes=None))

    operands = [tuple(dims), *[(Dim(),) * array.ndim for array in given[1:]]]
    if factor is not None and sizes is None:
        operands[1] = tuple(dims[:-2])
    results = [Result(leaf.shape, leaf.dtype, d) for leaf, d in zip(leaves, leaf_dims(shapes, dims), strict=False)]
    labels = Labels({f"x{i}": size for i, size in enumerate(x.shape)}, steps((shapes, dims)))
    found = run.run(Op(body, operands, results, labels), given, partitioning.mesh_of(given))
    return jax.tree.unflatten(jax.tree.structure(shapes), found if sizes is None else [*found, sizes])


def own_sizes(shard: Shard, rows: Dim, sizes: Array, length: int) -> Array:
    """Return how many of each group's rows are among this shard's `length`."""
    if not shard.axes(rows):
        return sizes
    total = length * jax.lax.axis_size(shard.axes(rows))
    bounds = jnp.clip(groups.offsets(sizes, total) - shard.start(rows, length), 0, length)
    return groups.derived(jnp.diff(bounds), sizes, total)


def of_shard(
    x: Array,
    format: Format,
    axis: int,
    along: Axes,
    across: Axes,
    factor: Array | None = None,
    seed: Array | None = None,
    stacked: int | None = None,
) -> Quantized:
    """Quantise a shard of matrices, whose `axis` is split over the mesh axes `along` and whose other over `across`.

    A scale that spans a split axis comes from the amax of all its shards. With `stacked`, x is one matrix that was cut
    along that axis, -2 or -1, into a stack.
    """
    line, whole = (along, stacked == axis), (along + across, stacked is not None)
    # In the order in which `scale` asks for them.
    spans = [whole if format.per_tensor else line] * (format.block[1] is None) + [whole] * (format.scale == "two_level")
    if factor is not None or not any(axes or stack for axes, stack in spans):
        factor = None if factor is None else jnp.broadcast_to(factor, x.shape[:-2])
        return local.quantize(Options(format, axis), x, None, factor, seed)

    def share(amax: Array) -> Array:
        axes, stack = spans.pop(0)
        return jnp.broadcast_to(partitioning.largest(amax.max(0) if stack else amax, axes), amax.shape)

    # The kernels take no amax from outside, and XLA makes two fused passes of this, as they do.
    return reference.quantize(Options(format, axis), gradients.last(x), None, None, seed, share)


def leaf_dims(q: Quantized, dims: Sequence[Dim]) -> list[Dims]:
    """Return the dimensions of each leaf of `q`, given those of its values. Scales follow their data."""
    lines = list(dims)
    along, (height, width) = lines.pop(q.axis), q.format.block
    if q.rows is not None:
        lines, along = [Dim(), *lines], Dim()

    def blocks(dim: Dim, length: int | None) -> Dim:
        return Dim() if length is None else dim._replace(block=length)

    stack, last = lines[:-1], lines[-1:]
    leaves = [
        (*lines, blocks(along, 1 + q.format.packed)),
        (*stack, *(blocks(dim, height) for dim in last), blocks(along, width)),
    ]
    if q.global_scales is not None:
        leaves.append(
            (*(dim if size > 1 else Dim() for dim, size in zip(lines, q.global_scales.shape, strict=False)), Dim())
        )
    return leaves if q.group_sizes is None else [*leaves, (Dim(),)]


def steps(*operands: tuple[Any, Sequence[Dim]]) -> dict[str, int]:
    """Return what the shards of some operands' dimensions must be multiples of, to hold whole blocks and bytes."""
    return multiples(dim for x, dims in operands if isinstance(x, Quantized) for dim in sum(leaf_dims(x, dims), ()))


def multiples(dims: Iterable[Dim]) -> dict[str, int]:
    """Return each label's longest block."""
    return {dim.label: dim.block for dim in sorted(dims, key=lambda dim: dim.block) if dim.label}
