"""Stands in for a GPU on a rank: symmetric memory is files that all ranks map, and kernels run on the emulator."""

import contextlib
import os
import types
import uuid
from unittest import mock

import torch
import torch.distributed as dist

from octavo.torch import bridge
from octavo.torch.distributed import workspace
from tests.emulator import EmulatedDevice


class _Memory:
    """Both PyTorch's module and its handle of the latest buffer."""

    def __init__(self, multicast):
        self.multicast_ptr = int(multicast)

    def empty(self, size, dtype, device):
        self.path = f"{os.environ['RANKS_FOLDER']}/{uuid.uuid4()}"
        return torch.from_file(self.path, shared=True, size=size, dtype=dtype).fill_(255)

    def rendezvous(self, local, group):
        self.group, paths = group, [None] * group.size()
        dist.all_gather_object(paths, self.path, group)
        self.buffers = [torch.from_file(path, shared=True, size=len(local), dtype=local.dtype) for path in paths]
        return self

    def get_buffer(self, rank, shape, dtype):
        return self.buffers[rank]

    def barrier(self, channel=0, timeout_ms=1):
        assert isinstance(timeout_ms, int) and timeout_ms > 0
        dist.barrier(self.group)

    def _twins(self, x):
        assert x.is_contiguous() and x.data_ptr() % 16 == 0 and x.nbytes % 16 == 0
        return [buffer.view(x.dtype).as_strided(x.shape, x.stride(), x.storage_offset()) for buffer in self.buffers]

    def multimem_all_gather_out(self, source, group_name, out):
        self.barrier()
        for twin in self._twins(out):
            twin.chunk(self.group.size())[self.group.rank()].copy_(source.clone())
        self.barrier()

    def multimem_one_shot_reduce_out(self, source, op, root, group_name, out):
        assert op == "sum" and out.shape == source.shape and source.dtype in (torch.bfloat16, torch.float32)
        self.barrier()
        if root == self.group.rank():
            out.copy_(torch.stack(self._twins(source)).sum(0))
        self.barrier()


@contextlib.contextmanager
def emulated_gpu(multicast=True):
    memory, device = _Memory(multicast), EmulatedDevice()
    ops = {name: getattr(memory, name) for name in ("multimem_all_gather_out", "multimem_one_shot_reduce_out")}
    with (
        mock.patch.multiple(workspace, symmetric=memory, refusal=lambda *_: None, _LEAST_BYTES=256),
        mock.patch.multiple(bridge, refusal=lambda _: None, locate=lambda _: (device, 0)),
        mock.patch.object(torch.ops, "symm_mem", types.SimpleNamespace(**ops)),
        # Only the atomic GEMM needs the emulator, and each other kernel would have to be compiled for it.
        mock.patch.dict(os.environ, OCTAVO_BACKEND="reference"),
    ):
        yield
