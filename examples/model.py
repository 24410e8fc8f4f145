"""A small mixture-of-experts language model over bytes, built from Octavo's layers or from plain PyTorch's.

Both builds have the same parameters, in fp32, and are meant to run under BF16 autocast.
"""

from dataclasses import dataclass
from functools import partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import octavo.torch as ot
from octavo.cli.bench import baseline

VOCABULARY = 256


@dataclass(frozen=True)
class Config:
    hidden: int
    layers: int
    heads: int
    experts: int
    expert_width: int
    top_k: int
    context: int


class TorchExperts(nn.Module):
    """`ot.Experts` in BF16 PyTorch: the baseline of `octavo bench moe`."""

    def __init__(self, experts: int, hidden: int, width: int) -> None:
        super().__init__()
        self.gate_up_proj = nn.Parameter(torch.empty(experts, 2 * width, hidden))
        self.down_proj = nn.Parameter(torch.empty(experts, hidden, width))

    def forward(self, x: Tensor, ids: Tensor, weights: Tensor) -> Tensor:
        return baseline.moe(x, ids, weights, self.gate_up_proj.to(x.dtype), self.down_proj.to(x.dtype))


class Block(nn.Module):
    def __init__(self, config: Config, recipe: str | ot.Quantizer | None) -> None:
        super().__init__()
        # These two lines are all that differs between the FP8 model and the BF16 one.
        linear = partial(ot.Linear, recipe=recipe) if recipe else nn.Linear
        experts = partial(ot.Experts, recipe=recipe) if recipe else TorchExperts
        self.config = config
        self.attention_norm, self.experts_norm = nn.RMSNorm(config.hidden), nn.RMSNorm(config.hidden)
        self.qkv = linear(config.hidden, 3 * config.hidden, bias=False)
        self.out = linear(config.hidden, config.hidden, bias=False)
        self.router = nn.Linear(config.hidden, config.experts, bias=False)
        self.experts = experts(config.experts, config.hidden, config.expert_width)

    def forward(self, x: Tensor, cos: Tensor, sin: Tensor) -> tuple[Tensor, Tensor]:
        """Return the new residual stream [batch, context, hidden] and the router's balance loss."""
        x = x + self.attend(self.attention_norm(x).bfloat16(), cos, sin)
        mixed, balance = self.mix(self.experts_norm(x).bfloat16().flatten(0, 1))
        return x + mixed.view_as(x), balance

    def attend(self, x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
        # Half of the channels come from the byte before, so one layer can learn to copy. Otherwise two must
        # learn it together, and the loss drops at a moment that chance decides, which would swamp FP8's effect.
        now, before = x.chunk(2, -1)
        x = torch.cat([now, F.pad(before[:, :-1], (0, 0, 1, 0))], -1)
        q, k, v = self.qkv(x).unflatten(-1, (3, self.config.heads, -1)).permute(2, 0, 3, 1, 4).unbind()
        heads = F.scaled_dot_product_attention(_rotated(q, cos, sin), _rotated(k, cos, sin), v, is_causal=True)
        return self.out(heads.transpose(1, 2).flatten(2))

    def mix(self, x: Tensor) -> tuple[Tensor, Tensor]:
        shares = self.router(x).float().softmax(-1)
        weights, ids = shares.topk(self.config.top_k)
        load = torch.zeros_like(shares).scatter(1, ids, 1 / self.config.top_k).mean(0)
        return self.experts(x, ids, weights), self.config.experts * (load * shares.mean(0)).sum()


def _rotated(x: Tensor, cos: Tensor, sin: Tensor) -> Tensor:
    """Normalise each head, which bounds the attention logits, and turn it by its position."""
    a, b = F.rms_norm(x.float(), x.shape[-1:]).chunk(2, -1)
    return torch.cat([a * cos - b * sin, a * sin + b * cos], -1).to(x.dtype)


class LanguageModel(nn.Module):
    """`recipe` is an Octavo recipe; None builds the plain PyTorch model. One seed gives both the same weights."""

    def __init__(self, config: Config, recipe: str | ot.Quantizer | None, seed: int = 0) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, config.hidden)
        self.blocks = nn.ModuleList(Block(config, recipe) for _ in range(config.layers))
        self.norm = nn.RMSNorm(config.hidden)
        self.head = nn.Linear(config.hidden, VOCABULARY, bias=False)
        pairs = config.hidden // config.heads // 2
        angles = torch.outer(torch.arange(config.context), 1000 ** -(torch.arange(pairs) / pairs))
        self.cos, self.sin = nn.Buffer(angles.cos(), persistent=False), nn.Buffer(angles.sin(), persistent=False)
        generator = torch.Generator(angles.device).manual_seed(seed)
        for name, parameter in sorted(self.named_parameters()):
            if parameter.dim() > 1:
                std = 1.0 if name == "embedding.weight" else 0.5 * parameter.shape[-1] ** -0.5
                nn.init.normal_(parameter, std=std, generator=generator)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits [batch, length, 256] for tokens [batch, length], and the mean balance loss."""
        x, balances, length = self.embedding(tokens), [], tokens.shape[1]
        for block in self.blocks:
            x, balance = block(x, self.cos[:length], self.sin[:length])
            balances.append(balance)
        return self.head(self.norm(x)), torch.stack(balances).mean()
