"""Seeded random calls, on the kernels and on the reference. OCTAVO_TEST_CASES sets how many of each op."""

import math
import os
import random

import pytest
import torch

import octavo.torch as ot
from octavo import Recipe
from tests.support import BF16, FLOATS, FP16, FP32, assert_near, assert_sum, oracle, reference_backend, views
from tests.support.layers import mlp_inputs, moe_inputs

CASES = int(os.environ.get("OCTAVO_TEST_CASES", 20 if torch.cuda.is_available() else 5))
FORMATS = ("fp8_block", "fp8_tile")

pytestmark = [pytest.mark.broad, pytest.mark.parametrize("seed", range(CASES)), pytest.mark.usefixtures("dirty")]


class Draw(random.Random):
    def chance(self, probability=0.5):
        return self.random() < probability

    def size(self, least=1):
        edges = (1, 2, 8, 16, 63, 64, 65, 127, 128, 129, 144, 255, 256, 257, 272, 384)
        return max(self.choice(edges) if self.chance() else self.randint(1, 300), least)

    def dtype(self):
        return self.choice((BF16, BF16, *FLOATS))

    def groups(self):
        """Return group sizes, and the rows of a buffer that holds them."""
        sizes = [self.choice((0, self.randint(1, 20), self.size())) for _ in range(self.randint(1, 4))]
        return sizes, max(sum(sizes) + self.choice((0, 0, 1, 140)), 1)

    def layout(self, x, broadcast=False):
        """Return x with other strides, or now and then one slice of it repeated with a stride of zero."""
        if broadcast and self.chance(0.1):
            return x.narrow(self.randrange(x.ndim), 0, 1).expand(x.shape)
        padded = x.new_zeros(*x.shape[:-1], x.shape[-1] // 16 * 16 + 32)[..., : x.shape[-1]].copy_(x)
        return self.choice([x, x, padded, x.transpose(0, -1).contiguous().transpose(0, -1), *views(x)])

    def spoil(self, x):
        """Now and then, put a zero row, a NaN or an infinity into x."""
        where = tuple(self.randrange(extent) for extent in x.shape)
        if self.chance(0.2):
            x[where[:-1]] = 0
        elif self.chance(0.15):
            x[where] = self.choice((math.nan, math.inf, -math.inf))
        return x

    def tiles(self, weight):
        return ot.quantize(weight, "fp8_tile", self.choice((-1, -2)), both_axes=self.chance())


@pytest.fixture
def draw(request, seed):
    torch.manual_seed(seed)
    return Draw(f"{request.function.__name__} {seed}")


def assert_equal(actual, expected):
    torch.testing.assert_close(actual, expected, rtol=0, atol=0, equal_nan=True)


def thrice(run):
    """Return what `run` gives, which is the same whether its launches are surveyed, recorded or replayed."""
    first, *others = [{name: value.to("cpu", copy=True) for name, value in run().items()} for _ in range(3)]
    for other in others:
        assert_equal(other, first)
    return first


def finite_parts(actual, expected):
    """Check that the same elements of both are finite, and return both with the rest as zero."""
    assert actual.shape == expected.shape
    assert torch.equal(actual.isfinite(), expected.isfinite().cpu())
    return actual.nan_to_num(0, 0, 0), expected.cpu().nan_to_num(0, 0, 0)


def accumulation(target, fast, length):
    return target.accumulation * (math.ceil(length / 128) if fast else 1)


def differentiate(function, inputs, trained, dy):
    leaves = {name: inputs[name].detach().requires_grad_() for name in trained}
    y = function(**inputs | leaves)
    gradients = torch.autograd.grad(y, list(leaves.values()), dy) if leaves else ()
    return {"y": y.detach(), **dict(zip(leaves, gradients, strict=True))}


def trainable(inputs):
    return [name for name, value in inputs.items() if torch.is_tensor(value) and value.is_floating_point()]


def test_quantize(kernel_target, draw):
    format, sizes = draw.choice(FORMATS), None
    shape = [*(draw.randint(1, 3) for _ in range(draw.choice((0, 0, 1, 2, 3)))), draw.size(), draw.size()]
    if draw.chance(0.3):
        sizes, rows = draw.groups()
        sizes, shape = kernel_target.ints(sizes, draw.choice((torch.int32, torch.int64))), [rows, shape[-1]]
    dtype = draw.dtype()
    factor = 2.0 ** draw.choice((0, 0, -14, 8) if dtype == FP16 else (0, 0, -125, -112, 118))
    x = draw.layout(draw.spoil(kernel_target.uneven(*shape, dtype=dtype) * factor), broadcast=True)
    both_axes = format == "fp8_tile" and sizes is None and draw.chance()
    axis = draw.choice((-1, -2))

    def run():
        q = ot.quantize(x, format, axis, sizes, both_axes=both_axes)
        return {"values": q.dequantize(torch.float64), "scales": q.scales}

    got = thrice(run)
    with reference_backend():
        assert_equal(got, {name: value.cpu() for name, value in run().items()})


def test_gemm(kernel_target, draw):
    target, kind = kernel_target, draw.choice(("dense", "stack", "ragged_m", "ragged_k"))
    m, n, k, (sizes, rows), stack = draw.size(), draw.size(), draw.size(), draw.groups(), (draw.randint(1, 3),)
    shapes = {
        "dense": ((m, k), (k, n), (m, n)),
        "stack": ((*stack, m, k), (*draw.choice((stack, ())), k, n), (*stack, m, n)),
        "ragged_m": ((rows, k), (len(sizes), k, n), (rows, n)),
        "ragged_k": ((m, rows), (rows, n), (len(sizes), m, n)),
    }[kind]
    sizes = sizes if "ragged" in kind else None
    on_device = sizes and draw.layout(target.ints(sizes))

    def quantize(x, axis, grouped=False):
        format = draw.choice(FORMATS)
        if grouped:
            return ot.quantize(x, format, axis, on_device)
        q = draw.tiles(x) if format == "fp8_tile" else ot.quantize(x, format, axis)
        if draw.chance():
            return q
        data = draw.layout(q.data.view(torch.uint8), broadcast=True).view(q.data.dtype)
        return ot.Quantized(data, draw.layout(q.scales * draw.uniform(0.5, 1), broadcast=True), format, q.axis)

    x, w = (draw.spoil(target.uneven(*shape)) for shape in shapes[:2])
    a = quantize(x.mT, -2, True).mT if kind == "ragged_k" else quantize(x, -1, kind == "ragged_m")
    b = quantize(w, -2, kind == "ragged_k")
    bias = draw.layout(target.randn(*[len(sizes)] if sizes else [], n, dtype=draw.dtype())) if draw.chance() else None
    alpha, beta, fast = draw.choice((1, 1, -0.75)), draw.choice((0, 0, 1, 0.5)), draw.chance(0.3)
    old = target.randn(*shapes[2], dtype=draw.choice((BF16, FP32, draw.dtype())))
    out = draw.layout(old.clone())

    def run():
        options = {"bias": bias, "out": out.copy_(old), "alpha": alpha, "beta": beta, "fast_accumulation": fast}
        return {"out": ot.grouped_gemm(a, b, on_device, **options) if sizes else ot.gemm(a, b, **options)}

    product, magnitude = oracle.product(*(q.dequantize(torch.float64).cpu() for q in (a, b)), sizes)
    added = torch.zeros(()) if bias is None else oracle.exact(bias)
    if bias is not None and sizes:
        added = oracle.per_row(bias, sizes, rows) if kind == "ragged_m" else added[:, None]
    kept = beta * oracle.exact(old)
    got, exact = finite_parts(thrice(run)["out"], alpha * product + added + kept)
    magnitude = magnitude.nan_to_num(0, 0, 0) + (added.abs() + kept.abs()) / 1024
    assert_sum(got, exact, magnitude, accumulation(target, fast, a.shape[-1]))


def test_linear(kernel_target, draw):
    target, n, k, dtype, fast = kernel_target, draw.size(), draw.size(), draw.dtype(), draw.chance(0.3)
    sizes, rows = draw.groups() if draw.chance() else (None, draw.size())
    stack = [len(sizes)] if sizes else []
    inputs = {"x": target.uneven(rows, k, dtype=dtype), "weight": target.uneven(*stack, n, k, dtype=draw.dtype())}
    if draw.chance():
        inputs["bias"] = target.randn(*stack, n, dtype=draw.dtype())
    dy = target.uneven(rows, n, dtype=dtype)
    for value in (inputs["x"], inputs["weight"], dy):
        draw.spoil(value)
    if sizes:
        inputs["x"][sum(sizes) :] = dy[sum(sizes) :] = math.nan
    inputs, dy = {name: draw.layout(value, True) for name, value in inputs.items()}, draw.layout(dy, True)
    # Quantising ignores signs, so the layer's own results for absolute values bound the error of each sum.
    absolute = {name: value.float().abs() for name, value in inputs.items()}
    if draw.chance(0.3):
        inputs["quantized_x"] = ot.quantize(inputs["x"])
    if draw.chance(0.4):
        inputs[draw.choice(("weight", "quantized_weight"))] = draw.tiles(inputs["weight"])
    trained = [name for name in trainable(inputs) if draw.chance(0.7)]
    options = {"recipe": Recipe(fast_accumulation=fast)} | ({"group_sizes": target.ints(sizes)} if sizes else {})
    layer = ot.grouped_linear if sizes else ot.linear

    got = thrice(lambda: differentiate(layer, inputs | options, trained, dy))
    with reference_backend():
        expected = differentiate(layer, inputs | options, trained, dy)
        magnitudes = differentiate(layer, absolute | options, trained, dy.float().abs())
    for name, wanted in expected.items():
        assert got[name].dtype == wanted.dtype, name
        actual, wanted = finite_parts(got[name], wanted)
        info, slack = torch.finfo(wanted.dtype), accumulation(target, fast, max(rows, n, k))
        bound = slack * magnitudes[name].cpu().nan_to_num(0) + info.eps * wanted.double().abs().clamp(min=info.tiny)
        assert ((actual.double() - wanted).abs() <= bound).all(), name


def test_experts(kernel_target, draw):
    target = kernel_target
    # In a narrower layer, one FP8 value that rounds the other way can be most of a result.
    options = {"hidden": draw.size(33), "width": draw.size(33), "dtype": draw.dtype()}
    if draw.chance(0.6):
        experts = draw.randint(1, 6)
        inputs, dy = moe_inputs(target, draw.size(), experts=experts, k=1, **options)
        slots = len(dy), draw.choice((1, 2, 2, 3, 5))
        ids = torch.randint(*draw.choice(((0, experts), (-1, experts + 1))), slots)
        inputs["expert_ids"] = ids.to(target.device, draw.choice((torch.int32, torch.int64)))
        inputs["expert_weights"] = (torch.rand(slots) + 0.5).to(target.device, draw.dtype())
        layer, live = ot.moe, ((ids >= 0) & (ids < experts)).any(1).sum()
    else:
        sizes, rows = draw.groups()
        inputs, dy = mlp_inputs(target, sizes, rows, **options)
        layer, live = ot.grouped_mlp, sum(sizes)
        inputs["x"][live:] = inputs["row_weights"][live:] = dy[live:] = math.nan
    for name in ("gate_up_bias", "down_bias", "row_weights"):
        if draw.chance():
            inputs.pop(name, None)
    for name in ("gate_up", "down"):
        inputs[name] = inputs[name].to(draw.choice((dy.dtype, FP32)))
    for value in (inputs["x"], dy):
        draw.spoil(value)
    inputs, dy = {name: draw.layout(value) for name, value in inputs.items()}, draw.layout(dy)
    if draw.chance(0.3):
        inputs["quantized_x"] = ot.quantize(inputs["x"])
    for name, weight in (("gate_up", inputs["gate_up"].unflatten(1, (2, -1))), ("down", inputs["down"])):
        if draw.chance(0.4):
            inputs[draw.choice((name, f"quantized_{name}"))] = draw.tiles(weight)
    inputs["recipe"] = Recipe(fast_accumulation=draw.chance(0.3))
    trained = [name for name in trainable(inputs) if draw.chance(0.7)]

    got = thrice(lambda: differentiate(layer, inputs, trained, dy))
    with reference_backend():
        expected = differentiate(layer, inputs, trained, dy)
    for name, wanted in expected.items():
        assert got[name].dtype == wanted.dtype, name
        actual, wanted = finite_parts(got[name], wanted)
        # As in the conformance suite. Fast sums have coarser last bits, and so move more FP8 values by a step.
        overall, per_row = 0.03 if inputs["recipe"].fast_accumulation else 0.015, 0.125
        assert_near({name: actual}, {name: wanted}, math.hypot(overall, per_row / math.sqrt(max(live, 1))), per_row)
