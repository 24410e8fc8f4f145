"""Small floats by bit operations, since sm_80 has no E4M3 type, and only Blackwell has E2M1."""

import triton
import triton.language as tl

INFINITY, NAN = tl.constexpr(0x7F800000), tl.constexpr(0x7FC00000)


@triton.jit
def to_bits(values: tl.tensor) -> tl.tensor:
    return values.to(tl.int32, bitcast=True)


@triton.jit
def from_bits(bits: tl.tensor) -> tl.tensor:
    return bits.to(tl.float32, bitcast=True)


@triton.jit
def decode(codes: tl.tensor, TYPE: tl.constexpr) -> tl.tensor:
    """Return the fp32 values of uint8 codes: "e4m3", "e5m2", "e8m0", or "e2m1" in the low four bits."""
    words = codes.to(tl.int32)
    if TYPE == "e5m2":
        values = (words << 8).to(tl.int16).to(tl.float16, bitcast=True).to(tl.float32)
    elif TYPE == "e8m0":
        values = from_bits(tl.where(words == 255, NAN, tl.maximum(words << 23, 1 << 22)))
    elif TYPE == "e2m1":
        # The fields move to fp32's places, subnormal values included, and a product corrects the exponent's bias.
        values = from_bits(((words << 28) >> 6) & -0x7E400000) * 2.0**126
    else:
        values = from_bits(tl.where((words & 0x7F) == 0x7F, NAN, ((words << 24) >> 4) & -0x78100000)) * 2.0**120
    return values


@triton.jit
def encode(values: tl.tensor, mantissa_bits: tl.tensor, normal: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Return the nearest code of WIDTH bits, ties to even, for fp32 values that are in range or NaN.

    `normal` is the smallest normal value's bits in fp32. NaN becomes 0x7F, or zero in four bits.
    """
    bits = to_bits(values)
    size, dropped = bits & 0x7FFFFFFF, 23 - mantissa_bits
    power = tl.maximum(size & INFINITY, normal)
    # A sum whose last place is one step of this binade rounds to whole steps, and its low bits count them.
    shift = power + (dropped << 23)
    codes = to_bits(from_bits(size) + from_bits(shift)) - shift + ((power - normal) >> dropped)
    codes |= (bits >> (32 - WIDTH)) & (1 << (WIDTH - 1))
    return tl.where(size > INFINITY, 0x7F * (WIDTH // 8), codes).to(tl.uint8)
