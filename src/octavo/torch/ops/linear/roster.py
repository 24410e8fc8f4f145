"""Lines up the delayed states that share a process group, for ranks whose backwards reach different layers."""

import collections
import weakref
from collections.abc import Sequence
from typing import Any

import torch.distributed as dist

from octavo.torch import _private, host

# By a group's name: how many states have joined it, and those that live, by the order in which they did.
_COUNTS: collections.Counter[str] = collections.Counter()
_STATES: weakref.WeakValueDictionary[tuple[str, int], Any] = weakref.WeakValueDictionary()


def enrol(state: Any, group: str) -> int:
    """Return the number by which the ranks know a state."""
    _COUNTS[group] += 1
    _STATES[group, _COUNTS[group]] = state
    return _COUNTS[group]


def line_up(group: str, numbers: Sequence[int], notes: Sequence[Any]) -> list[tuple[int | None, Any, Any]] | None:
    """Given this rank's calls, by their states' `numbers`, return those of all ranks; or None if each has the same.

    Each is its place in `numbers` if it has one, its state if this rank has that, and the note of a rank that made it.
    """
    ranks = _private.group_named(group)
    try:
        told = host.exchange(ranks, [_COUNTS[group], len(numbers), hash((*numbers,))])
    except RuntimeError as error:
        # Such a rank runs none of our code, and cannot be told from one that is slow.
        raise RuntimeError(
            "a rank of a DelayedState's process_group did not share its amaxes. Unless it has failed, its backward "
            "reached no layer with that group: run one on every rank, or under DDP leave process_group unset"
        ) from error
    counts, lengths, digests = zip(*told, strict=True)
    # If some rank has further states, such as those of a copy of the model, only the calls' order tells them apart.
    if len(set(digests)) == 1 or (len(set(counts)) > 1 and len(set(lengths)) == 1):
        return None
    keys = [(number, numbers[:place].count(number)) for place, number in enumerate(numbers)]
    everyone: list[Any] = [None] * ranks.size()
    dist.all_gather_object(everyone, dict(zip(keys, notes, strict=True)), ranks)
    calls, places = dict(collections.ChainMap(*everyone)), {key: place for place, key in enumerate(keys)}
    return [(places.get(key), _STATES.get((group, key[0])), calls[key]) for key in sorted(calls)]
