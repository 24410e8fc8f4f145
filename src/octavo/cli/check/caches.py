"""Fills the kernels' disk caches from several processes, since compiling is most of a first check's time."""

import contextlib
import os
import subprocess
import sys
from collections.abc import Sequence
from concurrent.futures import ThreadPoolExecutor

import torch

# What one process may need of the GPU, and of the user's patience.
_BYTES, _SECONDS = 8 << 30, 300


def fill(parts: Sequence[str], recipes: Sequence[str]) -> None:
    """Run each recipe's share of the check once, unseen. Whatever fails here fails again in the table."""
    by_recipe = [part for part in ("gemms", "layers") if part in parts]
    jobs = [["--only", *by_recipe, "--recipe", name] for name in dict.fromkeys(recipes) if by_recipe]
    jobs += [["--only", "ops"]] if "ops" in parts else []
    # Each of those is a single job, so it starts no others.
    if (workers := min(len(jobs), _room())) > 1 and os.environ.get("LOCAL_RANK", "0") == "0":
        with ThreadPoolExecutor(workers) as pool:
            list(pool.map(_run, jobs))


def _room() -> int:
    """Return how many processes fit. A CPU compiles nothing."""
    return min(torch.cuda.mem_get_info()[0] // _BYTES, os.cpu_count() or 1) if torch.cuda.is_available() else 0


def _run(options: list[str]) -> None:
    alone = {name: value for name, value in os.environ.items() if name != "LOCAL_WORLD_SIZE"}
    command = [sys.executable, "-m", "octavo", "check", *options]
    with contextlib.suppress(subprocess.TimeoutExpired):
        subprocess.run(command, env=alone, capture_output=True, timeout=_SECONDS, check=False)
