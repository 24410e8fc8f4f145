import json

import pytest
import torch

from octavo.cli import main
from octavo.cli.bench import ops
from octavo.cli.bench.ops import rope


def bench(tmp_path, *options):
    path = tmp_path / "results.json"
    status = main(["bench", "ops", "--sizes", "32,256", "--repeats", "1", "--json", str(path), *options])
    return status, {(r["task"], r["workload"], r["contender"]): r for r in json.loads(path.read_text())["results"]}


@pytest.fixture(autouse=True)
def _no_collection(monkeypatch):
    monkeypatch.setattr("gc.collect", lambda: 0)


def test_every_op_is_checked_and_timed(tmp_path):
    status, results = bench(tmp_path, "--contenders", "octavo", "eager")
    assert [(key, r["failure"]) for key, r in results.items() if r["failure"]] == [] and status == 0
    names = [name for cases in ops.families().values() for name in cases]
    assert [name for task, name, contender in results if (task, contender) == ("forward", "octavo")] == names
    assert ("backward", "rope", "octavo") in results and ("backward", "amax", "octavo") not in results


def test_shares_count_each_passes_own_bytes(tmp_path, capsys):
    _, results = bench(tmp_path, "--ops", "Softmax")
    out = capsys.readouterr().out
    for task, per_element in (("forward", 4), ("backward", 6)):
        own, compiled, copy = (results[task, "softmax", name] for name in ("octavo", "compiled", "copy"))
        time = own["metrics"]["time_us"]
        assert own["metrics"]["copy_share"] == pytest.approx(per_element / 4 * copy["metrics"]["time_us"] / time)
        assert own["speedup"]["compiled"] == pytest.approx(compiled["metrics"]["time_us"] / time)
        assert f"{own['metrics']['copy_share']:.3f}" in out


def test_a_wrong_gradient_and_a_broken_case_spare_the_rest(tmp_path, monkeypatch):
    right = rope.rope

    def spoilt(*arguments, **options):
        y = right(*arguments, **options)
        y.register_hook(torch.neg)
        return y

    monkeypatch.setattr(rope, "rope", spoilt)
    monkeypatch.setitem(rope.CASES, "rope-packed", lambda *_: {}["missing"])
    status, results = bench(tmp_path, "--ops", "rope", "rope-packed", "rope-qkv", "--contenders", "octavo")
    failed = {key[:2] for key, result in results.items() if result["failure"]}
    assert status == 1 and ("backward", "rope-qkv", "octavo") in results
    assert failed == {("backward", "rope"), ("forward", "rope-packed"), ("backward", "rope-packed")}


def test_ops_are_listed_by_pattern_or_refused(capsys):
    assert main(["bench", "ops", "--list", "--ops", "rope-p*", "dropout/*"]) == 0
    assert capsys.readouterr().out.split() == ["rope-partial", "rope-packed", "dropout"]
    with pytest.raises(SystemExit, match="2"):
        main(["bench", "ops", "--ops", "ropes"])
    assert "no op matches 'ropes'" in capsys.readouterr().err
