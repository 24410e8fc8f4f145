"""Octavo's own attention kernels, on the emulator and on a GPU, against attention written out in fp64."""

import itertools
import random
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel

import octavo.torch as ot
from octavo.hopper import attention as kernels
from octavo.hopper import compiler
from octavo.recipes import Recipe
from octavo.torch.ops.attention import causal, hopper, reference
from octavo.torch.ops.attention.problem import Problem
from tests.conftest import select
from tests.hopper import machine_code
from tests.support import BF16, FP16, FP32, Target, assert_same, launches, moved, step, views
from tests.support.attention import exact
from tests.support.fused_ops import assert_quantizes
from tests.support.memory import Guards

# A hung kernel never returns to Python, so only another thread can end it.
pytestmark = pytest.mark.timeout(120, method="thread")


@pytest.fixture
def where(hopper_target, monkeypatch):
    monkeypatch.setenv("OCTAVO_ATTENTION", "hopper")
    monkeypatch.setattr(reference, "attention", None)
    return hopper_target


@pytest.fixture(params=["fused", "ordered"])
def order(request):
    torch.use_deterministic_algorithms(request.param == "ordered", warn_only=True)
    yield
    torch.use_deterministic_algorithms(False)


def operands(where, queries, keys, *, batch=(1,), heads=2, kv_heads=1, size=128, value=None, dtype=BF16):
    shapes = {"q": (queries, heads, size), "k": (keys, kv_heads, size), "v": (keys, kv_heads, value or size)}
    return {name: where.randn(*batch, *shape, dtype=dtype) for name, shape in shapes.items()}


def upstream(inputs):
    return torch.randn(*inputs["q"].shape[:-1], inputs["v"].shape[-1]).to(inputs["q"])


def assert_close(got, want):
    """Within a few roundings, as a whole and in each row. What should be zero is."""
    eps = torch.finfo(got["y"].dtype).eps
    assert not got["y"][(want["y"] == 0).all(-1)].any()
    for name, wanted in want.items():
        misses, sizes = (got[name] - wanted).norm(dim=-1), wanted.norm(dim=-1)
        # Gradients that cancel to zero keep the noise of their terms, which are about 1.
        assert (misses <= 2 * eps * (sizes + wanted.shape[-1] ** 0.5 / 2)).all(), name
        assert misses.norm() <= eps * (sizes.norm() + wanted.numel() ** 0.5 / 8), name


def check(inputs, function=ot.attention, definition=exact, **options):
    dy = upstream(inputs)
    got = step(partial(function, **options), inputs, dy)
    assert_close(got, step(partial(definition, **options), moved(inputs, dy.device, torch.float64), dy))


@pytest.mark.broad
@pytest.mark.parametrize(("size", "value"), [*kernels.TILINGS, (24, 10), (80, 96), (136, 200)])
def test_each_size_of_head(where, order, size, value):
    check(operands(where, 270, 270, size=size, value=value), causal=True)


@pytest.mark.broad
@pytest.mark.parametrize(("size", "value"), kernels.TILINGS)
def test_fp16(where, order, size, value):
    check(operands(where, 140, 200, size=size, value=value, dtype=FP16), scale=0.05)


def cases(ints):
    packed = {"layout": "thd", "cu_seqlens": ints([0, 129, 129, 130, 386])}
    return {
        "whole tiles": (256, 256, {"batch": (2,), "heads": 4, "kv_heads": 2}, {"causal": True}),
        "more keys": (70, 400, {"heads": 3}, {"causal": True}),
        "more queries": (400, 70, {"kv_heads": 2}, {"causal": True}),
        "one query": (1, 130, {}, {"causal": True}),
        "one key": (130, 1, {}, {}),
        "window": (520, 530, {"heads": 1}, {"window": (130, 7)}),
        "own place only": (200, 200, {}, {"window": (0, 0)}),
        "left only": (200, 150, {}, {"window": (3, None)}),
        "widest window": (130, 130, {}, {"window": (2**40, 2**40)}),
        "padded": (200, 200, {"batch": (3,)}, {"lengths": ints([200, 0, 129]), "causal": True}),
        "padded keys": (60, 256, {"batch": (3,)}, {"kv_lengths": ints([256, 0, 9])}),
        "padded cross": (140, 150, {"batch": (3,)}, {"lengths": ints([3, 140, 9]), "kv_lengths": ints([150, 4, 0])}),
        "packed": (400, 400, {"batch": ()}, packed | {"causal": True}),
        "packed cross": (390, 300, {"batch": ()}, packed | {"kv_cu_seqlens": ints([0, 3, 90, 90, 290])}),
    }


