"""Converts an NNX model in place, through the hooks that Flax's layers have."""

import math
from typing import Any

from flax import nnx
from flax.nnx.nn import dtypes
from jax import Array

from octavo.jax.conversion import rules
from octavo.jax.conversion.rules import Features, Judge, Parameter
from octavo.jax.nn.state import Layer, stack
from octavo.jax.ops.dot.api import dot_general, einsum
from octavo.recipes import Recipe

_FLAX = nnx.Linear, nnx.LinearGeneral, nnx.Einsum


class Product(Layer):
    """A converted layer's `dot_general` or `einsum_op`. It has variables only under delayed scaling."""

    def __init__(self, layers: tuple[int, ...]) -> None:
        """`layers` is the dimensions that a `vmap` has added to the kernel."""
        self.layers = layers

    def _states(self) -> dict[str, tuple[int, ...]]:
        return {"scaling": (*self.layers, 1)}

    def __call__(self, *arguments: Any, preferred_element_type: Any = None, **options: Any) -> Array:
        function: Any = einsum if isinstance(arguments[0], str) else dot_general
        x, kernel = arguments[1:] if function is einsum else arguments[:2]
        options["preferred_element_type"] = x.dtype if preferred_element_type is None else preferred_element_type
        return function(*arguments, kernel=1, **self._options(x, kernel), **options)


def convert(model: nnx.Module, judge: Judge, recipe: Recipe, sum_dtype: Any) -> None:
    nodes = {path: node for path, node in nnx.iter_graph(model) if isinstance(node, nnx.Module | nnx.Param)}
    modules = {_name(path): node for path, node in nodes.items() if isinstance(node, nnx.Module)}
    judge.embeddings |= {n: (m.features, m.num_embeddings) for n, m in modules.items() if isinstance(m, nnx.Embed)}
    layers = [(name, m) for name, m in modules.items() if isinstance(m, (*_FLAX, Layer)) and not isinstance(m, Product)]
    # A filter that raises leaves the model as it was.
    for layer in [m for name, m in layers if judge.takes(name, m, _features(m), _obstacle(m))]:
        target = layer if isinstance(layer, Layer) else _hooked(layer)
        target.recipe, target.sum_dtype = recipe, sum_dtype
    parameters = []
    for path, node in nodes.items():
        if isinstance(node, nnx.Param):
            depth = max(depth for depth in range(len(path)) if path[:depth] in nodes)
            shape = getattr(node.get_value(), "shape", ())
            parameters.append(Parameter(_name(path[:depth]), type(nodes[path[:depth]]), _name(path[depth:]), shape))
    judge.finish(parameters)


def _name(path: tuple[Any, ...]) -> str:
    return ".".join(map(str, path))


def _hook(layer: Any) -> str:
    return "einsum_op" if isinstance(layer, nnx.Einsum) else "dot_general"


def _hooked(layer: Any) -> Product:
    if not isinstance(getattr(layer, _hook(layer)), Product):
        own = (
            layer.kernel_shape
            if isinstance(layer, nnx.Einsum)
            else [*getattr(layer, "batch_axis", {}).values(), *sum(_sides(layer), ())]
        )
        setattr(layer, _hook(layer), nnx.data(Product(stack(layer.kernel.shape, own))))
        if layer.promote_dtype is dtypes.promote_dtype:
            layer.promote_dtype = _promote_all_but_the_kernel
    return getattr(layer, _hook(layer))


def _promote_all_but_the_kernel(arrays: tuple[Any, ...], /, **options: Any) -> tuple[Any, ...]:
    """The kernel is quantised directly, which spares a pass over it and a rounding of its gradient."""
    x, _, bias = dtypes.promote_dtype(arrays, **options)
    return x, arrays[1], bias


def _sides(layer: Any) -> list[tuple[int, ...]]:
    return [side if isinstance(side, tuple) else (side,) for side in (layer.in_features, layer.out_features)]


def _features(layer: Any) -> Features | None:
    if isinstance(layer, nnx.Einsum):
        return rules.einsum_features(layer.einsum_str, layer.kernel_shape)
    if not hasattr(layer, "in_features"):
        return None
    inputs, outputs = map(math.prod, _sides(layer))
    return inputs, outputs


def _obstacle(layer: Any) -> str | None:
    if isinstance(layer, Layer) or isinstance(getattr(layer, _hook(layer)), Product):
        return None
    if not any(type(layer).__call__ is kind.__call__ for kind in (*_FLAX, nnx.LoRALinear)):
        return "it has a __call__ of its own"
    kernel = layer.kernel.get_value() if isinstance(layer.kernel, nnx.Variable) else layer.kernel
    return (
        rules.obstacle(layer, kernel.dtype) if hasattr(kernel, "dtype") else f"its kernel is a {type(kernel).__name__}"
    )
