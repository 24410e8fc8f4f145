"""What holds for all the fused ops' kernels together: bounds, compiles, graphs, streams, threads and devices."""

import importlib
import random
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
import torch

import octavo.torch as ot
from octavo.torch.ops.qk_norm.api import split_normed
from octavo.torch.triton import devices
from tests.support import BF16, FP32, Target, assert_same, step
from tests.support.graphs import capture
from tests.torch.triton import ragged_ops

compiler = pytest.importorskip("triton.backends.compiler")
launcher = pytest.importorskip("octavo.torch.triton.launcher")
CUDA = Target("triton", "cuda")
OPS = ("activation", "dropout", "multi_tensor", "norm", "permute", "qk_norm", "rope", "route", "softmax")


def block(x, weight, angles, sizes, seed):
    """Every op with a gradient, on x [T, 64]."""
    y = ot.activation(ot.rms_norm(x, weight), "gelu", bias=weight)
    y = ot.rope(y.unflatten(1, (4, 16)), angles)
    y = torch.cat(split_normed(y, [2, 1, 1], (weight[:16], weight[16:32]), 1e-5, angles), 1).flatten(1)
    ids, weights = ot.route(y, 2)
    order = ot.sort_tokens(ids, 64)
    y = ot.unpermute(ot.permute(ot.softmax(y), order), order, weights)
    y = ot.unpad_groups(ot.pad_groups(y, sizes, 4)[0], sizes, 4, len(y))
    return ot.dropout(ot.sort_chunks(y, sizes, sizes.argsort(stable=True))[0], 0.1, seed=seed)


def prepare(target, tokens, sizes=None):
    """Return a function that takes a step of `block` and the norm of its gradients, and the group sizes it reads."""
    inputs = {"x": target.randn(tokens, 64), "weight": target.randn(64)}
    angles, seed = target.randn(tokens, 8, dtype=FP32), target.ints([7], torch.int64)
    sizes = target.ints(sizes or [1, 0, tokens - 1])

    def run():
        results = step(lambda x, weight: block(x, weight, angles, sizes, seed), inputs, inputs["x"])
        return results | {"norm": ot.l2_norm(results.values())}

    return run, sizes


@pytest.fixture
def launches(monkeypatch):
    """The kernels and arguments of an sm_90's launches, of which none runs."""
    found = []
    monkeypatch.setenv("OCTAVO_BACKEND", "triton")
    monkeypatch.setattr(devices, "refusal", lambda device: None)
    monkeypatch.setattr(devices, "capability", lambda device: 90)
    monkeypatch.setattr(launcher, "launch", lambda kernel, _, __, *arguments: found.append((kernel, arguments)))
    return found


def test_the_ragged_script_stays_in_bounds(triton_target):
    ragged_ops.main(triton_target.device)


def test_the_ragged_script_launches_every_kernel(launches):
    ragged_ops.main("cpu")
    for op in OPS:
        module = importlib.import_module(f"octavo.torch.ops.{op}.triton_kernel")
        own = [value.fn for value in vars(module).values() if type(value).__name__ == "JITFunction"]
        kernels = {fn for fn in own if fn.__module__ == module.__name__ and not fn.__name__.startswith("_")}
        assert kernels and kernels <= {kernel.fn for kernel, _ in launches}, op


def test_no_token_count_between_two_others_selects_a_variant(launches):
    def variants(*counts):
        for tokens in counts:
            prepare(Target("triton", "cpu"), tokens)[0]()
        return {(kernel.fn, arguments[-1]) for kernel, arguments in launches}

    assert variants(2, 8192) == variants(129, *random.Random(0).sample(range(2, 8192), 10))


@pytest.mark.slow
def test_routing_and_the_norm_of_a_list_compile_to_whole_vectors(launches):
    logits = torch.zeros(3, 256, requires_grad=True)
    ot.route(logits, 8, score="sigmoid", groups=8, top_groups=4)[1].sum().backward()
    ot.l2_norm([torch.zeros(5, dtype=BF16)] * 3)
    kernels = [launcher.build(*launch, compiler.GPUTarget("cuda", 90, 32)) for launch in launches]
    forward, backward, squares, _ = (kernel.asm["ptx"] for kernel in kernels)
    assert "ld.global.v4" in forward and "st.global.v4" in backward and ".v4.b32" in squares
    # Scratch memory would come from Triton's global allocator, which belongs to the user.
    assert not any(kernel.metadata.global_scratch_size for kernel in kernels)


