"""Checks, times and reports every contender on every workload of a suite."""

import argparse
import gc
import sys
import traceback
from dataclasses import asdict
from importlib.util import find_spec

import torch

from octavo.cli.bench import first_step, gemm, grouped, linear, measure, moe, profile, report
from octavo.cli.bench.accuracy import WrongResult
from octavo.cli.bench.case import Case, Contender, device, recipe
from octavo.cli.bench.report import Result
from octavo.cli.bench.suites import SUITES, Workload
from octavo.cli.info import environment
from octavo.torch.backends import explain

_PEER_MODULES = {"deepgemm": "deep_gemm", "te-block": "transformer_engine"}


def run(args: argparse.Namespace) -> int:
    """Return 1 if Octavo failed anywhere. A peer's failure is only reported."""
    suite = SUITES[args.suite]
    args.contenders = args.contenders or [name for name in suite.contenders if _installed(name)]
    facts = environment() | {"backend": "{}: {}".format(*explain(recipe(fast=False), device()))}
    for name, value in facts.items():
        print(f"{name:<10}{value}")
    if not torch.cuda.is_available():
        print("These CPU times say nothing about a GPU's. Nothing is compiled here.")
    results: list[Result] = []
    extras: dict[str, object] = {}

    def save(*, complete: bool) -> None:
        if args.json:
            method = {key: value for key, value in vars(args).items() if isinstance(value, int | float)}
            found = {"results": list(map(asdict, results)), "means": report.means(results), **extras}
            head = {"suite": args.suite, "dimensions": suite.dimensions.split(","), "complete": complete}
            report.write_json(args.json, head | {"environment": facts, "options": method} | found)

    rivals = [name for name in suite.rivals if name in args.contenders]
    table = report.Table([workload.name for workload in args.workloads], rivals, suite.metrics)
    for task in dict.fromkeys(args.tasks):
        table.heading(f"{suite.tasks[task]} ({suite.dimensions})")
        for workload in args.workloads:
            rows = _contest(args, task, workload)
            for row in rows:
                table.row(row)
            report.print_profiles(rows)
            results += rows
            save(complete=False)  # A run that is cut short keeps what it measured.
            gc.collect()
            torch.cuda.empty_cache()
        report.print_means([result for result in results if result.task == task])
    table.legend()
    if args.first_step:
        extras["first_step"] = times = first_step.measure(args.workloads[0])
        print(
            "\nFirst step of {workload}: {cold_s:.2f} s with a cold kernel cache, {warm_s:.2f} s warm".format_map(times)
        )
    save(complete=True)
    failures = sum(1 for result in results if result.failure and _ours(result.contender))
    if failures:
        print(f"octavo bench: Octavo failed {failures} of its runs", file=sys.stderr)
    return 1 if failures else 0


def _installed(name: str) -> bool:
    if not torch.cuda.is_available():
        return name not in (*_PEER_MODULES, "cublas-fp8")
    return name not in _PEER_MODULES or find_spec(_PEER_MODULES[name]) is not None


def _ours(name: str) -> bool:
    return name.startswith("octavo")


def _case(args: argparse.Namespace, task: str, workload: Workload) -> Case:
    torch.manual_seed(0)
    match args.suite:
        case "gemm":
            return gemm.case(*workload.sizes)
        case "grouped":
            return grouped.case(task, *workload.sizes)
        case "linear":
            return linear.case(*workload.sizes, bias=args.bias)
        case _:
            return moe.case(*workload.sizes)


def _contest(args: argparse.Namespace, task: str, workload: Workload) -> list[Result]:
    try:
        case = _case(args, task, workload)
    except (RuntimeError, ValueError) as error:  # Mostly sizes that are past a limit, or do not fit in memory.
        return [Result(task, workload.name, workload.sizes, workload.family, "octavo", _describe(error))]
    names = [name for name in case.contenders if name in args.contenders]
    results = {name: Result(task, workload.name, workload.sizes, workload.family, name) for name in names}
    sound = {name: contender for name in names if (contender := _checked(case, results[name]))}
    if args.suite == "moe":
        seconds = measure.sustained(sound, args.repeats, args.round_seconds)
    else:
        seconds = measure.burst(sound, args.repeats)
    for name, time in seconds.items():
        results[name].metrics |= {"time_us": time * 1e6, "tflops": sum(case.flops.values()) / time / 1e12}
        # Skewed routing is other work than the baseline's, so it is set only beside Octavo's own time.
        rivals = ("octavo",) if name == "octavo-skewed" else SUITES[args.suite].rivals
        results[name].speedup = {rival: seconds[rival] / time for rival in rivals if rival in seconds}
    if torch.cuda.is_available():
        layers = {name: contender for name, contender in sound.items() if contender.forward}
        for name, time in measure.host(layers, args.repeats, seconds).items():
            results[name].metrics |= {"host_us": time * 1e6, **measure.memory(layers[name])}
        if (baseline := SUITES[args.suite].rivals[0]) in layers:
            for name in layers:
                results[name].metrics |= _costs(results[name].metrics, results[baseline].metrics, case.weights)
    if args.profile:
        for name, contender in sound.items():
            results[name].kernels_us = profile.kernels(contender)
            results[name].floor_us = profile.floor(case, args.peak_tflops, args.peak_tbps)
    return list(results.values())


def _checked(case: Case, result: Result) -> Contender | None:
    """Build a contender and check it, which also compiles it. A failure goes into `result`."""
    try:
        contender = case.contenders[result.contender]()
        with contender.context():
            result.metrics |= contender.check()
    except Exception as error:  # Peers refuse shapes with exceptions of every type.
        result.failure = _describe(error)
        if _ours(result.contender) and not isinstance(error, WrongResult):
            traceback.print_exc()
        return None
    return contender


def _describe(error: Exception) -> str:
    return " ".join(f"{type(error).__name__}: {error}".split())[:500]


def _costs(own: dict[str, float], baseline: dict[str, float], weights: int) -> dict[str, float]:
    return {
        "host_ratio": own["host_us"] / baseline["host_us"],
        "held_ratio": own["held_mib"] / baseline["held_mib"],
        "peak_excess": (own["peak_mib"] - baseline["peak_mib"]) * 2**20 / weights,
    }
