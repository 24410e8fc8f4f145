"""`attention` against JAX's own in fp32, with a mask that is written out."""

import functools
from types import SimpleNamespace

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import octavo.jax as oj
from octavo.jax.ops.attention import api
from tests.jax import meshes
from tests.jax.meshes import assert_close
from tests.jax.support import BF16, FP16, FP32, ints, step
from tests.support import assert_near

slow = pytest.mark.slow
BOUNDS = ints([[0, 3, 3, 20, 40], [7, 30, 30, 30, 30]])
CASES = {
    "packed": ({"causal": True, "cu_seqlens": BOUNDS}, {}),
    "causal": ({"causal": True}, {"queries": 150, "keys": 150, "size": 128}),
    "window": ({"window": (9, 2), "scale": 0.3}, {"queries": 20, "dtype": FP16, "size": 20}),
    "causal window": ({"window": (9, 0)}, {}),
    "blind queries": ({"causal": True}, {"keys": 30}),
    "cross": ({}, {"keys": 7}),
    "whole tiles": ({}, {"queries": 256, "keys": 128}),
    "packed tiles": ({"causal": True, "cu_seqlens": BOUNDS}, {"queries": 128, "keys": 128}),
}


def draw(queries=40, keys=40, size=16, dtype=BF16, heads=(4, 2)):
    shapes = (2, queries, heads[0], size), (2, keys, heads[1], size), (2, keys, heads[1], size)
    random = np.random.default_rng(0)
    q, k, v, dy = [random.normal(size=shape).astype(dtype) for shape in (*shapes, shapes[0])]
    return {"q": q, "k": k, "v": v}, dy


def exact(q, k, v, causal=False, window=(999, 999), scale=None, cu_seqlens=None):
    mask, (left, right) = np.zeros((len(q), 1, q.shape[1], k.shape[1]), bool), window
    for row, query in np.ndindex(q.shape[:2]):
        place, cuts = query + k.shape[1] - q.shape[1], [] if cu_seqlens is None else cu_seqlens[row]
        start = max(0, place - left, *[cut for cut in cuts if cut <= place])
        stop = min([place + 1 + right * (not causal), *[cut for cut in cuts if cut > place]])
        mask[row, 0, query, start : max(stop, 0)] = True
    with jax.default_matmul_precision("highest"):
        y = jax.nn.dot_product_attention(*[x.astype(FP32) for x in (q, k, v)], mask=mask, scale=scale)
    return (y * mask.any(3).transpose(0, 2, 1)[..., None]).astype(q.dtype)


def compare(name):
    options, sizes = CASES[name]
    found = [step(functools.partial(each, **options), *draw(**sizes)) for each in (oj.attention, exact)]
    # A sequence's first query has a gradient of zero, but for rounding.
    assert_near(*[{name: x.flatten(1) for name, x in each.items()} for each in found], 6e-3, 1e-2)
    assert_close(*[{name: x.float().numpy() for name, x in each.items()} for each in found], 2e-2)


@pytest.mark.parametrize("name", ["packed", *(pytest.param(name, marks=slow) for name in [*CASES][1:6])])
def test_it_is_softmax_attention(target, name):
    compare(name)


@pytest.mark.gpu
@pytest.mark.parametrize("name", CASES)
@pytest.mark.parametrize("refusal", [None, "another GPU"])
def test_whichever_backend_a_gpu_picks(name, refusal, monkeypatch, recwarn):
    monkeypatch.delenv("OCTAVO_BACKEND", raising=False)
    if refusal:
        monkeypatch.setattr(oj.bridge, "refusal", lambda platforms, here=True: refusal)
    compare(name)


@pytest.mark.parametrize(
    ("length", "options", "on_hopper", "elsewhere"),
    [
        (4096, {"causal": True}, False, True),
        (150, {"causal": True}, True, True),
        (150, {}, False, False),
        (128, {"window": (3, 3)}, False, True),
        (128, {"softcap": 30}, False, False),
    ],
)
def test_what_goes_to_cudnn(monkeypatch, length, options, on_hopper, elsewhere):
    gpu = SimpleNamespace(client=SimpleNamespace(platform_version="cuda 13"), compute_capability="9.0")
    monkeypatch.delenv("OCTAVO_BACKEND", raising=False)
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(jax, "local_devices", lambda: [gpu])
    monkeypatch.setattr(api, "_attention", lambda *_: False)
    monkeypatch.setattr(jax.lax, "platform_dependent", lambda *_, **__: True)
    q = np.zeros((1, length, 8, 128), BF16)
    for refusal, expected in ((None, on_hopper), ("another GPU", elsewhere)):
        monkeypatch.setattr(oj.bridge, "refusal", lambda _, refusal=refusal: refusal)
        assert oj.attention(q, q, q, **options) is expected


