"""An MoE layer's step: SwiGLU experts without biases, given routing, and gradients for all four inputs."""

import itertools
from collections.abc import Sequence
from functools import cache, partial

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import octavo.torch as ot
from octavo.cli.bench import accuracy, baseline, one_rank
from octavo.cli.bench.case import (
    Case,
    Contender,
    coarsest,
    device,
    layer,
    normal,
    recipe,
    with_cached_weights,
    with_changing_shapes,
)
from octavo.cli.bench.suites import DEFAULT, FAST, label
from octavo.torch import _private

_ROUTINGS = 32


def routing(tokens: int, experts: int, k: int, *, skewed: bool = False) -> tuple[Tensor, Tensor]:
    """Return expert ids and weights [T,k], mildly unbalanced.

    If `skewed`, every other token's first choice is expert 0, and a quarter of the experts are idle.
    """
    logits = torch.randn(tokens, experts, device=device()) + 0.25 * torch.randn(experts, device=device())
    if skewed:
        logits[:, max(experts - experts // 4, k) :] = -torch.inf
        logits[::2, 0] = logits[::2].amax(-1) + 0.1
    weights, ids = logits.softmax(-1).topk(k)
    return ids, weights.requires_grad_()


def exact(x: Tensor, ids: Tensor, weights: Tensor, gate_up: Tensor, down: Tensor, dy: Tensor) -> dict[str, Tensor]:
    """Return the output and the four gradients in fp32, worked out one expert at a time."""
    y, dx, dweights, dgate_up, ddown = (
        torch.zeros_like(t, dtype=torch.float32) for t in (x, x, weights, gate_up, down)
    )
    for expert in range(len(down)):
        token, choice = (ids == expert).nonzero(as_tuple=True)
        inputs = x[token], weights[token, choice], gate_up[expert], down[expert]
        rows, scale, first, second = leaves = [tensor.detach().float().requires_grad_() for tensor in inputs]
        gate, up = F.linear(rows, first).chunk(2, -1)
        out = F.linear(F.silu(gate) * up, second) * scale[:, None]
        drows, dweights[token, choice], dgate_up[expert], ddown[expert] = torch.autograd.grad(
            out, leaves, dy[token].float()
        )
        y.index_add_(0, token, out.detach())
        dx.index_add_(0, token, drows)
    return {"y": y, "dx": dx, "d expert_weights": dweights, "d gate_up": dgate_up, "d down": ddown}


def case(tokens: int, hidden: int, width: int, experts: int, k: int, *, recipes: Sequence[str] = ()) -> Case:
    x, dy = normal(tokens, hidden).requires_grad_(), normal(tokens, hidden)
    gate_up = nn.Parameter(normal(experts, 2 * width, hidden).mul_(hidden**-0.5))
    down = nn.Parameter(normal(experts, hidden, width).mul_(width**-0.5))
    routes = {skewed: routing(tokens, experts, k, skewed=skewed) for skewed in (False, True)}
    wants = {skewed: cache(partial(exact, x, *route, gate_up, down, dy)) for skewed, route in routes.items()}

    def compiled() -> Contender:
        torch.compiler.reset()  # Each workload gets kernels for its own static shapes, however many came before.
        function = torch.compile(baseline.moe, dynamic=False, fullgraph=True) if x.is_cuda else baseline.moe
        ids, weights = routes[False]
        return layer(partial(function, x, ids, weights, gate_up, down), [x, weights, gate_up, down], dy, wants[False])

    def octavo(
        name: str = DEFAULT, *, cached: bool = False, skewed: bool = False, changing: bool = False, fast: bool = False
    ) -> Contender:
        module = ot.Experts(experts, hidden, width, device=x.device, dtype=x.dtype, recipe=recipe(name, fast=fast))
        module.gate_up_proj, module.down_proj = gate_up, down
        ids, weights = routes[skewed]
        contender = layer(partial(module, x, ids, weights), [x, weights, gate_up, down], dy, wants[skewed], name)
        if changing:
            return with_changing_shapes(contender, module, [x, ids, weights], [gate_up, down], dy)
        return with_cached_weights(contender, module) if cached else contender

    def parallel() -> Contender:
        """`ExpertParallel` on one rank, with other routing at each step."""
        from torch.distributed.tensor.parallel import parallelize_module

        from octavo.torch.distributed import ExpertParallel

        module = ot.Experts(experts, hidden, width, device=x.device, dtype=x.dtype)
        module.load_state_dict({"gate_up_proj": gate_up, "down_proj": down})
        parallelize_module(module, one_rank.mesh(), ExpertParallel())
        turns = itertools.cycle([routing(tokens, experts, k) for _ in range(_ROUTINGS)])

        def step(ids: Tensor, weights: Tensor) -> list[Tensor]:
            y = module(x, ids, weights)
            return [y.detach(), *map(_private.local, torch.autograd.grad(y, [x, weights, *module.parameters()], dy))]

        def check() -> dict[str, float]:
            return accuracy.of_layer(step(*routes[False]), wants[False](), coarsest(DEFAULT))

        return Contender(lambda: step(*next(turns)), check, partial(module, x, *routes[False]))

    unit, elements = 2 * tokens * k * hidden * width, gate_up.numel() + down.numel()
    return Case(
        {
            "baseline": compiled,
            "octavo": octavo,
            "octavo-cached": partial(octavo, cached=True),
            "octavo-skewed": partial(octavo, skewed=True),
            "octavo-changing": partial(octavo, changing=True),
            "octavo-fast": partial(octavo, FAST, fast=True),
            "octavo-parallel": parallel,
        },
        flops={"up": 2 * unit, "down": unit, "d down": unit, "dW down": unit, "dW up": 2 * unit, "d up": 2 * unit},
        # In BF16: x and the weights are read by both passes, and the pre-activation is kept between them;
        # y, dy, dx and the weight gradients move once.
        bytes=2 * (5 * x.numel() + 3 * elements + 2 * tokens * k * 2 * width),
        weights=elements,
        asked={label(name): partial(octavo, name) for name in recipes},
    )
