"""The 8-bit state and the global norm, on shards."""

import time
from unittest import mock

import pytest
import torch
import torch.distributed as dist
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import StateDictOptions, get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor, Replicate, Shard, distribute_tensor
from torch.distributed.tensor.parallel import parallelize_module

import octavo.torch as ot
from octavo.torch.distributed.parallel import ExpertParallel
from octavo.torch.optim import clipping
from tests.support import BF16, assert_same
from tests.support.parallel import mesh
from tests.support.ranks import World

pytestmark = pytest.mark.slow

# Rows that leave a rank none; columns that two ranks cut between blocks, and three within one; then ragged blocks.
LAYOUT = [((2, 32), 0), ((5, 64), 1), ((3, 2, 16), 2), ((50,), 0), ((4, 7), 1), ((20,), None)]


def whole(x):
    return x.full_tensor() if isinstance(x, DTensor) else x


def values(seed, sharded):
    generator = torch.Generator().manual_seed(seed)
    for shape, dim in LAYOUT:
        # Sizes that change along a tensor show a scale from the wrong block.
        x = (torch.randn(shape, generator=generator) * 2.0 ** (torch.arange(shape[-1]) // 8)).to(BF16)
        places = [Replicate() if dim is None else Shard(dim)]
        yield distribute_tensor(x, mesh(), places, src_data_rank=None) if sharded else x


def build(sharded, bits=8):
    model = nn.ParameterList(values(0, sharded))
    return model, ot.AdamW(model.parameters(), 0.1, state_bits=bits, max_grad_norm=1.0)


def train(model, optimizer, steps):
    for step in steps:
        for param, grad in zip(model, values(step + 1, isinstance(model[0], DTensor)), strict=True):
            param.grad = grad
        optimizer.step(), optimizer.zero_grad()


def in_fp32(model, optimizer):
    wide = ot.AdamW(model.parameters())
    wide.load_state_dict(optimizer.state_dict())
    return [{key: whole(value) for key, value in wide.state[param].items()} for param in model]


def assert_follows_fp32(model, optimizer, steps):
    plain = build(False, 32)
    train(*plain, range(steps))
    for got, wanted in zip(in_fp32(model, optimizer), in_fp32(*plain), strict=True):
        assert got["step"] == steps
        torch.testing.assert_close(got["master"], wanted["master"], rtol=2**-13, atol=0.01)
        torch.testing.assert_close(got["exp_avg_sq"], wanted["exp_avg_sq"], rtol=0.25, atol=0)
        assert (got["exp_avg"] - wanted["exp_avg"]).norm() < 0.02 * wanted["exp_avg"].norm()


def resumed(folder, sharded, options):
    model, optimizer = build(sharded)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer, options=options), strict=True))
    dcp.load(state, checkpoint_id=folder)
    set_state_dict(
        model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"], options=options
    )
    return model, optimizer


def take_a_step(step, sharded, folder, flat):
    options = StateDictOptions(flatten_optimizer_state_dict=flat)
    model, optimizer = resumed(folder / str(step), sharded, options) if step else build(sharded)
    train(model, optimizer, [step])
    assert_follows_fp32(model, optimizer, step + 1)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer, options=options), strict=True))
    dcp.save(state, checkpoint_id=folder / str(step + 1))
    # On the same mesh, a run goes on with the same bits.
    runs = (model, optimizer), resumed(folder / str(step + 1), sharded, options)
    for run in runs:
        train(*run, [step + 1])
    assert_same(*[in_fp32(*run) for run in runs])


@pytest.mark.parametrize("flat", [False, True])
def test_the_8_bit_state_resumes_on_other_meshes(worlds, tmp_path, flat):
    for step, (size, sharded) in enumerate([(3, True), (2, True), (2, False), (3, True)][: 2 if flat else 4]):
        worlds(size).run(take_a_step, step, sharded, tmp_path, flat)


def through_fp32_and_whole_checkpoints():
    model, wide = build(True, 32)
    train(model, wide, range(2))
    narrow = ot.AdamW(model.parameters(), state_bits=8, max_grad_norm=1.0)
    narrow.load_state_dict(wide.state_dict())
    train(model, narrow, [2])
    options, fresh = StateDictOptions(full_state_dict=True), build(True)
    weights, state = get_state_dict(model, narrow, options=options)
    set_state_dict(*fresh, model_state_dict=weights, optim_state_dict=state, options=options)
    assert_same(in_fp32(*fresh), in_fp32(model, narrow))
    assert_follows_fp32(*fresh, 3)


def test_shards_load_an_fp32_state_and_a_gathered_one(worlds):
    worlds(3).run(through_fp32_and_whole_checkpoints)


