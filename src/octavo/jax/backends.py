"""The one place that picks a backend. Only lowering knows the platform, so a primitive carries each until then."""

import contextlib
import contextvars
import functools
import os
import warnings
from collections.abc import Callable, Hashable, Iterator, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.core import ShapedArray
from jax.extend.core import Primitive
from jax.interpreters import ad, batching, mlir, partial_eval

from octavo.jax import bridge, gradients, spelling

BACKENDS = ("hopper", "xla", "reference")
Function = Callable[..., Any]
# The innermost `local` function that is being traced, its options and the types of its arguments.
TRACING: contextvars.ContextVar[tuple[Function, Hashable, Any]] = contextvars.ContextVar("tracing")


def forced() -> str:
    name = os.environ.get("OCTAVO_BACKEND", "").strip().lower()
    if name and name not in BACKENDS:
        raise ValueError(f"for JAX, OCTAVO_BACKEND must be one of {list(BACKENDS)} or unset, got {name!r}")
    return name


@contextlib.contextmanager
def lenient() -> Iterator[None]:
    """A user may forbid implicit promotions, to check their own code. Octavo's means those that it has."""
    with jax.numpy_rank_promotion("allow"), jax.numpy_dtype_promotion("standard"):
        yield


def local(function: Function) -> Function:
    """Compile `function(options, *arrays)` once for each value of the options and of OCTAVO_BACKEND."""

    def traced(_backend: str, options: Hashable, *arguments: Any) -> Any:
        token = TRACING.set((function, options, spelling.types(arguments)))
        try:
            with lenient():
                return function(options, *arguments)
        finally:
            TRACING.reset(token)

    spelling.known(function)
    traced.__name__ = traced.__qualname__ = f"octavo_{function.__name__}"
    compiled = jax.jit(traced, static_argnums=(0, 1))
    return functools.wraps(function)(lambda *arguments: compiled(forced(), *arguments))


class _Call(NamedTuple):
    reference: Function
    hopper: Function
    xla: Function
    options: Hashable
    tree: Any
    results: tuple[tuple[tuple[int, ...], Any], ...]
    forced: str
    refusal: str | None
    plain: bool
    narrow: Function | None
    # For each vmap around the call, from the inside out: which arguments it maps.
    mapped: tuple[tuple[bool, ...], ...] = ()

    def __repr__(self) -> str:
        return f"{self.reference.__module__}.{self.reference.__name__}"


def either(
    reference: Function,
    hopper: Function,
    options: Hashable,
    *arguments: Any,
    refusal: str | None = None,
    plain: bool = False,
    narrow: Function | None = None,
    xla: Function | None = None,
) -> Any:
    """Return `reference(options, *arguments)`, or on Hopper `hopper` of the same, whose results have the same types.

    `refusal` says why the kernels cannot take these arguments. A `plain` call has an unquantised operand: XLA's own
    matmuls may serve it, so it neither warns nor raises. `narrow(options, first)` returns the options that give only
    the first result, or only the others. `xla` takes the reference's place on other GPUs.
    """
    leaves, tree = jax.tree.flatten(arguments)
    results, result_tree = jax.tree.flatten(results_of(reference, options, *arguments))
    types, backend = tuple((result.shape, result.dtype) for result in results), forced()
    # With an empty operand there is nothing to multiply, and TMA cannot describe it.
    if any(0 in leaf.shape for leaf in leaves):
        backend = "reference"
    call = _Call(reference, hopper, xla or reference, options, tree, types, backend, refusal, plain, narrow)
    return jax.tree.unflatten(result_tree, _either_p.bind(*leaves, call=call) if results else [])


def results_of(function: Function, options: Hashable, *arguments: Any) -> Any:
    """Return the shapes and dtypes of `function(options, *arguments)`, whatever the arguments' shardings."""
    return jax.eval_shape(functools.partial(function, options), *spelling.types(arguments))


def _choose(call: _Call, platforms: Sequence[str]) -> str:
    if call.forced in ("reference", "xla"):
        return call.forced
    # Whoever forces the kernels may be exporting for another machine.
    refusal = bridge.refusal(platforms, here=not call.forced) or call.refusal
    if refusal is None:
        return "hopper"
    if not call.plain and call.forced:
        raise RuntimeError(f"OCTAVO_BACKEND={call.forced} cannot serve this call: {refusal}")
    if not {"cuda", "rocm"} & set(platforms):
        return "reference"
    if not call.plain:
        _warn_once(refusal)
    return "xla"


