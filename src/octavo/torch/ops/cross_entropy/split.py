"""The loss over a vocabulary of which each rank has a block. Of each chunk's logits, five numbers a token travel."""

import functools
import math
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from octavo.formats import BLOCK, cdiv
from octavo.hopper import cross_entropy as kernels
from octavo.hopper import descriptors, gemm, operands, tiles
from octavo.hopper.arrays import Array, round_up
from octavo.hopper.cross_entropy import Loss
from octavo.hopper.program import Context
from octavo.hopper.source import describe
from octavo.torch import bridge
from octavo.torch.library import Grads
from octavo.torch.ops.cross_entropy import reference
from octavo.torch.ops.cross_entropy.reference import Settings
from octavo.torch.ops.gemm import layouts
from octavo.torch.ops.gemm.api import gemm as multiply

# The top of logits that are all minus infinity, which must not be taken from itself.
_LOWEST = -3e38


class Share(NamedTuple):
    """This rank's block of a `vocabulary`, which starts at `first`."""

    group: "dist.ProcessGroup"
    first: int
    vocabulary: int

    def sweep(self, hopper: bool, inputs: tuple[Any, ...], upstream: Any, settings: Settings, grads: Grads) -> Any:
        """`reference.sweep`. The losses are the same on all ranks, and dx is this rank's term of a sum."""
        x, weight, bias, labels, seed = inputs
        score = functools.partial(_on_hopper if hopper else _in_plain_ops, self)
        rows: Any = layouts.along(weight.to(settings.dtype), -1)
        return reference.sweep_with(score, x, rows, bias, labels, upstream, seed, settings, grads, self.vocabulary)


def localize(x: Tensor, weight: Any, bias: Any, labels: Tensor, sequence_dim: int | None) -> tuple[Any, ...]:
    """Return x and the labels of all tokens, this rank's rows of the weight and the bias, and its `Share`."""
    from torch.distributed.tensor import DTensor, Partial, Replicate, Shard

    for name, value in (("weight", weight), ("bias", weight if bias is None else bias)):
        if not isinstance(value, DTensor) or value.placements != (Shard(0),) or value.device_mesh != weight.device_mesh:
            got = f"placements {value.placements}" if isinstance(value, DTensor) else f"a {type(value).__name__}"
            raise TypeError(f"with split, {name} must be a DTensor whose rows are sharded along one mesh, got {got}")
    mesh = weight.device_mesh
    rows = cdiv(len(weight), mesh.size())
    if rows * (mesh.size() - 1) >= len(weight):
        raise ValueError(f"a vocabulary of {len(weight)} leaves the last of {mesh.size()} ranks nothing")
    if sequence_dim not in (None, *range(-x.ndim, -1), *range(x.ndim - 1)):
        raise ValueError(f"sequence_dim must be a leading axis of x {list(x.shape)}, got {sequence_dim}")
    given = [Replicate() if sequence_dim is None else Shard(sequence_dim % x.ndim)]
    x = DTensor.from_local(x, mesh, given).redistribute(placements=[Replicate()]).to_local(grad_placements=[Partial()])
    labels = labels if sequence_dim is None else DTensor.from_local(labels, mesh, given).full_tensor()
    share = Share(mesh.get_group(), rows * mesh.get_local_rank(), len(weight))
    return x, weight.to_local(), None if bias is None else bias.to_local(), labels, share


class _Gradient(NamedTuple):
    """`TokenGradient` of scores.cuh. The label is -1 where it is another rank's."""

    top: Tensor
    log_sum: Tensor
    weight: Tensor
    floor: Tensor
    at_label: Tensor
    label: Tensor


def _own(share: Share, labels: Tensor, columns: int) -> Tensor:
    return torch.where((labels >= share.first) & (labels < share.first + columns), labels - share.first, -1)


