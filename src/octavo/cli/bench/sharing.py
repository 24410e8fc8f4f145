"""How a GEMM shares the card with another stream's kernel, which stands in for a collective's."""

import statistics
from collections.abc import Callable

import torch

from octavo.hopper.arrays import Array
from octavo.hopper.kernel import Kernel
from octavo.hopper.program import Context
from octavo.torch import _private, bridge

SMS, HELD_SHARE = 16, 0.8
OCCUPY = Kernel("occupy", "occupy.cuh", "Occupy", 32, shared_bytes=120 * 1024)
_SMALL_SECONDS = 50e-6
# In clock cycles: while the host queues everything, and from one stream's start to the other's.
_QUEUEING, _HEAD_START = 1 << 21, 1 << 16


def _occupy(context: Context, _: Array, nanoseconds: int) -> None:
    context.launch(OCCUPY, SMS, dict(duration=nanoseconds))


def occupy(seconds: float) -> None:
    """Hold `SMS` SMs, on the current stream."""
    bridge.launch(_occupy, torch.empty(0, device="cuda"), int(seconds * 1e9))


def _beside(first: Callable[[], object], timed: Callable[[], object]) -> float:
    """Return the seconds that `timed` takes, if `first` has just started on another stream."""
    side, (start, end) = torch.cuda.Stream(), [torch.cuda.Event(enable_timing=True) for _ in range(2)]
    _private.spin(_QUEUEING)
    side.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(side):
        first()
    _private.spin(_HEAD_START)
    start.record()
    timed()
    end.record()
    torch.cuda.synchronize()
    return float(start.elapsed_time(end)) / 1e3


def measure(gemm: Callable[..., object], repeats: int) -> dict[str, float]:
    """Return the seconds of a GEMM alone and with SMs held, and those for which a small kernel waits for free SMs."""

    def median(first: Callable[[], object], timed: Callable[[], object]) -> float:
        _beside(first, timed)
        return statistics.median(_beside(first, timed) for _ in range(repeats))

    others = torch.cuda.get_device_properties().multi_processor_count - SMS
    alone = median(lambda: None, gemm)
    held = median(lambda: occupy(HELD_SHARE * alone + _SMALL_SECONDS), gemm)
    small = median(lambda: [gemm(max_sms=others) for _ in range(3)], lambda: occupy(_SMALL_SECONDS))
    return {"alone": alone, "held": held, "wait": small - _SMALL_SECONDS}


def report(seconds: dict[str, float]) -> None:
    notes = {
        "held": f"{seconds['held'] / seconds['alone']:.2f}x its time alone, with {SMS} SMs held for {HELD_SHARE:.0%}",
        "wait": f"until a small kernel starts on the {SMS} SMs that three queued GEMMs leave",
    }
    for name, note in notes.items():
        print(f"  {name:<15}{seconds[name] * 1e6:9.1f} us  {note}")
