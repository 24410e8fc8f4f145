"""The router, whose results are dense: [..., E], with zeros for the experts that are not chosen."""

import enum
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import octavo.torch as ot
from octavo.compat.transformer_engine._unsupported import one_of
from octavo.torch import checks
from octavo.torch.groups import checked_now
from octavo.torch.ops.route import api, reference

__all__ = [
    "RoutingMapFormat",
    "fused_compute_score_for_moe_aux_loss",
    "fused_moe_aux_loss",
    "fused_topk_with_score_function",
]


class RoutingMapFormat(enum.IntEnum):
    """A bool for each expert, or a bit, the lowest first."""

    BYTEMAP = 0
    BITMAP_U8 = 1


def fused_topk_with_score_function(
    logits: Tensor,
    topk: int,
    use_pre_softmax: bool,
    num_groups: int | None,
    group_topk: int | None,
    scaling_factor: float | None,
    score_function: str,
    expert_bias: Tensor | None,
    routing_map_format: RoutingMapFormat | int | str = RoutingMapFormat.BYTEMAP,
    topk_indices: Tensor | None = None,
    qb_histogram: Tensor | None = None,
    qb_bin_bounds: Tensor | None = None,
    qb_histogram_mode: Any = None,
) -> tuple[Tensor, Tensor]:
    """Return the weights, in the logits' dtype, and the routing map.

    Args:
        use_pre_softmax: takes the softmax over all the experts, and not over the chosen ones.
        topk_indices: [..., topk], which receives the chosen experts and is returned in place of the map.
        qb_histogram: int32 [E, bins], for quantile balancing. It counts, for each token and expert, the bias at which
            the expert would tie with the best one that was not chosen. `qb_bin_bounds` [2] are the ends of the bins.
    """
    balanced = any(each is not None for each in (qb_histogram, qb_bin_bounds, qb_histogram_mode))
    if balanced and (score_function != "sigmoid" or expert_bias is None or num_groups or group_topk):
        raise ValueError("qb_histogram needs the score_function 'sigmoid', an expert_bias and no groups")
    softmax = score_function == "softmax"
    if softmax and expert_bias is not None:
        raise ValueError("expert_bias needs the score_function 'sigmoid' or 'sqrtsoftplus', got 'softmax'")
    groups, top_groups = (num_groups, group_topk) if group_topk is not None and group_topk > 0 else (None, None)
    scale, candidates = 1.0 if scaling_factor is None else scaling_factor, logits
    if softmax and not use_pre_softmax and groups is not None:
        candidates, groups, top_groups = _in_best_groups(logits, topk, groups, top_groups), None, None
    options: dict[str, Any] = {"bias": expert_bias, "groups": groups, "top_groups": top_groups, "scale": scale}
    normalize = not use_pre_softmax if softmax else topk > 1
    ids, weights = ot.route(candidates, topk, score=score_function, normalize=normalize, **options)
    probs = torch.zeros_like(logits, memory_format=torch.contiguous_format).scatter(-1, ids, weights.to(logits.dtype))
    if topk_indices is None:
        routing = _map(ids, logits.shape[-1], routing_map_format)
    else:
        checks.like("topk_indices", topk_indices, ids.shape, ids.device)
        most = torch.iinfo(topk_indices.dtype).max
        checks.at_most("the last expert, which topk_indices must hold,", logits.shape[-1] - 1, most)
    if balanced:
        one_of("qb_histogram_mode", qb_histogram_mode, "two_kernel", "fused_atomic")
        _count_ties(logits.detach(), expert_bias, ids, qb_histogram, qb_bin_bounds)
    return probs, routing if topk_indices is None else topk_indices.copy_(ids)


def fused_compute_score_for_moe_aux_loss(
    logits: Tensor,
    topk: int,
    score_function: str,
    routing_map_format: RoutingMapFormat | int | str = RoutingMapFormat.BYTEMAP,
) -> tuple[Tensor, Tensor]:
    """Return the routing map of the best logits, and fp32 scores that sum to one over all the experts."""
    ids, _ = ot.route(logits.detach(), topk, score=score_function)
    return _map(ids, logits.shape[-1], routing_map_format), reference.shares(logits.float(), score_function)


def fused_moe_aux_loss(
    probs: Tensor, tokens_per_expert: Tensor, total_num_tokens: int | Tensor, num_experts: int, topk: int, coeff: float
) -> Tensor:
    """Return coeff * E / (k T^2) * sum over e of tokens_per_expert[e] * (sum over t of probs[t, e])."""
    checks.ranked("probs", probs, "[T, E]", 2, 2)
    checks.like("tokens_per_expert", tokens_per_expert, probs.shape[1:], probs.device)
    tokens = total_num_tokens.reshape(()) if isinstance(total_num_tokens, Tensor) else total_num_tokens
    loads, shares = tokens_per_expert.float() / tokens, probs.sum(0, dtype=torch.float32) / tokens
    return ((loads * shares).sum() * (coeff * num_experts / topk)).to(probs.dtype)


def _count_ties(logits: Tensor, bias: Any, ids: Tensor, histogram: Any, bounds: Any) -> None:
    experts = logits.shape[-1]
    checks.count("with qb_histogram, topk", ids.shape[-1], 1, experts - 1)
    checks.ranked("qb_histogram", histogram, "[E, bins]", 2, 2, dtypes=(torch.int32,))
    checks.like("qb_histogram", histogram, (experts, bins := max(histogram.shape[1], 1)), logits.device)
    checks.shaped("qb_bin_bounds", bounds, (2,), logits.device, (torch.float32,))
    span = bounds[1] - bounds[0]
    sound = span.isfinite() & (span > 0)
    if checked_now(sound) and not sound:
        raise ValueError(f"qb_bin_bounds must be finite and rise, got {bounds.tolist()}")
    scores = logits.float().sigmoid()
    ties = (scores + bias.detach()).scatter(-1, ids, -torch.inf).amax(-1, keepdim=True) - scores
    places = ((ties - bounds[0]) * (bins / span)).floor().nan_to_num(0).clamp(0, bins - 1).long().view(-1, experts).mT
    # A device cannot raise, and an integer has no NaN: bad bounds make every count -1.
    histogram.scatter_add_(1, places, histogram.new_ones(()).expand(places.shape)).masked_fill_(~sound, -1)


def _in_best_groups(logits: Tensor, k: int, groups: int, top_groups: int | None) -> Tensor:
    """Hide the other groups. TransformerEngine ranks them by sums of logits here, where `route` sums probabilities."""
    rule = api.make_rule(logits.shape[-1], k, "softmax", True, groups, top_groups, 1.0)
    grouped = logits.unflatten(-1, (rule.groups, -1))
    best, _ = ot.route(grouped.detach().float().topk(rule.per_group).values.sum(-1), rule.top_groups)
    return grouped.masked_fill(~_map(best, rule.groups, "bytemap")[..., None], -torch.inf).flatten(-2)


def _map(ids: Tensor, experts: int, format: int | str) -> Tensor:
    one_of("routing_map_format", format, *RoutingMapFormat, "bytemap", "bitmap_u8")
    chosen = ids.new_zeros(*ids.shape[:-1], experts, dtype=torch.bool).scatter(-1, ids, True)
    if format in (RoutingMapFormat.BYTEMAP, "bytemap"):
        return chosen
    bits = F.pad(chosen, (0, -experts % 8)).unflatten(-1, (-1, 8))
    return (bits * 2 ** torch.arange(8, device=ids.device)).sum(-1).to(torch.uint8)
