"""Softmax on the Triton kernels. `reference` documents each function."""

from torch import Tensor

from octavo.torch.library import opaque


def _result(x: Tensor, *_: object) -> Tensor:
    return x.new_empty(x.shape)


@opaque(_result)
def forward(x: Tensor, scale: float, mask: Tensor | None, causal: bool) -> Tensor:
    from octavo.torch.ops.softmax import triton_kernel

    y = _result(x)
    triton_kernel.forward(x, mask, y, scale, causal)
    return y


@opaque(_result)
def backward(dy: Tensor, y: Tensor, scale: float, causal: bool) -> Tensor:
    from octavo.torch.ops.softmax import triton_kernel

    dx = _result(dy)
    triton_kernel.backward(dy, y, dx, scale, causal)
    return dx
