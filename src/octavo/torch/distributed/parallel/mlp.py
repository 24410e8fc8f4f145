"""A gated MLP whose width is split over ranks, with the activation and its gradient in the GEMMs' epilogues.

It makes the collectives of a column layer and a row layer, and overlaps the same ones.
"""

import functools
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from octavo.activations import Activation
from octavo.formats import BLOCK, FP8_BLOCK
from octavo.hopper import block_lowering
from octavo.plan import split_mlp
from octavo.plan.layer import Signature
from octavo.torch import autograd, backends, host
from octavo.torch.bridge import NAMES
from octavo.torch.distributed.parallel import shards, travel
from octavo.torch.distributed.parallel.linear import InterleavedLinear, ShardedLinear, Split, built_in
from octavo.torch.library import is_eager
from octavo.torch.nn import calls
from octavo.torch.nn.normed import LayerNormMLP
from octavo.torch.ops import arguments
from octavo.torch.ops.blocks.api import fuses
from octavo.torch.ops.plans.executor import Executor
from octavo.torch.ops.quantize.api import quantize
from octavo.torch.quantized import Quantized, assemble, buffers, take_apart


class ShardedMLP(LayerNormMLP):
    """What `TensorParallel` turns a `LayerNormMLP` into."""

    split: Split

    @shards.eager
    def _layers(self, x: Tensor, quantized: Quantized | None) -> Tensor:
        fc1: Any = self.fc1
        fc2: Any = self.fc2
        group, sequence = self.split.mesh.get_group(), self.split.sequence_dim is not None
        backend = self._backend(x)
        # One rank may have a hook that the others lack.
        if not all(host.exchange(group, backend is not None)):
            return super()._layers(x, quantized)
        up, up_bias, down = [shards.local(each) for each in (*map(fc1.__getattr__, fc1.NAMES), fc2.weight)]
        dtype = fc1.agree(x, up)
        form = built_in(fc1.recipe).key, Activation.named(self.activation).key, backend == "hopper", dtype
        y: Tensor = _Fused.apply(arguments.as_matrix(x), up, down, up_bias, group, sequence, form).view(x.shape)
        return y if fc2.bias is None else y + shards.local(fc2.bias, summed=sequence).to(dtype)

    def _backend(self, x: Tensor) -> str | None:
        """Return what runs the plan, if it can do the layers' work. The Triton kernels are quicker as separate ops."""
        layers: tuple[Any, Any] = self.fc1, self.fc2
        for layer in layers:
            if not calls.is_plain(layer, ShardedLinear, InterleavedLinear) or not fuses(layer.recipe):
                return None
            if layer.main_grad or layer.defer is not None or layer._copy_of(layer.NAMES[0]) is not None:
                return None
        if built_in(layers[0].recipe).key != built_in(layers[1].recipe).key or not (x.numel() and is_eager(x)):
            return None
        if not Activation.named(self.activation).sigmoid_gate:
            return None
        backend, narrow = backends.choose(x.device, False), arguments.output_dtype(x) != torch.float32
        return backend if backend == "reference" or (backend == "hopper" and narrow) else None


def fuse(mlp: Any) -> None:
    """Let a `LayerNormMLP` that has been split run fused, if its shards are whole tiles and no `context` cuts them."""
    split, fc2 = mlp.fc2.split, mlp.fc2
    whole = fc2.in_features % (BLOCK * split.mesh.size()) == 0 and fc2.out_features % 8 == 0 and fc2.weight.numel()
    if type(mlp) is LayerNormMLP and mlp.interleaved and whole and split.context is None:
        mlp.__class__, mlp.split = ShardedMLP, split


@functools.lru_cache(maxsize=256)
def _executors(signature: Signature, hopper: bool) -> list[Executor]:
    layer, *backward = split_mlp.plan(signature)
    return [Executor(layer, plan, signature, hopper and block_lowering) for plan in (layer.forward, *backward)]


def _halves(joined: Tensor | None) -> tuple[Any, Any]:
    return (None, None) if joined is None else (joined[0::2], joined[1::2])


class _Fused(autograd.Function):
    """x [T, H] through a rank's weights, in which the rows of gate and up alternate."""

    @staticmethod
    def forward(
        ctx: Any, x: Tensor, up: Tensor, down: Tensor, bias: Any, group: dist.ProcessGroup, sequence: bool, form: Any
    ) -> Tensor:
        (recipe, activation, hopper, dtype), own = form, quantize(x, FP8_BLOCK)
        whole = travel.gather(own, group)() if sequence else own
        weights = *_halves(up), down, *_halves(bias), None
        kinds = [None if each is None else NAMES[each.dtype] for each in (x, *weights)]
        needs = [ctx.needs_input_grad[at] for at in (0, 1, 1, 2, 3, 3, 4)]
        grads = tuple([kind if need else None for kind, need in zip(kinds, needs, strict=True)])
        inputs = (FP8_BLOCK.key, -1, kinds[0], False), *kinds[1:]
        forward, *ctx.plans = _executors(Signature(recipe, NAMES[dtype], inputs, grads, activation=activation), hopper)
        ctx.group, ctx.sequence, ctx.sizes = group, sequence, [1, whole.shape[0], 1, *down.shape, 0, 0, 0, 0, 0]
        y, *h = forward(ctx.sizes, [*take_apart(whole)[0], *weights])
        # Only this rank's tokens are kept, and backward gathers them again.
        ctx.save_for_backward(up, down, *h, *buffers(own) if needs[1] else ())
        return travel.reduce(y, group, sequence)()

    @staticmethod
    @autograd.first_order
    def backward(ctx: Any, dy: Tensor) -> tuple[Tensor | None, ...]:
        (up, down, levels, steps, *own), (first, second), group = ctx.saved_tensors, ctx.plans, ctx.group
        needs_x, needs_up, needs_down, needs_bias = ctx.needs_input_grad[:4]
        x = assemble(own[0], own[1], None, None, FP8_BLOCK, -1, dy.dtype) if own else None
        coming = None
        if ctx.sequence:
            arrival = travel.gather(quantize(dy, FP8_BLOCK), group)
            coming = x and travel.gather(x, group)
            dy = travel.values(arrival(), dy.dtype)
        dh, scales, *others = first(ctx.sizes, [dy.contiguous(), *_halves(up), down, levels, steps])
        summed = travel.reduce(others.pop(0), group, ctx.sequence) if needs_x else None
        late = []
        if needs_up or needs_bias:
            late = second(ctx.sizes, [*take_apart(coming() if coming else x)[0], dh, scales])
        joined = [torch.stack(late[at : at + 2], 1).flatten(0, 1) for at in range(0, len(late), 2)]
        dup, ddown = joined.pop(0) if needs_up else None, others[0] if needs_down else None
        return summed and summed(), dup, ddown, joined[0] if needs_bias else None, None, None, None
