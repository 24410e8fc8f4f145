"""Each rank's delayed scales fit its own tensors, and no rank waits for a layer that another skips."""

import copy
import datetime
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.algorithms.join import Join
from torch.nn.parallel import DistributedDataParallel

import octavo.compat.transformer_engine.pytorch as te
import octavo.torch as ot
from octavo.torch.distributed import ColumnParallel, RowParallel
from tests.support.parallel import compare, styled

pytestmark = pytest.mark.slow


def batch():
    return torch.randn(64, 32, generator=torch.Generator().manual_seed(dist.get_rank())) * 8 ** dist.get_rank()


def fits(call, layer):
    x = batch()
    y = call(x)
    y.square().mean().backward()
    want = x @ layer.weight.T + layer.bias
    assert (y - want).norm() < 0.05 * want.norm()


def replicated(folder):
    for options in ({}, {"find_unused_parameters": True}, {"static_graph": True}):
        layer = ot.Linear(32, 32, recipe="fp8_delayed")
        model = DistributedDataParallel(layer, **options)
        for _ in range(3):
            fits(model, layer)
            assert layer.scaling.history[0, 0, 0] > 16
    with model.no_sync():
        fits(model, layer)
    dcp.save(layer.state_dict(), checkpoint_id=folder)
    fresh = ot.Linear(32, 32, recipe="fp8_delayed")
    dcp.load(state := fresh.state_dict(), checkpoint_id=folder)
    fresh.load_state_dict(state)
    assert fresh.scaling.factors[0] * batch().abs().max() < 449
    assert torch.equal(DistributedDataParallel(fresh)(2 * batch()), model(2 * batch()))


def test_ddp_shares_the_largest_amaxes(worlds, tmp_path):
    worlds(2).run(replicated, tmp_path)


def grouped():
    plain = nn.Sequential(*[ot.Linear(32, 32, recipe="fp8_delayed") for _ in range(3)])
    model, x = copy.deepcopy(plain), batch()
    for layer in model:
        layer.scaling.process_group = dist.group.WORLD
    with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce:
        model[0](model(x)).sum().backward()
    assert reduce.call_count == 1
    plain[0](plain(x)).sum().backward()
    for ours, theirs in zip(model, plain, strict=True):
        dist.all_reduce(theirs.scaling.history, dist.ReduceOp.MAX)
        assert torch.equal(ours.scaling.history, theirs.scaling.history) and ours.scaling.history.any()


def test_a_backward_shares_all_its_amaxes_at_once(worlds):
    worlds(2).run(grouped)


def split_layers():
    plain = nn.Sequential(*[ot.Linear(32, 32, bias=False, recipe="fp8_delayed") for _ in range(2)])
    model, counts = styled(plain, {"0": ColumnParallel(sequence_dim=0), "1": RowParallel(sequence_dim=0)}), []
    for step in range(4):
        for layer in (*model, *plain) if step == 2 else ():
            layer.scaling.reset_parameters()
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce:
            compare(model, plain, torch.randn(8, 32) / 4096, (0, 0), 1e-5)
        counts.append(reduce.call_count)
    return counts


def test_split_layers_share_their_amaxes_once_a_step_when_they_have_a_history(worlds):
    assert worlds(2).run(split_layers) == [[5, 1, 5, 1]] * 2


class Skipping(nn.Sequential):
    def forward(self, x):
        return self[0](x) if dist.get_rank() else self[1](self[0](x))


def uneven():
    layers = Skipping(nn.Linear(32, 32), ot.Linear(32, 32, recipe="fp8_delayed"))
    model = DistributedDataParallel(layers, find_unused_parameters=True)
    for _ in range(2):
        model(batch()).sum().backward()
    assert layers[1].scaling.history.count_nonzero() == 6 and (layers[1].scaling.factors != 1).all()

    model = DistributedDataParallel(layer := ot.Linear(32, 32, recipe="fp8_delayed"))
    with Join([model]):
        for _ in range(2 + dist.get_rank()):
            fits(model, layer)

    # The ranks call different layers, and as many of them in the second step.
    layers = nn.ModuleList(ot.Linear(32, 32, recipe="fp8_delayed") for _ in range(3))
    for layer in layers:
        layer.scaling.process_group = dist.group.WORLD
    for calls in (([0, 1, 1], [0]), ([0, 1], [0, 2])):
        sum(layers[index](batch()).sum() for index in calls[dist.get_rank()]).backward()
    assert [int(layer.scaling.history[0].count_nonzero()) for layer in layers] == [2, 3, 1]
    assert [bool(layer.scaling.history[0].max() > 16) for layer in layers] == [True, False, True]

    layers = Skipping(te.Linear(32, 32, device="cpu"), te.Linear(32, 32, device="cpu"))
    for group in (None, dist.group.WORLD):
        with te.autocast(amax_reduction_group=group):
            layers(batch()).sum().backward()
            fits(layers[0], layers[0])


def test_ranks_may_skip_layers_and_batches(worlds):
    worlds(2).run(uneven)


def absent():
    layer = ot.Linear(32, 32, recipe="fp8_delayed")
    layer.scaling.process_group = group = dist.new_group()
    if dist.get_rank() == 0:
        group.set_timeout(datetime.timedelta(seconds=0.2))
        with pytest.raises(RuntimeError, match="reached no layer with that group"):
            layer(batch()).sum().backward()
    dist.barrier()


def test_the_wait_for_a_rank_that_skips_every_layer_ends_with_its_cause(worlds):
    worlds(2).run(absent)


def borrowed():
    for layer in (ot.Linear(32, 32, recipe="fp8_delayed"), te.Linear(32, 32, device="cpu")):
        fresh = copy.deepcopy(layer)
        with te.autocast():
            fits(layer, layer)
            dist.broadcast_object_list(states := [layer.state_dict()], 0)
            fresh.load_state_dict(states[0])
            for _ in range(2):
                fits(fresh.to("cpu"), fresh)


def test_scales_that_another_rank_saved_are_measured_again(worlds):
    worlds(2).run(borrowed)
