"""Rows as they travel, in one collective: each has its values, any scales, and any notes.

Each part fills whole int32 words, and each row whole vectors. Values alone go as they are.
"""

import functools
import itertools
from typing import Any, NamedTuple

import torch
from torch import Tensor

from octavo.formats import FP8_BLOCK, Format, cdiv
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
        raw: whether the first tensor is yet to be quantised, which each `take` then does.
    """

    tensors: list[Tensor]
    width: int
    parts: list[tuple[int, torch.dtype, int]]
    format: Format | None
    dtype: torch.dtype
    raw: bool = False

    @classmethod
    def of(cls, x: Tensor, format: Format | None, *notes: Tensor, once: bool = False) -> "Load":
        """If rows will likely be taken only `once`, quantising waits until then, which spares the host a call."""
        if once and format is not None and format.key == FP8_BLOCK.key and on_hopper(x, *notes):
            own = (torch.float8_e4m3fn, x.shape[1]), (torch.float32, cdiv(x.shape[1]))
            return cls([x, *notes], *_layout(*own, *map(_kind, notes)), format, x.dtype, True)
        q = None if format is None else quantize(x, format)
        tensors = [x, *notes] if q is None else [q.data, q.scales, *notes]
        if len(tensors) == 1:
            return cls(tensors, 0, [], None, x.dtype)
        width, parts = _layout(*map(_kind, tensors))
        if not on_hopper(*tensors):
            words = [*map(_words, tensors)]
            rest = x.new_zeros((len(x), width - sum(each.shape[1] for each in words)), dtype=torch.int32)
            tensors = [torch.cat([*words, rest], 1)]
        return cls(tensors, width, parts, format, x.dtype)

    def take(self, lines: Tensor, places: Tensor | None = None) -> Cargo:
        """With the `places` of an `Order`, the rows are the ranks' rooms, and their padding gets ids of -1."""
        rows, joined = lines.shape[0], len(self.tensors) == 1 and not self.raw
        words = (
            self.tensors[0].index_select(0, lines) if joined else lines.new_empty(rows, self.width, dtype=torch.int32)
        )
        cargo = Cargo(words, self.parts, self.format, self.dtype)
        if rows and not joined:
            pack = exchange.quantize_and_pack if self.raw else exchange.pack
            bridge.launch(pack, words, self.tensors, [start for start, _, _ in self.parts], lines, places)
        elif rows and places is not None:
            real = by_copy(places.clamp(max=rows), rows, places.new_ones((), dtype=torch.bool))
            cargo.part(-2).masked_fill_(~real[:, None], -1)
        return cargo


def _kind(x: Tensor) -> tuple[torch.dtype, int]:
    return x.dtype, x.shape[1]


@functools.lru_cache(maxsize=64)
def _layout(*kinds: tuple[torch.dtype, int]) -> tuple[int, list[tuple[int, torch.dtype, int]]]:
    """Return the words of a row whose parts have these dtypes and widths, and the `parts` of a `Cargo`."""
    *starts, end = itertools.accumulate([cdiv(width * dtype.itemsize, 4) for dtype, width in kinds], initial=0)
    return end + -end % 4, [(start, *kind) for start, kind in zip(starts, kinds, strict=True)]


def _words(x: Tensor) -> Tensor:
    size, width = x.itemsize, x.shape[1]
    if size == 4 or (
        x.is_contiguous() and x.numel() and not any(n * size % 4 for n in (*x.stride()[:1], width, x.storage_offset()))
    ):
        return x.view(torch.int32)
    words = x.new_zeros((len(x), cdiv(width * size, 4)), dtype=torch.int32)
    words.view(x.dtype)[:, :width] = x
    return words
