"""Attention in 16 bits, forward and backward. attention_jobs.cuh and attention_feed.cuh describe the kernels.

Heads are [B, S, count, D] with rows in whole vectors. What is kept for each query is fp32 [heads, slots * 128].
"""

import contextlib
import functools
import math
import operator
from collections.abc import Iterator, Sequence
from typing import Any, NamedTuple

from octavo.formats import BLOCK, cdiv
from octavo.hopper.arrays import Array, small, strides
from octavo.hopper.kernel import Kernel, template
from octavo.hopper.program import Context
from octavo.hopper.structs import TensorMap
from octavo.symbols import apply, least, where

# Of tokens in a batch, counting a tile for each sequence. The kernels add a few such numbers in 32 bits.
MAX_TOKENS = 2**28
DQ, DK, DV = 1, 2, 4
PLAN = Kernel("attention_plan", "attention_jobs.cuh", "AttentionPlan", 512)
_THREADS, _SHARED_BYTES, _JOB_WORDS, _PIECE_ROWS = 384, 227 * 1024, 12, 32
_SORTED_WAVES = 3
# Of queries, over all the heads that share their keys. Jobs that stream fewer are not worth another launch.
LEAST_DIVIDED = 4096


class Stages(NamedTuple):
    """The rows of a step, 64 or 128, and how many of a job's own tiles and of each stream's shared memory holds."""

    step: int
    own: int
    first: int
    second: int


class Tiling(NamedTuple):
    """All that can be tuned for a size of head.

    Attributes:
        passes: of backward, by the gradients that each gives. Their bits never vary.
        fused: the one pass that gives all three, where registers allow it.
        turns: whether forward's warpgroups start their MMAs in turn.
        sorted_waves: how many of each SM's last jobs go by length rather than by what they share in L2.
    """

    forward: Stages
    passes: tuple[tuple[int, Stages], ...]
    fused: Stages | None = None
    turns: bool = True
    sorted_waves: int = _SORTED_WAVES


# By the widths of q and v. A narrower head takes the first that holds it, and TMA fills the rest with zeros.
TILINGS = {
    (64, 64): Tiling(
        Stages(128, 2, 4, 4), ((DQ, Stages(128, 2, 4, 4)), (DK | DV, Stages(128, 2, 4, 4))), Stages(128, 1, 2, 2)
    ),
    (128, 128): Tiling(
        Stages(128, 1, 3, 3), ((DQ, Stages(128, 1, 3, 2)), (DK | DV, Stages(64, 2, 3, 3))), Stages(64, 1, 3, 2)
    ),
    (192, 128): Tiling(
        Stages(128, 1, 2, 2), ((DQ, Stages(64, 1, 3, 3)), (DK, Stages(64, 1, 3, 3)), (DV, Stages(128, 1, 2, 2)))
    ),
    (256, 256): Tiling(
        Stages(64, 1, 3, 2), ((DQ, Stages(64, 1, 2, 1)), (DK, Stages(64, 1, 2, 1)), (DV, Stages(64, 1, 2, 2)))
    ),
}


class Scores(NamedTuple):
    """Which keys each query sees, and how a product becomes a score.

    Attributes:
        q_bounds, k_bounds: i32 [N + 1], rising from 0, if the batch is one row of packed sequences.
        q_lengths, k_lengths: i32 [B], if rows are padded.
        sound: u8 []. If it is zero, every result is NaN.
        left, right: how many keys a query sees on each side of its own place, or -1 for all.
        cap: a score s becomes cap * tanh(s / cap), unless this is zero.
        from_first: a sequence's first query stands at its first key, and not its last at its last.
    """

    q_bounds: Array | None
    k_bounds: Array | None
    q_lengths: Array | None
    k_lengths: Array | None
    sound: Array | None
    left: int
    right: int
    scale: float
    cap: float
    from_first: bool = False


def widths(size: int, value_size: int) -> tuple[int, int] | None:
    """Return the key of the tiling for heads of these sizes, if there is one."""
    return next((key for key in TILINGS if size <= key[0] and value_size <= key[1]), None)


def pays(scores: int, size: int, value_size: int, against_cudnn: bool = True) -> bool:
    """Whether a plain call with this many scores, hidden ones too, beats cuDNN, or else PyTorch's flash.

    A small one waits for the host, of which those need less.
    """
    if against_cudnn:
        return scores * size >= 2**34 and widths(size, value_size) != (192, 128)
    return scores * size >= 2**33


def takes_cap(cap: float) -> bool:
    """The kernels' tanh has an absolute error, which a large cap multiplies and a small one's derivative divides."""
    return cap == 0 or 1 / 16 <= cap <= 2048


def slots(tokens: int, bounds: Any, lengths: Any) -> int:
    """Return the tiles that a row of the batch may need, with its padding or its tokens past the last bound."""
    # PyTorch 2.11 cannot add a bool to a symbolic size.
    count: int = cdiv(tokens) + int(lengths is not None) if bounds is None else tokens // BLOCK + bounds.shape[0]
    return count


