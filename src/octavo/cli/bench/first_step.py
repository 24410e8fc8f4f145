"""What compiling costs: Octavo's first MoE step in a new process, imports and making the data excluded."""

import os
import subprocess
import sys
import tempfile
from pathlib import Path

from octavo.cli.bench import moe
from octavo.cli.bench.measure import wall_clock
from octavo.cli.bench.suites import Workload

_PROGRAM = f"from {__name__} import main; main()"


def measure(workload: Workload) -> dict[str, str | float]:
    """Run the step twice over one kernel cache, which starts empty."""
    with tempfile.TemporaryDirectory() as folder:
        # NVRTC keeps a cache of its own, which has to be cold too.
        caches = {"OCTAVO_CACHE_DIR": str(Path(folder, "octavo")), "CUDA_CACHE_PATH": str(Path(folder, "cuda"))}
        command = [sys.executable, "-c", _PROGRAM, *map(str, workload.sizes)]
        cold, warm = (float(subprocess.check_output(command, env=os.environ | caches).split()[-1]) for _ in range(2))
    return {"workload": workload.name, "cold_s": cold, "warm_s": warm}


def main() -> None:
    print(wall_clock(moe.case(*map(int, sys.argv[1:])).contenders["octavo"]().run))
