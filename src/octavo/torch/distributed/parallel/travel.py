"""Which quantised rows can go to other ranks in place of their tensor, and how they are gathered."""

from collections.abc import Callable
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor

from octavo.formats import Format
from octavo.hopper import decode
from octavo.hopper.arrays import Array
from octavo.hopper.program import Context
from octavo.hopper.scaled import Scaled
from octavo.torch import backends, bridge, codes
from octavo.torch.distributed import collectives
from octavo.torch.distributed.chunks import raw
from octavo.torch.library import is_eager
from octavo.torch.quantized import Quantized


def survives(rows: Format, columns: Format | None) -> bool:
    """Whether a copy in `rows` can be quantised again to `columns`, for a weight gradient, with no second rounding."""
    if columns is None or rows.packed or rows.element != columns.element:
        return False
    if rows.per_tensor:
        return rows.key == columns.key
    # Between powers of two only exponents shift. The OCP rule is left out, since it saturates.
    return all(format.scale in ("pow2", "e8m0") for format in (rows, columns))


def values(q: Quantized, dtype: torch.dtype = torch.bfloat16, out: Tensor | None = None) -> Tensor:
    """`dequantize` for rows [T, C], with no wider temporary if they are FP8 under powers of two."""
    (_, width), length = q.shape, q.format.block[1]
    out = q.data.new_empty(q.shape, dtype=dtype) if out is None else out
    if q.format.packed or q.format.scale not in ("pow2", "e8m0") or length is None:
        return out.copy_(q.dequantize(dtype))
    fits = dtype == torch.bfloat16 and width % 8 == 0 and is_eager(q)
    if fits and backends.choose(q.device, not out.numel(), plain=True) == "hopper":
        bridge.launch(_decode, out, q)
        return out
    body, scales = width // length, codes.multipliers(q.scales, None)
    out.copy_(q.data)[:, : body * length].unflatten(1, (body, length)).mul_(scales[:, :body, None])
    if width % length:
        out[:, body * length :].mul_(scales[:, body:])
    return out


def _decode(context: Context, out: Array, q: Scaled) -> None:
    decode.decode(context, q.coded(), out)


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
