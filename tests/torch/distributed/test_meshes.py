import pytest
import torch
import torch.distributed.checkpoint as dcp
from torch import nn
from torch.distributed.checkpoint.state_dict import get_state_dict, set_state_dict
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module

import octavo.torch as ot
from octavo.torch.distributed.parallel import TensorParallel, fp8_all_gather, full_state_dict, load_full_state_dict
from tests.support.parallel import close, mesh, shaken

pytestmark = pytest.mark.slow


def build(recipe, seed):
    torch.manual_seed(seed)
    options = {"num_kv_heads": 12, "head_dim": 4, "qk_norm": True, "recipe": recipe}
    dense = ot.TransformerLayer(32, 24, 24, activation="swiglu", **options)
    return shaken(nn.Sequential(dense, ot.TransformerLayer(32, 8, 24, num_experts=12, top_k=2, **options)))


def distribute(model, grid):
    for layer in model:
        parallelize_module(layer, grid["model"], TensorParallel(sequence_dim=1))
        fully_shard(layer, mesh=grid["data"])
    return fully_shard(model, mesh=grid["data"])


def train(model, optimizer, steps, grid=None):
    for step in steps:
        x, target = torch.randn(2, 4, 12, 32, generator=torch.Generator().manual_seed(step))
        if grid is not None:
            for dim, axis in enumerate((grid["data"], grid["model"])):
                x, target = (t.chunk(axis.size(), dim)[axis.get_local_rank()] for t in (x, target))
        # FSDP takes the mean over its ranks, and the styles the sum over theirs.
        loss = (model(x) - target).square().mean() / (1 if grid is None else grid["model"].size())
        loss.backward()
        optimizer.step()
        optimizer.zero_grad()


def optimizer_of(model):
    return torch.optim.SGD(model.parameters(), lr=0.5, momentum=0.9)


def follows_one_process(model, recipe, steps, tolerance):
    start, plain = build(recipe, 0).state_dict(), build(recipe, 0)
    train(plain, optimizer_of(plain), range(steps))
    state = full_state_dict(model)
    assert state.keys() == start.keys()
    for name, expected in plain.state_dict().items():
        close(state[name] - start[name], expected - start[name], tolerance, name)


def run(shape, steps, folder):
    grid = mesh(*shape)
    model = distribute(build(None, steps[0]), grid)
    optimizer = optimizer_of(model)
    if steps[0]:
        state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
        dcp.load(state, checkpoint_id=folder / str(steps[0]))
        set_state_dict(model, optimizer, model_state_dict=state["model"], optim_state_dict=state["optimizer"])
    train(model, optimizer, steps, grid)
    state = dict(zip(("model", "optimizer"), get_state_dict(model, optimizer), strict=True))
    dcp.save(state, checkpoint_id=folder / str(steps[-1] + 1))
    follows_one_process(model, None, steps[-1] + 1, 1e-3)


def test_a_run_resumes_on_other_meshes(worlds, tmp_path):
    for step, shape in enumerate([(2, 2), (1, 3), (2, 1)]):
        worlds(shape[0] * shape[1]).run(run, shape, [step], tmp_path)


def from_a_plain_checkpoint():
    grid = mesh(2, 2)
    with torch.device("meta"):
        model = build("fp8_block", 1)
    distribute(model, grid).to_empty(device="cpu")
    state = build("fp8_block", 0).state_dict()
    with pytest.raises(ValueError, match="lacks.*qkv.weight"):
        load_full_state_dict(model, {key: value for key, value in state.items() if "qkv.weight" not in key})
    load_full_state_dict(model, state)
    assert len(fp8_all_gather(model)) == 8
    train(model, ot.SGD(model.parameters(), lr=0.5, momentum=0.9), range(1), grid)
    follows_one_process(model, "fp8_block", 1, 3e-2)


def test_a_model_from_the_meta_device_takes_plain_weights_and_trains_in_fp8(worlds):
    worlds(4).run(from_a_plain_checkpoint)
