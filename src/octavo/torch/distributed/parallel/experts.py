"""Experts that are spread over ranks: what `ExpertParallel` makes of Octavo's own, and of converted ones."""

import math
from collections.abc import Callable
from typing import Any, Self

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Shard, distribute_tensor

from octavo.formats import Format, cdiv
from octavo.recipes import Recipe
from octavo.torch import _private, backends, checks
from octavo.torch.conversion import classes, gates, lora
from octavo.torch.conversion import experts as converted
from octavo.torch.conversion.packed import Packed
from octavo.torch.distributed.parallel import costs, exchange, relatives, routes, shards, travel
from octavo.torch.nn import decoding
from octavo.torch.nn.base import QuantizedModule
from octavo.torch.nn.moe import Experts, is_fused
from octavo.torch.ops import arguments
from octavo.torch.ops.linear.options import resolve
from octavo.torch.ops.moe.api import moe
from octavo.torch.ops.moe.layer import ForwardCopy
from octavo.torch.quantized import Quantized


class Spread(QuantizedModule):
    """A block of the experts. Each rank brings its own tokens, as many as it likes.

    Attributes:
        average: as in `ExpertParallel`. None is settled at the first call.
        overflow: a bool on the device, set on every rank when a slot does not fit `capacity`, and never cleared.
    """

    mesh: DeviceMesh
    capacity: int | None
    chunks: int | None = None
    average: bool | None
    overflow: Tensor
    fast_decoding = False

    def _sizes(self) -> tuple[int, int]:
        """Return the number of experts on all ranks, and the width of a token."""
        raise NotImplementedError

    def _form(self) -> tuple[bool, bool]:
        """Return whether `moe` runs the experts, and if so whether they read only the quantised rows."""
        raise NotImplementedError

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor, **options: Any) -> Tensor:
        """Run the experts of a `_local` view. `options` are those of `moe`."""
        raise NotImplementedError

    def _spread(self, x: Tensor, ids: Tensor, weights: Tensor, adapters: lora.Adapters | None = None) -> Tensor:
        experts, hidden = self._sizes()
        checks.ranked("x", x, "[T, H]", 2, 2)
        checks.like("x", x, (x.shape[0], hidden), self.overflow.device)
        checks.ranked("expert_ids", ids, "[T, k]", 2, 2, dtypes=checks.INTEGERS)
        checks.like("expert_ids", ids, (x.shape[0], ids.shape[1]), x.device)
        checks.at_most("the number of elements of expert_ids", ids.numel(), checks.MAX_DIMENSION)
        checks.shaped("expert_weights", weights, ids.shape, x.device)

        group, local, weights = self.mesh.get_group(), self._local(), weights.float()
        ranks, parameters = group.size(), [*self.parameters()]
        factors = [factor for each in (adapters or {}).values() for factor in each[:2]]
        trained = any(each.requires_grad for each in (*parameters, *factors))
        own, share = routes.Needs.of(x, weights, trained, decoding.applies(self, x)), cdiv(experts, ranks) or 1
        first, (by_moe, fused) = group.rank() * share, self._form()
        elements = sum(map(Tensor.numel, parameters))
        chunks = self.chunks or costs.best_chunks(*ids.shape, hidden, experts, elements, ranks)
        terms = routes.Terms.of(group, ids, self.capacity, chunks, own)
        route = (routes.sort if self.capacity is None else routes.sort_within)(terms, ids, share)
        if route.lost is not None:
            overflow = route.lost.any().int()
            dist.all_reduce(overflow, dist.ReduceOp.MAX, group)
            self.overflow |= overflow.bool()
        # A rank with no tokens takes the dtype of the others'.
        needs, x = terms.needs, x.to(checks.FLOATS[terms.needs.dtype])
        # Adapters read both unquantised.
        formats = self._formats(needs.experts) if by_moe and not (needs.decoding or adapters) else (None, None)

        options: dict[str, Any] = {"recipe": None} if needs.decoding else {}
        if adapters:
            mine = slice(first, first + share)
            options["adapters"] = {name: (a[mine], b[mine], scale) for name, (a, b, scale) in adapters.items()}

        def run(copies: Tensor, ids: Tensor, weights: Tensor, q: Quantized | None) -> Any:
            for state in filter(None, map(local._state, self._STATES)):
                state._parts += 1
            y = local._run(copies, ids, weights, **options, **({} if q is None else {"quantized_x": q}))
            return y.to(arguments.output_dtype(x))

        def prepare() -> exchange.Experts:
            if fused and not needs.decoding and terms.chunks != routes.ROOMY:
                local._copy_of = self._ready(local).get
            return run

        # Through this, a rank whose own inputs need no gradient still joins in the exchange of the others'.
        down = local.down_proj
        anchor = down if down.requires_grad else x.new_empty(0, requires_grad=needs.x or needs.weights)
        sparse = fused and not self.main_grad and self.defer is None
        sparse = sparse and backends.choose(x.device, not down.numel(), plain=True) == "hopper"
        y = exchange.Journey(terms, route, first, share, fused, sparse, formats).make(x, weights, anchor, prepare)
        return y if route.lost is None else y + torch.where(route.lost, math.nan, 0.0).to(y.dtype)[:, None]

    def _ready(self, local: Any) -> dict[str, Quantized]:
        """Return the weights quantised for all chunks' forward, unless they have copies already."""
        copies = {name: self._copy_of(name) for name in self._STATES.values()}
        views = local._weights_to_cache() if None in copies.values() else {}
        return {name: copy or ForwardCopy.of(views[name]) for name, copy in copies.items()}

    def _formats(self, trained: bool) -> tuple[Format | None, Format | None]:
        """Return the formats in which tokens and the results' gradients travel, where that changes no operand."""
        recipe = resolve(self.recipe)
        if not isinstance(recipe, Recipe):
            return None, None
        for_dy, for_x = recipe.wgrad or (None, None)

        def exact(rows: Format, columns: Format | None) -> bool:
            return rows.per_line and not recipe.hadamard and travel.survives(rows, columns)

        x, dy = (None if pair is None else pair[0] for pair in (recipe.fprop, recipe.dgrad))
        x_travels = x is not None and (exact(x, for_x) or (x.per_line and not (trained or recipe.whole_axis)))
        # A bias sums the gradient as it is.
        plain = getattr(self, "down_proj_bias", None) is None and not recipe.stochastic_rounding
        return x if x_travels else None, dy if dy is not None and plain and exact(dy, for_dy) else None

    def _local(self) -> Any:
        """Return a view of this module whose parameters and scales are the rank's own, as plain tensors."""
        view, scale = _private.shallow_copy(self), self.gradient_scale()
        parameters = _private.parameters(view)
        parameters.update({name: shards.local(each, scale=scale) for name, each in parameters.items()})
        for name in filter(self._state, self._STATES):
            state = _private.children(view)[name] = _private.shallow_copy(self._state(name))
            _private.buffers(state).update({key: _private.local(x) for key, x in _private.buffers(state).items()})
        # A copy follows the parameter itself.
        vars(view)["_copy_of"] = self._copy_of
        return view

    def gradient_scale(self) -> float:
        """Return the factor on the sum of the ranks' gradients."""
        if self.average is None:
            family = relatives.family(self)
            sums = {ranks for part in family for ranks in getattr(part, "_sums_over", ())}
            for part in family:
                if isinstance(part, Spread) and part.average is None:
                    part.average = ranks_of(part.mesh) not in sums
        return 1 / self.mesh.size() if self.average else 1.0

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name in ("mesh", "recipe"):
            # As DTensors, each expert's scales follow it through a checkpoint.
            for state in filter(None, map(self._state, self._STATES)):
                for key, buffer in list(state.named_buffers()):
                    if not isinstance(buffer, DTensor):
                        setattr(state, key, distribute_tensor(buffer, self.mesh, [Shard(1)], src_data_rank=None))

    def _weights_to_cache(self) -> dict[str, Tensor]:
        # In inference mode, PyTorch can make no view of a DTensor that was made outside it.
        with torch.inference_mode(False):
            return super()._weights_to_cache()

    def _apply(self, fn: Callable[[Tensor], Tensor], recurse: bool = True) -> Self:
        unset = self.overflow.is_meta
        super()._apply(fn, recurse)
        if unset:
            self.overflow.zero_()
        return self

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, ranks={self.mesh.size()}, capacity={self.capacity}, average={self.average}"


