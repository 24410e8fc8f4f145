"""Makes and initialises the parameters of stacked layers."""

import torch
from torch import Tensor, nn


def check_sizes(**sizes: int) -> None:
    for name, size in sizes.items():
        if not hasattr(size, "__index__"):
            raise TypeError(f"{name} must be an int, got {type(size).__name__}")
        if size < 0:
            raise ValueError(f"{name} must not be negative, got {size}")


def stack(
    shape: tuple[int, int, int], bias: bool, device: torch.device | str | None, dtype: torch.dtype | None
) -> tuple[nn.Parameter, nn.Parameter | None]:
    """Return an empty weight [E, N, K] and, if asked, its bias [E, N]."""
    weight = torch.empty(shape, device=device, dtype=dtype)
    return nn.Parameter(weight), nn.Parameter(weight.new_empty(shape[:2])) if bias else None


def reset(weight: Tensor, bias: Tensor | None) -> None:
    """Initialise each layer of a stack as `nn.Linear` does."""
    bound = max(weight.shape[-1], 1) ** -0.5
    nn.init.uniform_(weight, -bound, bound)
    if bias is not None:
        nn.init.uniform_(bias, -bound, bound)
