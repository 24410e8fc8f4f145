"""Ops on Auto mesh axes, where only the compiler knows the shardings, and asks for one device's program.

An op stands in the program as a call whose text says how to make the op again. So any process can compile it.
"""

import contextvars
import dataclasses
import functools
import hashlib
import itertools
import re
import uuid
import weakref
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import Any

import jax
import numpy as np
from jax import Array, lax
from jax.interpreters import mlir, partial_eval
from jax.sharding import AbstractMesh, AxisType, NamedSharding, PartitionSpec

from octavo.jax import _private, backends, bridge, spelling
from octavo.jax.mesh import plan
from octavo.jax.mesh.plan import Dim, Dims, Op, Shard, Spec

TARGET = "octavo_sharded"
# While a function is traced only to find its ops: the list that takes their `make`.
_SOUGHT: contextvars.ContextVar[list[Any] | None] = contextvars.ContextVar("sought", default=None)
# Ops that no text can describe, such as those with a user's activation, for as long as their programs live.
_LOCAL: weakref.WeakValueDictionary[str, Op] = weakref.WeakValueDictionary()


def made(make: Callable[..., Op]) -> Callable[..., Op]:
    """Return `make`, for ops that know their origin. A `backends.local` function may call this once."""
    call = backends.TRACING.get()
    if (sought := _SOUGHT.get()) is not None:
        sought.append(make)
    return lambda *arguments: dataclasses.replace(make(*arguments), origin=(call, arguments, ()))


def _remade(origin: Any, mesh: AbstractMesh) -> Op:
    (function, options, types), arguments, changes = origin
    sought: list[Any] = []

    def seek(*arrays: Any) -> None:
        _SOUGHT.set(sought)
        backends.TRACING.set(origin[0])
        function(options, *arrays)

    with jax.sharding.use_abstract_mesh(mesh), backends.lenient():
        contextvars.copy_context().run(jax.eval_shape, seek, *types)
    (make,) = sought
    return functools.reduce(_changed, changes, dataclasses.replace(make(*arguments), origin=(*origin[:2], ())))


def _changed(op: Op, change: tuple[Any, ...]) -> Op:
    """Return the op after `_batched` or `_narrowed`, whose other arguments are the change."""
    new, (*origin, changes) = _batched(op, *change) if len(change) == 2 else _narrowed(op, *change), op.origin
    return dataclasses.replace(new, origin=(*origin, (*changes, change)))


def run(op: Op, operands: Sequence[Array], mesh: AbstractMesh) -> list[Array]:
    """Return the op's results, on a mesh whose axes are all Auto."""
    if not jax.config.jax_use_shardy_partitioner:  # type: ignore[attr-defined]
        # The other partitioner would end the process.
        raise NotImplementedError("on Auto mesh axes, Octavo needs jax_use_shardy_partitioner, which is JAX's default")
    ring, tokens = op.labels.ring, op.labels.tokens

    def pinned(x: Array, dims: Dims, by_tokens: bool) -> Array:
        # The rule alone would spread the ring's axis to both sides of a collective.
        spec = [ring if dim.ring and (by_tokens or dim.label != tokens) and dim.block == 1 else None for dim in dims]
        if not ring or ring not in spec:
            return x
        free = PartitionSpec(*(axis or PartitionSpec.UNCONSTRAINED for axis in spec))
        return lax.with_sharding_constraint(x, NamedSharding(mesh, free))

    operands = [pinned(x, dims, False) for x, dims in zip(operands, op.operands, strict=True)]
    results = zip(_sharded.bind(*operands, op=op, mesh=mesh), op.results, strict=True)
    # A constraint allows a dimension no other axis, and a matrix's tokens may have the data-parallel ones too.
    return [pinned(y, result.dims, y.ndim > 2 or mesh.size == mesh.shape.get(ring)) for y, result in results]


def _avals(*_: Any, op: Op, mesh: AbstractMesh) -> list[Any]:
    sharding = NamedSharding(mesh, PartitionSpec())
    return [jax.core.ShapedArray(result.shape, np.dtype(result.dtype), sharding=sharding) for result in op.results]


def _batch(operands: Sequence[Array], places: Sequence[int | None], *, op: Op, mesh: AbstractMesh) -> Any:
    size = next(x.shape[place] for x, place in zip(operands, places, strict=True) if place is not None)
    return _sharded.bind(*operands, op=_changed(op, (size, tuple(places))), mesh=mesh), [0] * len(op.results)


def _batched(op: Op, size: int, places: Sequence[int | None]) -> Op:
    dim = Dim(f"batch{len(op.labels.sizes)}")

    def body(shard: Shard, *local: Array) -> Sequence[Array]:
        return jax.vmap(functools.partial(op.body, shard), tuple(places))(*local)

    return Op(
        body,
        [d if i is None else (*d[:i], dim, *d[i:]) for d, i in zip(op.operands, places, strict=True)],
        [result._replace(shape=(size, *result.shape), dims=(dim, *result.dims)) for result in op.results],
        op.labels._replace(sizes={**op.labels.sizes, dim.label: size}),
    )


def _prune(used: list[bool], equation: Any) -> tuple[list[bool], Any]:
    """XLA cannot drop a part of a launch, such as the last GEMM of a forward that `checkpoint` runs again."""
    if any(used) and not all(used):
        parameters = equation.params | {"op": _changed(equation.params["op"], (tuple(used),))}
        equation = equation.replace(outvars=[*itertools.compress(equation.outvars, used)], params=parameters)
    return [any(used)] * len(equation.invars), equation if any(used) else None


