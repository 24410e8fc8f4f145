from functools import partial

import pytest
import torch

import octavo.torch as ot
from octavo import Recipe
from octavo.activations import ACTIVATIONS, Activation
from tests.support import FP32, Target, assert_near, assert_same, moved, oracle, reference_backend, step
from tests.support.fused_ops import plain_activation
from tests.support.layers import mlp_inputs, moe_inputs

CPU = Target("reference", "cpu")
# Its limit is low enough to clamp a third of the values.
TIGHT = {"limit": 1.0, "alpha": 2.5, "offset": 0.5}
AS_EXACT = (0.09, 0.3)


def draw(target, name="swiglu", **options):
    inputs, dy = moe_inputs(target, 40, 72, 40, 2, 2, **options)
    if not Activation.named(name).gated:
        inputs |= {key: inputs[key][:, :40] for key in ("gate_up", "gate_up_bias")}
    return inputs, dy


def exact(inputs, dy, name, **options):
    function = partial(oracle.moe, activation=partial(plain_activation, name=name, **options))
    return step(function, moved(inputs, "cpu", torch.float64), dy.cpu())


def interleave(tensors):
    def shuffled(t):
        return torch.stack(t.chunk(2, 1), 2).flatten(1, 2)

    return {name: shuffled(t) if name.startswith("gate_up") else t for name, t in tensors.items()}


@pytest.mark.parametrize("name", ACTIVATIONS)
def test_every_name(name):
    inputs, dy = draw(CPU, name, dtype=FP32)
    wanted = exact(inputs, dy, name)
    assert_near(step(partial(ot.moe, activation=name, recipe=None), inputs, dy), wanted, 1e-5, 1e-4)
    with torch.no_grad():
        assert_near({"y": ot.moe(**inputs, activation=name)}, {"y": wanted["y"]}, *AS_EXACT)


@pytest.mark.parametrize(("name", "options"), [("geglu", {}), ("clamped_swiglu", TIGHT)])
@pytest.mark.parametrize("recipe", ["fp8_block", None])
def test_fused_gates(target, dirty, name, options, recipe):
    (inputs, dy), form = draw(target), Activation(**options) if options else name
    function = partial(ot.moe, activation=form, recipe=recipe)
    got = step(function, inputs, dy)
    with reference_backend():
        assert_near(got, step(function, moved(inputs, "cpu"), dy.cpu()), 0.025, 0.2)
    # A value that rounding moves across the limit gains or loses its whole gradient.
    bounds = (0.25, 0.8) if options and recipe else (0.09, 0.5)
    assert_near(got, exact(inputs, dy, name, **options), *bounds)


def test_interleaved_gives_the_bits_of_halves(target, dirty):
    (inputs, dy), function = draw(target), partial(ot.moe, activation="clamped_swiglu")
    wanted = interleave(step(function, inputs, dy))
    assert_same(step(partial(function, interleaved=True), interleave(inputs), dy), wanted)


@pytest.mark.parametrize("name", ["swiglu", "reglu"])
@pytest.mark.parametrize("recipe", [None, "fp8_row", Recipe(batch_invariant=True)], ids=["none", "row", "invariant"])
def test_interleaved_unfused(name, recipe):
    inputs, dy = mlp_inputs(CPU, [9, 0, 20], 32, hidden=24, width=16, dtype=FP32)
    function = partial(ot.grouped_mlp, activation=name, recipe=recipe)
    got = step(partial(function, interleaved=True), interleave(inputs), dy)
    assert_near(got, interleave(step(function, inputs, dy)), 1e-3, 1e-2)


@pytest.mark.parametrize("name", ["swiglu", "reglu"])
def test_ready_copies_of_interleaved_weights(name):
    inputs, dy = draw(CPU)
    function, mixed = partial(ot.moe, activation=name, interleaved=True), interleave(inputs)
    for source in (mixed["gate_up"], inputs["gate_up"].unflatten(1, (2, -1))):
        got = step(partial(function, quantized_gate_up=ot.quantize(source, "fp8_tile")), mixed, dy)
        assert_near(got, step(function, mixed, dy), *AS_EXACT)


@pytest.mark.parametrize(
    "options",
    [
        {"activation": "srelu"},
        {"activation": "geglu", "interleaved": True},
        {"activation": "geglu", "interleaved": True, "main_grad": True},
    ],
    ids=str,
)
def test_experts(options):
    experts, (inputs, dy) = ot.Experts(2, 72, 40, True, **options), draw(CPU, dtype=FP32)
    weight, routed = experts.gate_up_proj, {name: inputs[name] for name in ("x", "expert_ids", "expert_weights")}

    def run():
        for each in (weight, experts.down_proj):
            each.grad, each.main_grad = None, torch.zeros_like(each)
        y = experts(**routed)
        y.backward(dy)
        return {"y": y, "gate_up": weight.main_grad if experts.main_grad else weight.grad}

    got = run()
    with ot.cached_weights(experts):
        assert_same(run(), got)
    given = routed | {name.replace("_proj", ""): p.detach() for name, p in experts.named_parameters()}
    wanted = exact(given, dy, experts.activation, interleaved=experts.interleaved)
    assert_near(got, {name: wanted[name] for name in got}, *AS_EXACT)


def test_interleaved_compiles(fresh_compiler):
    (inputs, dy), function = draw(CPU), partial(ot.moe, activation="clamped_swiglu", interleaved=True)
    compiled = torch.compile(function, fullgraph=True, backend="aot_eager")
    assert_same(step(compiled, inputs, dy), step(function, inputs, dy))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"activation": "relu"}, r"gate_up must have shape \[2, 40, 72\]"),
        ({"activation": "relu", "interleaved": True}, "interleaved needs"),
        ({"activation": torch.nn.GLU(), "interleaved": True}, "interleaved needs"),
    ],
)
def test_bad_arguments(options, message):
    with pytest.raises(ValueError, match=message):
        ot.moe(**draw(CPU)[0], **options)


@pytest.mark.parametrize("invariant", [False, True])
@pytest.mark.parametrize("name", ["fp8_block", "mxfp8"])
def test_a_value_at_the_limit_keeps_its_gradient(target, name, invariant):
    # h is the bias: gates at the limit and past it, then ups at the lower limit and past it.
    bias = torch.tensor([[7.0, 8.0, -7.0, -8.0]], device=target.device)
    x, gate_up, down = bias.new_zeros(1, 8), bias.new_zeros(1, 4, 8), bias.new_ones(1, 8, 2)
    recipe = Recipe.named(name).replace(batch_invariant=invariant)
    options = {"activation": "clamped_swiglu", "gate_up_bias": bias.requires_grad_(), "recipe": recipe}
    ot.grouped_mlp(x, target.ints([1]), gate_up, down, **options).sum().backward()
    torch.testing.assert_close(bias.grad.cpu(), torch.tensor([[-48.0, 0.0, 56.0, 0.0]]), rtol=1e-3, atol=0)
