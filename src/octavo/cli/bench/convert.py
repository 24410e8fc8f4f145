"""Decoder layers of transformers' Qwen3-MoE, eager and with random weights, as they come and after `convert`."""

import copy
from collections.abc import Sequence
from functools import partial
from typing import Any

import torch
from torch import Tensor, nn

import octavo.torch as ot
from octavo.cli.bench import accuracy
from octavo.cli.bench.case import Case, Contender, coarsest, device, normal, recipe, with_cached_weights
from octavo.cli.bench.layer import attention_flops
from octavo.cli.bench.suites import DEFAULT, label


def _model(layers: int, hidden: int, heads: int, kv_heads: int, size: int, width: int, experts: int, k: int) -> Any:
    from transformers import Qwen3MoeConfig, Qwen3MoeModel

    config = Qwen3MoeConfig(
        vocab_size=1,
        num_hidden_layers=layers,
        hidden_size=hidden,
        num_attention_heads=heads,
        num_key_value_heads=kv_heads,
        head_dim=size,
        moe_intermediate_size=width,
        num_experts=experts,
        num_experts_per_tok=k,
        norm_topk_prob=True,
        rope_parameters={"rope_type": "default", "rope_theta": 1e6},
        initializer_range=hidden**-0.5,
        use_cache=False,
    )
    with device():
        model = Qwen3MoeModel._from_config(config, dtype=torch.bfloat16, experts_implementation="grouped_mm")
    model.embed_tokens.requires_grad_(False)
    return model


def _step(model: nn.Module, x: Tensor, dy: Tensor) -> dict[str, Tensor]:
    leaves = {"x": x} | {name: parameter for name, parameter in model.named_parameters() if parameter.requires_grad}
    y = model(inputs_embeds=x).last_hidden_state
    gradients = torch.autograd.grad(y, list(leaves.values()), dy)
    return {"y": y.detach()} | {f"d {name}": gradient for name, gradient in zip(leaves, gradients, strict=True)}


def _twin(model: nn.Module) -> Any:
    """Return a copy that shares the parameters."""
    return copy.deepcopy(model, {id(parameter): parameter for parameter in model.parameters()})


def _rows(key: str, tensor: Tensor) -> Tensor:
    """An expert counts as one row: with only a few tokens, the rows of its gradient are too noisy to judge."""
    return (tensor.flatten(1) if ".experts." in key else tensor).float()


def _check(model: Any, plain: Any, x: Tensor, dy: Tensor, name: str) -> dict[str, float]:
    """Judge a step by the BF16 model's. Rounding flips some tokens' last expert, so both take one routing."""
    follower, chosen = _twin(plain), {}

    def record(index: int, router: nn.Module, inputs: Any, outputs: tuple[Tensor, ...]) -> None:
        chosen[index] = outputs[2]

    def follow(index: int, router: nn.Module, inputs: Any, outputs: tuple[Tensor, ...]) -> tuple[Tensor, ...]:
        shares = outputs[0].float().gather(1, chosen[index]).softmax(-1)
        return outputs[0], shares.to(outputs[1].dtype), chosen[index]

    hooks = [layer.mlp.gate.register_forward_hook(partial(record, i)) for i, layer in enumerate(model.layers)]
    for index, layer in enumerate(follower.layers):
        layer.mlp.gate.register_forward_hook(partial(follow, index))
    if name == "fp8_delayed":
        _step(model, x, dy)  # Its first step has no amax to go by.
    got, want = _step(model, x, dy), _step(follower, x, dy)
    for hook in hooks:
        hook.remove()
    limit, row_limit = accuracy.LAYER_LIMITS[coarsest(name)]
    limit, row_limit = accuracy.BLOCK_DEPTH * len(model.layers) ** 0.5 * limit, accuracy.BLOCK_DEPTH * row_limit
    return accuracy.worst(
        accuracy.compare(key, _rows(key, got[key]), _rows(key, want[key]), limit=limit, row_limit=row_limit)
        for key in want
    )


def case(*sizes: int, recipes: Sequence[str] = ()) -> Case:
    batch, length, layers, hidden, heads, kv_heads, size, width, _, k = sizes
    plain = _model(*sizes[2:])
    x, dy = normal(batch, length, hidden).requires_grad_(), normal(batch, length, hidden)

    def contender(model: Any, check: Any) -> Contender:
        return Contender(partial(_step, model, x, dy), check, lambda: model(inputs_embeds=x).last_hidden_state)

    def octavo(name: str = DEFAULT, *, cached: bool = False, norms: bool = False) -> Contender:
        model = ot.convert(_twin(plain), recipe(name), norms=norms)
        made = contender(model, partial(_check, model, plain, x, dy, name))
        return with_cached_weights(made, model) if cached else made

    tokens, weights = batch * length, sum(parameter.numel() for parameter in plain.parameters())
    attention = attention_flops(layers * tokens, length, hidden, heads, kv_heads, size)
    return Case(
        # The baseline is what the others are checked against.
        {
            "grouped_mm": partial(contender, plain, dict),
            "octavo": octavo,
            "octavo-norms": partial(octavo, norms=True),
            "octavo-cached": partial(octavo, cached=True),
        },
        flops=attention | {"experts": layers * 18 * tokens * k * hidden * width},
        bytes=2 * (5 * layers * x.numel() + 3 * weights),
        weights=weights,
        asked={label(name): partial(octavo, name) for name in recipes},
    )
