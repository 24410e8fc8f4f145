"""What only a GPU can show: synchronisation, graphs, streams, threads and large sizes."""

import concurrent.futures
import contextlib

import pytest
import torch

import octavo.torch as ot
from octavo import Recipe
from tests.support import BF16, FP32, assert_near, assert_same, assert_sum, reference_backend, step
from tests.support.layers import Model, linear_inputs, mlp_inputs, model_step, moe_inputs

pytestmark = [pytest.mark.gpu, pytest.mark.timeout(120)]
recipes = pytest.mark.parametrize("recipe", ["fp8_block", None])


@pytest.fixture(autouse=True)
def _share_the_card():
    yield
    torch.cuda.empty_cache()


@contextlib.contextmanager
def no_synchronisation():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def capture(function):
    """Return a graph of `function`, and the results that each replay overwrites."""
    stream, graph = torch.cuda.Stream(), torch.cuda.CUDAGraph()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        function()
    torch.cuda.synchronize()
    with torch.cuda.graph(graph, stream=stream):
        results = function()
    return graph, results


def grouped_products(x, w, sizes):
    columns, tiles = ot.quantize(x, "fp8_block", 0, sizes), ot.quantize(x, "fp8_tile", 0, sizes)
    rows = ot.grouped_gemm(ot.quantize(x, group_sizes=sizes), ot.quantize(w, "fp8_tile").mT, sizes)
    return rows, ot.grouped_gemm(columns.mT, tiles, sizes)


def randn(*shape):
    return torch.randn(shape, dtype=BF16, device="cuda")


def check_product(target, y, a, b):
    a, b = a.dequantize(torch.float64), b.dequantize(torch.float64)
    assert_sum(y, a @ b, a.abs() @ b.abs(), target.accumulation)


@recipes
def test_a_step_never_waits_for_the_device(gpu_target, recipe):
    model = Model("cuda", recipe=recipe)
    x, sizes = model.inputs(300)
    w, (inputs, dy) = randn(3, 40, 136), mlp_inputs(gpu_target, [20, 0, 15], 40)
    with no_synchronisation():
        results = [*model_step(model, x, sizes).values(), *grouped_products(x, w, sizes)]
        results += step(ot.grouped_mlp, inputs | {"recipe": recipe}, dy).values()
    assert all(result.isfinite().all() for result in results)


@recipes
def test_a_graph_replays_with_new_routing(gpu_target, recipe):
    inputs, dy = moe_inputs(gpu_target, 300)
    inputs["recipe"] = recipe
    graph, results = capture(lambda: step(ot.moe, inputs, dy))
    for low, high in ((0, 4), (3, 4), (-1, 2), (-1, 0)):
        inputs["expert_ids"].random_(low, high)
        graph.replay()
        assert_same(results, step(ot.moe, inputs, dy))


def test_a_graph_replays_with_new_sizes(gpu_target):
    inputs, dy = linear_inputs(gpu_target, 128, sizes=[32, 32, 64])

    def run():
        return step(ot.grouped_linear, inputs, dy), grouped_products(
            inputs["x"], inputs["weight"], inputs["group_sizes"]
        )

    graph, results = capture(run)
    for sizes in ([0, 127, 1], [5, 0, 0], [0, 0, 0]):
        inputs["group_sizes"].copy_(gpu_target.ints(sizes))
        graph.replay()
        assert_same(results, run())


def test_graphs_with_and_without_cached_weights_follow_the_weights(gpu_target):
    model = Model("cuda")
    inputs = model.inputs(150)

    def cached():
        with ot.cached_weights(model):
            return model_step(model, *inputs)

    graphs = [capture(cached), capture(lambda: model_step(model, *inputs))]
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.mul_(2)
    expected = model_step(model, *inputs)
    for graph, results in graphs:
        graph.replay()
        assert_same(results, expected)


