import json
from types import SimpleNamespace

import pytest

from octavo.cli import main
from octavo.cli.bench.jax import cases, runner

slow = pytest.mark.slow
SMALL = {"gemm": "24,16,32", "grouped": "3,10,16,32", "moe": "32,64,32,4,2"}


def _bench(tmp_path, monkeypatch, suite):
    monkeypatch.setattr(cases, "_DISPATCH_CALLS", 2)
    path, quick = tmp_path / "results.json", ["--round-seconds", "0.01"] * (suite == "moe")
    status = main(
        ["bench", suite, "--framework", "jax", "--sizes", SMALL[suite], "--repeats", "1", "--json", str(path), *quick]
    )
    saved = json.loads(path.read_text())
    assert set(saved) == {"framework", "suite", "dimensions", "complete", "environment", "results", "means"}
    return status, saved["results"]


@pytest.mark.parametrize("suite", ["gemm", pytest.param("grouped", marks=slow), pytest.param("moe", marks=slow)])
def test_checks_and_times_both_frameworks(tmp_path, monkeypatch, suite):
    status, results = _bench(tmp_path, monkeypatch, suite)
    ours, theirs = results[-1], results[-2]
    assert (status, ours["contender"], theirs["contender"]) == (0, "octavo", "octavo-torch")
    assert ours["speedup"]["octavo-torch"] == pytest.approx(theirs["metrics"]["time_us"] / ours["metrics"]["time_us"])


def test_a_cool_neighbour_favours_no_contender(monkeypatch):
    card = SimpleNamespace(now=0.0, busy=0.0)

    def cool():
        card.now, card.busy = card.now + 2e-3, 0

    def hot():
        seconds = 1e-3 if card.busy < 0.08 else 1.2e-3
        card.now, card.busy = card.now + seconds, card.busy + seconds

    monkeypatch.setattr(runner, "time", SimpleNamespace(perf_counter=lambda: card.now))
    contenders = {name: cases.Contender(run) for name, run in (("peer", cool), ("first", hot), ("second", hot))}
    seconds = runner._measure(contenders, dict.fromkeys(contenders, SimpleNamespace(failure=None)), 5, 0.1)
    assert [seconds[name][0] for name in contenders] == pytest.approx([2e-3, 1.2e-3, 1.2e-3])


@slow
def test_a_wrong_result_fails_and_spares_the_others(tmp_path, monkeypatch):
    gemm = cases.oj.gemm
    monkeypatch.setattr(cases.oj, "gemm", lambda *operands, **options: gemm(*operands, **options).at[3].set(0))
    status, results = _bench(tmp_path, monkeypatch, "gemm")
    assert status == 1 and [bool(result["failure"]) for result in results] == [False, False, True]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ([], "required: suite"),
        (["--framework", "jax", "linear"], "JAX has the suites"),
        (["gemm", "--framework", "jax", "--contenders", "deepgemm"], "jax has no deepgemm"),
        (["gemm", "--contenders", "xla-bf16"], "torch has no xla-bf16"),
        (["moe", "--framework", "jax", "--profile"], "need --framework torch"),
    ],
)
def test_refuses(capsys, arguments, message):
    with pytest.raises(SystemExit, match="2"):
        main(["bench", *arguments])
    assert message in capsys.readouterr().err
