"""What the ranks check together. A check ends its collectives before it judges, so a wrong rank holds up no other."""

import copy
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor import DTensor
from torch.distributed.tensor.parallel import parallelize_module

import octavo.torch as ot
import octavo.torch.distributed as od
from octavo.cli.bench import accuracy, case, comm, moe
from octavo.cli.bench.case import Contender
from octavo.cli.bench.suites import DEFAULT
from octavo.cli.check.rows import BF16, Row, sizes
from octavo.formats import BLOCK, cdiv
from octavo.torch.distributed.algorithms import MULTICAST_ROWS


def algorithms(ctx: od.CommContext) -> Iterator[Row]:
    tokens, width = sizes()

    def make(op: str, algo: str, name: str) -> Contender:
        torch.manual_seed(ctx.rank)
        share = cdiv(tokens, ctx.size)
        if algo.endswith("multicast"):
            share = min(share, MULTICAST_ROWS // ctx.size)
        rows = share * (1 if op == comm.OPS[0] else ctx.size)
        a, b = case.gemm_operands(case.normal(rows, width), case.normal(width, width), name)
        want = comm.unfused(ctx, op, case.values(a), case.values(b))
        return case.product(partial(getattr(od, op), ctx, a, b, algo=algo), lambda: want)

    for op in comm.OPS:
        for algo in od.ALGORITHMS:
            yield Row(f"{op} {algo}", partial(make, op, algo), (BF16, "fp8_block"))


def styles(ctx: od.CommContext) -> Iterator[Row]:
    hidden, device = sizes()[1], case.device()
    tokens, width = cdiv(sizes()[0], 8 * ctx.size) * 8 * ctx.size, cdiv(hidden, BLOCK * ctx.size) * BLOCK * ctx.size
    mesh = DeviceMesh.from_group(ctx.group, device.type)

    def styled(style: Any) -> Callable[[Any], object]:
        return lambda module: parallelize_module(module, mesh, style)

    def shard(module: Any) -> None:
        fully_shard(module, mesh=mesh)
        od.fp8_all_gather(module)

    def make(build: Any, change: Any, dims: tuple[int | None, int | None], mean: bool, name: str) -> Contender:
        if device.type == "cuda" and dist.get_backend(ctx.group) != "nccl":
            raise RuntimeError("the styles cannot run: they need a GPU for each rank")
        module = build(device=device, dtype=torch.bfloat16, recipe=None)
        x, dy = case.normal(tokens, width), case.normal(tokens, width)
        routing = moe.routing(tokens, 2 * ctx.size, 2) if isinstance(module, ot.Experts) else ()
        inputs = [each.detach() for each in (x, *routing)]
        for tensor in (*inputs, dy, *module.parameters()):
            dist.broadcast(tensor.detach(), group=ctx.group, group_src=0)
        plain = copy.deepcopy(module).float()
        module.recipe = case.recipe(name)
        change(module)

        def mine(whole: Tensor, side: int) -> Tensor:
            dim = dims[side]
            return whole if dim is None else whole.chunk(ctx.size, dim)[ctx.rank].contiguous()

        run = partial(_step, module, [mine(each, 0) for each in inputs], mine(dy, 1))

        def check() -> dict[str, float]:
            y, dx, *gradients = run()
            gradients = [each.full_tensor() if isinstance(each, DTensor) else each for each in gradients]
            whole_y, whole_dx, *exact = _step(plain, [x.float(), *inputs[1:]], dy.float())
            want = {"y": mine(whole_y, 1), "dx": mine(whole_dx, 0)}
            for (key, _), gradient in zip(plain.named_parameters(), exact, strict=True):
                want[f"d {key}"] = gradient / ctx.size if mean else gradient
            return accuracy.of_layer([y, dx, *gradients], want, case.coarsest(name))

        return Contender(run, check)

    linear, mlp = partial(ot.Linear, width, width), partial(ot.LayerNormMLP, width, width)
    gated = partial(mlp, activation="swiglu", interleaved=True)
    experts = partial(ot.Experts, 2 * ctx.size, width, max(hidden // 4, BLOCK))
    # The module, its change, and the axes along which its input and output are split.
    table = {
        "ColumnParallel": (linear, styled(od.ColumnParallel(sequence_dim=0, context=ctx)), (0, 1)),
        "RowParallel": (linear, styled(od.RowParallel(sequence_dim=0, context=ctx)), (1, 0)),
        "TensorParallel": (mlp, styled(od.TensorParallel()), (None, None)),
        "TensorParallel, gated, sequence": (gated, styled(od.TensorParallel(sequence_dim=0)), (0, 0)),
        "ExpertParallel": (experts, styled(od.ExpertParallel(average=False)), (0, 0)),
        "ExpertParallel, two chunks": (experts, styled(od.ExpertParallel(chunks=2, average=False)), (0, 0)),
        "Replicated": (linear, styled(od.Replicated()), (0, 0)),
        "FSDP2, fp8_all_gather": (linear, shard, (0, 0)),
    }
    for name, entry in table.items():
        yield Row(name, partial(make, *entry, entry[1] is shard), (BF16, DEFAULT) if entry[0] is gated else None)
    head = partial(_Head, width, width), styled({"linear": od.ColumnParallel()}), (None, None), False
    yield Row("split vocabulary", partial(make, *head), (BF16, DEFAULT))
    attention = _Attention, lambda module: setattr(module, "group", ctx.group), (0, 0), False
    yield Row("context_attention", partial(make, *attention), (BF16,))


TABLES = {"algorithms": algorithms, "styles": styles}


class _Head(nn.Module):
    """Gives each token's loss in all its places."""

    def __init__(self, *sizes: int, recipe: Any, **options: Any) -> None:
        super().__init__()
        self.linear, self.recipe = ot.Linear(sizes[0], sizes[1], False, **options), recipe

    def forward(self, x: Tensor) -> Tensor:
        weight, labels = self.linear.weight, torch.arange(len(x), device=x.device) % self.linear.out_features
        options: dict[str, Any] = {"recipe": self.recipe, "reduction": "none", "split": isinstance(weight, DTensor)}
        return ot.linear_cross_entropy(x, weight, labels, **options).to(x.dtype)[:, None].expand_as(x)


class _Attention(nn.Module):
    """Attends to one sequence of heads that are their own keys and values."""

    def __init__(self, **_: Any) -> None:
        super().__init__()
        self.group: Any = None

    def forward(self, x: Tensor) -> Tensor:
        attend: Any = ot.attention if self.group is None else partial(od.context_attention, group=self.group)
        heads = x.unflatten(1, (-1, BLOCK))[None]
        return attend(heads / BLOCK**0.5, heads, heads, causal=True).reshape(x.shape)  # type: ignore[no-any-return]


def _step(module: Any, inputs: list[Tensor], dy: Tensor) -> list[Any]:
    """Return the output, the first input's gradient, and those of the parameters."""
    module.zero_grad()
    y = module(x := inputs[0].detach().requires_grad_(), *inputs[1:])
    y.backward(dy)
    return [y.detach(), x.grad, *(parameter.grad for parameter in module.parameters())]
