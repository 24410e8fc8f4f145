"""The command line of `octavo bench`."""

import argparse
import os
import re
from fnmatch import fnmatchcase
from functools import partial
from importlib.util import find_spec

from octavo.cli.arguments import count, output, positive, sizes
from octavo.cli.bench import comm_options
from octavo.cli.bench.jax.suites import SUITES as JAX_SUITES
from octavo.cli.bench.step import options as step_options
from octavo.cli.bench.suites import DEFAULT, SUITES, Suite, Workload
from octavo.cli.info import NO_TORCH
from octavo.formats import FORMATS
from octavo.recipes import RECIPES

# What `octavo bench convert` calls the contenders of `octavo bench step`.
_RELEASED_NAMES = {"grouped_mm": "eager", "octavo-norms": "octavo"}


def declare(parser: argparse.ArgumentParser) -> None:
    _declare_framework(parser, "torch")
    parser.set_defaults(run=partial(_run_all, parser))
    commands = parser.add_subparsers(dest="suite")
    for name, suite in SUITES.items():
        aliases, description = ["convert"] if name == "step" else [], f"Check and time {suite.summary}."
        command = commands.add_parser(name, aliases=aliases, help=suite.summary, description=description)
        command.set_defaults(run=partial(_run, command), suite=name, tasks=None, recipe=[], format=[], first_step=False)
        _declare_common(command, suite, JAX_SUITES.get(name), models=name == "step")
    comm_options.declare(commands.add_parser("comm", help=comm_options.SUMMARY))
    add = commands.choices["quantize"].add_argument
    add(
        "--format",
        nargs="+",
        type=str.lower,
        choices=list(FORMATS),
        default=list(FORMATS),
        metavar="NAME",
        help=f"among {', '.join(FORMATS)} (default: all)",
    )
    add = commands.choices["ops"].add_argument
    add(
        "--ops", nargs="+", type=str.lower, metavar="PATTERN", help="such as rope, 'rope*' or 'FAMILY/*' (default: all)"
    )
    add("--list", action="store_true", help="only print the chosen ops' names")
    commands.choices["linear"].add_argument("--bias", action="store_true", help="give the layers a bias")
    commands.choices["attention"].add_argument(
        "--tilings",
        nargs="+",
        type=_tiling,
        default=[],
        metavar="CHANGE",
        help="each is one more contender: turns=0, sorted_waves=N, or forward= or fused=STEP,OWN,FIRST,SECOND, which "
        "are the rows of a step and how many of each tile shared memory holds",
    )
    step_options.declare(commands.choices["step"])
    for name in ("moe", "step"):
        add = commands.choices[name].add_argument
        add("--first-step", action="store_true", help="time the first workload in a new process, cache cold, then warm")


def _declare_framework(parser: argparse.ArgumentParser, default: str) -> None:
    text = f"jax has the suites {', '.join(JAX_SUITES)}, and runs them all if none is named (default: torch)"
    parser.add_argument("--framework", type=str.lower, choices=("torch", "jax"), default=default, help=text)


def _declare_common(command: argparse.ArgumentParser, suite: Suite, for_jax: Suite | None, *, models: bool) -> None:
    """With `models`, the workloads are whole models, which take any sizes and have no floor."""
    add = command.add_argument
    if for_jax:
        _declare_framework(command, argparse.SUPPRESS)
    listing = ", ".join(f"{number} {workload.name}" for number, workload in enumerate(suite.workloads, 1))
    add(
        "--workloads",
        nargs="+",
        type=partial(_workload, suite),
        metavar="NAME",
        help=f"by name or number: {listing} (default: all, unless {'--config' if models else '--sizes'} is given)",
    )
    own = "at which each model runs; it keeps its first LAYERS" if models else "your own"
    add("--sizes", nargs="+", action="extend", type=partial(_sizes, suite), metavar=suite.dimensions, help=own)
    add(
        "--contenders",
        nargs="+",
        type=lambda text: _RELEASED_NAMES.get(text.lower(), text.lower()),
        choices=dict.fromkeys(suite.contenders + suite.on_request + (for_jax.contenders if for_jax else ())),
        metavar="NAME",
        help=f"among {', '.join(suite.contenders)} (default: all that are installed)"
        + "".join(f"; {name} runs only when named" for name in suite.on_request)
        + (f"; for JAX, among {', '.join(for_jax.contenders)}" if for_jax else ""),
    )
    if suite.recipes:
        names = [*RECIPES, "none"]
        add(
            "--recipe",
            nargs="+",
            action="extend",
            type=str.lower,
            choices=names,
            metavar="NAME",
            help=f"among {', '.join(names)}; each runs beside --contenders, which then defaults to "
            f"{' and '.join(suite.beside)}: {suite.recipes}",
        )
    if len(suite.tasks) > 1:
        add("--tasks", nargs="+", type=str.lower, choices=list(suite.tasks), help="the tables to make (default: all)")
    usual = f"{suite.repeats}, or for JAX {for_jax.repeats}" if for_jax else suite.repeats
    add("--repeats", type=count, metavar="N", help=f"timings a median (default: {usual})")
    if suite.sustained:
        # A round starts on an idle GPU, so it needs several steps to time them back to back.
        seconds = 1.0 if models else 0.25
        add("--round-seconds", type=positive, default=seconds, metavar="S", help="of a repeat (default: %(default)s)")
    add("--json", type=output, metavar="FILE", help="also write the results, hardware and versions here")
    floor = "" if models else ", beside the floor that FLOPs and bytes allow"
    add("--profile", action="store_true", help=f"split a step by kernel{floor}; profiling can raise host times")
    if not models:
        _declare_peaks(command)


