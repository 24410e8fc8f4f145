"""A gated MLP and self-attention that are split over ranks, and run as fused `parts` where all the ranks can."""

from functools import partial
from typing import Any

import torch
from torch import Tensor

from octavo.activations import Activation
from octavo.formats import BLOCK, FP8_BLOCK, Format
from octavo.hopper import heads as hopper_heads
from octavo.plan import split_blocks
from octavo.plan.layer import Signature
from octavo.torch import _private, backends
from octavo.torch.bridge import NAMES
from octavo.torch.distributed.parallel import shards
from octavo.torch.distributed.parallel.linear import InterleavedLinear, ShardedLinear, Split, built_in
from octavo.torch.distributed.parallel.parts import Call
from octavo.torch.distributed.parallel.streams import Streams
from octavo.torch.library import is_eager
from octavo.torch.nn import calls, fusing
from octavo.torch.nn.attention import Attention
from octavo.torch.nn.normed import LayerNormMLP
from octavo.torch.ops import arguments
from octavo.torch.ops.blocks.api import fuses
from octavo.torch.ops.blocks.parts import Projection, check_projection, check_turning
from octavo.torch.quantized import Quantized, restack

# How a module is split, whether the Hopper kernels run it, and its recipe and dtype.
_Common = tuple[Split, bool, Signature]


def fuse(module: Any) -> None:
    """Let a module that has been split run fused, unless a `context` cuts its GEMMs or the kernels lack its sizes."""
    row: Any = module.out if isinstance(module, Attention) else module.fc2
    if row.split.context is not None or row.out_features % 8 or not row.weight.numel():
        return
    if type(module) is Attention and not module.cross:
        module.__class__ = ShardedAttention
    elif type(module) is LayerNormMLP and module.interleaved and row.in_features % (BLOCK * row.split.mesh.size()) == 0:
        module.__class__ = ShardedMLP


class ShardedMLP(LayerNormMLP):
    """What `TensorParallel` turns a `LayerNormMLP` into."""

    def _format(self) -> Format | None:
        fused = not torch.compiler.is_compiling() and Activation.named(self.activation).sigmoid_gate
        return FP8_BLOCK if fused and _backend(self.fc1, self.fc2) else None

    @shards.eager
    def _layers(self, x: Tensor, quantized: Quantized | None) -> Tensor:
        fused, plain = partial(self._fused, x, quantized), partial(super()._layers, x, None)
        y = _vote(fused, plain, x, self.fc1, self.fc2) if Activation.named(self.activation).sigmoid_gate else None
        return plain() if y is None else y

    def _fused(self, x: Tensor, rows: Any, common: _Common, up: Tensor, bias: Any, down: Tensor, last: Any) -> Tensor:
        (split, hopper, signature), batch = common, _as_batch(x)
        sizes, turns = [*_tokens(batch, split), 1, *down.shape, 0, 0, 0, 0, 0], dict.fromkeys((1, 3), (1, 1))
        signature = signature._replace(activation=Activation.named(self.activation).key)
        call = Call(split_blocks.feed_forward, True, True, split, hopper, signature, sizes, turns)
        y: Tensor = call.run(batch, rows and restack(rows, _as_batch), up, down, bias, last)
        return y.view(x.shape)


