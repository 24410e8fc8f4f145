"""Random calls of `gemm` and `grouped_gemm`, which are held element by element to fp64."""

import math

import torch

import octavo.torch as ot
from octavo import Format
from octavo.formats import FORMATS
from tests.support import BF16, FP16, FP32, assert_sum, oracle, reference_backend
from tests.support.gemms import Gemm, values
from tests.torch.properties.draw import Call, accumulation, finite_parts

_PAIRS = [
    ("fp8_block", "fp8_tile"),
    ("fp8_tensor", "fp8_tensor"),
    ("mxfp8", "mxfp8"),
    (BF16, BF16),
    ("fp8_block", "fp8_block"),
    ("nvfp4", Format("e2m1", (16, 16), "two_level")),
    ("fp8_row", "fp8_tile"),
    ("fp8_tile", "fp8_tile"),
    ("fp8_row", "fp8_row"),
    ("mxfp4", "mxfp4"),
    (Format("e5m2", (None, None), "fp32"), "fp8_tensor"),
    ("fp8_tile", "fp8_block"),
    (BF16, "nvfp4"),
    (Format("e5m2", (1, 64), "e8m0_floor"), Format("e4m3", (64, 64), "e8m0")),
    ("mxfp8", "mxfp4"),
    (Format("e5m2", (1, 128), "fp32"), Format("e4m3", (128, 128), "fp32")),
    (BF16, "fp8_row"),
    ("nvfp4", "nvfp4"),
    (FP16, FP16),
]
# Hopper leaves these to Triton.
_TRITON_PAIRS = [
    (FP16, "mxfp4"),
    (FP16, "nvfp4"),
    (FP32, "fp8_tensor"),
    (Format("e4m3", (1, 32), "fp32"), BF16),
    (Format("e4m3", (1, 16), "pow2"), "nvfp4"),
]
_EPILOGUES = ("store", "add", "blend", "gelu")


def gemm(draw):
    return _call(draw, draw.choice(("dense", "dense", "stack")))


def grouped_gemm(draw):
    return _call(draw, draw.choice(("ragged_m", "ragged_k")))