@pytest.mark.parametrize("name", cases(list))
def test_each_layout_with_sinks_between_guard_bands(where, order, name):
    queries, keys, sizes, options = cases(where.ints)[name]
    inputs = operands(where, queries, keys, **sizes)
    inputs["sinks"], dy = where.randn(inputs["q"].shape[-2], dtype=FP32), upstream(inputs)
    with Guards((inputs, dy, options)) as guards:
        got = step(partial(ot.attention, **options), inputs, dy)
    guards.check()
    want = step(partial(exact, **options), moved(inputs, dy.device, torch.float64), dy)
    # A sink's gradient sums the rounding of every output.
    torch.testing.assert_close(got.pop("sinks").double(), want.pop("sinks"), rtol=0.01, atol=0.02 * queries**0.5)
    assert_close(got, want)


@pytest.mark.broad
@pytest.mark.parametrize("seed", range(24))
def test_random_packings_and_windows(where, order, seed):
    chance = random.Random(seed)
    count, (size, value) = chance.randint(1, 5), chance.choice([*kernels.TILINGS])
    lengths = [chance.choices([0, 1, 15, 63, 64, 65, 127, 128, 129, 200, 257, 390], k=count) for _ in range(2)]
    bounds = [[0, *itertools.accumulate(each)] for each in (lengths[0], chance.choice(lengths))]
    tokens = [each[-1] + chance.choice([1, 130]) for each in bounds]
    inputs = operands(where, *tokens, batch=(), kv_heads=chance.randint(1, 2), size=size, value=value)
    window = tuple(chance.choices([-1, -1, 0, 1, 16, 63, 64, 127, 128, 150], k=2))
    check(inputs, layout="thd", cu_seqlens=where.ints(bounds[0]), kv_cu_seqlens=where.ints(bounds[1]), window=window)


@pytest.mark.broad
def test_more_jobs_than_one_cta_of_the_plan_lists(where):
    bounds = where.ints([0] * 140 + [3] * 130 + [140])
    check(operands(where, 140, 140, batch=(), size=64), layout="thd", cu_seqlens=bounds, causal=True)


@pytest.mark.broad
@pytest.mark.parametrize(("heads", "size", "value"), [(6, 128, 128), (14, 40, 56), (4, 192, 128)])
def test_jobs_divide_the_heads_of_few_keys(where, order, monkeypatch, heads, size, value):
    seen = []
    monkeypatch.setattr(kernels, "LEAST_DIVIDED", 0)
    launches.watch(monkeypatch, where, lambda launch: seen.append(launch.kernel.name))
    inputs = operands(where, 140, 70, batch=(2,), heads=heads, kv_heads=2, size=size, value=value)
    check(inputs, kv_lengths=where.ints([70, 9]), causal=True)
    assert "attention_shares" in seen


@pytest.mark.broad
@pytest.mark.parametrize(("size", "cap"), [(128, 1.5), (64, 50.0), (256, 1.5)])
def test_soft_capping(where, order, size, cap):
    check(operands(where, 200, 200, size=size), causal=True, softcap=cap)


@pytest.mark.parametrize("shift", [-300, 300])
def test_scores_and_sinks_far_from_zero(where, order, shift):
    """Rows before a sequence's first are loaded as zeros, whose powers would overflow beside such scores."""
    inputs = operands(where, 140, 140)
    inputs["q"][..., 0], inputs["k"][..., 0] = 0, 0
    dy, sinks = upstream(inputs), torch.tensor([1.0, 500.0], device=where.device)
    want = step(partial(exact, scale=0.125, sinks=sinks.double()), moved(inputs, dy.device, torch.float64), dy)
    inputs["q"][..., 0], inputs["k"][..., 0] = 8, shift
    got = step(partial(ot.attention, scale=0.125, sinks=sinks + shift), inputs, dy)
    assert all(value.isfinite().all() for value in got.values())
    for results in (got, want):
        results["q"], results["k"] = results["q"][..., 1:], results["k"][..., 1:]
    torch.testing.assert_close(moved(got, dy.device, torch.float64), want, rtol=0.02, atol=0.02)


