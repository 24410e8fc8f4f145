"""The styles that `parallelize_module` applies to Octavo's modules. Inputs and outputs stay plain tensors."""

from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import Placement, Replicate, Shard
from torch.distributed.tensor.parallel import ParallelStyle

from octavo.activations import Activation
from octavo.torch import _private, checks
from octavo.torch.conversion.experts import is_experts
from octavo.torch.distributed.algorithms import ALGORITHMS
from octavo.torch.distributed.context import CommContext
from octavo.torch.distributed.parallel import shards, ties
from octavo.torch.distributed.parallel.experts import ShardedExperts, check_converted, ranks_of, spread
from octavo.torch.distributed.parallel.fused import fuse
from octavo.torch.distributed.parallel.linear import InterleavedLinear, ShardedLinear, Split
from octavo.torch.distributed.parallel.routes import MAX_CHUNKS
from octavo.torch.distributed.parallel.streams import Streams
from octavo.torch.nn.attention import Attention
from octavo.torch.nn.linear import Linear
from octavo.torch.nn.moe import Experts
from octavo.torch.nn.normed import LayerNormLinear, LayerNormMLP
from octavo.torch.nn.routed import MoE
from octavo.torch.nn.transformer import TransformerLayer
from octavo.torch.ops.attention.api import alibi_slopes

# The children of Octavo's modules that a style splits.
_LINEARS = ("linear", "fc1", "fc2", "q", "kv", "qkv", "out")


class _Style(ParallelStyle):
    """A style checks the whole module before it changes any of it."""

    _KINDS: tuple[type[nn.Module], ...] = (nn.Module,)

    def _apply(self, module: nn.Module, device_mesh: DeviceMesh) -> nn.Module:
        if not self._takes(module):
            names = ", ".join(kind.__name__ for kind in self._KINDS)
            raise TypeError(f"{type(self).__name__} takes Octavo's {names}, got {type(module).__name__}")
        if device_mesh.ndim != 1:
            raise ValueError(f"device_mesh must have one dimension, got shape {list(device_mesh.shape)}")
        for part in self._parts(module):
            if any(ties.is_styled(owner, name) for owner in part.modules() for name in _private.parameters(owner)):
                raise ValueError(f"this {type(part).__name__} is distributed already; apply one style, before FSDP")
        self._check(module, device_mesh)
        if self.src_data_rank is not None:
            for part in self._parts(module):
                shards.broadcast_buffers(part, device_mesh, self.src_data_rank)
        self._ties = ties.Ties(device_mesh, self.src_data_rank)
        self._change(module, device_mesh)
        self._ties.follow(*self._sum(module))
        return module

    def _takes(self, module: nn.Module) -> bool:
        return isinstance(module, self._KINDS)

    def _sum(self, module: Any) -> tuple[bool, Callable[[], float] | None]:
        """Return whether the ranks see different tokens, and what gives the factor on the sum of their gradients."""
        raise NotImplementedError

    def _parts(self, module: Any) -> list[nn.Module]:
        return [module]

    def _check(self, module: Any, mesh: DeviceMesh) -> None:
        pass

    def _change(self, module: Any, mesh: DeviceMesh) -> None:
        raise NotImplementedError

    def _place(self, module: nn.Module, names: Sequence[str], placement: Placement) -> list[str]:
        """Make DTensors of those of these names that are parameters with no style yet, and return them."""
        own = _private.parameters(module)
        placed = [name for name in names if own.get(name) is not None and not ties.is_styled(module, name)]
        for name in placed:
            setattr(module, name, self._ties.successor(module, name, placement))
        return placed

    def _replicate(self, module: nn.Module, summed: bool, scale: Callable[[], float] | None = None) -> None:
        """Replicate every parameter that has no style yet."""
        for part in module.modules():
            if placed := self._place(part, list(_private.parameters(part)), Replicate()):
                shards.LocalParameters(part, placed, summed, scale)


