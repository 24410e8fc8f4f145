import json

import pytest

from octavo.cli import main
from octavo.torch.nn import attention

DENSE, EXPERTS = "2,24,64,4,2,16,128,1,1", "2,24,64,4,2,32,48,4,2"


def bench(tmp_path, sizes, *options):
    path = tmp_path / "results.json"
    quick = "--repeats", "1", "--round-seconds", "0.01", "--json", str(path)
    status = main(["bench", "layer", "--sizes", sizes, *quick, *options])
    return status, {result["contender"]: result for result in json.loads(path.read_text())["results"]}


@pytest.mark.parametrize("sizes", [DENSE, EXPERTS])
def test_both_blocks_are_checked_and_timed(tmp_path, sizes):
    status, results = bench(tmp_path, sizes, "--recipe", "none")
    assert status == 0
    assert results["octavo"]["speedup"]["baseline"] > 0
    errors = {name: result["metrics"]["error"] for name, result in results.items()}
    assert max(errors["baseline"], errors["octavo-none"]) < 0.02 < errors["octavo"]


def test_a_block_that_sees_ahead_is_not_timed(tmp_path, monkeypatch):
    right = attention.attention
    monkeypatch.setattr(attention, "attention", lambda *qkv, **options: right(*qkv, **options | {"causal": False}))
    status, results = bench(tmp_path, DENSE, "--contenders", "octavo")
    assert status == 1
    assert "WrongResult" in results["octavo"]["failure"]