def _declare_peaks(command: argparse.ArgumentParser) -> None:
    add = command.add_argument
    add("--peak-tflops", type=positive, default=1202.0, metavar="X", help="for the floor (default: 1202, an H100's)")
    add("--peak-tbps", type=positive, default=2.98, metavar="X", help="for the floor (default: 2.98, an H100's)")


def _tiling(text: str) -> tuple[str, dict[str, object]]:
    """Return a contender's name, and its change to attention's `Tiling`."""
    text = text.lower()
    if not re.fullmatch("turns=[01]|sorted_waves=[0-9]|(forward|fused)=(64|128)(,[1-8]){3}", text):
        raise argparse.ArgumentTypeError(f"expected a change such as turns=0 or forward=128,1,3,3, got {text!r}")
    name, _, value = text.partition("=")
    numbers = tuple(map(int, value.split(",")))
    return text, {name: numbers if numbers[1:] else bool(numbers[0]) if name == "turns" else numbers[0]}


def _run_all(parser: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    if args.framework != "jax":
        parser.error("the following arguments are required: suite")
    each = [parser.parse_args(["--framework", "jax", name]) for name in JAX_SUITES]
    return max([int(suite.run(suite)) for suite in each])


def _run(command: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    suite = (JAX_SUITES if args.framework == "jax" else SUITES).get(args.suite)
    if suite is None:
        command.error(f"JAX has the suites {', '.join(JAX_SUITES)}")
    args.tasks, args.repeats = args.tasks or list(suite.tasks), args.repeats or suite.repeats
    known = *suite.tasks, *suite.contenders, *suite.on_request
    if foreign := [name for name in (*args.tasks, *(args.contenders or ())) if name not in known]:
        command.error(f"--framework {args.framework} has no {' or '.join(foreign)}")
    return (_run_jax if args.framework == "jax" else _run_torch)(command, suite, args)


def _run_jax(command: argparse.ArgumentParser, suite: Suite, args: argparse.Namespace) -> int:
    if not find_spec("jax"):
        command.error("JAX is not installed; Octavo's `jax` extra brings it")
    if args.recipe or args.profile or args.first_step:
        command.error("--recipe, --profile and --first-step need --framework torch")
    # PyTorch's contenders need room on the same GPU.
    os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")
    import jax

    from octavo.cli.bench.jax import runner

    args.workloads = _workloads(command, suite, args, jax.default_backend() == "gpu")
    return runner.run(args)


def _workloads(command: argparse.ArgumentParser, suite: Suite, args: argparse.Namespace, gpu: bool) -> list[Workload]:
    chosen = [*(args.workloads or ()), *(args.sizes or ())]
    if not gpu and not chosen:
        command.error(f"no GPU found, and a CPU is too slow for the defaults; give small --sizes {suite.dimensions}")
    return list(dict.fromkeys(chosen or suite.workloads))


def _run_torch(command: argparse.ArgumentParser, suite: Suite, args: argparse.Namespace) -> int:
    if not find_spec("torch"):
        command.error(NO_TORCH)
    import torch

    from octavo.cli.bench import case, runner
    from octavo.torch.backends import explain

    ops = _ops(command, args.ops or ["*"]) if args.suite == "ops" else {}
    if ops and args.list:
        print(*ops, sep="\n")
        return 0
    choose = step_options.workloads if args.suite == "step" else _workloads
    args.workloads = choose(command, suite, args, torch.cuda.is_available())
    if args.profile and not torch.cuda.is_available():
        command.error("--profile lists GPU kernels, and no GPU was found")
    try:
        backend = "{}: {}".format(*explain(DEFAULT, case.device()))
    except (ValueError, RuntimeError) as error:  # OCTAVO_BACKEND names one that is unknown or cannot serve.
        command.error(str(error))
    if ops:
        args.workloads = [
            Workload(op if len(args.workloads) == 1 else f"{op}@{size.name}", size.sizes, family, op)
            for size in args.workloads
            for op, family in ops.items()
        ]
    return runner.run(args, backend)


def _ops(command: argparse.ArgumentParser, patterns: list[str]) -> dict[str, str]:
    """Return the family of each op that a pattern matches, by its name or as FAMILY/NAME."""
    from octavo.cli.bench.ops import families

    known = {name: family for family, cases in families().items() for name in cases}
    chosen: dict[str, str] = {}
    for pattern in patterns:
        found = {op: f for op, f in known.items() if fnmatchcase(op, pattern) or fnmatchcase(f"{f}/{op}", pattern)}
        if not found:
            command.error(f"no op matches {pattern!r}; there are {', '.join(known)}")
        chosen |= found
    return chosen


def _workload(suite: Suite, text: str) -> Workload:
    for number, workload in enumerate(suite.workloads, 1):
        if text.lower() in (workload.name, str(number)):
            return workload
    names = ", ".join(workload.name for workload in suite.workloads)
    raise argparse.ArgumentTypeError(f"unknown workload {text!r}; use 1 to {len(suite.workloads)}, or one of {names}")


def _sizes(suite: Suite, text: str) -> Workload:
    named = dict(zip(suite.dimensions.split(","), sizes(suite.dimensions, text), strict=True))
    if "TOP_K" in named and named["TOP_K"] > named["EXPERTS"]:
        raise argparse.ArgumentTypeError(f"TOP_K must be at most EXPERTS, got {text!r}")
    if "HEADS" in named and (named["HEADS"] % named["KV_HEADS"] or named["HEAD_SIZE"] % 2):
        raise argparse.ArgumentTypeError(f"KV_HEADS must divide HEADS, and HEAD_SIZE be even, got {text!r}")
    return Workload.of(*named.values(), family="own sizes")
