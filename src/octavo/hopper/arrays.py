"""What a framework hands to the launch sequences: raw device arrays, and a way to allocate more."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

from octavo.hopper.driver import Device, Launch
from octavo.hopper.kernel import Kernel

ITEM_BYTES = {"e4m3": 1, "e5m2": 1, "u8": 1, "bf16": 2, "f16": 2, "f32": 4, "i32": 4, "i64": 8}
_FLOAT_CODES = {"bf16": 0, "f16": 1, "f32": 2}


def round_up(size: int, step: int) -> int:
    return (size + step - 1) // step * step


class Array(NamedTuple):
    """A strided array on the device. Strides count elements; `owner` keeps the memory alive."""

    pointer: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    dtype: str
    owner: Any

    def view(self, shape: tuple[int, ...], strides: tuple[int, ...], offset: int = 0) -> "Array":
        return Array(self.pointer + offset * ITEM_BYTES[self.dtype], shape, strides, self.dtype, self.owner)

    def at(self, index: int) -> "Array":
        """Return one slice of the first axis."""
        return self.view(self.shape[1:], self.strides[1:], index * self.strides[0])

    @property
    def mT(self) -> "Array":
        shape, strides = self.shape, self.strides
        return self.view((*shape[:-2], shape[-1], shape[-2]), (*strides[:-2], strides[-1], strides[-2]))

    def in_vectors(self) -> bool:
        """Whether each row is contiguous and starts on a multiple of 16 bytes."""
        if self.strides[-1] != 1:
            return False
        offsets, size = self.pointer, ITEM_BYTES[self.dtype]
        for extent, stride in zip(self.shape, self.strides[:-1], strict=False):
            if extent > 1:
                offsets |= stride * size
        return offsets % 16 == 0


def size_in_bytes(shape: tuple[int, ...], dtype: str) -> int:
    """Return the room that a scratch array takes, so that the next starts on a whole number of cache lines."""
    return round_up(math.prod(shape) * ITEM_BYTES[dtype], 512)


def contiguous(pointer: int, shape: tuple[int, ...], dtype: str, owner: Any = None) -> Array:
    return Array(pointer, shape, tuple([math.prod(shape[axis + 1 :]) for axis in range(len(shape))]), dtype, owner)


def pointer(array: Array | None) -> int:
    return 0 if array is None else array.pointer


def small(array: Array | None) -> tuple[int, int, int, int]:
    """Return the fields of the kernels' `Floats` or `Integers` for a matrix, or for a vector that every row repeats."""
    if array is None:
        return 0, 0, 0, 0
    strides, dtype = array.strides, array.dtype
    return array.pointer, _FLOAT_CODES.get(dtype, ITEM_BYTES[dtype]), strides[0] if len(strides) > 1 else 0, strides[-1]


class Context(NamedTuple):
    """Where a launch sequence runs.

    `empty(shape, dtype)` gives a contiguous array aligned to 16 bytes. Once nothing refers to it, its memory may be
    reused by later work on `stream`.
    """

    device: Device
    stream: int
    empty: Callable[[tuple[int, ...], str], Array]
    recorded: list[Launch] | None = None
    """If not None, takes the launches in place of the device."""

    def inside(self, host: Array | None) -> "Context":
        """Return a context that allocates in `host`, a contiguous array not yet in use, while there is room."""
        if host is None:
            return self
        free, end = host.pointer, host.pointer + math.prod(host.shape) * ITEM_BYTES[host.dtype]

        def empty(shape: tuple[int, ...], dtype: str) -> Array:
            nonlocal free
            size = size_in_bytes(shape, dtype)
            if free + size > end:
                return self.empty(shape, dtype)
            free += size
            return contiguous(free - size, shape, dtype, host.owner)

        return self._replace(empty=empty)

    def launch(self, kernel: Kernel, ctas: int, arguments: bytes) -> None:
        """Start `ctas` CTAs. `arguments` is the kernel's `Arguments` struct, less any padding at its end."""
        if self.recorded is None:
            self.device.bind([(kernel, ctas, arguments)], self.stream)()
        else:
            self.recorded.append((kernel, ctas, arguments))
