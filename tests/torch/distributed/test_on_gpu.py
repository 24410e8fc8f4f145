"""Two processes share one card, over gloo and symmetric memory. They take turns, so this tests no overlap."""

import copy
import datetime
import itertools
import os
import random
import signal
import time

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor.parallel import parallelize_module

import octavo.torch as ot
import octavo.torch.distributed as od
from octavo.torch import bridge, host
from octavo.torch.distributed import atomic, chunks
from octavo.torch.distributed.parallel.streams import Streams
from octavo.torch.distributed.schedules import Product
from octavo.torch.ops.gemm.reference import Options
from tests.support.parallel import close, expert_step, mine
from tests.support.ranks import RankError, World
from tests.support.sharded_gemms import OPS, check, check_kept_rows

pytestmark = pytest.mark.gpu
SHARING = {"TORCH_SYMM_MEM_ALLOW_OVERLAPPING_DEVICES": "1"}
P2P, BLOCKS = ("split_p2p", "atomic_p2p"), ("fp8_block", "fp8_tile")
PATIENCE = 20


@pytest.fixture(autouse=True)
def _hopper():
    if refusal := bridge.refusal(torch.device("cuda", 0)):
        pytest.skip(refusal)


@pytest.fixture(scope="module")
def shared_pair():
    worlds = []
    yield worlds
    for world in worlds:
        world.close()


@pytest.fixture
def pair(shared_pair):
    if not shared_pair or not shared_pair[-1].alive:
        shared_pair.append(World(2, PATIENCE, SHARING))
    return shared_pair[-1]


