"""A bias's gradient on the Hopper kernels. `reference` documents the function."""

from torch import Tensor

from octavo.formats import cdiv
from octavo.hopper import quantize as passes
from octavo.hopper import sums
from octavo.hopper.arrays import Context
from octavo.torch import bridge
from octavo.torch.library import opaque


@opaque(lambda *_: None, mutates="out")
def sum_rows(dy: Tensor, group_sizes: Tensor | None, out: Tensor) -> None:
    bridge.launch(_sum_rows, dy, group_sizes, out)


def _sum_rows(context: Context, dy: Tensor, group_sizes: Tensor | None, out: Tensor) -> None:
    rows, width = dy.shape
    groups = None if group_sizes is None else bridge.plan(context, group_sizes, rows)
    partials = context.empty((cdiv(rows) if groups is None else groups.blocks, width), "f32")
    passes.quantize(context, bridge.array(dy), groups=groups, sums=passes.Sums(partials))
    sums.block_partials(context, partials, groups, bridge.array(out))
