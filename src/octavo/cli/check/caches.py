"""Fills the kernels' disk caches from several processes, since compiling is most of a first check's time."""

import contextlib
import multiprocessing
import os
import time
import warnings
from collections.abc import Sequence

import torch

from octavo.cli.check import rows

# What one process may need of the GPU, and of the user's patience.
_BYTES, _SECONDS = 6 << 30, 180

Cell = tuple[str, str, str]


def fill(parts: Sequence[str], recipes: Sequence[str]) -> int:
    """Run each cell once, unseen, and return how many were right. Whatever fails here fails again in the table."""
    # The layers take longest, so they start first, the largest in front.
    tables = [part for part in ("layers", "ops", "gemms") if part in parts]
    cells = [
        (part, row.name, recipe)
        for part in tables
        for row in reversed([*rows.TABLES[part]()])
        for recipe in row.among(recipes)
    ]
    if (workers := min(len(cells), _room())) < 2 or os.environ.get("LOCAL_RANK", "0") != "0":
        return 0
    with multiprocessing.get_context("spawn").Pool(workers, warnings.simplefilter, ["ignore"]) as pool:
        results, end = [pool.apply_async(_run, [cell]) for cell in cells], time.monotonic() + _SECONDS
        if "layers" in parts:
            # This process has nothing else to do meanwhile.
            with contextlib.suppress(Exception):
                rows.model_classes()
        for result in results:
            result.wait(max(end - time.monotonic(), 0))
        return sum(result.ready() and result.successful() for result in results)


def _room() -> int:
    """Return how many processes fit. A CPU compiles nothing."""
    return min(torch.cuda.mem_get_info()[0] // _BYTES, os.cpu_count() or 1, 16) if torch.cuda.is_available() else 0


def _run(cell: Cell) -> None:
    part, name, recipe = cell
    try:
        next(row for row in rows.TABLES[part]() if row.name == name).make(recipe).check()
    finally:
        torch.cuda.empty_cache()
