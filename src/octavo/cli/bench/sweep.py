"""Goes through a suite's tasks and workloads, and prints and saves results as they come. It knows no framework."""

import argparse
import gc
import sys
import traceback
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import asdict

from octavo.cli.bench import report
from octavo.cli.bench.report import Result
from octavo.cli.bench.suites import Suite, Workload


class WrongResult(Exception):
    """A contender's result is too far from fp32."""


def run(
    args: argparse.Namespace,
    suite: Suite,
    table: report.Table,
    head: Mapping[str, object],
    contest: Callable[[str, Workload], list[Result]],
    release: Callable[[], None],
    afterwards: Callable[[], Mapping[str, object]] = dict,
) -> int:
    """Return 1 if Octavo failed anywhere. A peer's failure is only reported.

    Args:
        head: further keys of the JSON.
        contest: checks and times the contenders of one task and workload.
        release: frees the memory that a framework has cached, between workloads.
        afterwards: measures what follows the tables, and returns its keys of the JSON.
    """
    results: list[Result] = []

    def save(extras: Mapping[str, object], *, complete: bool) -> None:
        if args.json:
            about = {"suite": args.suite, "dimensions": suite.dimensions.split(","), "complete": complete}
            found = {"results": list(map(asdict, results)), "means": report.means(results)}
            report.write_json(args.json, {**about, **head, **found, **extras})

    for task in dict.fromkeys(args.tasks):
        table.heading(f"{suite.tasks[task]} ({suite.dimensions})")
        for workload in args.workloads:
            rows = contest(task, workload)
            for row in rows:
                table.row(row)
            report.print_profiles(rows)
            results += rows
            save({}, complete=False)  # A run that is cut short keeps what it measured.
            gc.collect()
            release()
        report.print_means([result for result in results if result.task == task])
    table.legend()
    save(afterwards(), complete=True)
    failures = sum(1 for result in results if result.failure and _ours(result))
    if failures:
        print(f"octavo bench: Octavo failed {failures} of its runs", file=sys.stderr)
    return 1 if failures else 0


@contextmanager
def reporting(result: Result) -> Iterator[None]:
    """Put any failure into `result`, so that it spares the other contenders."""
    try:
        yield
    except Exception as error:  # Peers refuse shapes with exceptions of every type.
        result.failure = describe(error)
        if _ours(result) and not isinstance(error, WrongResult):
            traceback.print_exc()


def describe(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:500]


def _ours(result: Result) -> bool:
    return result.contender.startswith("octavo")
