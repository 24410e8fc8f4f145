"""8-bit attention: the reference against fp64, and the kernels against the reference."""

from functools import partial

import pytest
import torch

import octavo.torch as ot
from octavo import Recipe
from octavo.torch.ops.attention import causal
from tests.conftest import select
from tests.hopper.test_attention import cases, operands, upstream
from tests.support import BF16, FP16, FP32, Target, assert_same, launches, moved, step
from tests.support.attention import exact
from tests.support.memory import Guards

# A hung kernel never returns to Python, so only another thread can end it.
pytestmark = pytest.mark.timeout(120, method="thread")
CPU, attend = Target("reference", "cpu"), partial(ot.attention, recipe=Recipe(attention=True))
# The kernels' sums differ in their last bits, and then some roundings to E4M3 go the other way.
CLOSE = {"y": 0.004, "q": 0.02, "k": 0.02, "v": 0.008}


@pytest.fixture
def where(hopper_target, monkeypatch):
    monkeypatch.setenv("OCTAVO_ATTENTION", "hopper")
    return hopper_target


def defined(function, inputs, dy):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OCTAVO_BACKEND", "reference")
        return step(function, inputs, dy)


def assert_within(got, want, limits=CLOSE, noise=1.0):
    """Gradients that cancel to zero keep the noise of their terms, which are about `noise`."""
    assert not got["y"][(want["y"] == 0).all(-1)].any()
    for name, limit in limits.items():
        misses, sizes = (got[name].double() - want[name]).norm(dim=-1), want[name].double().norm(dim=-1)
        assert misses.norm() <= limit * (sizes.norm() + noise * want[name].numel() ** 0.5 / 32), name
        assert (misses <= 0.12 * (sizes + sizes.square().mean().sqrt() + noise * 4)).all(), name


@pytest.mark.parametrize("name", [name for name in cases(list) if name not in ("one key", "own place only")])
def test_the_reference_has_the_errors_of_fp8(name):
    queries, keys, sizes, options = cases(CPU.ints)[name]
    inputs = operands(CPU, queries, keys, **sizes, size=40, value=24)
    inputs["k"] += 5 * torch.randn(40)
    dy = upstream(inputs)
    got, want = (
        step(partial(attend, **options), inputs, dy),
        step(partial(exact, **options), moved(inputs, "cpu", torch.float64), dy),
    )
    assert_within(got, want, {"y": 0.04, "q": 0.06, "k": 0.06, "v": 0.045})
    assert (got["y"] - want["y"]).norm() > 0.015 * want["y"].norm()


@pytest.mark.parametrize(
    "name", [name if name == "packed" else pytest.param(name, marks=pytest.mark.broad) for name in cases(list)]
)
def test_each_layout_between_guard_bands(where, name):
    queries, keys, sizes, options = cases(where.ints)[name]
    inputs = operands(where, queries, keys, **sizes)
    inputs["k"] += 5 * where.randn(128)
    dy = upstream(inputs)
    with Guards((inputs, dy, options)) as guards:
        got = step(partial(attend, **options), inputs, dy)
    guards.check()
    assert_within(got, defined(partial(attend, **options), inputs, dy), noise=max(queries / keys, 1) ** 0.5)


@pytest.mark.broad
def test_fp16_with_narrow_heads_large_scores_and_divided_jobs(where, monkeypatch):
    monkeypatch.setattr("octavo.hopper.attention.LEAST_DIVIDED", 0)
    inputs, function = (
        operands(where, 140, 300, heads=4, kv_heads=2, size=76, value=24, dtype=FP16),
        partial(attend, scale=1.0),
    )
    inputs["k"][:, 200:] *= 3
    dy = upstream(inputs)
    assert_within(step(function, inputs, dy), defined(function, inputs, dy), noise=8)


@pytest.mark.broad
@pytest.mark.parametrize("size", [2.0**-40, 2.0**30])
def test_gradients_of_any_size_beside_a_tile_of_zeros(where, size):
    inputs, function = operands(where, 384, 384, heads=1), partial(attend, causal=True)
    dy = upstream(inputs) * size
    dy[:, 128:256] = 0
    assert_within(step(function, inputs, dy), defined(function, inputs, dy), noise=size)
    assert not any(step(function, inputs, 0 * dy)[name].any() for name in inputs)


