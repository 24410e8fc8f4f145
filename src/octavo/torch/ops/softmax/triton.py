"""Softmax on the Triton kernels. `reference` documents each function."""

from torch import Tensor

from octavo.torch.library import opaque
from octavo.torch.ops.softmax.reference import allocate


@opaque(allocate)
def forward(x: Tensor, scale: float, mask: Tensor | None, causal: bool) -> Tensor:
    from octavo.torch.ops.softmax import triton_kernel

    y = allocate(x)
    triton_kernel.forward(x, mask, y, scale, causal)
    return y


@opaque(allocate)
def backward(dy: Tensor, y: Tensor, scale: float, causal: bool) -> Tensor:
    from octavo.torch.ops.softmax import triton_kernel

    dx = allocate(dy)
    triton_kernel.backward(dy, y, dx, scale, causal)
    return dx
