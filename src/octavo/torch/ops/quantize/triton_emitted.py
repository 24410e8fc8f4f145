"""Lets a Triton kernel write the `emitted` copy of a tile of its result."""

from dataclasses import dataclass
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from octavo.torch.ops.quantize import emitted
from octavo.torch.ops.quantize.triton_rules import Rule, describe, scale, to_fp8
from octavo.torch.triton import devices, launcher
from octavo.torch.triton.memory import pointer
from octavo.torch.triton.numbers import to_bits


class Copy(NamedTuple):
    data: int = 0
    scales: int = 0
    pitch: int = 0  # of the data, in units of 16 bytes


@dataclass(frozen=True)
class Blocks:
    """What a kernel's variant knows of a `Copy`. With a length of zero there is none."""

    length: int = 0
    byte_scales: bool = False
    native: bool = False
    # Bytes in a store: as many as a thread has neighbouring elements, or they would pass through shared memory.
    vector: int = 1
    # The fields of its `Rule`. As constants they leave no branch, for which these kernels have no time to spare.
    kind: int = 0
    largest: float = 0.0
    mantissa_bits: int = 0
    normal: int = 0
    carry: int = 0
    bias: int = 0


def target(buffers: list[Tensor], key: str, vector: int) -> tuple[Copy, Blocks]:
    if not key:
        return Copy(), Blocks()
    (data, scales), format = buffers, emitted.parse(key)
    rule, native = describe(format.element, format.scale), devices.capability(data.device) >= 89
    blocks = Blocks(format.block[1] or 0, scales.element_size() == 1, native, vector, *rule)
    return Copy(launcher.address(data), launcher.address(scales), data.shape[-1] // 16), blocks


@triton.jit
def emit(
    copy: Copy, y: tl.tensor, rows: tl.tensor, first: tl.tensor, count: tl.tensor, width: tl.tensor, B: tl.constexpr
) -> None:
    """Quantise rounded y [R, C]: the `rows` [R, 1] from column `first`, a multiple of C, of a matrix [count, width]."""
    R: tl.constexpr = y.shape[0]
    C: tl.constexpr = y.shape[1]
    zero = tl.zeros((), tl.int32)
    rule = Rule(zero + B.kind, zero + B.largest, zero + B.mantissa_bits, zero + B.normal, zero + B.carry, zero + B.bias)
    columns = first + tl.arange(0, C)[None, :]
    blocks = tl.reshape(tl.where(columns < width, y, 0.0), (R, C // B.length, B.length))
    stored, factors = scale(rule, tl.max(to_bits(blocks) & 0x7FFFFFFF, 2), tl.full((), 1.0, tl.float32))
    codes = tl.reshape(to_fp8(rule, blocks * factors[:, :, None], B.native), (R, C))
    pitch = copy.pitch * 16
    data = pointer(copy.data, tl.uint8, B.vector) + rows * pitch
    tl.store(data + columns, codes, (rows < count) & (columns < tl.cast(pitch, tl.int32)))

    index = first // B.length + tl.arange(0, C // B.length)[None, :]
    places, mask = index.to(tl.int64) * count + rows, (rows < count) & (index * B.length < width)
    if B.byte_scales:
        tl.store(pointer(copy.scales, tl.uint8) + places, stored.to(tl.uint8), mask)
    else:
        tl.store(pointer(copy.scales, tl.int32) + places, stored, mask)
