"""Processes that take turns on one card interrupt each other's kernels, which opens races that are otherwise rare."""

import math

import pytest
import torch
import torch.distributed as dist

import octavo.torch as ot
from tests.support.ranks import World


def multiply(target, rounds):
    """Return how many products differed from the first, on each of two streams."""
    q = ot.quantize(target.randn(4096, 4096), "fp8_tile")
    expected, streams = ot.gemm(q, q.mT), [torch.cuda.Stream() for _ in range(2)]
    outs, wrong = expected.new_empty(2, *expected.shape), target.ints([0, 0])
    torch.cuda.synchronize()
    dist.barrier()
    for _ in range(rounds):
        for stream, out, count in zip(streams, outs, wrong, strict=True):
            with torch.cuda.stream(stream):
                # A tile that is stored in another's place leaves its own unwritten.
                count += (ot.gemm(q, q.mT, out=out.fill_(math.nan)) != expected).any()
    torch.cuda.synchronize()
    return wrong.tolist()


@pytest.mark.slow
def test_gemms_that_are_interrupted_end_with_the_same_bits(gpu_target):
    with World(4, environment={"OCTAVO_BACKEND": gpu_target.backend}) as world:
        rounds = 5000 if gpu_target.backend == "hopper" else 100
        assert world.run(multiply, gpu_target, rounds, timeout=120) == [[0, 0]] * 4
