import contextlib
from functools import partial

import pytest
import torch
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

from octavo.torch.ops.attention import api, reference
from octavo.torch.ops.attention.api import attention
from octavo.torch.ops.attention.cache import KVCache
from octavo.torch.ops.attention.sequences import pack_sequences, unpack_sequences
from tests.support import BF16, FP16, FP32, Target, assert_near, assert_same, moved, step, views
from tests.support.attention import exact, stand_ins
from tests.support.fused_ops import assert_quantizes
from tests.support.graphs import capture

CPU, CUDA = Target("reference", "cpu"), Target("kernels", "cuda")
pytestmark = pytest.mark.filterwarnings("ignore:Octavo is using its slow reference attention")


@pytest.fixture(
    params=[CPU, Target("kernels", "cpu"), pytest.param(CUDA, marks=pytest.mark.gpu)], ids=lambda t: "-".join(t)
)
def where(request, monkeypatch):
    monkeypatch.setattr(reference, "ROWS", 8 if request.param.device == "cpu" else 64)
    monkeypatch.setenv("OCTAVO_ATTENTION", "torch")
    with stand_ins(monkeypatch) if request.param == ("kernels", "cpu") else contextlib.nullcontext():
        yield request.param


@pytest.fixture(params=["torch", "hopper"])
def rule(request, monkeypatch):
    monkeypatch.setenv("OCTAVO_ATTENTION", request.param)


def operands(where, queries, keys, *, batch=(3,), heads=4, kv_heads=2, size=16, value=16, dtype=BF16):
    shapes = {"q": (queries, heads, size), "k": (keys, kv_heads, size), "v": (keys, kv_heads, value)}
    return {name: where.randn(*batch, *shape, dtype=dtype) for name, shape in shapes.items()}


def check(inputs, function=attention, **options):
    dy = torch.randn(*inputs["q"].shape[:-1], inputs["v"].shape[-1]).to(inputs["q"])
    got = step(partial(function, **options), inputs, dy)
    want = step(partial(exact, **options), moved(inputs, dy.device, torch.float64), dy)
    assert got["y"].dtype == inputs["q"].dtype
    limit = 1e-5 if dy.dtype == FP32 else 1.5e-2
    assert not got["y"][want["y"] == 0].any()
    for name, wanted in want.items():
        # Gradients that cancel to zero keep the noise of their terms.
        scale = wanted.abs().max().clamp(min=1)
        torch.testing.assert_close(got[name].double(), wanted, rtol=0, atol=float(2 * limit * scale), msg=name)
        assert (got[name] - wanted).norm() <= limit * wanted.norm().clamp(min=1), name


