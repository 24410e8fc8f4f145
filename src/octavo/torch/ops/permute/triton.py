"""The row moves on the Triton kernels. `reference` documents each function."""

import torch
from torch import Tensor

from octavo.torch.library import opaque
from octavo.torch.ops.permute.reference import allocate_combine, allocate_dispatch


@opaque(allocate_dispatch)
def dispatch(
    x: Tensor, destinations: Tensor, sources: Tensor, weights: Tensor | None, rows: Tensor | None, moved: bool
) -> list[Tensor]:
    from octavo.torch.ops.permute import triton_launch

    return triton_launch.dispatch(x, destinations, sources, weights, rows, moved)


@opaque(allocate_combine)
def combine(rows: Tensor, destinations: Tensor, weights: Tensor | None) -> Tensor:
    from octavo.torch.ops.permute import triton_launch

    return triton_launch.combine(rows, destinations, weights)


def _maps(sizes: Tensor, order: Tensor | None, align: int, rows: int, new_rows: int) -> list[Tensor]:
    maps = [sizes.new_empty(shape, dtype=torch.int64) for shape in ((rows, 1), (new_rows,))]
    return [*maps, sizes.new_empty(sizes.shape)]


@opaque(_maps)
def chunk_maps(sizes: Tensor, order: Tensor | None, align: int, rows: int, new_rows: int) -> list[Tensor]:
    from octavo.torch.ops.permute import triton_launch

    results = _maps(sizes, order, align, rows, new_rows)
    triton_launch.chunk_maps(sizes, order, align, *results)
    return results
