"""The container for a quantised array."""

import copy
import json
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from octavo.formats import Format, cdiv
from octavo.jax import checks, codes, groups, serialization, spelling

_LEAVES = ("payload", "block_scales", "global_scales", "group_sizes")
_STATIC = ("format", "axis", "dtype", "rows", "odd")


@spelling.known
@jax.tree_util.register_pytree_with_keys_class
class Quantized:
    """Block-scaled values: a pytree of arrays, and on purpose no array itself, so that misuse raises.

    `quantize` makes one, and so does this constructor, from your own data and scales. No gradient flows into it.

    Attributes:
        format: the element type and block shape.
        axis: the axis that blocks lie along, counted from the end.
        dtype: the dtype that the values came from, and a GEMM's default for its output.
        group_sizes: the sizes at which blocks restart, or None. With them, the layout is private.
        odd: whether the last byte of E2M1 data along `axis` holds only one element.

    For backends, which need `axis` innermost, the leaves have it moved to the end:
        payload: uint8 [..., lines, bytes].
        block_scales: fp32 or uint8 [..., blocks across the lines, blocks along them].
        global_scales: with two levels of scales, fp32 [..., 1 or lines, 1]; else None.
        rows: None in the plain layout. In the blocked layout it is T, the length of `axis`, and the leaves are a stack
            of T // 128 + E matrices of 128 elements a line, as `groups.Blocks` lays them out.
    """

    payload: Array
    block_scales: Array
    global_scales: Array | None
    group_sizes: Array | None
    format: Format
    axis: int
    dtype: np.dtype
    rows: int | None
    odd: bool

    def __init__(
        self,
        data: Array,
        scales: Array,
        format: str | Format,
        axis: int = -1,
        dtype: Any = jnp.bfloat16,
        *,
        tensor_scale: Array | None = None,
        odd: bool = False,
    ) -> None:
        serialization.register(Quantized, _LEAVES, Quantized.replace)
        self.format = format = Format.named(format)
        data = checks.array("data", data, [jnp.dtype(codes.DATA_DTYPES[format.element]).name])
        scales = checks.array("scales", scales, [jnp.dtype(codes.SCALE_DTYPES[format.scale]).name])
        checks.dimensions("data", data.shape, "[..., C]", 1)
        self.axis, self.dtype = checks.axis(axis, data.ndim, format), checks.dtype("dtype", dtype)
        if odd and not (format.packed and data.shape[axis]):
            raise ValueError(f"odd needs some E2M1 data, got {format.element} of shape {list(data.shape)}")
        if format.scale == "two_level":
            tensor_scale = checks.array("tensor_scale", tensor_scale, ["float32"])
            checks.like("tensor_scale", tensor_scale, (*data.shape[:-2], 1, 1)[: data.ndim])
        elif tensor_scale is not None:
            raise ValueError(f"tensor_scale needs the scale rule 'two_level', got {format.scale!r}")
        self.payload = jnp.moveaxis(_stored(data), axis, -1)
        self.global_scales, self.group_sizes, self.rows, self.odd = tensor_scale, None, None, bool(odd)
        blocks = list(self.shape)
        for dim in (-2, -1)[-data.ndim :] if format.tiled else (axis,):
            blocks[dim] = cdiv(blocks[dim], format.block[1])
        checks.like("scales", scales, blocks)
        self.block_scales = jnp.moveaxis(_stored(scales), axis, -1)

    @property
    def data(self) -> Array:
        """The elements, in the shape of the values. E2M1 is uint8, two to a byte along `axis`, low half first."""
        return self._oriented(lax.bitcast_convert_type(self.payload, codes.DATA_DTYPES[self.format.element]))

    @property
    def scales(self) -> Array:
        """One multiplier a block, in the same orientation: any fp32, E8M0 in uint8, or E4M3, as the format says."""
        return self._oriented(lax.bitcast_convert_type(self.block_scales, codes.SCALE_DTYPES[self.format.scale]))

    @property
    def tensor_scale(self) -> Array | None:
        """With two levels of scales, a further fp32 multiplier for each matrix, [..., 1, 1]; else None."""
        return None if self.global_scales is None else self._oriented(self.global_scales)

    @property
    def length(self) -> int:
        """The number of elements in each line of `payload`."""
        return self.payload.shape[-1] * (1 + self.format.packed) - self.odd

    @property
    def shape(self) -> tuple[int, ...]:
        shape = list(self.payload.shape[:-1])
        if self.rows is not None:
            del shape[-2]
        shape.insert(len(shape) + 1 + self.axis, self.length if self.rows is None else self.rows)
        return tuple(shape)

    @property
    def ndim(self) -> int:
        return len(self.shape)

    @property
    def mT(self) -> "Quantized":
        """The same values with the last two axes swapped."""
        if self.ndim < 2:
            raise ValueError(f"mT needs at least two dimensions, got shape {list(self.shape)}")
        if self.axis < -2:
            return self.map(lambda leaf: leaf.swapaxes(-3, -2))
        return self.replace(axis=-3 - self.axis)

    def dequantize(self, dtype: Any = None) -> Array:
        """Return data times scales in `dtype`, by default the one that the values came from."""
        dtype = jnp.dtype(self.dtype if dtype is None else dtype)
        if not jnp.issubdtype(dtype, jnp.floating):
            raise TypeError(f"dtype must be a floating-point dtype, got {dtype}")
        if self.group_sizes is not None and self.group_sizes.ndim > 1:
            return jax.vmap(lambda member: member.dequantize(dtype))(self)
        sharding = jax.typeof(self.payload).sharding
        if any(sharding.spec):
            # Scales cannot be repeated along Explicit axes, so the compiler places them.
            *spec, along = sharding.spec
            spec, along = (spec, along) if self.rows is None else (spec[1:], None)
            spec.insert(len(spec) + 1 + self.axis, along)
            with jax.sharding.use_abstract_mesh(sharding.mesh):
                return jax.jit(jax.sharding.auto_axes(lambda q: q.dequantize(dtype), out_sharding=jax.P(*spec)))(self)
        format = self.format
        values = codes.decode(codes.unpack(self.payload, format, self.length), format.element)
        scales = lax.stop_gradient(codes.multipliers(self.block_scales, format, self.global_scales))
        if format.block[1] is not None:
            for dim in (-2, -1) if format.tiled else (-1,):
                scales = lax.slice_in_dim(scales.repeat(format.block[1], dim), 0, values.shape[dim], axis=dim)
        wide = dtype if dtype.itemsize > 4 else jnp.float32
        values = (values.astype(wide) * scales.astype(wide)).astype(dtype)
        if self.rows is not None and self.group_sizes is not None:
            values = groups.blocks(self.group_sizes, self.rows).scatter(values.mT).T
            values = groups.spoil(values, self.group_sizes, self.rows)
        return jnp.moveaxis(values, -1, self.axis)

    def replace(self, **fields: Any) -> "Quantized":
        """Return a copy with other leaves or static fields, which must fit together."""
        q = copy.copy(self)
        vars(q).update(fields)
        return q

    def map(self, change: Any) -> "Quantized":
        """Apply one function to the payload and to each level of scales."""
        global_scale = None if self.global_scales is None else change(self.global_scales)
        return self.replace(
            payload=change(self.payload), block_scales=change(self.block_scales), global_scales=global_scale
        )

    def _oriented(self, leaf: Array) -> Array:
        return jnp.moveaxis(leaf, -1, self.axis) if self.rows is None else leaf

    def tree_flatten_with_keys(self) -> tuple[list[tuple[Any, Any]], tuple[Any, ...]]:
        leaves = [(jax.tree_util.GetAttrKey(name), getattr(self, name)) for name in _LEAVES]
        return leaves, tuple(getattr(self, name) for name in _STATIC)

    @classmethod
    def tree_unflatten(cls, static: Iterable[Any], leaves: Iterable[Any]) -> "Quantized":
        serialization.register(Quantized, _LEAVES, Quantized.replace)
        q = object.__new__(cls)
        vars(q).update(zip(_LEAVES + _STATIC, (*leaves, *static), strict=True))
        return q

    def _fields(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _LEAVES + _STATIC}

    @classmethod
    def _from_fields(cls, **fields: Any) -> "Quantized":
        return cls.tree_unflatten(*([fields[name] for name in names] for names in (_STATIC, _LEAVES)))

    def __repr__(self) -> str:
        # In a tree of shardings, say, the leaves have no shapes.
        shape = list(self.shape) if hasattr(self.payload, "shape") else "?"
        return f"Quantized(shape={shape}, format={self.format}, axis={self.axis})"