@pytest.mark.broad
def test_any_strides(where, dirty):
    inputs, attend = operands(where, 140, 140, batch=(2,), size=64), partial(ot.attention, causal=True)
    dy = upstream(inputs)
    want, tensors = step(attend, inputs, dy), [*inputs.values(), dy]
    layouts = [
        torch.cat(tensors, 2).split([2, 1, 1, 2], 2),
        [x.transpose(1, 2).contiguous().transpose(1, 2) for x in tensors],
        [x.transpose(0, 1).contiguous().transpose(0, 1) for x in tensors],
        [torch.nn.functional.pad(x, (8, 16, 0, 0, 0, 1), value=torch.nan)[:, :-1, :, 8:72] for x in tensors],
        *zip(*map(views, tensors), strict=True),
    ]
    for *others, other_dy in layouts:
        assert_same(step(attend, dict(zip(inputs, others, strict=True)), other_dy), want)
    check(inputs | {"k": inputs["k"][:1].expand(2, -1, -1, -1)})


@pytest.mark.parametrize("size", [128, *[pytest.param(size, marks=pytest.mark.broad) for size in (64, 256)]])
def test_no_nan_crosses_from_another_sequence_or_from_padding(where, order, size):
    inputs, bounds = operands(where, 330, 330, batch=(), size=size), where.ints([0, 70, 201, 300])
    dy, attend = upstream(inputs), partial(ot.attention, layout="thd", cu_seqlens=bounds)
    want = step(attend, inputs, dy)
    for x in (*inputs.values(), dy):
        x[:70] = x[201:] = torch.nan
    for name, got in step(attend, inputs, dy).items():
        torch.testing.assert_close(got[70:201], want[name][70:201])
        assert got[:70].isnan().all() and not got[300:].any(), name


def check_copy(where, monkeypatch, inputs, **options):
    """The one kernel gives the usual y and gradients, and the bits of a pass over y."""
    dy, seen, copies = upstream(inputs), [], []
    want = step(partial(ot.attention, **options), inputs, dy)

    def attend(**operands):
        y, copy = ot.attention(**operands, **options, quantize="fp8_block")
        copies.append(copy)
        return y

    launches.watch(monkeypatch, where, seen.append)
    with Guards((inputs, dy, options)) as guards:
        got = step(attend, inputs, dy)
    guards.check()
    assert all(launch.kernel.name.startswith("attention") for launch in seen)
    assert_same(got["y"], want["y"])
    assert_close(got, {name: value.double() for name, value in want.items()})
    assert_quantizes(copies[0], got["y"].flatten(-2), "fp8_block")


@pytest.mark.parametrize("name", ["whole tiles", "more queries", "packed"])
@pytest.mark.parametrize("recipe", [None, Recipe(attention=True)], ids=["16 bits", "8 bits"])
def test_forward_writes_its_output_in_fp8_too(where, monkeypatch, name, recipe):
    queries, keys, sizes, options = cases(where.ints)[name]
    check_copy(where, monkeypatch, operands(where, queries, keys, **sizes), **options, recipe=recipe)


@pytest.mark.broad
@pytest.mark.parametrize(("size", "value"), [(20, 128), (192, 128), (256, 128), (256, 256)])
@pytest.mark.parametrize("dtype", [BF16, FP16])
def test_an_fp8_output_has_a_scale_for_each_block(where, monkeypatch, size, value, dtype):
    inputs = operands(where, 70, 9, size=size, value=value, dtype=dtype)
    inputs["v"][..., :128] /= 64
    check_copy(where, monkeypatch, inputs)


def test_an_fp8_output_is_nan_where_y_is(where, unread_sizes):
    inputs = operands(where, 20, 20, batch=(2,))
    inputs["v"][0, 5, 0, 7] = torch.inf
    packed = {name: x[1] for name, x in inputs.items()} | {"layout": "thd", "cu_seqlens": where.ints([0, 21])}
    for arguments in (inputs, inputs | {"lengths": where.ints([3, 21])}, packed):
        y, copy = ot.attention(**arguments, quantize="fp8_block")
        assert_same(copy.dequantize().view(y.shape).isnan().all(-1), ~y.isfinite().all(-1))
        assert not y.isfinite().all()


