"""Inputs on which parallel training has gone wrong in other libraries, in every recipe."""

import copy
import gc
import time
import weakref

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils._pytree import tree_leaves
from torch.utils.checkpoint import checkpoint

import octavo.torch as ot
import octavo.torch.distributed as od
from octavo.recipes import RECIPES
from tests.support.parallel import close, compare, gradients, mesh, mine, shaken, styled

each_recipe = pytest.mark.parametrize("recipe", [*RECIPES, None])


def nothing_routed_here(recipe):
    for capacity in (None, 16):
        model = styled(ot.Experts(4, 64, 32, bias=True, recipe=recipe), od.ExpertParallel(capacity=capacity))
        # Rank 1 sends nothing, and nothing comes to its experts. Rank 0 waits for it in each exchange.
        ids = torch.tensor([[-1, -1] if dist.get_rank() else [0, 1]] * 8)
        x, weights = torch.randn(8, 64, requires_grad=True), torch.rand(8, 2, requires_grad=True)
        y = model(x, ids, weights)
        y.backward(torch.randn(8, 64))
        assert y.shape == (8, 64)
        for result in (y, x.grad, weights.grad, *[each.grad.to_local() for each in model.parameters()]):
            assert result.isfinite().all() and result.any() == (dist.get_rank() == 0)


@pytest.mark.slow
@each_recipe
def test_a_rank_with_nothing_routed_gives_zeros_that_stay_in_the_graph(worlds, recipe):
    worlds(2).run(nothing_routed_here, recipe)


class Allocations(TorchDispatchMode):
    """Knows the memory that ops have returned, whoever holds it now."""

    def __init__(self):
        super().__init__()
        self.storages = weakref.WeakSet()

    def __torch_dispatch__(self, op, types, arguments=(), keywords=None):
        results = op(*arguments, **keywords or {})
        self.storages.update(x.untyped_storage() for x in tree_leaves(results) if type(x) is torch.Tensor)
        return results

    def held(self, least):
        return sum(storage.nbytes() for storage in self.storages if storage.nbytes() >= least)


def memory_by_layer(recipe):
    model = nn.Sequential(*[ot.Linear(256, 256, bias=False, recipe=recipe) for _ in range(8)])
    for module in (*model, model):
        fully_shard(module, mesh=mesh())
    od.fp8_all_gather(model)
    held, allocations = [], Allocations()
    # Shards are counted from the start, since an op may return a view of one.
    allocations.storages.update(weight.to_local().untyped_storage() for weight in model.parameters())

    def count(*_):
        # Even in FP4, a whole weight has this many bytes.
        least, deadline = 256 * 256 // 2, time.monotonic() + 10
        # Gloo's thread drops a gather's buffer some time after the gather has ended.
        while (now := allocations.held(least)) > min(held, default=now) and time.monotonic() < deadline:
            time.sleep(0.01)
        held.append(now)

    for layer in model:
        layer.register_forward_hook(count)
    with allocations:
        y = model(torch.randn(4, 256, requires_grad=True))
    y.sum().backward()
    return held


@pytest.mark.slow
@each_recipe
def test_fsdp_keeps_no_whole_weight_from_layer_to_layer(worlds, recipe):
    for held in worlds(2).run(memory_by_layer, recipe):
        assert len(held) == 8 and max(held) == held[0] >= 8 * 128 * 256 * 4


def bytes_on(device):
    gc.collect()
    if device == "cuda":
        return torch.cuda.memory_allocated()
    tensors = [x for x in gc.get_objects() if type(x) in (torch.Tensor, nn.Parameter) and x.is_cpu]
    return sum(x.numel() * x.itemsize for x in tensors)


@pytest.mark.broad
def test_a_used_model_leaves_nothing_on_the_device_that_it_moves_from(target):
    def used_and_moved(recipe):
        made = {"device": target.device, "dtype": torch.bfloat16}
        model = ot.Linear(256, 256, recipe=recipe, **made)
        model(torch.randn(8, 256, requires_grad=True, **made)).sum().backward()
        with ot.cached_weights(model):
            model(torch.randn(8, 256, requires_grad=True, **made)).sum().backward()
        return model.to("cpu" if target.device == "cuda" else "meta")

    # The emulator would take minutes to compile every recipe's kernels.
    recipes = ["fp8_block"] if target == ("hopper", "cpu") else [*RECIPES, None]
    # The first use makes what a process keeps, such as cuBLAS's workspace.
    for recipe in recipes:
        used_and_moved(recipe)
    before = bytes_on(target.device)
    models = [used_and_moved(recipe) for recipe in recipes]
    assert bytes_on(target.device) <= before, models


