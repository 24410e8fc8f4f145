"""Run each family of kernels on small ragged shapes, for compute-sanitizer to watch."""

import itertools
from unittest import mock

import torch

import octavo.torch as ot
from octavo.hopper import tiles


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to("cuda", dtype).requires_grad_()


def other_recipes(sizes):
    x, weights, ids = randn(190, 136), randn(190, 2), torch.randint(-1, 5, (190, 2)).cuda()
    gate_up, down = randn(4, 144, 136), randn(4, 136, 72)
    for recipe in ("fp8_tensor", "fp8_row", None):
        y = ot.moe(x, ids, weights, gate_up, down, down_bias=randn(4, 136), recipe=recipe)
        y.backward(torch.ones_like(y))
    y = ot.grouped_linear(x[:, :75], gate_up[..., :75], sizes, recipe="nvfp4")
    y.backward(torch.ones_like(y))

    with torch.no_grad():
        rows, members = ot.quantize(x, "mxfp8"), [ot.quantize(w, "mxfp4").mT for w in gate_up]
        ot.gemm(x[:37], members[0])
        ot.gemm(ot.fold(rows), ot.fold(members[0], "fp8_tile"), gelu=True, pre_activation=x.new_empty(190, 144))
        ot.grouped_gemm(rows, members, sizes, out=[x.new_empty(size, 144) for size in sizes.tolist()])


def main():
    sizes = torch.tensor([0, 137, 1, 33], device="cuda")
    other_recipes(sizes)
    for hidden, width, dtype in ((264, 136, torch.bfloat16), (75, 41, torch.float32)):
        x, weights, ids = randn(190, hidden, dtype=dtype), randn(190, 2), torch.randint(-1, 5, (190, 2)).cuda()
        experts = randn(4, 2 * width, hidden), randn(4, hidden, width)
        biases = {"gate_up_bias": randn(4, 2 * width), "down_bias": randn(4, hidden)}
        for y in (ot.moe(x, ids, weights, *experts, **biases), ot.grouped_mlp(x, sizes, *experts)):
            y.backward(torch.ones_like(y))

    x, w = randn(190, 136), randn(4, 264, 136)
    columns, squares = ot.quantize(x, "fp8_block", 0, sizes), ot.quantize(x, "fp8_tile", 0, sizes)
    for tile, fast in itertools.product((tiles.WIDE, tiles.SQUARE, tiles.NARROW), (False, True)):
        with mock.patch.object(tiles, "choose", return_value=tile):
            total = torch.zeros(4, 136, 136, device="cuda")
            ot.grouped_gemm(columns.mT, squares, sizes, out=total, beta=1.0, fast_accumulation=fast)
            if not fast:
                for y in (ot.linear(x[:33], w[0], w[1, :, 0]), ot.grouped_linear(x, w, sizes)):
                    y.backward(torch.ones_like(y))
    ot.gemm(ot.quantize(x), ot.quantize(w[0, :77]).mT)
    torch.cuda.synchronize()


if __name__ == "__main__":
    main()
