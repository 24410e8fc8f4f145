"""Runs a layer's plans on one device: each as one program on the Hopper kernels, or step by step on any backend."""

import dataclasses
import functools
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from octavo.formats import BLOCK
from octavo.hopper import block_lowering, lowering
from octavo.hopper.program import Context
from octavo.jax import backends, bridge, buffers, remat, spelling
from octavo.jax.bridge import DTYPES, NAMES
from octavo.jax.buffers import Buffers
from octavo.jax.gradients import Grads
from octavo.jax.ops.plans import steps
from octavo.jax.quantized import Quantized
from octavo.plan import blocks
from octavo.plan.graph import Buffer, Plan, needed
from octavo.plan.layer import Layer, Signature
from octavo.recipes import Recipe

spelling.known(Signature)


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class Call:
    """All of a layer's call but its arrays. Its plans are lowered if `hopper` allows, and else run on `functions`."""

    define: Callable[[Signature], Layer]
    signature: Signature
    sizes: tuple[int, ...]
    hopper: bool
    functions: Any = steps

    @property
    def layer(self) -> Layer:
        return self.define(self.signature)

    def wanting(self, grads: Grads | None) -> "Call":
        """Return the call whose backward gives these gradients, if one follows."""
        if grads is None:
            return self
        if self.signature.inputs[-1] is None and Recipe.from_key(self.signature.recipe).stochastic_rounding:
            raise ValueError("key must be a PRNG key for the gradient of a recipe with stochastic rounding, got None")
        names = tuple([None if each is None else NAMES[each.name] for each in grads[: len(self.signature.grads)]])
        return dataclasses.replace(self, signature=self.signature._replace(grads=names, learns=True))


class Saved(NamedTuple):
    """What backward needs, beside the arguments after x."""

    call: Call
    x: Array | None
    kept: list[Any]


def forward(call: Call, arguments: Any, functions: Any = None) -> tuple[Array, Saved]:
    """Return y. `arguments` are one of the tuples of `layers`, and any `functions` take the place of `steps`."""
    y, *kept = _run(call, call.layer.forward, arguments.inputs(), functions)
    depth, earlier = arguments.x.shape[-1], needed(call.layer.kept, lambda _: False)
    # A policy that saves products must save all that is kept, if working it out again would take one.
    if any(each.kind in ("multiply", "project") for each in earlier):
        kept = remat.product(kept, depth)
    return remat.product(y, depth), _saved(call, arguments, kept)


def recompute(call: Call, arguments: Any, functions: Any = steps) -> Saved:
    """Return what `forward` saves, without working out y."""
    _, plan = _narrowed((call, call.layer.forward), False)
    return _saved(call, arguments, _run(call, plan, arguments.inputs(), functions))


def product(saved: Saved) -> Array:
    """Return the h that experts kept for dx. All else that they may keep follows from it with no product."""
    h: Array = saved.kept[saved.call.layer.kept.index(_gated(saved.call))]
    return h


def resume(call: Call, arguments: Any, h: Array, functions: Any) -> Saved:
    """Return what `forward` saves, given its `product`."""
    whole = call.layer.forward
    plan = Plan(whole.sizes, [*whole.inputs, _gated(call)], whole.results[1:])
    return _saved(call, arguments, _interpreted((call, plan), [*arguments.inputs(), h], functions))


def _gated(call: Call) -> Buffer:
    h: Buffer = next(each for each in call.layer.forward.steps if each.kind == "gate").arguments[0]
    return h


@functools.lru_cache(maxsize=1024)
def _narrowed(options: tuple[Call, Plan], first: bool) -> tuple[Call, Plan]:
    """Return a forward that gives only y, or only what it keeps."""
    call, plan = options
    return call, Plan(plan.sizes, plan.inputs, plan.results[:1] if first else plan.results[1:])


def _saved(call: Call, arguments: Any, kept: list[Any]) -> Saved:
    return Saved(call, arguments.x if call.layer.forward.inputs[0] in call.layer.held else None, kept)


def backward(saved: Saved, grads: Grads, dy: Array, arguments: Any, functions: Any = None) -> Any:
    """Return the gradients in a tuple like `arguments`, whose x is not read. That of the factors is the amaxes."""
    call = saved.call.wanting(grads)
    layer = call.layer
    given = dict(zip(layer.forward.inputs, arguments._replace(x=saved.x).inputs(), strict=True))
    results = _run(call, layer.backward, [dy, *[given[buffer] for buffer in layer.held], *saved.kept], functions)
    found: dict[Any, Array] = dict(zip(layer.backward.results, results, strict=True))
    amaxes = layer.amaxes and jnp.concatenate([saved.kept[-1][:, 3:], found[layer.amaxes]], 1)
    return type(arguments)(*map(found.get, layer.gradients), factors=amaxes)


