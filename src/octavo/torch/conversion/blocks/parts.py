"""The fused parts as a graph calls them: on modules, and with the model's own code for what only a call can tell.

Each returns None, having done nothing, for tensors or layers that it was not proved for.
"""

import operator
from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any, NamedTuple

import torch
from torch import Tensor, nn

from octavo.torch import backends, checks
from octavo.torch.conversion.blocks import children, split
from octavo.torch.conversion.blocks.layers import Operands, read
from octavo.torch.ops import arguments
from octavo.torch.ops.blocks import api as blocks
from octavo.torch.ops.blocks.repeats import Repeats
from octavo.torch.ops.linear.options import AnyRecipe
from octavo.torch.quantized import Quantized

# A norm's module, and what it computes.
NormOf = tuple[Any, children.Norm]
# cos, sin, and the channels that turn for each width of theirs.
Tables = tuple[Any, Any, dict[int, int]]
Finish = Callable[[Tensor], Tensor] | None
Layers = Sequence[Operands | None]
_WEIGHT = operator.attrgetter("weight")


class Normalize(NamedTuple):
    """A norm alone. `forward` is the module's own."""

    role: children.Norm
    forward: Callable[..., Any]

    def __call__(self, module: nn.Module, x: Any) -> Any:
        if _is_plain(x) and x.ndim > 1:
            widens = not self.role.keeps_dtype and getattr(module.weight, "dtype", None) == torch.float32
            if norm := _norm((module, self.role), x, torch.float32 if widens else x.dtype, exact=True):
                x = x.float() if widens else x
                with _keeping_dtype(x):
                    return blocks.rms_norm(x, norm)
        return self.forward(module, x)


class Fused:
    """A part, in the place of the model's `own` code. `finishes` put its results in the layouts that that gives."""

    def __init__(self, part: Callable[..., Any], own: Callable[..., Any], finishes: Sequence[Finish]) -> None:
        self.part, self.own, self.repeats = part, own, Repeats()
        self.finishes = [(place, finish) for place, finish in enumerate(finishes) if finish is not None]

    def __call__(self, inputs: Any, values: Any, norms: Any, layers: Any, operands: Any) -> Sequence[Any]:
        """`inputs` are those of `own`. The part takes what its `layers` multiply by, if it has any, and `operands`.

        Beside constants, those hold only `values` and the modules of `norms`.
        """
        tensors, settings, found = [*values, *map(_WEIGHT, norms)], list[Any](), []
        for layer in layers:
            found.append(read(layer, tensors, settings))
        results = self.repeats.run(tensors, settings, self.part, *((found, *operands) if found else operands))
        if results is None and (results := split.run(self.part, layers, found, operands)) is None:
            return self.own(*inputs)
        finished = [*results]
        for place, finish in self.finishes:
            finished[place] = finish(finished[place])
        return finished


def transposed(heads: Tensor) -> Tensor:
    return heads.transpose(1, 2)


def flat(heads: Tensor) -> Tensor:
    return heads.contiguous().flatten(2)


def add_norm(x: Any, other: Any, of: NormOf) -> tuple[Tensor, Tensor] | None:
    """Return the norm of x + other, and that sum."""
    if (terms := _terms(x, other)) is None:
        return None
    stream = terms[0] if other is None else terms[1]
    if (norm := _norm(of, stream, stream.dtype, exact=True)) is None:
        return None
    # The norm would have the narrower term's dtype.
    y, residual = terms if terms[0].dtype == stream.dtype else (x + other, None)
    with _keeping_dtype(stream):
        return blocks.add_norm(y, residual, norm)[:2]


def attention_input(
    layers: Layers, x: Any, of: NormOf, head_dim: int, norms: tuple[NormOf, ...], tables: Tables | None
) -> tuple[Tensor, ...] | None:
    """Return q, k and v, each [B, S, heads, D], and x to go on with."""
    if not _is_plain(x) or x.ndim != 3 or (found := _projections(layers, x)) is None:
        return None
    norm, turning = _norm(of, x, x.dtype), _turning(norms, tables, x, arguments.output_dtype(x))
    if norm is None or turning is None:
        return None
    projections, recipe = found
    return blocks.attention_input(
        x, norm, projections, head_dim, head_norms=turning[0], rotation=turning[1], recipe=recipe
    )


def turn_heads(q: Any, k: Any, norms: tuple[NormOf, ...], tables: Tables | None) -> tuple[Tensor, Tensor] | None:
    if not (_is_plain(q) and _is_plain(k) and q.ndim == k.ndim == 4 and q.shape[:2] == k.shape[:2]):
        return None
    if q.dtype != k.dtype or (turning := _turning(norms, tables, q, q.dtype)) is None:
        return None
    return blocks.turn_heads(q, k, *turning)


