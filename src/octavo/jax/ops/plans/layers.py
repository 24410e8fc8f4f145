"""Each kind of layer's arguments, in which its gradients come back too, and the choice of its plans."""

from typing import Any, NamedTuple

import jax
from jax import lax

from octavo.activations import Activation
from octavo.formats import BLOCK
from octavo.hopper import lowering
from octavo.jax import spelling
from octavo.jax.activations import AnyActivation
from octavo.jax.bridge import DTYPES, NAMES
from octavo.jax.ops.plans import executor, steps
from octavo.jax.ops.plans.executor import Call
from octavo.jax.ops.quantize import stochastic
from octavo.plan import blocks, experts, linear
from octavo.plan.block_steps import Norm
from octavo.plan.layer import Signature
from octavo.recipes import Recipe

for each in (linear.plan, experts.plan, blocks.feed_forward):
    spelling.known(each)


class Linear(NamedTuple):
    x: Any  # [T, K]
    kernel: Any  # [K, N], or with sizes [E, K, N]
    bias: Any = None  # [N] or [E, N]
    factors: Any = None  # with delayed scaling, fp32 [1, 3, 1 or E]
    seed: Any = None
    sizes: Any = None

    def inputs(self) -> list[Any]:
        return [*self[:3], None, None, self.sizes, self.factors, self.seed]

    def call(self, recipe: Recipe, partial: bool = False) -> Call:
        count, *matrix = (1, *self.kernel.shape)[-3:]
        signature = _signature(self, recipe, 3)._replace(partial=partial)
        return Call(linear.plan, signature, (self.x.shape[0], *matrix, count), lowering.takes(recipe))


@spelling.known
class Experts(NamedTuple):
    x: Any  # [T, H]
    weights: Any  # [T, k]
    gate_up: Any  # [E, H, 2I]
    down: Any  # [E, I, H]
    gate_up_bias: Any = None  # [E, 2I]
    down_bias: Any = None  # [E, H]
    factors: Any = None  # with delayed scaling, fp32 [2, 3, E]
    seed: Any = None
    ids: Any = None  # int32 [T, k]

    def flat(self) -> "Experts":
        """Join the dimensions of the tokens, the halves of a gate_up [E, H, 2, I], and those of its bias."""
        x, weights, ids = jax.tree.map(lambda each: lax.collapse(each, 0, -1), (self.x, self.weights, self.ids))
        bias = None if self.gate_up_bias is None else lax.collapse(self.gate_up_bias, 1)
        return self._replace(x=x, weights=weights, ids=ids, gate_up=lax.collapse(self.gate_up, 2), gate_up_bias=bias)

    def inputs(self) -> list[Any]:
        seeds = stochastic.other(self.seed, 2**29), self.seed
        return [*self[:6], None, None, None, self.ids, None, self.factors, *seeds]

    def call(self, recipe: Recipe, form: AnyActivation) -> Call:
        (count, width, hidden), signature = self.down.shape, _signature(self, recipe, 6)
        fused = recipe.fused and not callable(form) and form.sigmoid_gate
        projections = not callable(form) and lowering.takes_projections(recipe, form, signature.dtype, hidden, width)
        hopper = lowering.takes(recipe) if fused else projections
        sizes = *self.ids.shape, hidden, width, self.gate_up.shape[2], count
        signature = signature._replace(activation=form, fused=fused, nested=not hopper and lowering.takes(recipe))
        return Call(experts.plan, signature, sizes, hopper, _STEPS)

    def product(self, saved: executor.Saved) -> Any:
        """Return the first GEMM's result, [T * k, 2I], from a forward that was for the gradient of x."""
        h, width = executor.product(saved), self.down.shape[1]
        return steps.unpad_halves(h, -1, width) if saved.call.signature.fused and width % BLOCK else h

    def resume(self, call: Call, h: Any) -> executor.Saved:
        """Return what the call's forward saves, given its `product`."""
        h = steps.pad_halves(h) if call.signature.fused and self.down.shape[1] % BLOCK else h
        return executor.resume(call, self, h, _Steps(h))


@spelling.known
class FeedForward(NamedTuple):
    x: Any  # [B, S, H]
    residual: None
    gamma: Any  # [H]
    gate_up: Any  # [H, 2F], where F is whole blocks
    down: Any  # [F, H]
    gate_up_bias: Any = None  # [2F]
    down_bias: Any = None  # [H]
    factors: None = None

    def inputs(self) -> list[Any]:
        return [*self[:7], None, None]

    def call(self, recipe: Recipe, form: Activation, norm: Norm) -> Call:
        signature = _signature(self, recipe, 7)._replace(activation=form.key, halved=True, norms=(norm,))
        # The sizes that only attention has are 1, since a call with any size of 0 is empty.
        sizes = *self.x.shape[:2], 1, *self.down.shape[::-1], *[1] * (len(blocks.SIZES) - 5)
        return Call(blocks.feed_forward, signature, sizes, True)


class _Steps:
    """The steps, with the two that run a linear layer's plans. Given the first one's result, neither multiplies."""

    def __init__(self, h: Any = None) -> None:
        self.h = h

    def __getattr__(self, name: str) -> Any:
        return getattr(steps, name)

    def project(
        self, x: Any, kernel: Any, bias: Any, factors: Any, seed: Any, sizes: Any, layer: int, recipe: Any, grads: Any
    ) -> tuple[Any, ...]:
        own = Linear(x, kernel, bias, None if factors is None else factors[layer, None], seed, sizes)
        call = own.call(recipe).wanting(grads and tuple(map(DTYPES.get, grads)))
        y, saved = executor.forward(call, own) if self.h is None else (self.h, executor.recompute(call, own, None))
        return y, saved, *(saved.kept[-1][0] if saved.call.layer.scales else [None] * 5)

    def project_gradient(self, saved: Any, dy: Any, kernel: Any, seed: Any, sizes: Any, grads: Any) -> tuple[Any, ...]:
        own = Linear(None, kernel, seed=seed, sizes=sizes)
        found = executor.backward(saved, tuple(map(DTYPES.get, grads)), dy, own)
        return *found[:3], None if found.factors is None else found.factors[0, linear.DY]


_STEPS = _Steps()


def _signature(arguments: Linear | Experts | FeedForward, recipe: Recipe, trained: int) -> Signature:
    kinds: Any = tuple([None if each is None else NAMES[each.dtype.name] for each in arguments.inputs()])
    return Signature(recipe.key, kinds[0], kinds, (None,) * trained, axis=-2)
