"""Dropout on the Triton kernel. `reference` documents each function."""

from torch import Tensor

from octavo.torch.library import opaque
from octavo.torch.ops.dropout.reference import allocate


@opaque(allocate)
def forward(x: Tensor, p: float, seed: Tensor) -> list[Tensor]:
    from octavo.torch.ops.dropout import triton_kernel

    y, mask = allocate(x)
    triton_kernel.drop(x, y, mask, p, seed)
    return [y, mask]


@opaque(lambda dy, *_: dy.new_empty(dy.shape))
def backward(dy: Tensor, p: float, mask: Tensor) -> Tensor:
    from octavo.torch.ops.dropout import triton_kernel

    dx = dy.new_empty(dy.shape)
    triton_kernel.drop(dy, dx, mask, p, None)
    return dx
