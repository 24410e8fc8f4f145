"""The flags by which a running GEMM meets chunks that travel on another stream."""

import itertools
import struct
from collections.abc import Sequence
from typing import NamedTuple

from octavo.hopper.arrays import Array, Context
from octavo.hopper.kernel import Kernel

MAX_CHUNKS = 32
AWAIT = Kernel("await_flag", "flags.cuh", "AwaitFlag", 32)
# It follows `Work`, and ends the kernel's arguments on a multiple of 64 bytes.
_CHUNKS = struct.Struct(f"=4x 2Q 2i {2 * MAX_CHUNKS}i {MAX_CHUNKS}i 16x")


class Chunks(NamedTuple):
    """What `ChunkedWork` of schedulers.cuh adds to `Work`.

    Attributes:
        flags: i32 [2 * P], zeroed. The first P are the chunks' flags.
        sizes: each chunk's rows.
        order: in which the chunks are multiplied.
        incoming: whether the GEMM waits for the flag of each chunk but the first, or else raises them. That of an empty
            chunk is neither read nor raised.
        timeout: the seconds after which a wait ends the kernel with an error.
    """

    flags: Array
    sizes: Sequence[int]
    order: Sequence[int]
    incoming: bool
    timeout: float

    def pack(self) -> bytes:
        unused = [0] * (MAX_CHUNKS - len(self.sizes))
        spans = itertools.chain(*zip(itertools.accumulate(self.sizes, initial=0), self.sizes, strict=False))
        head = self.flags.pointer, _nanoseconds(self.timeout), len(self.sizes), self.incoming
        return _CHUNKS.pack(*head, *spans, *unused, *unused, *self.order, *unused)


def wait(context: Context, flags: Array, chunk: int, timeout: float) -> None:
    """Hold the stream until the chunk's flag is raised. After `timeout` seconds, end with an error."""
    context.launch(AWAIT, 1, struct.pack("2Q", flags.at(chunk).pointer, _nanoseconds(timeout)))


def _nanoseconds(seconds: float) -> int:
    return min(int(seconds * 1e9), 2**63)