def _narrowed(op: Op, used: Sequence[bool]) -> Op:
    def body(shard: Shard, *local: Array) -> Sequence[Array]:
        whole = jax.make_jaxpr(functools.partial(op.body, shard))(*local)
        part, _ = partial_eval.dce_jaxpr(whole.jaxpr, used, instantiate=True)
        return jax.core.eval_jaxpr(part, whole.consts, *local)

    return dataclasses.replace(op, body=body, results=[*itertools.compress(op.results, used)])


def _lower(ctx: mlir.LoweringRuleContext, *operands: Any, op: Op, mesh: AbstractMesh) -> Any:
    def whole(*arrays: Array) -> list[Array]:
        return [y.astype(result.dtype) for y, result in zip(op.body(Shard(), *arrays), op.results, strict=True)]

    program, axes = ctx.module_context, ctx.module_context.axis_context
    if getattr(axes, "num_devices", 0) == 1 or set(getattr(axes, "manual_axes", ())) >= set(mesh.axis_names):
        return mlir.lower_fun(whole)(ctx, *operands)
    # The persistent cache never sees a device's program, so this stands for all else that decides it.
    build = _sources(), backends.forced(), bridge.refusal(program.platforms) is None
    place = mesh.axis_sizes, mesh.axis_names, tuple(program.platforms), build
    try:
        text = spelling.write((op.origin, *place))
    except spelling.Unspellable as error:
        if program.lowering_parameters.for_export:
            raise NotImplementedError(f"on Auto mesh axes, {error}; use Explicit ones to export it") from error
        _LOCAL[name := uuid.uuid4().hex] = op
        program.add_keepalive(op)
        text = spelling.write((name, *place))
    _private.allow_export(TARGET)
    labels = _labels("operand", op.operands), _labels("result", [result.dims for result in op.results])
    return _private.partitioned(ctx, TARGET, text, operands, *labels)


@functools.cache
def _sources() -> str:
    root = Path(spelling.__file__).parents[1]
    paths = [path for pattern in ("*.py", "jax/**/*.py", "plan/*.py", "hopper/*.py") for path in root.glob(pattern)]
    return hashlib.sha256(b"".join(map(Path.read_bytes, sorted(paths)))).hexdigest()[:16]


def _labels(side: str, arrays: Sequence[Dims]) -> list[list[str]]:
    """Return one side of the Shardy rule, by which shardings spread between the dimensions that have one label."""
    return [[dim.label or f"{side}{i}_{j}" for j, dim in enumerate(dims)] for i, dims in enumerate(arrays)]


def _partition(text: bytes, shapes: Any, held: Any, results: Any, placed: Any) -> Any:
    origin, sizes, names, platforms, _ = spelling.read(text)
    mesh = AbstractMesh(sizes, names, (AxisType.Auto,) * len(names))
    op = _LOCAL[origin] if isinstance(origin, str) else _remade(origin, mesh)
    if [shape.dimensions() for shape in results] != [tuple(result.shape) for result in op.results]:
        raise ValueError("this release of Octavo gives an op other results than the program has: export it again")
    wanted = _read(results, placed, mesh)
    shard = dataclasses.replace(plan.choose(op, mesh, _read(shapes, held, mesh), wanted), late=True)
    inputs = [shard.spec(dims) for dims in op.operands]
    outputs = [plan.placed(shard, *pair, mesh) for pair in zip(op.results, wanted, strict=True)]

    def body(*local: Array) -> list[Array]:
        return [plan.reduced(shard, *each) for each in zip(op.results, outputs, op.body(shard, *local), strict=True)]

    taken, given = (
        [_private.compilers_sharding(NamedSharding(mesh, plan.partition_spec(spec)), len(spec)) for spec in side]
        for side in (inputs, outputs)
    )
    parts = [sharding.tile(shape) for sharding, shape in zip(taken, shapes, strict=True)]
    local = [jax.ShapeDtypeStruct(part.dimensions(), part.numpy_dtype()) for part in parts]
    # The mesh that is set during compilation would put sharding constraints on local arrays.
    with jax.sharding.use_abstract_mesh(AbstractMesh((), ())):
        program = _private.bytecode(body, local, mesh, platforms)
    # A callback is an index into its own program's list, so here it would name another.
    if re.search(rb"_python_[cg]pu_callback", program):
        raise NotImplementedError("on Auto mesh axes, an activation must make no callback, such as jax.debug.print")
    return program, taken, given


def _read(shapes: Any, shardings: Any, mesh: AbstractMesh) -> list[Spec]:
    return [_spec(sharding, len(shape.dimensions()), mesh) for shape, sharding in zip(shapes, shardings, strict=True)]


def _spec(sharding: Any, ndim: int, mesh: AbstractMesh) -> Spec:
    """Return the whole mesh axes that split each dimension. Shardy also uses parts of axes, which JAX cannot name."""
    if sharding is None:
        return ((),) * ndim
    # With as many elements as devices along each dimension, no split is uneven.
    slices = _private.slices(sharding, (mesh.size,) * ndim, mesh.size)
    starts = np.array([[part.start or 0 for part in parts] for parts in slices])
    starts = starts.reshape(*mesh.axis_sizes, ndim)
    spec = []
    for dimension in range(ndim):
        steps = {name: np.unique(np.diff(starts[..., dimension], axis=i)) for i, name in enumerate(mesh.axis_names)}
        strides = {name: step[0] for name, step in steps.items() if len(step) == 1 and step[0] > 0}
        spec.append(tuple(sorted(strides, key=strides.__getitem__, reverse=True)))
    return tuple(spec)


_sharded = backends.primitive("octavo_sharded", _avals, _batch)
mlir.register_lowering(_sharded, _lower, cacheable=False)
partial_eval.dce_rules[_sharded] = _prune
_private.register_partitioner(TARGET, _partition)
