"""Every kind of step: what it means, and the shapes of its results.

Each framework has a function of the same name and arguments, and `hopper/lowering.py` fuses steps into kernels.
`groups` are sizes [E] that divide the rows, or None. Rows past the last group are never read, and are zero in results.
"""

from dataclasses import replace
from typing import Any

from octavo.activations import Activation
from octavo.formats import BLOCK, Format, cdiv
from octavo.plan.graph import Buffer, step
from octavo.recipes import Recipe

HADAMARD_RUN = 16
# Bit i says that token i of a run changes sign. These are TransformerEngine's signs.
HADAMARD_SIGNS = 0xD7E8


@step
def lay_out(sizes: Buffer, rows: Any, weights: Buffer | None, ready_x: Buffer | None) -> tuple[Buffer, Buffer]:
    """For rows in their groups' order: the groups, and the rows' `weights`. A `ready_x` may carry sizes to check."""
    return Buffer(sizes.shape), Buffer((rows,), "f32")


@step
def sort(ids: Buffer, weights: Buffer, experts: Any, *used: Any) -> tuple[Buffer, Buffer, Buffer]:
    """Sort the slots [T, k] stably by expert, into rows. Returns the groups, the rows' weights, and the order.

    Only the Hopper kernels take `used`, a number of rows that all slots of experts fit.
    """
    rows = used[0] if used else ids.shape[0] * ids.shape[1]
    return Buffer((experts,)), Buffer((rows,), "f32"), Buffer((rows,))


@step
def dispatch(x: Buffer, order: Buffer | None) -> Buffer:
    """Each row's token. Without an order, the tokens are the rows."""
    return replace(x, shape=((order or x).shape[0], x.shape[1]))


@step
def combine(rows: Buffer, order: Buffer, tokens: Any, dtype: str) -> Buffer:
    """The fp32 sum of each token's rows, in the order of its slots."""
    return Buffer((tokens, rows.shape[1]), dtype)


@step
def unsort(
    dots: Buffer, more: Buffer | None, groups: Buffer, order: Buffer | None, recipe: Recipe, dtype: str, *shape: Any
) -> Buffer:
    """The sum of one or two numbers for each row, in the place of the row's slot."""
    return Buffer(shape, dtype)


@step
def convert(x: Buffer, dtype: str) -> Buffer:
    """x rounded to a dtype, or quantised values multiplied out."""
    return Buffer(x.shape, dtype)


@step
def copy(x: Buffer) -> Buffer:
    """Quantised values in memory of the layer's own, since a caller may reuse its buffers before backward."""
    return replace(x)


@step
def quantize(
    x: Buffer, format: Format, axis: int, groups: Buffer | None, factor: Buffer | None, seed: Buffer | None
) -> Buffer:
    """Rows [T, C] in a format. A `factor` replaces the scale rule, and a `seed` rounds stochastically."""
    return Buffer(x.shape, None, format, axis, groups.shape[0] if groups and axis == -2 else None)


@step
def quantize_weight(
    weight: Buffer, format: Format, axis: int, factor: Buffer | None, maxima: Buffer | None
) -> tuple[Buffer, Buffer]:
    """A matrix or a stack in a format, and the maxima behind any whole-axis scales, which a later step may take."""
    members, rows, columns = (1, *weight.shape)[-3:]
    count = members * (rows + columns) if format.per_line else members
    return Buffer(weight.shape, None, format, axis), Buffer((count,), "f32")


@step
def delayed_scale(
    x: Buffer, groups: Buffer | None, factors: Buffer, layer: int, tensor: int, limit: float
) -> tuple[Buffer, Buffer]:
    """The factor and the amax of each matrix or group. A factor that is unset takes the amax to `limit`."""
    return Buffer(factors.shape[2:], "f32"), Buffer(factors.shape[2:], "f32")


@step
def pick(factors: Buffer, layer: int, tensor: int) -> Buffer:
    return Buffer(factors.shape[2:], "f32")