def test_a_new_row_count_inside_a_capture_adds_once(gpu_target):
    x, w, out = randn(700, 128), ot.quantize(randn(64, 128), "fp8_tile").mT, torch.ones(700, 64, device="cuda")
    counts = iter((3, 700))

    def run():
        rows = next(counts)
        return ot.gemm(ot.quantize(x[:rows]), w, out=out[:rows], beta=1.0)

    graph, _ = capture(run)
    out.fill_(1)
    graph.replay()
    torch.testing.assert_close(out, ot.gemm(ot.quantize(x), w, out_dtype=FP32) + 1)


def test_two_streams_share_nothing(gpu_target):
    jobs = [(randn(900, 256), randn(3, n, 256), gpu_target.ints([n, 0, 500])) for n in (136, 264)]
    expected, streams = [grouped_products(*job) for job in jobs], [torch.cuda.Stream(), torch.cuda.Stream()]

    def run(repeats):
        main, results = torch.cuda.current_stream(), []
        for stream in streams:
            stream.wait_stream(main)
        for _ in range(repeats):
            for stream, job in zip(streams, jobs, strict=True):
                with torch.cuda.stream(stream):
                    results.append(grouped_products(*job))
        for stream in streams:
            main.wait_stream(stream)
        return results

    assert_same(run(20), expected * 20)
    graph, results = capture(lambda: run(1))
    for _ in range(3):
        graph.replay()
        assert_same(results, expected)


def test_a_new_thread(gpu_target):
    inputs, dy = moe_inputs(gpu_target)
    expected = step(ot.moe, inputs, dy)
    with concurrent.futures.ThreadPoolExecutor(2) as pool:
        assert_same(list(pool.map(lambda _: step(ot.moe, inputs, dy), range(4))), [expected] * 4)


def test_tensors_on_another_gpu_than_the_current(gpu_target):
    if torch.cuda.device_count() < 2:
        pytest.skip("needs two GPUs")
    inputs, dy = linear_inputs(gpu_target)
    got = step(ot.linear, {name: value.to("cuda:1") for name, value in inputs.items()}, dy.to("cuda:1"))
    assert torch.cuda.current_device() == 0
    assert_same(got, step(ot.linear, inputs, dy))


@recipes
def test_every_run_gives_the_same_bits(gpu_target, recipe):
    inputs, dy = moe_inputs(gpu_target, 512, 256, 128, 16, 8)
    inputs["recipe"] = recipe
    first = step(ot.moe, inputs, dy)
    for _ in range(20):
        assert_same(step(ot.moe, inputs, dy), first)


@pytest.mark.parametrize("shape", [(5743, 256, 512), (300, 7168, 576), (8352, 712, 896), (16, 2880, 2880)], ids=str)
def test_large_gemms(gpu_target, shape):
    m, k, n = shape
    a, b = ot.quantize(gpu_target.uneven(m, k)), ot.quantize(gpu_target.uneven(n, k), "fp8_tile").mT
    check_product(gpu_target, ot.gemm(a, b), a, b)


@pytest.mark.parametrize(("groups", "rows", "m", "n"), [(8, 4099, 2048, 768), (1, 147456, 512, 1024)])
def test_large_weight_gradients(gpu_target, groups, rows, m, n):
    size = rows // groups
    dy, x, sizes = randn(rows, m), randn(rows, n), gpu_target.ints([size] * groups)
    got = ot.grouped_gemm(ot.quantize(dy, "fp8_block", 0, sizes).mT, ot.quantize(x, "fp8_tile", 0, sizes), sizes)
    a, b = (t[: size * groups].view(groups, size, -1) for t in (dy, x))
    check_product(gpu_target, got, ot.quantize(a, "fp8_block", -2).mT, ot.quantize(b, "fp8_tile", -2))


