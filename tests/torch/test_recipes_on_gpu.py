"""What only a GPU can show of each recipe: no synchronisation, graph replay and compiled kernels."""

import copy
import math

import pytest
import torch

import octavo.torch as ot
from tests.support import FP32, assert_same, step
from tests.support.graphs import capture, no_synchronisation
from tests.support.layers import Model, linear_inputs, mlp_inputs, model_step, moe_inputs
from tests.support.recipes import EVERY, NAMES, RECIPES, layer, options, states

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(180)]
recipes = pytest.mark.parametrize("recipe", RECIPES.values(), ids=RECIPES)
named = pytest.mark.parametrize("recipe", [RECIPES[name] for name in NAMES], ids=NAMES)


def scaling(inputs):
    return [state.state_dict() for state in states(inputs)]


@recipes
def test_a_step_never_waits_for_the_device(gpu_target, recipe):
    model, queue = Model("cuda", recipe=recipe), ot.DeferredGradients()
    inputs = model.inputs(300)
    with no_synchronisation():
        results = [*model_step(model, *inputs).values()]
        model.linear.defer = model.moe.defer = model.grouped.defer = queue
        model_step(model, *inputs)
        queue.run()
    assert all(result.isfinite().all() for result in [*results, *(p.grad for p in model.parameters())])


@pytest.mark.parametrize("recipe", EVERY)
@pytest.mark.parametrize("function", ["grouped_linear", "grouped_mlp", "moe"])
def test_a_graph_replays_with_new_sizes_a_garbage_tail_and_no_tokens(gpu_target, recipe, function):
    inputs, dy = {
        "grouped_linear": lambda: linear_inputs(gpu_target, 200, sizes=[32, 32, 64]),
        "grouped_mlp": lambda: mlp_inputs(gpu_target, [32, 32, 64], 200),
        "moe": lambda: moe_inputs(gpu_target, 200),
    }[function]()
    inputs |= options(recipe, inputs)
    graph, results = capture(lambda: step(layer, inputs, dy))
    for sizes in ([0, 199, 1], [131, 0, 9], [0, 127, 1], [0, 0, 5], [0, 0, 0]):
        inputs["x"][sum(sizes) :] = dy[sum(sizes) :] = math.nan
        if function == "moe":
            inputs["expert_ids"].random_(sizes.index(max(sizes)), 4)[sum(sizes) :] = -1
        else:
            inputs["group_sizes"].copy_(gpu_target.ints(sizes))
        eager = inputs | copy.deepcopy({key: inputs[key] for key in inputs.keys() & {"state"}})
        torch.manual_seed(1)
        graph.replay()
        torch.manual_seed(1)
        assert_same((results, scaling(inputs)), (step(layer, eager, dy), scaling(eager)))
    assert not any(result.any() for result in results.values())


@named
def test_a_graph_replays_without_any_rows(gpu_target, recipe):
    inputs, dy = mlp_inputs(gpu_target, [0, 0], 0)
    inputs |= options(recipe, inputs)
    graph, results = capture(lambda: step(layer, inputs, dy))
    results["down"].fill_(math.nan)
    graph.replay()
    assert not any(result.any() for result in results.values())


def test_each_replay_rounds_afresh(gpu_target):
    inputs, dy = linear_inputs(gpu_target)
    graph, results = capture(lambda: step(layer, inputs | {"recipe": "nvfp4"}, dy))
    graph.replay()
    first = results["x"].clone()
    graph.replay()
    assert not torch.equal(results["x"], first)


@pytest.mark.parametrize("name", ["fp8_block", "fp8_delayed", "mxfp4"])
def test_each_replay_adds_to_main_grad(gpu_target, name):
    model = Model("cuda", recipe=name)
    model.linear.main_grad = model.moe.main_grad = model.grouped.main_grad = True
    inputs = model.inputs(150)
    for parameter in model.parameters():
        parameter.main_grad = torch.zeros_like(parameter, dtype=FP32)
    graph, _ = capture(lambda: model_step(model, *inputs))
    eager = copy.deepcopy(model)
    for parameter, original in zip(eager.parameters(), model.parameters(), strict=True):
        parameter.main_grad = original.main_grad.clone()
    for _ in range(2):
        graph.replay()
        model_step(eager, *inputs)
    assert_same(*[[p.main_grad for p in each.parameters()] for each in (model, eager)])


@pytest.mark.parametrize("name", ["fp8_delayed", "mxfp4_switched"])
def test_inductor_changes_no_bit(gpu_target, fresh_compiler, name):
    module = ot.Linear(136, 136, device="cuda", recipe=RECIPES[name])
    eager, compiled = copy.deepcopy(module), torch.compile(module, fullgraph=True, dynamic=True)
    for tokens in (50, 141):
        x = gpu_target.uneven(tokens, 136)
        got = model_step(module, x, None, lambda x, _: compiled(x))
        assert_same((got, module.state_dict()), (model_step(eager, x, None, lambda x, _: eager(x)), eager.state_dict()))
