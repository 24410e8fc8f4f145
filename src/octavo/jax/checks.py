"""Argument checks that the ops share. They run when a call is traced."""

import functools
import os
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from octavo.formats import Format
from octavo.jax import groups, partitioning
from octavo.limits import MAX_DIMENSION, MAX_GROUPS

FLOATS = ("bfloat16", "float16", "float32")
INTEGERS = ("int32", "int64", "uint32", "int16", "uint16", "int8", "uint8")


def array(name: str, value: object, dtypes: Sequence[str] = FLOATS) -> Array:
    """Return `value`, a JAX or NumPy array or a variable of Flax's, as a JAX array with one of `dtypes`."""
    if not isinstance(value, Array | np.ndarray | np.generic) and not hasattr(value, "__jax_array__"):
        raise TypeError(f"{name} must be an array, got {type(value).__name__}")
    result = jnp.asarray(value)
    if result.dtype.name not in dtypes:
        raise TypeError(f"{name} must have a dtype in {list(dtypes)}, got {result.dtype}")
    sharding = jax.typeof(result).sharding
    # The gradients of the custom VJPs are summed already. JAX marks that of this step as still to be summed.
    return (
        jax.sharding.reshard(result, sharding.update(spec=sharding.spec.update(reduced=frozenset())))
        if sharding.spec.reduced
        else result
    )


def like(name: str, value: Any, *shapes: Sequence[int]) -> None:
    """Check that an array or a `Quantized` has one of `shapes`."""
    if tuple(value.shape) not in map(tuple, shapes):
        allowed = " or ".join(str(list(shape)) for shape in shapes)
        raise ValueError(f"{name} must have shape {allowed}, got {list(value.shape)}")


def optional(name: str, value: object, *shapes: Sequence[int]) -> Array | None:
    """Return a floating-point array that may be left out, such as a bias."""
    if value is None:
        return None
    result = array(name, value)
    like(name, result, *shapes)
    return result


def pair(name: str, values: object, of: str = "") -> Sequence[Any]:
    """Return what a layer takes for each of two kernels."""
    if not isinstance(values, tuple | list) or len(values) != 2:
        raise TypeError(f"{name} must be a pair{of}, one for each kernel, got {type(values).__name__}")
    return values


def dimensions(name: str, shape: Sequence[int], layout: str, least: int, most: int = 64) -> None:
    """Check the number of dimensions, which `layout` spells out for the message, and the size of each."""
    if not least <= len(shape) <= most:
        raise ValueError(f"{name} must have shape {layout}, got {list(shape)}")
    for size in shape:
        at_most(f"each dimension of {name}", size, MAX_DIMENSION)


def at_most(name: str, value: int, limit: int) -> None:
    if not jax.export.is_symbolic_dim(value) and value > limit:
        raise ValueError(f"{name} must be at most {limit}, got {value}")


def count(name: str, value: int, least: int) -> int:
    if not isinstance(value, int):
        raise TypeError(f"{name} must be an int, got {type(value).__name__}")
    if not least <= value <= MAX_DIMENSION:
        raise ValueError(f"{name} must be from {least} to {MAX_DIMENSION}, got {value}")
    return value


def dtype(name: str, value: Any) -> np.dtype:
    result = jnp.dtype(value)
    if result.name not in FLOATS:
        raise TypeError(f"{name} must be one of {list(FLOATS)}, got {result}")
    return result


def sum_dtype(value: Any) -> np.dtype:
    # In FP16 a part could overflow where the sum does not.
    if (result := jnp.dtype(value)).name not in ("float32", "bfloat16"):
        raise TypeError(f"sum_dtype must be float32 or bfloat16, got {result}")
    return result


def axis(value: int, ndim: int, format: Format) -> int:
    """Return the quantised axis, counted from the end."""
    if not isinstance(value, int):
        raise TypeError(f"axis must be an int, got {type(value).__name__}")
    if not -ndim <= value < ndim:
        raise ValueError(f"axis must be in [{-ndim}, {ndim - 1}] for {ndim} dimensions, got {value}")
    from_end = value % ndim - ndim
    if (from_end < -2 and not format.per_line) or (ndim < 2 and format.block[0] not in (1, None)):
        raise ValueError(
            f"axis must be one of a trailing matrix's two for tiles or a tensor scale, got {value} of {ndim} dimensions"
        )
    return from_end


def sizes(value: object, rows: int, count: int | None = None) -> Array:
    """Return group sizes in int32. Bad ones raise if the host has them already or OCTAVO_CHECK is set."""
    result = array("group_sizes", value, INTEGERS)
    value = value if isinstance(value, np.ndarray) else result
    dimensions("group_sizes", result.shape, "[E]", 1, 1)
    at_most("the number of groups", len(result), MAX_GROUPS)
    if count is not None:
        like("group_sizes", result, (count,))
    if _on_host(value):
        known = np.asarray(value).tolist()
        _refuse_sizes(rows, min(known, default=0) < 0 or sum(known) > rows, known)
    elif os.environ.get("OCTAVO_CHECK", "").strip().lower() not in ("", "0", "false", "no", "off"):
        return _checked_when_run(narrowed(result), rows)
    return narrowed(result)


def _refuse_sizes(rows: int, bad: Any, sizes: Any) -> np.int32:
    if bad:
        known = np.asarray(sizes).tolist()
        raise ValueError(f"group_sizes must not be negative, and must sum to at most {rows} rows, got {known}")
    return np.int32(0)


def _checked_when_run(sizes: Array, rows: int) -> Array:
    """Return the sizes, once the host has seen them. All devices raise, or some would wait in a collective."""

    def check(sizes: Array) -> Array:
        bad = lax.pmax(groups.bad(sizes, rows).astype(jnp.int32), jax.sharding.get_abstract_mesh().manual_axes)
        refuse, zero = functools.partial(_refuse_sizes, rows), jax.ShapeDtypeStruct((), jnp.int32)
        return sizes + jax.pure_callback(refuse, zero, bad, sizes, vmap_method="sequential")

    mesh = partitioning.mesh_of(sizes)
    if not (axes := {*mesh.auto_axes, *mesh.explicit_axes}):
        return check(sizes)
    with jax.sharding.use_abstract_mesh(mesh):
        whole = jax.sharding.reshard(sizes, jax.P()) if mesh.explicit_axes else sizes
        return jax.shard_map(check, in_specs=jax.P(), out_specs=jax.P(), axis_names=axes, check_vma=False)(whole)


def narrowed(integers: Array) -> Array:
    """Return integers in int32, where those beyond its range saturate."""
    if integers.dtype.name in ("int64", "uint32"):
        integers = jnp.clip(integers, max(jnp.iinfo(integers.dtype).min, -(2**31)), 2**31 - 1)
    return integers.astype(jnp.int32)


def offset(name: str, value: object) -> Array:
    """Return an int, or an array of one, as an int32 scalar."""
    if type(value) is int:
        at_most(f"the magnitude of {name}", abs(value), MAX_DIMENSION)
        value = np.int32(value)
    result = array(name, value, INTEGERS)
    like(name, result, (), (1,))
    return narrowed(result).reshape(())


def _on_host(value: object) -> bool:
    if not isinstance(value, Array):
        return True
    if isinstance(value, jax.core.Tracer) or not value.is_fully_addressable:
        return False
    return all(device.platform == "cpu" for device in value.devices())
