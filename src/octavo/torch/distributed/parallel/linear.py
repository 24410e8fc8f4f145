"""Linear layers whose weights are split over ranks."""

import contextlib
from collections.abc import Iterator, Mapping
from typing import Any, ClassVar, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh

from octavo.formats import cdiv
from octavo.recipes import UNQUANTIZED, Recipe
from octavo.torch import _private, autograd, checks, host, recompute
from octavo.torch.distributed.context import CommContext
from octavo.torch.distributed.parallel import shards
from octavo.torch.distributed.parallel.products import Call, Product
from octavo.torch.nn import parameters
from octavo.torch.nn.linear import Linear
from octavo.torch.nn.patches import describe_recipe
from octavo.torch.nn.sharded import SumGradient
from octavo.torch.ops import arguments
from octavo.torch.ops.linear import delayed
from octavo.torch.ops.linear.history import UNSET
from octavo.torch.ops.linear.options import AnyRecipe, Options, checked, resolve
from octavo.torch.ops.quantize.api import draw_seed
from octavo.torch.quantized import Quantized


class Split(NamedTuple):
    """How a layer is split: by its outputs if `column`, else by its inputs."""

    mesh: DeviceMesh
    column: bool
    sequence_dim: int | None
    context: CommContext | None
    algo: str
    # Whether a row layer is given every feature, and picks its own.
    whole_input: bool = False
    # Whether the ranks compare their inputs. A row layer need not, after a column layer that has.
    compares: bool = True


class ShardedLinear(Linear):
    """What `ColumnParallel` and `RowParallel` turn a `Linear` into."""

    NAMES: ClassVar[tuple[str, str]] = ("weight", "bias")
    split: Split

    def forward(self, input: Tensor) -> Tensor:
        return self._product(input)  # type: ignore[no-any-return]

    @shards.eager
    def _product(self, x: Tensor) -> Tensor:
        mesh, column, dim, context, algo, whole, _ = self.split
        group, name = mesh.get_group(), self.NAMES[0]
        recipe = built_in(self.recipe)
        weight = shards.local(getattr(self, name))
        bias = shards.local(getattr(self, self.NAMES[1]), summed=dim is not None and not column)
        self.agree(x, weight)
        if whole:
            first = mesh.get_local_rank() * cdiv(self.in_features, mesh.size())
            x = SumGradient.apply(x, group)[..., first : first + weight.shape[1]]
        options = checked(name, weight, recipe, self._state("scaling"), None, self.main_grad, self.defer)
        return product(x, weight, bias, self._copy_of(name), recipe, options, group, column, dim, context, algo)

    def agree(self, x: Tensor, weight: Tensor, fused: bool = False) -> bool:
        """Check a call with this rank's `weight`, also against the other ranks'. Return whether all can run `fused`."""
        group = self.split.mesh.get_group()

        def tell(words: str, vote: bool) -> list[Any]:
            return host.exchange(group, [words, vote]) if self.split.compares else [[words, vote]]

        try:
            self._check(x, weight)
            words = [f"tokens {list(x.shape[:-1])} in {x.dtype}", f"a result in {arguments.output_dtype(x)}"]
        except (TypeError, ValueError, RuntimeError) as error:
            tell(f"an error: {str(error)[:80]}", False)
            raise
        # Which collectives backward runs depends on these.
        wanted = {"input": x, "weight": weight} if torch.is_grad_enabled() else {}
        words += [f"a gradient for the {name}" for name, each in wanted.items() if each.requires_grad]
        told = tell(", ".join(words), fused)
        host.same([each for each, _ in told])
        return all(vote for _, vote in told)

    @contextlib.contextmanager
    def agreed(self) -> Iterator[None]:
        """Make the call on which the ranks have just agreed, without comparing it again."""
        split, self.split = self.split, self.split._replace(compares=False)
        try:
            yield
        finally:
            self.split = split

    def _check(self, x: Tensor, weight: Tensor) -> None:
        mesh, column, dim, *_, whole, _ = self.split
        checks.tensor("input", x)
        if hasattr(x, "to_local"):
            raise TypeError("input must be this rank's plain tensor, got a DTensor")
        checks.dimensions("input", x.shape, "[..., K]", 1)
        checks.like("input", x, (*x.shape[:-1], self.in_features if whole else weight.shape[1]), weight.device)
        if dim is not None:
            if not -x.ndim <= dim < x.ndim - 1:
                raise ValueError(f"sequence_dim must be a leading axis of the input {list(x.shape)}, got {dim}")
            if not column and x.shape[dim] % mesh.size():
                raise ValueError(f"the sequence must divide among {mesh.size()} ranks, got length {x.shape[dim]}")

    def reset_parameters(self) -> None:
        parameters.reset(*(getattr(self, name) for name in self.NAMES))

    def _weights_to_cache(self) -> dict[str, Tensor]:
        return {self.NAMES[0]: getattr(self, self.NAMES[0])}

    def extra_repr(self) -> str:
        return (
            f"in_features={self.in_features}, out_features={self.out_features}, "
            f"bias={getattr(self, self.NAMES[1]) is not None}, {describe_recipe(self)}, "
            f"{'columns' if self.split.column else 'rows'} over {self.split.mesh.size()} ranks"
        )


