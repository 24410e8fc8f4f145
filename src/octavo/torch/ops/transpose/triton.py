"""The transpose on the Triton kernel. `reference` documents it."""

from torch import Tensor

from octavo.formats import Format
from octavo.torch.library import opaque
from octavo.torch.ops.transpose.reference import allocate


@opaque(allocate)
def transpose(data: Tensor, format: Format, columns: int) -> Tensor:
    from octavo.torch.ops.transpose import triton_kernel

    result = allocate(data, format, columns)
    triton_kernel.run(data[None].flatten(0, -3), result, format.packed)
    return result