def _call(draw, kind):
    target, fixed, grouped = draw.target, draw.fixed("gemm"), kind.startswith("ragged")
    pairs = _PAIRS + _TRITON_PAIRS * (target.backend == "triton")
    formats = pairs[(draw.setup + 5 * draw.round) % len(pairs)]
    # Each tile meets each epilogue with and without whole vectors, and between the two ops so does each pair.
    epilogue, aligned = _EPILOGUES[draw.setup // 6], (draw.setup + grouped) % 2 == 0
    across, dtype = (fixed.chance(0.3), fixed.chance(0.3)), FP32 if epilogue == "add" else fixed.dtype()
    biased, fast = fixed.chance(), fixed.chance(0.3)

    awkward_out = not aligned and draw.chance(0.3)
    product = _operands(draw, kind, formats, across, draw.width(aligned or awkward_out))
    kinds = ("plain", "padded") if aligned else ("spaced", "shifted", "transposed") + ("plain",) * (not awkward_out)
    options, outputs = {"fast_accumulation": fast, "batch_invariant": draw.chance(0.2)}, {}
    if biased:
        options["bias"] = draw.layout(product.bias(draw.dtype()), broadcast=True)
    if draw.chance(0.3):
        options["max_sms"] = draw.choice((2, 3, 4, 6))
    options |= _factors(draw, epilogue, product.sizes)
    if epilogue == "gelu":
        saved = draw.layout(product.like_result(draw.dtype()), kinds)
        if draw.chance():
            options["gelu_gradient"] = saved
        else:
            options["gelu"], outputs = True, {"pre_activation": saved} if draw.chance(0.7) else {}
    if kind in ("dense", "ragged_k") and draw.chance(0.2):
        outputs["bias_gradient"] = draw.layout(target.randn(*product.shape[:-1], dtype=draw.dtype()))

    unread = not torch.is_tensor(options["beta"]) and options["beta"] == 0
    old = product.like_result(dtype) * (math.nan if unread else 1)
    if grouped and draw.chance(0.25):
        outputs["out"] = [draw.layout(member, kinds) for member in product.members(old)]
    elif awkward_out or not unread or draw.chance():
        outputs["out"] = draw.layout(old, kinds)
    else:
        options["out_dtype"] = dtype
    sizes = [draw.ints(product.sizes)] if grouped else []

    def run():
        arguments = product.a, product.b, *sizes
        result = (ot.grouped_gemm if grouped else ot.gemm)(*arguments, **options, **outputs)
        return outputs | {"out": product.packed(result)}

    def compare(got):
        expected = product.expected(**options, **outputs)
        slack = accumulation(target, fast, product.a.shape[-1])
        for name, actual in got.items():
            exact, magnitude = _sums(product) if name == "bias_gradient" else expected[name]
            allowed = 2**-18 if name == "bias_gradient" else slack
            assert_sum(*finite_parts(actual, exact), magnitude.nan_to_num(0, 0, 0), allowed)

    return Call(run, (product.a, product.b, sizes, options), outputs, compare)


def _operands(draw, kind, formats, across, n):
    k, stack = draw.size(), [draw.randint(1, 3) for _ in range(draw.choice((1, 1, 2)))] if kind == "stack" else []
    if kind in ("dense", "stack"):
        a = _operand(draw, draw.values(*stack, draw.size() if stack else draw.rows(), k), formats[0], across[0])
        b = _operand(draw, draw.values(*draw.choice((stack, [])), n, k), formats[1], across[1])
        return Gemm(draw.target, a, b.mT, None)
    sizes, rows = draw.groups()

    def ragged(columns, format, axis):
        x = draw.values(rows, columns)
        x[sum(sizes) :] = math.nan
        if isinstance(format, torch.dtype):
            return draw.lying(x.to(format), False)
        with reference_backend():
            return ot.quantize(x, format, axis, draw.target.ints(sizes))

    if kind == "ragged_k":
        return Gemm(draw.target, ragged(k, formats[0], 0).mT, ragged(n, formats[1], 0), sizes)
    w = draw.values(len(sizes), n, k)
    if draw.chance(0.25):
        b = [_operand(draw, member, formats[1], across[1]).mT for member in w]
    else:
        b = _operand(draw, w, formats[1], across[1]).mT
    return Gemm(draw.target, ragged(k, formats[0], -1), b, sizes)


def _operand(draw, x, format, across):
    """Return x [..., lines, K] in a dtype, as `quantize` gives it, or in buffers and scales of a user's own."""
    if isinstance(format, torch.dtype):
        return draw.lying(x.to(format), across, broadcast=True)
    format = Format.named(format)
    axis, both = -2 if across and format.tiled else -1, format == FORMATS["fp8_tile"] and draw.chance(0.3)
    with reference_backend():
        q = ot.quantize(x, format, axis, both_axes=both)
    if draw.chance():
        return q
    scales = q.scales * draw.uniform(0.5, 1) if q.scales.dtype == FP32 else q.scales
    buffers = draw.lying(q.data, across), draw.layout(scales, broadcast=True)
    return ot.Quantized(*buffers, format, axis, tensor_scale=q.tensor_scale, odd=q.odd)


def _factors(draw, epilogue, sizes):
    alphas, betas = (1, 1, -0.75), {"store": [0], "add": [1], "blend": [0.5, -2], "gelu": [0, 1, 0.5]}[epilogue]
    factors = {"alpha": draw.choice(alphas), "beta": draw.choice(betas)}
    for name in ("alpha", "beta")[: 2 if epilogue in ("blend", "gelu") else 1]:
        if sizes and draw.chance(0.3):
            factors[name] = draw.layout(draw.target.ints(draw.choices((0, 1, 0.5, -0.75), k=len(sizes)), FP32))
    return factors


def _sums(product):
    a = values(product.a)
    return [sums.squeeze(-1) for sums in oracle.product(a, a.new_ones(a.shape[1], 1), product.sizes)]
