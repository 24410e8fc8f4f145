"""The state of delayed scaling, and the two steps that touch it.

Both steps write to buffers without telling autograd or a compiler. Otherwise a compiled module that is called twice
would find its saved buffers changed by its other backward. Nothing else reads them, so no order can matter.
"""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn

from octavo.formats import ELEMENTS
from octavo.recipes import Recipe
from octavo.torch import backends, checks
from octavo.torch.library import opaque
from octavo.torch.ops.linear import history as reference


class DelayedState(nn.Module):
    """What delayed scaling remembers about one weight's layer. Along axis 0, its buffers are for x, weight and dy.

    Attributes:
        factors: fp32 [3, groups], by which the next call multiplies each tensor before it rounds.
        history: fp32 [3, groups, length], the latest amaxes, newest first.
    """

    factors: Tensor
    history: Tensor
    # The factors of the latest forward, which its recomputation must use even if a backward has run in between.
    latest: Tensor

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
        self.register_buffer("latest", self.factors.clone(), persistent=False)
        self._group_name = ""
        self.process_group = process_group

    @property
    def process_group(self) -> "dist.ProcessGroup | None":
        """The ranks over which each backward takes the largest amaxes, or None."""
        return _group(self._group_name) if self._group_name else None

    @process_group.setter
    def process_group(self, group: "dist.ProcessGroup | None") -> None:
        if group is not None and not isinstance(group, dist.ProcessGroup):
            raise TypeError(f"process_group must be a ProcessGroup or None, got {type(group).__name__}")
        # Unlike the group, its name can be copied, and can cross a compiler's op boundary.
        self._group_name = "" if group is None else group.group_name

    def reset_parameters(self) -> None:
        """Forget every step."""
        self.factors.fill_(1)
        self.latest.fill_(1)
        self.history.zero_()

    def resize(self, length: int) -> None:
        """Keep the newest `length` amaxes from now on."""
        if length != self.history.shape[2]:
            self.history = nn.functional.pad(self.history, (0, length - self.history.shape[2]))

    def extra_repr(self) -> str:
        return f"num_groups={self.history.shape[1]}, history={self.history.shape[2]}"

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        """Follow a model to another device, but not to another dtype."""
        unset = self.factors.is_meta
        for name, buffer in list(self.named_buffers()):
            moved = fn(buffer)
            setattr(self, name, moved if moved.dtype == torch.float32 else buffer.to(moved.device))
        if unset:
            self.reset_parameters()
        return self

    def _load_from_state_dict(self, state_dict: dict[str, Any], prefix: str, *others: Any) -> None:
        """Let a checkpoint lack the whole state, as that of a plain layer does."""
        if prefix + "factors" in state_dict or prefix + "history" in state_dict:
            super()._load_from_state_dict(state_dict, prefix, *others)
            # With `assign`, the buffers are now the checkpoint's own tensors.
            self.factors, self.history = self.factors.float(), self.history.float()
            if self.latest.device != self.factors.device:
                self.latest = self.factors.clone()


def check(state: object, recipe: Recipe, groups: int, device: torch.device) -> None:
    assert recipe.delayed is not None
    if not isinstance(state, DelayedState):
        raise TypeError(f"state must be a DelayedState when scaling is delayed, got {type(state).__name__}")
    history = state.history
    checks.tensor("state.history", history, (torch.float32,))
    checks.like("state.history", history, (3, groups, recipe.delayed.history), device)


def snapshot(state: DelayedState) -> Tensor:
    """Return the factors [3, G] for one call's forward and backward."""
    return _snapshot(state.factors, state.latest)


@opaque(lambda factors, _: factors.new_empty(factors.shape))
def _snapshot(factors: Tensor, latest: Tensor) -> Tensor:
    recomputing = torch._C._current_graph_task_id() != -1
    if not recomputing:
        latest.data.copy_(factors)
    return latest.clone(memory_format=torch.contiguous_format)


def record(state: DelayedState, recipe: Recipe, forward: Tensor, backward: Tensor, gradient: Tensor) -> None:
    """Add the amaxes of x and the weight, [2, G], and of dy, [G], to the history, and set the next factors.

    A compiler is told that this writes `gradient`, one of the call's results, so that it keeps the step.
    """
    _record(gradient, state.factors, state.history, forward, backward, recipe, state._group_name)


@opaque(lambda *_: None, mutates="gradient")
def _record(
    gradient: Tensor, factors: Tensor, history: Tensor, forward: Tensor, backward: Tensor, recipe: Recipe, group: str
) -> None:
    assert recipe.delayed is not None
    if group:
        # A collective's maximum may drop a NaN, but never an infinity.
        amax = torch.cat([forward, backward[None]]).nan_to_num_(math.inf, math.inf)
        dist.all_reduce(amax, dist.ReduceOp.MAX, _group(group))
        forward, backward = amax[:2], amax[2]
    update = reference.update
    if backends.fused(factors.device, not factors.numel()) == "triton":
        from octavo.torch.ops.linear.history_triton import update  # Importing Triton takes a while.
    update(factors.data, history.data, forward, backward, _limits(recipe), recipe.delayed.amax == "most_recent")


def _limits(recipe: Recipe) -> tuple[float, ...]:
    assert recipe.delayed is not None
    elements = [formats[0].element if formats else "e4m3" for formats in recipe.formats_by_tensor()]
    return tuple([ELEMENTS[element].largest / 2**recipe.delayed.margin for element in elements])


def _group(name: Any) -> "dist.ProcessGroup":
    return dist.distributed_c10d._resolve_process_group(name)
