"""Quantising a BF16 matrix along either axis, beside a copy of it."""

from collections.abc import Sequence
from functools import partial

import torch
from torch import Tensor

import octavo.torch as ot
from octavo.cli.bench import accuracy
from octavo.cli.bench.case import Case, Contender, normal
from octavo.formats import FORMATS, Format
from octavo.torch.ops.quantize.reference import emulate


def copy(x: Tensor) -> Contender:
    run = partial(torch.empty_like(x).copy_, x)
    return Contender(run, lambda: accuracy.of_quantized(run(), x, x), bytes=2 * x.nbytes)


def case(task: str, rows: int, columns: int, *, formats: Sequence[str]) -> Case:
    x, axis = normal(rows, columns), -1 if task == "rows" else -2

    def octavo(format: Format) -> Contender:
        run = partial(ot.quantize, x, format, axis)
        q = run()

        def check() -> dict[str, float]:
            return accuracy.of_quantized(run().dequantize(torch.float32), emulate(x, format, axis), x)

        # A scale that depends on a whole axis must be known before the first element is written.
        twice = format.block[1] is None or format.scale == "two_level"
        moved = x.nbytes + q.data.nbytes + q.scales.nbytes
        return Contender(run, check, bytes=moved, amax_bytes=twice * x.nbytes)

    chosen = {f"octavo-{name}": partial(octavo, FORMATS[name]) for name in formats}
    return Case({"copy": partial(copy, x)}, flops={}, bytes=x.nbytes + x.numel(), asked=chosen)