def gathered(rows, columns, recipe):
    plain = ot.Linear(columns, rows, recipe=recipe)
    model = fully_shard(copy.deepcopy(plain), mesh=mesh(), reshard_after_forward=True)
    assert od.fp8_all_gather(model) == ["weight"] * (recipe == "fp8_block")

    def call(module, x):
        # Both round dy by the same random numbers.
        torch.manual_seed(1)
        return module(x) * 1

    compare(model, plain, torch.randn(4, columns), (None, None), 1e-6, call)


@pytest.mark.slow
def test_the_fp8_gather_takes_uneven_shards(worlds):
    worlds(3).run(gathered, 4096, 1024, "fp8_block")


@pytest.mark.slow
@each_recipe
def test_a_weight_is_gathered_from_empty_shards(worlds, recipe):
    worlds(4).run(gathered, 2, 256, recipe)


def fused_scatter(recipe):
    x, dy = torch.randn(2, 5, 64, 256) * 16.0 ** torch.randint(-2, 3, (2, 5, 64, 1))
    with od.CommContext() as ctx:
        fused = styled(
            ot.Linear(256, 256, False, recipe=recipe), od.RowParallel(sequence_dim=1, context=ctx, algo="split_p2p")
        )
        shard = ot.Linear(128, 256, False, recipe=recipe)
        shard.load_state_dict({"weight": fused.weight.to_local()})
        if recipe == "fp8_delayed":
            shard.scaling.process_group = ctx.group
            # With no history, the lone shard would measure only its own part of each tensor.
            for layer in (shard, fused):
                layer.scaling.factors.fill_(0.5)
        # Delayed scaling needs a step to find its scales.
        for _ in range(2):
            ours, theirs = (mine(x, -1).clone().requires_grad_() for _ in range(2))
            torch.manual_seed(1)
            y = checkpoint(fused, ours, use_reentrant=False)
            y.backward(mine(dy, 1))
            torch.manual_seed(1)
            # With the sequence first, the same tokens share the weight gradient's blocks.
            partial = shard(theirs.transpose(0, 1)).transpose(0, 1)
            partial.backward(dy)
            total = partial.detach().contiguous()
            dist.all_reduce(total)
            for got, expected in ((y, mine(total, 1)), (ours.grad, theirs.grad)):
                assert ((got - expected).abs().amax(-1) <= 1e-5 * expected.abs().amax(-1)).all()
    # A value that is small in its row may underflow there, before it is scaled by its column.
    close(fused.weight.grad.to_local(), shard.weight.grad, 1e-4)


@pytest.mark.slow
@each_recipe
def test_scales_stay_with_their_rows_through_a_fused_reduce_scatter(worlds, recipe):
    worlds(2).run(fused_scatter, recipe)


def gated_mlp(recipe, tolerance):
    plain = shaken(ot.LayerNormMLP(64, 128, activation="swiglu", normalization="RMSNorm", recipe=recipe))
    model = styled(plain, od.TensorParallel(sequence_dim=0))
    compare(model, plain, torch.randn(64, 2, 64), (0, 0), tolerance)
    return gradients(model)["norm.weight"]


# Where a shard has scales of its own, results agree only as well as the format allows. A wrong split is off by 1.
TOLERANCES = {None: 1e-5, "fp8_block": 3e-2, "mxfp8": 3e-2, "fp8_delayed": 3e-2, "fp8_tensor": 0.2, "fp8_row": 0.1}


@pytest.mark.slow
@each_recipe
def test_gate_and_up_are_split_alike_and_the_norm_has_one_gradient(worlds, recipe):
    assert torch.equal(*worlds(2).run(gated_mlp, recipe, TOLERANCES.get(recipe, 0.5)))
