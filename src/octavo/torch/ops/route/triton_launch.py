"""Picks the routing kernels' tiles, and launches them."""

from torch import Tensor
from triton import next_power_of_2

from octavo.formats import cdiv
from octavo.torch.ops.route import triton_kernel as kernels
from octavo.torch.ops.route.reference import Rule
from octavo.torch.triton import launcher, vectors

# The logits of a warp in forward, and of a program in backward.
FORWARD_TILE, BACKWARD_TILE = 512, 2048
# The threads that share a row or, if there are groups, a group.
ROW_LANES, GROUP_LANES = 8, 2


def route(logits: Tensor, bias: Tensor | None, rule: Rule, results: list[Tensor]) -> None:
    logits, bias = logits.contiguous(), None if bias is None else bias.contiguous()
    tokens, experts = logits.shape
    size, groups = experts // rule.groups, next_power_of_2(rule.groups)
    width = _width(size, logits, bias)
    places = _places(size) if groups == 1 else next_power_of_2(size)
    run = min(width * (ROW_LANES if groups == 1 else GROUP_LANES), places)
    rows, warps = max(FORWARD_TILE // max(groups * places, 32), 1), cdiv(groups * places, FORWARD_TILE)
    tile = places // run, rows, groups, run, groups * places > experts
    variant = kernels.Forward(vectors.DTYPES[logits.dtype], width, rule.score, *tile, _slots(rule), warps)
    addresses = map(launcher.address, (logits, bias, *results))
    numbers = tokens, experts, size, rule.k, rule.top_groups, rule.per_group, int(rule.normalize), rule.scale
    launcher.launch(kernels.route, logits.device, cdiv(tokens, rows), *addresses, *numbers, variant)


def backward(dweights: Tensor, ids: Tensor, chosen: Tensor, logits: Tensor | None, rule: Rule, dlogits: Tensor) -> None:
    inputs = [None if x is None else x.contiguous() for x in (dweights, ids, chosen, logits)]
    tokens, experts = dlogits.shape
    width, places = _width(experts, inputs[3], dlogits), _places(experts)
    rows = max(BACKWARD_TILE // places, 1)
    variant = kernels.Backward(vectors.DTYPES[dlogits.dtype], width, rule.score, rule.dense, rows, places, _slots(rule))
    addresses = map(launcher.address, (*inputs, dlogits))
    numbers = tokens, experts, rule.k, int(rule.normalize), rule.scale
    launcher.launch(kernels.backward, dlogits.device, cdiv(tokens, rows), *addresses, *numbers, variant)


def _width(size: int, *tensors: Tensor | None) -> int:
    return 1 if size % 4 else vectors.width(4, *[x for x in tensors if x is not None])


def _places(experts: int) -> int:
    return max(next_power_of_2(experts), 32)


def _slots(rule: Rule) -> int:
    return max(next_power_of_2(rule.k), 8)
