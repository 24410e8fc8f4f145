"""Run the Hopper kernels' own sources on a CPU, strictly enough to show their bugs.

Threads are fibers, and one cluster runs at a time. Clusters, warps and copies go in a shuffled order, the same for each
launch. Asynchronous work happens as late as it may, and until then its destination holds 0xFF bytes: NaN in every
format. FP8 MMAs lose the bits that an H100's lose. Unlike the GPU, 16-bit MMAs round as float32 does, and the fast
exponential and reciprocal are accurate.
"""

import ctypes
import functools
import struct
import threading

from octavo.hopper.arrays import ITEM_BYTES
from tests.hopper.variants import variants

from .compiler import kernel_library

__all__ = ["EmulatedDevice", "KernelFault"]

_MAP_TYPES = ("e4m3", "bf16", "f16", "f32", "e5m2", "u8")
_MAP_MAGIC = 0x70616D726F736E65
_MAX_SHARED_BYTES = 227 * 1024
_ONE_LAUNCH = threading.Lock()


class KernelFault(Exception):
    """On a GPU this would have been refused, hung, crashed or raced."""


def _require(holds, message):
    if not holds:
        raise KernelFault(message)


@functools.cache
def _entry(kernel):
    _require(kernel in variants(), f"{kernel.type} is missing from tests/hopper/variants.py")
    _require(1 <= kernel.threads <= 1024, f"{kernel.name} has {kernel.threads} threads")
    _require(kernel.cluster in (1, 2), f"{kernel.name} has clusters of {kernel.cluster}")
    _require(kernel.shared_bytes <= _MAX_SHARED_BYTES, f"{kernel.name} asks for {kernel.shared_bytes} shared bytes")
    entry = ctypes.CDLL(str(kernel_library(kernel))).emulate
    entry.argtypes = [ctypes.c_char_p, *[ctypes.c_uint] * 6]
    entry.restype = ctypes.c_char_p
    return entry


class EmulatedDevice:
    """Stands in for `driver.Device`, on host pointers. A launch has finished when it returns."""

    def __init__(self, sm_count=4):
        self.sm_count, self.spare_sms = sm_count, 0

    def __enter__(self):
        pass

    def __exit__(self, *_):
        pass

    def encoder(self, dtype, memory):
        _require(ctypes.addressof(ctypes.c_char.from_buffer(memory)) % 64 == 0, "a tensor map is not 64-byte aligned")

        def write(pointer, z, y, x, z_stride, y_stride, rows):
            shape, pitches = (z, y, x), (z_stride, y_stride)
            _require(pointer and pointer % 16 == 0, f"a tensor map's base, {pointer:#x}, is null or misaligned")
            _require(all(1 <= extent <= 2**32 for extent in shape), f"a tensor map has shape {shape}")
            _require(all(0 <= p < 2**40 and p % 16 == 0 for p in pitches), f"a tensor map has byte strides {pitches}")
            _require(1 <= rows <= 256, f"a tensor map has boxes of {rows} rows")
            fields = _MAP_MAGIC, pointer, _MAP_TYPES.index(dtype), ITEM_BYTES[dtype], rows, *shape, *pitches
            struct.pack_into("10Q48x", memory, 0, *fields)

        return write

    def launcher(self, kernel, arguments):
        return lambda ctas, stream: self._launch(kernel, ctas, arguments)

    def captures(self, stream):
        return False

    def graph(self, launches):
        frozen = [(self.launcher(kernel, bytes(arguments)), ctas) for kernel, arguments, ctas in launches]
        return lambda stream: all(launch(ctas, stream) or True for launch, ctas in frozen)

    def _launch(self, kernel, ctas, arguments):
        _require(0 < ctas < 2**31 and ctas % kernel.cluster == 0, f"{ctas} CTAs in clusters of {kernel.cluster}")
        shape = ctas, kernel.threads, kernel.cluster, kernel.ctas_per_sm, kernel.shared_bytes
        with _ONE_LAUNCH:
            fault = _entry(kernel)(bytes(arguments), len(arguments), *shape)
        if fault:
            raise KernelFault(f"{kernel.type}: {fault.decode()}")
