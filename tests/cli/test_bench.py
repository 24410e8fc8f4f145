import json
import math

import pytest
import torch

import octavo.torch as ot
from octavo.cli import main
from octavo.cli.bench import moe, runner
from octavo.formats import FORMATS
from octavo.recipes import RECIPES

SMALL = {
    "gemm": ["--sizes", "48,160,272"],
    "grouped": ["--sizes", "3,40,48,144"],
    "linear": ["--sizes", "72,136,40", "--bias"],
    "moe": ["--sizes", "96,64,48,4,2", "--round-seconds", "0.01"],
    "quantize": ["--sizes", "96,160"],
}


def bench(tmp_path, suite, *options):
    path = tmp_path / "results.json"
    status = main(["bench", suite, *SMALL[suite], "--repeats", "2", "--json", str(path), *options])
    assert list(tmp_path.iterdir()) == [path]
    return status, json.loads(path.read_text())


@pytest.mark.parametrize(
    ("suite", "baseline", "ours"),
    [
        ("gemm", "cublas-bf16", ["octavo"]),
        ("grouped", "torch-bf16", ["octavo"] * 3),
        ("linear", "torch-bf16", ["octavo", "octavo-changing"]),
        ("moe", "baseline", ["octavo", "octavo-cached", "octavo-skewed", "octavo-changing"]),
    ],
)
def test_suite_checks_times_and_reports(tmp_path, capsys, suite, baseline, ours):
    status, document = bench(tmp_path, suite)
    out = capsys.readouterr().out
    assert status == 0
    assert document["complete"]
    assert document["environment"]["torch"] == torch.__version__
    assert ("FP8 is emulated" in out) != torch.cuda.is_available()
    results = document["results"]
    assert [r["contender"] for r in results if r["contender"].startswith("octavo")] == ours
    for task in {r["task"] for r in results}:
        rival, own = (
            next(r for r in results if (r["task"], r["contender"]) == (task, c)) for c in (baseline, "octavo")
        )
        assert own["speedup"][baseline] == pytest.approx(rival["metrics"]["time_us"] / own["metrics"]["time_us"])
        assert f"{own['speedup'][baseline]:.3f}" in out


@pytest.mark.parametrize(
    ("suite", "beside"),
    [
        ("gemm", ["cublas-bf16"]),
        ("grouped", ["torch-bf16"]),
        ("linear", ["torch-bf16"]),
        ("moe", ["baseline", "octavo"]),
    ],
)
def test_every_recipe_runs_beside_the_baseline(tmp_path, suite, beside):
    status, document = bench(tmp_path, suite, "--recipe", *RECIPES, "None")
    assert status == 0
    results = {r["contender"]: r for r in document["results"]}
    assert list(results)[: len(beside)] == beside
    assert not {"octavo-fast", "octavo-cached"} & results.keys()
    for name in [f"octavo-{recipe}" for recipe in (*RECIPES, "none") if recipe != "fp8_block"]:
        for rival in beside:
            ratio = results[rival]["metrics"]["time_us"] / results[name]["metrics"]["time_us"]
            assert results[name]["speedup"][rival] == pytest.approx(ratio)
    if suite in ("linear", "moe"):
        errors = [results[name]["metrics"]["error"] for name in ("octavo-none", "octavo", "octavo-mxfp4")]
        assert 2 * errors[0] < errors[1] < errors[2] / 2


def test_the_experts_run_through_their_exchange_on_request(tmp_path):
    status, document = bench(tmp_path, "moe", "--contenders", "octavo", "octavo-parallel")
    plain, parallel = document["results"]
    assert status == 0 and parallel["speedup"]["octavo"] > 0
    assert parallel["metrics"]["error"] == pytest.approx(plain["metrics"]["error"], rel=0.01)
    assert not torch.distributed.is_initialized()


def test_mx_recipes_are_also_folded_and_few_rows_also_stay_in_bf16(tmp_path):
    _, document = bench(tmp_path, "gemm", "--sizes", "130,32,64", "--recipe", "mxfp4", "nvfp4")
    few, many = ([r["contender"] for r in document["results"][1:] if r["sizes"][0] == m] for m in (48, 130))
    assert few == ["octavo-mxfp4", "octavo-mxfp4-fold", "octavo-mxfp4-bf16", "octavo-nvfp4", "octavo-nvfp4-bf16"]
    assert many == ["cublas-bf16", "octavo-mxfp4", "octavo-mxfp4-fold", "octavo-nvfp4"]


