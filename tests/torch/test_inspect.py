import copy
import json
import math

import pytest
import torch
from torch import nn

import octavo
import octavo.torch as ot
from octavo.torch.inspection import Measurement, Report, inspect
from tests.support import assert_same, step


def error(actual, exact):
    return ((actual - exact).norm() / exact.norm()).item()


def errors(function, inputs, dy, recipe):
    got, exact = (step(function, inputs | {"recipe": each}, dy) for each in (recipe, None))
    return {name: error(got[key], exact[key]) for name, key in (("y", "y"), ("dx", "x"), ("dw", "weight"))}


def test_errors_are_each_layers_own_on_the_real_gradient():
    model = nn.Sequential(nn.Linear(48, 40), nn.ReLU(inplace=True), nn.Linear(40, 24)).requires_grad_(False)
    x, weights = torch.randn(3, 7, 48), torch.randn(3, 7, 24)
    report = inspect(model, x, ["fp8_block", "mxfp4", None], loss=lambda y: (y * weights).sum())
    hidden = model[:2](x)
    layers = {"0": (x, weights @ model[2].weight * (hidden > 0)), "2": (hidden, weights)}
    assert [(row.layer, row.recipe) for row in report.rows] == [
        (n, r) for n in "02" for r in ("fp8_block", "mxfp4", "none")
    ]
    for row in report.rows:
        (x, dy), weight = layers[row.layer], model.get_submodule(row.layer).weight
        wanted = errors(ot.linear, {"x": x, "weight": weight}, dy, None if row.recipe == "none" else row.recipe)
        assert row.error == pytest.approx(wanted, rel=1e-3, abs=1e-6)


def test_shares_count_what_underflows_and_saturates():
    layer, x = nn.Linear(64, 32, bias=False), torch.ones(32, 64)
    nn.init.ones_(layer.weight)
    x[:, :8], x[:, 8:16], x[:, 32:34] = 0, 2.0**-24, 1.9375
    recipes = {"tensor": "fp8_tensor", "up": "mxfp8", "floor": octavo.Recipe.named("mxfp8").replace(scale="e8m0_floor")}
    rows = inspect(layer, x, recipes, loss=torch.sum).rows
    assert [row.underflow for row in rows] == [{"x": 8 / 56, "weight": 0, "dy": 0}] * 3
    assert [row.saturation["x"] for row in rows] == [0, 0, 2 / 56]


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_experts_under_every_recipe_and_the_model_is_left_as_it_was(device):
    model = ot.TransformerLayer(32, 16, 2, num_experts=3, top_k=2, recipe="fp8_delayed", device=device)
    x = torch.randn(2, 9, 32, device=device)
    model(x).sum().backward()
    model.zero_grad()
    other, seed = copy.deepcopy(model), torch.get_rng_state()
    with torch.no_grad(), torch.autocast(device, torch.bfloat16):
        report = inspect(
            model, (x,), list(octavo.recipes.RECIPES), filter=lambda name, _: "attention" not in name, progress=False
        )
    assert {row.layer for row in report.rows} == {"moe.experts.gate_up_proj", "moe.experts.down_proj"}
    for row in report.rows:
        least, most = (0.05, 0.4) if "fp4" in row.recipe else (0.01, 0.1)
        assert [least < row.error[name] < most for name in ("y", "dx", "dw")] == [True] * 3, row
    assert model.training
    assert all(p.grad is None for p in model.parameters())
    assert_same([model.state_dict(), model(x), torch.get_rng_state()], [other.state_dict(), other(x), seed])


def test_a_transformers_model_gives_its_own_loss():
    transformers = pytest.importorskip("transformers")
    sizes = {"hidden_size": 32, "intermediate_size": 16, "num_attention_heads": 2, "num_key_value_heads": 2}
    config = transformers.MixtralConfig(vocab_size=40, num_hidden_layers=1, num_local_experts=3, **sizes)
    model, ids = transformers.MixtralForCausalLM(config), torch.randint(40, (2, 9))
    batch = {"input_ids": ids, "labels": ids}
    report = inspect(model, batch, "fp8_block")
    assert report == inspect(model, batch, "fp8_block", loss=lambda output: output.loss)
    assert [row.layer.split(".")[-1] for row in report.rows[4:]] == ["gate_up_proj", "down_proj", "lm_head"]
    assert all(0.01 < value < 0.1 for row in report.rows for value in row.error.values())


def test_layers_that_are_unused_or_get_no_gradient():
    class Model(nn.ModuleDict):
        def forward(self, x):
            return self["live"](self["detached"](x).detach())

    model = Model({name: nn.Linear(8, 8) for name in ("live", "detached", "unused")})
    report = inspect(model, torch.randn(4, 8), "fp8_row")
    assert [list(row.error) for row in report.rows] == [["y", "dx", "dw"], ["y"]]
    assert "skipped unused: the batch never calls it" in str(report)
    with pytest.raises(ValueError, match="never calls it"):
        inspect(model, torch.randn(4, 8), filter=lambda name, _: name == "unused")
    with pytest.raises(ValueError, match="one element"):
        inspect(model, torch.randn(4, 8), loss=abs)
    assert not any(layer._forward_hooks for layer in model.values())


def test_convolutions_are_not_taken_for_experts():
    shapes = {"conv1d.weight": (8192, 1, 4), "conv1.weight": (384, 80, 3), "experts": (2, 8, 8)}
    report = ot.inspect_weights({name: torch.randn(shape) for name, shape in shapes.items()}, "fp8_row")
    assert [row.layer for row in report.rows] == ["experts"]
    assert "convolution" in report.skipped["conv1d.weight"]


def test_a_failed_plot_leaves_the_old_file(tmp_path):
    report, path = Report([Measurement("a", "b", {"y": 0.5}, {}, {})]), tmp_path / "plot.unknown"
    path.write_text("old")
    with pytest.raises(ValueError, match="'unknown' is not supported"):
        report.plot(path)
    with pytest.raises(ValueError, match="TeX would read"):
        report.plot(tmp_path / "plot.PGF")
    assert [each.read_text() for each in tmp_path.iterdir()] == ["old"]


def test_names_stay_text_and_nan_is_the_worst(tmp_path):
    names = ["[red]a[/b]", r"$\frac{$", "\x1b[2Jb"]
    shares = {"x": 0.0, "dy": 0.25}
    report = Report(
        [Measurement(n, "_[b]", {"y": e}, shares, {}) for n, e in zip(names, (0.5, math.nan, 0.1), strict=True)]
    )
    assert [row.layer for row in report.worst("_[b]", 2)] == [names[1], names[0]]
    assert all(text in str(report) for text in (*names[:2], r"\x1b[2Jb", "_[b]", "50.00%", "NaN", "dy 25.00%"))
    report.plot(tmp_path / "plot.svg")
    assert all(text in (tmp_path / "plot.svg").read_text() for text in (names[1], "_[b]"))
    report.write_json(tmp_path / "report.json")
    rows = json.loads((tmp_path / "report.json").read_text())["rows"]
    assert rows[1] == {"layer": names[1], "recipe": "_[b]", "error": {"y": None}, "underflow": shares, "saturation": {}}
