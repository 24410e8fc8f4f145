import contextlib

import pytest
import torch
from torch._dynamo.testing import CompileCounterWithBackend

import octavo.torch as ot
from octavo.hopper import tiles
from octavo.torch.ops.blocks import api
from octavo.torch.ops.blocks.api import Norm, Projection, Rotation
from tests.support import BF16, FP16, FP32, assert_near, assert_same, blocks, launches, reference_backend, views
from tests.support.memory import Guards, Meter, bits

pytestmark = pytest.mark.timeout(240)
broad = pytest.mark.broad

# Widths that end inside a block, and tokens that end inside a warpgroup's rows.
PARTS = {
    "qwen": lambda t, n=(2, 70): blocks.attention_input(
        t, n, 136, (3, 1), 64, normed=True, tables=(1, n[1], 64), biases="qkv"
    ),
    "out": lambda t, n=(2, 70): blocks.attention_output(t, n, 136, 200),
    "mlp": lambda t, n=(2, 70): blocks.feed_forward(t, n, 136, 200, added=BF16),
    "norm": lambda t, n=(2, 70): blocks.norm(t, n, 136, added=BF16),
    "heads": lambda t, n=(2, 70): blocks.heads(t, n, (3, 1), 64, tables=(1, n[1], 64)),
}  # fmt: skip
GEMMS = ["qwen", "out", "mlp"]
OTHERS = {
    "llama": lambda t: blocks.attention_input(t, (3, 50), 264, (2, 1), 128, tables=(3, 50, 128)),
    "gemma": lambda t: blocks.attention_input(t, (1, 40), 72, (2, 1), 256, offset=1, normed=True, tables=(40, 256)),
    "partial": lambda t: blocks.attention_input(
        t, (2, 33), 72, (3, 3), 96, FP16, tables=(33, 24), rotary=48, biases="v"
    ),
    "plain": lambda t: blocks.attention_input(t, (1, 1), 8, (5, 2), 8),
    "packed": lambda t: blocks.attention_input(t, (2, 64), 72, (4, 2), 64, normed=True, biases="q", packed=True),
    "packed across tiles": lambda t: blocks.attention_input(t, (2, 9), 72, (2, 1), 64, tables=(9, 64), packed=True),
    "odd attention": lambda t: blocks.attention_input(t, (2, 9), 75, (2, 1), 20, normed=True, tables=(9, 10)),
    "out with bias": lambda t: blocks.attention_output(t, (150,), 328, 72, FP16, biases=["out"]),
    "out alone": lambda t: blocks.attention_output(t, (2, 3, 5), 72, 136, added=False),
    "geglu": lambda t: blocks.feed_forward(t, (150,), 72, 136, FP16, 1, None, "geglu", False, ["gate", "up", "down"]),
    "packed mlp": lambda t: blocks.feed_forward(t, (1, 129), 264, 256, biases=["gate"], packed=True),
    "odd mlp": lambda t: blocks.feed_forward(t, (2, 9), 75, 41, added=BF16, add=False),
    "fp32 mlp": lambda t: blocks.feed_forward(t, (2, 9), 72, 40, FP32, added=FP32),
}  # fmt: skip


def assert_fp8(actual, exact):
    assert_near(actual, exact, 0.09, 0.35)


def assert_rounded(actual, exact, dtype):
    eps = max(torch.finfo(dtype).eps, 1e-5)
    assert_near(actual, exact, eps, 3 * eps)


def autocast(target, on=True):
    return torch.autocast(target.device, BF16) if on else contextlib.nullcontext()


@pytest.mark.parametrize(
    ("tokens", "hidden", "dtype", "offset", "added"),
    [
        ((3, 25), 1024, BF16, 0, BF16),
        ((37,), 136, BF16, 1, None),
        ((19,), 2568, FP16, 0, FP16),
        ((11,), 8192, FP32, 1, BF16),
        ((1, 5), 8200, BF16, 0, BF16),
        ((5,), 16392, BF16, 0, None),
        ((2, 3, 4), 75, FP32, 0, FP32),
    ],
)
def test_the_norm_matches_fp64(target, dirty, tokens, hidden, dtype, offset, added):
    case, mixed = blocks.norm(target, tokens, hidden, dtype, offset, added), added not in (None, dtype)
    with autocast(target, mixed):
        actual = case.step()
        t = case.inputs
        y, stream, copy = api.add_norm(
            t["x"], t.get("residual"), Norm(t["norm"], blocks.EPS, bool(offset)), quantize=True
        )
    assert (y.dtype, stream.dtype) == (added or dtype, dtype)
    assert_rounded(actual, case.exact(), added or dtype)
    expected = ot.quantize(y)
    assert_same([y, bits(copy.data), copy.scales], [actual["output 0"], bits(expected.data), expected.scales])


