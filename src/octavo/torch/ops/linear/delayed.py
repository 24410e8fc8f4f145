"""The state of delayed scaling, and the steps that touch it.

A layer's call takes its `factors`, has each one that is unset `measured` on the device, and in backward `record`s its
amaxes. The first and last write to buffers without telling autograd or a compiler. Otherwise a compiled module that is
called twice would find its saved buffers changed by its other backward.
"""

import functools
import math
import weakref
from collections.abc import Callable
from types import ModuleType
from typing import Any, NamedTuple, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from octavo.recipes import Recipe
from octavo.torch import _private, backends, checks, recompute
from octavo.torch.library import is_eager, opaque
from octavo.torch.ops.linear import history as reference
from octavo.torch.ops.linear import replicas, roster
from octavo.torch.ops.linear.history import UNSET

# How many sets of factors are kept for recomputation. A pipeline needs one for each microbatch that is in flight.
MAX_IN_FLIGHT = 256


class DelayedState(nn.Module):
    """What delayed scaling remembers about one weight's layer. Along axis 0, its buffers are for x, weight and dy.

    Attributes:
        factors: fp32 [3, groups], by which the next call multiplies each tensor before it rounds. Where it is
            1, as at first, the call goes by the tensor's own amax.
        history: fp32 [3, groups, length], the latest amaxes, newest first.
    """

    factors: Tensor
    history: Tensor
    # The factors of recent forwards, [3, groups, MAX_IN_FLIGHT], for recomputations that come after other backwards.
    recent: Tensor
    # On a copy that serves one call in parts: how many there are, and the amaxes of those whose backward has run.
    _parts = 0
    _amaxes: tuple[tuple[Tensor, Tensor], ...] = ()

    def __init__(
        self,
        recipe: str | Recipe = "fp8_delayed",
        num_groups: int = 1,
        device: torch.device | str | None = None,
        *,
        process_group: "dist.ProcessGroup | None" = None,
    ) -> None:
        super().__init__()
        delayed = Recipe.named(recipe).delayed
        if delayed is None:
            raise ValueError(f"recipe must have delayed scaling, as 'fp8_delayed' has, got {recipe!r}")
        checks.count("num_groups", num_groups, most=checks.MAX_GROUPS)
        self.register_buffer("factors", torch.ones(3, num_groups, dtype=torch.float32, device=device))
        self.register_buffer("history", self.factors.new_zeros(3, num_groups, delayed.history))
        self.register_buffer("recent", self.factors.new_ones(3, num_groups, MAX_IN_FLIGHT), persistent=False)
        self._group_name = ""
        self._replicated = False
        self.process_group = process_group
        replicas.watch(DelayedState)

    @property
    def process_group(self) -> "dist.ProcessGroup | None":
        """The ranks over which each backward takes the largest amaxes, or None."""
        return _private.group_named(self._group_name) if self._group_name else None

    @process_group.setter
    def process_group(self, group: "dist.ProcessGroup | None") -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"process_group must be a ProcessGroup or None, got {type(group).__name__}")
        # Unlike the group, its name can be copied, and can cross a compiler's op boundary.
        if (name := "" if group is None else group.group_name) != self._group_name:
            self._group_name, self._number = name, roster.enrol(self, name)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        self._number = roster.enrol(self, self._group_name)

    @property
    def _shared(self) -> bool:
        """Whether the ranks agree on their scales, so that any one's checkpoint fits all."""
        return self._replicated or bool(self._group_name)

    def reset_parameters(self) -> None:
        """Forget every step."""
        self.factors.fill_(UNSET)
        self.recent.fill_(UNSET)
        self.history.zero_()

    def resize(self, length: int) -> None:
        """Keep the newest `length` amaxes from now on."""
        if length != self.history.shape[2]:
            self.history = nn.functional.pad(self.history, (0, length - self.history.shape[2]))

    def extra_repr(self) -> str:
        return f"num_groups={self.history.shape[1]}, history={self.history.shape[2]}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow a model to another device, but not to another dtype."""
        unset, borrowed = self.factors.is_meta, _is_local(self.recent) and _book(self.recent).borrowed
        for name, buffer in list(self.named_buffers()):
            moved = fn(buffer)
            setattr(self, name, moved if moved.dtype == torch.float32 else buffer.to(moved.device))
        if unset:
            self.reset_parameters()
        elif borrowed:
            _book(self.recent).borrowed = True
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        """Let a checkpoint lack the whole state, as that of a plain layer does."""
        if prefix + "factors" in state_dict or prefix + "history" in state_dict:
            super()._load_from_state_dict(state_dict, prefix, *others)
            # With `assign`, the buffers are now the checkpoint's own tensors.
            self.factors, self.history = self.factors.float(), self.history.float()
            if self.recent.device != self.factors.device:
                self.recent = self.factors[..., None].repeat(1, 1, MAX_IN_FLIGHT)
            if _is_local(self.recent):
                _book(self.recent).borrowed = (
                    dist.is_available() and dist.is_initialized() and dist.get_world_size() > 1
                )


