"""The row maps of moved and padded groups, in one launch where tensor code takes twenty."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from octavo.formats import cdiv
from octavo.torch.triton import launcher, memory

_ROWS = tl.constexpr(256)


@dataclass(frozen=True)
class Variant:
    """There are at most 2^bits groups."""

    bits: int
    warps: int = 8
    stages: int = 1


def write_maps(
    sizes: Tensor, order: Tensor | None, align: int, destinations: Tensor, sources: Tensor, new_sizes: Tensor
) -> None:
    if order is not None:
        # An order that is no permutation leaves some rows unnamed.
        destinations.fill_(-1)
    rows, new_rows = len(destinations), len(sources)
    launcher.launch(
        _maps,
        sizes.device,
        max(cdiv(max(rows, new_rows), _ROWS.value), 1),
        _vector(sizes),
        (0, 0, 0) if order is None else _vector(order),
        *map(launcher.address, (destinations, sources, new_sizes)),
        *(len(sizes), align, rows, new_rows),
        Variant(8 if len(sizes) <= 256 else 12),
    )


def _vector(values: Tensor) -> tuple[int, int, int]:
    return launcher.address(values), values.stride(0), values.itemsize


@triton.jit
def _maps(
    sizes: tl.tuple,
    order: tl.tuple,
    destinations: tl.tensor,
    sources: tl.tensor,
    new_sizes: tl.tensor,
    count: tl.tensor,
    align: tl.tensor,
    rows: tl.tensor,
    new_rows: tl.tensor,
    V: tl.constexpr,
) -> None:
    """Each program works out the groups' bounds for itself, and then the places of `_ROWS` new rows."""
    group = tl.arange(0, 1 << V.bits)
    real = group < count
    given = tl.minimum(tl.maximum(_read(sizes, group, real), 0), rows)
    ends = tl.cumsum(given)
    starts = tl.minimum(ends - given, rows).to(tl.int32)
    lengths = tl.minimum(ends, rows).to(tl.int32) - starts
    if order[0] != 0:
        old = tl.minimum(tl.maximum(_read(order, group, real), 0), count - 1).to(tl.int32)
        starts, lengths = tl.gather(starts, old, 0), tl.where(real, tl.gather(lengths, old, 0), 0)
    step = align.to(tl.uint32)
    padded = ((lengths.to(tl.uint32) + (step - 1)) // step * step).to(tl.int64)
    if tl.program_id(0) == 0:
        if sizes[2] == 8:
            tl.store(memory.pointer(new_sizes, tl.int64) + group, padded, real)
        else:
            tl.store(memory.pointer(new_sizes, tl.int32) + group, padded.to(tl.int32), real)
    new_starts = tl.minimum(tl.cumsum(padded) - padded, 2**31 - 1).to(tl.int32)

    row = tl.program_id(0) * _ROWS + tl.arange(0, _ROWS)
    owner = _last_not_above(new_starts, row, V)
    offset = row - tl.gather(new_starts, owner, 0)
    source = tl.where(offset < tl.gather(lengths, owner, 0), tl.gather(starts, owner, 0) + offset, -1).to(tl.int64)
    tl.store(memory.pointer(sources, tl.int64) + row, source, row < new_rows)
    if order[0] != 0:
        tl.store(memory.pointer(destinations, tl.int64) + source, row.to(tl.int64), (source >= 0) & (row < new_rows))
    else:
        owner = _last_not_above(starts, row, V)
        offset = row - tl.gather(starts, owner, 0)
        place = tl.gather(new_starts, owner, 0).to(tl.int64) + offset
        kept = (offset < tl.gather(lengths, owner, 0)) & (place < new_rows)
        tl.store(memory.pointer(destinations, tl.int64) + row, tl.where(kept, place, -1), row < rows)


@triton.jit
def _last_not_above(bounds: tl.tensor, row: tl.tensor, V: tl.constexpr) -> tl.tensor:
    found = tl.zeros(row.shape, tl.int32)
    for bit in tl.static_range(V.bits - 1, -1, -1):
        found += tl.where(tl.gather(bounds, found + (1 << bit), 0) <= row, 1 << bit, 0)
    return found


@triton.jit
def _read(vector: tl.tuple, index: tl.tensor, mask: tl.tensor) -> tl.tensor:
    address, stride, itemsize = vector
    if itemsize == 8:
        values = tl.load(memory.pointer(address, tl.int64) + index * stride, mask, 0)
    else:
        values = tl.load(memory.pointer(address, tl.int32) + index * stride, mask, 0).to(tl.int64)
    return values
