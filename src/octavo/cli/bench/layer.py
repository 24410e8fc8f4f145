"""A transformer block's step: RMSNorm, causal attention with RoPE, and SwiGLU, dense or in experts, without biases."""

import copy
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import octavo.torch as ot
from octavo.cli.bench import accuracy, baseline_layer
from octavo.cli.bench.case import Case, Contender, device, layer, normal, recipe, with_cached_weights
from octavo.cli.bench.suites import DEFAULT, label
from octavo.cli.bench.sweep import WrongResult

_ROPE_BASE = 500_000
# The least share of the best experts' probability that the chosen ones must have.
_ROUTING_LIMIT = 0.9


def exact(block: baseline_layer.Block, x: Tensor, angles: Tensor, ids: Tensor | None, dy: Tensor) -> dict[str, Tensor]:
    """Return the output and all gradients in fp32, a sequence at a time.

    Rounding flips a few tokens' last choice of expert, which is no error, so a contender's own `ids` are followed.
    """
    block, outputs, dxs = copy.deepcopy(block).float(), [], []
    for index in range(len(x)):
        rows = x[index, None].detach().float().requires_grad_()
        if ids is None:
            y = block(rows, angles)[0]
        else:
            y = rows + block.attention(block.attention_norm(rows), angles)
            y = y + _experts(block.moe, block.moe_norm(y[0]), ids.unflatten(0, x.shape[:2])[index])
        y.backward(dy[index, None].float())
        outputs.append(y.detach())
        dxs.append(rows.grad)
    gradients = {f"d {name}": parameter.grad for name, parameter in block.named_parameters()}
    return {"y": torch.cat(outputs), "dx": torch.cat(dxs), **gradients}  # type: ignore[arg-type, dict-item]


def _experts(moe: baseline_layer.MoE, x: Tensor, ids: Tensor) -> Tensor:
    shares = moe.router(x).softmax(-1)
    chosen = shares.gather(1, ids)
    if not chosen.sum() >= _ROUTING_LIMIT * shares.topk(moe.top_k).values.sum():
        raise WrongResult("the chosen experts are not the router's best")
    weights, y = chosen / chosen.sum(-1, keepdim=True), torch.zeros_like(x)
    for expert, (gate_up, down) in enumerate(zip(moe.experts["gate_up_proj"], moe.experts["down_proj"], strict=True)):
        token, choice = (ids == expert).nonzero(as_tuple=True)
        gate, up = F.linear(x[token], gate_up).chunk(2, -1)
        y.index_add_(0, token, F.linear(F.silu(gate) * up, down) * weights[token, choice, None])
    return y


def attention_flops(tokens: int, length: int, hidden: int, heads: int, kv_heads: int, size: int) -> dict[str, int]:
    return {
        "projections": 12 * tokens * hidden * (heads + kv_heads) * size,
        # Causality halves each product, and there are two forward and four backward.
        "attention": 6 * tokens * length * heads * size,
    }


def case(*sizes: int, recipes: Sequence[str] = ()) -> Case:
    batch, length, hidden, heads, kv_heads, size, width, experts, k = sizes
    x, dy = normal(batch, length, hidden).requires_grad_(), normal(batch, length, hidden)
    with device():
        angles = torch.outer(torch.arange(length), _ROPE_BASE ** -(torch.arange(size // 2) / (size // 2)))
        plain = baseline_layer.Block(hidden, heads, kv_heads, size, width, experts, k).bfloat16()
    for parameter in plain.parameters():
        if parameter.ndim > 1:
            torch.nn.init.normal_(parameter, std=parameter.shape[-1] ** -0.5)

    def step_of(run: Callable[[], tuple[Tensor, Tensor | None]], name: str = DEFAULT) -> Contender:
        latest: dict[str, Tensor | None] = {}

        def forward() -> Tensor:
            y, latest["ids"] = run()
            return y

        def want() -> dict[str, Tensor]:
            return exact(plain, x, angles, latest["ids"], dy)

        return layer(forward, [x, *plain.parameters()], dy, want, name, accuracy.BLOCK_DEPTH)

    def compiled() -> Contender:
        torch.compiler.reset()  # Each workload gets kernels for its own static shapes, however many came before.
        return step_of(partial(torch.compile(plain, dynamic=False, fullgraph=True) if x.is_cuda else plain, x, angles))

    def octavo(name: str = DEFAULT, *, cached: bool = False) -> Contender:
        routed = not plain.dense
        module: Any = ot.TransformerLayer(
            hidden,
            width,
            heads,
            num_kv_heads=kv_heads,
            head_dim=size,
            qk_norm=routed,
            num_experts=experts if routed else None,
            top_k=k if routed else None,
            activation="swiglu",
            normalization="RMSNorm",
            eps=baseline_layer.EPS,
            bias=False,
            device="meta",
            recipe=None,
        )
        module.load_state_dict(plain.state_dict(keep_vars=True), assign=True)
        module.recipe = recipe(name)

        def run() -> tuple[Tensor, Tensor | None]:
            result = module(x, angles=angles, return_routing=routed)
            return (result[0], result[1].expert_ids) if routed else (result, None)

        contender = step_of(run, name)
        return with_cached_weights(contender, module) if cached else contender

    tokens, weights = batch * length, sum(parameter.numel() for parameter in plain.parameters())
    return Case(
        {"baseline": compiled, "octavo": octavo, "octavo-cached": partial(octavo, cached=True)},
        flops=attention_flops(tokens, length, hidden, heads, kv_heads, size)
        | {"mlp": 18 * tokens * k * hidden * width},
        # In BF16: x and the weights are read by both passes; y, dy, dx and the weight gradients move once.
        bytes=2 * (5 * x.numel() + 3 * weights),
        weights=weights,
        asked={label(name): partial(octavo, name) for name in recipes},
    )
