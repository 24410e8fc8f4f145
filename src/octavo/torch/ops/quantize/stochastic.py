"""Stochastic rounding, whose noise is a hash of a seed and an element's place, so that every backend can repeat it."""

import torch
from torch import Tensor

from octavo.formats import ELEMENTS

_SALT = 0x1E3779B9


def _shifted(words: Tensor, bits: int) -> Tensor:
    return words >> bits & (1 << 32 - bits) - 1


def mix(words: Tensor) -> Tensor:
    """MurmurHash3's finaliser, on int32 that stands for unsigned words."""
    words = (words ^ _shifted(words, 16)) * (0x85EBCA6B - 2**32)
    words = (words ^ _shifted(words, 13)) * (0xC2B2AE35 - 2**32)
    return words ^ _shifted(words, 16)


def noise(seed: Tensor, lines: Tensor, positions: Tensor) -> Tensor:
    """Return 32 random bits, in int32, for each of `lines` at each of `positions`, which broadcast.

    A product of two odd keys costs a kernel one instruction, and is uniform and independent along each line and down
    each position.
    """
    first = mix(seed.int() ^ _SALT) ^ (seed >> 32).int()
    second = mix(first ^ _SALT)
    return (mix(first + lines.int()) | 1) * (mix(second + positions.int()) | 1)


def round_(values: Tensor, element: str, noise: Tensor) -> Tensor:
    """Round fp32 `values`, which are in the element type's range or NaN, in place to one of their two neighbours."""
    _, mantissa_bits, smallest_normal = ELEMENTS[element]
    dropped, sizes = 23 - mantissa_bits, values.abs()
    # Subnormal values have the steps of the lowest binade, so they are rounded there.
    lift = (sizes < smallest_normal).float() * smallest_normal
    bits = (sizes + lift).view(torch.int32) + _shifted(noise, 32 - dropped) & -1 << dropped
    return values.copy_(torch.where(sizes.isnan(), values, (bits.view(torch.float32) - lift).copysign(values)))
