"""The command line of `octavo check`."""

import argparse
import os
from functools import partial
from importlib.util import find_spec

from octavo.cli.check import ALONE, TOGETHER, workers
from octavo.cli.info import NO_TORCH
from octavo.recipes import RECIPES


def declare(command: argparse.ArgumentParser) -> None:
    command.set_defaults(run=partial(_run, command))
    add = partial(command.add_argument, nargs="+", type=str.lower)
    add("--recipe", choices=list(RECIPES), default=list(RECIPES), help="to check beside BF16 (default: all)")
    add("--only", choices=[*ALONE, *TOGETHER], help="the parts to check; the last two need torchrun (default: all)")


def _run(command: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    launched = "LOCAL_WORLD_SIZE" in os.environ
    if not launched and set(args.only or ()) & set(TOGETHER):
        command.error("algorithms and styles need ranks: torchrun --nproc-per-node 2 -m octavo check")
    if not find_spec("torch"):
        command.error(NO_TORCH)
    if workers.wanted():
        workers.start_server()
    from octavo.cli.bench import comm
    from octavo.cli.check import runner

    if not launched:
        return runner.run(None, args.only or ALONE, args.recipe)
    with comm.launched() as ctx:
        return runner.run(ctx, args.only or (*ALONE, *TOGETHER), args.recipe)
