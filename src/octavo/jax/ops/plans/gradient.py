"""Runs a layer's plans as one differentiable function."""

import functools
from typing import Any

from jax import Array

from octavo.jax import gradients
from octavo.jax.ops.plans import executor
from octavo.jax.ops.plans.executor import Call


def run(call: Call, arguments: Any) -> Array:
    """Return the y of a call, given one of the tuples of `layers`."""
    rules = functools.partial(_forward, call), _backward
    return gradients.differentiable(lambda given: executor.forward(call, given)[0], *rules, gradients.ROOM)(arguments)


def _forward(call: Call, primals: Any) -> tuple[Array, Any]:
    grads, (arguments,) = gradients.needed(*primals), gradients.values(primals)
    y, saved = executor.forward(call.wanting(grads), arguments)
    return y, ((saved, gradients.Static(grads)), arguments._replace(x=None))


def _backward(residuals: Any, dy: Any) -> tuple[Any]:
    (saved, grads), arguments = residuals
    found = executor.backward(saved, grads.value, gradients.given(dy), arguments)
    if found.factors is not None:
        found = found._replace(factors=gradients.of_factors(found.factors, arguments.factors))
    return (found,)