class _Book:
    """What the host knows of a state's buffers."""

    def __init__(self) -> None:
        # Whether a checkpoint brought the factors to one of several ranks, so that they may be another's.
        self.borrowed = False
        # The place in `recent` of the present factors, and whether a backward has changed them since it was taken.
        self.slot, self.stale = 0, False
        self.notes: recompute.Notes[int] = recompute.Notes(MAX_IN_FLIGHT)


def _book(recent: Tensor) -> _Book:
    """It hangs on the buffer's memory, where an op that a compiled graph calls can find it."""
    attributes = vars(recent.untyped_storage())
    book: _Book = attributes.get("_octavo_book") or attributes.setdefault("_octavo_book", _Book())
    return book


def _is_local(buffer: Tensor) -> bool:
    return type(buffer) is Tensor and not buffer.is_meta


def check(state: object, recipe: Recipe, groups: int, device: torch.device) -> None:
    assert recipe.delayed is not None
    if not isinstance(state, DelayedState):
        raise TypeError(f"state must be a DelayedState when scaling is delayed, got {type(state).__name__}")
    history = state.history
    checks.tensor("state.history", history, (torch.float32,))
    checks.like("state.history", history, (3, groups, recipe.delayed.history), device)


def factors(state: DelayedState, trained: bool) -> Tensor:
    """Return the factors [3, G] for a forward, which copies them for its backward: they may be the state's own.

    A call that is not `trained` adds to no history, so nothing would ever correct its scales. Its factors are unset.
    """
    arguments = state.factors, state.recent, trained, torch.is_grad_enabled()
    return (_choose if is_eager(state.factors) else _copy)(*arguments, state._shared)


def _choose(factors: Tensor, recent: Tensor, trained: bool, grad_mode: bool, shared: bool) -> Tensor:
    book = _book(recent)
    if recompute.running():
        if trained or book.notes.by_a_running_node():
            slot = book.notes.read()
            return factors if slot is None else recent[..., slot]
        return torch.full_like(factors, UNSET)
    if not trained and (grad_mode or not recompute.gradients_follow()):
        return torch.full_like(factors, UNSET)
    if book.borrowed:
        book.borrowed = False
        if not shared:
            factors.data.fill_(UNSET)
    if recompute.possible():
        book.slot, book.stale = (book.slot + book.stale) % MAX_IN_FLIGHT, False
        recent.data[..., book.slot] = factors
        book.notes.write(book.slot)
    return factors


@opaque(lambda factors, *_: factors.new_empty(factors.shape))
def _copy(factors: Tensor, recent: Tensor, trained: bool, grad_mode: bool, shared: bool) -> Tensor:
    return _choose(factors, recent, trained, grad_mode, shared).clone(memory_format=torch.contiguous_format)


def measured(factors: Tensor, amax: Tensor, limits: tuple[float, ...]) -> Tensor:
    """Return the `factors` [n, G] of one or two tensors, with those that are unset worked out from their `amax`."""
    return _measured(factors, amax, limits[0], limits[-1])


@opaque(lambda factors, *_: factors.new_empty(factors.shape))
def _measured(factors: Tensor, amax: Tensor, first: float, last: float) -> Tensor:
    result: Tensor = _arithmetic(factors).measured(factors, amax, (first, last)[: len(factors)])
    return result