@functools.cache
def _warn_once(why: str) -> None:
    warnings.warn(f"Octavo is using XLA's slower products in place of its kernels: {why}", RuntimeWarning, stacklevel=2)


def _types(*arguments: Any, call: _Call) -> list[ShapedArray]:
    # Inside shard_map, results vary over the axes that any argument does.
    varying = frozenset().union(*[argument.manual_axis_type.varying for argument in arguments])
    manual = arguments[0].manual_axis_type.update(varying=varying)
    sharding = jax.NamedSharding(max((a.sharding.mesh for a in arguments), key=lambda m: len(m.axis_names)), jax.P())
    return [ShapedArray(shape, dtype, sharding=sharding, manual_axis_type=manual) for shape, dtype in call.results]


def _lower(context: Any, *operands: Any, call: _Call) -> Any:
    name = _choose(call, context.module_context.platforms)
    on_hopper, backend = name == "hopper", getattr(call, name)

    def flat(*leaves: Array) -> list[Array]:
        return jax.tree.leaves(backend(call.options, *call.tree.unflatten(leaves)))

    function: Function = flat
    for mapped in call.mapped:
        axes = tuple(0 if each else None for each in mapped)
        function = functools.partial(_in_turn, function, mapped) if on_hopper else jax.vmap(function, axes)
    # Both backends see one device's arrays, and no mesh.
    before, after = ([ShapedArray(a.shape, a.dtype) for a in side] for side in (context.avals_in, context.avals_out))
    with lenient():
        return mlir.lower_fun(function)(context.replace(avals_in=before, avals_out=after), *operands)


def _prune(used: list[bool], equation: Any) -> tuple[list[bool], Any]:
    """Under `jax.checkpoint`, forward wants only a layer's result, and backward may want only what the layer keeps."""
    call, first, others = equation.params["call"], used[0], any(used[1:])
    if first != others and len(used) > 1 and call.narrow is not None:
        part = slice(1) if first else slice(1, None)
        call = call._replace(options=call.narrow(call.options, first), results=call.results[part], narrow=None)
        equation = equation.replace(outvars=equation.outvars[part], params={"call": call})
    return [first or others] * len(equation.invars), equation if first or others else None


def _in_turn(function: Function, mapped: Sequence[bool], *leaves: Array) -> Any:
    def one(members: list[Array | None]) -> Any:
        return function(*[leaf if member is None else member for leaf, member in zip(leaves, members, strict=True)])

    return lax.map(one, [leaf if each else None for leaf, each in zip(leaves, mapped, strict=True)])


def _batch(leaves: Sequence[Array], axes: Sequence[int | None], *, call: _Call) -> tuple[list[Array], list[int]]:
    mapped = tuple(axis is not None for axis in axes)
    leaves = [leaf if axis is None else jnp.moveaxis(leaf, axis, 0) for leaf, axis in zip(leaves, axes, strict=True)]
    size = leaves[mapped.index(True)].shape[0]
    results = tuple(((size, *shape), dtype) for shape, dtype in call.results)
    call = call._replace(results=results, mapped=(*call.mapped, mapped))
    return _either_p.bind(*leaves, call=call), [0] * len(results)


def primitive(name: str, types: Function, batch: Function) -> Primitive:
    """Return a primitive with several results and no derivative, which is compiled even when it is called eagerly."""

    def run(*leaves: Array, **parameters: Any) -> Any:
        with jax.disable_jit(False):
            return jax.jit(functools.partial(made.bind, **parameters))(*leaves)

    made = Primitive(name)
    made.multiple_results = True
    made.def_impl(run)
    made.def_abstract_eval(types)
    ad.primitive_jvps[made], batching.primitive_batchers[made] = gradients.refuse, batch
    return made


_either_p = primitive("octavo", _types, _batch)
mlir.register_lowering(_either_p, _lower)
partial_eval.dce_rules[_either_p] = _prune
