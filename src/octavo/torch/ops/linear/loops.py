"""Training loops look after `grad` alone. This does their work for gradients that go elsewhere, or refuses."""

import functools
import sys
import weakref
from collections.abc import Iterable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.nn.parallel import DistributedDataParallel
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.utils.weak import WeakIdKeyDictionary

from octavo.torch import _private

# For each parameter under a DDP that has run such a layer, the `_Replicas` of that DDP.
_REPLICAS = WeakIdKeyDictionary()
_WATCHED: weakref.WeakSet[DistributedDataParallel] = weakref.WeakSet()
# The version at which an optimiser stepped by each `main_grad`, and None once a GEMM has added to it. It goes
# by ids, since a weak dictionary took a tenth of a step's host time when each expert had a weight of its own.
_STEPPED: dict[int, int | None] = {}
_CLEARED = -1
_LOOPS = "transformers.trainer", "lightning.pytorch", "pytorch_lightning"


def watch(main_grad: bool) -> None:
    """Look at the loop around a call whose weight gradient goes to `main_grad`, or else to a queue."""
    if problem := _problem(main_grad):
        raise ValueError(problem)


@torch.compiler.assume_constant_result
def _problem(main_grad: bool) -> str:
    if main_grad:
        _guard_optimizers()
        if trainer := _trainer():
            return f"main_grad cannot be used under {trainer}, which sees only grad; set main_grad=False"
    ddp = _private.running_ddp()
    if ddp is not None and ddp not in _WATCHED:
        if ddp.find_unused_parameters or _private.ddp_joins(ddp):
            return (
                "main_grad and defer cannot be used under DistributedDataParallel with find_unused_parameters or join, "
                "where a rank may miss their reduction; turn off one or the other"
            )
        _WATCHED.add(ddp)
        _Replicas(ddp)
    return ""


def _trainer() -> str | None:
    """Name the caller that would leave `main_grad` unclipped or uncleared. Neither leaves a mark on the model."""
    if not any(name in sys.modules for name in _LOOPS):
        return None
    frame: Any = sys._getframe()
    while frame := frame.f_back:
        name = frame.f_globals.get("__name__") or ""
        if name == "transformers.trainer" and frame.f_code.co_name == "training_step":
            return "transformers' Trainer"
        loop = frame.f_locals.get("self") if name.endswith(".loops.optimization.automatic") else None
        if getattr(getattr(loop, "trainer", None), "gradient_clip_val", None):
            return "Lightning's gradient clipping"
    return None


class _Replicas:
    """Averages each `main_grad` under a DDP after each backward in which DDP averages the rest.

    A mean of equal tensors changes nothing, so sums over microbatches stay right, and so does a user's own mean.
    """

    def __init__(self, ddp: Any) -> None:
        self.group, self._ddp = ddp.process_group, weakref.ref(ddp)
        self._task: int | None = None
        for parameter in _private.ddp_parameters(ddp):
            _REPLICAS[parameter] = self
            if parameter.requires_grad:
                # It runs even for a parameter that gets no gradient, and outside compiled graphs.
                parameter.register_post_accumulate_grad_hook(self._arrived)

    def _arrived(self, parameter: Tensor) -> None:
        if hasattr(parameter, "main_grad") and self._task != (task := _private.running_backward()):
            self._task = task
            _private.after_backward(self._finish)

    def _finish(self) -> None:
        ddp = self._ddp()
        if ddp is not None and (ddp.require_backward_grad_sync or ddp.require_forward_param_sync):
            for parameter in _private.ddp_parameters(ddp):
                if parameter.requires_grad:
                    self.average(getattr(parameter, "main_grad", None))

    @torch.no_grad()
    def average(self, gradient: Tensor | None) -> None:
        if gradient is not None:
            whole = gradient.div_(self.group.size()).contiguous()
            dist.all_reduce(whole, group=self.group)
            gradient.copy_(whole)


def average_late(weights: Iterable[tuple[Tensor, bool]]) -> None:
    """Do DDP's work for gradients that came after backward: each weight's `main_grad` if so marked, else its `grad`."""
    for weight, main_grad in weights:
        if (replicas := _REPLICAS.get(weight)) is not None and replicas._ddp() is not None:
            replicas.average(getattr(weight, "main_grad" if main_grad else "grad"))


def stepped(main_grad: Tensor) -> None:
    """Note that an optimiser has used this sum, so that it must be cleared before the next is added to it."""
    if _STEPPED.get(id(main_grad), _CLEARED) != _CLEARED:
        _STEPPED[id(main_grad)] = _private.version(main_grad)


def cleared(main_grad: Tensor) -> None:
    if id(main_grad) in _STEPPED:
        _STEPPED[id(main_grad)] = _CLEARED


def adding(main_grads: Iterable[Tensor], overwrite: bool) -> None:
    """Check, before a GEMM adds to them, that none still holds the last step's gradient."""
    for main_grad in main_grads:
        if (key := id(main_grad)) not in _STEPPED:
            weakref.finalize(main_grad, _STEPPED.pop, key)
        elif not overwrite and _STEPPED[key] == _private.version(main_grad):
            raise RuntimeError(
                "main_grad still holds the gradient of the last step, since a module's zero_grad() does not clear it; "
                "call the optimiser's zero_grad(), or main_grad.zero_()"
            )
        _STEPPED[key] = None


@functools.cache
def _guard_optimizers() -> None:
    register_optimizer_step_pre_hook(_before_step)
    register_optimizer_step_post_hook(_check_step)


def _before_step(optimizer: torch.optim.Optimizer, arguments: tuple[Any, ...], keywords: dict[str, Any]) -> None:
    # A closure has yet to make the gradients.
    if not any(callable(each) for each in (*arguments, *keywords.values())):
        _check_step(optimizer)


def _check_step(optimizer: torch.optim.Optimizer, *_: Any) -> None:
    """PyTorch's own optimisers pass over a weight whose gradient is only in `main_grad`."""
    if torch.compiler.is_compiling() or not type(optimizer).__module__.startswith("torch.optim."):
        return
    for parameter in [each for group in optimizer.param_groups for each in group["params"]]:
        main_grad = getattr(parameter, "main_grad", None)
        written = main_grad is not None and _STEPPED.get(id(_private.local(main_grad)), _CLEARED) != _CLEARED
        if written and parameter.requires_grad and parameter.grad is None:
            raise ValueError(
                f"torch.optim.{type(optimizer).__name__} cannot see main_grad; "
                "use Octavo's AdamW or SGD, or copy main_grad to grad before the step"
            )
