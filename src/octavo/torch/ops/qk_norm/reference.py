"""The definition: split, normalise, turn. That is three passes over memory each way, where the kernel makes one."""

from typing import Any

from torch import Tensor

from octavo.torch.ops.norm.api import rms_norm
from octavo.torch.ops.rope.api import rope


def split(
    qkv: Tensor, heads: list[int], weights: tuple[Tensor, Tensor], eps: float, angles: Tensor | None, **turning: Any
) -> list[Tensor]:
    *parts, v = qkv.split(heads, -2)
    parts = [rms_norm(x, weight, eps=eps) for x, weight in zip(parts, weights, strict=True)]
    return [*(parts if angles is None else [rope(x, angles, **turning) for x in parts]), v]
