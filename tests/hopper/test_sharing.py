"""GEMMs that share the card: tiles are claimed in memory that nobody clears, and SMs are left free on request."""

import pytest
import torch

import octavo.torch as ot
from octavo.cli.bench import sharing
from octavo.hopper import driver, gemm, program, tiles
from octavo.symbols import traced
from octavo.torch import _private, bridge
from tests.emulator import EmulatedDevice
from tests.support import FP32, assert_same, launches

START = 0xFFF97FC57F000000 - 2**64


@pytest.mark.parametrize("leftover", [0, -1, START - 1, START + 2**20])
def test_claims_start_from_any_leftover_and_leave_no_count(hopper_target, context, force_tile, monkeypatch, leftover):
    context.sm_count, word = 4, hopper_target.ints([leftover], torch.int64)
    force_tile(tiles.NARROW)
    x, w = (torch.randint(-2, 3, (rows, 16)).to(hopper_target.device, FP32) for rows in (600, 130))
    quantized = ot.quantize(x), ot.quantize(w, "fp8_tile")
    left, right = (launches.scaled(q).operand(context) for q in quantized)
    monkeypatch.setattr(context, "empty", lambda shape, dtype: context.array(word))
    out = x.new_ones(600, 130)
    gemm.multiply(context, gemm.dense(600), left, right, context.array(out), False, beta=2.0)
    assert_same(out, x @ w.mT + 2)
    assert word.item() == 0


def test_pytorchs_carve_out_reaches_the_device(monkeypatch):
    whole = EmulatedDevice(132)
    monkeypatch.setattr(driver, "device", lambda index: whole)
    monkeypatch.setattr(_private, "raw_stream", lambda index: 0)
    try:
        torch._C._set_sm_carveout_experimental(16)
        assert bridge.locate(torch.device("cuda", 0))[0].spare_sms == 16
    finally:
        torch._C._set_sm_carveout_experimental(None)
    assert bridge.locate(torch.device("cuda", 0))[0] is whole and whole.spare_sms == 0


@pytest.mark.parametrize(("spare", "ctas"), [(15, 116), (500, 2)])
def test_layers_leave_the_carve_out_free(monkeypatch, spare, ctas):
    launches.pretend(monkeypatch, "hopper")
    device, launch, seen = bridge.locate(None)[0], program.Context.launch, []

    def note(context, kernel, count, arguments, **options):
        if "work" in arguments:
            seen.append((traced(count), bool(traced(arguments["work"]["leaves_sms"]))))
        launch(context, kernel, count, arguments, **options)

    monkeypatch.setattr(program.Context, "launch", note)
    x, w = (torch.empty(2048, 2048, dtype=torch.bfloat16, requires_grad=True) for _ in range(2))
    for device.spare_sms, expected in ((0, (128, False)), (spare, (ctas, True))):
        seen.clear()
        ot.linear(x, w).backward(x.detach())
        assert seen == [expected] * 3


def test_a_gemm_beside_held_sms_and_in_a_graph_keeps_its_bits(gpu_target):
    q = ot.quantize(gpu_target.randn(4096, 4096), "fp8_tile")
    expected, graph = ot.gemm(q, q.mT), torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        out = ot.gemm(q, q.mT)
    for _ in range(5):
        out.fill_(torch.nan)
        if gpu_target.backend == "hopper":
            with torch.cuda.stream(torch.cuda.Stream()):
                sharing.occupy(1e-3)
        graph.replay()
        assert_same(out, expected)
