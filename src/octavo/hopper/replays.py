"""A program's launches as a CUDA graph, for sizes and addresses that keep coming back.

A caching allocator gives a steady training step the same addresses each time. A graph starts in about the time of one
launch, and needs no arguments packed, which a deep and narrow model's step would otherwise wait for. A graph holds only
numbers that are part of its key, so it runs exactly what the launches would have.
"""

from collections.abc import Callable, Hashable, Sequence

from octavo.hopper.driver import Device
from octavo.hopper.kernel import Kernel

# Making a graph costs several calls' launches, so a key must have come this often.
_SIGHTINGS = 3
_MOST_KEYS = 2048


class Replays:
    """The graphs of one copy of a program, whose kernels read their arguments from `launches`."""

    def __init__(self, device: Device, launches: Sequence[tuple[Kernel, memoryview]]) -> None:
        self._device, self._launches = device, launches
        self._sightings: dict[Hashable, int] = {}
        self._graphs: dict[Hashable, Callable[[int], bool] | None] = {}

    def replay(self, key: Hashable, stream: int) -> bool:
        """Return whether a graph did the call's work."""
        graph = self._graphs.get(key)
        return graph is not None and graph(stream)

    def note(self, key: Hashable, stream: int, *ctas: int) -> None:
        """Count a call that has just launched, and whose arguments are still in place."""
        count, full = self._sightings.get(key, 0) + 1, len(self._sightings) >= _MOST_KEYS
        # Making a graph could spoil the caller's own capture.
        if count == _SIGHTINGS and self._device.captures(stream):
            return
        if full:
            self._sightings.clear()
            self._graphs.clear()
        self._sightings[key] = count
        if count == _SIGHTINGS:
            self._graphs[key] = self._device.graph([(*each, n) for each, n in zip(self._launches, ctas, strict=True)])
