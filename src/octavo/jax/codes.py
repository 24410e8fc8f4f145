"""How elements and scales are stored, and what values they stand for."""

import jax
import jax.numpy as jnp
from jax import Array, lax

from octavo.formats import ELEMENTS, Format, cdiv

DATA_DTYPES = {"e4m3": jnp.float8_e4m3fn, "e5m2": jnp.float8_e5m2, "e2m1": jnp.uint8}
SCALE_DTYPES = {
    "pow2": jnp.float32,
    "fp32": jnp.float32,
    "e8m0": jnp.uint8,
    "e8m0_floor": jnp.uint8,
    "two_level": jnp.float8_e4m3fn,
}


def bits(values: Array) -> Array:
    return lax.bitcast_convert_type(values, jnp.int32)


def floats(words: Array) -> Array:
    return lax.bitcast_convert_type(words, jnp.float32)


@jax.custom_jvp
def widen(x: Array) -> Array:
    """Return x in fp32. XLA may drop a rounding to 16 bits that a plain cast back follows."""
    if x.dtype == jnp.bfloat16:
        return floats(lax.bitcast_convert_type(x, jnp.uint16).astype(jnp.uint32) << 16)
    return x if x.dtype == jnp.float32 else lax.optimization_barrier(x).astype(jnp.float32)


# A bitcast's derivative is zero, and a second derivative goes through the backward rules that call this.
widen.defjvps(lambda tangent, *_: tangent.astype(jnp.float32))


def pad(x: Array, axis: int, step: int) -> Array:
    """Pad one axis with zeros to a multiple of `step`."""
    widths = [(0, 0)] * x.ndim
    widths[axis] = 0, cdiv(x.shape[axis], step) * step - x.shape[axis]
    return jnp.pad(x, widths) if widths[axis][1] != 0 else x


def encode(values: Array, element: str) -> Array:
    """Round fp32 `values`, which are in the element type's range or NaN, to nearest even. Each code takes a byte."""
    _, mantissa_bits, smallest_normal = ELEMENTS[element]
    nan, sizes, dropped = jnp.isnan(values), jnp.abs(values), 23 - mantissa_bits
    # Adding 2^23 steps makes fp32 round to whole steps, and leaves their number in the low bits.
    power = bits(jnp.maximum(sizes, smallest_normal)) & 0x7F800000
    shift = power + (dropped << 23)
    steps = bits(sizes + floats(shift)) - shift
    code = steps + ((power - bits(jnp.float32(smallest_normal))) >> dropped)
    sign = 8 if element == "e2m1" else 128
    # In E2M1 only a scale can say NaN.
    return jnp.where(nan, 0 if element == "e2m1" else 0x7F, code | (bits(values) >> 31 & sign)).astype(jnp.uint8)


def pack(codes: Array, format: Format) -> Array:
    """Return codes as they are stored along the last axis."""
    if not format.packed:
        return codes
    pairs = pad(codes, -1, 2).reshape(*codes.shape[:-1], (codes.shape[-1] + 1) // 2, 2)
    return pairs[..., 0] | pairs[..., 1] << 4


def unpack(data: Array, format: Format, length: int) -> Array:
    """Undo `pack`, for `length` elements."""
    if not format.packed:
        return data
    return jnp.stack([data & 15, data >> 4], -1).reshape(*data.shape[:-1], 2 * data.shape[-1])[..., :length]


def decode(codes: Array, element: str) -> Array:
    """Return the fp32 value of each code."""
    if element != "e2m1":
        return lax.bitcast_convert_type(codes, DATA_DTYPES[element]).astype(jnp.float32)
    # Codes 0 to 7 are 0, 0.5, 1, 1.5, 2, 3, 4 and 6, which lie on three lines.
    low = (codes & 7).astype(jnp.float32)
    values = jnp.maximum(jnp.maximum(low / 2, low - 2), 2 * low - 8)
    return jnp.where(codes > 7, -values, values)


def multipliers(scales: Array, format: Format, tensor_scale: Array | None = None) -> Array:
    """Return the fp32 value of stored scales."""
    if tensor_scale is not None:
        return decode(scales, "e4m3") * tensor_scale
    if format.scale in ("pow2", "fp32"):
        return scales
    # Byte 0 is 2^-127, which is subnormal in fp32.
    exponents = scales.astype(jnp.int32)
    return jnp.where(exponents == 255, jnp.nan, floats(jnp.maximum(exponents << 23, 1 << 22)))