@pytest.mark.parametrize(
    ("counts", "size", "options"),
    [
        ((9, 2), 128, {"tables": (1, 70, 128)}),
        ((3, 1), 64, {"tables": (2, 70, 32), "rotary": 64, "wide": FP32}),
        ((2, 1), 256, {"tables": (70, 256), "offset": 1}),
        ((1, 1), 256, {"tables": (70, 64)}),
        ((3, 2), 64, {}),
        ((3, 2), 80, {"tables": (70, 32), "normed": False, "dtype": FP16}),
        ((2, 2), 24, {"tables": (70, 12), "dtype": FP32}),
    ],
)
def test_the_heads_match_fp64(target, dirty, counts, size, options):
    case = blocks.heads(target, (2, 70), counts, size, **options)
    assert_rounded(case.step(), case.exact(), options.get("dtype", BF16))


@pytest.mark.parametrize("name", [*GEMMS, *[pytest.param(name, marks=broad) for name in OTHERS]])
def test_a_part_matches_fp64_and_its_interpreted_plan(target, dirty, name):
    case = (PARTS | OTHERS)[name](target)
    actual = case.step()
    # Where no plan serves, v is a view of a packed projection's result.
    viewed = name == "packed across tiles" or (name, target.backend) == ("packed", "triton")
    assert {key for key, value in actual.items() if not value.is_contiguous()} == ({"output 2"} if viewed else set())
    assert_fp8(actual, case.exact())
    if target.backend == "hopper" and "odd" not in name and "fp32" not in name:
        assert_same(case.step(), actual)
        with reference_backend():
            assert_near(actual, case.step(), 0.012, 0.06)


@pytest.mark.parametrize("name", ["qwen", "out"])
def test_joined_weights_are_quantised_as_their_own_layers_are(reference_target, monkeypatch, name):
    case = PARTS[name](reference_target)
    actual = case.step()
    monkeypatch.setattr(api, "fuses", lambda recipe: False)
    # Separate layers round each share of the input's gradient before they add it.
    assert_rounded(actual, case.step(), BF16)


@broad
@pytest.mark.parametrize("tile", [tiles.WIDE, tiles.SQUARE, tiles.NARROW])
def test_every_tile_gives_the_same_bits_inside_its_buffers(hopper_target, monkeypatch, tile):
    for name in GEMMS:
        case = PARTS[name](hopper_target)
        expected = case.step()
        with monkeypatch.context() as patch, Guards(case.inputs) as guards:
            launches.force_tile(patch, tile)
            actual = case.step()
        guards.check()
        assert_same(actual, expected)


@broad
@pytest.mark.parametrize("name", GEMMS)
def test_fp32_weights_under_autocast(target, name):
    case = PARTS[name](target)
    narrow = ("x",) if name != "qwen" else ()
    case = case._replace(inputs={key: x if key in narrow else x.float() for key, x in case.inputs.items()})
    with autocast(target):
        actual = case.step()
    assert actual["output 0"].dtype == (BF16 if name == "qwen" else FP32)
    assert_fp8(actual, case.exact())


@pytest.mark.parametrize("name", GEMMS)
@pytest.mark.parametrize(("recipe", "error"), [(None, 0.012), pytest.param("fp8_row", 0.1, marks=broad)])
def test_other_recipes_match_fp64(target, name, recipe, error):
    case = PARTS[name](target)
    assert not api.fuses(recipe)
    assert_near(case.step(recipe=recipe), case.exact(), error, 4 * error)