@slow
def test_a_cap_and_a_size_of_vs_own(target):
    def capped(q, k, v):
        scores = jnp.einsum("bqhd,bkhd->bhqk", q.astype(FP32), k.astype(FP32), precision="highest") / 4
        return jnp.einsum("bhqk,bkhd->bqhd", jax.nn.softmax(2 * jnp.tanh(scores / 2)), v, precision="highest")

    inputs, dy = draw(heads=(2, 2))
    inputs["v"], dy = inputs["v"][..., :8], dy[..., :8]
    assert_near(step(functools.partial(oj.attention, softcap=2), inputs, dy), step(capped, inputs, dy), 6e-3, 3e-2)


@slow
def test_bad_bounds_give_nan(target):
    inputs, run = draw()[0], jax.jit(oj.attention)
    for bounds in ([5, 4], [-1, 4], [5, 41]):
        assert np.isnan(run(**inputs, cu_seqlens=ints([[5, 6], bounds]))[1]).all()


@pytest.mark.parametrize(("policy", "forwards"), [(None, 2), (jax.checkpoint_policies.dots_saveable, 1)])
def test_a_policy_saves_it(recorder, policy, forwards):
    launches = []
    recorder.launcher = lambda kernel, _: lambda *_: launches.append(kernel.type)
    loss = jax.checkpoint(lambda inputs: oj.attention(**inputs).astype(FP32).sum(), policy=policy)
    # In one program, XLA for a CPU would merge the two.
    value, pull = jax.jit(functools.partial(jax.vjp, loss))(draw()[0])
    jax.block_until_ready(jax.jit(pull)(value))
    assert sum("AttentionForward" in each for each in launches) == forwards


@slow
def test_a_map(on_the_cpu):
    (inputs, dy), causal = draw(), functools.partial(oj.attention, causal=True)
    mapped = jax.vmap(lambda **row: causal(**{name: x[None] for name, x in row.items()})[0])
    assert_near(step(mapped, inputs, dy), step(causal, inputs, dy), 1e-3, 1e-2)


@pytest.mark.parametrize("kind", ["explicit", pytest.param("auto", marks=slow), pytest.param("manual", marks=slow)])
def test_split_rows_and_heads_send_nothing(kind):
    (inputs, dy), specs = draw(), dict.fromkeys("qkvy", "d - m") | {"cu_seqlens": "d"}
    function = meshes.mapped(oj.attention, specs) if kind == "manual" else oj.attention
    mesh = meshes.mesh(kind.replace("manual", "explicit"), 2, 2)
    meshes.compare(function, inputs | {"cu_seqlens": BOUNDS}, dy, mesh, specs, 1e-2, oj.attention).assert_moved()


def test_the_result_is_split_as_the_queries_are():
    with jax.set_mesh(mesh := meshes.mesh("explicit", 2, 2)):
        q = meshes.put(mesh, meshes.values(2, 6, 2, 8), "d m")
        assert jax.eval_shape(oj.attention, q, q, q).sharding.spec == jax.P("d", "m", None, None)


@pytest.mark.parametrize("sizes", [{"queries": 0}, {"keys": 0}, {"heads": (0, 0)}])
def test_empty_operands_give_zeros(on_the_cpu, sizes):
    inputs, dy = draw(**sizes)
    found = step(oj.attention, inputs, dy)
    assert found["y"].shape == dy.shape and not any(x.any() for x in found.values())


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"q": np.ones((2, 40, 3, 16), BF16)}, ValueError, "must divide the 3 of q"),
        ({"q": np.ones((2, 40, 4, 16), FP32)}, TypeError, "must have one dtype"),
        ({"q": np.ones((40, 4, 16), BF16)}, ValueError, "q must have shape"),
        ({"cu_seqlens": BOUNDS[0]}, ValueError, r"cu_seqlens must have shape \[B, N\]"),
        ({"cu_seqlens": BOUNDS, "q": np.ones((2, 9, 4, 16), BF16)}, ValueError, "with cu_seqlens, k must"),
        ({"window": 3}, TypeError, "window must be a pair"),
        ({"scale": 0}, ValueError, "scale must be positive"),
    ],
)
def test_refuses(change, error, message):
    with pytest.raises(error, match=message):
        oj.attention(**draw()[0] | change)
