"""The steps of an adapter on grouped weights, on PyTorch's tensors. `octavo.plan.steps` documents each."""

from typing import Any

import torch
from torch import Tensor

from octavo.recipes import Recipe
from octavo.torch.bridge import DTYPES
from octavo.torch.ops.plans import steps


def compact(x: Tensor) -> Tensor:
    return x.contiguous()


def move_experts(x: Tensor, axis: int) -> Tensor:
    return x.movedim(-1 - axis, axis).clone(memory_format=torch.contiguous_format)


def rescale(x: Tensor, factor: Tensor, dtype: str) -> Tensor:
    return (x * factor).to(DTYPES[dtype])


def add_product(x: Tensor, rows: Any, weight: Any, axis: int, sizes: Tensor, recipe: Recipe, dtype: str) -> Tensor:
    return steps.multiply(rows, weight, axis, sizes, None, recipe, "f32").add_(x).to(DTYPES[dtype])