def built_in(recipe: AnyRecipe) -> Recipe:
    resolved = resolve(recipe) or UNQUANTIZED
    if not isinstance(resolved, Recipe):
        raise TypeError(f"a tensor-parallel layer needs a Recipe or None, got {type(resolved).__name__}")
    return resolved


def product(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None,
    ready: Quantized | None,
    recipe: Recipe,
    options: Options,
    group: dist.ProcessGroup,
    column: bool,
    dim: int | None,
    context: CommContext | None = None,
    algo: str = "default",
) -> Tensor:
    """A column or row layer on this rank's plain tensors, which have been checked. `dim` is the sequence's axis."""
    state, dtype, trained = options.state, arguments.output_dtype(x), weight.requires_grad and torch.is_grad_enabled()
    if state is not None:
        _share_scales(state, group, dim is not None)
    learns = autograd.grads(x, weight, bias) is not None
    factors = None if state is None else delayed.factors(state, learns)
    settled = state is not None and learns and _is_settled(state)
    seed = draw_seed(None, x.device) if recipe.stochastic_rounding else None
    call = Call(group, column, dim is not None, context, algo, recipe, dtype, trained, options, factors, settled, seed)
    if dim is None:
        y: Tensor = Product.apply(arguments.as_matrix(x), weight, bias, ready, call)
        return y.view(*x.shape[:-1], y.shape[1])
    # With the sequence first, each rank's tokens are one block of rows.
    x = x.movedim(dim, 0)
    y = Product.apply(x.flatten(0, -2), weight, bias, ready, call)
    length = len(x) * group.size() if column else len(x) // group.size()
    y = y.view(length, *x.shape[1:-1], y.shape[1]).movedim(0, dim)
    return y if column else y.contiguous()


def _share_scales(state: delayed.DelayedState, group: dist.ProcessGroup, gathers: bool) -> None:
    """Rows that are gathered in FP8 come without their scale, so each rank must have worked out the same one."""
    own = state.process_group
    if own is None:
        state.process_group = group
    elif gathers and own is not group:
        given, needed = (dist.get_process_group_ranks(each) for each in (own, group))
        if not set(given) >= set(needed):
            raise ValueError(f"with sequence_dim, scaling.process_group must include the ranks {needed}, got {given}")


def _is_settled(state: delayed.DelayedState) -> bool:
    """Whether a call's factors all come from a history, so that the ranks need not measure its tensors together.

    The host reads them at calls 2, 4, 8 and so on, until they do. Only a reset or a load unsets them, and counts as
    a write. The ranks have the same factors, and so the same answer.
    """
    factors = state.factors
    mark, calls, since = vars(state).get("_settling", (None, 0, 0))
    if mark != (now := (id(factors), 0 if factors.is_inference() else _private.version(factors))):
        calls = since = 0
    if recompute.running():
        # It repeats the factors of one of the latest calls.
        return bool(since and calls - since >= delayed.MAX_IN_FLIGHT)
    calls += 1
    capturing = factors.is_cuda and torch.cuda.is_current_stream_capturing()
    if not since and calls > 1 and calls.bit_count() == 1 and not capturing and (factors != UNSET).all():
        since = calls
    vars(state)["_settling"] = now, calls, since
    return since > 0 and not capturing


class InterleavedLinear(ShardedLinear):
    """A column layer of joined weights, such as q, k and v, whose rows take turns so that each rank has some of each.

    That order is the same for any number of ranks. It has its own names, so a plain weight cannot load in its place.
    """

    NAMES = ("interleaved_weight", "interleaved_bias")
    _STATES: ClassVar[Mapping[str, str]] = {"scaling": NAMES[0]}
    parts: tuple[int, ...]
    # Whether what follows wants the outputs joined, as those of the plain layer are.
    joins: bool = True

    def forward(self, input: Tensor) -> Tensor:
        y = super().forward(input)
        return shards.separate(y, self.parts, -1) if self.joins else y
