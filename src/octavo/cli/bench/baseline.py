"""The BF16 MoE layer that Octavo is measured against: plain PyTorch, to be run under torch.compile."""

import torch
import torch.nn.functional as F
from torch import Tensor


def moe(x: Tensor, expert_ids: Tensor, expert_weights: Tensor, gate_up: Tensor, down: Tensor) -> Tensor:
    """x [T,H]; ids and weights [T,k]; gate_up [E,2I,H], gate half first; down [E,H,I]. Returns [T,H]."""
    tokens, k = expert_ids.shape
    experts, order = expert_ids.flatten().sort(stable=True)
    ends = torch.searchsorted(experts, torch.arange(len(down), device=x.device), right=True).int()
    inverse = torch.empty_like(order).scatter(0, order, torch.arange(len(order), device=x.device))
    gate, up = torch._grouped_mm(x[order // k], gate_up.mT, ends).chunk(2, -1)
    hidden = F.silu(gate.float()) * up * expert_weights.flatten()[order, None]
    rows = torch._grouped_mm(hidden.to(x.dtype), down.mT, ends)
    return rows[inverse].view(tokens, k, -1).sum(1)
