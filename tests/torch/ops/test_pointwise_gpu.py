"""What softmax, RoPE, dropout and the transpose must do that only a GPU can show."""

import pytest
import torch

import octavo.torch as ot
from octavo.torch.ops.dropout.api import dropout
from octavo.torch.ops.rope.api import rope
from octavo.torch.ops.softmax.api import softmax
from octavo.torch.ops.transpose.api import transpose
from tests.support import BF16, assert_same, step

pytestmark = pytest.mark.gpu


def test_a_replay_draws_a_new_mask_and_reads_new_sequences():
    x, angles = torch.randn(6, 2, 128, dtype=BF16, device="cuda"), torch.rand(6, 64, device="cuda")
    bounds = torch.tensor([0, 2, 6], device="cuda")

    def run():
        steady = step(lambda x: softmax(rope(x, angles, cu_seqlens=bounds)), {"x": x}, x)
        return steady, step(dropout, {"x": x}, x)

    run()
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        steady, dropped = run()
    graph.replay()
    first = dropped["y"].clone()
    bounds[1] = 5
    graph.replay()
    assert not dropped["y"].equal(first)
    assert_same(dropped["x"], dropped["y"])
    assert_same(steady, run()[0])


def test_more_than_2_to_the_31_elements():
    if torch.cuda.mem_get_info()[0] < 20 * 2**30:
        pytest.skip("needs 20 GiB of free GPU memory")
    x, angles = torch.randn(2**19 + 4, 4096, dtype=BF16, device="cuda"), torch.rand(4, 64, device="cuda")
    for function in (softmax, lambda x: rope(x.view(-1, 4, 32, 128), angles).view(x.shape)):
        tail = x[-4:]
        assert_same(
            {k: v[-4:].clone() for k, v in step(function, {"x": x}, x).items()}, step(function, {"x": tail}, tail)
        )
    y, dx = (values[-4:].clone() for values in step(dropout, {"x": x}, x).values())
    assert_same(dx, y)
    assert_same(y, 2 * x[-4:] * (y != 0))
    assert 0.45 < (y == 0).float().mean() < 0.55
    q = ot.quantize(x, "fp8_tile")
    assert_same(transpose(q).data.view(torch.uint8)[-4:], q.data.view(torch.uint8)[:, -4:].mT)