@pytest.mark.gpu
class TestOnGpu:
    def test_more_tiles_of_rows_than_a_grids_second_axis_holds(self):
        x = torch.randn(65536 * 64 + 5, 32, device="cuda", dtype=BF16)
        angles, positions = torch.rand(1, 16, device="cuda"), torch.zeros(len(x), dtype=torch.int32, device="cuda")
        for function in (
            lambda x: ot.rms_norm(x, angles.repeat(1, 2)[0]),
            lambda x: ot.activation(x, "gelu"),
            lambda x: ot.softmax(x),
            lambda x: ot.rope(x[:, None], angles, positions=positions[: len(x)])[:, 0],
            lambda x: ot.route(x, 8)[1].repeat(1, 4),
        ):
            whole = step(function, {"x": x}, x)
            assert_same({name: t[-69:] for name, t in whole.items()}, step(function, {"x": x[-69:]}, x[-69:]))

    def test_the_norm_of_q_and_k_of_more_than_2_to_the_31_elements(self):
        qkv = torch.randn(2**17 + 1, 4, 34, 128, device="cuda", dtype=BF16)
        weights, angles = (CUDA.randn(128), CUDA.randn(128)), CUDA.randn(4, 64, dtype=FP32)

        def last(qkv):
            results = step(lambda x: split_normed(x, [32, 1, 1], weights, 1e-5, angles)[0], {"x": qkv}, qkv[:, :, :32])
            return {name: t[-1].clone() for name, t in results.items()}

        assert_same(last(qkv), last(qkv[-1:]))

    def test_a_graph_captured_at_a_new_token_count_replays_with_new_sizes(self, gpu_target):
        prepare(gpu_target, 100)[0]()
        (run, sizes), graph = prepare(gpu_target, 128, [32, 32, 64]), torch.cuda.CUDAGraph()
        with torch.cuda.graph(graph):
            results = run()
        sizes.copy_(gpu_target.ints([0, 127, 1]))
        graph.replay()
        assert_same(results, run())

    def test_two_streams_equal_serial_runs_also_in_one_graph(self):
        runs, side = [prepare(CUDA, tokens)[0] for tokens in (100, 777)], torch.cuda.Stream()
        serial = [run() for run in runs]

        def both():
            side.wait_stream(torch.cuda.current_stream())
            with torch.cuda.stream(side):
                first = runs[0]()
            second = runs[1]()
            torch.cuda.current_stream().wait_stream(side)
            return [first, second]

        for _ in range(100):
            assert_same(both(), serial)
        graph, results = capture(both)
        for _ in range(3):
            graph.replay()
            assert_same(results, serial)

    def test_a_new_thread_needs_no_context_and_no_allocator(self):
        from triton.runtime import _allocation

        (run, _), before = prepare(CUDA, 100), _allocation._allocator.get()
        with ThreadPoolExecutor(1) as pool:
            assert_same(pool.submit(run).result(), run())
        assert _allocation._allocator.get() is before

    def test_a_kernel_may_be_the_first_work_of_the_backward_thread(self):
        code = (
            "import torch, octavo.torch as ot; x = torch.ones(64, device='cuda', requires_grad=True); "
            "y = ot.dropout(x); y.backward(x.detach()); assert torch.equal(x.grad, y)"
        )
        subprocess.run([sys.executable, "-c", code], cwd=Path(ot.__file__).parents[2], timeout=120, check=True)

    @pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
    def test_kernels_run_on_the_tensors_device(self):
        results = []
        for device in ("cuda:0", "cuda:1"):
            torch.manual_seed(0)
            results.append(prepare(Target("triton", device), 64)[0]())
        assert_same(*results)
        assert results[1]["y"].device.index == 1 and torch.cuda.current_device() == 0
