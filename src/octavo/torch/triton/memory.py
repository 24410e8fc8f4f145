"""Typed access through raw addresses. A float type is a run-time value, so that it multiplies no variants."""

import torch
import triton
import triton.language as tl

BF16, FP16, FP32 = tl.constexpr(0), tl.constexpr(1), tl.constexpr(2)
KINDS = {torch.bfloat16: BF16.value, torch.float16: FP16.value, torch.float32: FP32.value}


@triton.jit
def pointer(address: tl.tensor, DTYPE: tl.constexpr, ALIGNMENT: tl.constexpr = 1) -> tl.tensor:
    result = address.to(tl.pointer_type(DTYPE))
    if ALIGNMENT > 1:
        result = tl.multiple_of(result, ALIGNMENT)
    return result


@triton.jit
def round_up(value: tl.tensor, STEP: tl.constexpr) -> tl.tensor:
    """Also shows the compiler that a value is a multiple of STEP, without which it moves one element at a time."""
    return (value + (STEP - 1)) // STEP * STEP


@triton.jit
def load(
    address: tl.tensor, kind: tl.tensor, start: tl.tensor, offsets: tl.tensor, mask: tl.tensor, ALIGNMENT: tl.constexpr
) -> tl.tensor:
    """Return in fp32 the elements at `start + offsets`, and zeros where `mask` is false."""
    if kind == FP32:
        values = tl.load(pointer(address + 4 * start, tl.float32, ALIGNMENT) + offsets, mask, 0.0)
    else:
        bits = tl.load(pointer(address + 2 * start, tl.int16, ALIGNMENT) + offsets, mask, 0)
        brain, half = bits.to(tl.bfloat16, bitcast=True), bits.to(tl.float16, bitcast=True)
        values = tl.where(kind == BF16, brain.to(tl.float32), half.to(tl.float32))
    return values


@triton.jit
def store(
    address: tl.tensor,
    kind: tl.tensor,
    start: tl.tensor,
    offsets: tl.tensor,
    values: tl.tensor,
    mask: tl.tensor,
    ALIGNMENT: tl.constexpr,
) -> None:
    if kind == FP32:
        tl.store(pointer(address + 4 * start, tl.float32, ALIGNMENT) + offsets, values, mask)
    else:
        brain, half = values.to(tl.bfloat16), values.to(tl.float16)
        bits = tl.where(kind == BF16, brain.to(tl.int16, bitcast=True), half.to(tl.int16, bitcast=True))
        tl.store(pointer(address + 2 * start, tl.int16, ALIGNMENT) + offsets, bits, mask)
