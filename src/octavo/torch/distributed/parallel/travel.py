"""Which quantised rows can go to other ranks in place of their tensor, and how they are gathered."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from octavo.formats import Format
from octavo.torch import codes
from octavo.torch.distributed import collectives
from octavo.torch.distributed.chunks import raw
from octavo.torch.quantized import Quantized


def survives(rows: Format, columns: Format | None) -> bool:
    """Whether a copy in `rows` can be quantised again to `columns`, for a weight gradient, with no second rounding."""
    if columns is None or rows.packed or rows.element != columns.element:
        return False
    if rows.per_tensor:
        return rows.key == columns.key
    # Between powers of two only exponents shift. The OCP rule is left out, since it saturates.
    return all(format.scale in ("pow2", "e8m0") for format in (rows, columns))


def values(q: Quantized) -> Tensor:
    """`dequantize` for FP8 rows [T, C] under powers of two, in BF16, which holds them, and with no wider temporary."""
    length = q.format.block[1] or q.shape[1]
    if not length or q.shape[1] % length:
        return q.dequantize(torch.bfloat16)
    blocks = q.data.to(torch.bfloat16).unflatten(1, (q.shape[1] // length, length))
    return blocks.mul_(codes.multipliers(q.scales, None).bfloat16()[..., None]).flatten(1)


def gather(x: Tensor | Quantized, group: dist.ProcessGroup) -> Callable[[], Any]:
    """Start to gather every rank's rows [T, C], and return a function that waits for them."""
    if isinstance(x, Tensor):
        return _gather(x, group)
    data = _gather(x.data, group)
    # The ranks have agreed on a tensor's one scale.
    scales = (lambda: x.scales) if x.format.per_tensor else _gather(x.scales, group)
    return lambda: Quantized(data(), scales(), x.format, -1, x.dtype, odd=x.odd)


def _gather(x: Tensor, group: dist.ProcessGroup) -> Callable[[], Tensor]:
    whole = x.new_empty(x.shape[0] * group.size(), x.shape[1])
    return _result(whole, collectives.all_gather(raw(whole), raw(x).contiguous(), group, async_op=True))


def reduce(x: Tensor, group: dist.ProcessGroup, scatter: bool) -> Callable[[], Tensor]:
    """Start to add up x [T, C], which is overwritten. Return a function that waits for all rows, or this rank's."""
    if not scatter:
        return _result(x, dist.all_reduce(x, group=group, async_op=True))
    part = x.new_empty(x.shape[0] // group.size(), x.shape[1])
    return _result(part, collectives.reduce_scatter(part, x, group=group, async_op=True))


def _result(out: Tensor, work: Any) -> Callable[[], Tensor]:
    def wait() -> Tensor:
        work.wait()
        return out

    return wait
