"""compute-sanitizer over scripts that launch every family of kernels."""

import os
import re
import shutil
import subprocess
import sys

import pytest
import torch

from octavo.torch import bridge
from tests.hopper import ragged_steps
from tests.hopper.variants import variants
from tests.support import launches
from tests.support.memory import Guards
from tests.torch.triton import ragged_ops


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
@pytest.mark.parametrize(
    ("backend", "script"),
    [("hopper", ragged_steps), ("triton", ragged_steps), ("triton", ragged_ops)],
    ids=["hopper", "triton", "fused_ops"],
)
def test_compute_sanitizer_finds_nothing(tool, backend, script):
    if backend == "hopper" and (refusal := bridge.refusal(torch.device("cuda", 0))):
        pytest.skip(refusal)
    # cuda-bindings probes for functions that an older driver lacks. Octavo checks the result of each call it makes.
    options = [f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
    command = ["compute-sanitizer", *options, sys.executable, script.__file__, tool]
    # Without the caching allocator, each buffer is an allocation whose bounds the tool knows.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OCTAVO_BACKEND": backend}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240, check=False)
    assert result.returncode == 0, result.stdout[:8000] + result.stderr[-2000:]
    assert " 0 errors" in result.stdout or "(0 errors, 0 warnings)" in result.stdout


def launched(monkeypatch, backend):
    target, kernels = launches.pretend(monkeypatch, backend), set()
    launches.watch(monkeypatch, target, lambda launch: kernels.add(launch.kernel))
    ragged_steps.main(target.device)
    return kernels


def test_the_script_launches_every_hopper_kernel_scheduler_and_epilogue(monkeypatch):
    def parts(kernels):
        return {name for kernel in kernels for name in re.findall(r"\b[A-Z]\w+", kernel.type)}

    # The benchmarks' `Occupy` only waits, and touches no memory.
    assert parts(variants()) - parts(launched(monkeypatch, "hopper")) == {"Occupy"}


def test_the_script_launches_every_triton_kernel_of_the_layers(monkeypatch):
    names = {name for name, _ in launched(monkeypatch, "triton")}
    assert names >= {"measure", "quantize", "transpose", "plan", "gemm", "_fill", "_update"}


@pytest.mark.slow
def test_the_script_runs_between_guard_bands(hopper_target):
    with Guards() as guards:
        ragged_steps.main(hopper_target.device)
    guards.check()
