"""Seeded random calls of the fused ops, on the Triton kernels and on the reference.

OCTAVO_TEST_CASES sets how many of each op. What selects a compiled variant is drawn from `draw.form`, whose seeds
recur on a GPU, so that many cases take few compiles.
"""

import math
import os
import random

import pytest
import torch

import octavo.torch as ot
from octavo.activations import ACTIVATIONS
from octavo.torch.ops.qk_norm.api import split_normed
from octavo.torch.ops.route import reference as routing
from octavo.torch.ops.route.api import make_rule
from tests.support import BF16, FLOATS, FP32, reference_backend
from tests.support.fused_ops import assert_quantizes

CASES = int(os.environ.get("OCTAVO_TEST_CASES", 20 if torch.cuda.is_available() else 5))
GPU_FORMS = max(math.isqrt(CASES) // 2, 5)
LAYOUTS = ("plain", "plain", "plain", "padded", "shifted", "spaced", "reversed", "swapped")

pytestmark = [pytest.mark.parametrize("seed", range(CASES)), pytest.mark.usefixtures("dirty")]


class Draw(random.Random):
    def __init__(self, name, seed, target):
        super().__init__(f"{name} {seed}")
        self.target, self.gpu = target, target.device == "cuda"
        self.form = random.Random(f"{name} form {seed % GPU_FORMS if self.gpu else seed}")

    def flag(self, probability=0.5):
        return self.form.random() < probability

    def dtype(self):
        return self.form.choice((BF16, *FLOATS))

    def count(self, most):
        """Return a size that no variant depends on. The interpreter is slow, so a GPU's are larger."""
        return self.randint(2, most * (8 if self.gpu else 1))

    def width(self, *powers):
        """Return one of the powers of two, or a size over half of it that is a multiple of 8, or odd."""
        power, kind = self.form.choice(powers), self.form.choice(("whole", "vectors", "vectors", "odd"))
        if kind == "whole" or power < 32:
            return power
        return (
            self.randrange(power // 2 + 8, power, 8) if kind == "vectors" else self.randrange(power // 2 + 1, power, 2)
        )

    def values(self, *shape, dtype=None, scale=1.0, special=True):
        """Return normal values in some layout, now and then with a zero row, a NaN or an infinity."""
        x = self.target.randn(*shape, dtype=dtype or self.dtype(), scale=scale)
        if special and x.numel() and self.random() < 0.25:
            where = tuple(self.randrange(size) for size in shape)
            value = self.choice((0, math.nan, math.inf, -math.inf))
            x[where if value else where[:-1]] = value
        return self.layout(x)

    def layout(self, x, source=None):
        """Return x with any strides, in a buffer whose other elements would spoil a result."""
        kind = (source or self.form).choice(LAYOUTS)
        if kind in ("reversed", "swapped"):
            axes = (0, -1) if kind == "reversed" else (0, max(x.ndim - 2, 0))
            return x.transpose(*axes).contiguous().transpose(*axes)
        filler, size = math.nan if x.is_floating_point() else 1, x.shape[-1]
        if kind in ("plain", "shifted"):
            start = 16 + (kind == "shifted")
            return x.new_full((x.numel() + 64,), filler)[start : start + x.numel()].view(x.shape).copy_(x)
        buffer = x.new_full((*x.shape[:-1], 2 * size + 16), filler)
        return (buffer[..., 8 : 8 + size] if kind == "padded" else buffer[..., : 2 * size : 2]).copy_(x)

    def integers(self, low, high, *shape):
        dtype = self.choice((torch.int32, torch.int64))
        return self.layout(torch.randint(low, high, shape, dtype=dtype).to(self.target.device), self)


@pytest.fixture
def draw(request, seed, triton_target):
    torch.manual_seed(seed)
    return Draw(request.function.__name__, seed, triton_target)


def assert_agree(actual, expected, step=0, noise=0, floor=0):
    """The same elements are finite, and those differ by a rounding `step`, `noise` times the largest, and `floor`."""
    assert len(actual) == len(expected)
    for index, (got, wanted) in enumerate(zip(actual, expected, strict=True)):
        assert (got.shape, got.dtype) == (wanted.shape, wanted.dtype), index
        assert torch.equal(got.isfinite(), wanted.isfinite()), index
        if got.numel() and got.is_floating_point():
            got, wanted = (x.detach().double().nan_to_num(0, 0, 0) for x in (got, wanted))
            torch.testing.assert_close(got, wanted, rtol=step, atol=noise * float(wanted.abs().max()) + floor)
        else:
            assert torch.equal(got, wanted), index


def compare(draw, function, *inputs, rounded=False):
    """Compare the results, and the gradients of some inputs. Backends may differ in what they keep `rounded`."""
    trained = [x is not None and (draw.flag(0.8) or index == 0) for index, x in enumerate(inputs)]
    given = []

    def run():
        leaves = [x.detach().requires_grad_() if wanted else x for x, wanted in zip(inputs, trained, strict=True)]
        results = function(*leaves)
        results = [results] if torch.is_tensor(results) else list(results)
        ys = [y for y in results if y.requires_grad]
        given.extend([] if given else [draw.values(*y.shape, dtype=y.dtype, special=False) for y in ys])
        return [*results, *torch.autograd.grad(ys, [x for x in leaves if x is not None and x.requires_grad], given)]

    before, actual = [x.clone() for x in inputs if x is not None], run()
    with reference_backend():
        expected = run()
    step = max(torch.finfo(x.dtype).eps for x in before)
    assert_agree(actual, expected, step, 2**-15 + 2 * step * rounded, 2**-15 + step * rounded / 4)
    assert_agree([x for x in inputs if x is not None], before)


def emitting(results, format):
    """Check the quantised copy that ends `results`, and return the others."""
    if format is None:
        return results
    if results[0].isfinite().all():
        assert_quantizes(results[-1], results[0].detach(), format)
    else:
        assert not results[-1].dequantize()[~results[0].isfinite()].isfinite().any()
    return results[:-1]


def leading(draw, most):
    return [*[draw.randint(2, 3) for _ in range(draw.form.randint(0, 2))], draw.count(most)]


def test_norms(draw):
    width = draw.width(1, 32, 128, 512, 2048, 8192, 32768)
    shape = [*(leading(draw, 9) if width <= 512 else [draw.count(3)]), width]
    norm, format = draw.form.choice((ot.layer_norm, ot.rms_norm)), draw.form.choice((None, None, "fp8_block", "mxfp8"))
    options = {"eps": draw.choice((0.01, 0.5)), "zero_centered": draw.flag(), "return_input": draw.flag()}
    parameters = [draw.values(width, special=False) for _ in range(1 + (norm is ot.layer_norm and draw.flag()))]

    def function(x, residual, *parameters):
        return emitting(norm(x, *parameters, residual=residual, quantize=format, **options), format)

    compare(draw, function, draw.values(*shape), draw.values(*shape) if draw.flag() else None, *parameters)


def test_activations(draw):
    name, format = draw.form.choice(list(ACTIVATIONS)), draw.form.choice((None, None, "fp8_block", "mxfp8"))
    interleaved, rows = ACTIVATIONS[name].gated and draw.flag(), leading(draw, 9)
    width = draw.width(1, 32, 256, 512) * ACTIVATIONS[name].inputs

    def function(x, bias, row_scale):
        y = ot.activation(x, name, bias=bias, interleaved=interleaved, row_scale=row_scale, quantize=format)
        return emitting(y, format)

    bias, row_scale = (draw.values(*shape, special=False) if draw.flag() else None for shape in ([width], rows))
    compare(draw, function, draw.values(*rows, width, scale=4), bias, row_scale)


def test_softmax(draw):
    keys = draw.width(1, 32, 128, 2048, 8192, 32768)
    shape = [*(leading(draw, 40) if keys <= 128 else [draw.count(3)]), keys]
    options = {"scale": draw.choice((1.0, 0.3, -2.0)), "causal": draw.random() < 0.5}
    if draw.flag():
        sizes = [draw.choice((1, size)) for size in shape[:-1]]
        options["mask"] = draw.layout(torch.rand(*sizes, keys).to(draw.target.device) < draw.choice((0.3, 0.97)))
    compare(draw, lambda x: ot.softmax(x, **options), draw.values(*shape, scale=3), rounded=True)


def places(draw):
    """Return the tokens' shape, and keywords that put most of them among 200 positions."""
    kind, batch, length = draw.choice(("start", "starts", "positions", "packed")), draw.randint(1, 3), draw.count(4)
    if kind == "packed":
        bounds = draw.integers(0, length + 1, batch + 1).sort().values
        return [length], {"cu_seqlens": bounds, "start": draw.integers(0, 9, batch)}
    if kind == "positions":
        return [batch, length], {"positions": draw.integers(-2, 202, batch, length)}
    return [batch, length], {"start": draw.randrange(9) if kind == "start" else draw.integers(0, 200, batch)}


def test_rope(draw):
    half, (tokens, options) = draw.width(1, 8, 64, 256), places(draw)
    size, heads = 2 * half + draw.form.choice((0, 0, 3, 16)), [draw.randint(1, 12), draw.randint(1, 3)]
    angles, options["interleaved"] = draw.values(200, half, dtype=FP32, scale=100, special=False), draw.flag()
    if draw.flag():
        compare(draw, lambda x: ot.rope(x, angles, **options), draw.values(*tokens, heads[0], size))
    else:
        qkv = draw.values(*tokens, (heads[0] + 2 * heads[1]) * size)
        compare(draw, lambda x: ot.rope_qkv(x, angles, *heads, **options), qkv)


def test_the_norm_of_q_and_k(draw):
    size, (tokens, options) = draw.form.choice((16, 48, 64, 128, 256)), places(draw)
    heads, dtype = [draw.randint(1, 12), *[draw.randint(1, 3)] * 2], draw.dtype()
    angles = draw.values(200, size // 2, dtype=FP32, scale=100, special=False)
    weights = [draw.values(size, dtype=dtype, special=False) for _ in range(2)]

    def function(qkv, *weights):
        return split_normed(qkv, heads, weights, 1e-3, angles, **options)

    # Only the reference clears a NaN outside every sequence, where attention ignores it.
    qkv = draw.values(*tokens, sum(heads), size, dtype=dtype, special="cu_seqlens" not in options)
    compare(draw, function, qkv, *weights, rounded=True)


def test_dropout(draw):
    seed, p = draw.target.ints([draw.getrandbits(64) - 2**63], torch.int64), draw.choice((0.1, 0.5, 0.999, 1.0))
    compare(draw, lambda x: ot.dropout(x, p, seed=seed), draw.values(*leading(draw, 5), draw.randint(1, 1500)))


def test_route(draw):
    groups = draw.form.choice((1, 1, 1, 3, 8))
    experts = groups * (draw.width(2, 8, 32, 128, 256, 2048) if groups == 1 else draw.width(1, 4, 32, 256))
    top_groups, score = draw.randint(1, max(groups - 1, 1)), draw.form.choice(routing.SCORES)
    k = min(draw.randint(*draw.form.choice(((1, 8), (1, 8), (9, 16)))), experts // groups * top_groups)
    options = {"score": score, "normalize": draw.flag(), "groups": groups, "top_groups": top_groups, "scale": 2.5}
    logits = draw.values(draw.count(40 if experts <= 32 else 9), experts, scale=2)
    bias = draw.values(experts, scale=0.05, special=False) if draw.random() < 0.5 else None
    if bias is not None or groups > 1:
        # Backends may differ over scores that agree to the last bits, so rows that a nudge would change are left out.
        rule, nudge = make_rule(experts, k, **options), 1e-3 * torch.randn(logits.shape).to(logits.device)
        up, down = (routing.route(logits.double() + sign * nudge, bias, rule)[0] for sign in (1, -1))
        logits = logits[(up == down).all(1)]
    elif draw.random() < 0.5:
        # Ties, and neighbours that differ only in their last bits.
        logits.copy_(logits.round() * (1 + torch.randint(3, logits.shape).to(logits.device) * 2.0**-23))
    compare(draw, lambda x: ot.route(x, k, bias=bias, **options), logits)


def test_permutations(draw):
    tokens, experts, k, width = draw.count(7), draw.randint(1, 5), draw.randint(1, 4), draw.width(1, 32, 2048, 4096)
    ids, options = draw.integers(-1, experts + 1, tokens, k), {"align": draw.choice((1, 1, 4))}
    if draw.random() < 0.5:
        plan = ot.sort_tokens(ids, experts, **options)
    else:
        plan = ot.sort_tokens(ids > 0, capacity=draw.randint(1, tokens), **options)
    x, rows = (draw.values(count, width) for count in (tokens, len(plan.sources)))
    compare(draw, lambda x: ot.permute(x, plan), x)
    weights = draw.values(tokens, k, special=False) if draw.flag() else None
    compare(draw, lambda rows, weights: ot.unpermute(rows, plan, weights), rows, weights)


def test_chunks(draw):
    count, align = draw.count(40) if draw.gpu else draw.randint(1, 4), draw.randint(1, 4)
    sizes = draw.integers(0, 5, count)
    x, order = draw.values(int(sizes.sum()) + draw.randint(1, 3), draw.width(1, 32)), torch.randperm(count).to(sizes)
    compare(draw, lambda x: ot.sort_chunks(x, sizes, order), x)
    padded = ot.pad_groups(x, sizes, align)[0]
    compare(draw, lambda x: ot.pad_groups(x, sizes, align), x)
    compare(draw, lambda rows: ot.unpad_groups(rows, sizes, align, len(x)), padded)


def assortment(draw, dtypes):
    shapes = [(0,), (7,), (3, 5), (4096,), (2, 4096), (draw.count(9000),)]
    count = draw.randint(*draw.form.choice(((1, 1), (3, 4), (5, 8), (17, 19))))
    return [draw.values(*draw.choice(shapes), dtype=draw.choice(dtypes), special=count < 9) for _ in range(count)]


def test_lists_of_tensors(draw):
    tensors, scale = assortment(draw, FLOATS if draw.flag(0.3) else [draw.dtype()]), draw.choice((0.3, 3e4))

    def run():
        results, found_inf = ot.scale_tensors(tensors, scale)
        return [*results, found_inf, ot.l2_norm(tensors), ot.l2_norm(tensors, per_tensor=True)]

    actual = run()
    with reference_backend():
        expected = run()
    assert_agree(actual[:-2], expected[:-2])
    assert_agree(actual[-2:], expected[-2:], 1e-5)


def test_optimisers(draw):
    starts = [x.nan_to_num_(0, 0, 0) for x in assortment(draw, [draw.dtype()])[:6]]
    gradients = [[draw.values(*x.shape, dtype=x.dtype) for x in starts] for _ in range(2)]
    kind, options = draw.form.choice([(ot.AdamW, {"eps": 0.01}), (ot.SGD, {}), (ot.SGD, {"momentum": 0.9})])
    options = options | {"weight_decay": draw.choice((0, 0.1)), "maximize": draw.random() < 0.5}
    grad_scale = draw.choice((None, torch.tensor(3.0, device=draw.target.device)))

    def run():
        params = [torch.nn.Parameter(x.clone()) for x in starts]
        optimizer = kind(params, 0.1, **options)
        for each in gradients:
            for param, gradient in zip(params, each, strict=True):
                param.grad = gradient
            optimizer.step(grad_scale=grad_scale)
        return [value for p in params for value in ({"master": p} | optimizer.state[p]).values()]

    actual = run()
    with reference_backend():
        assert_agree(actual, run(), 2e-6, 2e-6, 1e-6)
