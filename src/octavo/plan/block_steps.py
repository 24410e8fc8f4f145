"""The further kinds of step that the parts of a decoder block have. JAX runs only those of an MLP.

A `norm` is an RMSNorm's eps, and whether it scales by 1 + weight. Parts that are *joined* lie one after another, each
padded with zeros to whole blocks, so that one GEMM serves them all and they share no scale.
"""

from dataclasses import replace
from typing import Any

from octavo.formats import BLOCK, Format, cdiv
from octavo.plan.graph import Buffer, step

Norm = tuple[float, bool]


def _joined(*widths: Any) -> Any:
    return sum([cdiv(width) for width in widths]) * BLOCK


@step
def reshape(x: Buffer, *shape: Any) -> Buffer:
    return replace(x, shape=shape)


@step
def transpose(x: Buffer) -> Buffer:
    """A view of one of JAX's kernels as a weight."""
    return replace(x, shape=x.shape[::-1])


@step
def beside(x: Buffer, other: Buffer) -> Buffer:
    """x, which only the kernel that makes `other` can make."""
    return replace(x)


@step
def add(x: Buffer, residual: Buffer) -> Buffer:
    """The sum of two buffers of one dtype. On the way to `gate_gradient`, x and the sum are not rounded."""
    return replace(residual)


@step
def normalize(x: Buffer, residual: Buffer | None, weight: Buffer, norm: Norm, dtype: str) -> tuple[Buffer, ...]:
    """The norm of the stream x + residual; that stream, if there is a residual; and its rows' reciprocal RMS."""
    wider = x.dtype if residual is None or residual.dtype == x.dtype else "f32"
    return Buffer(x.shape, dtype), Buffer(x.shape, wider), Buffer(x.shape[:1], "f32")


@step
def renormalize(stream: Buffer, rstd: Buffer, weight: Buffer, norm: Norm, dtype: str) -> Buffer:
    """`normalize`'s first result again, from the others."""
    return Buffer(stream.shape, dtype)


@step
def norm_gradient(
    dy: Buffer, dstream: Buffer | None, stream: Buffer, rstd: Buffer, weight: Buffer, norm: Norm
) -> tuple[Buffer, Buffer]:
    """The gradients of the stream, to which `dstream` is added, and of the weight."""
    return replace(stream), replace(weight)


@step
def to_levels(x: Buffer) -> tuple[Buffer, Buffer]:
    """Each block of 128 in a row as whole multiples of a step, 128 + x / step; and the steps [blocks, rows].

    A step is the block's amax / 126.5, rounded to BF16. Within a block, a backend may order the bytes as it likes.
    """
    return Buffer(x.shape, "u8"), Buffer((x.shape[1] // BLOCK, x.shape[0]), "f32")


@step
def from_levels(levels: Buffer, steps: Buffer) -> Buffer:
    return Buffer(levels.shape, "f32")


@step
def turn_heads(
    q: Buffer, k: Buffer, q_weight: Any, k_weight: Any, cos: Any, sin: Any, norms: tuple[Norm, ...], rotary: Any
) -> tuple[Buffer, Buffer]:
    """q and k, [B, S, heads, D], after any norms and any RoPE of their first `rotary` channels, rounded once."""
    return replace(q), replace(k)


@step
def heads_gradient(
    dq: Buffer, dk: Buffer, q: Any, k: Any, q_weight: Any, k_weight: Any, cos: Any, sin: Any, norms: Any, rotary: Any
) -> tuple[Buffer, ...]:
    """The gradients of `turn_heads`' first four arguments. Only norms need q and k."""
    return replace(dq), replace(dk), *[replace(weight or dq) for weight in (q_weight, k_weight)]


@step
def join_heads(*parts: Buffer) -> Buffer:
    """Tensors [B, S, heads, D] as rows of joined columns."""
    batch, length, _, size = parts[0].shape
    return Buffer((batch * length, _joined(*[part.shape[2] * size for part in parts])), parts[0].dtype)


@step
def join_weights(format: Format, axis: int, gated: bool, more: Buffer | None, *weights: Buffer) -> Buffer:
    """Matrices with their rows joined, each in tiles unless it is quantised already. If `gated`, gate and up.

    The columns of `more` are then joined to theirs.
    """
    columns = weights[0].shape[1] + (more.shape[1] if more else 0)
    return Buffer((_joined(*[weight.shape[0] for weight in weights]), columns), None, format, axis)


@step
def widen(x: Buffer, more: Buffer) -> Buffer:
    """Quantised rows with their columns joined."""
    return replace(x, shape=(x.shape[0], x.shape[1] + more.shape[1]))


@step
def place(rows: Any, columns: Any, *parts: Any) -> Buffer:
    """A matrix that is zero outside some parts. Each is a matrix, its first row and column here, and its factor."""
    return Buffer((rows, columns), "f32")


@step
def cut(x: Buffer, row: Any, column: Any, factor: float, dtype: str, *shape: Any) -> Buffer:
    """The part of a matrix that starts at a row and a column, times a factor."""
    return Buffer(shape, dtype)


@step
def drop(x: Buffer, seeds: Buffer, index: int, threshold: int) -> Buffer:
    """Quantised tokens, with zeros where the 32 bits of noise from one of the seeds are below a threshold."""
    return replace(x)


@step
def multiply_kept(
    rows: Buffer, weight: Buffer, addend: Buffer | None, seeds: Buffer, index: int, threshold: int, dtype: str
) -> Buffer:
    """Rows times a weight, summed down its columns, with zeros where `drop` has them; plus any addend."""
    return Buffer((rows.shape[0], weight.shape[1]), dtype)


@step
def join_biases(gated: bool, *biases: Buffer) -> Buffer:
    return Buffer((_joined(*[bias.shape[0] for bias in biases]),), "f32")


@step
def split(x: Buffer, axis: int, *widths: Any) -> tuple[Buffer, ...]:
    """The parts that are joined along axis 0 or 1."""
    return tuple([Buffer((*x.shape[:axis], width, *x.shape[axis + 1 :]), x.dtype) for width in widths])
