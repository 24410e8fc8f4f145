"""Rows as they travel, in one collective: each has its values, any scales, and any notes.

Each part fills whole int32 words, and each row whole vectors. Values alone go as they are.
"""

import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.formats import Format, cdiv
from octavo.hopper import exchange
from octavo.torch import bridge
from octavo.torch.distributed.parallel.order import by_copy, on_hopper
from octavo.torch.ops.quantize.api import quantize
from octavo.torch.quantized import assemble, is_odd


class Cargo(NamedTuple):
    """`words` [rows, n], and the first word, dtype and width of each part, if there are several."""

    words: Tensor
    parts: list[tuple[int, torch.dtype, int]]
    format: Format | None
    dtype: torch.dtype

    def part(self, index: int) -> Tensor:
        start, dtype, width = self.parts[index]
        return self.words.view(dtype).narrow(1, 4 * start // dtype.itemsize, width)

    def rows(self, width: int) -> Any:
        if self.format is None:
            return self.part(0) if self.parts else self.words
        odd = is_odd(self.format, width)
        return assemble(self.part(0), self.part(1), None, None, self.format, -1, self.dtype, odd=odd)


class Load(NamedTuple):
    """The lines from which cargoes are taken.

    Attributes:
        tensors: the parts, if a kernel will join them as it takes rows. Otherwise they are joined already.
        width: that of a row, in words.
    """

    tensors: list[Tensor]
    width: int
    parts: list[tuple[int, torch.dtype, int]]
    format: Format | None
    dtype: torch.dtype

    @classmethod
    def of(cls, x: Tensor, format: Format | None, *notes: Tensor) -> "Load":
        q = None if format is None else quantize(x, format)
        tensors = [x, *notes] if q is None else [q.data, q.scales, *notes]
        if len(tensors) == 1:
            return cls(tensors, 0, [], None, x.dtype)
        *starts, end = itertools.accumulate([cdiv(each.shape[1] * each.itemsize, 4) for each in tensors], initial=0)
        parts = [(start, each.dtype, each.shape[1]) for start, each in zip(starts, tensors, strict=True)]
        if not on_hopper(*tensors):
            rest = [x.new_zeros((len(x), -end % 4), dtype=torch.int32)] if end % 4 else []
            tensors = [torch.cat([*map(_words, tensors), *rest], 1)]
        return cls(tensors, end + -end % 4, parts, format, x.dtype)

    def take(self, lines: Tensor, places: Tensor | None = None) -> Cargo:
        """With the `places` of an `Order`, the rows are the ranks' rooms, and their padding gets ids of -1."""
        rows, joined = lines.shape[0], len(self.tensors) == 1
        words = (
            self.tensors[0].index_select(0, lines) if joined else lines.new_empty(rows, self.width, dtype=torch.int32)
        )
        cargo = Cargo(words, self.parts, self.format, self.dtype)
        if rows and not joined:
            bridge.launch(exchange.pack, words, self.tensors, [start for start, _, _ in self.parts], lines, places)
        elif rows and places is not None:
            real = by_copy(places.clamp(max=rows), rows, places.new_ones((), dtype=torch.bool))
            cargo.part(-2).masked_fill_(~real[:, None], -1)
        return cargo


def _words(x: Tensor) -> Tensor:
    size, width = x.itemsize, x.shape[1]
    if size == 4 or (
        x.is_contiguous() and x.numel() and not any(n * size % 4 for n in (*x.stride()[:1], width, x.storage_offset()))
    ):
        return x.view(torch.int32)
    words = x.new_zeros((len(x), cdiv(width * size, 4)), dtype=torch.int32)
    words.view(x.dtype)[:, :width] = x
    return words
