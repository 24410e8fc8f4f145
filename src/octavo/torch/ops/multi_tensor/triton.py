"""The multi-tensor ops on the Triton kernels, which take a row of arguments for each call of `reference`."""

from typing import Any

from torch import Tensor

from octavo.torch.ops.multi_tensor.reference import Update

# The tensors that meet element by element, then any others.
Row = tuple[Any, ...]


def scale(rows: list[Row], factor: Tensor | None, constant: float, found_inf: Tensor) -> list[Row]:
    """Scale each (x, out), and return the rows whose layouts the kernel cannot take."""
    from octavo.torch.ops.multi_tensor import triton_launch

    return triton_launch.scale(rows, factor, constant, found_inf)


def norm(tensors: list[Tensor], per_tensor: bool) -> Tensor:
    from octavo.torch.ops.multi_tensor import triton_launch

    return triton_launch.norm(tensors, per_tensor)


def update(
    rows: list[Row], lr: Tensor | None, grad_scale: Tensor | None, found_inf: Tensor | None, settings: Update
) -> list[Row]:
    """Step each (param, grad, master, first, second, step), and return the rows left, as `scale` does."""
    from octavo.torch.ops.multi_tensor import triton_launch

    return triton_launch.update(rows, lr, grad_scale, found_inf, settings)
