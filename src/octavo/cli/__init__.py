"""The `octavo` command. Parsing imports no framework, so `--help` and `info` work without one."""

import argparse
from collections.abc import Sequence

from octavo.cli import info, inspect
from octavo.cli.bench import options
from octavo.cli.check import options as check_options
from octavo.cli.version import __version__

__all__ = ["main"]


def main(argv: Sequence[str] | None = None) -> int:
    """Run one subcommand and return its exit status."""
    parser = argparse.ArgumentParser(prog="octavo", description="Low-precision matrix multiplication for training.")
    parser.add_argument("--version", action="version", version=f"octavo {__version__}")
    commands = parser.add_subparsers(required=True, metavar="COMMAND")
    commands.add_parser("info", help="say which backend serves each recipe here, and why").set_defaults(run=info.run)
    check_options.declare(commands.add_parser("check", help="check every recipe and layer on this hardware"))
    options.declare(commands.add_parser("bench", help="check and time Octavo beside its baselines"))
    inspect.declare(commands.add_parser("inspect", help="measure what each recipe does to a checkpoint's weights"))
    args = parser.parse_args(argv)
    return int(args.run(args))
