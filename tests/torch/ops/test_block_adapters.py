"""LoRA inside a decoder block's parts."""

import pytest
import torch

import octavo.torch as ot
from octavo.hopper import tiles
from octavo.torch.ops.blocks import api
from octavo.torch.ops.blocks.api import Adapter, Projection
from octavo.torch.ops.quantize.stochastic import noise
from tests.support import BF16, FP16, FP32, assert_near, assert_same, blocks, launches, reference_backend, views
from tests.support.blocks import adapted
from tests.support.memory import Guards, Meter

pytestmark = pytest.mark.timeout(240)
broad = pytest.mark.broad

MATRICES = "q", "k", "v", "out", "gate", "up", "down"
PARTS = {
    "qwen": lambda t, n=(2, 70): adapted(
        t, blocks.attention_input(t, n, 256, (4, 2), 64, normed=True, tables=(1, n[1], 64), biases="qkv"), q=[8], v=[4]
    ),
    "out": lambda t, n=(2, 70): adapted(t, blocks.attention_output(t, n, 128, 256), FP32, out=[16]),
    "mlp": lambda t, n=(2, 70): adapted(t, blocks.feed_forward(t, n, 128, 256), gate=[16], up=[3], down=[8]),
}
OTHERS = {
    "several": lambda t: adapted(t, blocks.attention_input(t, (1, 40), 128, (1, 1), 128), q=[64, 5], k=[70], v=[1, 8]),
    "packed": lambda t: adapted(t, blocks.attention_input(t, (1, 40), 128, (2, 1), 128, packed=True), q=[8]),
    "packed mlp": lambda t: adapted(t, blocks.feed_forward(t, (1, 40), 128, 256, packed=True), gate=[8]),
    "geglu": lambda t: adapted(
        t, blocks.feed_forward(t, (50,), 256, 128, FP16, 1, FP16, "geglu", False, ["gate", "down"]), FP16, up=[136]
    ),
    "no whole blocks": lambda t: adapted(t, blocks.feed_forward(t, (1, 9), 72, 128), FP32, gate=[8], down=[8]),
}


@pytest.mark.parametrize("name", [*PARTS, *[pytest.param(name, marks=broad) for name in OTHERS]])
def test_a_part_matches_fp64_and_its_interpreted_plan(target, dirty, name):
    case = (PARTS | OTHERS)[name](target)
    actual = case.step()
    assert_near(actual, case.exact(), 0.12, 0.45)
    assert all(actual[key].dtype == x.dtype for key, x in case.inputs.items() if key in actual)
    if target.backend == "hopper":
        with reference_backend():
            assert_near(actual, case.step(), 0.02, 0.1)


@pytest.mark.parametrize("name", PARTS)
def test_with_no_recipe_a_part_matches_fp64(reference_target, name):
    case = PARTS[name](reference_target)
    assert_near(case.step(recipe=None), case.exact(), 0.015, 0.06)


@broad
@pytest.mark.parametrize("name", PARTS)
def test_a_new_adapter_changes_no_bit_and_a_faint_one_is_not_lost(target, name):
    case = PARTS[name](target, (1, 20))
    ups, downs = ([key for key in case.inputs if key.endswith(end)] for end in ("_b0", "_a0"))
    bare = case._replace(inputs={key: x for key, x in case.inputs.items() if key not in ups + downs}).step()
    new = case._replace(inputs=case.inputs | {key: 0 * case.inputs[key] for key in ups}).step()
    assert all(torch.equal(new[key], x) for key, x in bare.items())
    assert all(new[key].any() for key in ups) and not any(new[key].any() for key in downs)
    faint = case._replace(inputs=case.inputs | {key: 2**-30 * case.inputs[key] for key in ups})
    actual, exact = faint.step(), faint.exact()
    assert_near({key: actual[key] for key in downs}, {key: exact[key] for key in downs}, 0.12, 0.45)


@broad
@pytest.mark.parametrize("name", PARTS)
def test_each_gradient_is_the_same_alone_or_with_frozen_weights(target, name):
    case = PARTS[name](target, (1, 20))
    expected = case.step()
    names = [key for key in expected if key in case.inputs]
    alone = [[other for other in names if other != key] for key in names if key[-2:] in ("x", "a0", "b0")]
    for frozen in (names, MATRICES, *alone):
        assert_same(case.step(frozen=frozen), {key: x for key, x in expected.items() if key not in frozen})


@broad
@pytest.mark.parametrize("name", [*PARTS, "packed mlp"])
def test_packed_weights_give_the_same_bits(target, name):
    case = (PARTS | OTHERS)[name](target)
    ready = {key: ot.quantize(x, "fp8_tile") for key, x in case.inputs.items() if key in MATRICES}
    assert_same(case.step(lambda t: case.ours(t | ready), MATRICES), case.step(frozen=MATRICES))


@broad
@pytest.mark.parametrize("name", PARTS)
def test_any_strides_and_tile_give_the_same_bits_inside_the_buffers(hopper_target, monkeypatch, name):
    case = PARTS[name](hopper_target, (2, 9))
    expected = case.step(frozen=MATRICES)
    for index, tile in enumerate((tiles.WIDE, tiles.SQUARE)):
        with monkeypatch.context() as patch, Guards(case.inputs) as guards:
            launches.force_tile(patch, tile)
            actual = case.step(frozen=MATRICES, change=lambda x, index=index: views(x)[index])
        guards.check()
        assert_same(actual, expected)


