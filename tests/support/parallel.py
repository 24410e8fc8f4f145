"""Compares a module on a mesh with its copy in one process. Everything here runs on a rank."""

import copy
import functools
from unittest import mock

import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module

from octavo.torch import LayerNormMLP
from octavo.torch.distributed.parallel import shards
from octavo.torch.distributed.parallel.linear import ShardedLinear
from octavo.torch.ops.blocks import api as blocks


@functools.cache
def mesh(*shape):
    """All ranks in a line, or in this shape, with the axes "data" and "model"."""
    if not shape:
        return init_device_mesh("cpu", (dist.get_world_size(),))
    return init_device_mesh("cpu", shape, mesh_dim_names=("data", "model"))


def styled(plain, style):
    return parallelize_module(copy.deepcopy(plain), mesh(), style)


def shaken(module):
    """Move the parameters off their initial ones and zeros, which would hide a mix-up."""
    with torch.no_grad():
        for parameter in module.parameters():
            if parameter.ndim == 1:
                parameter.add_(0.2 * torch.randn_like(parameter))
    return module


def as_block(mlp, x):
    """Call a `LayerNormMLP`, or if it has no style, the fused part that has its weights."""
    if type(mlp) is not LayerNormMLP:
        return mlp(x)
    up = [shards.separate(each, (1, 1)) if mlp.interleaved else each for each in (mlp.fc1.weight, mlp.fc1.bias)]
    layers = [blocks.Projection(*up), blocks.Projection(mlp.fc2.weight, mlp.fc2.bias)]
    return blocks.feed_forward(x, None, blocks.Norm(mlp.norm.weight, mlp.norm.eps), layers, add=False)[0]


def expert_step(experts, x, ids, weights, dy):
    x, weights = x.clone().requires_grad_(), weights.clone().requires_grad_()
    y = experts(x, ids, weights)
    y.backward(dy)
    return y, x.grad, weights.grad


def mine(x, dim):
    """This rank's block along `dim`, or with None, all."""
    if dim is None:
        return x
    block = -(-x.shape[dim] // dist.get_world_size())
    first = min(dist.get_rank() * block, x.shape[dim])
    return x.narrow(dim, first, min(block, x.shape[dim] - first))


def close(got, expected, tolerance, name=""):
    """The largest error, against the largest value."""
    assert got.shape == expected.shape and got.dtype == expected.dtype, (name, got.shape, got.dtype)
    if expected.numel():
        error, largest = (got.float() - expected.float()).abs().max(), expected.abs().max()
        assert error <= tolerance * largest, f"{name}: off by {error:.3g} in {largest:.3g}"


def gradients(model):
    """Return whole gradients, with the plain model's names and order of rows."""
    found = {}
    for path, parameter in model.named_parameters():
        if (grad := getattr(parameter, "main_grad", parameter.grad)) is None:
            continue
        if isinstance(grad, DTensor):
            assert grad.placements == parameter.placements, path
            grad = grad.full_tensor()
        if "interleaved_" in path:
            grad = shards.separate(grad, model.get_submodule(path.rpartition(".")[0]).parts)
        found[path.replace("interleaved_", "")] = grad
    return found


def same_gradients(model, plain, tolerance, scale=1):
    got, expected = gradients(model), gradients(plain)
    assert expected and got.keys() == expected.keys()
    for name, grad in expected.items():
        close(got[name], scale * grad, tolerance, name)


def compare(model, plain, x, dims, tolerance, call=lambda module, x: module(x), scale=1):
    """Run both, with the input and the output split along `dims`, and compare the output and every gradient."""
    whole, part = (each.detach().clone().requires_grad_() for each in (x, mine(x, dims[0])))
    plain.zero_grad()
    model.zero_grad()
    expected, y = call(plain, whole), call(model, part)
    dy = torch.randn(expected.shape).to(expected.dtype)
    expected.backward(dy)
    y.backward(mine(dy, dims[1]))
    close(y, mine(expected, dims[1]), tolerance, "y")
    close(part.grad, mine(whole.grad, dims[0]), tolerance, "dx")
    same_gradients(model, plain, tolerance, scale)


def only_fused():
    return mock.patch.object(ShardedLinear, "_product", side_effect=AssertionError("a split layer ran by itself"))


def unfused(attention):
    """A context in which a split `Attention` runs layer by layer."""
    return attention.out.register_forward_hook(lambda *_: None)


def same_as_unfused(model, x, tolerance, **options):
    """Compare a split module's results with and without fused attention, each by the norm of its error."""
    dy, results = torch.randn_like(x), []
    for context in (only_fused, lambda: unfused(getattr(model, "attention", model))):
        model.zero_grad()
        with context():
            y = model(leaf := x.clone().requires_grad_(), **options)
            y.backward(dy)
        results.append({"y": y.detach(), "dx": leaf.grad} | gradients(model))
    got, expected = results
    assert got.keys() == expected.keys()
    for name, value in expected.items():
        assert got[name].shape == value.shape and got[name].dtype == value.dtype, name
        error = (got[name].float() - value.float()).norm() / value.float().norm()
        assert error <= tolerance, f"{name}: off by {error:.3g}"