def cases(where):
    """Name: the path that a GPU takes, sizes, inputs with gradients, and options. GPU sizes cross its blocks."""
    n = 7 if where.device == "cuda" else 1
    s, t, ints = 20 * n, 29 * n, lambda *values: where.ints(values) * n
    sinks = {"sinks": where.randn(4, dtype=FP32)}
    mask = torch.rand(3, 1, s, t).to(where.device) < 0.4
    mask[:, :, 2] = True
    slopes = torch.tensor([2**-2, 2**-4, 2**-6, 2**-8], device=where.device)
    packed = {"layout": "thd", "cu_seqlens": ints(0, 7, 7, 8, 18)}
    crossed = packed | {"kv_cu_seqlens": ints(0, 3, 9, 9, 27)}
    return {
        "plain": ("sdpa", (s, t, {"kv_heads": 4}), {}, {"scale": 0.3}),
        "causal": ("sdpa", (s, s, {"dtype": FP16}), {}, {"causal": True}),
        "fp32": ("sdpa", (s, s, {"dtype": FP32}), {}, {"causal": True}),
        "odd heads": ("sdpa", (s, t, {"size": 5, "value": 11, "kv_heads": 1}), {}, {}),
        "mask": ("sdpa", (s, t, {}), {}, {"mask": mask}),
        "key mask": ("sdpa", (s, t, {}), {}, {"mask": mask[:, :, 1:2] | mask[:, :, 2:3].logical_not()}),
        "more keys": ("flash", (s, t, {}), {}, {"causal": True}),
        "more queries": ("flash", (t, s, {"size": 24, "value": 10}), sinks, {"causal": True}),
        "one query": ("flash", (1, t, {}), sinks, {"causal": True}),
        "window": ("flash", (s, t, {}), {}, {"window": (3, 2)}),
        "causal window": ("flash", (s, s, {}), sinks, {"window": (5, 9), "causal": True}),
        "left only": ("flash", (t, 4, {}), {}, {"window": (1, None)}),
        "far right": ("flash", (t, 4, {}), {}, {"window": (-1, 6)}),
        "padded": ("flash", (s, s, {}), sinks, {"lengths": ints(20, 0, 9), "causal": True}),
        "padded keys": ("flash", (s, t, {}), {}, {"kv_lengths": ints(29, 0, 9)}),
        "padded cross": ("flash", (s, t, {}), {}, {"lengths": ints(3, 20, 9), "kv_lengths": ints(29, 4, 0)}),
        "packed": ("flash", (s, s, {"batch": ()}), sinks, packed | {"causal": True, "max_seqlen": 10 * n}),
        "packed cross": ("flash", (s, t, {"batch": ()}), {}, crossed | {"window": (4, 1)}),
        "alibi": (
            "flex",
            (s, t, {}),
            sinks,
            {"alibi": slopes, "causal": True, "lengths": ints(20, 0, 9), "kv_lengths": ints(29, 4, 5)},
        ),
        "bias": ("flex", (s, t, {}), {"bias": where.randn(4, s, t)}, {"mask": mask, "window": (9, 4)}),
        "soft cap": ("flex", (s, s, {}), sinks, {"softcap": 1.5, "causal": True}),
        "key bias": ("flex", (s, t, {"batch": (), "value": 8}), {"bias": where.randn(4, 1, t, dtype=FP32)}, crossed),
        "everything in fp32": (
            "reference",
            (s, t, {"dtype": FP32}),
            sinks | {"bias": where.randn(3, 1, s, t, dtype=FP32)},
            {"mask": mask, "alibi": slopes, "softcap": 2, "window": (9, 4), "kv_lengths": ints(29, 0, 9)},
        ),
    }


def build(where, name):
    path, (queries, keys, sizes), trained, options = cases(where)[name]
    return path, operands(where, queries, keys, **sizes) | trained, options


@pytest.mark.parametrize("name", cases(CPU))
def test_results_and_gradients_match_fp64(where, name, monkeypatch):
    path, inputs, options = build(where, name)
    choose, chosen = api._implementation, []
    monkeypatch.setattr(api, "_implementation", lambda *args: chosen.append(choose(*args)) or chosen[-1])
    check(inputs, **options)
    assert chosen[0].__name__.endswith(path if where.backend == "kernels" else "reference")


@pytest.mark.parametrize("name", ["causal", "padded", "packed", "everything in fp32"])
def test_compiles_whole(where, name, fresh_compiler):
    if where.device == "cpu" and name != ("everything in fp32" if where == CPU else "packed"):
        pytest.skip("one trace of each path is enough for a CPU")
    _, inputs, options = build(where, name)
    backend = "inductor" if where.device == "cuda" and name in ("causal", "padded") else "aot_eager"
    check(inputs, torch.compile(attention, fullgraph=True, backend=backend), **options)


@pytest.mark.parametrize("options", [{}, {"window": (3, 0)}], ids=["plain", "window"])
def test_any_strides_and_the_sbhd_layout(where, options):
    inputs, dy = operands(where, 9, 9), where.randn(3, 9, 4, 16)
    want = step(partial(attention, **options), inputs, dy)
    for *awkward, strange_dy in zip(*map(views, (*inputs.values(), dy)), strict=True):
        got = step(partial(attention, **options), dict(zip(inputs, awkward, strict=True)), strange_dy)
        assert_near(got, want, 1e-2, 5e-2)
    swapped = {name: x.transpose(0, 1).contiguous() for name, x in inputs.items()}
    got = step(partial(attention, layout="sbhd", **options), swapped, dy.transpose(0, 1))
    assert_near({name: x.transpose(0, 1) for name, x in got.items()}, want, 1e-2, 5e-2)