@pytest.mark.parametrize(
    ("name", "kept"), [("qwen", 4 + 2 * 384 + 4 * 16), ("out", 4 * 16), ("mlp", 4 + 512 + 4 * 4 + 4 * 48)]
)
def test_a_part_is_one_node_that_keeps_only_the_ranks_more(monkeypatch, name, kept):
    case = PARTS[name](launches.pretend(monkeypatch, "hopper"), (2, 64))
    leaves = {key: x.requires_grad_(key not in ("cos", "sin", *MATRICES)) for key, x in case.inputs.items()}
    with Meter() as meter:
        outputs = case.ours(leaves)
    assert meter.held("cpu") - sum(y.nbytes for y in outputs[:3]) == 128 * kept
    assert {type(node).__name__ for node, _ in outputs[0].grad_fn.next_functions if node} == {"AccumulateGrad"}


DROPOUT = {
    "qwen": {"q": 0.25, "v": 0.5},
    "out": {"out": 0.1},
    "mlp": {"gate": 0.3, "up": 0.0, "down": 0.4},
    "several": {"q": 0.5, "k": 1.0, "v": 0.2},
    "geglu": {"up": 0.2},
}


def dropping(case, name):
    """Return a case with dropout, whose plain code draws the same masks."""
    rates = {f"{key}_dropout": p for key, p in DROPOUT[name].items()}

    def ours(t):
        torch.manual_seed(3)
        return case.ours(t | rates)

    def plain(t):
        torch.manual_seed(3)
        seeds = iter(torch.randint(2**62, (sum(key[-2:-1] == "a" for key in t),), device=t["x"].device))

        def masked(x, _, p):
            tokens, channels = (torch.arange(size, device=x.device) for size in (x[..., 0].numel(), x.shape[-1]))
            uniform = noise(next(seeds), tokens[:, None], channels).double() / 2**32 % 1
            return x * (uniform >= p).view(x.shape) / max(1 - p, 1e-9)

        return case.plain(t | rates | {"masked": masked})

    return blocks.Case(ours, plain, case.inputs)


@pytest.mark.parametrize("name", ["mlp", *[pytest.param(name, marks=broad) for name in DROPOUT if name != "mlp"]])
def test_with_dropout_a_part_matches_fp64_under_the_same_masks(target, dirty, name):
    if target.backend == "triton":
        pytest.skip("PyTorch draws its masks")
    case = dropping((PARTS | OTHERS)[name](target), name)
    with Guards(case.inputs) as guards:
        actual = case.step()
    guards.check()
    assert_near(actual, case.exact(), 0.12, 0.45)
    if target.backend == "hopper":
        with reference_backend():
            assert_near(actual, case.step(), 0.02, 0.1)
    names = [key for key in case.inputs if key in actual]
    for frozen in (MATRICES, names[:-2], [key for key in names if not key.startswith(("up_b", "q_b", "out_b"))]):
        assert_same(case.step(frozen=frozen), {key: x for key, x in actual.items() if key not in frozen})


def test_dropout_keeps_its_share_anew_for_each_call_token_and_channel(target):
    """With A and B the identity and no weight, the result is the mask."""
    eye, x = torch.eye(128, dtype=BF16, device=target.device), torch.ones(256, 128, dtype=BF16, device=target.device)
    layer = Projection(0 * eye, adapters=[Adapter(eye, eye, 0.75, 0.25)])
    first, second = (api.attention_output(x, layer).float() for _ in range(2))
    assert first.unique().tolist() == [0, 1] and abs(first.mean() - 0.75) < 0.01
    for other in (second, first.roll(1, 0), first.roll(1, 1)):
        assert abs((first * other).mean() - 0.75**2) < 0.015


def test_an_adapter_of_another_shape_is_named():
    x, weight = torch.ones(2, 8), torch.ones(4, 8)
    for name, shapes in (("down", ((2, 4), (4, 2))), ("up", ((2, 8), (4, 3)))):
        with pytest.raises(ValueError, match=f"an adapter's {name} must have shape"):
            api.attention_output(x, Projection(weight, adapters=[Adapter(*map(torch.ones, shapes), 1.0)]))


@pytest.mark.gpu
@pytest.mark.parametrize("name", PARTS)
@pytest.mark.parametrize("dropout", [False, True])
def test_a_real_size(gpu_target, name, dropout):
    if dropout and gpu_target.backend == "triton":
        pytest.skip("PyTorch draws its masks")
    t, tokens = gpu_target, (2, 1000)
    case, names = {
        "qwen": (blocks.attention_input(t, tokens, 2048, (16, 8), 128, tables=(1000, 128)), "qkv"),
        "out": (blocks.attention_output(t, tokens, 2048, 4096), ["out"]),
        "mlp": (blocks.feed_forward(t, tokens, 2048, 6144), ["gate", "up", "down"]),
    }[name]
    case = adapted(t, case, BF16, **{each: [16] for each in names})
    case = dropping(case, name) if dropout else case
    actual = case.step(frozen=MATRICES)
    assert_near(actual, {key: x for key, x in case.exact().items() if key in actual}, 0.12, 0.45)
    assert_same(case.step(frozen=MATRICES), actual)
