"""Run each family of the layers' kernels on small ragged shapes, for compute-sanitizer to watch."""

import os
import sys
from unittest import mock

import torch

import octavo.torch as ot
from octavo.formats import FP8_BLOCK
from octavo.hopper import attention, compiler, gemm, program, tiles, workspace
from octavo.recipes import Recipe
from octavo.torch import bridge
from octavo.torch.distributed import atomic
from octavo.torch.distributed.parallel.cargo import Load
from octavo.torch.distributed.parallel.order import lay_out
from octavo.torch.distributed.schedules import Product
from octavo.torch.ops.blocks import api as blocks
from octavo.torch.ops.cross_entropy.api import linear_cross_entropy
from octavo.torch.ops.gemm.reference import Options


def randn(*shape, dtype=torch.bfloat16):
    return torch.randn(shape).to(dtype).requires_grad_()


def backward(*results):
    for y in results:
        y.backward(torch.ones_like(y))


def default_recipe(sizes):
    for hidden, width, dtype in ((264, 136, torch.bfloat16), (75, 41, torch.float32)):
        x, weights, ids = randn(190, hidden, dtype=dtype), randn(190, 2), torch.randint(-1, 5, (190, 2))
        experts = randn(4, 2 * width, hidden), randn(4, hidden, width)
        biases = {"gate_up_bias": randn(4, 2 * width), "down_bias": randn(4, hidden)}
        backward(ot.moe(x, ids, weights, *experts, **biases), ot.grouped_mlp(x, sizes, *experts))
        adapters = [(randn(4, 5, stack.shape[2]), randn(4, stack.shape[1], 5), 2.0) for stack in experts]
        backward(ot.moe(x, ids, weights, *experts, adapters=adapters))
    backward(ot.grouped_mlp(x, sizes, *experts, activation="clamped_swiglu"))
    ot.gemm(ot.transpose(ot.quantize(x)), ot.transpose(ot.quantize(x, "fp8_tile")).mT)


def other_recipes(sizes):
    x, weights, ids = randn(190, 136), randn(190, 2), torch.randint(-1, 5, (190, 2))
    gate_up, down = randn(4, 144, 136), randn(4, 136, 72)
    for recipe in ("fp8_tensor", "fp8_row", None):
        backward(ot.moe(x, ids, weights, gate_up, down, down_bias=randn(4, 136), recipe=recipe))
    backward(ot.grouped_linear(x[:, :75], gate_up[..., :75], sizes, recipe="nvfp4"))
    backward(ot.grouped_linear(x, gate_up, sizes, recipe="fp8_delayed", state=ot.DelayedState(num_groups=4)))

    with torch.no_grad():
        rows, members = ot.quantize(x, "mxfp8"), [ot.quantize(w, "mxfp4").mT for w in gate_up]
        ot.gemm(x[:37], members[0])
        ot.gemm(ot.fold(rows), ot.fold(members[0], "fp8_tile"), gelu=True, pre_activation=x.new_empty(190, 144))
        ot.grouped_gemm(rows, members, sizes, out=[x.new_empty(size, 144) for size in sizes.tolist()])


def hopper_tiles(sizes):
    x, w = randn(190, 136), randn(4, 264, 136)
    columns, squares = ot.quantize(x, "fp8_block", 0, sizes), ot.quantize(x, "fp8_tile", 0, sizes)
    for tile in (tiles.WIDE, tiles.SQUARE, tiles.NARROW):
        program.variants.cache_clear()
        with mock.patch.object(tiles, "choose", return_value=tile):
            ot.grouped_gemm(columns.mT, squares, sizes, out=torch.zeros(4, 136, 136), beta=1.0)
            ot.gemm(ot.quantize(x, "fp8_row"), ot.quantize(w[0], "fp8_row").mT, fast_accumulation=True)
            backward(ot.linear(x[:33], w[0], w[1, :, 0]), ot.grouped_linear(x, w, sizes))
    program.variants.cache_clear()
    ot.gemm(ot.quantize(x), ot.quantize(w[0, :77]).mT)
    # One cluster claims several tiles, and uses each of its stages again.
    ot.gemm(ot.quantize(randn(900, 392)), ot.quantize(randn(72, 392), "fp8_tile").mT, max_sms=2)


def hopper_experts(sizes):
    x, experts = randn(190, 136), (randn(4, 144, 136), randn(4, 136, 72))
    # PEFT keeps B with its experts last.
    adapters = [(randn(4, 8, stack.shape[2]), randn(stack.shape[1], 8, 4).permute(2, 0, 1), 2.0) for stack in experts]
    backward(ot.moe(x, torch.randint(4, (190, 2)), randn(190, 2), *experts, adapters=adapters))
    for staged in (False, True):
        program.variants.cache_clear()
        with mock.patch("octavo.hopper.weights.suit_stages", return_value=staged):
            backward(ot.grouped_mlp(x, sizes, *experts))
    program.variants.cache_clear()


def hopper_blocks():
    def layers(*rows, columns=136):
        return [blocks.Projection(randn(count, columns), randn(count)) for count in rows]

    x, norm, table = randn(2, 67, 136), blocks.Norm(randn(136), 1e-5), torch.randn(67, 32)
    for size in (64, 256):
        turning = {"head_norms": (blocks.Norm(randn(size), 1e-5),) * 2, "rotation": blocks.Rotation(table, table)}
        made = blocks.attention_input(x, norm, layers(3 * size, size, size), size, **turning)
        backward(sum(part.sum() for part in (*made, *blocks.turn_heads(*made[:2], **turning))))
    down, wide = layers(136, columns=72), randn(3, 2056)
    backward(blocks.feed_forward(x, x, norm, layers(72, 72) + down), blocks.attention_output(x[..., :72], *down, x))
    backward(blocks.add_norm(wide, wide, blocks.Norm(randn(2056), 1e-5), quantize=True)[0])


