"""Checks, times and reports JAX's contenders. One clock serves both frameworks, which share no stream."""

import argparse
import statistics
import sys
import time
from collections.abc import Callable, Mapping
from functools import partial
from importlib.util import find_spec

import jax
import jax.numpy as jnp
from jax import Array

from octavo.cli.bench import report, sweep
from octavo.cli.bench.jax import cases
from octavo.cli.bench.jax.cases import Case, Contender
from octavo.cli.bench.jax.suites import SUITES, TORCH
from octavo.cli.bench.report import Result
from octavo.cli.bench.suites import Workload
from octavo.cli.info import environment, print_facts

_METHOD = "wall clock over dispatches back to back, of up to 16 calls each; contenders take turns, each after a lead-in"
# Long enough that a round's one wait is small beside it, and that the power limit acts.
_GEMM_ROUND_SECONDS = 0.1


def run(args: argparse.Namespace) -> int:
    suite, device = SUITES[args.suite], jax.local_devices()[0]
    names = args.contenders or [name for name in suite.contenders if name != TORCH or find_spec("torch")]
    print_facts(facts := environment() | {"jax": f"{jax.__version__} on {device.device_kind}", "method": _METHOD})
    table = report.Table([each.name for each in args.workloads], [r for r in suite.rivals if r in names], suite, 13)
    head = {"framework": "jax", "environment": facts}
    return sweep.run(args, suite, table, head, partial(_contest, args, names), _release)


def _release() -> None:
    if pytorch := sys.modules.get("octavo.cli.bench.jax.pytorch"):
        pytorch.release()


def _contest(args: argparse.Namespace, names: list[str], task: str, workload: Workload) -> list[Result]:
    def result(name: str) -> Result:
        return Result(task, workload.name, workload.sizes, workload.family, name)

    with sweep.reporting(whole := result("octavo")):
        case: Case = getattr(cases, args.suite)(task, *workload.sizes)
    if whole.failure:
        return [whole]

    def on_torch() -> Contender:
        from octavo.cli.bench.jax import pytorch

        return pytorch.contender(args.suite, task, case)

    makers: dict[str, Callable[[], Contender]] = case.contenders | {TORCH: on_torch}
    results = {name: result(name) for name in SUITES[args.suite].contenders if name in names and name in makers}
    sound = {}
    for name in results:
        with sweep.reporting(results[name]):
            contender = makers[name]()
            results[name].metrics |= _checked(contender, case)
            sound[name] = contender
    seconds = _measure(sound, results, args.repeats, getattr(args, "round_seconds", _GEMM_ROUND_SECONDS))
    for name, (whole_time, host_time) in seconds.items():
        each = whole_time / case.calls
        results[name].metrics |= {"time_us": each * 1e6, "tflops": case.flops / each / 1e12}
        results[name].metrics["host_us"] = host_time / case.calls * 1e6
        results[name].speedup = {r: seconds[r][0] / whole_time for r in SUITES[args.suite].rivals if r in seconds}
    return list(results.values())


@cases.untuned
def _errors(got: Array, want: Array) -> tuple[Array, Array]:
    """Return the relative error of the whole, and of the worst row, which is held to the size of a usual one."""
    want = want.astype(jnp.float32)
    misses, norms = jnp.square(got - want).sum(-1), jnp.square(want).sum(-1)
    return jnp.sqrt(misses.sum() / norms.sum()), jnp.sqrt((misses / jnp.maximum(norms, norms.mean())).max())


def _checked(contender: Contender, case: Case) -> dict[str, float]:
    worst = [0.0, 0.0]
    for index, (got, want) in enumerate(zip(contender.arrays(contender.run()), case.want, strict=True)):
        errors = [*map(float, _errors(got, want))]
        if not all(error <= limit for error, limit in zip(errors, case.limits, strict=True)):
            raise sweep.WrongResult(
                f"result {index} and its worst row are off by {errors}; the limits are {case.limits}"
            )
        worst = [*map(max, worst, errors)]
    return {"error": worst[0], "row_error": worst[1]}


def _clock(contender: Contender, dispatches: int) -> tuple[float, float]:
    """Return the seconds that a dispatch takes back to back, and those that the host spends on it."""
    start = time.perf_counter()
    for _ in range(dispatches - 1):
        contender.run()
    last = contender.run()
    enqueued = time.perf_counter()
    contender.wait(last)
    return (time.perf_counter() - start) / dispatches, (enqueued - start) / dispatches


def _measure(
    contenders: Mapping[str, Contender], results: Mapping[str, Result], repeats: int, seconds: float
) -> dict[str, tuple[float, float]]:
    """Return the median time of a dispatch in rounds of about `seconds`, and the least that the host spent on one."""
    samples: dict[str, list[tuple[float, float]]] = {name: [] for name in contenders}
    names = list(contenders)
    for _ in range(repeats + 2):
        for name in names:
            past = samples[name]
            if results[name].failure or (len(past) > 2 and past[-1][0] > 2 * seconds):
                continue
            with sweep.reporting(results[name]):
                # The first two turns warm up, and say how many dispatches fill a round.
                dispatches = max(1, round(seconds / past[-1][0])) if past else 1
                if len(past) >= 2:
                    # A card runs faster for a while after a contender that draws less power.
                    _clock(contenders[name], dispatches)
                past.append(_clock(contenders[name], dispatches))
        names.reverse()  # so that none always has the same neighbour
    return {
        name: (statistics.median(whole for whole, _ in past[2:]), min(host for _, host in past))
        for name, past in samples.items()
        if not results[name].failure
    }
