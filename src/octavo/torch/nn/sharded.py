"""A linear layer on DTensors, as PyTorch's own parallel styles and torchtitan's make them, and sums over ranks."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from octavo.torch import autograd


def linear(x: Any, weight: Any, bias: Tensor | None, product: Callable[[Tensor, Tensor], Tensor]) -> Tensor:
    """Return what `F.linear` would, where `product` multiplies this rank's parts of x and the weight."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    if not (isinstance(x, DTensor) and isinstance(weight, DTensor) and x.device_mesh == weight.device_mesh):
        raise TypeError("if the input or the weight is a DTensor, both must be, on the same mesh")
    last, whole, summed = Shard(x.ndim - 1), Replicate(), Partial()
    # Along each axis of the mesh, the placements of x, y, and the gradients of x and the weight.
    axes: list[tuple[Any, ...]] = []
    for given, split in zip(x.placements, weight.placements, strict=True):
        if split == Shard(0):
            axes.append((whole, last, summed, split))
        elif split == Shard(1):
            axes.append((last, summed, last, split))
        elif split != whole:
            raise ValueError(f"the weight must be replicated, or sharded by rows or columns, got {weight.placements}")
        elif type(given) is Shard and given != last:
            axes.append((given, given, given, summed))
        else:
            axes.append((whole,) * 4)
    for_x, for_y, for_dx, for_dw = zip(*axes, strict=True)
    rows = x.redistribute(placements=for_x).to_local(grad_placements=for_dx)
    y = product(rows, weight.to_local(grad_placements=for_dw))
    shape = (*x.shape[:-1], weight.shape[0])
    whole_y = y.new_empty(shape, device="meta")
    y = DTensor.from_local(y, x.device_mesh, for_y, shape=whole_y.shape, stride=whole_y.stride())
    if summed in for_y:
        y = _Placed.apply(y, tuple([whole if each == summed else each for each in for_y]))  # type: ignore[no-untyped-call]
    return y if bias is None else y + bias.to(y.dtype)


class _Placed(torch.autograd.Function):
    """Gives a gradient its `placements`. For a partial tensor, an older `from_local` leaves a partial one unsummed."""

    @staticmethod
    def forward(ctx: Any, y: Any, placements: tuple[Any, ...]) -> Any:
        ctx.placements = placements
        return y.detach()

    @staticmethod
    def backward(ctx: Any, dy: Any) -> tuple[Any, None]:
        return dy.redistribute(placements=ctx.placements), None


class SumGradient(autograd.Function):
    """Returns x, and adds up its gradient over a group."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: "dist.ProcessGroup") -> Tensor:
        ctx.group = group
        return x.view_as(x)

    @staticmethod
    @autograd.first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        dx = dy.clone(memory_format=torch.contiguous_format)
        dist.all_reduce(dx, group=ctx.group)
        return dx, None


class Sum(torch.autograd.Function):
    """Adds up x over a group, in place. All its ranks then go on alike, so the gradient passes as it is."""

    @staticmethod
    def forward(ctx: Any, x: Tensor, group: "dist.ProcessGroup") -> Tensor:
        dist.all_reduce(total := x.detach().contiguous(), group=group)
        return total

    @staticmethod
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor, None]:
        return dy, None
