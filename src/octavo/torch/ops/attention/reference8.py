"""The definition of 8-bit attention. It takes one sequence at a time, so it reads their bounds on the host.

A sequence is cut into tiles of 128 tokens, counted back from its last, and an operand has one scale in a head's tile.

- The keys lose the mean of 32 of them, which softmax ignores.
- Scores multiply q and k in INT8, after a Hadamard transform of each 32 channels.
- Every other product takes q, k, v and dy in E4M3, with scales that are powers of two.
- For y and dq, the weights and the scores' gradients go to E4M3 with the largest of each query in each tile at 448.
- For dv and dk, they keep E4M3's four significant bits. A kernel also loses what is 2^18 below the largest that meets
  a tile of keys.
- For dv, in each run of 4 tokens, a value of dy that is not zero takes on half the rounding error of the one before.
  Neighbours weigh a key much alike, so their errors then partly cancel.
"""

import itertools
from collections.abc import Iterator
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from octavo.formats import BLOCK
from octavo.hopper.attention8 import MAX_HEAD_SIZE
from octavo.torch import autograd, checks
from octavo.torch.library import opaque
from octavo.torch.ops.attention.problem import Problem

NO_SECOND_DERIVATIVE = "use a recipe without attention=True"
_LARGEST, _SAMPLES, _MIXED, _RUN = 448, 32, 32, 4


class _Sequences(NamedTuple):
    q_bounds: Tensor | None
    k_bounds: Tensor | None
    q_lengths: Tensor | None
    k_lengths: Tensor | None
    left: int
    right: int
    scale: float
    from_first: bool


def takes(q: Tensor, k: Tensor, v: Tensor, problem: Problem) -> bool:
    """Whether 8 bits are defined for a call. A sink or a cap would notice that the keys have moved."""
    if problem.mask is not None or problem.bias is not None or problem.slopes is not None or problem.sinks is not None:
        return False
    if problem.dropout or problem.cap or q.dtype == torch.float32:
        return False
    return max(q.shape[3], v.shape[3]) <= MAX_HEAD_SIZE and not checks.any_empty(q, k, v)


def attention(q: Tensor, k: Tensor, v: Tensor, problem: Problem, axis: int = 1, from_first: bool = False) -> Tensor:
    """The arguments are those of `hopper.attention`."""
    bounds = (None, None) if problem.packing is None else problem.packing[:2]
    # A view of each also keeps one tensor from entering twice, which a compiler forbids.
    q, k, v = q.transpose(1, axis), k.transpose(1, axis), v.transpose(1, axis)
    numbers = problem.left, problem.right, problem.scale, from_first
    y: Tensor = _Attention.apply(q, k, v, *bounds, problem.lengths, problem.kv_lengths, *numbers)
    return y


class _Attention(autograd.Function):
    saves_inputs = True
    refusal = NO_SECOND_DERIVATIVE

    @staticmethod
    def forward(ctx: Any, q: Tensor, k: Tensor, v: Tensor, *fields: Any) -> Tensor:
        y = _forward(q, k, v, _Sequences(*fields))
        ctx.save_for_backward(q, k, v, y, *fields[:4])
        ctx.numbers = fields[4:]
        return y

    @staticmethod
    @autograd.first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        q, k, v, y, *marks = ctx.saved_tensors
        return *_backward(q, k, v, y, dy, _Sequences(*marks, *ctx.numbers)), *[None] * len(_Sequences._fields)


@opaque(lambda q, k, v, _: q.new_empty(*q.shape[:3], v.shape[3]))
def _forward(q: Tensor, k: Tensor, v: Tensor, sequences: _Sequences) -> Tensor:
    y = q.new_zeros(*q.shape[:3], v.shape[3])
    with torch.autocast(q.device.type, enabled=False):
        for (own, out), (keys, values) in _each(sequences, [q, y], [k, v]):
            rounded = _e4m3(_tiled(values)).flatten(2, 3)
            tiles = _weights(_tiled(own, k.shape[2]), _centred(keys), len(own), len(keys), sequences)
            _put(out, torch.stack([_by_lines(weights) @ rounded for weights in tiles], 2))
    return y


@opaque(lambda q, k, v, *_: [x.new_empty(x.shape) for x in (q, k, v)])
def _backward(q: Tensor, k: Tensor, v: Tensor, y: Tensor, dy: Tensor, sequences: _Sequences) -> list[Tensor]:
    results, kv_heads = [x.new_zeros(x.shape) for x in (q, k, v)], k.shape[2]
    with torch.autocast(q.device.type, enabled=False):
        for (*queries, dq), (keys, values, dk, dv) in _each(sequences, [q, y, dy, results[0]], [k, v, *results[1:]]):
            (own, out, upstream), centred = [_tiled(x, kv_heads) for x in queries], _centred(keys)
            q8, dy8, k8, v8 = (
                _e4m3(own),
                _e4m3(upstream),
                _e4m3(centred).flatten(2, 3),
                _e4m3(_tiled(values)).flatten(2, 3),
            )
            means, dq_tiles, dk_sums, dv_sums = (dy8 * out).sum(4, keepdim=True), [], 0 * k8, 0 * v8
            carried = _e4m3_carrying(upstream)
            for tile, weights in enumerate(_weights(own, centred, len(dq), len(dk), sequences)):
                slopes = weights * (dy8[:, :, tile] @ v8.mT - means[:, :, tile])
                dq_tiles.append(_by_lines(slopes) @ k8)
                dk_sums += (_four_bits(slopes).mT @ q8[:, :, tile]).sum(1, keepdim=True)
                dv_sums += (_four_bits(weights).mT @ carried[:, :, tile]).sum(1, keepdim=True)
            _put(dq, torch.stack(dq_tiles, 2) * sequences.scale)
            _put(dk, dk_sums[:, :, None] * sequences.scale)
            _put(dv, dv_sums[:, :, None])
    return results