class Replicated(_Style):
    """Gives every rank the whole of any module, such as an embedding or a norm, as DTensors on the mesh.

    Args:
        sum_gradients: for ranks that see different tokens, as under sequence parallelism.
    """

    def __init__(self, *, sum_gradients: bool = True) -> None:
        self.sum_gradients = sum_gradients

    def _change(self, module: nn.Module, mesh: DeviceMesh) -> None:
        self._replicate(module, self.sum_gradients)
        Streams(module, mesh, shared=not self.sum_gradients)
        if self.sum_gradients and next(module.parameters(), None) is not None:
            _mark_sum(module, mesh)

    def _sum(self, module: Any) -> tuple[bool, None]:
        return self.sum_gradients, None


class ExpertParallel(_Style):
    """Spreads experts over the ranks, each of which brings its own tokens.

    It takes an `Experts`, an `MoE`, or the experts of a transformers model that has been through `convert`.

    Args:
        capacity: how many slots a rank may send to each rank in a call. With it, nothing is read on the host.
        chunks: in how many parts the tokens travel, so that the experts work on one while others are on their way. By
            default, as many as pay for themselves on NVLink. With 1, the device waits while the host reads the sizes,
            but no memory is kept spare. With a `capacity` there is one.
        average: whether the gradients are those of the mean of the ranks' losses, as under DDP and FSDP, or of their
            sum. By default the mean, unless other styles in the model take the sum over the same ranks.
    """

    _KINDS = (Experts, MoE)

    def __init__(self, *, capacity: int | None = None, chunks: int | None = None, average: bool | None = None) -> None:
        self.capacity = None if capacity is None else checks.count("capacity", capacity, 1)
        self.chunks = None if chunks is None else checks.count("chunks", chunks, 1, MAX_CHUNKS)
        if capacity is not None and chunks not in (None, 1):
            raise ValueError(f"with a capacity the tokens travel in one chunk, got chunks={chunks}")
        self.average = average

    def _takes(self, module: nn.Module) -> bool:
        return super()._takes(module) or is_experts(module)

    def _check(self, module: Any, mesh: DeviceMesh) -> None:
        if is_experts(module):
            check_converted(module)
        else:
            _exactly(module.experts if isinstance(module, MoE) else module, Experts)

    def _change(self, module: Any, mesh: DeviceMesh) -> None:
        experts: Any = module.experts if isinstance(module, MoE) else module
        self._place(experts, list(_private.parameters(experts)), Shard(0))
        spread(experts, mesh, self.capacity, self.chunks, self.average)
        self._replicate(module, *self._sum(module))

    def _sum(self, module: Any) -> tuple[bool, Callable[[], float]]:
        experts: Any = module.experts if isinstance(module, MoE) else module
        return True, experts.gradient_scale


class _TensorStyle(_Style):
    def __init__(
        self, *, sequence_dim: int | None = None, context: CommContext | None = None, algo: str = "default"
    ) -> None:
        if sequence_dim is not None and type(sequence_dim) is not int:
            raise TypeError(f"sequence_dim must be an int or None, got {type(sequence_dim).__name__}")
        if sequence_dim == -1:
            raise ValueError("sequence_dim must be a leading axis of the input, got -1")
        if context is not None and not isinstance(context, CommContext):
            raise TypeError(f"context must be a CommContext or None, got {type(context).__name__}")
        if algo not in ALGORITHMS or (context is None and algo != "default"):
            raise ValueError(f"algo must be 'default' or, with a context, one of {list(ALGORITHMS)}, got {algo!r}")
        self.sequence_dim, self.context, self.algo = sequence_dim, context, algo

    def _check(self, module: Any, mesh: DeviceMesh) -> None:
        if self.context is not None:
            given, wanted = (dist.get_process_group_ranks(group) for group in (self.context.group, mesh.get_group()))
            if given != wanted:
                raise ValueError(f"context must have the mesh's ranks, {wanted}, got {given}")
        for part in self._parts(module):
            children = filter(None, map(_private.children(part).get, _LINEARS))
            for layer in [part] if isinstance(part, Linear) else children:
                _exactly(layer, Linear)

    def _sum(self, module: Any) -> tuple[bool, None]:
        return self.sequence_dim is not None, None

    def _column(self, layer: Any, mesh: DeviceMesh, dim: int | None, parts: Sequence[int] | None = None) -> None:
        kind = ShardedLinear if parts is None else InterleavedLinear
        if parts is None:
            self._place(layer, kind.NAMES, Shard(0))
        else:
            for old, new in zip(ShardedLinear.NAMES, kind.NAMES, strict=True):
                given = _private.parameters(layer)[old] is not None
                layer.register_parameter(
                    new, self._ties.successor(layer, old, Shard(0), tuple(parts)) if given else None
                )
                del _private.parameters(layer)[old]
            layer.parts = tuple(parts)
        layer.__class__, layer.split = kind, Split(mesh, True, dim, self.context, self.algo)
        if dim is not None:
            _mark_sum(layer, mesh)

    def _row(self, layer: Any, mesh: DeviceMesh, dim: int | None, **options: bool) -> None:
        self._place(layer, ["weight"], Shard(1))
        self._place(layer, ["bias"], Replicate())
        layer.__class__, layer.split = ShardedLinear, Split(mesh, False, dim, self.context, self.algo, **options)
        if dim is not None:
            _mark_sum(layer, mesh)

    def _norm(self, norm: nn.Module) -> None:
        self._replicate(norm, self.sequence_dim is not None)


