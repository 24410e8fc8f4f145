"""Checks that a module hands its options on to each of its quantised weights."""

import copy

import torch

import octavo.torch as ot
from octavo.torch.nn.base import QuantizedModule
from tests.support import assert_near


def _layers(model):
    return [module for module in model.modules() if isinstance(module, QuantizedModule)]


def assert_gradients_wait_and_reach_main_grad(model, *inputs):
    plain, queue = copy.deepcopy(model), ot.DeferredGradients()
    weights = [getattr(layer, name) for layer in _layers(model) for name in layer._STATES.values()]
    for layer in _layers(model):
        layer.main_grad, layer.defer = True, queue
    for weight in weights:
        weight.main_grad = torch.zeros_like(weight)
    for each in (plain, model):
        each(*inputs).square().sum().backward()
    assert weights and not any(weight.main_grad.any() for weight in weights)
    queue.run()
    assert all(weight.grad is None for weight in weights)
    got = {name: getattr(p, "main_grad", p.grad) for name, p in model.named_parameters()}
    assert_near(got, {name: p.grad for name, p in plain.named_parameters()}, 1e-4, 1e-4)


def assert_each_state_follows_its_weight(model, *inputs):
    for layer in _layers(model):
        layer.recipe = "fp8_delayed"
    model(*inputs).square().sum().backward()
    for layer in _layers(model):
        for state, weight in layer._STATES.items():
            amax = getattr(layer, weight).abs().amax((-2, -1)).flatten()
            assert torch.equal(getattr(layer, state).history[1, :, 0], amax), state
