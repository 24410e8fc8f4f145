"""Frozen weights, checkpoints, offloading, compiles and fresh processes, in every recipe."""

import io
import os
import random
import subprocess
import sys
from types import SimpleNamespace

import pytest
import safetensors.torch
import torch
import torch.distributed.checkpoint as dcp
from torch import nn

import octavo.torch as ot
from tests.support import BF16, E4M3, assert_same, assert_sum, launches, step
from tests.support.layers import Model, model_step
from tests.support.memory import Meter
from tests.support.recipes import EVERY, NAMES, everywhere, layer, nearest, options, products, resolved

pytestmark = pytest.mark.broad


@everywhere(NAMES)
def test_a_frozen_weight_keeps_its_scales_and_passes_its_gradient_twice(target, recipe):
    data = target.randn(256, 256).to(E4M3)
    weight = ot.Quantized(data, torch.full((2, 2), 0.3, device=target.device), "fp8_tile")
    first, dy = ot.Linear(16, 256, device=target.device, dtype=BF16, recipe=None), target.uneven(20, 256)
    x, saved = first(target.randn(20, 16)), []
    inputs = {"x": x, "weight": weight} | options(nearest(recipe), {"weight": data})
    if target.backend == "hopper" and "fp8_" not in recipe:
        with pytest.raises(RuntimeError, match="cannot serve this call"):
            layer(**inputs)
        return
    factors = inputs["state"].factors.clone() if "state" in inputs else None
    with torch.autograd.graph.saved_tensors_hooks(lambda tensor: saved.append(tensor) or tensor, lambda tensor: tensor):
        y = layer(**inputs)
    assert sum(tensor.nbytes for tensor in saved if tensor is not weight.data) < 100, "x is kept for a weight gradient"

    formats = resolved(recipe)
    plain = {name: (getattr(formats, name)[0], None) for name in ("fprop", "dgrad")}
    expected = products(SimpleNamespace(**plain, wgrad=None, hadamard=False), x, 0.3 * data.double(), dy, None, factors)
    assert_sum(y, *expected["y"], target.accumulation)
    for _ in range(2):
        dx, of_first = torch.autograd.grad(y, (x, first.bias), dy, retain_graph=True)
        assert_sum(dx, *expected["x"], target.accumulation)
        assert_same(torch.autograd.grad(x + y, x, dy, retain_graph=True)[0], dx + dy)
        assert of_first.any()


@pytest.mark.filterwarnings("ignore:torch.distributed is (disabled|unavailable)")
@everywhere(emulated=[])
def test_plain_weights_load_and_every_kind_of_checkpoint_continues_alike(target, recipe, tmp_path):
    def new():
        return ot.Linear(64, 64, device=target.device, recipe=recipe)

    def train(module):
        torch.manual_seed(1)
        results = model_step(module, target.randn(9, 64).float(), None, lambda x, _: module(x))
        torch.optim.SGD(module.parameters(), lr=0.01).step()
        return results, module.state_dict()

    module, others = new(), [new() for _ in range(3)]
    module.load_state_dict(nn.Linear(64, 64).state_dict(), strict=True)
    _, state = train(module)
    torch.save(state, file := io.BytesIO())
    others[0].load_state_dict(torch.load(io.BytesIO(file.getvalue()), weights_only=True))
    others[1].load_state_dict(safetensors.torch.load(safetensors.torch.save(state)))
    dcp.save(state, checkpoint_id=tmp_path, no_dist=True)
    dcp.load(others[2].state_dict(), checkpoint_id=tmp_path, no_dist=True)
    assert_same([train(other) for other in others], [train(module)] * 3)


@everywhere(emulated=["fp8_block"], reference=["fp8_delayed", "nvfp4"])
def test_a_used_model_that_is_moved_away_leaves_no_memory_behind(target, recipe):
    with Meter() as meter:
        model = Model(target.device, recipe=recipe)
        with ot.cached_weights(model):
            model_step(model, *model.inputs(9))
        model_step(model, *model.inputs(9))
    assert meter.held(target.device)
    model.to("cpu") if target.device == "cuda" else model.to_empty(device="meta")
    assert meter.held(target.device) == 0


@pytest.mark.parametrize("backend", ["hopper", "triton"])
@pytest.mark.parametrize("recipe", EVERY)
def test_new_token_counts_need_few_kernels(monkeypatch, backend, recipe):
    target, kernels = launches.pretend(monkeypatch, backend), set()
    launches.watch(monkeypatch, target, lambda launch: kernels.add(launch.kernel))
    # Wide enough for Hopper to use every tile. No kernel runs, but the Hadamard transform is PyTorch code.
    recipe, counts = recipe and resolved(recipe).replace(hadamard=False), []
    w = torch.empty(2, 512, 16, dtype=BF16)
    given = options(recipe, {"weight": w})
    for tokens in (256, *random.Random(0).choices(range(1, 8193), k=200)):
        x, dy = (w.new_empty(tokens, columns) for columns in (16, 512))
        step(layer, {"x": x, "weight": w, "group_sizes": target.ints([0, tokens])} | given, dy)
        counts.append(len(kernels))
    # Each of the three GEMMs may have two more tiles.
    assert 0 < counts[0] <= counts[-1] <= counts[0] + 6


_FRESH = """
import threading, torch, octavo.torch as ot
import triton.runtime._allocation as allocation

asked = []
allocation.set_allocator(asked.append)
ones = torch.ones(64, 64, device="cuda")
totals = ones.clone(), ones.clone()

def add(total):
    q = ot.quantize(ones)
    return ot.gemm(q, q.mT, out=total, beta=1.0)

class Late(torch.autograd.Function):
    forward = staticmethod(lambda ctx, x: x.clone())
    backward = staticmethod(lambda ctx, dy: add(totals[0]))

Late.apply(ones.clone().requires_grad_()).backward(ones)
thread = threading.Thread(target=add, args=[totals[1]])
thread.start(), thread.join()
assert all((total == 65).all() for total in totals)
assert allocation._allocator.get() == asked.append and not asked
"""


def test_a_first_call_with_cold_caches_may_come_from_backward_and_adds_once(gpu_target, tmp_path):
    caches = {"OCTAVO_CACHE_DIR": str(tmp_path / "octavo"), "TRITON_CACHE_DIR": str(tmp_path / "triton")}
    subprocess.run([sys.executable, "-c", _FRESH], env=os.environ | caches, check=True, timeout=120)
