"""GEMMs of each kind in any formats, and what they must give."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F

import octavo.torch as ot
from tests.support import BF16, FP32, Target, assert_sum, oracle, reference_backend

KINDS = ("dense", "ragged_m", "ragged_k")
DEFAULT = ("fp8_block", "fp8_tile")
SIZES, ROWS = [131, 0, 9], 150


def values(q):
    if isinstance(q, list):
        return torch.stack([values(member) for member in q])
    return oracle.exact(q.dequantize(torch.float64) if isinstance(q, ot.Quantized) else q)


def operand(x, format, axis=-1, sizes=None):
    """Return x in a format or a dtype. The reference quantises, so that only the GEMM is under test."""
    if isinstance(format, torch.dtype):
        return x.to(format)
    with reference_backend():
        return ot.quantize(x, format, axis, sizes)


class Gemm(NamedTuple):
    target: Target
    a: Any
    b: Any
    sizes: list[int] | None

    @property
    def ragged_m(self):
        return self.sizes is not None and (isinstance(self.b, list) or self.b.ndim == 3)

    @property
    def shape(self):
        columns = (self.b[0] if isinstance(self.b, list) else self.b).shape[-1]
        stack = () if self.sizes is None or self.ragged_m else (len(self.sizes),)
        return (*stack, *self.a.shape[:-1], columns)

    def like_result(self, dtype=BF16):
        return self.target.randn(*self.shape, dtype=dtype)

    def bias(self, dtype=BF16):
        return self.target.randn(*(() if self.sizes is None else (len(self.sizes),)), self.shape[-1], dtype=dtype)

    def members(self, packed):
        """Return views of each group's part of a packed result."""
        return [packed[rows] for rows in oracle.slices(self.sizes)] if self.ragged_m else list(packed)

    def run(self, **options):
        if self.sizes is None:
            return ot.gemm(self.a, self.b, **options)
        return ot.grouped_gemm(self.a, self.b, self.target.ints(self.sizes), **options)

    def packed(self, out):
        """Return `out`, a tensor or a list, as one tensor on the CPU. Rows that no member holds are zero."""
        if not isinstance(out, list):
            return out.to("cpu", copy=True)
        whole = torch.zeros(self.shape, dtype=out[0].dtype)
        for part, member in zip(self.members(whole), out, strict=True):
            part.copy_(member)
        return whole

    def check(self, **options):
        """Run with `options`, and compare each element of the result and of the pre-activation with fp64."""
        out, expected = options.get("out"), self.expected(**options)
        result = self.run(**options)
        assert out is None or result is out
        if options.get("pre_activation") is not None:
            assert_sum(options["pre_activation"], *expected["pre_activation"], self.target.accumulation)
        assert_sum(self.packed(result), *expected["out"], self.target.accumulation)
        return result

    def expected(self, **options):
        """Return, for the result and the pre-activation of a call yet to run, the fp64 values and their magnitudes."""
        out, h = options.get("out"), options.get("gelu_gradient")
        old = torch.zeros(self.shape) if out is None else self.packed(out)
        exact, magnitude = oracle.product(values(self.a), values(self.b), self.sizes)
        alpha, beta = self._spread(options.get("alpha", 1), 0), self._spread(options.get("beta", 0), 1)
        bias = self._spread(options.get("bias", 0), 0, True)
        # Only the product's sum may lose more than fp32 does.
        fine = 2**-20 / self.target.accumulation
        exact, magnitude = before = alpha * exact + bias, alpha.abs() * magnitude + fine * bias.abs()
        if options.get("gelu"):
            # GELU's slope is at most 1.13, and the rest is for its tanh.
            exact, magnitude = F.gelu(exact, approximate="tanh"), 2 * magnitude + bias.abs()
        if h is not None:
            h = oracle.exact(h).nan_to_num().requires_grad_()
            exact, magnitude = (
                torch.autograd.grad(F.gelu(h, approximate="tanh"), h, exact)[0],
                2 * magnitude + bias.abs(),
            )
        kept = torch.where(beta == 0, 0, beta * oracle.exact(old))
        return {"out": (exact + kept, magnitude + fine * kept.abs()), "pre_activation": before}

    def _spread(self, value, tail, columns=False):
        """Return a number, or a value for each group, in a shape that broadcasts against the packed result."""
        if not torch.is_tensor(value):
            return torch.tensor(value, dtype=torch.float64)
        value = oracle.exact(value) if columns else oracle.exact(value)[:, None]
        if not self.ragged_m:
            return value.unsqueeze(-2)
        rows = oracle.per_row(value.expand(len(self.sizes), -1), self.sizes, self.shape[0])
        rows[sum(self.sizes) :] = tail
        return rows


def make(target, kind, formats=DEFAULT, sizes=SIZES, rows=ROWS, k=168, n=72, listed=False):
    """Return a GEMM whose rows past the last group hold NaN. For ragged K, `k` is the height of each result."""
    x = target.uneven(rows, k, dtype=FP32)
    if kind == "dense":
        return Gemm(target, operand(x, formats[0]), operand(target.uneven(n, k, dtype=FP32), formats[1]).mT, None)
    x[sum(sizes) :], groups = math.nan, target.ints(sizes)
    if kind == "ragged_k":
        y = target.uneven(rows, n, dtype=FP32)
        y[sum(sizes) :] = math.nan
        return Gemm(target, operand(x, formats[0], 0, groups).mT, operand(y, formats[1], 0, groups), sizes)
    w = target.uneven(len(sizes), n, k, dtype=FP32)
    b = [operand(member.clone(), formats[1]).mT for member in w] if listed else operand(w, formats[1]).mT
    return Gemm(target, operand(x, formats[0], -1, groups), b, sizes)