@step
def stack(layers: int, groups: Any, *rows: Buffer | None) -> Buffer:
    """Factors and amaxes as [layers, rows of each, G], with zeros for None."""
    return Buffer((layers, len(rows) // layers, groups), "f32")


@step
def reseed(seed: Buffer) -> Buffer:
    """Another seed, whose errors are independent of this one's."""
    return replace(seed)


@step
def pad_groups(groups: Buffer, rows: Any) -> Buffer:
    """The groups of `hadamard`'s result."""
    return replace(groups)


@step
def hadamard(x: Buffer, groups: Buffer | None) -> Buffer:
    """Each group padded with zeros to whole runs of tokens, and each run mixed."""
    runs = cdiv(x.shape[0], HADAMARD_RUN) if groups is None else x.shape[0] // HADAMARD_RUN + groups.shape[0]
    return Buffer((HADAMARD_RUN * runs, x.shape[1]), "bf16" if x.dtype == "bf16" else "f32")


@step
def multiply(
    rows: Buffer, weight: Buffer, axis: int, groups: Buffer | None, bias: Buffer | None, recipe: Recipe, dtype: str
) -> Buffer:
    """Rows times their group's weight, summed along that `axis` of the weight, plus its bias."""
    return Buffer((rows.shape[0], weight.shape[-3 - axis]), dtype)


@step
def add_product(
    x: Buffer, rows: Buffer, weight: Buffer, axis: int, groups: Buffer, recipe: Recipe, dtype: str
) -> Buffer:
    """x plus what `multiply` gives in fp32."""
    return Buffer(x.shape, dtype)


@step
def rescale(x: Buffer, factor: Buffer, dtype: str) -> Buffer:
    """x times one number."""
    return Buffer(x.shape, dtype)


@step
def compact(x: Buffer) -> Buffer:
    """An input with contiguous rows. Any copy is made for the call, so backward keeps none."""
    return replace(x)


@step
def move_experts(x: Buffer, axis: int) -> Buffer:
    """A stack with its last axis moved to `axis` 0, or its first to -1, and made contiguous."""
    return replace(x, shape=(*x.shape[1:], x.shape[0]) if axis else (x.shape[-1], *x.shape[:-1]))


@step
def add_bias(rows: Buffer, bias: Buffer, row_weights: Buffer, groups: Buffer, dtype: str) -> Buffer:
    """Rows plus their weights times their group's bias, in fp32."""
    return Buffer(rows.shape, dtype)


@step
def weight_gradient(dy: Buffer, x: Buffer, groups: Buffer | None, recipe: Recipe, dtype: str, axis: int) -> Buffer:
    """Each group's sum of the outer products of its rows, with x's columns along `axis`."""
    matrix = (dy.shape[1], x.shape[1]) if axis == -1 else (x.shape[1], dy.shape[1])
    return Buffer((*(groups.shape if groups else ()), *matrix), dtype)


@step
def column_sums(x: Buffer, groups: Buffer | None, row_weights: Buffer | None, dtype: str) -> Buffer:
    """Each group's fp32 sum of its rows times their weights, in a fixed order."""
    return Buffer((*(groups.shape if groups else ()), x.shape[1]), dtype)


@step
def bias_dots(x: Buffer, groups: Buffer, bias: Buffer) -> Buffer:
    """Each row times its group's bias."""
    return Buffer(x.shape[:1], "f32")


@step
def project(
    x: Buffer, weight: Buffer, bias: Any, factors: Any, seed: Any, groups: Any, layer: int, recipe: Recipe, grads: Any
) -> tuple[Buffer, ...]:
    """A whole linear layer, in JAX: y, all that it keeps for any `grads`, and its five rows of `Layer.scales`."""
    return (
        Buffer((x.shape[0], weight.shape[-1]), x.dtype),
        Buffer(x.shape),
        *[Buffer(groups.shape, "f32") for _ in range(5)],
    )


@step
def project_gradient(x: Buffer, dy: Buffer, weight: Buffer, seed: Any, groups: Any, grads: Any) -> tuple[Buffer, ...]:
    """Given what `project` kept of x: the gradients of x, the weight and the bias, and the amax of dy."""
    shapes = (dy.shape[0], weight.shape[-2]), weight.shape, (*groups.shape, dy.shape[1]), groups.shape
    return tuple(map(Buffer, shapes, (*grads, "f32")))


@step
def pad_halves(x: Buffer, axis: int, width: Any) -> Buffer:
    """Gate and up along `axis`, or along the two axes that end there, each padded with zeros to whole blocks."""
    shape = [x.shape[0], *x.shape[1:][-2:]]
    shape[axis] = 2 * cdiv(width) * BLOCK
    return replace(x, shape=tuple(shape))


@step
def unpad_halves(x: Buffer, axis: int, width: Any, *shape: Any) -> Buffer:
    """Undo `pad_halves`, of a tensor that had `shape`."""
    return replace(x, shape=shape)


@step
def gate(
    h: Buffer, row_weights: Buffer | None, form: Activation, interleaved: bool, recipe: Recipe, width: Any, dtype: Any
) -> Buffer:
    """The rows' weights times the activation of h. Without a dtype it is not rounded, and h has padded halves."""
    return Buffer((h.shape[0], width), dtype)


@step
def gate_gradient(
    g: Buffer, h: Buffer, row_weights: Buffer | None, form: Activation, interleaved: bool, recipe: Recipe, dtype: Any
) -> tuple[Buffer, Buffer]:
    """Given g, the gradient of `gate`'s result: those of h and of the rows' weights."""
    return Buffer(h.shape, dtype), Buffer(h.shape[:1], "f32")


@step
def keep(x: Buffer, groups: Buffer | None, rows: Any) -> Buffer:
    """A buffer of forward's, as backward gets it. Whatever else backward needs, it works out again from the inputs."""
    return replace(x)


def kept(x: Buffer, groups: Buffer | None = None) -> Buffer:
    """Write `keep`. Blocks that lie along the tokens need their `groups`."""
    return keep(x, groups, x.shape[0])


def is_kept(x: Buffer) -> bool:
    return x.step is not None and x.step.kind == "keep"
