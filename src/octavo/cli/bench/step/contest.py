"""Checks and times the contenders one after another, since two of their models would not fit on the GPU together."""

import argparse
import gc
import statistics
from collections.abc import Callable
from functools import partial
from typing import Any

import torch
from torch import Tensor

from octavo.cli.bench import measure, profile, sweep
from octavo.cli.bench.case import Contender, coarsest
from octavo.cli.bench.report import Result
from octavo.cli.bench.step import evidence, jobs
from octavo.cli.bench.suites import DEFAULT, Workload, label

EAGER, BASELINE = "eager", "baseline"
_SMALL_STATE, _PACKED = "octavo-8bit", "octavo-packed"
# The other tasks change shapes or masks, for which the baseline would compile again.
_STEADY = "step", "lora", "fsdp"
# The first step makes the optimiser's state. Over the next few, PEFT's experts recompile and addresses settle.
_WARM_UP = 5


def run(args: argparse.Namespace, task: str, workload: Workload) -> list[Result]:
    if workload.tasks and task not in workload.tasks:
        return []
    # What each does to the model, and its coarsest element type.
    contenders: dict[str, tuple[Callable[[Any], Any], str]] = {EAGER: (lambda model: model, "bf16")}
    if task in _STEADY:
        contenders[BASELINE] = jobs.compiled, "bf16"
    contenders["octavo"] = partial(jobs.converted, None), coarsest(DEFAULT)
    if task in _STEADY:
        contenders[_SMALL_STATE] = contenders["octavo"]
    if task == "lora":
        contenders[_PACKED] = jobs.packed, coarsest(DEFAULT)
    contenders |= {label(name): (partial(jobs.converted, name), coarsest(name)) for name in args.recipe}
    timed = [name for name in args.contenders if name in contenders and name in (workload.fitting or contenders)]
    if not timed:
        return []
    want: dict[str, Tensor] = {}

    def enter(result: Result, prepare: Callable[[Any], Any], element: str) -> None:
        before = torch.cuda.memory_allocated()
        model = prepare(jobs.build(workload))
        if workload.fitting and result.contender in (EAGER, BASELINE):
            model.gradient_checkpointing_enable()
        job = jobs.job(task, model, workload, result.contender in (_SMALL_STATE, _PACKED))
        if result.contender == EAGER:
            want.update(job.evidence())
        else:
            result.metrics |= evidence.judge(job.evidence(), want, element)
        if result.contender in timed:
            _measure(args, job, result, before)

    results = {}
    for name, (prepare, element) in contenders.items():
        if name == EAGER or name in timed:
            results[name] = result = Result(task, workload.name, workload.sizes, workload.family, name)
            if name != EAGER and not want:
                result.failure = "it cannot be checked, since the eager model failed; --sizes can make that smaller"
                continue
            with sweep.reporting(result):
                enter(result, prepare, element)
            _release(name)
    _add_ratios({name: result for name, result in results.items() if "time_us" in result.metrics})
    return [result for name, result in results.items() if name in timed or result.failure]


def _measure(args: argparse.Namespace, job: jobs.Job, result: Result, before: int) -> None:
    for _ in range(_WARM_UP):
        job.run()
    if gpu := torch.cuda.is_available():
        torch.cuda.reset_peak_memory_stats()
    # An even number, over which new lengths come to their mean.
    steps = 2 * max(1, round(args.round_seconds / measure.wall_clock(job.run) / 2))
    seconds = statistics.median(measure.wall_clock(job.run, steps) for _ in range(args.repeats))
    result.metrics |= {"time_us": seconds * 1e6, "tokens_per_s": job.tokens / seconds}
    if gpu:
        result.metrics["peak_gib"] = (torch.cuda.max_memory_allocated() - before) / 2**30
    if args.profile:
        result.kernels_us = profile.by_name(profile.kernels(Contender(job.run, dict), warm_up=1, steps=2))


def _release(name: str) -> None:
    if name == BASELINE and torch.cuda.is_available():
        torch.compiler.reset()  # Its graphs would count towards the next model's limit on recompiling.
    gc.collect()
    torch.cuda.empty_cache()


def _add_ratios(timed: dict[str, Result]) -> None:
    rivals = {name: timed[name].metrics for name in (EAGER, BASELINE) if name in timed}
    for result in timed.values():
        result.speedup = {name: rival["time_us"] / result.metrics["time_us"] for name, rival in rivals.items()}
        if peak := rivals.get(BASELINE if result.task in _STEADY else EAGER, {}).get("peak_gib"):
            result.metrics["peak_ratio"] = result.metrics["peak_gib"] / peak
