"""The transformer block that Octavo's is measured against: plain PyTorch, to be run under torch.compile.

The modules have the parameters of Octavo's, under the same names.
"""

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from octavo.cli.bench import baseline

EPS = 1e-5


class Attention(nn.Module):
    """Causal self-attention with RoPE, and optionally an RMSNorm for each head of q and k."""

    def __init__(self, hidden: int, heads: int, kv_heads: int, size: int, qk_norm: bool) -> None:
        super().__init__()
        self.heads, self.size = [heads, kv_heads, kv_heads], size
        self.qkv = nn.Linear(hidden, sum(self.heads) * size, bias=False)
        self.out = nn.Linear(heads * size, hidden, bias=False)
        self.q_norm_weight, self.k_norm_weight = (nn.Parameter(torch.ones(size)) if qk_norm else None for _ in "qk")

    def forward(self, x: Tensor, angles: Tensor) -> Tensor:
        q, k, v = self.qkv(x).unflatten(-1, (-1, self.size)).split(self.heads, -2)
        cos, sin = _turns(angles)
        q, k = _turned(q, self.q_norm_weight, cos, sin), _turned(k, self.k_norm_weight, cos, sin)
        if q.dtype == torch.float32:  # PyTorch's fused kernel for fp32 shares no heads.
            k, v = (each.repeat_interleave(self.heads[0] // self.heads[1], -2) for each in (k, v))
        q, k, v = (each.transpose(1, 2) for each in (q, k, v))
        y = F.scaled_dot_product_attention(q, k, v, is_causal=True, enable_gqa=k.shape[1] != q.shape[1])
        return self.out(y.transpose(1, 2).flatten(2))


@torch.library.custom_op("octavo::baseline_turns", mutates_args=())
def _turns(angles: Tensor) -> Tensor:
    """Return cosines and sines. Hidden in an op, since the compiler would work them out again for every head."""
    return torch.stack([angles.cos(), angles.sin()])[:, :, None]


_turns.register_fake(lambda angles: angles.new_empty(2, angles.shape[0], 1, angles.shape[1]))


def _turned(x: Tensor, weight: Tensor | None, cos: Tensor, sin: Tensor) -> Tensor:
    a, b = (x.float() if weight is None else F.rms_norm(x.float(), weight.shape, weight.float(), EPS)).chunk(2, -1)
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1).to(x.dtype)


class MLP(nn.Module):
    def __init__(self, hidden: int, width: int) -> None:
        super().__init__()
        self.norm = nn.RMSNorm(hidden, EPS)
        self.fc1, self.fc2 = nn.Linear(hidden, 2 * width, bias=False), nn.Linear(width, hidden, bias=False)

    def forward(self, x: Tensor) -> Tensor:
        gate, up = self.fc1(self.norm(x)).chunk(2, -1)
        return self.fc2(F.silu(gate) * up)


class MoE(nn.Module):
    def __init__(self, experts: int, hidden: int, width: int, top_k: int, normalize: bool = True) -> None:
        super().__init__()
        self.top_k, self.normalize = top_k, normalize
        self.router = nn.Linear(hidden, experts, bias=False)
        shapes = {"gate_up_proj": (experts, 2 * width, hidden), "down_proj": (experts, hidden, width)}
        self.experts = nn.ParameterDict({name: torch.empty(shape) for name, shape in shapes.items()})

    def forward(self, x: Tensor) -> tuple[Tensor, Tensor, Tensor]:
        """Return the output, and the flattened tokens' softmax over the experts and their chosen ones."""
        tokens = x.flatten(0, -2)
        shares = self.router(tokens).float().softmax(-1)
        weights, ids = shares.topk(self.top_k)
        if self.normalize:
            weights = weights / weights.sum(-1, keepdim=True)
        gate_up, down = (self.experts[name].to(x.dtype) for name in ("gate_up_proj", "down_proj"))
        return baseline.moe(tokens, ids, weights, gate_up, down).view_as(x), shares, ids


class Block(nn.Module):
    """Llama 3's block if there is one expert, and otherwise Qwen3's, which also normalises q and k."""

    def __init__(self, hidden: int, heads: int, kv_heads: int, size: int, width: int, experts: int, k: int) -> None:
        super().__init__()
        self.dense = experts == 1
        self.attention_norm = nn.RMSNorm(hidden, EPS)
        self.attention = Attention(hidden, heads, kv_heads, size, not self.dense)
        if self.dense:
            self.mlp = MLP(hidden, width)
        else:
            self.moe_norm, self.moe = nn.RMSNorm(hidden, EPS), MoE(experts, hidden, width, k)

    def forward(self, x: Tensor, angles: Tensor) -> tuple[Tensor, Tensor | None]:
        """Return the output and any chosen experts."""
        x = x + self.attention(self.attention_norm(x), angles)
        if self.dense:
            return x + self.mlp(x), None
        y, _, ids = self.moe(self.moe_norm(x))
        return x + y, ids
