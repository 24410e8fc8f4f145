"""Top-8 routing, and the moves of rows among 128 experts. The router's logits are [tokens, experts] at any width."""

from functools import partial

import torch
from torch import Tensor

from octavo.cli.bench.case import device, normal
from octavo.cli.bench.op import Op
from octavo.torch.ops.permute import reference as moves
from octavo.torch.ops.permute.api import permute, unpermute
from octavo.torch.ops.permute.chunks import pad_groups, sort_chunks
from octavo.torch.ops.permute.plan import Permutation, padded_rows, sort_tokens
from octavo.torch.ops.route import reference
from octavo.torch.ops.route.api import make_rule, route

_EXPERTS, _K, _ALIGN = 128, 8, 16


def _route(tokens: int, width: int, *, experts: int, score: str, groups: int | None, top_groups: int | None) -> Op:
    # Logits far apart, so that no contender's rounding changes its choice.
    logits = torch.rand(tokens, experts, device=device()).argsort(1) * (4 / experts) - 2
    if groups and top_groups:
        favoured = torch.rand(tokens, groups, device=device()).argsort(1) < top_groups
        logits -= 3 * ~favoured.repeat_interleave(experts // groups, 1)
    rule = make_rule(experts, _K, score, True, groups, top_groups, 1.0)
    # Each pick has an id, a weight or its gradient, and its logit, which forward saves for backward.
    moved = logits.nbytes + tokens * _K * 16
    return Op(
        (logits.requires_grad_(),),
        lambda logits: route(logits, _K, score=score, groups=groups, top_groups=top_groups)[1],
        lambda logits: reference.route(logits, None, rule)[1],
        moved,
        moved,
    )


def _plan(tokens: int) -> Permutation:
    return sort_tokens(torch.rand(tokens, _EXPERTS, device=device()).topk(_K).indices, _EXPERTS)


def _permute(tokens: int, width: int) -> Op:
    x, plan = normal(tokens, width).requires_grad_(), _plan(tokens)

    def plain(x: Tensor) -> Tensor:
        return x[:, None].expand(-1, _K, -1).flatten(0, 1).index_select(0, plan.sources)

    moved = (1 + _K) * x.nbytes
    return Op((x,), partial(permute, permutation=plan), plain, moved, moved)


def _unpermute(tokens: int, width: int) -> Op:
    rows, plan = normal(tokens * _K, width).requires_grad_(), _plan(tokens)
    weights = torch.rand(tokens, _K, device=device(), requires_grad=True)

    def plain(rows: Tensor, weights: Tensor) -> Tensor:
        by_token = rows.index_select(0, plan.destinations.flatten()).unflatten(0, (-1, _K))
        return (by_token * weights[..., None]).sum(1).to(rows.dtype)

    moved = rows.nbytes + rows.nbytes // _K
    return Op((rows, weights), lambda rows, weights: unpermute(rows, plan, weights), plain, moved, moved + rows.nbytes)


def _chunks(tokens: int, width: int, *, padded: bool) -> Op:
    x = normal(tokens, width).requires_grad_()
    sizes = torch.randint(_EXPERTS, (tokens,), device=device()).bincount(minlength=_EXPERTS)
    order, align = (None, _ALIGN) if padded else (torch.randperm(_EXPERTS, device=device()), 1)
    rows = padded_rows(tokens, _EXPERTS, align)

    def octavo(x: Tensor, sizes: Tensor) -> Tensor:
        return (pad_groups(x, sizes, align) if order is None else sort_chunks(x, sizes, order))[0]

    def plain(x: Tensor, sizes: Tensor) -> Tensor:
        return moves.take(x, moves.chunk_maps(sizes, order, align, tokens, rows)[1])

    return Op((x, sizes), octavo, plain, (tokens + rows) * width * x.itemsize, 2 * x.nbytes)


CASES = {
    "route": partial(_route, experts=_EXPERTS, score="softmax", groups=None, top_groups=None),
    "route-grouped": partial(_route, experts=256, score="sigmoid", groups=8, top_groups=4),
    "permute": _permute,
    "unpermute": _unpermute,
    "pad-groups": partial(_chunks, padded=True),
    "sort-chunks": partial(_chunks, padded=False),
}