@broad
@pytest.mark.parametrize("name", PARTS)
def test_each_gradient_is_the_same_alone_or_left_out(target, name):
    case = PARTS[name](target, (1, 20))
    expected = case.step()
    names = [name for name in expected if name in case.inputs]
    for frozen in [names, *[[other for other in names if other != name] for name in names], *zip(names)]:
        actual = case.step(frozen=frozen)
        assert_same(actual, {key: value for key, value in expected.items() if key not in frozen})


@broad
@pytest.mark.parametrize("name", [*GEMMS, "packed", "packed mlp"])
@pytest.mark.parametrize("frozen", [False, True])
def test_ready_weights_give_the_same_bits(target, name, frozen):
    case = (PARTS | OTHERS)[name](target)
    matrices = [key for key in ("q", "k", "v", "out", "gate", "up", "down") if key in case.inputs]
    # Not every weight need have a copy.
    ready = {key: ot.quantize(case.inputs[key], "fp8_tile", both_axes=not frozen) for key in matrices if key != "k"}
    given, skipped = (ready, [*ready]) if frozen else ({f"{key}_copy": q for key, q in ready.items()}, [])
    expected = case.step(frozen=skipped)
    for key in ready:
        case.inputs[key].fill_(torch.nan)
    assert_same(case.step(lambda t: case.ours(t | given), skipped), expected)


@broad
@pytest.mark.parametrize("name", PARTS)
def test_any_strides_give_the_same_bits(target, name):
    case = PARTS[name](target, (2, 9))
    expected = case.step()

    def heads_first(x):
        return x.transpose(1, 2).contiguous().transpose(1, 2) if x.ndim == 4 else x

    for change in (*[lambda x, i=i: views(x)[i] for i in range(3)], heads_first):
        assert_same(case.step(change=change), expected)


@pytest.mark.parametrize("name", PARTS)
@pytest.mark.parametrize("tokens", [(0, 5), (2, 0)])
def test_no_tokens_give_gradients_of_zero(target, dirty, name, tokens):
    case = PARTS[name](target, tokens)
    actual = case.step()
    assert actual["output 0"].shape[:2] == tokens
    assert all(
        actual[key].shape == x.shape and not actual[key].any() for key, x in case.inputs.items() if key in actual
    )


@broad
@pytest.mark.parametrize("name", PARTS)
def test_an_infinity_spoils_its_own_token_and_no_other(target, name):
    case = PARTS[name](target, (1, 20))
    case.inputs["q" if name == "heads" else "x"][0, 7, ..., 3] = torch.inf
    finite = case.step()["output 0"].isfinite().flatten(2)
    assert finite[0].all(1).tolist() == finite[0].any(1).tolist() == [token != 7 for token in range(20)]


@pytest.mark.parametrize("name", ["out", "mlp"])
def test_the_stream_can_be_changed_in_place(target, name):
    case = PARTS[name](target, (1, 9))
    assert_same(case.step(lambda t: (case.ours(t)[0].mul_(2),)), case.step(lambda t: (case.ours(t)[0] * 2,)))


def test_an_unused_stream_has_a_gradient_of_zero(target):
    case = PARTS["norm"](target, (1, 9))
    exact = case._replace(plain=lambda t: case.plain(t)[:1]).exact()
    assert_rounded(case.step(lambda t: case.ours(t)[:1]), exact, BF16)


@pytest.mark.parametrize(
    ("make", "kept", "kernels"),
    [
        (lambda t: blocks.attention_input(t, (2, 64), 256, (2, 1), 128, tables=(64, 128)), 4, 4 + 7),
        (lambda t: blocks.attention_input(t, (2, 64), 256, (2, 1), 128, normed=True), 4 + 2 * 384, 4 + 10),
        (lambda t: blocks.attention_output(t, (2, 64), 256, 128), 0, 3 + 5),
        (lambda t: blocks.feed_forward(t, (2, 64), 256, 384), 4 + 768 + 4 * 6, 5 + 12),
    ],
    ids=["llama", "qwen", "out", "mlp"],
)
def test_what_a_part_keeps_for_each_token_and_how_often_it_launches(monkeypatch, make, kept, kernels):
    target, seen = launches.pretend(monkeypatch, "hopper"), []
    case = make(target)
    leaves = {key: x.requires_grad_(key not in ("cos", "sin")) for key, x in case.inputs.items()}
    with Meter() as meter:
        outputs = case.ours(leaves)
    assert meter.held("cpu") - sum(y.nbytes for y in outputs[:3]) == 128 * kept
    assert len({y.grad_fn for y in outputs}) == 1
    assert {type(node).__name__ for node, _ in outputs[0].grad_fn.next_functions if node} == {"AccumulateGrad"}
    launches.watch(monkeypatch, target, seen.append)
    case.step()
    assert len(seen) == kernels