def _serialized(static: tuple[Any, ...]) -> bytes:
    format, axis, dtype, *others = static
    return json.dumps([format.key, axis, dtype.name, *others]).encode()


def _deserialized(text: bytes) -> tuple[Any, ...]:
    format, axis, dtype, *others = json.loads(text)
    return Format.from_key(format), axis, jnp.dtype(dtype), *others


jax.export.register_pytree_node_serialization(
    Quantized, serialized_name="octavo.Quantized", serialize_auxdata=_serialized, deserialize_auxdata=_deserialized
)


def _stored(x: Array) -> Array:
    return x if x.dtype == jnp.float32 else lax.bitcast_convert_type(x, jnp.uint8)


def assemble(leaves: Iterable[Any], x: Any, format: Format, axis: int, sizes: Any = None) -> Quantized:
    """Return x quantised, given its payload and both levels of scales. x's shape and dtype are all that is read."""
    if is_blocked(format, axis, sizes):
        return Quantized.tree_unflatten((format, -2, x.dtype, x.shape[0], False), (*leaves, sizes))
    odd = format.packed and x.shape[axis] % 2 == 1
    return Quantized.tree_unflatten((format, axis, x.dtype, None, odd), (*leaves, sizes))


def is_blocked(format: Format, axis: int, sizes: object) -> bool:
    """Whether blocks span rows of the groups, which gives the blocked layout."""
    return sizes is not None and (format.tiled or axis == -2)


