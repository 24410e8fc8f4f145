"""How an op's dimensions are split over a mesh: a pure function of its description and its arrays' shardings."""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from types import MappingProxyType
from typing import Any, NamedTuple, cast

import jax
from jax import Array, lax
from jax.sharding import AbstractMesh, Mesh, PartitionSpec

AnyMesh = Mesh | AbstractMesh
Axes = tuple[str, ...]
# The mesh axes of each dimension of one array.
Spec = tuple[Axes, ...]


class Dim(NamedTuple):
    """A dimension of an array. Those with one label are split alike.

    Attributes:
        label: a key of `Labels.sizes`, or "" for a dimension that is never split.
        block: how many of the label's elements one entry stands for. If shards would cut blocks, it is not split.
        ring: whether it is also split, last of all, over the op's ring.
        loose: whether it is only room for shards' own data, so that it may be split in any way.
    """

    label: str = ""
    block: int = 1
    ring: bool = False
    loose: bool = False


Dims = tuple[Dim, ...]


class Result(NamedTuple):
    """An op's result. If a label in `summed` is split, each shard returns an fp32 part of it."""

    shape: tuple[int, ...]
    dtype: Any
    dims: Dims
    summed: tuple[str, ...] = ()


class Labels(NamedTuple):
    """What an op's dimensions allow.

    Attributes:
        sizes: each label's length.
        steps: for some labels, what a shard's length must be a multiple of.
        first: labels that keep their mesh axes when another label has them too.
        ring: a mesh axis that only dimensions marked `ring` are split over.
        tokens: the label whose chunks go round the ring.
        shared: a label whose mesh axes the other `first` ones may have too. The body then does their exchange.
        sums: the dtype in which the parts of a sum travel.
    """

    sizes: Mapping[str, int]
    steps: Mapping[str, int] = MappingProxyType({})
    first: tuple[str, ...] = ()
    ring: str = ""
    tokens: str = ""
    shared: str = ""
    sums: Any = "float32"


@dataclass(frozen=True, eq=False)
class Op:
    """A `body`, which takes a `Shard` and its part of each operand, and returns its part of each result."""

    body: Callable[..., Sequence[Any]]
    operands: Sequence[Dims]
    results: Sequence[Result]
    labels: Labels
    origin: Any = None  # how another process can make it again: see `auto.made`


@dataclass(frozen=True)
class Shard:
    """A plan, as the body sees it. The default is the only shard of one device.

    Attributes:
        splits: (label, mesh axes, a shard's length) for each label.
        ring: the mesh axis that splits the dimensions marked `ring` further.
        manual: whether the caller's own `shard_map` has split those already.
        idle: the axes of one device, which belong in types but split nothing.
        sums: that of `Labels`.
        gathered: the dimensions of each operand that is split more than the plan takes it.
        late: whether the compiler asked for the plan, as it does on Auto axes.
        rooms: the axes that the compiler gave the loose dimensions of each array.
    """

    splits: tuple[tuple[str, Axes, int], ...] = ()
    ring: str = ""
    ring_size: int = 1
    manual: bool = False
    idle: Axes = ()
    sums: Any = "float32"
    gathered: tuple[Dims, ...] = ()
    late: bool = False
    rooms: tuple[tuple[Dims, Spec], ...] = ()

    def axes(self, *dims: Dim | str) -> Axes:
        """Return the mesh axes that split any of these dimensions or labels."""
        found = [axis for dim in dims for axis in self._named(Dim(dim) if isinstance(dim, str) else dim)]
        return tuple(axis for axis in dict.fromkeys(found) if axis not in self.idle)

    def summed(self, dims: Dims, labels: Sequence[str]) -> Axes:
        """Return the axes along which shards hold parts of an array that is a sum over `labels`."""
        return tuple(axis for axis in self.axes(*labels) if axis not in self.axes(*dims))

    def _named(self, dim: Dim) -> Axes:
        if self.cuts(dim):
            return ()
        own = [axis for label, axes, _ in self.splits if label == dim.label for axis in axes]
        return (*own, self.ring) if dim.ring and self.ring else tuple(own)

    def cuts(self, dim: Dim) -> bool:
        """Whether shards of the dimension's label end inside its blocks, so that each holds all its entries."""
        parts = self.ring_size if dim.ring and not self.manual else 1
        lengths = [
            length // parts
            for label, axes, length in self.splits
            if label == dim.label and (parts > 1 or self._splits(axes))
        ]
        return any(length % dim.block for length in lengths)

    def _splits(self, axes: Axes) -> bool:
        return any(axis not in self.idle for axis in axes)

    def index(self, *dims: Dim | str) -> Array | int:
        """Return this shard's place among those that the dimensions are split into."""
        return lax.axis_index(axes) if (axes := self.axes(*dims)) else 0

    def start(self, dim: Dim, length: int) -> Array | int:
        """Return where this shard's `length` elements start, in the array that the op was given."""
        return lax.axis_index(axes) * length if (axes := self.spec((dim,))[0]) else 0

    def spec(self, dims: Dims) -> Spec:
        loose, spec = tuple(dim for dim in dims if dim.loose), list[Axes]()
        chosen = dict(zip(loose, dict(self.rooms).get(loose, ()), strict=False))
        for dim in dims:
            axes = chosen.get(dim, self._named(dim._replace(ring=False) if self.manual else dim))
            spec.append(tuple(axis for axis in axes if not dim.loose or axis not in sum(spec, ())))
        return tuple(spec)