@pytest.mark.parametrize("layout", ["bshd", "sbhd"])
@pytest.mark.parametrize(("size", "format"), [(128, "fp8_block"), (128, "mxfp8"), (72, "fp8_block")])
def test_a_quantised_output_feeds_the_next_layer(where, layout, size, format):
    inputs, weight = operands(where, 9, 9, batch=(9,), size=size), where.randn(16, 2 * size)
    y, copy = ot.attention(**inputs, layout=layout, quantize=format)
    assert_same(y, ot.attention(**inputs, layout=layout))
    project = partial(ot.linear, y.flatten(-2), weight, recipe=format)
    assert_same(project(quantized_x=copy), project())


@pytest.mark.parametrize("bad", [[1, 40, 160], [0, 140, 20], [0, 40, 999], [0, -1, 160]])
def test_bad_unread_bounds_give_nan(where, unread_sizes, bad):
    inputs = operands(where, 160, 160, batch=(), heads=1) | {"sinks": where.randn(1)}
    options = {"cu_seqlens": where.ints([0, 40, 160]), "kv_cu_seqlens": where.ints(bad)}
    with Guards((inputs, options)) as guards:
        got = step(partial(ot.attention, layout="thd", **options), inputs, inputs["q"])
    guards.check()
    assert all(value.isnan().all() for value in got.values())


def test_bad_unread_lengths_spoil_only_their_sequences(where, unread_sizes):
    inputs = operands(where, 20, 20, batch=(3,))
    got = step(partial(ot.attention, lengths=where.ints([-2, 21, 3])), inputs, inputs["q"])
    assert all(value[:2].isnan().all() and value[2].isfinite().all() for value in got.values())


def test_one_program_serves_other_sizes_and_windows(where, monkeypatch):
    traced = launches.traces(monkeypatch)
    for length, left, scale in ((140, 5, 0.1), (290, 200, 0.05), (33, -1, 0.07)):
        check(operands(where, length, length), window=(left, 0), scale=scale)
    assert len(traced) == 2


def test_a_gpu_takes_the_kernels_where_they_win(monkeypatch):
    launches.pretend(monkeypatch, "hopper")
    plain, rule = Problem(1.0, -1, 0, 0.0, *[None] * 7), hopper._rule
    monkeypatch.setattr(hopper, "_rule", lambda _: rule(torch.device("cuda")))

    def chosen(queries, keys, **changes):
        q, k = (torch.empty(2, count, 16, 128, dtype=BF16, device="meta") for count in (queries, keys))
        return hopper.chosen(q, k, k, plain._replace(**changes))

    monkeypatch.delenv("OCTAVO_ATTENTION", raising=False)
    assert chosen(4096, 4096) and chosen(40, 40, left=3) and chosen(1, 4096, cap=50.0) and chosen(9, 9, quantized=True)
    assert not (chosen(420, 420) or chosen(1, 4096, left=3) or chosen(4096, 4096, cap=1e6))
    with sdpa_kernel(SDPBackend.CUDNN_ATTENTION):
        assert not chosen(4096, 4096)
    monkeypatch.setenv("OCTAVO_ATTENTION", "torch")
    assert not chosen(4096, 4096)


def test_the_switch_chooses_the_kernels_for_all_that_they_take(hopper_target, monkeypatch):
    seen, inputs = [], operands(hopper_target, 20, 20)
    launches.watch(monkeypatch, hopper_target, seen.append)
    monkeypatch.delenv("OCTAVO_ATTENTION", raising=False)
    ot.attention(**inputs)
    monkeypatch.setenv("OCTAVO_ATTENTION", " Hopper")
    ot.attention(**inputs, dropout=0.5)
    ot.attention(**moved(inputs, hopper_target.device, FP32))
    with sdpa_kernel(SDPBackend.MATH):
        ot.attention(**inputs)
    assert not seen
    ot.attention(**inputs)
    assert [launch.kernel.name for launch in seen] == ["attention_plan", "attention_forward"]
    monkeypatch.setenv("OCTAVO_ATTENTION", "1")
    with pytest.raises(ValueError, match="OCTAVO_ATTENTION must be"):
        ot.attention(**inputs)


