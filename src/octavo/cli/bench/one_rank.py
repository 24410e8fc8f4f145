"""A mesh of this process alone, on which a benchmark pays for the parallel machinery but not for a network."""

import contextlib
import os
from typing import Any

import torch.distributed as dist

from octavo.cli.bench.case import device

# Leaving it ends the process group, if `mesh` has started one.
LIFETIME = contextlib.ExitStack()


def mesh() -> Any:
    """Its collectives are NCCL's on a GPU."""
    kind = device().type
    if not dist.is_initialized():
        for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
            os.environ.setdefault(name, "lo")
        dist.init_process_group("nccl" if kind == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
        LIFETIME.callback(dist.destroy_process_group)
    return dist.init_device_mesh(kind, (1,))