def choose(op: Op, mesh: AnyMesh, operands: Sequence[Spec], results: Sequence[Spec] = ()) -> Shard:
    """Give each mesh axis to at most one label. Whatever has an axis that its label did not get is gathered."""
    sizes, steps, first, ring, _, shared, sums = op.labels
    ring_size = mesh.shape[ring] if ring else 1
    ringed = {dim.label for dims in (*op.operands, *(r.dims for r in op.results)) for dim in dims if dim.ring}
    taken, splits = {ring}, dict.fromkeys(sizes, cast(Axes, ()))
    for label, wanted in _claims(op, operands, results):
        step = steps.get(label, 1) * (ring_size if label in ringed else 1)
        spare = set(splits.get(shared, ()) if label in first else ())
        spare -= {axis for other, axes in splits.items() if other != shared for axis in axes}
        axes = tuple(axis for axis in wanted if axis not in taken - spare)
        while axes and sizes[label] % (step * count(mesh, axes)):
            axes = axes[:-1]
        if count(mesh, splits[label]) == 1 and axes and sizes[label]:
            splits[label] = axes
            taken.update(axes)
    lengths = tuple((label, axes, sizes[label] // count(mesh, axes)) for label, axes in splits.items())
    idle = tuple(axis for axis, size in mesh.shape.items() if size == 1)
    shard = Shard(lengths, ring, ring_size, ring in mesh.manual_axes, idle, sums)
    pairs = zip(op.operands, operands, strict=True)
    gathered = [dims for dims, spec in pairs if set(sum(spec, ())) - {*sum(shard.spec(dims), ()), *idle}]
    return replace(shard, gathered=tuple(gathered), rooms=tuple(_rooms(op, shard, mesh, [*operands, *results]).items()))


def count(mesh: AnyMesh, axes: Axes) -> int:
    return math.prod(mesh.shape[axis] for axis in axes)


def _rooms(op: Op, shard: Shard, mesh: AnyMesh, specs: Sequence[Spec]) -> dict[Dims, Spec]:
    """Leave loose dimensions as they are split, so that their arrays need not move."""
    found: dict[Dims, Spec] = {}
    for dims, spec in zip([*op.operands, *(result.dims for result in op.results)], specs, strict=False):
        loose = {dim: axes for dim, axes in zip(dims, spec, strict=True) if dim.loose}
        even = all(op.labels.sizes[dim.label] % count(mesh, axes) == 0 for dim, axes in loose.items())
        taken = shard.axes(*(dim for dim in dims if not dim.loose))
        if loose and even and not set(taken) & set(sum(loose.values(), ())):
            found.setdefault(tuple(loose), tuple(loose.values()))
    return found


def _claims(op: Op, operands: Sequence[Spec], results: Sequence[Spec]) -> Iterator[tuple[str, Axes]]:
    def of(arrays: Sequence[Dims], specs: Sequence[Spec]) -> list[tuple[str, Axes]]:
        pairs = [pair for dims, spec in zip(arrays, specs, strict=False) for pair in zip(dims, spec, strict=True)]
        return [(dim.label, axes) for dim, axes in pairs if dim.label and not dim.loose and (axes or dim.block == 1)]

    held = of(op.operands, operands)
    yield from (claim for label in op.labels.first for claim in held if claim[0] == label)
    # A sum that its operands already split alike moves none of them.
    for label in (label for result in op.results for label in result.summed):
        splits = [axes for other, axes in held if other == label]
        if len(splits) > 1:
            yield label, tuple(axis for axis in splits[0] if all(axis in axes for axes in splits))
    yield from of([result.dims for result in op.results], results)
    yield from held


def placed(shard: Shard, result: Result, wanted: Spec, mesh: AnyMesh) -> Spec:
    """Return a result's sharding: the plan's, and scattered over summed axes where `wanted` has them next."""
    spec, summed = list(shard.spec(result.dims)), shard.summed(result.dims, result.summed)
    for place, axes in enumerate(wanted):
        own = spec[place]
        more = tuple(axis for axis in axes[len(own) :] if axis in summed)
        if axes[: len(own) + len(more)] == own + more and result.shape[place] % count(mesh, own + more) == 0:
            spec[place] = own + more
    return tuple(spec)


def reduced(shard: Shard, result: Result, spec: Spec, part: Array) -> Array:
    """Return this shard of a result that `placed` gave `spec`, from its part of the sum."""
    rest = shard.summed(result.dims, result.summed)
    part = part.astype(shard.sums) if rest else part
    for place, (own, axes) in enumerate(zip(shard.spec(result.dims), spec, strict=True)):
        if more := axes[len(own) :]:
            part = lax.psum_scatter(part, more, scatter_dimension=place, tiled=True)
            rest = tuple(axis for axis in rest if axis not in more)
    return (lax.psum(part, rest) if rest else part).astype(result.dtype)


def spec_of(x: Array) -> Spec:
    """Return the Explicit axes that split x."""
    entries = jax.typeof(x).sharding.spec.partitions
    return tuple(() if entry is None else entry if isinstance(entry, tuple) else (entry,) for entry in entries)


def partition_spec(spec: Sequence[Axes]) -> PartitionSpec:
    return PartitionSpec(*(axes or None for axes in spec))