@pytest.mark.parametrize("layout", ["plain", "packed", "padded", "padded on the left"])
def test_a_converted_models_entry(where, layout):
    inputs, device = operands(where, 140, 140, batch=(2,)), torch.device(where.device)
    places, starts, stops = torch.arange(140, device=device), *where.ints([[0, 3], [131, 9]]).view(2, 2, 1, 1, 1)
    bounds, mask = {
        "plain": (None, None),
        "packed": (causal.packed([0, 140], 280, device), None),
        "padded": (causal.padded([(0, 131), (3, 9)], 140, device), (places < starts) | (places >= stops)),
        "padded on the left": (causal.padded([(0, 140), (3, 140)], 140, device), places < starts),
    }[layout]

    def attend(q, k, v):
        q, k, v = q.transpose(1, 2), k.transpose(1, 2).contiguous(), v.transpose(1, 2)
        return causal.attention(q, k, v, bounds, 50, 0.1, 0.0, None)

    check(inputs, attend, partial(exact, window=(50, 0), scale=0.1, mask=mask))


def test_nothing_to_attend_to(hopper_target, monkeypatch):
    monkeypatch.setenv("OCTAVO_ATTENTION", "hopper")
    assert not ot.attention(**operands(hopper_target, 5, 0)).any()
    assert not ot.attention(
        **operands(hopper_target, 5, 5, batch=()), layout="thd", cu_seqlens=hopper_target.ints([0])
    ).any()


@pytest.mark.parametrize("backward", [False, True])
def test_the_powers_are_taken_while_an_mma_runs(backward, tmp_path):
    """Left alone, the assembler moves the wait for that MMA ahead of them."""
    pytest.importorskip("cuda.bindings.nvrtc")
    tiling, key = kernels.TILINGS[128, 128], ("bf16", (128, 128))
    kernel = (
        kernels.backward_kernel(*key, tiling.fused, 7)
        if backward
        else kernels.forward_kernel(*key, tiling.forward, True)
    )
    code = "\n".join(each.text for each in machine_code.instructions(compiler.build(kernel).cubin, tmp_path))
    overlapped = code.split("WARPGROUP.DEPBAR.LE gsb0, 0x1")[1].split("WARPGROUP.DEPBAR")[0]
    # Each of a thread's scores has one power for its cap, and one for its weight.
    assert overlapped.count("MUFU.EX2") >= (tiling.fused if backward else tiling.forward).step


@pytest.mark.slow
def test_compiles_whole(where, fresh_compiler):
    inputs = operands(where, 140, 140, batch=())
    compiled = torch.compile(ot.attention, fullgraph=True, backend="aot_eager" if where.device == "cpu" else "inductor")
    check(inputs, compiled, layout="thd", cu_seqlens=where.ints([0, 9, 139]), causal=True)
    inputs = {name: x.requires_grad_() for name, x in operands(where, 140, 140).items()}
    y, copy = compiled(**inputs, quantize="fp8_block")
    assert_quantizes(copy, y.detach().flatten(-2), "fp8_block")
    check(inputs, lambda **operands: compiled(**operands, quantize="fp8_block")[0])


@pytest.mark.gpu
@pytest.mark.parametrize(("size", "value"), kernels.TILINGS)
@pytest.mark.parametrize("packed", [False, True])
def test_many_jobs_for_each_sm_repeat_their_bits(monkeypatch, size, value, packed):
    """The emulator runs one CTA at a time, and has no races between a warp and the tensor cores."""
    where = select(Target("hopper", "cuda"), monkeypatch)
    inputs = operands(where, 4100, 4100, batch=() if packed else (2,), heads=16, kv_heads=4, size=size, value=value)
    options = {"layout": "thd", "cu_seqlens": where.ints([0, 100, 1301, 1400, 4100])} if packed else {}
    dy, attend = upstream(inputs), partial(ot.attention, causal=True, **options)
    with sdpa_kernel(SDPBackend.MATH), pytest.MonkeyPatch.context() as patch:
        patch.setenv("OCTAVO_BACKEND", "reference")
        want = step(attend, moved(inputs, "cuda", FP32), dy)
    monkeypatch.setenv("OCTAVO_ATTENTION", "hopper")
    for _ in range(10):
        assert_close(step(attend, inputs, dy), want)
    monkeypatch.setattr(torch, "are_deterministic_algorithms_enabled", lambda: True)
    first = step(attend, inputs, dy)
    assert_close(first, want)
    for _ in range(10):
        assert_same(step(attend, inputs, dy), first)
