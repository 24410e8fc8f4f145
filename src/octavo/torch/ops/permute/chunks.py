"""Pads, trims and reorders whole groups of rows, as permutations in which each row has one slot."""

import torch
from torch import Tensor

from octavo.torch import backends, checks, groups
from octavo.torch.library import opaque
from octavo.torch.ops import arguments
from octavo.torch.ops.permute.api import BACKENDS, permute, unpermute
from octavo.torch.ops.permute.plan import Permutation, padded_rows


def pad_groups(x: Tensor, group_sizes: Tensor, align: int) -> tuple[Tensor, Tensor]:
    """Pad each group of x [T, H] with zero rows to a multiple of `align`. Return the rows and the new sizes.

    There are enough rows for any sizes, at most T + E * (align - 1), and those past the last group are zero.
    """
    sizes = _check(x, group_sizes, None)
    new_rows = padded_rows(x.shape[0], sizes.shape[0], checks.count("align", align, 1))
    permutation = moves(sizes, None, align, x.shape[0], checks.count("the number of padded rows", new_rows))
    return permute(x, permutation), permutation.group_sizes


def unpad_groups(x: Tensor, group_sizes: Tensor, align: int, rows: int) -> Tensor:
    """Undo `pad_groups`, given the `group_sizes` and the number of `rows` from before it."""
    sizes = _check(x, group_sizes, checks.count("rows", rows))
    checks.count("align", align, 1)
    if groups.checked(sizes):
        sizes = sizes.minimum(arguments.sizes((sizes + (align - 1)) // align * align, None, x.shape[0], x.device))
    return unpermute(x, moves(sizes, None, align, rows, x.shape[0]))


def sort_chunks(x: Tensor, group_sizes: Tensor, order: Tensor) -> tuple[Tensor, Tensor]:
    """Reorder the groups of x [T, H], so that the i-th is the one that was `order[i]`. Return rows and sizes."""
    permutation = reordering(x, group_sizes, order)
    return permute(x, permutation), permutation.group_sizes


def reordering(x: Tensor, group_sizes: Tensor, order: Tensor) -> Permutation:
    sizes = _check(x, group_sizes, None)
    checks.shaped("order", order, sizes.shape, x.device, checks.INTEGERS)
    if groups.checked(order):
        order = _checked_order(order)
    else:
        # An order that is no permutation makes the sizes bad.
        sizes = torch.where(order.sort().values == torch.arange(order.shape[0], device=x.device), sizes, -1)
    return moves(sizes, order, 1, x.shape[0], x.shape[0])


def _check(x: Tensor, group_sizes: Tensor, rows: int | None) -> Tensor:
    checks.ranked("x", x, "[T, H]", 2, 2)
    return arguments.sizes(group_sizes, None, x.shape[0] if rows is None else rows, x.device)


@opaque(lambda order: order.new_empty(order.shape))
def _checked_order(order: Tensor) -> Tensor:
    """Raise on bad values. The caller goes on with the copy, which keeps this check in a compiled graph."""
    if missing := set(range(len(order))) - set(order.tolist()):
        raise ValueError(f"order must name each of the {len(order)} groups once, got one without {min(missing)}")
    return order.clone(memory_format=torch.contiguous_format)


def moves(sizes: Tensor, order: Tensor | None, align: int, rows: int, new_rows: int) -> Permutation:
    backend = BACKENDS[backends.fused(sizes.device, checks.any_empty(sizes))]
    destinations, sources, new_sizes = backend.chunk_maps(sizes, order, align, rows, new_rows)
    return Permutation(new_sizes, destinations, sources)