@pytest.mark.parametrize("name", PARTS)
def test_new_batches_and_lengths_need_few_programs(monkeypatch, name):
    target, traced = launches.pretend(monkeypatch, "hopper"), launches.traces(monkeypatch)
    for tokens in ((2, 70), (3, 50), (1, 150), (5, 33), (2, 99)):
        PARTS[name](target, tokens).step()
    assert len(traced) == 2


@pytest.mark.slow
@pytest.mark.parametrize("name", PARTS)
def test_a_part_compiles_whole(target, fresh_compiler, name):
    counter, cases = CompileCounterWithBackend("aot_eager"), [PARTS[name](target, (2, n)) for n in (70, 90, 101)]
    compiled = torch.compile(cases[0].ours, fullgraph=True, backend=counter)
    for case in cases:
        assert_same(case.step(compiled), case.step())
    assert counter.frame_count == 2


@pytest.mark.slow
def test_inductor_changes_no_bit(target, fresh_compiler):
    first, second = PARTS["qwen"](target), PARTS["mlp"](target)

    def both(t):
        *heads, stream = first.ours(t)
        return *heads, *second.ours(t | {"residual": stream, "x": t["added"]})

    inputs = second.inputs | first.inputs | {"added": second.inputs["x"]}
    case = blocks.Case(both, None, {key: x for key, x in inputs.items() if key != "residual"})
    # On Triton the projections are separate layers, so PyTorch adds their gradients. Inductor would skip a rounding.
    options = {"emulate_precision_casts": target.backend == "triton"}
    assert_same(case.step(torch.compile(both, fullgraph=True, dynamic=True, options=options)), case.step())


@pytest.mark.slow
def test_the_heads_on_tritons_norm(triton_target):
    case = blocks.heads(triton_target, (2, 3), (2, 1), 16, tables=(3, 8))
    assert_rounded(case.step(), case.exact(), BF16)


def test_a_second_derivative_names_the_way_out(reference_target):
    case = PARTS["mlp"](reference_target, (1, 3))
    x = case.inputs["x"].requires_grad_()
    (dx,) = torch.autograd.grad(case.ours(case.inputs)[0].square().sum(), x, create_graph=True)
    with pytest.raises(RuntimeError, match="blocks=False"):
        dx.sum().backward()


def test_bad_arguments_are_named():
    x, norm, table = torch.ones(2, 3, 8), Norm(torch.ones(8), 1e-5), torch.ones(3, 4)
    square, tall = Projection(torch.ones(8, 8)), Projection(torch.ones(12, 8))

    def attention(layers=(square,) * 3, size=4, **options):
        return api.attention_input(x, norm, layers, size, **options)

    for message, call in {
        "the norm's weight must have shape": lambda: api.rms_norm(x[..., :4], norm),
        "residual must have shape": lambda: api.attention_output(x, tall, x),
        "whole heads of 3": lambda: attention(size=3),
        "as many in k as in v": lambda: attention((square, square, tall)),
        "or one with kv_heads": lambda: attention([tall]),
        "kv_heads must be the 2 heads": lambda: attention(kv_heads=1),
        "a head's norm must have shape": lambda: attention(head_norms=(norm, norm)),
        "cos must have shape": lambda: attention(rotation=Rotation(table[:2], table[:2])),
        "RoPE must turn": lambda: attention(rotation=Rotation(table, table, 8)),
        "detach them": lambda: attention(rotation=Rotation(table, table.clone().requires_grad_())),
        "equally many outputs": lambda: api.feed_forward(x, None, norm, [square, tall, square]),
        "the stream's 8 outputs": lambda: api.feed_forward(x, None, norm, [square, square, tall]),
        "a gated one": lambda: api.feed_forward(x, None, norm, [square] * 3, activation="gelu"),
    }.items():
        with pytest.raises(ValueError, match=message):
            call()
