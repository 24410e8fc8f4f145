"""Converts a Linen model. Its layers exist only while it runs, so the copy's methods intercept their calls."""

import contextlib
import dataclasses
import functools
import inspect
import math
import re
from collections.abc import Callable, Iterator
from typing import Any

import jax
import numpy as np
from flax import linen, traverse_util
from jax import Array

from octavo.jax.conversion import rules
from octavo.jax.conversion.rules import Features, Judge, Parameter
from octavo.jax.nn.dot import record
from octavo.jax.ops.dense import records
from octavo.jax.ops.dot.api import dot_general, einsum
from octavo.recipes import Recipe

_CALLS = [inspect.unwrap(kind.__call__) for kind in (linen.Dense, linen.DenseGeneral, linen.Einsum)]
# The interceptor in force. It is part of the key of every `jit`, so no trace passes to a model converted otherwise.
_ACTIVE = jax.make_user_context()


def convert(model: Any, judge: Judge, recipe: Recipe, sum_dtype: Any) -> Any:
    if model.scope is not None and isinstance(model.parent, linen.Module):
        raise ValueError(f"model has its place in another, as {model.name!r}: convert the outermost, with a filter")
    if model.scope is not None:
        raise ValueError("model is bound to its variables: convert it first, and then bind it")
    base, interceptor = vars(type(model)).get("unconverted", type(model)), _Interceptor(judge, recipe, sum_dtype)
    converted: Any = type(base.__name__, (base,), {"__module__": base.__module__})
    own = {name for kind in base.__mro__ if kind not in linen.Module.__mro__ for name in vars(kind)}
    own -= {field.name for field in dataclasses.fields(base)}
    for name in {"apply", "init_with_output", *(name for name in own if name == "__call__" or name[:2] != "__")}:
        if inspect.isfunction(inspect.getattr_static(base, name)):
            setattr(converted, name, interceptor.around(getattr(base, name)))
    converted.unconverted = base
    return converted(**{field.name: getattr(model, field.name) for field in dataclasses.fields(model) if field.init})


class _Interceptor:
    def __init__(self, judge: Judge, recipe: Recipe, sum_dtype: Any) -> None:
        self.judge, self.recipe, self.sum_dtype = judge, recipe, sum_dtype
        self.parameters: dict[tuple[str, str], Parameter] = {}

    def around(self, method: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(method)
        def intercepted(*arguments: Any, **keywords: Any) -> Any:
            # cloudpickle copies this function with the globals that it names, and `_ACTIVE` cannot be copied.
            return self._during(functools.partial(method, *arguments, **keywords))

        return intercepted

    def _during(self, run: Callable[[], Any]) -> Any:
        if _ACTIVE.value is self:
            return run()
        with _ACTIVE(self), linen.intercept_methods(self):
            result = run()
        if self.parameters and not self.judge.finished:
            self.judge.finish([*self.parameters.values()])
        return result

    def __call__(self, call: Callable[..., Any], arguments: Any, keywords: Any, context: Any) -> Any:
        module, run = context.module, functools.partial(call, *arguments, **keywords)
        if _ACTIVE.value is not self or module.scope is None or context.method_name == "setup":
            return run()
        name, function = ".".join(module.path), inspect.unwrap(context.orig_method.func)
        if isinstance(module, linen.Embed):
            self.judge.embeddings[name] = module.features, module.num_embeddings
        # A subclass, or a lifted class, is taken where it comes to Flax's own code.
        if function in _CALLS:
            given = inspect.signature(function).bind(module, *arguments, **keywords).arguments
            result = self._layer(name, module, run, given["inputs"], given.get("einsum_str"))
        else:
            result = run()
        if not self.judge.finished:
            self._note(module)
        return result

    def _layer(self, name: str, module: Any, run: Callable[[], Array], x: Array, subscripts: str | None) -> Array:
        subscripts = subscripts or getattr(module, "einsum_str", None)
        if not self.judge.takes(
            name, module, _features(module, x, subscripts), rules.obstacle(module, module.param_dtype)
        ):
            return run()
        promote, found = module.promote_dtype, {}

        def promoted(x: Array, kernel: Array, bias: Array | None, **options: Any) -> Any:
            """This runs inside the layer's call, which alone may make variables."""
            x, cast, found["bias"] = promote(x, kernel, bias, **options)
            # The kernel is quantised directly, which spares a pass over it and a rounding of its gradient.
            found["operands"] = x, kernel if promote is linen.dtypes.promote_dtype else cast
            found["options"] = {
                "kernel": 1,
                "recipe": self.recipe,
                "state": records.state(self.recipe, record(module, self.recipe)),
                "sum_dtype": self.sum_dtype,
                "preferred_element_type": getattr(module, "preferred_element_type", None) or x.dtype,
            }
            return *found["operands"], found["bias"]

        if subscripts is None:
            with _replaced(
                module, promote_dtype=promoted, dot_general=lambda *a, **k: dot_general(*a, **found["options"] | k)
            ):
                return run()
        # Einsum has no hook for its product. Its own result goes unused, and so is not compiled.
        with _replaced(module, promote_dtype=promoted):
            run()
        y = einsum(subscripts, *found["operands"], **found["options"])
        return y if found["bias"] is None else y + _spread(found["bias"], subscripts, y.ndim)

    def _note(self, module: Any) -> None:
        """Note a module's parameters, and again those of the modules below, which a `scan` has stacked by now."""
        # The layers of an NNX model behind a bridge are no modules of Linen's, so nothing else notes them.
        bridged = hasattr(module, "nnx_class")
        for (*path, name), value in traverse_util.flatten_dict(module.variables.get("params", {})).items():
            owner, shape = ".".join([*module.path, *path]), getattr(linen.unbox(value), "shape", ())
            own = Parameter(owner, type(module), name, ()) if bridged or not path else None
            if known := self.parameters.get((owner, name), own):
                self.parameters[owner, name] = known._replace(shape=shape)


@contextlib.contextmanager
def _replaced(module: Any, **fields: Any) -> Iterator[None]:
    before = {name: getattr(module, name) for name in fields}
    vars(module).update(fields)
    try:
        yield
    finally:
        vars(module).update(before)


def _features(module: Any, x: Array, subscripts: str | None) -> Features:
    if subscripts is not None:
        return rules.einsum_features(subscripts, module.shape)
    axes = np.ravel(getattr(module, "axis", -1))
    return math.prod(np.shape(x)[axis] for axis in axes), int(np.prod(module.features))


def _spread(bias: Array, subscripts: str, ndim: int) -> Array:
    """Return Einsum's bias, which has those dimensions of the result that the kernel has, with the others as ones."""
    _, kernel, y = re.split(",|->", subscripts.replace(" ", ""))
    letters = y.replace("...", "." * (ndim + 3 - len(y)))
    sizes = list(bias.shape)
    return bias.reshape([sizes.pop() if letter in kernel and sizes else 1 for letter in reversed(letters)][::-1])