@pytest.mark.parametrize("name", ["padded", "packed", "alibi"])
def test_padding_affects_nothing(where, name):
    _, inputs, options = build(where, name)
    dy = where.randn(*inputs["q"].shape)
    want = step(partial(attention, **options), inputs, dy)
    for x, ends in (
        (dy, "lengths"),
        (inputs["q"], "lengths"),
        (inputs["k"], "kv_lengths"),
        (inputs["v"], "kv_lengths"),
    ):
        if name == "packed":
            x[options["cu_seqlens"][-1] :] = torch.nan
        else:
            x[torch.arange(x.shape[1], device=x.device) >= options.get(ends, options["lengths"])[:, None]] = torch.nan
    torch.testing.assert_close(step(partial(attention, **options), inputs, dy), want, rtol=0.02, atol=1e-3)


@pytest.mark.parametrize("sizes", [(0, 3, 3, 8), (2, 0, 3, 8), (2, 3, 0, 8), (2, 3, 3, 0)])
def test_empty_axes(where, sizes):
    batch, queries, keys, value = sizes
    inputs = operands(where, queries, keys, batch=(batch,), value=value)
    got = step(partial(attention, causal=True), inputs, where.randn(batch, queries, 4, value))
    assert got["y"].shape == (batch, queries, 4, value)
    assert not any(x.any() for x in got.values())


@pytest.mark.parametrize("format", ["fp8_block", "nvfp4"])
def test_emits_what_quantize_gives(where, format):
    inputs = operands(where, 20, 20)
    y, copy = attention(**inputs, causal=True, quantize=format)
    assert_same(y, attention(**inputs, causal=True))
    assert_quantizes(copy, y.flatten(-2), format)


def test_the_usual_alibi_slopes():
    inputs = operands(CPU, 9, 9, heads=6, dtype=FP32)
    slopes = 2.0 ** -torch.tensor([2, 4, 6, 8, 1, 3])
    assert_same(attention(**inputs, alibi=True), attention(**inputs, alibi=slopes))


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize("options", [{}, {"window": (40, 40)}, {"alibi": True}], ids=["plain", "window", "alibi"])
def test_dropout_keeps_its_share_and_its_mask(device, options):
    where = Target("", device)
    # With the identity for values, the output is the weights themselves.
    inputs = operands(where, 64, 64, kv_heads=4) | {"v": torch.eye(64).to(device, BF16)[:, None].expand(3, 64, 4, 64)}
    dy, weights = where.randn(3, 64, 4, 64), attention(**inputs, **options)

    def run(function):
        torch.manual_seed(1)
        return step(lambda q, k, v: function(q, k, v, dropout=0.25, **options), inputs, dy)

    got = run(attention)
    kept = got["y"] != 0
    assert float(kept[weights > 0].float().mean()) == pytest.approx(0.75, abs=0.01)
    assert not torch.equal(kept, attention(**inputs, dropout=0.25, **options) != 0)
    exactly = {"alibi": 2.0 ** -torch.arange(2, 10, 2, device=device)} if "alibi" in options else options

    def masked(q, k, v):
        return torch.einsum("bihj,bjhd->bihd", exact(q, k, v.detach(), **exactly) * kept / 0.75, v)

    torch.testing.assert_close(
        moved(got, device, torch.float64), step(masked, moved(inputs, device, torch.float64), dy), rtol=0.03, atol=0.03
    )
    torch.testing.assert_close(run(partial(checkpoint, attention, use_reentrant=False)), got, rtol=0.02, atol=1e-3)


def test_autocast_and_needless_gradients():
    q, k, v = operands(CPU, 5, 5, dtype=FP32).values()
    with torch.autocast("cpu", BF16):
        y = attention(q, k, v.requires_grad_())
        y.sum().backward()
    assert_same(y, attention(q.bfloat16(), k.bfloat16(), v.bfloat16()))
    assert v.grad.dtype == FP32
    assert attention(*(x.to("meta") for x in (q, k, v)), causal=True).shape == y.shape


