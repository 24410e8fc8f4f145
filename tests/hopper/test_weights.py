"""A grouped GEMM that quantises its own weights gives the bits of one that follows a pass."""

import functools

import pytest
import torch

import octavo.torch as ot
from octavo.hopper import weights
from tests.support import launches, step
from tests.torch.ops.test_moe_adapters import adapted_inputs, layer

EITHER = pytest.mark.parametrize("where", ["ahead", "staged"])


def both_ways(monkeypatch, target, function, inputs, dy, where, gemms):
    seen = []
    monkeypatch.setattr(weights, "suit_stages", lambda *_: where == "staged")
    launches.watch(monkeypatch, target, seen.append)
    got = step(function, inputs, dy)
    assert sum(where in launch.kernel.name for launch in seen) == gemms
    monkeypatch.setattr(weights, "readable", lambda values: False)
    monkeypatch.setattr(weights, "turned", lambda *_: None)
    launches.forget()
    for name, expected in step(function, inputs, dy).items():
        torch.testing.assert_close(got[name], expected, rtol=0, atol=0, equal_nan=True)
    return got


@EITHER
@pytest.mark.parametrize(
    ("sizes", "hidden", "width", "transposed", "interleaved"),
    [
        ([0, 0, 130, 0, 3, 0], 392, 136, False, False),
        pytest.param([5, 9], 1160, 8, True, False, marks=pytest.mark.slow),
        pytest.param([0, 0], 128, 128, False, False, marks=pytest.mark.slow),
        pytest.param([300, 1], 136, 648, False, True, marks=pytest.mark.slow),
    ],
    ids=str,
)
def test_experts(hopper_target, monkeypatch, dirty, where, sizes, hidden, width, transposed, interleaved):
    rows, make = sum(sizes) + 2, hopper_target.uneven
    matrices = dict(gate_up=make(len(sizes), 2 * width, hidden), down=make(len(sizes), hidden, width))
    inputs = {name: w.mT.contiguous().mT if transposed else w for name, w in matrices.items()}
    function = functools.partial(ot.grouped_mlp, group_sizes=hopper_target.ints(sizes), interleaved=interleaved)
    got = both_ways(
        monkeypatch, hopper_target, function, inputs | dict(x=make(rows, hidden)), make(rows, hidden), where, 4
    )
    assert all(each.isfinite().all() for each in got.values())


@EITHER
def test_extreme_weights(hopper_target, monkeypatch, dirty, where):
    w = hopper_target.uneven(6, 136, 136)
    w[0], w[1, 5, 130], w[2, 130, 5] = 0, torch.inf, torch.nan
    w[3] *= 2.0**-126
    w[4] *= 2.0**115
    w[5, 0, 0] = 2.0**100
    inputs = dict(x=hopper_target.randn(12, 136), weight=w)
    function = functools.partial(ot.grouped_linear, group_sizes=hopper_target.ints([2] * 6))
    both_ways(monkeypatch, hopper_target, function, inputs, hopper_target.randn(12, 136), where, 2)


@pytest.mark.slow
@pytest.mark.parametrize("ready", [False, True])
def test_adapted_and_frozen_experts(hopper_target, monkeypatch, dirty, ready):
    inputs, dy = adapted_inputs(hopper_target, (70, 400, 256, 5, 2), (16, 8))
    frozen = {name: ot.quantize(inputs.pop(name), "fp8_tile") for name in ("gate_up", "down") * ready}
    got = both_ways(monkeypatch, hopper_target, functools.partial(layer, **frozen), inputs, dy, "ahead", 4 - 2 * ready)
    assert all(each.isfinite().all() for each in got.values())
    assert got["down_b"].stride() == inputs["down_b"].stride()