class ColumnParallel(_TensorStyle):
    """Splits a `Linear` or a `LayerNormLinear` by its outputs: [..., K] -> [..., N / P].

    Args:
        sequence_dim: the axis along which the input is split into equal parts, which the layer gathers.
        parts: for joined weights, the rows that each has in a unit that no rank may split, such as (1, 1) for gate and
            up. A rank's output is then its share of each, joined.
        context, algo: a `CommContext` over the mesh, to overlap forward's collective with its GEMM.
    """

    _KINDS = (Linear, LayerNormLinear)

    def __init__(self, *, parts: Sequence[int] | None = None, **options: Any) -> None:
        super().__init__(**options)
        self.parts = None if parts is None else [checks.count("each of parts", part, 1) for part in parts]
        if self.parts == []:
            raise ValueError("parts must have at least one size, or be None")

    def _check(self, module: Any, mesh: DeviceMesh) -> None:
        super()._check(module, mesh)
        outputs = getattr(module, "linear", module).out_features
        if self.parts is not None and outputs % (unit := sum(self.parts) * mesh.size()):
            raise ValueError(f"out_features must be a multiple of sum(parts) times the ranks, {unit}, got {outputs}")

    def _change(self, module: Any, mesh: DeviceMesh) -> None:
        if isinstance(module, LayerNormLinear):
            self._norm(module.norm)
        self._column(getattr(module, "linear", module), mesh, self.sequence_dim, self.parts)


class RowParallel(_TensorStyle):
    """Splits a `Linear` by its inputs: [..., K / P] -> [..., N]. A `LayerNormLinear` takes the whole [..., K].

    Args:
        sequence_dim: the axis along which the output is scattered in equal parts.
        context, algo: as in `ColumnParallel`.
    """

    _KINDS = (Linear, LayerNormLinear)

    def _change(self, module: Any, mesh: DeviceMesh) -> None:
        if normed := isinstance(module, LayerNormLinear):
            self._replicate(module.norm, False)
        self._row(getattr(module, "linear", module), mesh, self.sequence_dim, whole_input=normed)