def test_a_long_sequence_builds_no_square():
    class Largest(TorchDispatchMode):
        elements = 0

        def __torch_dispatch__(self, op, types, args=(), kwargs=None):
            if op.namespace == "octavo":  # Watch the inside too.
                with self:
                    return op.redispatch(torch._C.DispatchKeySet(torch._C.DispatchKey.CPU), *args)
            result = op(*args, **kwargs or {})
            self.elements = max(self.elements, result.numel() if torch.is_tensor(result) else 0)
            return result

    inputs = operands(CPU, 2048, 2048, batch=(1,), heads=1, kv_heads=1, size=4, value=4)
    with Largest() as largest:
        step(partial(attention, alibi=True), inputs, inputs["q"])
    assert largest.elements == reference.ROWS * 2048


@pytest.mark.gpu
@pytest.mark.parametrize(
    "options", [{"causal": True}, {"window": (1000, 0)}, {"alibi": True, "causal": True}], ids=["sdpa", "flash", "flex"]
)
def test_a_long_sequence_takes_little_memory(options, rule):
    inputs = operands(CUDA, 32768, 32768, batch=(1,), size=128, value=128)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    y = step(partial(attention, **options), inputs, inputs["q"])["y"]
    assert torch.cuda.max_memory_allocated() - before < 32768**2
    last = attention(inputs["q"][:, -8:].float(), inputs["k"].float(), inputs["v"].float(), **options)
    assert_near({"y": y[:, -8:]}, {"y": last}, 1e-2, 3e-2)


@pytest.mark.parametrize("options", [{"causal": True}, {"window": (1, 0)}], ids=["plain", "window"])
def test_more_sequences_than_a_kernels_grid_holds(where, options, monkeypatch):
    inputs = operands(where, 3, 3, batch=(65536,), heads=1, kv_heads=1, size=2, value=2)
    tail = {name: x[-3:] for name, x in inputs.items()}
    # A CPU has no grid to overflow.
    monkeypatch.setattr(api.sdpa, "attention", None)
    monkeypatch.setattr(api.flash, "attention", None)
    got = step(partial(attention, **options), inputs, inputs["q"])
    want = step(partial(exact, **options), moved(tail, where.device, torch.float64), tail["q"])
    assert_near({name: x[-3:] for name, x in got.items()}, want, 1e-2, 3e-2)


@pytest.mark.gpu
@pytest.mark.parametrize(("name", "key"), [("padded", "lengths"), ("packed", "cu_seqlens")])
def test_a_graph_replays_with_new_sequences(name, key, rule):
    _, inputs, options = build(CUDA, name)
    run = partial(step, partial(attention, **options), inputs, inputs["q"])
    graph, results = capture(run)
    options[key].floor_divide_(2)
    graph.replay()
    torch.testing.assert_close(results, run(), rtol=0.02, atol=1e-3)


def test_a_promise_that_is_too_short_is_never_silent(where, unread_sizes):
    inputs, options = operands(where, 300, 300, batch=()), {"layout": "thd", "cu_seqlens": where.ints([0, 2, 300])}
    y = attention(**inputs, **options, max_seqlen=5)
    assert y.isnan().all() if where.backend == "kernels" else torch.equal(y, attention(**inputs, **options))


@pytest.mark.parametrize("key", ["lengths", "kv_lengths"])
def test_bad_unread_lengths_spoil_their_sequences(where, unread_sizes, monkeypatch, key):
    inputs, bad = operands(where, 6, 6), {key: where.ints([-2, 2**32 + 1, 3], torch.int64)}
    got = step(partial(attention, **bad), inputs, inputs["q"])
    want = step(partial(attention, **{key: where.ints([6, 6, 3])}), inputs, inputs["q"])
    for name, value in got.items():
        assert value[:2].isnan().all(), name
        torch.testing.assert_close(value[2], want[name][2], rtol=0.02, atol=1e-2)
    monkeypatch.setenv("OCTAVO_CHECK", "1")
    with pytest.raises(ValueError, match=f"{key} must be from 0 to 6"):
        attention(**inputs, **bad)


