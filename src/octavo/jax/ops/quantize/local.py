"""Quantisation on one device."""

from jax import Array

from octavo.jax import backends
from octavo.jax.ops.quantize import hopper, reference
from octavo.jax.ops.quantize.reference import Options
from octavo.jax.quantized import Quantized


@backends.local
def quantize(options: Options, x: Array, sizes: Array | None, factor: Array | None, seed: Array | None) -> Quantized:
    """`reference.quantize`, on the best backend."""
    return backends.either(reference.quantize, hopper.quantize, options, x, sizes, factor, seed)