def test_neighbours_rounding_errors_partly_cancel_in_dv_and_a_zero_gradient_stays_zero(where):
    inputs = operands(where, 128, 128, heads=1)
    dy = upstream(inputs)
    # With equal weights, dv is the mean of dy as it was rounded.
    got = step(attend, inputs | {"q": 0 * inputs["q"]}, dy)["v"][0, 0, 0].float()
    mean, plain = (each[0, :, 0].float().mean(0) for each in (dy, (dy * 64).to(torch.float8_e4m3fn).float() / 64))
    assert (got - mean).norm() < 0.8 * (plain - mean).norm()
    dy[:, 62:] = 0
    assert not step(partial(attend, causal=True), inputs, dy)["v"][:, 62:].any()


@pytest.mark.broad
def test_long_sums_of_one_sign_do_not_shrink(where):
    """Left in the tensor cores, these would lose a tenth."""
    for queries, keys, name in ((6400, 128, "v"), (128, 6400, "y")):
        inputs = operands(where, queries, keys, heads=1)
        inputs["q"], inputs["v"] = inputs["q"] / 4, inputs["v"].abs()
        dy = upstream(inputs).abs()
        assert_within(step(attend, inputs, dy), defined(attend, inputs, dy), {name: 0.015})


@pytest.mark.broad
def test_nan_spoils_its_own_sequence_alone(where):
    inputs, bounds = operands(where, 330, 330, batch=(), heads=1), where.ints([0, 70, 201, 300])
    dy, function = upstream(inputs), partial(attend, layout="thd", cu_seqlens=bounds)
    want = step(function, inputs, dy)
    inputs["q"][3, 0, 5], inputs["v"][250, 0, 5], inputs["k"][300:], dy[300:] = torch.inf, *[torch.nan] * 3
    for name, got in step(function, inputs, dy).items():
        assert_same(got[70:201], want[name][70:201])
        assert got[3].isnan().all() and (name == "v" or got[250].isnan().all()) and not got[300:].any(), name


@pytest.mark.broad
def test_a_converted_models_padded_batch(where):
    inputs, bounds = (
        operands(where, 140, 140, batch=(2,)),
        causal.padded([(0, 131), (3, 9)], 140, torch.device(where.device)),
    )

    def function(q, k, v):
        return causal.attention(*(x.transpose(1, 2) for x in (q, k, v)), bounds, 50, 0.1, 0.0, None, True)

    dy = upstream(inputs)
    assert_within(step(function, inputs, dy), defined(function, inputs, dy))


def test_other_calls_stay_in_16_bits():
    inputs = operands(CPU, 9, 9, size=16)
    for changes in (
        {"sinks": torch.zeros(2)},
        {"softcap": 9},
        {"alibi": True},
        moved(inputs, "cpu", FP32),
        operands(CPU, 9, 9, size=136),
    ):
        assert_same(attend(**inputs | changes), ot.attention(**inputs | changes))
    assert_same(attend(**inputs, cache=ot.KVCache(1, 9, 1, 16, dtype=BF16)), ot.attention(**inputs))
    assert_same(ot.attention(**inputs, recipe="fp8_block"), ot.attention(**inputs))


def test_a_module_follows_its_recipe(monkeypatch):
    target, seen = launches.pretend(monkeypatch, "hopper"), []
    monkeypatch.setenv("OCTAVO_ATTENTION", "hopper")
    launches.watch(monkeypatch, target, lambda launch: seen.append(launch.kernel.name))
    ot.Attention(128, 1, dtype=BF16, recipe=Recipe(attention=True))(target.randn(1, 9, 128)).sum().backward()
    assert seen.count("attention8_backward") == 2 and "attention_forward" not in seen


@pytest.mark.slow
def test_compiles_whole(target, monkeypatch, fresh_compiler):
    monkeypatch.setenv("OCTAVO_ATTENTION", "hopper")
    inputs, function = operands(target, 140, 140), partial(attend, causal=True)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager" if target.device == "cpu" else "inductor")
    dy = upstream(inputs)
    assert_within(step(compiled, inputs, dy), step(function, inputs, dy))


@pytest.mark.gpu
@pytest.mark.parametrize("packed", [False, True])
def test_many_jobs_for_each_sm_repeat_their_bits(monkeypatch, packed):
    where = select(Target("hopper", "cuda"), monkeypatch)
    monkeypatch.setenv("OCTAVO_ATTENTION", "hopper")
    inputs = operands(where, 4100, 4100, batch=() if packed else (2,), heads=16, kv_heads=4)
    options = {"layout": "thd", "cu_seqlens": where.ints([0, 100, 1301, 1400, 4100])} if packed else {}
    dy, function = upstream(inputs), partial(attend, causal=True, **options)
    first = step(function, inputs, dy)
    assert_within(first, defined(function, inputs, dy))
    for _ in range(10):
        assert_same(step(function, inputs, dy), first)