@pytest.mark.parametrize("bounds", [[1, 4, 6], [0, 4, 2], [0, 4, 9], [0, -1, 6]])
def test_bad_unread_bounds_give_nan(where, unread_sizes, bounds):
    inputs, bad = operands(where, 6, 6, batch=()), where.ints(bounds)
    for options in ({"cu_seqlens": bad}, {"cu_seqlens": where.ints([0, 4, 6]), "kv_cu_seqlens": bad}):
        got = step(partial(attention, layout="thd", **options), inputs, inputs["q"])
        assert got["y"].isnan().all() and all(value.isnan().any() for value in got.values())
    padded, lengths = unpack_sequences(inputs["q"], bad, 6)
    assert padded.isnan().all() and (lengths < 0).all()


def test_packing_never_cuts_a_sequence_silently(where, unread_sizes):
    x = where.randn(2, 4, 3)
    for lengths, tokens in (([4, 5], None), ([-1, 2], None), ([4, 3], 6)):
        packed, bounds = pack_sequences(x, where.ints(lengths), tokens)
        assert packed.isnan().all() and (bounds < 0).all()
    assert unpack_sequences(x[0], where.ints([0, 1, 4]), 2)[0].isnan().all()
    assert (pack_sequences(where.ints([[1, 2]]), where.ints([3]))[0] == -(2**31)).all()


def test_wide_heads_train_on_flash_only_where_its_backward_fits(monkeypatch):
    for capability, fits in {(8, 0): 1, (8, 6): 0, (8, 9): 0, (9, 0): 1, (10, 0): 1, (12, 0): 0, (12, 1): 0}.items():
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda _, found=capability: found)
        assert api.flash.has_wide_backward(torch.device("cuda")) == fits
    monkeypatch.setattr(api.flash, "has_wide_backward", lambda _: False)
    choose, chosen = api._implementation, []
    monkeypatch.setattr(api, "_implementation", lambda *args: chosen.append(choose(*args)) or chosen[-1])
    with stand_ins(monkeypatch):
        check(operands(CPU, 4, 4, size=192), window=(1, 1))
        check(operands(CPU, 4, 4, size=200), window=(1, 1))
        attention(**operands(CPU, 4, 4, size=200), window=(1, 1))
    assert chosen == [api.flash, reference, api.flash]


@pytest.mark.parametrize("name", ["causal", "packed", "key bias"])
def test_per_sample_gradients_are_backwards(where, name):
    _, inputs, options = build(where, name)
    q, dy = inputs.pop("q"), where.randn(*inputs["v"].shape[-1:])
    got = torch.func.vmap(torch.func.grad(lambda q: (attention(q, **inputs, **options) * dy).sum()))(
        torch.stack([-q, q])
    )
    q = q.double().requires_grad_()
    (want,) = torch.autograd.grad((exact(q, **moved(inputs, q.device, torch.float64), **options) * dy).sum(), q)
    assert (got[1] - want).norm() < 0.02 * want.norm()


@pytest.mark.parametrize("name", ["window", "bias", "soft cap"])
def test_a_second_derivative_is_right_or_names_the_way_out(where, name):
    _, inputs, options = build(where, name)

    def penalty(function, inputs):
        inputs = {key: x.detach().requires_grad_() for key, x in inputs.items()}
        (dq,) = torch.autograd.grad(function(**inputs, **options).sum(), inputs["q"], create_graph=True)
        return torch.autograd.grad(dq.square().sum(), inputs["k"])[0]

    if where.backend == "kernels":
        # A compiled backward may refuse to build a graph at all.
        with pytest.raises(RuntimeError, match=r"SDPBackend\.MATH|donated buffers|double backward"):
            penalty(attention, inputs)
    if where != ("kernels", "cpu"):
        with sdpa_kernel(SDPBackend.MATH):
            got = penalty(attention, inputs)
        want = penalty(exact, moved(inputs, where.device, torch.float64))
        assert (got - want).norm() < 0.02 * want.norm()


