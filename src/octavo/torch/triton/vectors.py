"""For kernels whose variant names their float type, and whether they may move whole vectors."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from octavo.torch.triton.memory import pointer

DTYPES = {torch.bfloat16: tl.bfloat16, torch.float16: tl.float16, torch.float32: tl.float32}


def width(elements: int, *tensors: Tensor) -> int:
    """Return `elements` if the last axis of each tensor lies in whole, aligned vectors of so many, and else 1."""
    for tensor in tensors:
        *strides, last = tensor.stride()
        if last != 1 or tensor.shape[-1] % elements or tensor.data_ptr() % min(elements * tensor.element_size(), 16):
            return 1
        if any(stride % elements and size > 1 for stride, size in zip(strides, tensor.shape, strict=False)):
            return 1
    return elements


def packed(x: Tensor) -> Tensor:
    """Return x, or a copy unless it is contiguous and aligned to 16 bytes."""
    return x if x.is_contiguous() and x.data_ptr() % 16 == 0 else x.clone(memory_format=torch.contiguous_format)


@triton.jit
def base(address: tl.tensor, DTYPE: tl.constexpr, WIDTH: tl.constexpr) -> tl.tensor:
    """Return the pointer to a tensor for which `width` gave WIDTH."""
    return pointer(address, DTYPE, min(WIDTH * DTYPE.primitive_bitwidth // 8, 16))


@triton.jit
def whole(value: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Round down, in one instruction, and so show the compiler that a size or a stride is a multiple of WIDTH."""
    return (value.to(tl.uint64) // WIDTH).to(value.dtype) * WIDTH


@triton.jit
def along(index: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Return the offsets of `index` on the last axis."""
    return index if WIDTH > 1 else index * stride


@triton.jit
def across(index: tl.tensor, stride: tl.tensor, WIDTH: tl.constexpr) -> tl.tensor:
    """Return the offsets of `index` on any other axis."""
    return index * whole(stride, WIDTH)
