"""What a GEMM does with a mesh axis before and after it multiplies."""

import enum
from collections.abc import Sequence
from dataclasses import dataclass
from typing import NamedTuple

import jax

from octavo.jax import spelling


class CollectiveOp(enum.Enum):
    NONE = "none"
    ALL_GATHER = "all_gather"
    REDUCE_SCATTER = "reduce_scatter"


@dataclass(frozen=True)
class CollectiveOpSet:
    """The collectives of a GEMM, on the mesh that `jax.set_mesh` has set. Each one's gradient uses the other.

    Attributes:
        input_op: ALL_GATHER gathers the left operand's token axis over `mesh_axis`.
        output_op: REDUCE_SCATTER sums the product over `mesh_axis`, and scatters its token axis.
        token_axis: the token axis among the left operand's dimensions. By default it is the last free one.
    """

    input_op: CollectiveOp = CollectiveOp.NONE
    output_op: CollectiveOp = CollectiveOp.NONE
    mesh_axis: str = ""
    token_axis: int | None = None

    def __post_init__(self) -> None:
        for name, allowed in (("input_op", CollectiveOp.ALL_GATHER), ("output_op", CollectiveOp.REDUCE_SCATTER)):
            op = getattr(self, name)
            if not isinstance(op, CollectiveOp):
                raise TypeError(f"{name} must be a CollectiveOp, got {op!r}")
            if op not in (CollectiveOp.NONE, allowed):
                raise ValueError(f"{name} must be NONE or {allowed.name}, got {op.name}")
        if not isinstance(self.mesh_axis, str):
            raise TypeError(f"mesh_axis must be the name of one mesh axis, got {self.mesh_axis!r}")
        if (self.gathers or self.scatters) and not self.mesh_axis:
            raise ValueError("mesh_axis must name the mesh axis that the collective runs over, got ''")
        if self.token_axis is not None and type(self.token_axis) is not int:
            raise TypeError(f"token_axis must be an int or None, got {self.token_axis!r}")

    @property
    def gathers(self) -> bool:
        return self.input_op is CollectiveOp.ALL_GATHER

    @property
    def scatters(self) -> bool:
        return self.output_op is CollectiveOp.REDUCE_SCATTER


@spelling.known
class Ring(NamedTuple):
    """A checked `CollectiveOpSet`, for one GEMM. The default has no collective."""

    axis: str = ""
    gathers: bool = False
    scatters: bool = False
    tokens: int = 0  # the token axis of the left operand
    # Whether the right operand's last free dimension is split over `axis`, as in a column-parallel layer.
    columns: bool = False


class Split(NamedTuple):
    """A dimension's length, in units that cannot be split, and the Explicit axes that split it."""

    length: int = 0
    axes: tuple[str, ...] = ()


def checked(ops: object) -> CollectiveOpSet:
    if ops is not None and not isinstance(ops, CollectiveOpSet):
        raise TypeError(f"collective_op_set must be a CollectiveOpSet or None, got {type(ops).__name__}")
    return ops or CollectiveOpSet()


def ring(ops: object, shape: Sequence[int], free: Sequence[int], contracted: Sequence[int], columns: Split) -> Ring:
    """Check `ops` against the mesh and a left operand of `shape`. `columns` is the right one's last free dimension."""
    ops, mesh = checked(ops), jax.sharding.get_abstract_mesh()
    if not (ops.gathers or ops.scatters):
        return Ring()
    axis = ops.mesh_axis
    if axis not in mesh.axis_names:
        raise ValueError(
            f"mesh_axis must be one of {list(mesh.axis_names)}, the axes set by jax.set_mesh, got {axis!r}"
        )
    tokens = max(free, default=None) if ops.token_axis is None else ops.token_axis
    if tokens is None or (tokens + len(shape) if tokens < 0 else tokens) not in free:
        raise ValueError(f"token_axis must be one of the left operand's free axes, {list(free)}, got {tokens}")
    size, manual = mesh.shape[axis], axis in mesh.manual_axes
    if manual and ops.gathers and ops.scatters:
        raise ValueError(f"inside shard_map over {axis!r}, one GEMM takes ALL_GATHER or REDUCE_SCATTER, got both")
    if shape[tokens] % size and (ops.scatters or not manual):
        raise ValueError(f"the token axis must divide into the {size} devices of {axis!r}, got length {shape[tokens]}")
    if ops.scatters and not manual and (not contracted or shape[contracted[0]] % size):
        lengths = [shape[each] for each in contracted]
        raise ValueError(f"the first contracted axis must divide into the {size} devices of {axis!r}, got {lengths}")
    # Auto axes hide the sharding, and a split is what a gather is for.
    split = axis in columns.axes if axis in mesh.explicit_axes else columns.length > 0
    gathers = ops.gathers and not ops.scatters
    return Ring(
        axis, gathers, ops.scatters, tokens % len(shape), gathers and (manual or (split and columns.length % size == 0))
    )