def test_lists_are_set_beside_their_packed_twins(tmp_path, capsys, monkeypatch):
    grouped_gemm, lists = ot.grouped_gemm, set()

    def watched(a, b, sizes, out=None, **options):
        lists.add((isinstance(b, list), isinstance(out, list)))
        return grouped_gemm(a, b, sizes, out=out, **options)

    monkeypatch.setattr(ot, "grouped_gemm", watched)
    status, document = bench(tmp_path, "grouped", "--recipe", "fp8_block", "none", "--contenders", "octavo")
    assert status == 0
    assert lists == {(False, False), (True, False), (False, True)}
    results, out = document["results"], capsys.readouterr().out
    assert [r["contender"] for r in results] == ["octavo", "octavo-list", "octavo-none", "octavo-none-list"] * 3
    for packed, listed in zip(results[::2], results[1::2], strict=True):
        assert listed["speedup"] == {
            "packed": pytest.approx(packed["metrics"]["time_us"] / listed["metrics"]["time_us"])
        }
        assert f"{listed['speedup']['packed']:.3f}" in out


def test_quantize_counts_the_bytes_that_each_format_moves(tmp_path, capsys):
    status, document = bench(tmp_path, "quantize")
    assert status == 0
    assert [r["contender"] for r in document["results"]] == ["copy", *(f"octavo-{name}" for name in FORMATS)] * 2
    metrics = {r["contender"]: r["metrics"] for r in document["results"] if r["task"] == "columns"}
    copy, mx, nv = metrics["copy"], metrics["octavo-mxfp4"], metrics["octavo-nvfp4"]
    for own, per_element in ((copy, 4), (mx, 2.5 + 1 / 32), (nv, 2.5 + 1 / 16)):
        assert own["tbps"] * own["time_us"] * 1e6 == pytest.approx(96 * 160 * per_element)
        assert own["copy_share"] == pytest.approx(own["tbps"] / copy["tbps"])
    assert nv["copy_share_with_amax"] / nv["copy_share"] == pytest.approx(1 + 2 / (2.5 + 1 / 16))
    assert "copy_share_with_amax" not in mx
    assert f"{mx['copy_share']:.3f}" in capsys.readouterr().out


def test_one_wrong_quantised_element_fails_the_run(tmp_path, monkeypatch):
    quantize = ot.quantize

    def spoilt(*args):
        q = quantize(*args)
        q.data.view(torch.uint8)[5, 7] ^= 1
        return q

    monkeypatch.setattr(ot, "quantize", spoilt)
    status, document = bench(tmp_path, "quantize", "--format", "mxfp8", "--tasks", "rows")
    assert status == 1
    assert "row 5" in document["results"][1]["failure"]


def test_a_contender_that_fails_while_it_is_timed_spares_the_rest(tmp_path, monkeypatch):
    gemm, calls = ot.gemm, []

    def tiring(a, b, **options):
        calls.append(a.format.key)
        if calls.count(FORMATS["fp8_row"].key) == 2 and a.format == FORMATS["fp8_row"]:
            raise torch.OutOfMemoryError("no room")
        return gemm(a, b, **options)

    monkeypatch.setattr(ot, "gemm", tiring)
    status, document = bench(tmp_path, "gemm", "--recipe", "fp8_row", "fp8_tensor")
    assert status == 1
    assert [r["failure"] for r in document["results"]] == [None, "OutOfMemoryError: no room", None]
    assert ["time_us" in r["metrics"] for r in document["results"]] == [True, False, True]


def test_geometric_mean_spans_the_sizes(tmp_path):
    _, document = bench(tmp_path, "gemm", "--sizes", "16x32x64", "--contenders", "cublas-bf16", "octavo")
    first, second = (r["speedup"]["cublas-bf16"] for r in document["results"] if r["contender"] == "octavo")
    (mean,) = document["means"]
    assert mean["geometric_mean"] == pytest.approx(math.sqrt(first * second))
    assert mean["least"] == min(first, second)


