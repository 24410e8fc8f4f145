"""The dropout kernel. A thread holds all eight elements of a mask's byte, so bits are packed in registers."""

from dataclasses import dataclass
from typing import Any

import triton
import triton.language as tl
from torch import Tensor

from octavo.formats import cdiv
from octavo.torch.ops.dropout import reference
from octavo.torch.ops.quantize.triton_rules import _mix as mix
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
    """With a seed, draw the mask and write it; without, read it. x and y are contiguous and aligned."""
    variant = Variant(vectors.DTYPES[x.dtype], seed is not None)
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
    source, target = pointer(x, V.dtype, 16) + 8 * first, pointer(y, V.dtype, 16) + 8 * first
    bytes, left = pointer(mask, tl.uint8) + first, count - 8 * first
    # A bound that the compiler cannot see to be a multiple of eight would cost every program its vectors.
    if left >= 8 * V.bytes:
        _block(source, target, bytes, seed, first, 8 * V.bytes, threshold.to(tl.int32), gain, V)
    else:
        _block(source, target, bytes, seed, first, left.to(tl.int32), threshold.to(tl.int32), gain, V)


@triton.jit
def _block(
    source: tl.tensor,
    target: tl.tensor,
    bytes: tl.tensor,
    seed: tl.tensor,
    first: tl.tensor,
    count: tl.tensor,
    threshold: tl.tensor,
    gain: tl.tensor,
    V: tl.constexpr,
) -> None:
    index, bits = tl.arange(0, V.bytes)[:, None], tl.arange(0, 8)[None, :]
    offsets = 8 * index + bits
    x = tl.load(source + offsets, offsets < count, 0.0)
    if V.draws:
        word = tl.load(pointer(seed, tl.int64))
        key = mix(word.to(tl.uint32) ^ _STEP) ^ (word >> 32).to(tl.uint32)
        keys = mix(index.to(tl.uint32) + (first.to(tl.uint32) + key)) ^ mix(key ^ word.to(tl.uint32))
        keys = mix(keys + (first >> 32).to(tl.uint32))
        kept = mix(keys + bits.to(tl.uint32) * _STEP).to(tl.int32) > threshold
        tl.store(bytes + index, tl.sum(tl.where(kept, 1 << bits, 0), 1)[:, None].to(tl.uint8), 8 * index < count)
    else:
        kept = (tl.load(bytes + index, 8 * index < count, 0).to(tl.int32) & (1 << bits)) != 0
    tl.store(target + offsets, tl.where(kept, x.to(tl.float32) * gain, 0.0).to(V.dtype), offsets < count)
