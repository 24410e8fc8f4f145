"""Fills the kernels' disk caches from several processes, since compiling is most of a first check's time."""

import contextlib
import os
import time
from collections.abc import Mapping, Sequence

import torch

import octavo.torch.distributed as od
from octavo.cli.bench import one_rank
from octavo.cli.bench.suites import DEFAULT
from octavo.cli.check import parallel, rows, workers

# What one process may need of the GPU, and of the user's patience.
_BYTES, _SECONDS = 6 << 30, 180
# The parts, from the one that compiles longest. Each has its largest rows last.
_ORDER = "layers", "styles", "gemms", "algorithms", "ops"


def fill(tables: Mapping[str, Sequence[rows.Row]], recipes: Sequence[str]) -> int:
    """Run each cell once, unseen, and return how many were right. Whatever fails here fails again in the table."""
    # Cells of one row share kernels, which they would each compile if they started together.
    cells = [
        (part, row.name, recipe)
        for recipe in sorted(recipes, key=lambda name: name != DEFAULT)
        for part in _ORDER
        for row in reversed(tables.get(part, ()))
        if row.among([recipe]) and (row.name != rows.CONVERTED or recipe == DEFAULT)
    ]
    if not workers.wanted() or (size := min(len(cells), _room())) < 2:
        return 0
    with workers.pool(size) as pool:
        results, end = [pool.apply_async(_run, cell) for cell in cells], time.monotonic() + _SECONDS
        if "layers" in tables:
            # This process has nothing else to do meanwhile.
            with contextlib.suppress(Exception):
                rows.model_classes()
        for result in results:
            result.wait(max(end - time.monotonic(), 0))
        return sum(result.ready() and result.successful() for result in results)


def _room() -> int:
    """Return how many processes fit. A CPU compiles nothing."""
    return min(torch.cuda.mem_get_info()[0] // _BYTES, os.cpu_count() or 1, 16) if torch.cuda.is_available() else 0


def _run(part: str, name: str, recipe: str) -> None:
    """A part that needs ranks runs on this process alone."""
    torch.set_num_threads(1)
    with contextlib.ExitStack() as stack:
        stack.callback(torch.cuda.empty_cache)
        if part in rows.TABLES:
            table = rows.TABLES[part]()
        else:
            table = parallel.TABLES[part](stack.enter_context(od.CommContext(one_rank.mesh().get_group())))
        next(row for row in table if row.name == name).make(recipe).check()
