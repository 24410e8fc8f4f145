"""The kernels, on contiguous, aligned tensors. A warp walks down a token's heads, and holds each as two halves."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from octavo.torch.triton import launcher, vectors
from octavo.torch.triton.memory import pointer

# The elements of a step. With 32 warps on an SM, 64 KB of 16-bit data are in flight.
_STEP = 1024


@dataclass(frozen=True)
class Variant:
    dtype: Any
    size: int  # of a head
    pairs: int  # half of that, rounded up to a power of two
    heads: int  # in a step
    warps: int = 1
    stages: int = 1


class Part(NamedTuple):
    """q, k or v: where it lies on its own, and which heads of the packed tensor it is."""

    address: int
    first: int
    heads: int


class Shared(NamedTuple):
    qkv: int
    heads: int
    weights: int
    turns: int
    period: int
    eps: float


def _arguments(qkv: Tensor, parts: Sequence[Tensor], weights: Tensor, turns: Tensor, eps: float) -> tuple[Any, ...]:
    counts, (heads, size) = [part.shape[-2] for part in parts], qkv.shape[-2:]
    places = tuple(Part(launcher.address(part), sum(counts[:i]), counts[i]) for i, part in enumerate(parts))
    addresses = launcher.address(weights), launcher.address(turns)
    pairs = triton.next_power_of_2(size // 2)
    variant = Variant(vectors.DTYPES[qkv.dtype], size, pairs, _STEP // (2 * pairs))
    return places, Shared(launcher.address(qkv), heads, *addresses, turns.numel() // size, eps), variant


def forward(qkv: Tensor, parts: Sequence[Tensor], weights: Tensor, turns: Tensor, eps: float) -> None:
    qkv, weights, turns = map(vectors.packed, (qkv, weights, turns))
    launcher.launch(split_qkv, qkv.device, qkv.shape[:-2].numel(), *_arguments(qkv, parts, weights, turns, eps))


def backward(
    qkv: Tensor, parts: Sequence[Tensor], weights: Tensor, turns: Tensor, eps: float, dx: Tensor, sums: Tensor, run: int
) -> None:
    qkv, weights, turns, *parts = map(vectors.packed, (qkv, weights, turns, *parts))
    own = launcher.address(dx), launcher.address(sums), qkv.shape[:-2].numel(), run
    launcher.launch(join_qkv, qkv.device, len(sums), *own, *_arguments(qkv, parts, weights, turns, eps))


@triton.jit
def split_qkv(parts: tl.tuple, shared: Shared, V: tl.constexpr) -> None:
    token = tl.program_id(0).to(tl.int64)
    cos, sin = _row(shared.turns, tl.program_id(0) % tl.cast(shared.period, tl.int32), V)
    for index in tl.static_range(3):
        part = parts[index]
        if index < 2:
            low, high = _row(shared.weights, index, V)
        for head in range(0, part.heads.to(tl.int32), V.heads):
            left = part.heads.to(tl.int32) - head
            a, b = _load(shared.qkv, token * shared.heads + part.first + head, left, V)
            if index < 2:
                rstd = _rstd(a, b, shared.eps, V)
                a, b = a * rstd * low, b * rstd * high
                a, b = a * cos - b * sin, b * cos + a * sin
            _store(part.address, token * part.heads + head, left, a, b, V)


@triton.jit
def join_qkv(
    dx: tl.tensor, sums: tl.tensor, tokens: tl.tensor, run: tl.tensor, parts: tl.tuple, shared: Shared, V: tl.constexpr
) -> None:
    program, pairs = tl.program_id(0).to(tl.int64), tl.arange(0, V.pairs)
    for index in tl.static_range(3):
        part = parts[index]
        dlow, dhigh = tl.zeros((V.heads, V.pairs), tl.float32), tl.zeros((V.heads, V.pairs), tl.float32)
        if index < 2:
            low, high = _row(shared.weights, index, V)
        for token in tl.range(program * run, tl.minimum(program * run + run, tokens)):
            if index < 2:
                cos, sin = _row(shared.turns, token.to(tl.int32) % tl.cast(shared.period, tl.int32), V)
            for head in range(0, part.heads.to(tl.int32), V.heads):
                left, packed = part.heads.to(tl.int32) - head, token * shared.heads + part.first + head
                da, db = _load(part.address, token * part.heads + head, left, V)
                if index < 2:
                    a, b = _load(shared.qkv, packed, left, V)
                    # Heads past the last are zeros, whose reciprocal deviation is infinite if eps is zero.
                    rstd = tl.where(tl.arange(0, V.heads)[:, None] < left, _rstd(a, b, shared.eps, V), 0.0)
                    a, b, da, db = a * rstd, b * rstd, da * cos + db * sin, db * cos - da * sin
                    dlow, dhigh = dlow + da * a, dhigh + db * b
                    da, db = da * low, db * high
                    mean = tl.sum(da * a + db * b, 1)[:, None] * (1.0 / V.size)
                    da, db = (da - a * mean) * rstd, (db - b * mean) * rstd
                _store(dx, packed, left, da, db, V)
        if index < 2:
            target = pointer(sums, tl.float32, 16) + (2 * program + index) * V.size + pairs
            tl.store(target, tl.sum(dlow, 0), pairs < V.size // 2)
            tl.store(target + V.size // 2, tl.sum(dhigh, 0), pairs < V.size // 2)


@triton.jit
def _rstd(a: tl.tensor, b: tl.tensor, eps: tl.tensor, V: tl.constexpr) -> tl.tensor:
    rstd = tl.rsqrt(tl.sum(a * a + b * b, 1)[:, None] * (1.0 / V.size) + eps)
    # An infinity would otherwise turn the rest of its head into zeros.
    return tl.where(rstd == 0, float("nan"), rstd)


@triton.jit
def _row(table: tl.tensor, index: tl.tensor, V: tl.constexpr) -> tuple:
    """Return the halves of a row of an fp32 table [..., D], once for each head of a step."""
    pairs = tl.arange(0, V.pairs)[None, :]
    row = pointer(table, tl.float32, 16) + tl.cast(index, tl.int64) * V.size + pairs
    return tl.load(row, pairs < V.size // 2, 0.0), tl.load(row + V.size // 2, pairs < V.size // 2, 0.0)


@triton.jit
def _at(address: tl.tensor, head: tl.tensor, left: tl.tensor, V: tl.constexpr) -> tuple:
    heads, pairs = tl.arange(0, V.heads)[:, None], tl.arange(0, V.pairs)[None, :]
    first = pointer(address, V.dtype, 16) + head * V.size
    return first + (heads * V.size + pairs), (heads < left) & (pairs < V.size // 2)


@triton.jit
def _load(address: tl.tensor, head: tl.tensor, left: tl.tensor, V: tl.constexpr) -> tuple:
    at, mask = _at(address, head, left, V)
    return tl.load(at, mask, 0.0).to(tl.float32), tl.load(at + V.size // 2, mask, 0.0).to(tl.float32)


@triton.jit
def _store(address: tl.tensor, head: tl.tensor, left: tl.tensor, a: tl.tensor, b: tl.tensor, V: tl.constexpr) -> None:
    at, mask = _at(address, head, left, V)
    tl.store(at, a.to(V.dtype), mask)
    tl.store(at + V.size // 2, b.to(V.dtype), mask)
