"""Collectives that differ between PyTorch's releases, or need care."""

import math

import torch.distributed as dist
from torch import Tensor

# PyTorch 2.13 warns of the names that 2.11 has.
all_gather = getattr(dist, "all_gather_single", dist.all_gather_into_tensor)
reduce_scatter = getattr(dist, "reduce_scatter_single", dist.reduce_scatter_tensor)


def share_amax(amax: Tensor, group: dist.ProcessGroup) -> Tensor:
    """Overwrite `amax` with the largest that any rank has. A collective may drop a NaN, so it becomes an infinity."""
    dist.all_reduce(amax.nan_to_num_(math.inf, math.inf), dist.ReduceOp.MAX, group)
    return amax
