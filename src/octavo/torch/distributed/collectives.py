"""Collectives that differ between PyTorch's releases, or need care."""

import math
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

# PyTorch 2.13 warns of the names that 2.11 has.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def all_to_all(outs: list[Tensor], parts: list[Tensor], group: dist.ProcessGroup, async_op: bool) -> Any:
    """`dist.all_to_all` of any numbers of rows. Gloo takes those only in one tensor, so there it ends at once."""
    if _is_nccl(group, outs[0]):
        return dist.all_to_all(outs, parts, group, async_op)
    coming, going = [len(each) for each in outs], [len(each) for each in parts]
    whole = outs[0].new_empty(sum(coming), *outs[0].shape[1:])
    dist.all_to_all_single(whole, torch.cat(parts), coming, going, group)
    torch.split_with_sizes_copy(whole, coming, out=outs)
    return None


def _is_nccl(group: dist.ProcessGroup, x: Tensor) -> bool:
    return f"{x.device.type}:nccl" in dist.get_backend_config(group)


def share_amax(amax: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Overwrite `amax` with the largest that any rank has. A collective may drop a NaN, so it becomes an infinity."""
    dist.all_reduce(amax.nan_to_num_(math.inf, math.inf), dist.ReduceOp.MAX, group)
    return amax
