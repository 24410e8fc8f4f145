import copy
import pickle
import warnings

import pytest
import torch
from torch import nn

import octavo.torch as ot


class Tagged(nn.Linear):
    tag = "kept"


class Doubled(nn.Linear):
    def forward(self, x):
        return 2 * super().forward(x)


def model():
    def block():
        return nn.ModuleDict(
            {"output": nn.Linear(8, 8), "gate": nn.Linear(8, 2), "experts": nn.Sequential(Tagged(8, 8))}
        )

    parts = {"embed": nn.Embedding(16, 8), "blocks": nn.ModuleList([block(), block()]), "out": nn.Linear(8, 16)}
    parts["out"].weight = parts["embed"].weight
    return nn.ModuleDict(parts)


def converted(model):
    return [name for name, module in model.named_modules() if isinstance(module, ot.Linear)]


@pytest.fixture
def gpu(monkeypatch):
    """Sets the capability of the GPU that the plan sees, or hides it."""

    def choose(capability):
        monkeypatch.setattr(torch.cuda, "is_available", lambda: capability is not None)
        monkeypatch.setattr(torch.cuda, "get_device_capability", lambda device: capability)

    return choose


def everything(name, module):
    return True


def test_routers_and_the_head_are_left_and_the_report_says_why(gpu):
    gpu(None)
    net, report = model(), []
    plan = ot.conversion_plan(net)
    assert not converted(net)
    assert ot.convert(net, report=report.append) is net
    assert converted(net) == [f"blocks.{i}.{name}" for i in range(2) for name in ("output", "experts.0")]
    assert report == plan
    assert str(report[1]) == "blocks.0.gate: left alone, it is a router"
    assert report[-1] == ("out", False, "it is the output head")


def test_a_router_or_head_is_known_inside_a_wrapper(gpu):
    def wrapped(name):
        return nn.ModuleDict({name: nn.Linear(8, 8)})

    gpu(None)
    block = nn.ModuleDict({"gate": wrapped("wg"), "experts": wrapped("gate")})
    net = nn.ModuleDict({"mlp": block, "lm_head": wrapped("base_layer")})
    net["score"] = nn.ModuleDict({"modules_to_save": wrapped("default")})
    assert converted(ot.convert(net)) == ["mlp.experts.gate"]


def test_parameters_ties_hooks_optimisers_and_keys_survive():
    net, calls = model(), []
    parameters, keys, layer = list(net.parameters()), list(net.state_dict()), net.blocks[0].output
    optimizer = torch.optim.SGD(parameters, lr=1)
    layer.register_forward_hook(lambda *_: calls.append(1))
    ot.convert(net, filter=everything)
    assert list(map(id, net.parameters())) == list(map(id, parameters))
    assert list(net.state_dict()) == keys
    assert net.out.weight is net.embed.weight
    x, before = torch.randn(3, 8), layer.weight.detach().clone()
    y = net.blocks[0].output(x)
    assert torch.equal(y, ot.linear(x, layer.weight, layer.bias))
    y.sum().backward()
    optimizer.step()
    assert calls == [1]
    assert not torch.equal(layer.weight, before)


def test_a_subclass_keeps_its_class_through_copies():
    layer, x = ot.convert(Tagged(8, 4), "mxfp8", everything), torch.randn(3, 8)
    for each in (layer, copy.deepcopy(layer), pickle.loads(pickle.dumps(layer))):
        assert isinstance(each, Tagged)
        assert torch.equal(each(x), ot.linear(x, layer.weight, layer.bias, recipe="mxfp8"))


def test_no_filter_takes_what_cannot_be_converted():
    patched, taken = nn.Linear(8, 8), nn.Linear(8, 8)
    patched.forward, taken.recipe = lambda x: x, "soup"
    normed = nn.utils.parametrizations.weight_norm(nn.Linear(8, 8))
    net = nn.ModuleList(
        [Doubled(8, 8), patched, taken, normed, nn.Linear(8, 8).double(), nn.LazyLinear(8), nn.MultiheadAttention(8, 2)]
    )
    with pytest.warns(UserWarning, match="changed nothing.*forward of its own"):
        ot.convert(net, filter=everything)
    assert not converted(net)


@pytest.mark.parametrize(("capability", "want"), [((9, 0), ["0"]), ((8, 0), []), (None, ["0", "1", "2"])])
def test_layers_that_cannot_gain_are_left(gpu, capability, want):
    gpu(capability)
    net = nn.ModuleList(nn.Linear(*shape, device="meta") for shape in ((2048, 4096), (2048, 512), (1024, 1024)))
    assert converted(ot.convert(net, report=lambda _: None)) == want


def test_the_report_says_that_a_refused_layer_is_still_quantised():
    model = ot.convert(nn.Sequential(nn.Linear(8, 8), nn.Linear(8, 8)), filter=lambda *_: True)
    model[1].recipe = None
    assert ["stays quantised" in each.reason for each in ot.conversion_plan(model, lambda *_: False)] == [True, False]


def test_converting_again_changes_the_recipe_and_its_state():
    layer = ot.convert(nn.Linear(8, 8), "fp8_delayed", everything)
    assert "scaling.factors" in layer.state_dict()
    assert list(ot.convert(layer, "fp8_row", everything).state_dict()) == ["weight", "bias"]
    assert layer.recipe == "fp8_row"


def test_bad_arguments_and_a_failing_filter_change_nothing():
    net = model()
    with pytest.raises(ValueError, match="recipe"):
        ot.convert(net, "fp9")
    with pytest.raises(TypeError, match="filter"):
        ot.convert(net, filter=["out"])
    with pytest.raises(ZeroDivisionError):
        ot.convert(net, filter=lambda name, _: 1 / (name != "out"))
    assert not converted(net)


def test_a_layer_that_is_patched_later_says_so_and_a_wrapper_is_no_patch():
    layer, x = ot.convert(nn.Linear(8, 8), filter=everything), torch.randn(3, 8)
    inner, want = layer.forward, layer(x)
    layer.forward = lambda x: inner(x)
    with warnings.catch_warnings(action="error"):
        assert torch.equal(layer(x), want)
    assert ot.conversion_plan(layer, everything)[0].converted
    vars(layer)["forward"] = nn.Linear.forward.__get__(layer)
    with pytest.warns(UserWarning, match="Linear.forward has replaced the forward .* recipe='fp8_block'"):
        layer(x)
    assert ot.conversion_plan(layer, everything) == [("", False, "its forward was replaced, so it follows no recipe")]


def test_an_encoder_layer_is_quantised_in_evaluation_too():
    layer = ot.convert(nn.TransformerEncoderLayer(16, 2, 32, batch_first=True).eval(), "mxfp4", everything)
    want = layer(x := torch.randn(2, 260, 16))
    with torch.no_grad():
        torch.testing.assert_close(layer(x), want)


@pytest.mark.slow
def test_a_converted_layer_compiles_whole():
    layer, x = ot.convert(nn.Sequential(nn.Linear(8, 8)), filter=everything), torch.randn(3, 8)
    assert torch.equal(torch.compile(layer, fullgraph=True, backend="eager")(x), layer(x))