@pytest.mark.parametrize(
    "shape", [(4096, 1024, 384, 32, 4), (3001, 520, 1160, 5, 2), (2048, 128, 64, 1024, 8)], ids=str
)
def test_large_moe_layers(gpu_target, shape):
    inputs, dy = moe_inputs(gpu_target, *shape)
    got = step(ot.moe, inputs, dy)
    with reference_backend():
        assert_near(got, step(ot.moe, inputs, dy), 0.015, 0.125)


def test_more_rows_than_a_grid_dimension_holds(gpu_target):
    x, w = randn(65536 * (4 if gpu_target.backend == "reference" else 128) + 131, 32), randn(16, 32)
    recipe = Recipe(batch_invariant=True)
    assert_same(ot.linear(x, w, recipe=recipe)[-300:], ot.linear(x[-300:], w, recipe=recipe))
    tail = ot.quantize(x[-131:], "fp8_block", 0)
    assert_same(ot.quantize(x, "fp8_block", 0).data[-131:].view(torch.uint8), tail.data.view(torch.uint8))


def test_more_than_2_to_the_31_elements(gpu_target):
    if gpu_target.backend != "hopper":
        pytest.skip("the fp32 temporaries of a composed layer would fill the card")
    # One test, so that two workers never hold these tens of gigabytes at once.
    check_last_tokens_alone(tokens=300_000, hidden=7168, width=16, experts=2)
    check_last_tokens_alone(tokens=128, hidden=4096, width=1056, experts=256)


def test_the_triton_kernels_reach_past_2_to_the_31_elements(gpu_target):
    if gpu_target.backend != "triton":
        pytest.skip("the test above covers Hopper")
    x, w, sizes = randn(300_000, 7168), randn(2, 16, 7168), gpu_target.ints([299_872, 128])
    weights, last = ot.quantize(w, "fp8_tile"), x[-128:].clone()
    tail = ot.gemm(ot.quantize(last), weights.split()[1].mT)
    assert_same(ot.grouped_gemm(ot.quantize(x), weights.mT, sizes)[-128:], tail)
    columns, alone = ot.quantize(x, "fp8_block", 0, sizes), ot.quantize(last, "fp8_block", 0)
    gradients = ot.grouped_gemm(columns.mT, ot.quantize(x[:, :16], "fp8_tile", 0, sizes), sizes)
    assert_same(gradients[1], ot.gemm(alone.mT, ot.quantize(last[:, :16], "fp8_tile", 0)))
    a, b = ot.quantize(x[:, :16]), ot.quantize(w[0].mT, "fp8_tile").mT
    assert_same(ot.gemm(a, b, out=x)[-128:], ot.gemm(ot.quantize(last[:, :16]), b))


def check_last_tokens_alone(tokens, hidden, width, experts):
    ids = torch.zeros(tokens, 1, dtype=torch.int64, device="cuda")
    ids[-128:] = experts - 1
    x, weights = randn(tokens, hidden), torch.rand(tokens, 1, device="cuda")
    gate_up, down = randn(experts, 2 * width, hidden).mul_(0.02), randn(experts, hidden, width).mul_(0.02)
    whole = step(ot.moe, {"x": x, "expert_ids": ids, "expert_weights": weights, "gate_up": gate_up, "down": down}, x)
    last = {"x": x[-128:], "expert_ids": ids[-128:] * 0, "expert_weights": weights[-128:]}
    alone = step(ot.moe, last | {"gate_up": gate_up[-1:], "down": down[-1:]}, x[-128:])
    assert_same({name: whole[name][-len(value) :] for name, value in alone.items()}, alone)
    del whole
    assert_same(ot.linear(x, gate_up[-1])[-128:], ot.linear(x[-128:], gate_up[-1]))


def test_no_temporary_is_the_number_of_groups_times_the_input(gpu_target):
    inputs, dy = linear_inputs(gpu_target, 4096, 256, 256, [64] * 64)
    step(ot.grouped_linear, inputs, dy)
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    step(ot.grouped_linear, inputs, dy)
    assert torch.cuda.max_memory_allocated() - before < 64 * 4096 * 256 * 4
