"""Each generation's path through the Triton kernels, interpreted and on any GPU that can stand in for it."""

import math

import pytest
import torch

import octavo.torch as ot
from octavo import Format
from octavo.formats import FORMATS
from octavo.torch.triton import devices
from tests.support import BF16, FP16, FP32, Target, assert_same, reference_backend, views
from tests.support.gemms import KINDS, Gemm, make, operand

E5M2_TENSOR, NV_TILE = Format("e5m2", (None, None), "fp32"), Format("e2m1", (16, 16), "two_level")
pytestmark = pytest.mark.usefixtures("dirty", "unread_sizes")


@pytest.fixture
def target(triton_target):
    return triton_target


@pytest.fixture
def pretend(target, monkeypatch):
    """Has the kernels ask for another generation's instructions. On Hopper, Triton emulates MMAs with E8M0 scales."""

    def choose(capability, *formats):
        real = devices.capability(torch.device(target.device))
        if target.device == "cuda" and (
            real < min(capability, 90) or (real < 100 <= capability and "nvfp4" in formats)
        ):
            pytest.skip(f"sm_{real} cannot stand in for sm_{capability}")
        monkeypatch.setattr(devices, "capability", lambda device: capability)

    return choose


def label(value):
    return "-".join(map(label, value)) if isinstance(value, tuple) else getattr(value, "key", str(value))


@pytest.mark.parametrize(
    ("capability", "kind", "formats"),
    [
        (80, "dense", ("fp8_block", "fp8_tile")),
        (80, "ragged_m", (E5M2_TENSOR, "mxfp8")),
        (80, "ragged_m", (NV_TILE, "nvfp4")),
        (80, "ragged_k", (BF16, "mxfp4")),
        (89, "ragged_m", ("fp8_tile", "fp8_block")),
        (89, "ragged_k", ("fp8_row", "fp8_tensor")),
        (89, "dense", ("mxfp8", "mxfp8")),
        (89, "dense", (FP16, "mxfp4")),
        (89, "ragged_k", (FP32, BF16)),
        (100, "ragged_m", ("mxfp8", "mxfp8")),
        (100, "ragged_k", ("mxfp4", "mxfp4")),
        (100, "dense", ("nvfp4", "nvfp4")),
    ],
    ids=label,
)
def test_gemms(target, pretend, capability, kind, formats):
    pretend(capability, *formats)
    make(target, kind, formats, [131, 0, 9], 145, 40 if kind == "ragged_k" else 141, 24).check(out_dtype=FP32)


@pytest.mark.gpu
@pytest.mark.parametrize("triton_target", [Target("triton", "cuda")], ids=["cuda"], indirect=True)
@pytest.mark.parametrize(
    ("capability", "format"),
    [*((80, name) for name in FORMATS if "fp8" in name), (100, "mxfp8"), (100, "mxfp4")],
)
def test_larger_gemms_on_other_generations_paths(target, pretend, capability, format):
    pretend(capability)
    for kind in KINDS:
        make(target, kind, (format, format), [300, 0, 1, 640], 1000, 1040, 520).check(out_dtype=FP32)


@pytest.mark.parametrize("kind", KINDS[1:])
def test_lists_and_the_whole_epilogue(target, kind):
    gemm = make(target, kind, (BF16, BF16), [5, 0, 9], 16, 24, 17, listed=True)
    out, factors = gemm.members(gemm.like_result(FP16)), target.randn(2, 3, dtype=FP32)
    options = {"bias": gemm.bias(), "alpha": factors[0], "beta": factors[1], "max_sms": 2}
    if kind == "ragged_m":
        gemm.b[1:] = views(gemm.b[1])[0], views(gemm.b[2])[1]
        gemm.check(out=out, gelu=True, pre_activation=gemm.like_result(), **options)
    else:
        gemm.check(out=out, gelu_gradient=gemm.like_result(), **options)


@pytest.mark.parametrize(("capability", "format"), [(90, BF16), (90, "fp8_block"), (80, "fp8_block"), (100, "mxfp4")])
def test_what_follows_a_row_in_memory_never_counts(target, pretend, capability, format):
    pretend(capability)
    x = operand(target.randn(8, 19), format)
    data = (x if format == BF16 else x.data).view(torch.uint8)
    wide = data.new_full((8, 48), 0xFF)[:, : data.shape[1]].copy_(data)
    if format == "mxfp4":
        wide[:, -1] |= 0x70
    x = wide.view(BF16) if format == BF16 else ot.Quantized(wide.view(x.data.dtype), x.scales, format, odd=x.odd)
    Gemm(target, x, x.mT, None).check(out_dtype=FP32, max_sms=1)


@pytest.mark.parametrize("element", ["e4m3", "e5m2", "e2m1"])
def test_every_code_is_decoded(target, pretend, element):
    pretend(80)
    format, codes = Format(element, (1, 32), "e8m0"), torch.arange(256, dtype=torch.uint8, device=target.device)
    data = codes[:, None].view(ot.quantize(torch.empty(0), format).data.dtype)
    q = ot.Quantized(data, target.ints([[127], [20], [230], [255], [127]], torch.uint8).repeat(52, 1)[:256], format)
    ones = torch.ones(q.shape[1], 8, dtype=BF16, device=target.device)
    expected = q.dequantize(FP32).sum(1, keepdim=True).expand(-1, 8)
    torch.testing.assert_close(ot.gemm(q, ones, out_dtype=FP32), expected, rtol=0, atol=0, equal_nan=True)


def same_bytes(*arguments, **options):
    q = ot.quantize(*arguments, **options)
    with reference_backend():
        expected = ot.quantize(*arguments, **options)
    for name in ("data", "scales", "across", "tensor_scale"):
        ours, theirs = getattr(q, name), getattr(expected, name)
        if theirs is not None and theirs.dtype == FP32:
            torch.testing.assert_close(ours, theirs, rtol=0, atol=0, equal_nan=True)
        elif theirs is not None:
            assert_same(ours.view(torch.uint8), theirs.view(torch.uint8))


@pytest.mark.parametrize(
    "format", [*FORMATS.values(), NV_TILE, E5M2_TENSOR, Format("e5m2", (1, 32), "e8m0_floor")], ids=label
)
def test_the_quantiser_matches_the_reference(target, pretend, format):
    x, sizes, seed = target.uneven(40, 136), target.ints([0, 33]), target.ints([-(2**40) - 7], torch.int64)
    x[2], x[35, 5] = 0, math.inf
    same_bytes(x[:35].float(), format, both_axes=format == FORMATS["fp8_tile"])
    same_bytes(x[:, :37], format, -1, sizes, seed=seed)
    pretend(80)
    same_bytes(x[:, :40], format, 0, sizes)
    same_bytes(x[:, :40], format)


@pytest.mark.parametrize("capability", [80, 90])
@pytest.mark.parametrize("element", ["e4m3", "e5m2"])
def test_every_fp16_value_is_rounded_under_a_given_factor(target, pretend, capability, element):
    pretend(capability)
    x = torch.arange(-(2**15), 2**15, dtype=torch.int16).view(FP16).view(-1, 128).to(target.device)
    same_bytes(x, Format(element, (None, None), "fp32"), factor=torch.tensor(1.0, device=target.device))