def test_one_wrong_row_fails_the_run_and_is_not_timed(tmp_path, monkeypatch, capsys):
    gemm = ot.gemm

    def spoilt(*args, **kwargs):
        out = gemm(*args, **kwargs)
        out[7] *= 1.05
        return out

    monkeypatch.setattr(ot, "gemm", spoilt)
    status, document = bench(tmp_path, "gemm", "--contenders", "octavo")
    assert status == 1
    assert "FAILED: WrongResult: row 7" in capsys.readouterr().out
    assert document["results"][0]["metrics"] == {}


def test_a_failing_peer_is_reported_and_not_fatal(tmp_path, monkeypatch, capsys):
    def refuse(*_):
        raise AssertionError("unsupported\nshape")

    monkeypatch.setattr(runner.gemm.deepgemm, "dense", refuse)
    status, _ = bench(tmp_path, "gemm", "--contenders", "deepgemm", "octavo")
    assert status == 0
    assert "FAILED: AssertionError: unsupported shape" in capsys.readouterr().out


def test_sizes_that_do_not_fit_are_reported_and_spare_the_rest(tmp_path):
    status, document = bench(tmp_path, "gemm", "--sizes", "2000000000,8,2000000000", "--contenders", "octavo")
    assert status == 1
    assert [result["failure"] is None for result in document["results"]] == [True, False]


def test_first_step_runs_in_new_processes(tmp_path):
    _, document = bench(tmp_path, "moe", "--contenders", "octavo", "--first-step")
    assert document["first_step"]["cold_s"] > 0
    assert document["first_step"]["warm_s"] > 0


def test_skewed_routing():
    ids, _ = moe.routing(512, 16, 4, skewed=True)
    assert (ids[::2, 0] == 0).all()
    assert ids.unique().tolist() == list(range(12))


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["gemm", "--sizes", "1,2"], "expected 3 sizes, M,N,K"),
        (["gemm", "--sizes", "1,0,2"], "whole number from 1"),
        (["moe", "--sizes", "8,8,8,2,3"], "TOP_K must be at most EXPERTS"),
        (["layer", "--sizes", "1,8,8,3,2,4,8,1,1"], "KV_HEADS must divide HEADS"),
        (["layer", "--sizes", "1,8,8,2,2,3,8,1,1"], "HEAD_SIZE be even"),
        (["comm", "--sizes", "8,8,8", "--link-gbps", "100"], "are for the model"),
        (["moe", "--workloads", "llama"], "unknown workload 'llama'"),
        (["moe", "--recipe", "int8"], "invalid choice: 'int8'"),
        (["moe", "--round-seconds", "nan"], "positive number"),
        (["linear", "--json", "no/such/folder.json"], "folder that exists"),
    ],
)
def test_bad_options_name_their_cause(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert message in capsys.readouterr().err


def test_an_unknown_backend_is_refused(monkeypatch, capsys):
    monkeypatch.setenv("OCTAVO_BACKEND", "fastest")
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "gemm", "--sizes", "8,8,8"])
    assert "OCTAVO_BACKEND" in capsys.readouterr().err


def test_a_folder_that_cannot_be_written_is_refused_before_the_work(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr("os.access", lambda *_: False)
    with pytest.raises(SystemExit, match="2"):
        bench(tmp_path, "gemm")
    assert "folder that can be written" in capsys.readouterr().err


def test_an_interrupted_run_leaves_whole_json_that_says_so(tmp_path, monkeypatch):
    case = runner.gemm.case

    def interrupted(*sizes, **options):
        if sizes == (8, 8, 8):
            raise KeyboardInterrupt
        return case(*sizes, **options)

    monkeypatch.setattr(runner.gemm, "case", interrupted)
    with pytest.raises(KeyboardInterrupt):
        bench(tmp_path, "gemm", "--sizes", "8,8,8", "--contenders", "Octavo")
    document = json.loads((tmp_path / "results.json").read_text())
    assert document.keys() == {"suite", "dimensions", "complete", "environment", "options", "results", "means"}
    assert not document["complete"] and len(document["results"]) == 1


def test_default_workloads_are_refused_without_a_gpu(monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "moe"])
    assert "give small --sizes" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_gpu_run_has_host_time_memory_and_kernels(tmp_path):
    _, document = bench(tmp_path, "linear", "--profile", "--contenders", "torch-bf16", "octavo")
    for result in document["results"]:
        assert 0 < result["metrics"]["held_mib"] <= result["metrics"]["peak_mib"]
        assert result["metrics"]["host_us"] > 0
        assert len(result["kernels_us"]) > 3
