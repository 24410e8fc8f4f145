"""Each module hands `main_grad`, `defer` and its delayed state on to each of its weights."""

import pytest
import torch

import octavo.torch as ot
from tests.support.options import assert_each_state_follows_its_weight, assert_gradients_wait_and_reach_main_grad

MODULES = {
    "Linear": lambda recipe: ot.Linear(32, 16, recipe=recipe),
    "converted": lambda recipe: ot.convert(torch.nn.Linear(32, 16), recipe, lambda *_: True),
    "GroupedLinear": lambda recipe: ot.GroupedLinear(2, 32, 16, recipe=recipe),
    "MoE": lambda recipe: ot.MoE(2, 32, 16, 2, shared_intermediate_size=16, recipe=recipe),
    "LayerNormLinear": lambda recipe: ot.LayerNormLinear(32, 16, recipe=recipe),
    "LayerNormMLP": lambda recipe: ot.LayerNormMLP(32, 48, recipe=recipe),
    "TransformerLayer": lambda recipe: ot.TransformerLayer(32, 48, 2, bias=False, recipe=recipe),
}


def inputs(name):
    return (torch.randn(9, 32), torch.tensor([4, 5])) if name == "GroupedLinear" else (torch.randn(1, 9, 32),)


@pytest.mark.parametrize("recipe", ["fp8_block", "mxfp8"])
@pytest.mark.parametrize("name", MODULES)
def test_weight_gradients_wait_and_reach_main_grad(name, recipe):
    assert_gradients_wait_and_reach_main_grad(MODULES[name](recipe), *inputs(name))


@pytest.mark.parametrize("name", MODULES)
def test_each_delayed_state_follows_its_own_weight(name):
    assert_each_state_follows_its_weight(MODULES[name](None), *inputs(name))
