"""Lets a library that assumes CUDA run on the CPU. It changes PyTorch for good, so it is for a process of its own."""

import contextlib
import functools
from unittest import mock

import torch
import torch.distributed as dist
from torch import Tensor

FACTORIES = "tensor", "zeros", "ones", "empty", "full", "arange", "zeros_like", "empty_like"
GATHERS = "all_gather_single_coalesced", "allgather_into_tensor_coalesced"


class Stream:
    """The CPU works in order, so there is never anything to wait for."""

    def __init__(self, *_, **__):
        pass

    def record_event(self, *_):
        return self

    wait_stream = wait_event = synchronize = record = wait = __init__


def on_cpu(factory):
    @functools.wraps(factory)
    def call(*args, **keywords):
        keywords.pop("pin_memory", None)
        if str(keywords.get("device")).startswith("cuda"):
            keywords["device"] = "cpu"
        return factory(*args, **keywords)

    return call


def install():
    """`torch.cuda.is_available()` stays False, and the GPU's generator is the CPU's."""
    for name in FACTORIES:
        setattr(torch, name, on_cpu(getattr(torch, name)))
    kind = Tensor.type
    Tensor.type = lambda x, *a, **k: kind(x, *a, **k) if a or k else kind(x).replace("torch.", "torch.cuda.")
    Tensor.cuda = torch.nn.Module.cuda = lambda x, *_, **__: x
    Tensor.record_stream = lambda *_: None
    # Megatron makes a list of its sizes only when it fetches them from a GPU.
    exchange = dist.all_to_all_single

    def all_to_all(*args, **keywords):
        return exchange(*args, **{k: v.tolist() if isinstance(v, Tensor) else v for k, v in keywords.items()})

    dist.all_to_all_single = all_to_all
    # Gloo's coalesced gather takes all its tensors to be of one dtype, and Megatron mixes bytes with BF16.
    name = next(name for name in GATHERS if hasattr(dist.ProcessGroup, name))
    gather = getattr(dist.ProcessGroup, name)

    def one_by_one(group, outputs, inputs, options):
        for output, shard in zip(outputs, inputs, strict=True):
            (work := gather(group, [output], [shard], options)).wait()
        return work

    setattr(dist.ProcessGroup, name, one_by_one)
    cuda = torch.cuda
    cuda.current_device, cuda.device_count, cuda.max_memory_allocated = (lambda: "cpu"), (lambda: 0), (lambda: 0)
    cuda.Stream = cuda.Event = cuda.current_stream = cuda.default_stream = cuda.synchronize = Stream
    cuda.stream = contextlib.nullcontext
    cuda.nvtx = mock.Mock(range=contextlib.nullcontext)
    cuda.manual_seed = torch.default_generator.manual_seed
    cuda.get_rng_state = cuda.random.get_rng_state = lambda device=None: torch.get_rng_state()
    torch._C._cuda_setRNGState = torch.set_rng_state
    cuda.device = contextlib.nullcontext
    cuda._lazy_call = lambda function, **_: function()
