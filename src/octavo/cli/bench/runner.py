"""Checks, times and reports every contender on every workload of a suite."""

import argparse
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial
from importlib.util import find_spec

import torch

from octavo.cli.bench import (
    attention,
    first_step,
    gemm,
    grouped,
    layer,
    linear,
    measure,
    moe,
    one_rank,
    op,
    ops,
    profile,
    quantize,
    report,
    sweep,
)
from octavo.cli.bench.case import Case, Contender
from octavo.cli.bench.report import Result
from octavo.cli.bench.step import contest as step
from octavo.cli.bench.suites import LISTED, PACKED, SUITES, Workload, label
from octavo.cli.info import environment, print_facts

_PEER_MODULES = {"deepgemm": "deep_gemm"}


def run(args: argparse.Namespace, backend: str) -> int:
    suite = SUITES[args.suite]
    usual = suite.beside if args.recipe else [name for name in suite.contenders if _installed(name)]
    args.contenders = [*(args.contenders or usual), *map(label, args.recipe)]
    print_facts(facts := environment() | {"backend": backend})
    if not torch.cuda.is_available():
        print("These CPU times say nothing about a GPU's. Nothing is compiled here.")
    rivals = [name for name in suite.rivals if name in args.contenders]
    if args.recipe and args.suite == "grouped":
        rivals.append(PACKED)
    # With room for a suffix.
    width = max((len(f"octavo-{name}-{LISTED}") for name in (*args.recipe, *args.format)), default=13)
    if args.suite == "attention":
        width = max(map(len, [*args.contenders, *dict(args.tilings)]))
    table = report.Table([workload.name for workload in args.workloads], rivals, suite, width)
    method = {key: value for key, value in vars(args).items() if isinstance(value, int | float)}
    head = {"environment": facts, "options": method}
    contest = partial(step.run if args.suite == "step" else _contest, args)
    with one_rank.LIFETIME:
        return sweep.run(args, suite, table, head, contest, torch.cuda.empty_cache, partial(_first_step, args))


def _first_step(args: argparse.Namespace) -> dict[str, object]:
    if not args.first_step:
        return {}
    times = first_step.measure(args.workloads[0])
    print("\nFirst step of {workload}: {cold_s:.2f} s with a cold kernel cache, {warm_s:.2f} s warm".format_map(times))
    return {"first_step": times}


def _installed(name: str) -> bool:
    if not torch.cuda.is_available():
        return name not in (*_PEER_MODULES, "cublas-fp8")
    return name not in _PEER_MODULES or find_spec(_PEER_MODULES[name]) is not None


def _case(args: argparse.Namespace, task: str, workload: Workload) -> Case | None:
    torch.manual_seed(0)
    match args.suite:
        case "gemm":
            return gemm.case(*workload.sizes, recipes=args.recipe)
        case "grouped":
            return grouped.case(task, *workload.sizes, recipes=args.recipe)
        case "linear":
            return linear.case(*workload.sizes, bias=args.bias, recipes=args.recipe)
        case "layer":
            return layer.case(*workload.sizes, recipes=args.recipe)
        case "attention":
            return attention.case(task, *workload.sizes, tilings=dict(args.tilings))
        case "quantize":
            return quantize.case(task, *workload.sizes, formats=args.format)
        case "ops":
            return op.case(task, ops.families()[workload.family][workload.op](*workload.sizes), *workload.sizes)
        case _:
            return moe.case(*workload.sizes, recipes=args.recipe)


def _contest(args: argparse.Namespace, task: str, workload: Workload) -> list[Result]:
    try:
        case = _case(args, task, workload)
    except Exception as error:  # Mostly sizes that are past a limit, or do not fit in memory.
        return [Result(task, workload.name, workload.sizes, workload.family, "octavo", sweep.describe(error))]
    if case is None:
        return []
    makers = {name: make for name, make in case.contenders.items() if name in args.contenders}
    makers.update(case.asked)
    results = {name: Result(task, workload.name, workload.sizes, workload.family, name) for name in makers}
    sound = {name: contender for name, make in makers.items() if (contender := _checked(make, results[name]))}
    if SUITES[args.suite].sustained:
        seconds = measure.sustained(sound, args.repeats, args.round_seconds)
    else:
        seconds = measure.burst(sound, args.repeats)
    sound = {name: contender for name, contender in sound.items() if not results[name].failure}
    seconds = {name: seconds[name] for name in sound}
    for name, time in seconds.items():
        results[name].metrics |= {"time_us": time * 1e6, **_rates(case, name, sound, seconds)}
        results[name].speedup = _speedups(name, SUITES[args.suite].rivals, seconds)
    if torch.cuda.is_available():
        layers = {name: contender for name, contender in sound.items() if contender.forward}
        for name, time in measure.host(layers, args.repeats, seconds).items():
            with sweep.reporting(results[name]):
                results[name].metrics |= {"host_us": time * 1e6, **measure.memory(layers[name])}
        measured = {name: results[name].metrics for name in layers if not results[name].failure}
        if case.weights and (baseline := SUITES[args.suite].beside[0]) in measured:
            for metrics in measured.values():
                metrics |= _costs(metrics, measured[baseline], case.weights)
    if args.profile:
        for name, contender in sound.items():
            results[name].kernels_us = profile.kernels(contender)
            results[name].floor_us = profile.floor(case, args.peak_tflops, args.peak_tbps)
    return list(results.values())


def _checked(make: Callable[[], Contender], result: Result) -> Contender | None:
    """Build a contender and check it, which also compiles it. If it fails later, it does nothing from then on."""
    with sweep.reporting(result):
        contender = make()
        with contender.context():
            result.metrics |= contender.check()
    if result.failure:
        return None

    def run() -> object:
        try:
            return None if result.failure else contender.run()
        except Exception as error:  # As in `sweep.reporting`, which would add to the host's time.
            result.failure = sweep.describe(error)
            return None

    return replace(contender, run=run)


def _rates(case: Case, name: str, sound: Mapping[str, Contender], seconds: Mapping[str, float]) -> dict[str, float]:
    if case.flops:
        return {"tflops": sum(case.flops.values()) / seconds[name] / 1e12}
    own = sound[name]
    rates = {"tbps": own.bytes / seconds[name] / 1e12}
    if "copy" in sound:
        share_per_byte = seconds["copy"] / sound["copy"].bytes / seconds[name]
        rates["copy_share"] = own.bytes * share_per_byte
        if own.amax_bytes:
            rates["copy_share_with_amax"] = (own.bytes + own.amax_bytes) * share_per_byte
    return rates


def _speedups(name: str, rivals: Sequence[str], seconds: Mapping[str, float]) -> dict[str, float]:
    if name == "copy":
        return {}
    # Skewed routing is other work than the baseline's, so it is set only beside Octavo's own time.
    others = {rival: rival for rival in (("octavo",) if name == "octavo-skewed" else rivals)}
    if name.endswith(f"-{LISTED}"):
        others[PACKED] = name.removesuffix(f"-{LISTED}")
    return {key: seconds[other] / seconds[name] for key, other in others.items() if other in seconds}


def _costs(own: dict[str, float], baseline: dict[str, float], weights: int) -> dict[str, float]:
    return {
        "host_ratio": own["host_us"] / baseline["host_us"],
        "held_ratio": own["held_mib"] / baseline["held_mib"],
        "peak_excess": (own["peak_mib"] - baseline["peak_mib"]) * 2**20 / weights,
    }