def _merge(share: Share, found: list[Tensor], labels: Tensor, own: Tensor, upstream: Any, loss: Loss) -> Any:
    """Return the losses and any `_Gradient`.

    Args:
        found: of each token's logits here, the largest, the sum of exp(logit - that), their sum, and the label's or 0.
    """
    mine = torch.stack([*found, labels.float()])
    every = mine.new_empty(share.group.size(), *mine.shape)
    dist.all_gather(list(every), mine, share.group)
    tops, sums, totals, picked, theirs = every.unbind(1)
    top, logit = tops.amax(0), picked.sum(0)
    log_sum = (sums * (tops - top).exp()).sum(0).log()
    surprise, lse = top - logit + log_sum, top + log_sum
    losses = (1 - loss.smoothing) * surprise + loss.z_loss * lse.square()
    if loss.smoothing:
        losses += loss.smoothing * (top - totals.sum(0) / share.vocabulary + log_sum)
    # Ranks that bring different tokens have no loss in common.
    differ = (theirs != mine[-1]).any(0)
    bad, ignored = differ | (labels < 0) | (labels >= share.vocabulary), (labels == loss.ignore_index) & ~differ
    losses = losses.masked_fill(bad, math.nan).masked_fill(ignored, 0)
    if upstream is None:
        return losses, None
    factor = (upstream * loss.scale).masked_fill(bad, math.nan).masked_fill(ignored, 0)
    weight, floor = factor * (1 + 2 * loss.z_loss * lse), factor * (loss.smoothing / share.vocabulary)
    at_label = weight * (-surprise).exp() - factor * (1 - loss.smoothing) - floor
    at_label = at_label * _slope(logit, loss) if loss.cap else at_label
    return losses, _Gradient(top, log_sum, weight, floor, at_label, own)


def _slope(logits: Tensor, loss: Loss) -> Tensor:
    return 1 - (logits / loss.cap).square()


def _in_plain_ops(share: Share, x: Tensor, weight: Tensor, bias: Any, labels: Tensor, upstream: Any, loss: Loss) -> Any:
    logits = reference.capped(multiply(x, weight.mT, bias=bias, out_dtype=torch.float32), loss.scale, loss.cap)
    own, top = _own(share, labels, len(weight)), logits.amax(1).clamp(min=_LOWEST)
    places, here, p = own.clamp(min=0)[:, None], (own >= 0)[:, None], (logits - top[:, None]).exp_()
    found = [top, p.sum(1), logits.sum(1), torch.where(here, logits.gather(1, places), 0)[:, 0]]
    losses, g = _merge(share, found, labels, own, upstream, loss)
    if g is None:
        return losses, None
    p.mul_((g.weight * (top - g.top - g.log_sum).exp())[:, None]).sub_(g.floor[:, None])
    p = p.mul_(_slope(logits, loss)) if loss.cap else p
    return losses, p.scatter_(1, places, torch.where(here, g.at_label[:, None], p.gather(1, places))).to(x.dtype)


def _on_hopper(share: Share, x: Tensor, weight: Tensor, bias: Any, labels: Tensor, upstream: Any, loss: Loss) -> Any:
    (rows, _), columns, own = x.shape, len(weight), _own(share, labels, len(weight))
    tops, sums, totals = x.new_zeros((3, cdiv(columns, tiles.WIDE.columns), rows), dtype=torch.float32)
    scores = [own, tops, sums, totals if loss.smoothing else None, tops.new_zeros(rows)]
    out = None if upstream is None else x.new_empty(rows, round_up(columns, BLOCK))
    bridge.launch(_logits, weight, bias, layouts.along(x, -1), scores, list(loss), out)
    top = tops.amax(0)
    found: list[Any] = [top, (sums * (tops - top).exp()).sum(0), totals.sum(0), scores[-1]]
    losses, g = _merge(share, found, labels, own, upstream, loss)
    if out is None:
        return losses, None
    bridge.launch(_gradient, out, columns, scores, list(loss), torch.stack([*g[:-1], own.int().view(torch.float32)], 1))
    return losses, out[:, :columns]


def _logits(context: Context, weight: Array, bias: Any, x: Array, scores: list[Any], loss: list[Any], out: Any) -> None:
    rows, logits = x.shape[0], out and out._replace(dtype="f16")
    arguments = dict(out=descriptors.output(logits), scores=kernels.scores_of(scores, weight.shape[0], Loss(*loss)))
    epilogue, left, right = kernels.epilogue(bool(Loss(*loss).cap)), operands.plain(x), operands.plain(weight)
    gemm.launch(context, gemm.dense(rows), left, right, bias, tiles.WIDE, epilogue, arguments, True)


def _gradient(context: Context, out: Array, columns: int, scores: list[Any], loss: list[Any], tokens: Array) -> None:
    ctas, source = describe(out._replace(dtype="f16"))
    found = dict(scores=kernels.scores_of(scores, columns, Loss(*loss)), gradients=tokens)
    kernel = kernels.gradient_kernel(out.dtype, bool(Loss(*loss).cap), False, False)
    context.launch(kernel, ctas, {"pass": dict(source=source), **found})
