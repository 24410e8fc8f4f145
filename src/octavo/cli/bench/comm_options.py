"""The command line of `octavo bench comm`."""

import argparse
import os
from functools import partial
from importlib.util import find_spec

from octavo.cli.arguments import count, output, positive, sizes
from octavo.cli.info import NO_TORCH

SUMMARY = "the distributed GEMMs: under torchrun, beside their peers; alone, their overlap on one GPU"
# Fed from host memory, the first is bound by its copies and the second by its GEMM.
_SIZES = [(16384, 7168, 8192), (16384, 16384, 4096)]


def declare(command: argparse.ArgumentParser) -> None:
    command.set_defaults(run=partial(_run, command))
    add = command.add_argument
    shape = partial(sizes, "M,N,K")
    add("--sizes", nargs="+", type=shape, metavar="M,N,K", help="of one rank's GEMM, with the rows of all ranks")
    add("--recipe", type=str.lower, choices=["fp8_block", "fp8_row", "none"], default="fp8_block")
    add("--repeats", type=count, default=21, metavar="N", help="timings a median (default: %(default)s)")
    add("--json", type=output, metavar="FILE", help="also write the results, hardware and versions here")
    add("--link-gbps", type=positive, default=360.0, metavar="X", help="GB/s in a host, to project (default: 360)")
    add("--network-gbps", type=positive, default=40.0, metavar="X", help="GB/s between hosts (default: 40)")


def _run(command: argparse.ArgumentParser, args: argparse.Namespace) -> int:
    if args.framework != "torch":
        command.error("the distributed GEMMs are PyTorch's, so this suite takes no other --framework")
    launched = "LOCAL_WORLD_SIZE" in os.environ
    changed = any(getattr(args, name) != command.get_default(name) for name in ("link_gbps", "network_gbps"))
    if changed and (launched or args.sizes):
        command.error("--link-gbps and --network-gbps are for the model, which runs without torchrun and --sizes")
    if not find_spec("torch"):
        command.error(NO_TORCH)
    import torch

    from octavo.cli.bench import case, comm, comm_alone
    from octavo.torch import bridge

    if not launched and (refusal := bridge.refusal(case.device())):
        command.error(f"{refusal}; to compare ranks, start with: torchrun --nproc-per-node 2 -m octavo bench comm")
    if not args.sizes and not torch.cuda.is_available():
        command.error("no GPU found, and a CPU is too slow for the defaults; give small --sizes M,N,K")
    args.projection, args.sizes = not args.sizes, args.sizes or _SIZES
    return comm.run(args) if launched else comm_alone.run(args)
