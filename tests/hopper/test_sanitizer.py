import os
import shutil
import subprocess
import sys
from pathlib import Path

import pytest
import torch

from octavo.torch import bridge


@pytest.mark.gpu
@pytest.mark.skipif(not shutil.which("compute-sanitizer"), reason="needs compute-sanitizer")
@pytest.mark.parametrize("tool", ["memcheck", "racecheck", "synccheck"])
def test_compute_sanitizer_finds_nothing(tool):
    if refusal := bridge.refusal(torch.device("cuda", 0)):
        pytest.skip(refusal)
    script = Path(__file__).with_name("ragged_steps.py")
    # cuda-bindings probes for functions that an older driver lacks. Octavo checks the result of each call it makes.
    options = [f"--tool={tool}", "--error-exitcode=1", "--report-api-errors=no"]
    command = ["compute-sanitizer", *options, sys.executable, str(script)]
    # Without the caching allocator, each buffer is an allocation whose bounds the tool knows.
    environment = os.environ | {"PYTORCH_NO_CUDA_MEMORY_CACHING": "1", "OCTAVO_BACKEND": "hopper"}
    result = subprocess.run(command, env=environment, capture_output=True, text=True, timeout=240, check=False)
    assert result.returncode == 0, result.stdout[:8000] + result.stderr[-2000:]
    assert " 0 errors" in result.stdout or "(0 errors, 0 warnings)" in result.stdout
