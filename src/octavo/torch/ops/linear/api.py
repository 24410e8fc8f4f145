"""The public linear functions and their gradient."""

from typing import Any

import torch
from torch import Tensor

from octavo.recipes import Recipe
from octavo.torch import backends, checks
from octavo.torch.ops import arguments
from octavo.torch.ops.linear import hopper, reference, unquantized
from octavo.torch.quantized import Quantized, put_together, restack, take_apart

_BACKENDS = {"hopper": hopper, "reference": reference}


def linear(
    x: Tensor,
    weight: Tensor | Quantized,
    bias: Tensor | None = None,
    *,
    recipe: str | Recipe | None = "fp8_block",
    quantized_x: Quantized | None = None,
    quantized_weight: Quantized | None = None,
) -> Tensor:
    """Return x @ weight.T + bias, with the operands of all three GEMMs quantised as `recipe` says.

    Args:
        x: [..., K].
        weight: [N, K]. A `Quantized` weight is frozen.
        bias: [N].
        quantized_x: a ready copy of x, scaled by token, for the forward GEMM. The gradient goes to x.
        quantized_weight: a ready tiled copy of the weight. The gradient goes to the weight.
    """
    checks.tensor("x", x)
    shape = x.shape
    checks.dimensions("x", shape, "[..., K]", 1)
    y = _linear(x, weight, bias, None, recipe, quantized_x, quantized_weight)
    return y if len(shape) == 2 else y.view(*shape[:-1], y.shape[1])


def grouped_linear(
    x: Tensor,
    weight: Tensor | Quantized,
    group_sizes: Tensor,
    bias: Tensor | None = None,
    *,
    recipe: str | Recipe | None = "fp8_block",
    quantized_x: Quantized | None = None,
    quantized_weight: Quantized | None = None,
) -> Tensor:
    """`linear` with a weight [E, N, K] and a bias [E, N] for each group of rows of x [T, K].

    `group_sizes` [E] stays on the device. Rows past the last group are never read, and are zero in y and dx.
    """
    checks.tensor("x", x)
    checks.dimensions("x", x.shape, "[T, K]", 2, 2)
    checks.tensor("group_sizes", group_sizes, checks.INTEGERS)
    return _linear(x, weight, bias, group_sizes, recipe, quantized_x, quantized_weight)


def _linear(
    x: Tensor,
    weight: Tensor | Quantized,
    bias: Tensor | None,
    group_sizes: Tensor | None,
    recipe: str | Recipe | None,
    quantized_x: Quantized | None,
    quantized_weight: Quantized | None,
) -> Tensor:
    recipe = None if recipe is None else Recipe.named(recipe)
    operand = arguments.weight("weight", weight, quantized_weight, recipe)
    shape, device = weight.shape, x.device
    layout, ndim = ("[N, K]", 2) if group_sizes is None else ("[E, N, K]", 3)
    checks.dimensions("weight", shape, layout, ndim, ndim)
    if shape[-1] != x.shape[-1] or weight.device != device:
        checks.like("weight", weight, (*shape[:-1], x.shape[-1]), device)
    if bias is not None:
        checks.optional("bias", bias, shape[:-1], device)
    if quantized_weight is not None:
        checks.like("quantized_weight", quantized_weight, shape, device)
    if quantized_x is not None:
        arguments.ready_x(quantized_x, x, recipe, group_sizes is not None)
    if group_sizes is not None:
        group_sizes = arguments.sizes(group_sizes, shape[0], x.shape[0], device, quantized_x)
    elif x.ndim != 2:
        x = _as_matrix(x)
        checks.at_most("the number of rows of x", x.shape[0], checks.MAX_DIMENSION)
        quantized_x = None if quantized_x is None else restack(quantized_x, _as_matrix)

    dtype = arguments.output_dtype(x)
    if recipe is None:
        values = operand.dequantize(dtype) if isinstance(operand, Quantized) else operand
        return unquantized.linear(x, values, bias, group_sizes, dtype)
    backend = backends.choose(
        device,
        checks.any_empty(x, weight),
        backends.unserved(recipe.formats_key, backends.foreign(quantized_x, operand)),
    )
    trained = None if isinstance(weight, Quantized) else weight
    grads = arguments.grads(x, trained, bias)
    y: Tensor
    if grads is None:
        y = _BACKENDS[backend].forward(x, quantized_x, operand, bias, group_sizes, recipe, dtype, (None,) * 3)[0]
    else:
        ready = operand if isinstance(operand, Quantized) else None
        y = _Linear.apply(x, trained, bias, group_sizes, (quantized_x, ready, backend, recipe, dtype, grads))
    return y


def _as_matrix(x: Tensor) -> Tensor:
    return x[None] if x.ndim == 1 else x.flatten(0, -2)


class _Linear(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, x: Tensor, weight: Any, bias: Any, group_sizes: Any, options: tuple[Any, ...]) -> Any:
        quantized_x, ready, backend, recipe, dtype, grads = options
        weight = weight if ready is None else ready
        y, *saved = _BACKENDS[backend].forward(x, quantized_x, weight, bias, group_sizes, recipe, dtype, grads)
        tensors, rest = take_apart(weight)
        ctx.save_for_backward(*tensors, group_sizes, *saved)
        ctx.options = rest, backend, recipe, grads
        return y

    @staticmethod
    @arguments.first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        rest, backend, recipe, grads = ctx.options
        tensors = ctx.saved_tensors
        weight, (group_sizes, *saved) = put_together(tensors[:5], rest), tensors[5:]
        gradients = _BACKENDS[backend].backward(dy, saved, weight, group_sizes, recipe, grads)
        return *arguments.spread(gradients, grads), None, None
