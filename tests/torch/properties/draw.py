"""Seeded random choices for the property tests.

Compiling a kernel takes as long as dozens of cases. So all that selects a kernel, such as formats, dtypes and the tile,
is drawn once for each of a few setups. A case takes a setup, and draws the rest: sizes, strides, values and options.
"""

import math
import random
from collections.abc import Callable
from typing import Any, NamedTuple

import torch

from tests.hopper.variants import TILES
from tests.support import BF16, FLOATS
from tests.support.memory import bits

SETUPS = 24
ROUND = 30 * SETUPS
"""After this many cases of an op, the setups are drawn anew."""

_EDGES = (1, 2, 8, 16, 31, 32, 33, 63, 64, 65, 127, 128, 129, 144, 255, 256, 257, 272, 384)
_LAYOUTS = ("plain", "plain", "padded", "spaced", "shifted")


class Call(NamedTuple):
    run: Callable[[], dict[str, torch.Tensor]]
    inputs: Any
    """A tree of all the tensors that `run` reads, and `outputs` of those that it may write."""
    outputs: Any
    compare: Callable[[dict[str, torch.Tensor]], None]


def setup_of(case, first=0):
    """Each few cases in a row take setups that are far apart."""
    return (first + 7 * case) % SETUPS


class Choices(random.Random):
    def chance(self, probability=0.5):
        return self.random() < probability

    def dtype(self):
        return self.choice((BF16, BF16, *FLOATS))


class Draw(Choices):
    """The choices of one case. It seeds PyTorch too, so a case is the same in any process and order."""

    def __init__(self, target, op, case, first=0):
        super().__init__(f"{op} {case}")
        self.target, self.setup, self.round = target, setup_of(case, first), case // ROUND
        torch.manual_seed(self.getrandbits(32))

    def fixed(self, name):
        """Return choices that are the same in every case of this setup."""
        return Choices(f"{name} {self.round} {self.setup}")

    @property
    def tile(self):
        return list(TILES.values())[self.setup % len(TILES)]

    def size(self, least=1):
        return max(self.choice(_EDGES) if self.chance() else self.randint(1, 300), least)

    def width(self, aligned, least=1):
        """Return a size whose rows are whole vectors in every dtype, or in none."""
        size = self.size(least)
        return size + -size % 8 if aligned else size + (size % 4 == 0)

    def rows(self):
        # On a GPU it takes thousands of rows for an SM to get a second tile.
        many = self.randint(1000, 6000) if self.chance(0.04) else None
        return many if many and self.target.device == "cuda" else self.size()

    def count(self):
        """Return a number of groups."""
        return self.randint(5, 40) if self.chance(0.1) and self.target.device == "cuda" else self.randint(1, 4)

    def groups(self):
        """Return group sizes, and the rows of a buffer that holds them."""
        sizes = [self.choice((0, self.randint(1, 20), self.rows())) for _ in range(self.count())]
        return sizes, max(sum(sizes) + self.choice((0, 0, 1, 140)), 1)

    def ints(self, values):
        return self.layout(self.target.ints(values, self.choice((torch.int32, torch.int64))))

    def values(self, *shape, dtype=BF16):
        """Return normal values whose size changes along both axes, so that a scale from the wrong block shows.

        They stay close in size: a tensor core cuts off the terms that are far below the largest of a sum.
        """
        rows, columns = torch.randint(-1, 2, (*shape[:-1], 1)), torch.arange(shape[-1]) // 128 % 2
        tiles = torch.arange(shape[-2])[:, None] // 128 % 2
        return self.spoil(torch.randn(shape) * 2.0 ** (rows + columns - tiles - 2)).to(self.target.device, dtype)

    def spoil(self, x):
        """Now and then, put zeros of either sign, a NaN or an infinity into x."""
        where = tuple(self.randrange(extent) for extent in x.shape)
        if self.chance(0.2):
            x[self.choice((where[:-1], where[:-1], (..., where[-1]), where[:-2]))] = self.choice((0.0, -0.0))
        elif self.chance(0.15):
            x[where] = self.choice((math.nan, math.inf, -math.inf))
        return x

    def layout(self, x, kinds=(*_LAYOUTS, "transposed", "reversed"), broadcast=False):
        """Return x with other strides and poison in any gaps, or now and then one slice of it with a stride of zero."""
        if broadcast and self.chance(0.1):
            return x.narrow(self.randrange(x.ndim), 0, 1).expand(x.shape)
        kind = self.choice(kinds)
        if kind in ("transposed", "reversed") and x.ndim > 1:
            axes = (-2 if kind == "transposed" else 0), -1
            return self.layout(x.transpose(*axes), ["padded" if kind == "transposed" else "plain"]).transpose(*axes)
        *others, length = x.shape
        if kind == "padded":
            view = bits(x).new_empty(*others, length // 16 * 16 + 32).fill_(-1)[..., :length]
        elif kind == "spaced":
            view = bits(x).new_empty(*others, 2 * length).fill_(-1)[..., ::2]
        elif kind == "shifted":
            view = bits(x).new_empty(x.numel() + 1).fill_(-1)[1:].view(x.shape)
        else:
            view = bits(x).new_empty(x.shape)
        return view.copy_(bits(x)).view(x.dtype)

    def lying(self, x, across, broadcast=False):
        """`layout`, for a GEMM's operand [lines, K], whose contiguous axis selects a kernel."""
        return self.layout(x, ["transposed"] if across else _LAYOUTS, broadcast)


def finite_parts(actual, expected):
    """Check that the same elements of both are finite, and return both with the rest as zero."""
    assert actual.shape == expected.shape
    differ = actual.isfinite() != expected.isfinite().cpu()
    assert not differ.any(), f"{differ.sum()} are finite in only one, first at {differ.nonzero()[0].tolist()}"
    return actual.nan_to_num(0, 0, 0), expected.cpu().nan_to_num(0, 0, 0)


def accumulation(target, fast, length):
    return target.accumulation * (math.ceil(length / 128) if fast else 1)
