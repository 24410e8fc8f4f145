"""A small mixture-of-experts language model over bytes, built from Octavo's layers or from plain PyTorch's.

Both builds have the same parameters, in fp32, and are meant to run under BF16 autocast.
"""

from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import octavo
import octavo.torch as ot
from octavo.cli.bench import baseline_layer as plain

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


class Block(nn.Module):
    """A layer of Octavo's modules. It is `ot.TransformerLayer` but for `shifted`."""

    def __init__(self, config: Config, recipe: str | octavo.Recipe | ot.Quantizer) -> None:
        super().__init__()
        self.attention_norm, self.moe_norm = ot.RMSNorm(config.hidden), ot.RMSNorm(config.hidden)
        # Normalising q and k bounds the attention logits.
        self.attention = ot.Attention(config.hidden, config.heads, bias=False, qk_norm=True, recipe=recipe)
        sizes = config.experts, config.hidden, config.expert_width, config.top_k
        self.moe = ot.MoE(*sizes, normalize=False, recipe=recipe)

    def forward(self, x: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        """Return the new residual stream [batch, context, hidden] and the router's balance loss."""
        y, x = self.attention_norm(x, return_input=True)
        y, x = self.moe_norm(self.attention(shifted(y), angles=angles), residual=x)
        y, routing = self.moe(y, return_routing=True)
        return x + y, ot.balance_loss(routing.logits, routing.expert_ids)


class TorchBlock(nn.Module):
    """The same layer in BF16 PyTorch, from the parts of `octavo bench layer`'s baseline."""

    def __init__(self, config: Config) -> None:
        super().__init__()
        self.attention_norm, self.moe_norm = (nn.RMSNorm(config.hidden, plain.EPS) for _ in range(2))
        size = config.hidden // config.heads
        self.attention = plain.Attention(config.hidden, config.heads, config.heads, size, qk_norm=True)
        self.moe = plain.MoE(config.experts, config.hidden, config.expert_width, config.top_k, normalize=False)

    def forward(self, x: Tensor, angles: Tensor) -> tuple[Tensor, Tensor]:
        x = x + self.attention(shifted(self.attention_norm(x).bfloat16()), angles)
        y, shares, ids = self.moe(self.moe_norm(x).bfloat16())
        load = torch.zeros_like(shares).scatter(1, ids, 1 / ids.shape[1]).mean(0)
        return x + y, len(load) * (load * shares.mean(0)).sum()


def shifted(x: Tensor) -> Tensor:
    """Take half of the channels from the byte before, so that one layer can learn to copy.

    Otherwise two must learn it together, and the loss drops at a moment that chance decides, swamping FP8's effect.
    """
    now, before = x.chunk(2, -1)
    return torch.cat([now, F.pad(before[:, :-1], (0, 0, 1, 0))], -1)


class LanguageModel(nn.Module):
    """`recipe` is an Octavo recipe; None builds the plain PyTorch model. One seed gives both the same weights."""

    def __init__(self, config: Config, recipe: str | octavo.Recipe | ot.Quantizer | None, seed: int = 0) -> None:
        super().__init__()
        self.embedding = nn.Embedding(VOCABULARY, config.hidden)
        self.blocks = nn.ModuleList(
            Block(config, recipe) if recipe else TorchBlock(config) for _ in range(config.layers)
        )
        self.norm = nn.RMSNorm(config.hidden)
        self.head = nn.Linear(config.hidden, VOCABULARY, bias=False)
        pairs = config.hidden // config.heads // 2
        angles = torch.outer(torch.arange(config.context), 1000 ** -(torch.arange(pairs) / pairs))
        self.angles = nn.Buffer(angles, persistent=False)
        generator = torch.Generator(angles.device).manual_seed(seed)
        for name, parameter in sorted(self.named_parameters()):
            if parameter.dim() > 1:
                std = 1.0 if name == "embedding.weight" else 0.5 * parameter.shape[-1] ** -0.5
                nn.init.normal_(parameter, std=std, generator=generator)

    def forward(self, tokens: Tensor) -> tuple[Tensor, Tensor]:
        """Return the logits [batch, length, 256] for tokens [batch, length], and the mean balance loss."""
        x, balances, length = self.embedding(tokens), [], tokens.shape[1]
        for block in self.blocks:
            x, balance = block(x, self.angles[:length])
            balances.append(balance)
        return self.head(self.norm(x)), torch.stack(balances).mean()
