"""Values as text, so that a program holds all that another process needs to run it.

The text is JSON behind a version and a checksum. Reading it builds only plain data, and the classes and functions that
are `known`. Their names and fields are thus a stored format, which `tests/jax/test_export.py` pins.
"""

import dataclasses
import functools
import json
import operator
import zlib
from collections.abc import Sequence
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np

from octavo.activations import Activation
from octavo.formats import Format
from octavo.recipes import Recipe

Thing = TypeVar("Thing")
VERSION = 1
_LONGEST = 1 << 20
_KEYED: dict[str, Any] = {kind.__name__: kind for kind in (Activation, Format, Recipe)}
_KNOWN: dict[str, Any] = {}


class Unspellable(TypeError):
    """A value has a meaning only in this process."""


def known(thing: Thing) -> Thing:
    """Let text name a function, a named tuple, a dataclass, or a class with `_fields` and `_from_fields`."""
    _KNOWN[_name(thing)] = thing
    return thing


def write(value: Any, sizes: list[Any] | None = None) -> str:
    """Return the text. Symbolic sizes are added to `sizes`, if there is such a list, and `read` needs their values."""
    body = json.dumps(_written(sizes, value), separators=(",", ":"))
    return f"{VERSION} {zlib.crc32(body.encode())} {body}"


def read(text: bytes, sizes: Sequence[int] = ()) -> Any:
    version, checksum, body = [*text.split(b" ", 2), b"", b""][:3]
    if version.isdigit() and version != b"%d" % VERSION:
        raise ValueError(
            f"this program has Octavo's plans in version {version[:9].decode()}, and this release reads {VERSION}: "
            "export it again, or install the release that exported it"
        )
    if not version.isdigit() or len(body) > _LONGEST or checksum != b"%d" % zlib.crc32(body):
        raise ValueError("one of Octavo's plans in this program is damaged")
    try:
        return _read(sizes, json.loads(body))
    except (TypeError, ValueError, AttributeError, LookupError, RecursionError) as error:
        raise ValueError(f"this release of Octavo cannot read a plan in this program: {error}") from error


def has_sizes(text: bytes) -> bool:
    return b'{"size":' in text


def types(tree: Any) -> Any:
    """Return a pytree with only the shapes and dtypes of its arrays."""
    return jax.tree.map(lambda leaf: jax.ShapeDtypeStruct(leaf.shape, leaf.dtype), tree)


def _name(thing: Any) -> str:
    return f"{getattr(thing, '__module__', '')}.{getattr(thing, '__qualname__', '')}".removeprefix("octavo.")


def _written(sizes: list[Any] | None, value: Any) -> Any:
    kind, written = type(value), functools.partial(_written, sizes)
    if value is None or kind in (bool, int, float, str):
        return value
    if sizes is not None and jax.export.is_symbolic_dim(value):
        sizes += [] if value in sizes else [value]
        return {"size": sizes.index(value)}
    if isinstance(value, np.generic):
        return value.item()
    if kind in (tuple, list):
        return [*map(written, value)] if kind is tuple else {"list": [*map(written, value)]}
    if kind is dict:
        return {"dict": written(tuple(value.items()))}
    if kind is functools.partial:
        return {"partial": written((value.func, value.args, value.keywords))}
    if kind is jax.ShapeDtypeStruct:
        return {"array": [value.dtype.name, *map(written, value.shape)]}
    if isinstance(value, np.dtype | type(jnp.float32)):
        return {"dtype": np.dtype(value).name}
    if kind in _KEYED.values():
        return {kind.__name__: value.key}
    if _KNOWN.get(_name(value)) is value:
        return {"function": _name(value)}
    if _KNOWN.get(_name(kind)) is not kind:
        raise Unspellable(f"{value!r} cannot be written into a program")
    return {_name(kind): {name: written(each) for name, each in _fields(value).items()}}


def _fields(value: Any) -> dict[str, Any]:
    if dataclasses.is_dataclass(value):
        return {field.name: getattr(value, field.name) for field in dataclasses.fields(value) if field.init}
    if not isinstance(value, tuple):
        return value._fields()
    # Without its defaults, the text stays the same when the tuple gains a field.
    given, defaults = value._asdict(), value._field_defaults  # type: ignore[attr-defined]
    return {name: each for name, each in given.items() if name not in defaults or defaults[name] != each}


def _read(sizes: Sequence[int], value: Any) -> Any:
    inner = functools.partial(_read, sizes)
    if not isinstance(value, dict):
        return tuple(map(inner, value)) if isinstance(value, list) else value
    ((kind, body),) = value.items()
    match kind, body:
        case "list" | "dict", list():
            return (list if kind == "list" else dict)(inner(body))
        case "partial", [function, arguments, keywords]:
            return functools.partial(inner(function), *inner(arguments), **inner(keywords))
        case "size", int():
            return sizes[body]
        case "array", [dtype, *shape]:
            return jax.ShapeDtypeStruct([*map(operator.index, inner(shape))], inner({"dtype": dtype}))
        case "dtype", str() if body.isidentifier():
            return jnp.dtype(body)
        case "function", str() if body in _KNOWN:
            return _KNOWN[body]
        case _, str() if kind in _KEYED:
            return _KEYED[kind].from_key(body)
        case _, dict() if isinstance(made := _KNOWN.get(kind), type):
            return getattr(made, "_from_fields", made)(**{name: inner(each) for name, each in body.items()})
    raise ValueError(f"it has {json.dumps(value)[:200]}")