def record(state: DelayedState, recipe: Recipe, forward: Tensor, backward: Tensor, gradient: Tensor) -> None:
    """Add the amaxes of x and the weight, [2, G], and of dy, [G], to the history, and set the next factors.

    States that have a process group wait for the end of an eager backward, and share one all-reduce.
    A compiler is told that this writes `gradient`, one of the call's results, so that it keeps the step.
    """
    if state._parts > 1:
        state._amaxes += ((forward, backward),)
        if len(state._amaxes) < state._parts:
            return
        forward, backward = (torch.stack(each).amax(0) for each in zip(*state._amaxes, strict=True))
        state._amaxes = ()
    arguments, group = (state.factors, state.history, state.recent, forward, backward, recipe), state._group_name
    if not group or not is_eager(*arguments) or (task := _private.running_backward()) is None:
        _record(gradient, *arguments, group)
        return
    if (waiting := _WAITING.get(key := (task, group, forward.device))) is None:
        waiting = _WAITING[key] = _Waiting()
        _private.after_backward(functools.partial(_share_all, waiting, group))
    waiting.append((state._number, _Update(*arguments)))


@opaque(lambda *_: None, mutates="gradient")
def _record(
    gradient: Tensor,
    factors: Tensor,
    history: Tensor,
    recent: Tensor,
    forward: Tensor,
    backward: Tensor,
    recipe: Recipe,
    group: str,
) -> None:
    update = _Update(factors, history, recent, forward, backward, recipe)
    if group:
        _share([update], group)
    else:
        update.apply()


class _Update(NamedTuple):
    factors: Tensor
    history: Tensor
    recent: Tensor
    forward: Tensor
    backward: Tensor
    recipe: Recipe

    def apply(self) -> None:
        factors, history, recent, forward, backward, recipe = self
        assert recipe.delayed is not None
        _book(recent).stale = True
        newest = recipe.delayed.amax == "most_recent"
        _arithmetic(factors).update(factors.data, history.data, forward, backward, tuple(recipe.limits), newest)


class _Waiting(list[tuple[int, _Update]]):
    """The updates for one all-reduce. Only its backward's callback holds it, so a backward that fails drops it."""


_WAITING: weakref.WeakValueDictionary[tuple[int, str, torch.device], _Waiting] = weakref.WeakValueDictionary()


def _share_all(waiting: _Waiting, group: str) -> None:
    """A layer that only other ranks ran takes their amaxes."""
    numbers, updates = [number for number, _ in waiting], [each for _, each in waiting]
    calls = roster.line_up(group, numbers, [(each.recipe, each.backward.numel()) for each in updates])

    def skipped(state: Any, recipe: Recipe, groups: int) -> _Update:
        zeros = updates[0].forward.new_zeros(3, groups)
        state = DelayedState(recipe, groups, zeros.device) if state is None else state
        buffers = [_private.local(each) for each in (state.factors, state.history, state.recent)]
        return _Update(buffers[0], buffers[1], buffers[2], zeros[:2], zeros[2], recipe)

    _share(
        [skipped(each, *note) if at is None else updates[at] for at, each, note in calls] if calls else updates, group
    )


def _share(updates: list[_Update], group: str) -> None:
    """Apply the updates with the largest amaxes that any rank has."""
    parts = [part for each in updates for part in (each.forward, each.backward)]
    # A collective's maximum may drop a NaN, but never an infinity.
    amax = torch.cat([part.flatten() for part in parts]).nan_to_num_(math.inf, math.inf)
    if amax.is_cuda:
        for part in parts:
            # Its layer may have run on another stream.
            part.record_stream(torch.cuda.current_stream(amax.device))
    dist.all_reduce(amax, dist.ReduceOp.MAX, _private.group_named(group))
    for each, own in zip(updates, amax.split([3 * each.backward.numel() for each in updates]), strict=True):
        own = own.view(3, each.backward.numel())
        each._replace(forward=own[:2], backward=own[2]).apply()


def _arithmetic(factors: Tensor) -> ModuleType:
    if backends.fused(factors.device, not factors.numel()) != "triton":
        return reference
    from octavo.torch.ops.linear import history_triton  # Importing Triton takes a while.

    return history_triton
