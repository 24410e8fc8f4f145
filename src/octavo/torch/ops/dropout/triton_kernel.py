"""The dropout kernel. A thread holds all eight elements of a mask's byte, so bits are packed in registers."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from octavo.formats import cdiv
from octavo.torch.ops.dropout import reference
from octavo.torch.ops.quantize.triton_rules import mix
from octavo.torch.triton import launcher, vectors
from octavo.torch.triton.memory import pointer

_STEP = tl.constexpr(reference.STEP)


@dataclass(frozen=True)
class Variant:
    dtype: Any
    draws: bool
    bytes: int = 512  # of the mask, for a program
    warps: int = 4
    stages: int = 1


def drop(x: Tensor, y: Tensor, mask: Tensor, p: float, seed: Tensor | None) -> None:
    """With a seed, draw the mask and write it; without, read it. y is contiguous and aligned."""
    x, mask, variant = vectors.packed(x), mask.contiguous(), Variant(vectors.DTYPES[x.dtype], seed is not None)
    addresses = map(launcher.address, (x, y, mask, seed))
    numbers = x.numel(), reference.threshold(p), reference.gain(p)
    launcher.launch(dropout, x.device, cdiv(len(mask), variant.bytes), *addresses, *numbers, variant)


@triton.jit
def dropout(
    x: tl.tensor,
    y: tl.tensor,
    mask: tl.tensor,
    seed: tl.tensor,
    count: tl.tensor,
    threshold: tl.tensor,
    gain: tl.tensor,
    V: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * V.bytes
    buffers = pointer(x, V.dtype, 16), pointer(y, V.dtype, 16), pointer(mask, tl.uint8), pointer(seed, tl.int64)
    left, threshold = count - 8 * first, threshold.to(tl.int32)
    if left >= 8 * V.bytes:
        _block(buffers, first, 8 * V.bytes, threshold, gain, V.bytes, V)
    else:
        # The last elements move one by one, and in small steps, so that their addresses take few registers.
        for done in range(0, tl.cdiv(left, 8), 32 * V.warps):
            _block(buffers, first + done, (left - 8 * done).to(tl.int32), threshold, gain, 32 * V.warps, V)


@triton.jit
def _block(
    buffers: tl.tuple,
    first: tl.tensor,
    count: tl.tensor,
    threshold: tl.tensor,
    gain: tl.tensor,
    BYTES: tl.constexpr,
    V: tl.constexpr,
) -> None:
    """Take BYTES of the mask from `first` on, and at most `count` of their elements."""
    source, target, bytes, seed = buffers[0] + 8 * first, buffers[1] + 8 * first, buffers[2] + first, buffers[3]
    index, bits = tl.arange(0, BYTES)[:, None], tl.arange(0, 8)[None, :]
    offsets = 8 * index + bits
    x = tl.load(source + offsets, offsets < count, 0.0)
    if V.draws:
        word = tl.load(seed)
        key = mix(word.to(tl.uint32) ^ _STEP) ^ (word >> 32).to(tl.uint32)
        keys = mix(index.to(tl.uint32) + (first.to(tl.uint32) + key)) ^ mix(key ^ word.to(tl.uint32))
        keys = mix(keys + (first >> 32).to(tl.uint32))
        kept = mix(keys + bits.to(tl.uint32) * _STEP).to(tl.int32) > threshold
        tl.store(bytes + index, tl.sum(tl.where(kept, 1 << bits, 0), 1)[:, None].to(tl.uint8), 8 * index < count)
    else:
        kept = (tl.load(bytes + index, 8 * index < count, 0).to(tl.int32) & (1 << bits)) != 0
    tl.store(target + offsets, tl.where(kept, x.to(tl.float32) * gain, 0.0).to(V.dtype), offsets < count)