def changing_sizes(algo, calls):
    """Small integers make every sum exact. Nothing waits for the GPU until the end, so calls run into each other."""
    n, k, most, draw = 256, 256, 9000, random.Random(0)
    x, w = [torch.randint(-1, 2, shape, device="cuda").bfloat16() for shape in ((2, most, k), (2, n, k))]
    wrong = torch.zeros(calls, dtype=torch.bool, device="cuda")
    with od.CommContext() as ctx:
        b, q = ot.quantize(w[ctx.rank], "fp8_tile").mT, [ot.quantize(part) for part in x]
        gathered, summed = x[0] @ w[ctx.rank].mT, (x @ w.mT).sum(0)
        for call in range(calls):
            # Sizes creep up, so that the buffers grow on the way.
            m = draw.choice([draw.randrange(4), *[draw.randrange(most * (call + 1) // calls)] * 4])
            op, start, sizes = OPS[call % 3], draw.randrange(most - m), ctx.shard_sizes(m)
            rows, mine = slice(start, start + m), chunks.spans(sizes)[ctx.rank]
            if op == "all_gather_gemm":
                a = chunks.split(q[0], [start, *sizes])[1 + ctx.rank]
                got, want = od.all_gather_gemm(ctx, a, b, algo, sizes=sizes), gathered[rows]
            else:
                got = getattr(od, op)(ctx, chunks.split(q[ctx.rank], [start, m])[1], b, algo)
                want = summed[rows][mine] if op == "gemm_reduce_scatter" else summed[rows]
            assert got.shape == want.shape
            wrong[call] = (got != want).any()
        return wrong.nonzero().flatten().tolist()


@pytest.mark.parametrize("algo", P2P)
def test_a_thousand_calls_of_changing_size(pair, algo):
    assert pair.run(changing_sizes, algo, 1000, timeout=60) == [[], []]


def each_op(algo):
    with od.CommContext() as ctx:
        for op in OPS:
            check(ctx, op, algo, 1001, 520, 512, BLOCKS, device="cuda")
            check(ctx, op, algo, 1, 520, 512, BLOCKS, device="cuda", comm_sm_count=8)
            check(ctx, op, algo, 600, 520, 512, device="cuda", epilogue="gelu")
        check_kept_rows(ctx, algo, "cuda")


@pytest.mark.parametrize("algo", ["default", *P2P])
def test_each_op(pair, algo):
    pair.run(each_op, algo, timeout=60)


def full_card():
    """Each GEMM has several waves, so its chunks must travel while it holds its SMs. The stream is not the current."""
    with od.CommContext() as ctx:
        stream = torch.cuda.Stream()
        x, w = torch.randn(2, 8192, 2048, device="cuda").bfloat16(), torch.randn(4096, 2048, device="cuda").bfloat16()
        a, b = ot.quantize(x[ctx.rank]), ot.quantize(w, "fp8_tile").mT
        products = [ot.gemm(ot.quantize(part), b) for part in x]
        total = products[0] + products[1]
        expected = torch.cat(products), total.chunk(2)[ctx.rank], total
        for algo, (op, want) in itertools.product(P2P, zip(OPS, expected, strict=True)):
            stream.wait_stream(torch.cuda.current_stream())
            got = getattr(od, op)(ctx, a, b, algo, stream=stream)
            stream.synchronize()
            assert torch.equal(got, want), (algo, op)


def test_gemms_that_fill_the_card_on_a_stream(pair):
    pair.run(full_card, timeout=60)


def multicast_or_refusal():
    with od.CommContext() as ctx:
        for op in OPS:
            with pytest.raises(RuntimeError, match="NVLink multicast"):
                check(ctx, op, "split_multicast", 64, 64, 64, device="cuda")


def test_one_card_has_no_multicast(pair):
    pair.run(multicast_or_refusal, timeout=30)


def masks_and_messages():
    group = dist.new_group(backend="nccl", timeout=datetime.timedelta(seconds=PATIENCE))
    mesh, x, masks = DeviceMesh.from_group(group, "cuda"), torch.ones(4096, device="cuda"), []
    torch.cuda.set_sync_debug_mode("error")
    try:
        assert host.exchange(group, dist.get_rank()) == [0, 1]
        for shared in (True, False):
            torch.manual_seed(shared * dist.get_rank())
            Streams(dropout := torch.nn.Dropout(), mesh, shared)
            masks += [dropout(x), dropout(x)]
    finally:
        torch.cuda.set_sync_debug_mode("default")
    return torch.stack(masks).bool().cpu()


def test_ranks_compare_and_reseed_with_no_wait_for_the_gpu(pair):
    """NCCL cannot join two ranks on one card, so this also shows that it is never asked to."""
    first, second = pair.run(masks_and_messages, timeout=60)
    assert torch.equal(first[:2], second[:2])
    for one, other in (first[:2], first[2:], (first[2], second[2])):
        assert abs((one == other).float().mean() - 0.5) < 0.05


def experts_in_chunks():
    mesh, made = DeviceMesh.from_group(dist.group.WORLD, "cuda"), {"device": "cuda", "dtype": torch.bfloat16}
    torch.manual_seed(0)
    plain = ot.Experts(8, 512, 256, **made)
    for count, reach in itertools.product((None, 2, 3), (8, 5)):
        style = od.ExpertParallel(chunks=count)
        model, (x, dy) = (
            parallelize_module(copy.deepcopy(plain), mesh, style, src_data_rank=None),
            torch.randn(2, 5000, 512, **made),
        )
        inputs = x, torch.randint(-1, reach, (5000, 3), device="cuda"), torch.rand(5000, 3, device="cuda"), dy
        ours, theirs = expert_step(model, *[mine(each, 0) for each in inputs]), expert_step(plain, *inputs)
        for got, expected in zip(ours, theirs, strict=True):
            close(got, mine(expected, 0), 2**-6)
        close(2 * model.down_proj.grad.to_local(), mine(plain.down_proj.grad, 0), 2**-5)
        plain.zero_grad()


def test_experts_exchange_chunks_on_their_streams(pair):
    pair.run(experts_in_chunks)


def lose_a_rank():
    a = torch.ones(128, 128, device="cuda", dtype=torch.bfloat16)
    ctx = od.CommContext(timeout=3)
    # Kernels are loaded first, so that neither rank is late for the other.
    ot.gemm(a, a)
    dist.barrier()
    od.all_gather_gemm(ctx, a, a, "split_p2p", sizes=[128, 128]).cpu()
    dist.barrier()
    if ctx.rank:
        os.kill(os.getpid(), signal.SIGKILL)
    start = time.monotonic()
    with pytest.raises(RuntimeError):
        od.all_gather_gemm(ctx, a, a, "split_p2p", sizes=[128, 128]).cpu()
    # Freeing symmetric memory on a device that has faulted can end the process before it replies.
    globals()["kept"] = ctx
    return time.monotonic() - start


def test_a_killed_rank_is_an_error_on_the_other(pair):
    with pair:
        waited, lost = pair.outcomes(lose_a_rank, timeout=40)
    assert isinstance(lost, RankError)
    assert not isinstance(waited, RankError), waited
    assert waited < PATIENCE


def on_nccl_then_without_a_flag():
    group = dist.new_group(backend="nccl", timeout=datetime.timedelta(seconds=PATIENCE))
    with od.CommContext(group) as ctx:
        assert ctx.timeout(torch.device("cuda", 0)) == PATIENCE
        for op in OPS:
            check(ctx, op, "default", 1001, 520, 512, BLOCKS, device="cuda")
    dist.destroy_process_group(group)
    x = torch.ones(2, 128, 128, device="cuda", dtype=torch.bfloat16)
    product = Product(x[0], torch.empty_like(x).flatten(0, 1), Options())
    atomic.multiply(x, product, atomic.new_flags(2, x.device), [128, 128], [0, 1], True, 0.2)
    with pytest.raises(RuntimeError, match="CUDA"):
        torch.cuda.synchronize()


def test_default_on_nccl_and_then_the_time_limit():
    """In one process, which the time limit's error leaves with no usable device."""
    with World(1, PATIENCE, {"NCCL_SOCKET_IFNAME": "lo"}) as world:
        world.run(on_nccl_then_without_a_flag, timeout=60)
