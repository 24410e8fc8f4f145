"""Converts between a parallel model's state and the plain model's, whose joined weights have another order."""

from collections.abc import Mapping

import torch
from torch import Tensor, nn
from torch.distributed.tensor import DTensor, distribute_tensor

from octavo.torch.distributed.parallel import shards
from octavo.torch.distributed.parallel.linear import InterleavedLinear, ShardedLinear
from octavo.torch.ops.linear.delayed import DelayedState


def full_state_dict(model: nn.Module) -> dict[str, Tensor]:
    """Return, on every rank and on the CPU, the `state_dict` that `model` would have if it were not distributed."""
    renamed, state = _renamed(model), {}
    for key, value in model.state_dict().items():
        whole = (value.full_tensor() if isinstance(value, DTensor) else value).to("cpu", copy=True)
        name, parts = renamed.get(key, (key, None))
        state[name] = whole if parts is None else shards.separate(whole, parts)
    return state


def load_full_state_dict(model: nn.Module, state: Mapping[str, Tensor]) -> None:
    """Undo `full_state_dict`: load a plain model's `state_dict`, which every rank has, into a distributed one.

    As in `load_state_dict`, delayed scaling starts afresh where `state` has no scales.
    """
    renamed, own, afresh = _renamed(model), model.state_dict(), _without_scales(model, state)
    keys = {renamed.get(key, (key, None))[0]: key for key in own if key not in afresh}
    if keys.keys() != state.keys():
        missing, unexpected = sorted(keys.keys() - state.keys()), sorted(state.keys() - keys.keys())
        raise ValueError(f"state must have the plain model's keys, but lacks {missing} and has {unexpected} too")
    for name, key in keys.items():
        if state[name].shape != own[key].shape:
            raise ValueError(f"state[{name!r}] must have shape {list(own[key].shape)}, got {list(state[name].shape)}")
        if own[key].is_meta:
            raise ValueError(f"{key} is on the meta device; give the model memory first, with to_empty")
    with torch.no_grad():
        for scaling in afresh.values():
            scaling.reset_parameters()
        for name, key in keys.items():
            value, target = state[name].to(own[key].device), own[key]
            if key in renamed:
                value = shards.interleave(value, renamed[key][1])
            if isinstance(target, DTensor):
                value = distribute_tensor(value, target.device_mesh, target.placements, src_data_rank=None)
            target.copy_(value)


def _without_scales(model: nn.Module, state: Mapping[str, Tensor]) -> dict[str, DelayedState]:
    """Return, by the key of each of its buffers, each `DelayedState` of which `state` has nothing."""
    owners = {
        id(buffer): each for each in model.modules() if isinstance(each, DelayedState) for buffer in each.buffers()
    }
    given = {key.rpartition(".")[0] for key in state}
    return {
        key: owners[id(value)]
        for key, value in model.state_dict(keep_vars=True).items()
        if id(value) in owners and key.rpartition(".")[0] not in given
    }


def _renamed(model: nn.Module) -> dict[str, tuple[str, tuple[int, ...]]]:
    """Return the plain key and the parts of each interleaved parameter."""
    renamed = {}
    parts = {
        id(parameter): module.parts
        for module in model.modules()
        if isinstance(module, InterleavedLinear)
        for parameter in module.parameters(recurse=False)
    }
    # Wrappers, such as those of recompute, make a key differ from its module's path.
    for key, value in model.state_dict(keep_vars=True).items():
        if id(value) in parts:
            prefix, dot, name = key.rpartition(".")
            renamed[key] = prefix + dot + ShardedLinear.NAMES[InterleavedLinear.NAMES.index(name)], parts[id(value)]
    return renamed
