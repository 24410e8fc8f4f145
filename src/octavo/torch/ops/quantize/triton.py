"""Quantisation on the Triton kernels, which serve every format. `reference` documents each function."""

from torch import Tensor

from octavo.formats import Format
from octavo.torch.library import opaque
from octavo.torch.ops.quantize.reference import allocate, allocate_amax, allocate_blocked


@opaque(allocate_amax)
def amax(x: Tensor, group_sizes: Tensor | None) -> Tensor:
    from octavo.torch.ops.quantize import triton_launch

    return triton_launch.amax(x, group_sizes)


@opaque(allocate)
def quantize(
    x: Tensor,
    format: Format,
    group_sizes: Tensor | None,
    both_axes: bool,
    factor: Tensor | None = None,
    seed: Tensor | None = None,
) -> list[Tensor]:
    from octavo.torch.ops.quantize import triton_launch

    return triton_launch.quantize(x, format, group_sizes, both_axes, factor, seed)


@opaque(allocate_blocked)
def quantize_blocked(
    x: Tensor, format: Format, group_sizes: Tensor, factor: Tensor | None = None, seed: Tensor | None = None
) -> list[Tensor]:
    from octavo.torch.ops.quantize import triton_launch

    return triton_launch.quantize_blocked(x, format, group_sizes, factor, seed)