class ShardedAttention(Attention):
    """What `TensorParallel` turns an `Attention` into."""

    def _format(self) -> Format | None:
        if torch.compiler.is_compiling() or type(self) is not ShardedAttention or "forward" in vars(self):
            return None
        # Any other hook might change x, and not its copy.
        owners = [getattr(hook, "__self__", None) for hook in _private.all_hooks(self)]
        blind = all(isinstance(each, calls.Unobtrusive | Streams) for each in owners)
        return FP8_BLOCK if blind and not self.interleaved and _backend(self.qkv, self.out) else None

    def _self_attend(self, x: Tensor, rows: Any, *others: Any) -> Tensor:
        y: Tensor | None = self._try_fused(x, rows, *others)
        return Attention._self_attend(self, x, None, *others) if y is None else y

    @shards.eager
    def _try_fused(self, x: Tensor, rows: Any, angles: Any, *others: Any) -> Tensor | None:
        if (rotary := self._rotary(angles)) is None:
            return None
        fits = hopper_heads.takes(self.head_dim, rotary, self._head_norms() is not None, "bf16")
        fused, plain = (partial(each, x, rows, angles, *others) for each in (self._fused, super()._self_attend))
        return _vote(fused, plain, x, self.qkv, self.out, fits)

    def _fused(
        self, x: Tensor, rows: Any, angles: Any, places: Any, attend: Any, common: _Common, *weights: Any
    ) -> Tensor:
        (split, hopper, signature), norms = common, self._head_norms()
        # The plans take the axis that is split first, and packed tokens as [T, 1]. Attention wants the batch first.
        packed, moved = x.ndim == 2, (split.sequence_dim or 0) % x.ndim == 1
        swapped = packed or moved != (self.layout == "sbhd")

        def lay_out(x: Tensor, swaps: bool = moved) -> Tensor:
            return x[:, None] if packed else _swap(x, swaps)

        tokens = _tokens(batch := lay_out(x), split)
        whole = torch.Size(tokens[::-1] if swapped else tokens)
        turn = None if angles is None else fusing.rotation(whole[packed:], angles, **places)
        check_turning(x.new_empty(*whole, 0), self.head_dim, norms, turn)
        tables: list[Any] = [None, None]
        if turn is not None:
            # One table serves a batch only if the batch comes first.
            count = whole[0] if swapped or turn.cos.ndim == 3 else 1
            tables = [_swap(each.expand(count, -1, -1), swapped) for each in turn[:2]]
        heads, rotary = (self.num_heads, self.num_kv_heads, self.head_dim), 2 * turn.cos.shape[-1] if turn else 0
        sizes = [*tokens, len(tables[0]) if turn else 1, *weights[2].shape, *heads, rotary, rotary // 2]
        normed = signature._replace(norms=((float(self.eps), False),) * len(norms or ()))
        turns: Any = dict.fromkeys((1, 2), self.qkv.parts)
        call = Call(split_blocks.attention_input, True, False, split, hopper, normed, sizes, turns)
        of_norms = [norm.weight for norm in norms] if norms else [None, None]
        made = call.run(batch, rows and restack(rows, lay_out), *weights[:2], *of_norms, *tables)
        y = attend(*[each.squeeze(1) if packed else _swap(each, swapped) for each in made])
        call = Call(split_blocks.attention_output, False, True, split, hopper, signature, sizes, {})
        y = call.run(lay_out(y, swapped), None, *weights[2:])
        return _swap(y.view(batch.shape), moved).contiguous().view(x.shape)


def _vote(fused: Any, plain: Any, x: Tensor, column: Any, row: Any, fits: bool = True) -> Tensor | None:
    """Call `fused` with the layers' shards, or `plain` if another rank cannot. `fits` is for the Hopper kernels.

    If this rank cannot, return None: the column layer's own call then tells the others.
    """
    backend, dtype = _backend(column, row), arguments.output_dtype(x)
    if not (backend and x.numel() and is_eager(x)) or (backend == "hopper" and (not fits or dtype == torch.float32)):
        return None
    first = Projection(*[shards.local(getattr(column, name)) for name in column.NAMES])
    if not column.agree(x, first.weight, fused=True):
        with column.agreed():
            return plain()  # type: ignore[no-any-return]
    last = Projection(shards.local(row.weight), shards.local(row.bias, summed=row.split.sequence_dim is not None))
    for layer in (first, last):
        check_projection(layer, layer.weight.shape[1], x.device, column.recipe)
    common = column.split, backend == "hopper", Signature(built_in(column.recipe).key, NAMES[dtype], (), ())
    return fused(common, *first[:2], *last[:2])  # type: ignore[no-any-return]


def _backend(column: Any, row: Any) -> str | None:
    """Return what runs a plan, if one can do these layers' work. The Triton kernels are quicker as separate ops."""
    for layer in (column, row):
        if not calls.is_plain(layer, ShardedLinear, InterleavedLinear) or not fuses(layer.recipe):
            return None
        if layer.main_grad or layer.defer is not None or layer._copy_of(layer.NAMES[0]) is not None:
            return None
    if built_in(column.recipe).key != built_in(row.recipe).key or row.weight.is_meta:
        return None
    backend = backends.choose(row.weight.device, False)
    return backend if backend in ("reference", "hopper") else None


def _tokens(x: Tensor, split: Split) -> list[int]:
    """Return the first two sizes of x [B, S, C], once it has been gathered."""
    return [len(x) * (1 if split.sequence_dim is None else split.mesh.size()), x.shape[1]]


def _as_batch(x: Tensor) -> Tensor:
    return arguments.as_matrix(x)[:, None]


def _swap(x: Tensor, swaps: bool) -> Tensor:
    return x.transpose(0, 1) if swaps else x
