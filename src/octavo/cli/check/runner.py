"""Checks and times each row in each recipe, and prints the table."""

import enum
import warnings
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

import octavo.torch.distributed as od
from octavo.cli.bench import case, measure
from octavo.cli.bench.sweep import WrongResult, describe
from octavo.cli.check import TOGETHER, caches, parallel, rows
from octavo.cli.check.rows import BF16, Row
from octavo.cli.info import environment, print_facts
from octavo.torch import backends

# What Octavo says where the hardware lacks what an algorithm needs.
_LACKS = ("cannot run: ", "Octavo is using the split schedule")
_NAME_WIDTH, _CELL_WIDTH = 37, 14


class Verdict(enum.IntEnum):
    RIGHT, CANNOT_RUN, FAILED, WRONG = range(4)

    def __str__(self) -> str:
        return self.name if self >= Verdict.FAILED else self.name.lower().replace("_", " ")


class Outcome(NamedTuple):
    """Ordered from the best to the worst. `rank` is given if only some ranks have this verdict and message."""

    verdict: Verdict
    error: float = 0.0
    seconds: float = 0.0
    message: str = ""
    rank: int | None = None


def run(ctx: od.CommContext | None, parts: Sequence[str], recipes: Sequence[str]) -> int:
    """Return 1 if anything was wrong or failed, on any rank. What the hardware cannot run is only reported."""
    first = ctx is None or ctx.rank == 0
    say = partial(print, flush=True) if first else lambda *_: None
    columns, (tokens, width) = [BF16, *dict.fromkeys(recipes)], rows.sizes()
    makers = rows.TABLES | {part: partial(make, ctx) for part, make in parallel.TABLES.items() if ctx is not None}
    tables = {part: [*makers[part]()] for part in parts}
    # Outcomes travel in a group of their own, which outlives a failed GPU or collective.
    group = None if ctx is None else dist.new_group(backend="gloo")
    if first:
        ranks = "1; torchrun adds the algorithms and styles" if ctx is None else str(ctx.size)
        print_facts(environment() | {"backend": _backend(), "ranks": ranks, "sizes": f"{tokens} tokens, {width} wide"})
    say("\nEach cell has the relative error, and then BF16's time or the speed-up over it.")
    caches.fill(tables, columns)
    outcomes: dict[str, Outcome] = {}
    in_step = True
    for part, table in tables.items():
        say("\n" + _line(part, ["bf16", *columns[1:]]))
        for row in table:
            found: dict[str, Outcome] = {}
            for name in (name for name in row.among(columns) if in_step):
                found[name] = outcomes[f"{row.name} in {'bf16' if name == BF16 else name}"] = _try(group, row, name)
                in_step = part not in TOGETHER or found[name].verdict != Verdict.FAILED or found[name].rank is None
            if found:
                say(_line(row.name, [_cell(found, name) for name in columns]))
    say(_summary(outcomes) + ("" if in_step else "; the rest was not tried, since the ranks fell out of step"))
    return int(any(outcome.verdict >= Verdict.FAILED for outcome in outcomes.values()))


def _backend() -> str:
    try:
        return "{} ({})".format(*backends.explain("fp8_block", case.device()))
    except (ValueError, RuntimeError) as error:  # OCTAVO_BACKEND names one that is unknown or cannot serve.
        return f"none ({error})"


def _try(group: Any, row: Row, recipe: str) -> Outcome:
    contender: case.Contender

    def check() -> Outcome:
        nonlocal contender
        torch.manual_seed(0)
        contender = row.make(recipe)
        return Outcome(Verdict.RIGHT, contender.check()["error"])

    def time() -> Outcome:
        rounds, steps = (3, 5) if torch.cuda.is_available() else (1, 1)
        return checked._replace(seconds=min(measure.wall_clock(contender.run, steps) for _ in range(rounds)))

    checked = _worst(group, check)
    return _worst(group, time) if checked.verdict == Verdict.RIGHT else checked


def _worst(group: Any, attempt: Callable[[], Outcome]) -> Outcome:
    """Return the worst outcome of any rank, so that all go on alike."""
    try:
        # An atomic algorithm that falls to the split schedule would pass under a false name.
        with warnings.catch_warnings():
            warnings.filterwarnings("error", _LACKS[1])
            # PyTorch says this when a product is the first work of its backward thread.
            warnings.filterwarnings("ignore", "Attempting to run cuBLAS")
            own = attempt()
    except WrongResult as error:
        own = Outcome(Verdict.WRONG, message=str(error))
    except Exception as error:  # Whatever it is, the table is to show it.
        lacks = any(words in str(error) for words in _LACKS)
        own = (
            Outcome(Verdict.CANNOT_RUN, message=str(error)) if lacks else Outcome(Verdict.FAILED, 0, 0, describe(error))
        )
    if group is None:
        return own
    everyone = [own] * group.size()
    dist.all_gather_object(everyone, own, group)
    worst = max(everyone)
    return worst if len({each.message for each in everyone}) == 1 else worst._replace(rank=everyone.index(worst))


def _cell(found: dict[str, Outcome], recipe: str) -> str:
    if recipe not in found:
        return ""
    if (own := found[recipe]).verdict != Verdict.RIGHT:
        return str(own.verdict)
    if recipe == BF16 or not found[BF16].seconds:
        return f"{own.error:.1%} {own.seconds * 1e3:.2f}ms"
    return f"{own.error:.1%} {found[BF16].seconds / own.seconds:.2f}x"


def _summary(outcomes: dict[str, Outcome]) -> str:
    """Give each message once, and then count the verdicts."""
    names = defaultdict(list)
    for name, outcome in outcomes.items():
        if outcome.message:
            names[("" if outcome.rank is None else f"on rank {outcome.rank}, ") + outcome.message].append(name)
    lines = [f"{first}{f' and {len(rest)} more' if rest else ''}: {text}" for text, (first, *rest) in names.items()]
    counts = Counter(outcome.verdict for outcome in outcomes.values())
    return "\n".join(["", *lines, ", ".join(f"{counts[verdict]} {verdict!s}" for verdict in sorted(counts))])


def _line(name: str, cells: Sequence[str]) -> str:
    return (name.ljust(_NAME_WIDTH) + "".join(f" {cell}".rjust(_CELL_WIDTH) for cell in cells)).rstrip()
