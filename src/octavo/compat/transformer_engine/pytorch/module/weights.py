"""A GEMM's parameters as the one weight that Octavo's layers take, with the copy that `is_first_microbatch` keeps."""

import functools
import weakref
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor
from torch.optim.optimizer import register_optimizer_step_post_hook

import octavo
import octavo.torch as ot
from octavo.compat.transformer_engine.pytorch.quantized_tensor import plain
from octavo.compat.transformer_engine.pytorch.tensor.base import FormatTensor
from octavo.torch import _private, checks
from octavo.torch.nn.caching import cached_format, ready_copy
from octavo.torch.ops import arguments
from octavo.torch.ops.linear import unquantized
from octavo.torch.ops.linear.options import Source, checked

_EAGER = torch.compiler.disable(reason="main_grad and deferred gradients are found on the parameters")


class Cache:
    """A module's copies of its weights, by slot, until the next optimiser step. A copy of a module has none.

    `cached_weights` watches a weight's whole storage. Here that would miss each time, as trainers keep all their
    parameters in one. So a write through `.data` is seen only once the caller says that a step has begun.
    """

    def __init__(self) -> None:
        self._copies: dict[int, tuple[Any, Any]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return Cache, ()

    def get(self, slot: int, members: list[Tensor], listed: bool, recipe: Any, first: bool) -> Any:
        """Return the members quantised or, for a recipe that rounds them anew in each GEMM, stacked."""
        format, inference = cached_format(recipe), torch.is_inference_mode_enabled()
        key = format, inference, [_stamp(member) for member in members]
        if first or slot not in self._copies or self._copies[slot][0] != key:
            self._copies.pop(slot, None)
            values = _values(members, listed)
            self._copies[slot] = key, values if format is None else ready_copy(values, format)
            _filled().add(self)
        return self._copies[slot][1]


def _stamp(member: Tensor) -> tuple[int, int]:
    memory = member.matrix(False).data if isinstance(member, FormatTensor) else member
    return memory.data_ptr(), 0 if member.is_inference() else _private.version(member)


@functools.cache
def _filled() -> weakref.WeakSet[Cache]:
    register_optimizer_step_post_hook(_after_step)
    return weakref.WeakSet()


def _after_step(*_: Any) -> None:
    # Freeing them would split a compiled step. Its writes show in the weights' versions.
    while not torch.compiler.is_compiling() and _filled():
        _filled().pop()._copies.clear()


def traced(tensor: Tensor) -> bool:
    """Whether this call is being recorded, to run again without its Python."""
    return _private.intercepted() or (tensor.is_cuda and torch.cuda.is_current_stream_capturing())


def uploaded(sizes: Sequence[int] | Tensor, x: Tensor) -> Tensor:
    """Return sizes on x's device. A captured graph would keep the address of ones that it did not wait for."""
    return torch.as_tensor(sizes).to(x.device, non_blocking=x.is_cuda and not traced(x))


@torch.no_grad()
def _values(members: list[Tensor], listed: bool) -> Tensor:
    return torch.stack([plain(member) for member in members]) if listed else plain(members[0]).detach()


@_EAGER
def operands(
    cache: Cache,
    slot: int,
    members: list[Tensor],
    listed: bool,
    recipe: Any,
    first: bool | None,
    fused: bool,
    sinks: bool,
) -> tuple[Tensor, ot.Quantized | None]:
    """Return a tensor that stands for the members, and any ready copy. It has memory only if a GEMM reads it."""
    found, one = None, members[0]
    if isinstance(one, FormatTensor) and not listed and _multiplies(recipe, one.matrix(False).format):
        found = one.matrix(False)
    elif recipe is not None and first is not None and not traced(one) and (listed or cached_format(recipe)):
        found = cache.get(slot, members, listed, recipe, first)
    if isinstance(found, Tensor):
        values, found = found, None
    elif found is not None or (listed and sinks and recipe is None):
        values = torch.full((), torch.nan, dtype=one.dtype, device=one.device).expand(
            *[len(members)] * listed, *one.shape
        )
    else:
        values = _values(members, listed)
    weight = _StandIn.apply((values, fused), *members)
    if not torch.is_grad_enabled():
        weight.requires_grad_(one.requires_grad)  # A layer checks the loop around it even then.
    weight.stands_for = Source(tuple(members), bool(first or getattr(one, "overwrite_main_grad", False)))
    return weight, found


def _multiplies(recipe: Any, format: octavo.Format) -> bool:
    """Whether both of a recipe's GEMMs can read a weight that is held in this format."""
    return isinstance(recipe, octavo.Recipe) and recipe.tiled_weights and recipe.formats_by_tensor()[1][0] == format


class _StandIn(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, call: tuple[Tensor, bool], *members: Tensor) -> Tensor:
        ctx.members, ctx.fused = members, call[1]
        ctx.set_materialize_grads(False)
        return call[0].detach()

    @staticmethod
    def backward(ctx: Any, gradient: Tensor | None) -> tuple[Tensor | None, ...]:
        one = ctx.members[0]
        if gradient is not None:
            return None, *(gradient.unbind() if gradient.ndim > one.ndim else [gradient])
        if not ctx.fused or not any(hasattr(member, "grad_added_to_main_grad") for member in ctx.members):
            return (None,) * (1 + len(ctx.members))
        # Megatron starts a parameter's reduction when it gets a gradient, whose values it reads only if they are zero.
        unread, placeholders = torch.empty(one.shape, dtype=one.dtype, device=one.device), []
        for member in ctx.members:
            member.grad_added_to_main_grad = True
            placeholders.append(
                torch.zeros_like(unread) if getattr(member, "zero_out_wgrad", False) else unread.detach()
            )
        return None, *placeholders


@_EAGER
def unquantized_groups(x: Tensor, weight: Any, bias: Any, sizes: Tensor, main_grad: bool, defer: Any) -> Tensor:
    """`grouped_linear` with no recipe, on the matrices that `weight` stands for."""
    checks.like("inp", x, (len(x), weight.shape[2]), weight.device)
    dtype, sink = arguments.output_dtype(x), checked("weight", weight, None, None, None, main_grad, defer).sink
    matrices = [plain(member.detach()).to(dtype) for member in weight.stands_for.parameters]
    y: Tensor = unquantized.Listed.apply(x.to(dtype), weight, bias, sizes, matrices, sink)
    return y
