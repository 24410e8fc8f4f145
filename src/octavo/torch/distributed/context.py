"""What the distributed GEMMs keep between calls."""

import contextlib
import math
from collections.abc import Iterator
from typing import Any, Self

import torch
import torch.distributed as dist

from octavo.formats import cdiv
from octavo.torch import _private, host
from octavo.torch.distributed.lane import Lane
from octavo.torch.distributed.workspace import Workspace


class CommContext:
    """A process group, with the stream and buffers that its GEMMs need. Both are made at first use.

    Args:
        group: by default, all ranks.
        timeout: the seconds that a call may wait for a chunk or a rank; by default, the group's timeout.
        symmetric_memory: if False, `split_p2p` uses the group's sends and receives, which also reach other hosts.
    """

    def __init__(
        self, group: dist.ProcessGroup | None = None, *, timeout: float | None = None, symmetric_memory: bool = True
    ) -> None:
        if not dist.is_initialized():
            raise RuntimeError("CommContext needs torch.distributed.init_process_group to have been called")
        group = dist.group.WORLD if group is None else group
        if not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"group must be a ProcessGroup that this rank is in, or None, got {type(group).__name__}")
        if timeout is not None and not (isinstance(timeout, (int, float)) and 0 < timeout < math.inf):
            raise ValueError(f"timeout must be a positive number of seconds or None, got {timeout!r}")
        self.group, self.rank, self.size = group, group.rank(), group.size()
        self.symmetric_memory, self.closed = symmetric_memory, False
        self._timeout, self.compares = timeout, True
        self._lanes: dict[torch.device, Lane] = {}
        self._workspaces: dict[torch.device, Workspace] = {}

    def shard_sizes(self, size: int) -> list[int]:
        """Return each rank's share of `size`: blocks of ceil(size / P), of which the last may be short or empty."""
        block = cdiv(size, self.size)
        return [max(min(size - rank * block, block), 0) for rank in range(self.size)]

    def close(self) -> None:
        """Wait for this rank's work, and free the buffers. The group stays."""
        workspaces, self._workspaces, self._lanes, self.closed = self._workspaces, {}, {}, True
        for workspace in workspaces.values():
            workspace.release()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def __deepcopy__(self, _: object) -> Self:
        # A copy of a model talks to the same ranks.
        return self

    def timeout(self, device: torch.device) -> float:
        """Return the seconds that a wait on `device` may take."""
        return self._timeout or _private.backend_timeout(self.group, device).total_seconds()

    def lane(self, device: torch.device) -> Lane:
        if device not in self._lanes:
            self._lanes[device] = Lane(device)
        return self._lanes[device]

    def workspace(self, device: torch.device) -> Workspace:
        if device not in self._workspaces:
            self._workspaces[device] = Workspace(self.group, device, self.timeout(device))
        return self._workspaces[device]

    def exchange(self, message: Any) -> list[Any]:
        """Return each rank's short JSON `message`."""
        return host.exchange(self.group, message, self._timeout)

    def agreement(self) -> contextlib.AbstractContextManager[list[str]]:
        """Return a `host.agreement` of these ranks."""
        return host.agreement(self.group, self._timeout) if self.compares else contextlib.nullcontext([])

    @contextlib.contextmanager
    def agreed(self) -> Iterator[None]:
        """Spare the calls in this block the comparison of the ranks, which their caller has made."""
        self.compares = False
        try:
            yield
        finally:
            self.compares = True
