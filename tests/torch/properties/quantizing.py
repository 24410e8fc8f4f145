"""Random calls of `quantize`, which must give the bits of the reference."""

import math

import torch

import octavo.torch as ot
from octavo import Format
from octavo.formats import FORMATS
from tests.support import FP16, formats, reference_backend
from tests.support.memory import tensors
from tests.torch.properties.draw import Call


def quantize(draw):
    target, fixed, named = draw.target, draw.fixed("quantize"), list(FORMATS.values())
    format = named[draw.setup % len(named)]
    if draw.setup >= 2 * len(named):
        format = Format(*map(fixed.choice, (list(formats.TABLES), formats.BLOCKS, formats.RULES)))
    dtype, sizes, options = fixed.dtype(), None, {}
    shape = [*(draw.randint(1, 3) for _ in range(draw.choice((0, 0, 0, 1, 1, 2, 3)))), draw.size(), draw.size()]
    if draw.chance(0.3):
        sizes, rows = draw.groups()
        shape = [rows, shape[-1]]
    x = draw.values(*shape, dtype=dtype)
    x *= 2.0 ** draw.choice((0, 0, -14, 8) if dtype == FP16 else (0, 0, -125, -112, 118))
    if sizes:
        x[sum(sizes) :] = math.nan
        options["group_sizes"] = draw.ints(sizes)
    elif format == FORMATS["fp8_tile"]:
        options["both_axes"] = draw.chance()
    if format.per_tensor and format.scale == "fp32" and not format.packed and draw.chance(0.4):
        options["factor"] = (torch.rand(len(sizes) if sizes else shape[:-2]) * 900 + 1).to(target.device)
    if draw.chance(0.25):
        options["seed"] = target.ints([draw.getrandbits(64) - 2**63], torch.int64)
    x, axis = draw.layout(x, broadcast=True), draw.randint(-x.ndim if format.per_line else -2, -1)

    def run():
        return dict(enumerate(map(formats.stored, tensors(ot.quantize(x, format, axis, **options)))))

    def compare(got):
        with reference_backend():
            torch.testing.assert_close(got, run(), rtol=0, atol=0, equal_nan=True, check_device=False)

    return Call(run, (x, options), (), compare)
