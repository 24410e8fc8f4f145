"""The norms on the Triton kernels. `reference` documents each function."""

from torch import Tensor

from octavo.torch.library import Grads, opaque
from octavo.torch.ops.norm.reference import Settings, allocate_backward, allocate_forward


@opaque(allocate_forward)
def forward(
    x: Tensor, residual: Tensor | None, weight: Tensor, bias: Tensor | None, settings: Settings
) -> list[Tensor]:
    from octavo.torch.ops.norm import triton_launch

    results = allocate_forward(x, residual, weight, bias, settings)
    triton_launch.forward(x, residual, weight, bias, settings, results)
    return results


@opaque(allocate_backward)
def backward(
    dy: Tensor, dtotal: Tensor | None, x: Tensor, statistics: Tensor, weight: Tensor, settings: Settings, grads: Grads
) -> list[Tensor]:
    from octavo.torch.ops.norm import triton_launch

    results = allocate_backward(dy, dtotal, x, statistics, weight, settings, grads)
    triton_launch.backward(dy, dtotal, x, statistics.contiguous(), weight, settings, grads, results)
    return results