def norm_over_meshes():
    grid, line = mesh(2, 2), mesh()
    places = [(grid, [Shard(0), Shard(1)]), (grid, [Replicate(), Shard(0)]), (grid["data"], [Shard(1)])]
    places += [(line, [Shard(0)]), (line, [Replicate()])]
    grads = [torch.randn(3, 5) * 2**index for index in range(6)]
    shards = [distribute_tensor(grad, *place) for grad, place in zip(grads, places, strict=False)] + grads[5:]
    params = [nn.Parameter(torch.zeros_like(shard)) for shard in shards]
    for index, (param, shard) in enumerate(zip(params, shards, strict=True)):
        setattr(param, "main_grad" if index % 2 else "grad", shard)
    optimizer, norm = (
        ot.SGD([{"params": params[:2]}, {"params": params[2:]}], 1, max_grad_norm=2),
        torch.stack(grads).norm(),
    )
    optimizer.step()
    torch.testing.assert_close(optimizer.grad_norm, norm)
    torch.testing.assert_close([whole(p.detach()) for p in params], [-2 * grad / norm for grad in grads])
    # The last rank has no rows of this one, and no gradient for it; another has a NaN.
    before = [whole(p.detach()).clone() for p in params]
    params[3].main_grad = None if dist.get_rank() == 3 else shards[3]
    shards[3].to_local().fill_(torch.nan if dist.get_rank() == 1 else 0)
    with pytest.warns(RuntimeWarning, match="skipped"):
        optimizer.step()
    assert_same([whole(p.detach()) for p in params], before)


def test_the_norm_counts_each_element_once_on_several_meshes(worlds):
    worlds(4).run(norm_over_meshes)


def norm_over_stages():
    param = nn.Parameter(torch.zeros(1))
    param.grad = torch.tensor([3.0 + dist.get_rank()])
    optimizer = ot.SGD([param], 1, max_grad_norm=1, norm_group=dist.group.WORLD)
    optimizer.step()
    assert optimizer.grad_norm == 5

    from torch.distributed.pipelining import PipelineStage

    stage = PipelineStage(nn.ParameterList([param]), dist.get_rank(), 2, torch.device("cpu"))
    (optimizer := ot.SGD([param], 1, max_grad_norm=1)).step()
    assert optimizer.grad_norm == 5
    stage.submod.append(nn.Parameter(torch.zeros(1)))
    with pytest.raises(ValueError, match="one optimiser for all"):
        ot.SGD([param], 1, max_grad_norm=1).step()
    stage.submod = nn.Identity()
    param._fsdp_flattened = True
    with pytest.raises(ValueError, match="needs norm_group"):
        ot.SGD([param], 1, max_grad_norm=1).step()


def test_the_norm_spans_a_group_whose_ranks_have_different_parameters(worlds):
    worlds(2).run(norm_over_stages)


def frozen_stage():
    from torch.distributed.pipelining import PipelineStage, ScheduleGPipe

    rank, first = dist.get_rank(), dist.new_group([0])
    layer = nn.Linear(8, 8).requires_grad_(rank == 0)
    schedule = ScheduleGPipe(PipelineStage(layer, rank, 2, torch.device("cpu")), 2, nn.functional.mse_loss)
    schedule.step(*[] if rank else [torch.randn(4, 8)], target=torch.randn(4, 8))
    if rank == 0:
        with mock.patch.object(clipping, "_PATIENCE", 0.2), pytest.raises(RuntimeError, match="rank 1 has none"):
            ot.SGD(layer.parameters(), 1, max_grad_norm=1).step()
        (alone := ot.SGD(layer.parameters(), 1, max_grad_norm=1, norm_group=first)).step()
        assert alone.grad_norm > 0
    dist.barrier()
    optimizer = ot.SGD(layer.parameters(), 1, max_grad_norm=1)
    dist.barrier()
    # A rank that is only slow is waited for.
    time.sleep(0.5 * rank)
    with mock.patch.object(clipping, "_PATIENCE", 0.2):
        optimizer.step()
    return float(optimizer.grad_norm)


def test_a_stage_with_no_optimiser_is_named_and_both_ways_out_work():
    with World(2) as world:
        norms = world.run(frozen_stage)
    assert norms[0] == norms[1] > 0


def experts_and_replicas():
    model = nn.Sequential(ot.Linear(16, 16), ot.MoE(16, 16, 4, 2)).to(BF16)
    replica = nn.parallel.DistributedDataParallel(ot.Linear(16, 16).to(BF16))
    parallelize_module(model[1], mesh(), ExpertParallel())
    fully_shard(model[0], mesh=mesh())
    optimizers = [ot.AdamW(each.parameters(), 0.01, state_bits=8, max_grad_norm=0.1) for each in (model, replica)]
    torch.manual_seed(dist.get_rank())
    for _ in range(3):
        for each, optimizer in zip((model, replica), optimizers, strict=True):
            optimizer.zero_grad()
            each(torch.randn(8, 16, dtype=BF16)).float().square().sum().backward()
            optimizer.step()
            norm = torch.cat([whole(p.grad).float().flatten() for p in each.parameters()]).norm()
            torch.testing.assert_close(optimizer.grad_norm, norm)
    return replica.state_dict(), optimizers[1].state_dict()["state"]


def test_experts_count_in_the_norm_and_replicas_keep_the_same_bits(worlds):
    assert_same(*worlds(2).run(experts_and_replicas))
