"""The algorithms that need GPUs, on stand-ins. This tests their orders, layouts and barriers, but not their streams."""

import warnings

import pytest
import torch

import octavo.torch.distributed as od
from tests.support.sharded_gemms import OPS, check
from tests.support.shared_memory import emulated_gpu

pytestmark = pytest.mark.slow
BLOCKS = "fp8_block", "fp8_tile"


def changing_sizes(algo):
    with emulated_gpu(), od.CommContext() as ctx, warnings.catch_warnings(action="error"):
        for m in (0, 2, 270, 13):
            for op in OPS:
                check(ctx, op, algo, m, 21, 140, BLOCKS)


@pytest.mark.parametrize("algo", od.ALGORITHMS[1:])
def test_sizes_that_change_and_grow(world, algo):
    world.run(changing_sizes, algo)


def other_operands():
    with emulated_gpu(), od.CommContext() as ctx:
        for op in OPS[:2]:
            check(ctx, op, "atomic_p2p", 40, 24, 140, epilogue="gelu", transposed=True)
        with warnings.catch_warnings(action="error"):
            check(ctx, OPS[0], "atomic_p2p", 40, 24, 140, epilogue="gradient", transposed=True)
            check(ctx, OPS[1], "atomic_p2p", 48, 24, 140, epilogue="gradient", transposed=True)
            check(ctx, OPS[1], "atomic_p2p", 40, 24, 140, ("nvfp4", "nvfp4"), transposed=True)
        with pytest.warns(RuntimeWarning, match="split schedule.*decoded"):
            check(ctx, OPS[0], "atomic_p2p", 40, 24, 140, ("nvfp4", "nvfp4"))
        with pytest.warns(RuntimeWarning, match="split schedule"):
            check(ctx, OPS[1], "atomic_p2p", 40, 24, 140, dtype=torch.float32)


def test_the_atomic_gemm_takes_other_operands_or_says_why_not(worlds):
    worlds(2).run(other_operands)


def without_a_switch():
    with emulated_gpu(multicast=False), od.CommContext() as ctx:
        for op in OPS:
            with pytest.raises(RuntimeError, match="NVLink multicast"):
                check(ctx, op, "split_multicast", 8, 8, 8)
        assert ctx.timeout(torch.device("cpu")) == 60


def test_ranks_without_a_switch_are_told(worlds):
    worlds(2).run(without_a_switch)
