"""Parameters as DTensors, and the plain tensors that the ops take in their place."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, Replicate, distribute_tensor

from octavo.torch import _private, autograd
from octavo.torch.nn.base import QuantizedModule
from octavo.torch.nn.calls import Unobtrusive

eager = torch.compiler.disable(reason="Octavo's parallel layers order their own collectives")


def distributed(
    parameter: Tensor, mesh: DeviceMesh, placement: Placement, source: int | None, parts: tuple[int, ...] | None = None
) -> nn.Parameter:
    """Return this rank's part of the values that rank `source` has, or with None, of its own.

    With `parts`, the rows are interleaved first.
    """
    values = (parameter.full_tensor() if isinstance(parameter, DTensor) else parameter).detach()
    values = values if parts is None else interleave(values, parts)
    return nn.Parameter(distribute_tensor(values, mesh, [placement], src_data_rank=source), parameter.requires_grad)


@torch.no_grad()
def broadcast_buffers(module: nn.Module, mesh: DeviceMesh, source: int) -> None:
    """Give every rank the values that rank `source` has in the buffers of a checkpoint, such as delayed scales."""
    for owner in module.modules():
        for name, buffer in owner.named_buffers(recurse=False):
            if name not in _private.unsaved_buffers(owner) and not buffer.is_meta and buffer.numel():
                # As bytes, since each backend lacks some dtypes.
                own = buffer.contiguous().view(-1).view(torch.uint8)
                shared = distribute_tensor(own, mesh, [Replicate()], src_data_rank=source).to_local()
                buffer.copy_(shared.view(buffer.dtype).view(buffer.shape).clone())


def local(parameter: Any, summed: bool = False, scale: float = 1.0) -> Any:
    """Return a DTensor's shard. Its gradient is multiplied by `scale` and, if `summed`, added up over the mesh."""
    if parameter is None:
        return None
    shard = _Local.apply(parameter, summed, scale)
    shard.main_grad_scale = scale
    if (main_grad := getattr(parameter, "main_grad", None)) is not None:
        shard.main_grad = _private.local(main_grad)
    return shard


class _Local(autograd.Function):
    """In PyTorch 2.11, `to_local` gives uneven columns a gradient with wrong strides, which autograd then gathers."""

    @staticmethod
    def forward(ctx: Any, parameter: DTensor, summed: bool, scale: float) -> Tensor:
        ctx.summed, ctx.scale = summed, scale
        ctx.parameter, ctx.version = parameter, _private.version(parameter) if ctx.needs_input_grad[0] else 0
        # A gradient that went to `main_grad` must not come back as zeros.
        ctx.set_materialize_grads(False)
        return _private.local(parameter).view_as(_private.local(parameter))

    @staticmethod
    @autograd.first_order
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        # A write to a DTensor does not count in its shard's version, which is the one that autograd checks.
        if ctx.parameter.ndim > 1 and _private.version(ctx.parameter) != ctx.version:
            raise RuntimeError("a sharded weight was modified by an inplace operation between forward and backward")
        if dy is None:
            if not ctx.summed:
                return None, None, None
            # The other ranks may have a gradient, and would wait.
            dy = torch.zeros_like(_private.local(ctx.parameter))
        dy = (dy * ctx.scale if ctx.summed or ctx.scale != 1 else dy).contiguous()
        if ctx.summed:
            dist.all_reduce(dy, group=ctx.parameter.device_mesh.get_group())
        return _private.with_local(ctx.parameter, dy), None, None


class LocalParameters(Unobtrusive):
    """Hooks that show a module, while it runs, plain tensors in place of the DTensors that have these names.

    Args:
        summed: adds up the gradients over the mesh.
        scale: returns their factor.
        whole: gathers a parameter that is split, for the sake of a layer that it is tied to.
    """

    def __init__(
        self,
        module: nn.Module,
        names: Sequence[str],
        summed: bool,
        scale: Callable[[], float] | None = None,
        whole: bool = True,
    ) -> None:
        self.names, self.summed, self.scale, self.whole = list(names), summed, scale, whole
        self._hidden: list[tuple[str, Any]] = []
        module.register_forward_pre_hook(self._enter)
        module.register_forward_hook(self._exit, always_call=True)

    @eager
    def _enter(self, module: nn.Module, *_: Any) -> None:
        # One of PyTorch's styles has taken over, and wants DTensors.
        if _private.has_dtensor_style(module):
            return
        sinks = isinstance(module, QuantizedModule) and (module.main_grad or module.defer is not None)
        parameters = _private.parameters(module)
        for name in self.names:
            value = parameters[name]
            gathers = self.whole and not value.placements[0].is_replicate()
            if sinks and (self.summed or gathers):
                raise ValueError(f"main_grad and defer would skip a replicated {type(module).__name__}'s collective")
            self._hidden.append((name, value))
            value = value.redistribute(placements=[Replicate()]) if gathers else value
            parameters[name] = local(value, self.summed, 1.0 if self.scale is None else self.scale())

    @eager
    def _exit(self, module: nn.Module, *_: Any) -> None:
        while self._hidden:
            name, parameter = self._hidden.pop()
            _private.parameters(module)[name] = parameter


def interleave(joined: Tensor, parts: Sequence[int]) -> Tensor:
    """Reorder the rows of weights that lie one after another, so that they take turns, `parts[i]` rows at a time."""
    turns = len(joined) // sum(parts)
    pieces = joined.split([turns * part for part in parts])
    return torch.cat([p.unflatten(0, (turns, part)) for p, part in zip(pieces, parts, strict=True)], 1).flatten(0, 1)


def separate(x: Tensor, parts: Sequence[int], dim: int = 0) -> Tensor:
    """Undo `interleave` along `dim`."""
    dim, turns = dim % x.ndim, x.shape[dim] // sum(parts)
    if turns <= 1:
        return x
    pieces = x.unflatten(dim, (turns, sum(parts))).split(list(parts), dim + 1)
    return torch.cat([piece.flatten(dim, dim + 1) for piece in pieces], dim)