def hopper_adapters():
    x, norm = randn(2, 67, 128), blocks.Norm(randn(128), 1e-5)
    for dropout in (0.0, 0.2):
        adapters = [blocks.Adapter(randn(rank, 128), randn(128, rank), 2.0, dropout) for rank in (5, 16)]
        layers = [blocks.Projection(randn(128, 128).detach(), adapters=adapters)] * 3
        backward(sum(part.sum() for part in blocks.attention_input(x, norm, layers, 64)))
        backward(blocks.feed_forward(x, None, norm, layers), blocks.attention_output(x, layers[0], x))


def hopper_loss():
    x, weight, bias, labels = randn(131, 72), randn(301, 72), randn(301), torch.arange(131) % 7 * 50
    for options in ({"softcap": 3.0, "label_smoothing": 0.1}, {"recipe": None}):
        backward(linear_cross_entropy(x, weight, labels, bias, ignore_index=50, chunk_size=128, **options))


def hopper_attention():
    bounds, lengths = torch.tensor([0, 1, 1, 140, 300]), torch.tensor([131, 0])
    with mock.patch.dict(os.environ, OCTAVO_ATTENTION="hopper"):
        for size, value_size in ((40, 64), (128, 128), (192, 128), (256, 256)):
            q, k, v = randn(310, 2, size), randn(310, 1, size), randn(310, 1, value_size)
            backward(ot.attention(q, k, v, causal=True, layout="thd", cu_seqlens=bounds, sinks=randn(2)))
        x, eight_bits = randn(310, 2, 72), Recipe(attention=True)
        backward(ot.attention(x, x, x, causal=True, layout="thd", cu_seqlens=bounds, recipe=eight_bits))
        for size, recipe in ((256, None), (128, eight_bits)):
            x = randn(310, 2, size)
            ot.attention(x, x, x, layout="thd", cu_seqlens=bounds, recipe=recipe, quantize="fp8_block")
        x = randn(2, 150, 1, 128)
        program.variants.cache_clear()
        with mock.patch.dict(attention.TILINGS, {(128, 128): attention.TILINGS[128, 128]._replace(fused=None)}):
            backward(ot.attention(x, x, x, window=(20, 3), lengths=lengths))
        with mock.patch.object(attention, "LEAST_DIVIDED", 0):
            backward(ot.attention(randn(1, 70, 2, 128), x[:1, :9], x[1:, :9]))
        program.variants.cache_clear()


def hopper_transposed_store():
    """Only JAX's layers reach it."""

    def sequence(context, dy, x, out):
        left, right = dy.operand(context), x.operand(context)
        gemm.weight_gradient(context, gemm.dense(left.lines), left, right, out, False)

    out = torch.empty(77, 192, dtype=torch.bfloat16).mT
    bridge.launch(sequence, ot.quantize(randn(192, 136)), ot.quantize(randn(77, 136), "fp8_tile"), out)


def hopper_chunks():
    """The sanitizer runs one kernel at a time, so a flag is waited for only once it is up."""
    sizes, b = [130, 0, 17], ot.quantize(randn(72, 144), "fp8_tile").mT
    flags, product = atomic.new_flags(3, b.device), Product(b, torch.empty(147, 72), Options(max_sms=4))
    atomic.multiply(ot.quantize(randn(147, 144)), product, flags, sizes, [2, 1, 0], False, 60.0)
    atomic.wait(flags, 0, 60.0)
    atomic.multiply(ot.quantize(randn(3, 130, 144)), product, flags, sizes, [1, 2, 0], True, 60.0)


def hopper_exchange():
    ids, order, _ = lay_out(torch.randint(-1, 8, (4101, 3)), 2, 3, 3, 900, 1200)
    for format, once in ((FP8_BLOCK, False), (FP8_BLOCK, True), (None, False)):
        load = Load.of(randn(4101, 75).detach(), format, ids, torch.rand(ids.shape), once=once)
        load.take(order.lines[:2700], order.places)
    order.sum(randn(len(order.lines), 8).detach())


def optimizers():
    params = [randn(8192 + 21), randn(0), randn(40).detach()[1:].requires_grad_()]
    for param in params:
        param.grad = torch.ones_like(param)
    for optimizer in (ot.AdamW(params), ot.SGD(params), ot.SGD(params, momentum=0.9)):
        optimizer.step()
    ot.AdamW(params, state_bits=8, max_grad_norm=1.0).step()


def main(device="cuda"):
    with torch.device(device):
        sizes = torch.tensor([0, 137, 1, 33])
        other_recipes(sizes)
        default_recipe(sizes)
        if os.environ["OCTAVO_BACKEND"] == "hopper":
            hopper_tiles(sizes)
            hopper_experts(sizes)
            hopper_blocks()
            hopper_adapters()
            hopper_loss()
            hopper_attention()
            hopper_transposed_store()
            hopper_chunks()
            hopper_exchange()
            optimizers()


if __name__ == "__main__":
    # The sanitizer knows the bounds of allocations alone, so each scratch buffer is one.
    workspace.place = lambda scratch, results, allocate: [(allocate(buffer.size), 0) for buffer in scratch]
    program._SCRATCH_ALIGNMENT = 1
    if "racecheck" in sys.argv:
        compiler.OPTIONS += (b"-DVOICES=32",)
    main()
    torch.cuda.synchronize()