class TensorParallel(_TensorStyle):
    """Splits a `LayerNormMLP`, an `Attention` or a `TransformerLayer` into column layers and row layers.

    A layer's experts get `ExpertParallel` under sequence parallelism, and are replicated without it. If they have that
    style already they keep it.

    Args:
        sequence_dim: the axis along which input and output are split into equal parts.
        context, algo: as in `ColumnParallel`.
    """

    _KINDS = (LayerNormMLP, Attention, TransformerLayer)

    def _parts(self, module: Any) -> list[nn.Module]:
        if not isinstance(module, TransformerLayer):
            return [module]
        return [part for part in module.children() if part is not module.moe or _sharded_experts(module) is None]

    def _check(self, module: Any, mesh: DeviceMesh) -> None:
        super()._check(module, mesh)
        for part in self._parts(module):
            if isinstance(part, Attention):
                _divides("num_kv_heads", part.num_kv_heads, mesh)
            elif isinstance(part, LayerNormMLP) and Activation.named(part.activation).inputs == 2:
                _divides("a gated ffn_hidden_size", part.fc2.in_features, mesh)
            elif isinstance(part, MoE):
                _exactly(part.experts, Experts)
            elif any(isinstance(inner, Attention) for inner in part.modules()):
                raise TypeError(f"a {type(part).__name__} hides the layer's Attention; apply the style before wrapping")
        # Without sequence parallelism the ranks bring the same tokens, whose gradients must count once.
        experts, same = _sharded_experts(module), self.sequence_dim is None
        if experts is not None and experts.mesh == mesh and experts.average not in (None, same):
            raise ValueError(f"with sequence_dim={self.sequence_dim}, the experts need ExpertParallel(average={same})")

    def _change(self, module: Any, mesh: DeviceMesh) -> None:
        for part in self._parts(module):
            if isinstance(part, Attention):
                self._attention(part, mesh)
            elif isinstance(part, LayerNormMLP):
                self._mlp(part, mesh)
            elif isinstance(part, MoE) and self.sequence_dim is not None:
                style = ExpertParallel(average=False)
                style._ties = self._ties
                style._change(part, mesh)
            else:
                self._norm(part)
        if (experts := _sharded_experts(module)) is not None:
            # If only the experts had a style, the router has none yet.
            self._norm(module.moe)
            if experts.mesh == mesh:
                experts.average = self.sequence_dim is None
        if isinstance(module, TransformerLayer):
            Streams(module, mesh, shared=self.sequence_dim is None)

    def _mlp(self, mlp: Any, mesh: DeviceMesh) -> None:
        # The order of the tokens in between does not matter, and along the first axis they need no copy.
        dim = None if self.sequence_dim is None else 0
        joined = Activation.named(mlp.activation).inputs == 2 and not mlp.interleaved
        self._norm(mlp.norm)
        self._column(mlp.fc1, mesh, dim, (1, 1) if joined else None)
        self._row(mlp.fc2, mesh, dim, compares=False)
        if joined:
            mlp.interleaved, mlp.fc1.joins = True, False
        fuse(mlp)

    def _attention(self, attention: Any, mesh: DeviceMesh) -> None:
        dim, size, ranks = self.sequence_dim, attention.head_dim, mesh.size()
        if attention.cross:
            self._column(attention.q, mesh, dim)
            self._column(attention.kv, mesh, dim, (size, size))
        else:
            self._column(attention.qkv, mesh, dim, (attention.num_heads // attention.num_kv_heads * size, size, size))
        self._row(attention.out, mesh, dim, compares=False)
        Streams(attention, mesh, shared=False)
        # Each rank's heads add to the gradients of the norms that all heads share.
        if norms := self._place(attention, ["q_norm_weight", "k_norm_weight"], Replicate()):
            shards.LocalParameters(attention, norms, True)
        if sinks := self._place(attention, ["sinks"], Shard(0)):
            shards.LocalParameters(attention, sinks, False, whole=False)
        if attention.alibi is not False:
            device = torch.device(mesh.device_type)
            slopes: Any = alibi_slopes(attention.alibi, attention.num_heads, device)
            attention.alibi = slopes.to(device).chunk(ranks)[mesh.get_local_rank()]
        attention.num_heads //= ranks
        attention.num_kv_heads //= ranks
        fuse(attention)


def _mark_sum(module: Any, mesh: DeviceMesh) -> None:
    """Let the model's experts know that this module's gradients are a sum over these ranks, so that theirs match."""
    module._sums_over = [*getattr(module, "_sums_over", ()), ranks_of(mesh)]


def _sharded_experts(layer: nn.Module) -> ShardedExperts | None:
    experts = getattr(getattr(layer, "moe", None), "experts", None)
    return experts if isinstance(experts, ShardedExperts) else None


def _exactly(module: nn.Module, kind: type) -> None:
    if type(module) is not kind:
        name = f"{type(module).__module__}.{type(module).__name__}"
        raise TypeError(f"a style would drop the methods of {name}; it needs Octavo's plain {kind.__name__}")


def _divides(name: str, size: int, mesh: DeviceMesh) -> None:
    if size % mesh.size():
        raise ValueError(f"{name} must divide among {mesh.size()} ranks, got {size}")
