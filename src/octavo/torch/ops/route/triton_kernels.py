"""Routing in one kernel each way. A warp holds whole rows, so choosing an expert is two reductions within it."""

from dataclasses import dataclass

import triton
import triton.language as tl
from torch import Tensor

from octavo.formats import cdiv
from octavo.torch.ops.route import reference
from octavo.torch.ops.route.reference import Rule
from octavo.torch.triton import launcher, memory, numbers

_PER_WARP = 256
_FAR = tl.constexpr(reference.FAR)
# Keys below that of any float. The expert chosen in round j is marked _TAKEN + j.
_TAKEN, _BARRED = tl.constexpr(-(2**31) + 1), tl.constexpr(-(2**31) + 2**16)


@dataclass(frozen=True)
class Variant:
    """A program takes `rows` tokens, each as `groups` x `size` places, which are powers of two."""

    score: str
    rows: int
    groups: int
    size: int
    warps: int
    stages: int = 1


def _variant(score: str, experts: int, groups: int) -> Variant:
    size = triton.next_power_of_2(experts // groups) if groups > 1 else max(triton.next_power_of_2(experts), 32)
    groups = triton.next_power_of_2(groups)
    return Variant(score, max(_PER_WARP // (groups * size), 1), groups, size, cdiv(groups * size, _PER_WARP))


def forward(logits: Tensor, bias: Tensor | None, rule: Rule, ids: Tensor, weights: Tensor) -> None:
    logits, bias = logits.contiguous(), None if bias is None else bias.contiguous()
    tokens, experts = logits.shape
    variant = _variant(rule.score, experts, rule.groups)
    launcher.launch(
        _forward,
        logits.device,
        cdiv(tokens, variant.rows),
        *map(launcher.address, (logits, bias, ids, weights)),
        *(memory.KINDS[logits.dtype], tokens, experts, rule.k, int(rule.normalize), rule.scale),
        *(experts // rule.groups, rule.top_groups, rule.per_group),
        variant,
    )


def backward(logits: Tensor, ids: Tensor, dweights: Tensor, rule: Rule) -> Tensor:
    logits, ids, dweights = logits.contiguous(), ids.contiguous(), dweights.contiguous()
    tokens, experts = logits.shape
    dlogits, variant = logits.new_empty(logits.shape), _variant(rule.score, experts, 1)
    launcher.launch(
        _backward,
        logits.device,
        cdiv(tokens, variant.rows),
        *map(launcher.address, (logits, ids, dweights, dlogits)),
        *(memory.KINDS[logits.dtype], tokens, experts, rule.k, int(rule.normalize), rule.scale),
        variant,
    )
    return dlogits


@triton.jit
def _forward(
    logits: tl.tensor,
    bias: tl.tensor,
    ids: tl.tensor,
    weights: tl.tensor,
    kind: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    k: tl.tensor,
    normalize: tl.tensor,
    scale: tl.tensor,
    size: tl.tensor,
    top_groups: tl.tensor,
    per_group: tl.tensor,
    V: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * V.rows
    experts, k, size = experts.to(tl.int32), k.to(tl.int32), size.to(tl.int32)
    row, place = tl.arange(0, V.rows)[:, None], tl.arange(0, V.groups * V.size)[None, :]
    expert = place // V.size * size + place % V.size
    real, inside = (place % V.size < size) & (expert < experts), row < (tokens - first).to(tl.int32)
    x = memory.load(logits, kind, first * experts, row * experts + expert, real & inside, 1)

    merits = x
    if (bias != 0) | (size != experts):
        merits = _scores(x, real, real, 0, V.score)
        merits += tl.load(memory.pointer(bias, tl.float32) + expert, real & (bias != 0), 0.0)
    keys = tl.where(real, _key(merits), _BARRED)
    if V.groups > 1:
        keys = _bar_groups(keys, top_groups.to(tl.int32), per_group.to(tl.int32), V)
    slot = _take(keys, place, k)

    chosen = (slot >= 0) & inside
    values = _scores(x, real, chosen, normalize, V.score) * scale
    tl.store(memory.pointer(ids + 8 * first * k, tl.int64) + (row * k + slot), expert.to(tl.int64), chosen)
    tl.store(memory.pointer(weights + 4 * first * k, tl.float32) + (row * k + slot), values, chosen)


@triton.jit
def _backward(
    logits: tl.tensor,
    ids: tl.tensor,
    dweights: tl.tensor,
    dlogits: tl.tensor,
    kind: tl.tensor,
    tokens: tl.tensor,
    experts: tl.tensor,
    k: tl.tensor,
    normalize: tl.tensor,
    scale: tl.tensor,
    V: tl.constexpr,
) -> None:
    first = tl.program_id(0).to(tl.int64) * V.rows
    experts, k = experts.to(tl.int32), k.to(tl.int32)
    row, expert = tl.arange(0, V.rows)[:, None], tl.arange(0, V.size)[None, :]
    real, inside = expert < experts, row < (tokens - first).to(tl.int32)
    x = memory.load(logits, kind, first * experts, row * experts + expert, real & inside, 1)

    # An id's low word is all of it.
    ids = memory.pointer(ids + 8 * first * k, tl.int32) + 2 * row * k
    dweights = memory.pointer(dweights + 4 * first * k, tl.float32) + row * k
    chosen, given = tl.zeros(x.shape, tl.int1), tl.zeros(x.shape, tl.float32)
    for slot in range(k):
        hit = expert == tl.load(ids + 2 * slot, inside, -1)
        chosen |= hit
        given = tl.where(hit, tl.load(dweights + slot, inside, 0.0), given)

    values = _scores(x, real, chosen, normalize, V.score)
    if (normalize != 0) | (V.score == "softmax"):
        given -= tl.sum(tl.where(chosen, given * values, 0.0), 1, keep_dims=True)
    result = given * values * _log_slopes(x, V.score) * scale
    if (normalize != 0) | (V.score != "softmax"):
        result = tl.where(chosen, result, 0.0)
    memory.store(dlogits, kind, first * experts, row * experts + expert, result, real & inside, 1)


@triton.jit
def _key(values: tl.tensor) -> tl.tensor:
    """Return ints in the order of the floats, with NaN highest. A warp finds the largest int in one instruction."""
    bits = numbers.to_bits(values)
    size = bits & 0x7FFFFFFF
    return tl.where(size > numbers.INFINITY, numbers.NAN, tl.where(bits < 0, -size, size))


@triton.jit
def _take(keys: tl.tensor, place: tl.tensor, count: tl.tensor) -> tl.tensor:
    """Return the rank of each of the `count` best keys along the last axis, and -1 for the others."""
    for rank in range(count):
        best = tl.max(keys, -1, keep_dims=True)
        winner = tl.min(tl.where(keys == best, place, 2**30), -1, keep_dims=True)
        keys = tl.where(place == winner, rank + _TAKEN, keys)
    return tl.where(keys < _BARRED, keys - _TAKEN, -1)


@triton.jit
def _bar_groups(keys: tl.tensor, top_groups: tl.tensor, per_group: tl.tensor, V: tl.constexpr) -> tl.tensor:
    keys = tl.reshape(keys, (V.rows, V.groups, V.size))
    left, place = keys, tl.arange(0, V.size)[None, None, :]
    totals = tl.zeros((V.rows, V.groups), tl.float32)
    for _ in range(per_group):
        best = tl.max(left, 2)
        winner = tl.min(tl.where(left == best[:, :, None], place, 2**30), 2)
        left = tl.where(place == winner[:, :, None], _BARRED, left)
        totals += tl.where(best < 0, -1.0, 1.0) * numbers.from_bits(tl.abs(best))
    ranks = _take(
        tl.where(tl.max(keys, 2) == _BARRED, _BARRED, _key(totals)), tl.arange(0, V.groups)[None, :], top_groups
    )
    return tl.reshape(tl.where(ranks[:, :, None] >= 0, keys, _BARRED), (V.rows, V.groups * V.size))


@triton.jit
def _scores(x: tl.tensor, real: tl.tensor, chosen: tl.tensor, normalize: tl.tensor, SCORE: tl.constexpr) -> tl.tensor:
    """Return the scores of the `real` experts, or with `normalize` the shares of the `chosen`."""
    if SCORE == "softmax":
        values = _softmax(x, tl.where(normalize != 0, chosen, real))
    else:
        logs = -_softplus(-x) if SCORE == "sigmoid" else 0.5 * tl.where(x < _FAR, x, tl.log(_softplus(x)))
        values = _softmax(logs, chosen) if normalize != 0 else tl.exp(logs)
    return values


@triton.jit
def _log_slopes(x: tl.tensor, SCORE: tl.constexpr) -> tl.tensor:
    if SCORE == "softmax":
        slopes = 1.0
    elif SCORE == "sigmoid":
        slopes = 1 / (1 + tl.exp(x))
    else:
        slopes = tl.where(x < _FAR, 0.5, 0.5 / ((1 + tl.exp(-x)) * _softplus(x)))
    return slopes


@triton.jit
def _softmax(x: tl.tensor, members: tl.tensor) -> tl.tensor:
    x = tl.where(members, x, -float("inf"))
    powers = tl.exp(x - tl.max(x, 1, keep_dims=True))
    return powers * (1 / tl.sum(powers, 1, keep_dims=True))


@triton.jit
def _softplus(x: tl.tensor) -> tl.tensor:
    # log(1 + e) is 2 atanh(e / (2 + e)), whose series keeps the low bits that 1 + e would lose.
    small = tl.exp(-tl.abs(x))
    ratio = small / (2 + small)
    square = ratio * ratio
    series = square * (2 / 13) + 2 / 11
    for term in tl.static_range(9, 0, -2):
        series = series * square + 2 / term
    return tl.where(x > 0, x, 0.0) + ratio * series
