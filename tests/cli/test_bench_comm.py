import argparse
import json

import pytest

import octavo.torch.distributed as od
from octavo.cli import main
from octavo.cli.bench import comm, comm_model
from tests.support.ranks import World


@pytest.mark.slow
def test_one_process_checks_and_times_each_schedule(hopper_target, tmp_path, monkeypatch):
    monkeypatch.setattr("torch.cuda.is_available", lambda: hopper_target.device == "cuda")
    assert main(["bench", "comm", "--sizes", "30,64,128", "--repeats", "1", "--json", f"{tmp_path}/a.json"]) == 0
    (found,) = json.loads((tmp_path / "a.json").read_text())["overlap"]
    assert found["sizes"] == [32, 64, 128]
    assert set(found["seconds"]) == {"gemm", "copy", "flags_raised", "raising_flags", "split", "atomic"}


def compare(path):
    with od.CommContext() as ctx:
        return comm.compare(ctx, argparse.Namespace(sizes=[(15, 32, 160)], recipe="fp8_block", repeats=1, json=path))


@pytest.mark.slow
def test_ranks_time_what_runs_and_say_what_does_not(tmp_path):
    with World(2, environment={"CUDA_VISIBLE_DEVICES": ""}) as world:
        assert world.run(compare, tmp_path / "a.json") == [0, 0]
    results = json.loads((tmp_path / "a.json").read_text())["results"]
    assert [r["contender"] for r in results if "seconds" in r] == ["unfused", "default", "split_p2p"] * 3
    assert sum("cannot run" in r.get("unavailable", "") for r in results) == 9


def test_the_model_is_bound_by_gemms_or_by_links():
    seconds = {f"{name} {g}": 1.0 for name in comm_model.LINEARS for g in ("fprop", "dgrad", "wgrad")} | {"sum": 0.0}
    fast = comm_model.project(seconds, "none", 1e15, 1e15)
    assert list(fast.values()) == pytest.approx([32 * 8 * 4 * 17] * 3, rel=1e-5)
    # A chunk takes 2 s on the link, so a fused op takes 1 + 7 * 2, and a weight gradient 7 * 2.
    slow = comm_model.project(seconds, "none", 2048 * 8192, 1e6)
    assert slow["8 GPUs"] == pytest.approx(32 * 8 * 4 * (15 + 15 + 14), rel=1e-5)
    assert slow["256 GPUs"] > slow["8 GPUs"]


def test_bad_sizes_are_refused(capsys):
    with pytest.raises(SystemExit):
        main(["bench", "comm", "--sizes", "8,8"])
    assert "expected 3 sizes" in capsys.readouterr().err