def _run(call: Call, plan: Plan, inputs: list[Any], functions: Any) -> list[Any]:
    return execute((call, plan), inputs) if functions is None else _interpreted((call, plan), inputs, functions)


@backends.local
def execute(options: tuple[Call, Plan], inputs: list[Any]) -> list[Any]:
    call = options[0]
    if not call.hopper or 0 in call.sizes:
        return _interpreted(options, inputs)
    plain = Recipe.from_key(call.signature.recipe).fprop is None
    narrow = _narrowed if options[1] is call.layer.forward else None
    return backends.either(_interpreted, _lowered, options, inputs, plain=plain, narrow=narrow)


def _interpreted(options: tuple[Call, Plan], inputs: list[Any], functions: Any = None) -> list[Any]:
    call, plan = options
    results = plan.interpret(functions or call.functions, call.sizes, inputs)
    # A kept operand leaves its groups behind, since the kernels give none. Backward has its own.
    return [each.replace(group_sizes=None) if isinstance(each, Quantized) else each for each in results]


def _lowered(options: tuple[Call, Plan], inputs: list[Any]) -> list[Any]:
    call, given = options
    backward = given is call.layer.backward
    wanted = tuple(map((call.layer.backward if backward else call.layer.forward).results.index, given.results))
    which = call.define, call.signature, backward, wanted
    plan = _launched(*which)

    def lent(buffer: Buffer | None, value: Any) -> Any:
        if isinstance(value, Quantized):
            return buffers.from_quantized(value)
        # The kernels multiply what is not quantised where it lies, and convert nothing.
        converting = plan.readers(buffer, "convert")
        return steps.convert(value, converting[0].arguments[1]) if converting else value

    sequence = functools.partial(_sequence, which, call.sizes)
    filled = bridge.launch(sequence, [*map(lent, plan.inputs, inputs)], _empty(plan, call.sizes))
    return [each.leaves() if isinstance(each, Buffers) else each for each in filled[: len(wanted)]]


def _launched(define: Callable[[Signature], Layer], signature: Signature, backward: bool, wanted: Any) -> Plan:
    """Return the plan that the kernels run for some results of forward or backward."""
    layer = define(signature)
    whole = layer.backward if backward else layer.forward
    plan = Plan(whole.sizes, whole.inputs, [whole.results[index] for index in wanted])
    for gate in layer.forward.steps if signature.fused or define in blocks.PARTS else ():
        # Only the GEMM that makes the activation can make h.
        if gate.kind == "gate" and gate.arguments[0].step in plan.steps and gate not in plan.steps:
            (cast,) = layer.forward.readers(gate.results[0])
            plan = Plan(plan.sizes, plan.inputs, [*plan.results, *cast.results])
    return plan


def _empty(plan: Plan, sizes: tuple[int, ...]) -> list[Any]:
    def empty(buffer: Buffer) -> Any:
        *shape, groups = plan.evaluate((*buffer.shape, buffer.groups), sizes)
        if buffer.format is None:
            return jax.ShapeDtypeStruct(shape, jnp.uint8 if buffer.dtype == "u8" else DTYPES[buffer.dtype])
        # A GEMM's epilogue writes the activation in whole blocks.
        gated = buffer.step.arguments[0].step and buffer.step.arguments[0].step.kind == "gate"
        return buffers.empty(shape, buffer.format, buffer.axis, groups, BLOCK if gated else buffers.VECTOR)

    return [*map(empty, plan.results)]


@spelling.known
def _sequence(which: Any, sizes: tuple[int, ...], context: Context, *sides: list[Any]) -> None:
    plan = _launched(*which)
    filled = jax.tree.leaves(sides[1], is_leaf=lambda x: isinstance(x, tuple))
    if [x.shape for x in filled] != [x.shape for x in jax.tree.leaves(_empty(plan, sizes))]:
        raise ValueError("this release of Octavo gives a layer other results than the program has: export it again")
    given, wanted = ([x.scaled().operand(context) if isinstance(x, Buffers) else x for x in side] for side in sides)
    (block_lowering if which[0] in blocks.PARTS else lowering).lower(context, plan, sizes, given, wanted)
