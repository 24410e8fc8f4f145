"""One step of delayed scaling's history, in plain tensor code."""

import torch
from torch import Tensor


def update(
    factors: Tensor, history: Tensor, forward: Tensor, backward: Tensor, limits: tuple[float, ...], newest: bool
) -> None:
    """Push amaxes into `history` [3, G, length], and set `factors` [3, G] to take the largest to each tensor's limit.

    The amaxes are `forward` [2, G] and `backward` [G]. With `newest`, the older ones do not count.
    """
    amax = torch.cat([forward, backward[None]])
    # An idle group or an overflow says nothing of the scale, and an infinity would freeze it for a whole history.
    seen = amax.nan_to_num(posinf=0) > 0
    torch.where(seen[..., None], torch.cat([amax[..., None], history[..., :-1]], -1), history, out=history)
    targets = torch.stack([torch.full_like(backward, limit) for limit in limits])
    stretched = targets.div_(amax if newest else history.amax(-1)).clamp_(max=torch.finfo(torch.float32).max)
    torch.where(seen, stretched, factors, out=factors)
