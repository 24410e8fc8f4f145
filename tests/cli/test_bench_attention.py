import json

import pytest

from octavo.cli import main
from octavo.hopper import attention as kernels
from octavo.torch.ops.attention import hopper
from tests.support import launches

pytestmark = pytest.mark.timeout(120, method="thread")


@pytest.fixture
def bench(hopper_target, tmp_path, monkeypatch):
    monkeypatch.setattr("octavo.cli.bench.case.device", lambda: hopper_target.ints([]).device)

    def run(*options):
        path = tmp_path / "results.json"
        quick = "--repeats", "1", "--round-seconds", "0.001", "--json", str(path)
        status = main(["bench", "attention", "--sizes", "2,70,2,1,128", "--contenders", "octavo", *quick, *options])
        return status, {(each["task"], each["contender"]): each for each in json.loads(path.read_text())["results"]}

    return run


def test_each_task_and_tiling_is_checked_and_timed(bench, hopper_target, monkeypatch):
    usual, seen = dict(kernels.TILINGS), set()
    launches.watch(monkeypatch, hopper_target, lambda launch: seen.add(launch.kernel.type))
    status, results = bench("--contenders", "octavo", "octavo-ordered", "--tilings", "sorted_waves=0")
    assert status == 0 and len(results) == 8 and usual == kernels.TILINGS
    assert all(0 < each["metrics"]["error"] < 0.01 and each["metrics"]["tflops"] > 0 for each in results.values())
    assert {type[-2] for type in seen if "Backward" in type} == {"1", "6", "7"}


def test_8_bits_are_checked_as_such(bench):
    status, results = bench("--tasks", "packed", "--contenders", "octavo-8bit")
    assert status == 0 and 0.02 < results["packed", "octavo-8bit"]["metrics"]["error"] < 0.07


def test_an_fp8_output_is_timed_beside_a_pass_that_makes_it(bench):
    status, results = bench("--tasks", "forward", "--contenders", "octavo-fp8-out", "octavo-then-fp8")
    assert status == 0 and [each["metrics"]["error"] < 0.01 for each in results.values()] == [True, True]


def test_attention_that_sees_ahead_is_not_timed(bench, monkeypatch):
    right = hopper.attention
    monkeypatch.setattr(hopper, "attention", lambda q, k, v, problem: right(q, k, v, problem._replace(right=1)))
    status, results = bench("--tasks", "forward")
    assert status == 1 and "WrongResult" in results["forward", "octavo"]["failure"]


@pytest.mark.parametrize("change", ["turns", "forward=96,1,2,2", "fused=64,0,2,2", "passes=1"])
def test_a_bad_tiling_is_refused(change, capsys):
    with pytest.raises(SystemExit):
        main(["bench", "attention", "--tilings", change])
    assert "expected a change such as" in capsys.readouterr().err