def attention_output(layers: Layers, x: Any, residual: Any, adds: bool) -> tuple[Tensor] | None:
    if not _is_plain(x) or x.ndim < 2 or (found := _projections(layers, x)) is None:
        return None
    (projection,), recipe = found
    if not blocks.fuses(recipe):
        return None
    if adds:
        fits = _is_plain(residual) and residual.shape == (*x.shape[:-1], projection.weight.shape[0])
        if not fits or residual.dtype not in (torch.float32, arguments.output_dtype(x)):
            return None
    return (blocks.attention_output(x, projection, residual, recipe=recipe),)


def feed_forward(
    layers: Layers, x: Any, other: Any, of: NormOf, activation: str, add: bool
) -> tuple[Tensor, ...] | None:
    """Return the stream x + other plus the MLP of its norm; or without `add`, the MLP and the stream."""
    if (terms := _terms(x, other)) is None:
        return None
    stream = terms[0] if other is None else terms[1]
    norm, found = _norm(of, stream, stream.dtype), _projections(layers, stream)
    dtype = arguments.output_dtype(stream)
    if norm is None or found is None or dtype != arguments.output_dtype(terms[0]):
        return None
    if stream.dtype not in (torch.float32, dtype):
        return None
    result = blocks.feed_forward(*terms, norm, found[0], activation=activation, add=add, recipe=found[1])
    return (result,) if add else result


def _is_plain(x: Any) -> bool:
    return (type(x) is Tensor or type(x) is nn.Parameter) and x.dtype in checks.FLOATS and not x.is_meta


def _keeping_dtype(x: Tensor) -> AbstractContextManager[Any]:
    """Anything may read a norm that stands alone, such as a router in fp32, so autocast must not round it."""
    return nullcontext() if arguments.output_dtype(x) == x.dtype else torch.autocast(x.device.type, enabled=False)


def _terms(x: Any, other: Any) -> tuple[Tensor, Any] | None:
    """Return a sum's terms, with the one that has its dtype last. Of equals that is x, as in `residual + y`."""
    if not _is_plain(x) or x.ndim < 2:
        return None
    if other is None:
        return x, None
    if not _is_plain(other) or other.shape != x.shape or other.device != x.device:
        return None
    if x.dtype in (other.dtype, torch.float32):
        return other, x
    return (x, other) if other.dtype == torch.float32 else None


def _norm(of: NormOf, x: Tensor, dtype: torch.dtype, exact: bool = False) -> blocks.Norm | None:
    """Families differ in the dtype that they return for mixed ones, which under autocast a GEMM does not see."""
    module, role = of
    weight = module.weight
    if not _is_plain(weight) or weight.device != x.device:
        return None
    # Only Triton has a kernel that writes a norm in fp32.
    if exact and dtype == torch.float32 and backends.lacks_triton(x.device):
        return None
    agrees = weight.dtype == dtype or (role.keeps_dtype and weight.dtype == torch.float32)
    if agrees or (not exact and torch.is_autocast_enabled(x.device.type)):
        return blocks.Norm(weight, role.eps, role.zero_centered)
    return None


def _projections(layers: Layers, x: Tensor) -> tuple[list[blocks.Projection], AnyRecipe] | None:
    """Return the layers' operands and the recipe that they share."""
    projections, recipes = [], []
    for layer in layers:
        if layer is None:
            return None
        recipe, weight, bias, ready, state, adapters = layer
        matrices = [matrix for adapter in adapters for matrix in adapter[:2]]
        for each in (weight, *matrices):
            if not (type(each) is Quantized or _is_plain(each)) or each.device != x.device:
                return None
        if not (bias is None or _is_plain(bias)):
            return None
        recipes.append(recipe)
        projections.append(blocks.Projection(weight, bias, ready, state, [*map(blocks.Adapter._make, adapters)]))
    return (projections, recipes[0]) if recipes.count(recipes[0]) == len(recipes) else None


def _turning(
    norms: tuple[NormOf, ...], tables: Tables | None, x: Tensor, dtype: torch.dtype
) -> tuple[Any, blocks.Rotation | None] | None:
    """Return the norms and the rotation of heads of `dtype`, whose first two axes are those of x."""
    head_norms = tuple(_norm(each, x, dtype) for each in norms)
    if any(each is None for each in head_norms):
        return None
    if tables is None:
        return head_norms or None, None
    cos, sin, sizes = tables
    if not (_is_plain(cos) and _is_plain(sin)) or cos.requires_grad or sin.requires_grad:
        return None
    shape = cos.shape
    if len(shape) != 3 or shape[0] not in (1, x.shape[0]) or shape[1] != x.shape[1] or shape[2] not in sizes:
        return None
    if sin.shape != shape or sin.dtype != cos.dtype or not cos.device == sin.device == x.device:
        return None
    return head_norms or None, blocks.Rotation(cos, sin, sizes[shape[2]])