def persistent(name: str, type: str) -> Kernel:
    """Return a kernel that is built on attention_feed.cuh."""
    return Kernel(name, f"{name}.cuh", type, _THREADS, shared_bytes=_SHARED_BYTES)


@functools.cache
def forward_kernel(dtype: str, key: tuple[int, int], stages: Stages, turns: bool, copies: bool = False) -> Kernel:
    return persistent("attention_forward", template("AttentionForward", dtype, *key, *stages, turns, copies))


@functools.cache
def backward_kernel(dtype: str, key: tuple[int, int], stages: Stages, results: int) -> Kernel:
    return persistent("attention_backward", template("AttentionBackward", dtype, *key, *stages, results))


@functools.cache
def means_kernel(dtype: str) -> Kernel:
    return Kernel("attention_means", "attention_backward.cuh", template("AttentionMeans", dtype), 256, 4)


@functools.cache
def queries_kernel(dtype: str, width: int) -> Kernel:
    return Kernel("attention_queries", "attention_backward.cuh", template("AttentionQueries", dtype, width), 256, 2)


@functools.cache
def shares_kernel(dtype: str) -> Kernel:
    return Kernel("attention_shares", "attention_backward.cuh", template("AttentionShares", dtype), 256, 4)


def forward(
    context: Context,
    q: Array,
    k: Array,
    v: Array,
    sinks: Array | None,
    scores: Scores,
    y: Array,
    lse: Array,
    copy: Sequence[Array] = (),
) -> None:
    """Write y, each query's log-sum-exp to base 2, and any `copy` as `outputs` says."""
    key, tiling = _tiling(q, v)
    step = tiling.forward.step
    arguments = _streaming([q], [k, v], step) | outputs(y, lse, copy) | dict(sinks=small(sinks))
    kernel = forward_kernel(q.dtype, key, tiling.forward, tiling.turns, bool(copy))
    run(context, kernel, q, k, scores, arguments, None, step, tiling.sorted_waves)


def outputs(y: Array, lse: Array, copy: Sequence[Array]) -> dict[str, Any]:
    """Return the arguments for forward's results.

    If heads are whole blocks, `copy` may be the contiguous data and scales that take y in "fp8_block", as the rows
    [B * S, heads * D].
    """
    arguments: dict[str, Any] = dict(out=[head_rows(y)], lse=lse, kept_stride=lse.shape[1])
    if copy:
        (batch, tokens, heads, size), (data, scales) = y.shape, copy
        arguments["copy"] = dict(data=data, scales=scales, tokens=tokens, lines=batch * tokens, columns=heads * size)
    return arguments


