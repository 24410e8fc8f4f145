"""Modules as the functions of `ops.blocks` take them, where those can do the modules' work."""

from typing import Any

import torch
from torch import Tensor

from octavo.recipes import Recipe
from octavo.torch.nn import calls
from octavo.torch.nn.linear import Linear
from octavo.torch.nn.norm import RMSNorm
from octavo.torch.ops.blocks.api import Norm, Projection, Rotation, fuses
from octavo.torch.ops.rope.api import tables


def norm(module: Any) -> Norm | None:
    return Norm(module.weight, module.eps, module.zero_centered) if calls.is_plain(module, RMSNorm) else None


def projections(*layers: Any) -> list[Projection] | None:
    """They must have one recipe, which is fused, and give their gradients to autograd."""
    for layer in layers:
        if not calls.is_plain(layer, Linear) or layer.main_grad or layer.defer is not None or not fuses(layer.recipe):
            return None
        if Recipe.named(layer.recipe).key != Recipe.named(layers[0].recipe).key:
            return None
    return [Projection(layer.weight, layer.bias, layer._copy_of("weight")) for layer in layers]


def rotation(tokens: torch.Size, angles: Tensor, start: Any, positions: Any, cu_seqlens: Any) -> Rotation:
    """Return what `rope` would turn tokens [B, S] or [T] by."""
    pairs, by_token = angles.shape[1], isinstance(start, Tensor) or positions is not None
    valid = angles.dtype == torch.float32 and not angles.requires_grad and angles.shape[0] >= tokens[-1]
    if valid and not by_token and cu_seqlens is None:
        angles = angles[: tokens[-1]]
        return Rotation(angles.cos(), angles.sin(), 2 * pairs)
    return Rotation(*tables(tokens if by_token else tokens[-1:], angles, start, positions, cu_seqlens), 2 * pairs)
