"""RoPE on heads of 128 channels, in sequences of up to 4,096 tokens."""

import math
from functools import partial

import torch
from torch import Tensor

from octavo.cli.bench.case import device, normal
from octavo.cli.bench.op import Function, Op
from octavo.torch.ops.rope.api import rope, rope_qkv
from octavo.torch.ops.rope.reference import turn


def _sizes(tokens: int, width: int) -> tuple[int, int, int, int]:
    length, size = math.gcd(tokens, 4096), math.gcd(width, 128)
    return tokens // length, length, width // size, size


def _angles(length: int, half: int) -> Tensor:
    return torch.outer(torch.arange(length), 500000 ** -torch.linspace(0, 1, half)).to(device())


def _op(x: Tensor, angles: Tensor, octavo: Function, reference: Function) -> Op:
    moved = 2 * x.nbytes + angles.nbytes
    return Op((x.requires_grad_(), angles), octavo, reference, moved, moved)


def _batch(tokens: int, width: int, *, interleaved: bool = False, share: int = 1) -> Op:
    x = normal(*_sizes(tokens, width))
    angles = _angles(x.shape[1], x.shape[3] // 2 // share)
    return _op(x, angles, partial(rope, interleaved=interleaved), partial(turn, interleaved=interleaved))


def _packed(tokens: int, width: int) -> Op:
    x = normal(*_sizes(tokens, width)).flatten(0, 1)
    bounds = (torch.linspace(0, 1, 17) ** 2 * tokens).int().to(device())

    def reference(x: Tensor, angles: Tensor, bounds: Tensor) -> Tensor:
        index = torch.arange(len(x), device=x.device)
        return turn(x, angles[index - bounds[torch.searchsorted(bounds, index, right=True) - 1]])

    angles = _angles(int(bounds.diff().max()), x.shape[2] // 2)
    return _op(x, angles, partial(rope, cu_seqlens=bounds), partial(reference, bounds=bounds))


def _qkv(tokens: int, width: int) -> Op:
    batch, length, heads, size = _sizes(tokens, width)
    shared = max(heads // 4, 1)

    def reference(qkv: Tensor, angles: Tensor) -> tuple[Tensor, ...]:
        q, k, v = qkv.unflatten(-1, (-1, size)).split([heads, shared, shared], -2)
        return turn(q, angles), turn(k, angles), v.contiguous()

    qkv, angles = normal(batch, length, (heads + 2 * shared) * size), _angles(length, size // 2)
    return _op(qkv, angles, partial(rope_qkv, num_heads=heads, num_kv_heads=shared), reference)


CASES = {
    "rope": _batch,
    "rope-interleaved": partial(_batch, interleaved=True),
    "rope-partial": partial(_batch, share=2),
    "rope-packed": _packed,
    "rope-qkv": _qkv,
}