class ShardedExperts(Spread, Experts):
    @shards.eager
    def forward(self, x: Tensor, expert_ids: Tensor, expert_weights: Tensor) -> Tensor:
        return self._spread(x, expert_ids, expert_weights)

    def _sizes(self) -> tuple[int, int]:
        return self.num_experts, self.hidden_size

    def _form(self) -> tuple[bool, bool]:
        return True, is_fused(self, self.activation, self.interleaved)

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor, **options: Any) -> Tensor:
        options |= {"gate_up_bias": self.gate_up_proj_bias, "down_bias": self.down_proj_bias}
        return moe(x, ids, weights, self.gate_up_proj, self.down_proj, **self._options() | options)


class ShardedConverted(Spread, converted.ConvertedExperts):
    """What a transformers experts class with a gate is combined with."""

    fast_decoding = True

    @shards.eager
    def forward(
        self, hidden_states: Tensor, top_k_index: Tensor, top_k_weights: Tensor, adapters: lora.Adapters | None = None
    ) -> Tensor:
        return self._spread(hidden_states, top_k_index, top_k_weights, adapters).to(hidden_states.dtype)

    def _sizes(self) -> tuple[int, int]:
        shape = _private.parameters(self)["down_proj"].shape  # type: ignore[union-attr]
        return shape[0], shape[2 if self.is_transposed else 1]

    def _form(self) -> tuple[bool, bool]:
        activation, interleaved = gates.recognise(self)
        if activation is None:
            return bool(self.has_gate), False
        return True, is_fused(self, activation, interleaved)

    def _run(self, x: Tensor, ids: Tensor, weights: Tensor, **options: Any) -> Tensor:
        names = converted.weight_names(self)
        stacks = [self._stack(name) for name in names]
        if "recipe" in options:
            return converted.decode(self, x, ids, weights, stacks, options.get("adapters"))
        copies, states = tuple(map(self._copy_of, names)), (self._state("gate_up_scaling"), self._state("down_scaling"))
        options |= {"recipe": self.recipe, "main_grad": self.main_grad, "defer": self.defer}
        return converted.run(self, x, ids, weights, stacks, copies, states, **options)

    def __setstate__(self, state: dict[str, Any]) -> None:
        super().__setstate__(state)
        lora.serve(_takes_adapters)