def along(q: Quantized, axis: int) -> Quantized:
    """Return tiles in the plain layout, laid out for a reduction over `axis`, one of the last two."""
    if q.axis == axis:
        return q
    turned = q.replace(payload=codes.unpack(q.payload, q.format, q.length)).map(lambda leaf: leaf.mT)
    odd = q.format.packed and q.shape[axis] % 2 == 1
    return turned.replace(payload=codes.pack(turned.payload, q.format), axis=axis, odd=odd)


def by_line(q: Quantized) -> Quantized:
    """Return the same values with scales of its own for each line, so that lines can be moved about.

    Tiles in the blocked layout come back in the plain one, with the groups' rows for lines.
    """
    format, (across, length) = q.format, q.format.block
    if q.rows is not None:
        q = along(q.replace(rows=None, axis=-1), -2).replace(rows=q.rows, axis=-3 - q.axis)
    shape = q.payload.shape[:-1]

    def spread(scales: Array, height: int | None) -> Array:
        scales = scales if height in (None, 1) else scales.repeat(height, -2)[..., : shape[-1], :]
        return jnp.broadcast_to(scales, (*shape, scales.shape[-1]))

    global_scale = None if q.global_scales is None else spread(q.global_scales, None)
    lines = Format(format.element, (1, length), format.scale)
    q = q.replace(block_scales=spread(q.block_scales, across), global_scales=global_scale, format=lines)
    if q.rows is None or q.group_sizes is None:
        return q
    return q.map(groups.blocks(q.group_sizes, q.rows).scatter).replace(rows=None)