X = torch.zeros(2, 5, 4, 8)
THD = {"q": X[0], "k": X[0], "v": X[0], "layout": "thd"}


@pytest.mark.parametrize(
    ("changes", "error", "message"),
    [
        ({"q": X[0]}, ValueError, r"q must have shape \[B, S, heads, D\]"),
        ({"k": X[:1]}, ValueError, "k must have shape"),
        ({"v": X[:, :3]}, ValueError, "v must have shape"),
        ({"k": X[:, :, :3], "v": X[:, :, :3]}, ValueError, "must divide the 4"),
        ({"v": X.half()}, TypeError, "one dtype"),
        ({"layout": "bhsd"}, ValueError, "layout must be"),
        ({"window": 3}, TypeError, "pair"),
        ({"window": (-2, 0)}, ValueError, "at least 0"),
        ({"causal": "padding"}, TypeError, "causal must be a bool"),
        ({"scale": 0}, ValueError, "scale must be positive"),
        ({"softcap": 0}, ValueError, "softcap must be positive"),
        ({"dropout": 1}, ValueError, "below 1"),
        ({"mask": torch.zeros(5, 5)}, TypeError, "mask must have a dtype"),
        ({"bias": torch.zeros(2, 5)}, ValueError, "bias must broadcast"),
        ({"sinks": torch.zeros(2)}, ValueError, "sinks must have shape"),
        ({"alibi": torch.ones(4, requires_grad=True)}, ValueError, "no gradient"),
        ({"lengths": torch.tensor([1, 6])}, ValueError, "lengths must be from 0 to 5, got 6"),
        ({"q": X[:, :2], "lengths": torch.tensor([1, 2])}, ValueError, "kv_lengths must be given"),
        ({"cu_seqlens": torch.tensor([0, 5])}, ValueError, "cu_seqlens does not go with"),
        (THD, ValueError, "needs cu_seqlens"),
        (THD | {"cu_seqlens": torch.tensor([0, 3, 2])}, ValueError, "must rise"),
        (THD | {"cu_seqlens": torch.tensor([0, 1, 5]), "max_seqlen": 3}, ValueError, "max_seqlen.*got 4"),
        ({"cache": KVCache(2, 9, 2, 8)}, ValueError, "to fit the cache"),
        ({"cache": KVCache(2, 9, 4, 8), "k": X.clone().requires_grad_()}, ValueError, "no_grad"),
    ],
)
def test_bad_input_names_its_cause(changes, error, message):
    with pytest.raises(error, match=message):
        attention(**{"q": X, "k": X, "v": X} | changes)


@pytest.mark.parametrize("layout", ["bshd", "sbhd"])
@pytest.mark.parametrize("tokens", [None, 7])
def test_packing_and_unpacking(reference_target, layout, tokens):
    x, lengths = reference_target.randn(3, 5, 2).requires_grad_(), reference_target.ints([2, 0, 5])
    turn = (lambda t: t) if layout == "bshd" else (lambda t: t.transpose(0, 1))
    packed, bounds = pack_sequences(turn(x), lengths, tokens, layout=layout)
    assert bounds.tolist() == [0, 2, 2, 7]
    assert_same(packed, torch.cat([x[0, :2], x[2], x.new_zeros(0 if tokens else 8, 2)]))
    padded, found = unpack_sequences(packed, bounds, 5, layout=layout)
    real = (torch.arange(5, device=x.device) < lengths[:, None])[..., None]
    assert_same((turn(padded), found), (x * real, lengths))
    assert_same(torch.autograd.grad(padded.sum(), x)[0], real.expand_as(x).to(BF16))


def test_packing_refuses_to_lose_tokens():
    with pytest.raises(ValueError, match="at most the 3 tokens"):
        pack_sequences(X, torch.tensor([2, 2]), 3)
    with pytest.raises(ValueError, match="max_seqlen.*got 4"):
        unpack_sequences(X[0], torch.tensor([0, 4]), 3)