def backward(
    context: Context,
    inputs: list[Array],
    y: Array,
    dy: Array,
    lse: Array,
    scores: Scores,
    ordered: bool,
    gradients: list[Array],
    means: Array,
) -> None:
    """Write the gradients of q, k and v, and each query's y . dy. If `ordered`, every sum has a fixed order."""
    (q, k, v), (dq, dk, dv) = inputs, gradients
    (key, tiling), (heads, kept) = _tiling(q, v), lse.shape
    passes, sums = tiling.passes, None
    common: dict[str, Any] = dict(lse=lse, means=means, kept_stride=kept)
    if tiling.fused and not ordered:
        passes, sums = ((DQ | DK | DV, tiling.fused),), context.empty((heads, kept, key[0]), "f32")
        lines = kept * (key[0] // 32)
        common["query_sums"] = TensorMap("f32", sums.pointer, heads, lines, 32, lines * 128, 128, _PIECE_ROWS)
    by_query = dict(layout=job_layout(q, k, scores, False, BLOCK), sums=sums, slots=kept // BLOCK, heads=heads)
    tiles = kept // BLOCK * heads
    context.launch(
        means_kernel(q.dtype), tiles, by_query | dict(rows=[head_rows(y), head_rows(dy)], means=means, width=key[0])
    )
    with divided(context, q, dk, dv) as shares:
        for results, stages in passes:
            own, streams, out = ([q, dy], [k, v], [dq]) if results == DQ else ([k, v], [q, dy], shares)
            arguments = common | _streaming(own, streams, stages.step) | dict(out=[*map(head_rows, out)])
            kernel, keys = backward_kernel(q.dtype, key, stages, results), None if results == DQ else shares[0]
            run(context, kernel, q, k, scores, arguments, keys, stages.step, tiling.sorted_waves)
    if sums:
        context.launch(
            queries_kernel(q.dtype, key[0]), tiles, by_query | dict(rows=[head_rows(dq)], scale=scores.scale)
        )


@contextlib.contextmanager
def divided(context: Context, q: Array, dk: Array, dv: Array) -> Iterator[list[Array]]:
    """Yield where jobs write dk and dv. If tiles of keys are too few for the SMs, jobs divide each one's heads."""
    batch, tokens, heads, _ = dk.shape
    count = apply(_shares, batch * cdiv(tokens) * heads, q.shape[2] // heads, q.shape[1], context.sm_count)
    if count == 1:
        yield [dk, dv]
        return
    shares = [context.empty((batch, tokens, heads * count, x.shape[3]), x.dtype) for x in (dk, dv)]
    yield shares
    arguments = {
        "from": [*map(head_rows, shares)],
        "to": [head_rows(dk), head_rows(dv)],
        "rows": batch * tokens * heads,
    }
    arguments |= dict(tokens=tokens, heads=heads, shares=count)
    context.launch(shares_kernel(dk.dtype), cdiv(batch * tokens * heads, 16), arguments)


def _shares(jobs: int, group: int, queries: int, sm_count: int) -> int:
    """Under a causal mask the longest job is twice the mean, so the SMs end together from about two jobs each."""
    if group * queries < LEAST_DIVIDED:
        return 1
    return next((n for n in range(1, group) if group % n == 0 and 8 * jobs * n >= 15 * sm_count), group)


def _tiling(q: Array, v: Array) -> tuple[tuple[int, int], Tiling]:
    key = widths(q.shape[3], v.shape[3])
    assert key is not None
    return key, TILINGS[key]


def run(
    context: Context,
    kernel: Kernel,
    q: Array,
    k: Array,
    scores: Scores,
    arguments: dict[str, Any],
    dk: Array | None = None,
    step: int = BLOCK,
    sorted_waves: int = _SORTED_WAVES,
    in_slots: bool = False,
) -> None:
    """List a pass's jobs, and launch it. With `dk`, as `divided` gives it, they own keys. Only shapes count here."""
    owns_keys, kv_heads = dk is not None, (dk or k).shape[2]
    layout, group = job_layout(q, k, scores, owns_keys, step), q.shape[2] // kv_heads
    layout["in_slots"] = in_slots
    all_slots = q.shape[0] * layout["own"]["slots"]
    count = all_slots * (dk or q).shape[2]
    ctas = least(count, context.sm_count)
    jobs = dict(jobs=context.empty((count, _JOB_WORDS), "i32"), claimed=context.empty((1,), "i32"), count=count)
    order = dict(layout=layout, slots=all_slots, group=group, sorted=sorted_waves * context.sm_count, ctas=ctas)
    context.launch(PLAN, cdiv(count, PLAN.threads), jobs | order)
    capped = scores.cap > 0
    arguments = arguments | dict(
        members=group, shares=kv_heads // k.shape[2], scale=scores.scale,
        exponent=(scores.cap if capped else scores.scale) * math.log2(math.e),
        squeeze=apply(operator.truediv, scores.scale, scores.cap) if capped else 0.0,
    )  # fmt: skip
    context.launch(kernel, ctas, arguments | jobs)


def job_layout(q: Array, k: Array, scores: Scores, owns_keys: bool, step: int) -> dict[str, Any]:
    axes = [
        dict(bounds=bounds, lengths=lengths, size=x.shape[1], slots=slots(x.shape[1], bounds, lengths))
        for x, bounds, lengths in ((q, scores.q_bounds, scores.q_lengths), (k, scores.k_bounds, scores.k_lengths))
    ]
    reach = [apply(_reach, side) for side in (scores.left, scores.right)]
    return dict(
        own=axes[owns_keys], other=axes[not owns_keys], before=reach[owns_keys], after=reach[not owns_keys],
        sound=scores.sound, sequences=scores.q_bounds and scores.q_bounds.shape[0] - 1, step=step, owns_keys=owns_keys,
        from_first=scores.from_first,
    )  # fmt: skip


def _reach(side: int) -> int:
    return side if 0 <= side < MAX_TOKENS else MAX_TOKENS


def head_rows(x: Array) -> dict[str, Any]:
    return dict(data=x, **strides(x, "batch_stride", "token_stride", "head_stride"), size=x.shape[3])


def _streaming(own: list[Array], streams: list[Array], step: int) -> dict[str, Any]:
    return dict(own=[_boxes(x, BLOCK) for x in own], streams=[_boxes(x, step) for x in streams])


def _boxes(x: Array, rows: int) -> dict[str, Any]:
    """Return a `HeadBoxes`. Its z counts in the largest unit that divides the strides, which is mostly a head."""
    # The stride of an axis of one may be anything, but the driver checks it.
    steps = [apply(where, size - 1, stride, x.shape[3]) for size, stride in zip(x.shape[:3], x.strides, strict=False)]
    unit = apply(math.gcd, *steps)
    depth = sum([(size - 1) * step for size, step in zip(x.shape, steps, strict=False)]) // unit + 1
    if depth >= 2**31:
        raise ValueError("attention's operands are spread over too much memory; make them contiguous")
    map = TensorMap(x.dtype, x.pointer, depth, x.shape[1], x.shape[3], 2 * unit, 2 * steps[1], rows)
    return dict(map=map, batch_step=steps[0] // unit, token_step=steps[1] // unit, head_step=steps[2] // unit)
