"""The activations on the Triton kernels. `reference` documents each function."""

from torch import Tensor

from octavo.torch.library import Grads, opaque
from octavo.torch.ops.activation.reference import Settings, allocate_backward, allocate_forward


@opaque(allocate_forward)
def forward(x: Tensor, bias: Tensor | None, row_scale: Tensor | None, settings: Settings) -> list[Tensor]:
    from octavo.torch.ops.activation import triton_launch

    results = allocate_forward(x, bias, row_scale, settings)
    triton_launch.forward(x, bias, row_scale, settings, results)
    return results


@opaque(allocate_backward)
def backward(
    dy: Tensor, x: Tensor, bias: Tensor | None, row_scale: Tensor | None, settings: Settings, grads: Grads
) -> list[Tensor]:
    from octavo.torch.ops.activation import triton_launch

    results = allocate_backward(dy, x, bias, row_scale, settings, grads)
    triton_launch.backward(dy, x, bias, row_scale, settings, grads, results)
    return results