class ShardedUngated(ShardedConverted, converted.ConvertedUngatedExperts):
    """The same for a class with no gate."""


def _takes_adapters(module: nn.Module) -> bool:
    return isinstance(module, ShardedConverted)


def check_converted(module: Any) -> None:
    """Raise unless `spread` can take these experts of a transformers model."""
    name = type(module).__name__
    if not isinstance(module, converted.ConvertedExperts):
        raise TypeError(f"ExpertParallel takes a {name} once it is converted; call ot.convert on the model first")
    if isinstance(module, Packed):
        raise TypeError(f"ExpertParallel cannot split this {name}'s packed weights; call checkpoints.unpack first")
    if classes.patched(module):
        raise TypeError(f"this {name} has a forward of its own, which would not exchange its tokens")


def spread(module: Any, mesh: DeviceMesh, capacity: int | None, chunks: int | None, average: bool | None) -> None:
    """Give experts whose parameters are sharded over `mesh` the methods that go with that."""
    if isinstance(module, Experts):
        module.__class__ = ShardedExperts
    else:
        classes.become(module, ShardedConverted if module.has_gate else ShardedUngated)
        lora.serve(_takes_adapters)
    module.mesh, module.capacity, module.chunks, module.average = mesh, capacity, chunks, average
    flag = torch.zeros((), dtype=torch.bool, device=module.down_proj.device)
    module.register_buffer("overflow", flag, persistent=False)


def ranks_of(mesh: DeviceMesh) -> frozenset[int]:
    return frozenset(dist.get_process_group_ranks(mesh.get_group()))
