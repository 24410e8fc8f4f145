"""`octavo check` passes what is right, and catches faults that are planted in it."""

import contextlib
import io
import itertools
import multiprocessing
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch
import torch.distributed as dist

import octavo.torch as ot
import octavo.torch.distributed as od
from octavo.cli import main
from octavo.cli.check import caches, rows, runner
from tests.support import Target
from tests.support.ranks import World, start_server

# The commands take a GPU if there is one, so these would not test what they name.
cpu_only = pytest.mark.skipif(torch.cuda.is_available(), reason="checks the CPU's sizes")


@pytest.fixture(scope="module", autouse=True)
def server():
    """A process has one fork server. If the command started it, later tests' ranks would inherit a test's patches."""
    start_server()


def cells(text, row):
    (line,) = [line for line in text.splitlines() if line.startswith(f"{row}  ")]
    return line.removeprefix(row).split()


@pytest.mark.slow
@cpu_only
def test_every_recipe_is_right_in_every_row(capsys):
    status, text = main(["check"]), capsys.readouterr().out
    assert (status, text.splitlines()[-1]) == (0, "79 right"), text
    assert len(cells(text, "converted model")) == 2 * 8


@pytest.mark.slow
@cpu_only
def test_one_rank_fills_the_caches_and_gives_up_in_time(monkeypatch):
    monkeypatch.setattr(caches, "_room", lambda: 2)
    tables = {"gemms": [*rows.gemms()], "ops": [*rows.fused_ops()], "styles": [rows.Row("ExpertParallel", None)]}
    assert caches.fill(tables, [rows.BF16, "mxfp8"]) == 21
    monkeypatch.setattr(caches, "_SECONDS", 0)
    assert caches.fill(tables, ["mxfp8"]) == 0
    assert not [child for child in multiprocessing.active_children() if "Pool" in child.name]
    monkeypatch.setenv("LOCAL_RANK", "1")
    monkeypatch.setattr(multiprocessing, "get_context", None)
    assert caches.fill(tables, ["mxfp8"]) == 0


@pytest.mark.slow
def test_workers_start_under_a_long_temporary_folder(tmp_path):
    (folder := tmp_path / ("x" * 110)).mkdir()
    script = "from octavo.cli.check import workers\nwith workers.pool(1) as pool: print(pool.apply(abs, [-7]))"
    environment = os.environ | {"TMPDIR": str(folder), "PYTHONPATH": os.pathsep.join(sys.path)}
    assert subprocess.check_output([sys.executable, "-c", script], env=environment, text=True, timeout=120) == "7\n"


@cpu_only
def test_a_wrong_row_and_a_crash_are_named_and_spare_the_rest(monkeypatch, capsys):
    gemm = ot.gemm

    def lose_a_row(a, b, **options):
        y = gemm(a, b, **options)
        y[-8:] *= 1.05 if isinstance(a, ot.Quantized) else 1
        return y

    monkeypatch.setattr(ot, "gemm", lose_a_row)
    assert main(["check", "--only", "gemms", "--recipe", "MXFP8"]) == 1
    text = capsys.readouterr().out
    assert cells(text, "gemm")[-1] == "WRONG"
    assert "gemm in mxfp8: row " in text
    assert text.endswith("9 right, 1 WRONG\n")

    monkeypatch.setattr(ot, "gemm", mock.Mock(side_effect=RuntimeError("illegal instruction")))
    assert main(["check", "--only", "gemms", "--recipe", "mxfp8"]) == 1
    assert "gemm in bf16 and 1 more: RuntimeError: illegal instruction\n8 right, 2 FAILED" in capsys.readouterr().out


@pytest.mark.slow
@cpu_only
@pytest.mark.parametrize("hopper_target", [pytest.param(Target("hopper", "cpu"), id="emulated")], indirect=True)
def test_a_kernels_fault_shows_though_quantisation_errs_more(hopper_target, monkeypatch, capsys):
    forward = ot.Linear.forward

    def skewed(self, x):
        return forward(self, x) * (1 if os.environ["OCTAVO_BACKEND"] == "reference" or not self.recipe else 1.03)

    monkeypatch.setattr(ot.Linear, "forward", skewed)
    monkeypatch.setitem(rows.TABLES, "layers", lambda: itertools.islice(rows.layers(), 1))
    assert main(["check", "--only", "layers", "--recipe", "fp8_block"]) == 1
    text = capsys.readouterr().out
    assert "Linear in fp8_block: result 0, beside the reference's, is off by 0.0" in text
    assert text.endswith("1 right, 1 WRONG\n")


def check_on_ranks(fault=None):
    reduce = od.gemm_all_reduce

    def faulty(*arguments, **options):
        y = reduce(*arguments, **options)
        if dist.get_rank() == 1 and fault == "crash":
            raise RuntimeError("out of memory")
        return y * 1.05 if dist.get_rank() == 1 else y

    planted = mock.patch.object(od, "gemm_all_reduce", faulty if fault else reduce)
    with od.CommContext() as ctx, planted, contextlib.redirect_stdout(io.StringIO()) as text:
        status = runner.run(ctx, ["algorithms"] if fault else ["algorithms", "styles"], ["fp8_block"])
    return status, text.getvalue()


@pytest.mark.slow
def test_ranks_agree_on_what_is_right_what_cannot_run_and_one_ranks_fault():
    with World(2, environment={"CUDA_VISIBLE_DEVICES": ""}) as world:
        right, wrong, crash = (world.run(check_on_ranks, fault) for fault in (None, "value", "crash"))
    assert [[status for status, _ in each] for each in (right, wrong, crash)] == [[0, 0], [1, 1], [1, 1]], right
    assert right[0][1].endswith("31 right, 18 cannot run\n")
    assert right[1][1] == ""
    assert cells(wrong[0][1], "gemm_all_reduce split_p2p") == ["WRONG"] * 2
    assert "gemm_all_reduce default in bf16 and 1 more: on rank 1, row" in wrong[0][1]
    assert crash[0][1].endswith("1 FAILED; the rest was not tried, since the ranks fell out of step\n")


def test_the_parts_for_ranks_need_torchrun(capsys):
    with pytest.raises(SystemExit):
        main(["check", "--only", "styles"])
    assert "torchrun --nproc-per-node" in capsys.readouterr().err


@pytest.mark.gpu
@pytest.mark.slow
@pytest.mark.parametrize("backend", ["", "triton"])
def test_everything_is_right_on_a_gpu_under_torchrun(backend):
    command = [sys.executable, "-m", "torch.distributed.run", "--standalone", "-m", "octavo", "check"]
    environment = os.environ | {"OCTAVO_BACKEND": backend, "PYTHONPATH": os.pathsep.join(sys.path)}
    done = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=600, check=False)
    assert done.returncode == 0, done.stdout + done.stderr
    assert len(cells(done.stdout, "ExpertParallel")) == 2 * 8
