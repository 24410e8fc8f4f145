"""Short messages between the ranks' hosts, for which no device is waited for."""

import contextlib
import datetime
import json
import weakref
from collections.abc import Iterator
from typing import Any

import torch
import torch.distributed as dist

from octavo.torch import _private

_MESSAGE_BYTES = 1024
_TWINS: weakref.WeakKeyDictionary["dist.ProcessGroup", Any] = weakref.WeakKeyDictionary()


def exchange(group: "dist.ProcessGroup", message: Any, timeout: float | None = None) -> list[Any]:
    """Return each rank's short JSON `message`, within `timeout` seconds, or else the group's own limit."""
    if group.size() == 1:
        return [message]
    mine = torch.frombuffer(bytearray(json.dumps(message).ljust(_MESSAGE_BYTES), "ascii"), dtype=torch.uint8)
    everyone = mine.repeat(group.size(), 1)
    carrier = group if torch.device("cpu") in _private.group_devices(group) else twin(group)
    # Gloo's gather would go round a ring, a rank at a time. To PyTorch, a timeout of zero means no further limit.
    carrier.alltoall_base(everyone, everyone.clone(), [], []).wait(datetime.timedelta(seconds=timeout or 0))
    return [json.loads(row.tobytes()) for row in everyone.numpy()]


def twin(group: "dist.ProcessGroup") -> Any:
    """Return a gloo group of the same ranks. Unlike `new_group`, it needs nothing of the ranks outside."""
    if group not in _TWINS:
        timeout = _private.backend_timeout(group, _private.group_devices(group)[0])
        store = dist.PrefixStore("octavo", group.get_group_store())
        try:
            _TWINS[group] = dist.ProcessGroupGloo(store, group.rank(), group.size(), timeout)
        except RuntimeError as error:
            raise RuntimeError(
                "the ranks compare their calls over gloo, which could not connect; set GLOO_SOCKET_IFNAME"
            ) from error
    return _TWINS[group]


@contextlib.contextmanager
def agreement(group: "dist.ProcessGroup", timeout: float | None = None) -> Iterator[list[str]]:
    """Raise on every rank if the block raises on one, or if it fills the list with other words on one."""
    words: list[str] = []
    try:
        yield words
    except (TypeError, ValueError, RuntimeError) as error:
        exchange(group, f"an error: {str(error)[:80]}", timeout)
        raise
    same(exchange(group, ", ".join(words), timeout))


def same(descriptions: list[Any]) -> None:
    """Raise unless every rank has given the same description."""
    for rank, description in enumerate(descriptions):
        if description != descriptions[0]:
            raise ValueError(f"the ranks must agree, but rank 0 has {descriptions[0]} and rank {rank} {description}")
