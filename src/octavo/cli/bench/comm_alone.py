"""`octavo bench comm` in one process: what a single GPU can tell of the distributed GEMMs."""

import argparse
import sys
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor

import octavo.torch as ot
from octavo.cli.bench import accuracy, case, comm_model, measure, report, sharing
from octavo.cli.bench.case import Contender, Operand
from octavo.cli.bench.comm_model import RANKS
from octavo.cli.bench.sweep import WrongResult
from octavo.cli.info import environment, print_facts
from octavo.torch.distributed import algorithms, atomic, chunks, schedules
from octavo.torch.distributed.lane import Lane
from octavo.torch.distributed.transports import Laned
from octavo.torch.ops.gemm.reference import Options

_TIMEOUT = 10.0


@dataclass
class _FirstRank:
    """As much of a `CommContext` as a transport asks for."""

    only_lane: Lane
    rank: int = 0
    size: int = RANKS

    def lane(self, _: torch.device) -> Lane:
        return self.only_lane

    def timeout(self, _: torch.device) -> float:
        return _TIMEOUT


class _FromHost(Laned):
    """The other ranks' chunks lie in pinned host memory."""

    def __init__(self, slots: Tensor) -> None:
        first: Any = _FirstRank(Lane(slots.device))
        super().__init__(first, slots.device)
        self.host = torch.empty(slots.shape, dtype=slots.dtype, pin_memory=slots.is_cuda).copy_(slots)

    def _fetch(self, slots: Tensor, source: int) -> None:
        slots[source].copy_(self.host[source], non_blocking=True)

    def _deliver(self, chunk: Tensor, rank: int) -> None:
        raise NotImplementedError("the host only feeds chunks")

    def terms(self) -> Tensor:
        raise NotImplementedError("the host only feeds chunks")


def run(args: argparse.Namespace) -> int:
    print_facts(facts := environment() | {"recipe": args.recipe})
    found: dict[str, Any] = {"overlap": [], "sharing": []}
    for m, n, k in args.sizes:
        m += -m % RANKS
        try:
            seconds = _overlap(m, n, k, args)
        except WrongResult as error:
            print(f"octavo bench: Octavo failed at {m},{n},{k}: {error}", file=sys.stderr)
            return 1
        found["overlap"].append({"sizes": [m, n, k], "seconds": seconds})
        _print_overlap(m, n, k, seconds)
        if torch.cuda.is_available():
            seconds = sharing.measure(partial(ot.gemm, *_operands(m, n, k, args.recipe)), args.repeats)
            found["sharing"].append({"sizes": [m, n, k], "seconds": seconds})
            sharing.report(seconds)
    if args.projection:
        found["layer"] = times = _layer(args)
        found["projection"] = comm_model.report(times, args.recipe, args.link_gbps * 1e9, args.network_gbps * 1e9)
    if args.json:
        report.write_json(args.json, {"suite": "comm", "environment": facts} | found)
    return 0


def _operands(m: int, n: int, k: int, recipe: str, gemm: str = "fprop") -> tuple[Operand, Operand]:
    return case.gemm_operands(case.normal(m, k), case.normal(n, k), recipe, gemm)


def _time(runs: Mapping[str, Callable[[], object]], repeats: int) -> dict[str, float]:
    for once in runs.values():
        once()
    return measure.burst({name: Contender(once, dict) for name, once in runs.items()}, repeats)


def _overlap(m: int, n: int, k: int, args: argparse.Namespace) -> dict[str, float]:
    (a, b), sizes = _operands(m, n, k, args.recipe), [m // RANKS] * RANKS
    packets = [chunks.Packet(part, sizes[0]) for part in chunks.split(a, sizes)]
    slots = torch.empty(RANKS, packets[0].size, dtype=torch.uint8, device=a.device)
    for packet, slot in zip(packets, slots, strict=True):
        packet.write(slot)
    transport, out = _FromHost(slots), torch.empty(m, n, dtype=a.dtype, device=a.device)
    plain = schedules.Product(b, out, Options())
    limited = plain._replace(options=Options(max_sms=algorithms.limit(a.device, algorithms.ATOMIC_SMS)))
    raised, order, stack = atomic.new_flags(RANKS, a.device) + 1, list(range(RANKS)), packets[0].view(slots, sizes[0])

    def copy() -> None:
        transport.gather(slots)
        transport.finish()

    runs: dict[str, Callable[[], object]] = {
        "gemm": partial(ot.gemm, a, b, out=out),
        "flags_raised": partial(atomic.multiply, stack, limited, raised, sizes, order, True, _TIMEOUT),
        "raising_flags": lambda: atomic.multiply(a, limited, torch.zeros_like(raised), sizes, order, False, _TIMEOUT),
        "split": partial(schedules.gather_split, transport, packets[0], slots, sizes, plain),
        "atomic": partial(atomic.gather, transport, packets[0], slots, sizes, limited),
    }
    want = case.values(a) @ case.values(b)
    for name, once in runs.items():
        # The first run compiles. In the second, a chunk that is read too soon is NaN.
        once()
        if name in ("split", "atomic"):
            slots[1:] = 255
        out.fill_(torch.nan)
        once()
        accuracy.of_gemm(out, want, name)
    return _time(runs | {"copy": copy}, args.repeats)


def _print_overlap(m: int, n: int, k: int, seconds: Mapping[str, float]) -> None:
    gemm, copy = seconds["gemm"], seconds["copy"]
    notes = {"gemm": "the plain GEMM, on all SMs", "copy": f"{RANKS - 1} chunks from host memory"}
    for name in ("flags_raised", "raising_flags"):
        notes[name] = f"the atomic GEMM takes {seconds[name] / gemm:.3f} of the plain one's time"
    for name in ("split", "atomic"):
        notes[name] = f"hides {(gemm + copy - seconds[name]) / min(gemm, copy):.0%} of the shorter of copy and GEMM"
    print(f"\nM={m} N={n} K={k}, in {RANKS} chunks")
    for name, note in notes.items():
        print(f"  {name:<15}{seconds[name] * 1e6:9.1f} us  {note}")


def _layer(args: argparse.Namespace) -> dict[str, float]:
    """Return the seconds of each piece that the model is made from."""
    tokens = comm_model.TOKENS
    seconds: dict[str, float] = {}
    for name, (n, k) in comm_model.LINEARS.items():
        shapes = {"fprop": (tokens // RANKS, n, k), "dgrad": (tokens // RANKS, k, n), "wgrad": (n, k, tokens)}
        runs = {f"{name} {g}": partial(ot.gemm, *_operands(*shape, args.recipe, g)) for g, shape in shapes.items()}
        seconds |= _time(runs, args.repeats)
    terms = case.normal(RANKS, tokens // RANKS, comm_model.HIDDEN)
    return seconds | _time({"sum": partial(terms.sum, 0)}, args.repeats)
