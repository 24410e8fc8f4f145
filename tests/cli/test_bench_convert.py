import json

import pytest

from octavo.cli import main
from octavo.torch.conversion import experts

pytestmark = pytest.mark.slow


def bench(tmp_path, *options):
    path = tmp_path / "results.json"
    quick = "--repeats", "1", "--round-seconds", "0.01", "--json", str(path)
    status = main(["bench", "convert", "--sizes", "2,16,2,64,4,2,16,32,4,2", *quick, *options])
    return status, {result["contender"]: result for result in json.loads(path.read_text())["results"]}


def test_the_converted_model_is_checked_and_timed(tmp_path):
    status, results = bench(tmp_path, "--contenders", "grouped_mm", "octavo", "octavo-norms")
    assert status == 0
    assert results["octavo"]["speedup"]["grouped_mm"] > 0
    assert results["octavo"]["metrics"]["error"] > 0.02


def test_wrong_experts_are_not_timed(tmp_path, monkeypatch):
    right = experts.moe
    monkeypatch.setattr(experts, "moe", lambda x, ids, *rest, **options: right(x, ids.flip(1), *rest, **options))
    status, results = bench(tmp_path)
    assert status == 1
    assert "WrongResult" in results["octavo"]["failure"]
