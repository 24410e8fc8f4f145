"""Runs a launch sequence without its Python, once it has been seen before.

Packing a kernel's arguments takes several times as long as launching it. But training repeats its shapes, and
allocators repeat their addresses. So the first run of a sequence notes how long each scratch buffer lives; later runs
take one workspace for them all; and a run at addresses seen before repeats the launches recorded then.
"""

import functools
import sys
import weakref
from collections.abc import Callable, Hashable
from dataclasses import dataclass
from typing import Any

from octavo.hopper.arrays import Array, Context, contiguous, size_in_bytes
from octavo.hopper.driver import Launch


@dataclass
class Buffer:
    """A scratch buffer, which is in use while buffers `first` to `last` are allocated."""

    size: int
    first: int
    last: int = sys.maxsize
    offset: int = 0


def place(buffers: list[Buffer]) -> int:
    """Give each buffer an offset at which it meets no other in use at the same time. Return the bytes that all need."""
    placed: list[Buffer] = []
    for buffer in sorted(buffers, key=lambda buffer: -buffer.size):
        buffer.offset = 0
        for other in sorted(placed, key=lambda other: other.offset):
            coexist = other.first <= buffer.last and buffer.first <= other.last
            if coexist and other.offset < buffer.offset + buffer.size:
                buffer.offset = max(buffer.offset, other.offset + other.size)
        placed.append(buffer)
    return max((buffer.offset + buffer.size for buffer in buffers), default=0)


class _Entry:
    """A place in a cache, empty until its first user fills it."""

    value: Any = None


@functools.lru_cache(maxsize=2048)
def _layout(_signature: Hashable) -> _Entry:
    return _Entry()


@functools.lru_cache(maxsize=2048)
def _recording(_layout: _Entry, _stream: int, _workspace: int, _pointers: tuple[int, ...]) -> _Entry:
    return _Entry()


def forget() -> None:
    """Drop all that has been recorded."""
    _layout.cache_clear()
    _recording.cache_clear()


def run(context: Context, signature: Hashable, pointers: tuple[int, ...], sequence: Callable[[Context], None]) -> None:
    """Do `sequence(context)`, which must do nothing but allocate and launch.

    `pointers` are those of all its arrays, and `signature` is everything else that it depends on.
    """
    layout = _layout((context.device, signature, *[pointer % 16 for pointer in pointers]))
    if layout.value is None:
        layout.value = survey(context, sequence)
        return
    buffers, size = layout.value
    workspace = context.empty((size,), "e4m3") if size else None
    base = workspace.pointer if workspace else 0
    recording = _recording(layout, context.stream, base, pointers)
    if recording.value is None:
        recording.value = context.device.bind(record(context, sequence, buffers, base), context.stream)
    recording.value()


def survey(context: Context, sequence: Callable[[Context], None]) -> tuple[list[Buffer], int]:
    """Do `sequence(context)`. Return its scratch buffers, placed in one workspace, and the bytes of that."""
    buffers: list[Buffer] = []

    def empty(shape: tuple[int, ...], dtype: str) -> Array:
        array, owner = context.empty(shape, dtype), _Entry()
        buffer = Buffer(size_in_bytes(shape, dtype), len(buffers))
        buffers.append(buffer)
        owner.value = array.owner
        weakref.finalize(owner, lambda: setattr(buffer, "last", len(buffers) - 1))
        return array._replace(owner=owner)

    sequence(context._replace(empty=empty))
    return buffers, place(buffers)


def record(context: Context, sequence: Callable[[Context], None], buffers: list[Buffer], base: int) -> list[Launch]:
    """Return the launches of `sequence`, with the `buffers` of its survey in a workspace at `base`."""
    remaining = iter(buffers)
    launches: list[Launch] = []

    def empty(shape: tuple[int, ...], dtype: str) -> Array:
        return contiguous(base + next(remaining).offset, shape, dtype)

    sequence(context._replace(empty=empty, recorded=launches))
    return launches
