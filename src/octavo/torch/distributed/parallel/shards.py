"""Parameters as DTensors, and the plain tensors that the ops take in their place."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Placement, distribute_tensor

from octavo.torch.nn.base import QuantizedModule
from octavo.torch.ops import arguments

eager = torch.compiler.disable(reason="Octavo's parallel layers order their own collectives")


def distributed(parameter: Tensor, mesh: DeviceMesh, placement: Placement, source: int | None) -> nn.Parameter:
    """Return this rank's part of the values that rank `source` has, or with None, of its own."""
    values = distribute_tensor(parameter.detach(), mesh, [placement], src_data_rank=source)
    return nn.Parameter(values, parameter.requires_grad)


def local(parameter: Any, summed: bool = False, scale: float = 1.0) -> Any:
    """Return a DTensor's shard. Its gradient is multiplied by `scale` and, if `summed`, added up over the mesh."""
    if parameter is None:
        return None
    shard = _Local.apply(parameter, summed, scale)
    if (main_grad := getattr(parameter, "main_grad", None)) is not None:
        shard.main_grad = main_grad._local_tensor if isinstance(main_grad, DTensor) else main_grad
    return shard


class _Local(torch.autograd.Function):
    """In PyTorch 2.11, `to_local` gives uneven columns a gradient with wrong strides, which autograd then gathers."""

    @staticmethod
    def forward(ctx: Any, parameter: DTensor, summed: bool, scale: float) -> Tensor:
        ctx.summed, ctx.scale, ctx.spec = summed, scale, parameter._spec
        # A gradient that went to `main_grad` must not come back as zeros.
        ctx.set_materialize_grads(False)
        return parameter._local_tensor.view_as(parameter._local_tensor)

    @staticmethod
    @arguments.first_order
    def backward(ctx: Any, dy: Tensor | None) -> tuple[Tensor | None, ...]:
        if dy is None:
            return None, None, None
        spec, dy = ctx.spec, (dy * ctx.scale if ctx.summed or ctx.scale != 1 else dy).contiguous()
        if ctx.summed:
            dist.all_reduce(dy, group=spec.mesh.get_group())
        return DTensor.from_local(dy, spec.mesh, spec.placements, shape=spec.shape, stride=spec.stride), None, None


class SumGradient(torch.autograd.Function):
    """Returns x, and adds up its gradient over a group."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: dist.ProcessGroup) -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    @arguments.first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        dx = dy.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(dx, group=ctx.group)
        return dx, None


class LocalParameters:
    """Hooks that show a module, while it runs, shards in place of the DTensors that have these dotted names."""

    def __init__(self, module: nn.Module, names: Sequence[str], summed: bool, scale: float = 1.0) -> None:
        self.names, self.summed, self.scale = names, summed, scale
        self._hidden: list[tuple[dict[str, Any], str, Tensor]] = []
        module.register_forward_pre_hook(self._enter)
        module.register_forward_hook(self._exit, always_call=True)

    @eager
    def _enter(self, module: nn.Module, *_: Any) -> None:
        if self.summed and isinstance(module, QuantizedModule) and (module.main_grad or module.defer is not None):
            raise ValueError(f"main_grad and defer would skip a replicated {type(module).__name__}'s sum over ranks")
        for path in self.names:
            owner, _dot, name = path.rpartition(".")
            parameters: dict[str, Any] = module.get_submodule(owner)._parameters
            self._hidden.append((parameters, name, parameters[name]))
            parameters[name] = local(parameters[name], self.summed, self.scale)

    @eager
    def _exit(self, *_: Any) -> None:
        while self._hidden:
            parameters, name, parameter = self._hidden.pop()
            parameters[name] = parameter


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