def _each(sequences: _Sequences, by_query: list[Tensor], by_key: list[Tensor]) -> Iterator[list[list[Tensor]]]:
    """Yield the rows, [S, heads, D], of each sequence that has both queries and keys. Contiguous tensors give views."""
    sides = []
    for tensors, bounds, lengths in zip((by_query, by_key), sequences[:2], sequences[2:4], strict=True):
        batch, size = tensors[0].shape[:2]
        ends = enumerate([size] * batch if lengths is None else lengths.tolist())
        runs = (
            [(b * size, b * size + end) for b, end in ends] if bounds is None else itertools.pairwise(bounds.tolist())
        )
        rows = [x.flatten(0, 1) for x in tensors]
        sides.append([[x[start:stop] for x in rows] for start, stop in runs])
    return ([queries, keys] for queries, keys in zip(*sides, strict=True) if len(queries[0]) and len(keys[0]))


def _tiled(x: Tensor, kv_heads: int | None = None) -> Tensor:
    """[S, heads, D] -> fp32 [kv_heads, the heads that share one, tiles, 128, D], with zeros before the first token."""
    x = F.pad(x.float(), (0, 0, 0, 0, -len(x) % BLOCK, 0))
    return x.transpose(0, 1).unflatten(1, (-1, BLOCK)).unflatten(0, (kv_heads or x.shape[1], -1))


def _put(to: Tensor, tiles: Tensor) -> None:
    to.copy_(tiles.flatten(2, 3).flatten(0, 1).transpose(0, 1)[-len(to) :])


def _centred(keys: Tensor) -> Tensor:
    samples = torch.arange(1, 2 * _SAMPLES, 2, device=keys.device) * len(keys) // (2 * _SAMPLES)
    return _tiled(keys.float() - keys[samples].float().mean(0))


def _weights(q: Tensor, k: Tensor, queries: int, keys: int, sequences: _Sequences) -> Iterator[Tensor]:
    """Yield the softmax of each tile of queries, [kv_heads, the heads that share one, 128, all tiles' keys]."""
    q, k = _int8(q), _int8(k).flatten(2, 3)
    columns = torch.arange(keys - k.shape[2], keys, device=q.device)
    for tile, rows in enumerate(
        torch.arange(queries - q.shape[2] * BLOCK, queries, device=q.device).view(-1, BLOCK, 1)
    ):
        ahead = columns - rows - (0 if sequences.from_first else keys - queries)
        hidden = (rows < 0) | (columns < 0)
        hidden |= ((ahead < -sequences.left) & (sequences.left >= 0)) | (
            (ahead > sequences.right) & (sequences.right >= 0)
        )
        scores = (q[:, :, tile] @ k.mT * sequences.scale).masked_fill_(hidden, -torch.inf)
        yield scores.softmax(3).masked_fill_(hidden, 0)


def _int8(x: Tensor) -> Tensor:
    mixer = torch.ones(1, 1, device=x.device, dtype=x.dtype)
    while len(mixer) < _MIXED:
        mixer = torch.cat([torch.cat([mixer, mixer], 1), torch.cat([mixer, -mixer], 1)])
    x = (F.pad(x, (0, -x.shape[4] % _MIXED)).unflatten(4, (-1, _MIXED)) @ mixer).flatten(4)
    unit = (x.abs().amax((3, 4), keepdim=True) / 127).clamp(min=2.0**-126)
    return (x / unit).round() * (unit / _MIXED**0.5)


def _unit(x: Tensor) -> Tensor:
    least = (x.abs().amax((3, 4), keepdim=True) / _LARGEST).clamp(min=2.0**-126)
    share = least.frexp().mantissa
    return torch.where(share == 0.5, least, least / share)


def _e4m3(x: Tensor) -> Tensor:
    return _rounded(x, _unit(x))


def _e4m3_carrying(x: Tensor) -> Tensor:
    unit = _unit(x)
    runs, error = (x / unit).unflatten(3, (-1, _RUN)), x.new_zeros(())
    for own in runs.unbind(4):
        exact = torch.where(own == 0, 0, own + error / 2)
        error = exact - own.copy_(exact.to(torch.float8_e4m3fn))
    return runs.flatten(3, 4) * unit


def _by_lines(x: Tensor) -> Tensor:
    lines = x.unflatten(3, (-1, BLOCK))
    return _rounded(lines, (lines.abs().amax(4, keepdim=True) / _LARGEST).clamp(min=2.0**-126)).flatten(3)


def _rounded(x: Tensor, unit: Tensor) -> Tensor:
    return (x / unit).to(torch.float8_e4m3fn).float() * unit


def _four_bits(x: Tensor) -> Tensor:
    mantissa, exponent = x.frexp()
    return torch.ldexp((16 * mantissa).round() / 16, exponent)
