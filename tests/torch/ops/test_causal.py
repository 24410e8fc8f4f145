import contextlib

import pytest
import torch
import torch.nn.functional as F

from octavo.torch import _private
from octavo.torch.ops.attention import causal, sdpa
from tests.support.attention import stand_ins

DEVICES = ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.timeout(120)])]


@pytest.fixture(params=DEVICES)
def device(request, monkeypatch):
    def flash(q, k, v, dropout, scale):
        return F.scaled_dot_product_attention(q, k, v, None, dropout, True, scale=scale, enable_gqa=True)

    monkeypatch.setenv("OCTAVO_ATTENTION", "torch")
    if request.param == "cpu":
        monkeypatch.setattr(_private, "flash_causal", flash)
        monkeypatch.setattr(causal, "CUDNN_STEP", 32)
    monkeypatch.setattr(causal, "_uses_cudnn", lambda device: True)
    with stand_ins(monkeypatch) if request.param == "cpu" else contextlib.nullcontext():
        yield request.param


@contextlib.contextmanager
def never_waiting(device):
    if device == "cuda":
        torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        if device == "cuda":
            torch.cuda.set_sync_debug_mode("default")


def check(device, seen, bounds, left=-1, value=64):
    """`seen` is [B, S, S], and true where a query may see a key that is not after it or too far before."""
    batch, length, _ = seen.shape
    shapes = (4, 64), (2, 64), (2, value), (4, value)
    *inputs, dy = [torch.randn(batch, length, *shape, device=device).bfloat16().requires_grad_() for shape in shapes]
    with never_waiting(device if bounds else "cpu"):
        y = causal.attention(*[x.transpose(1, 2) for x in inputs], bounds, left, 0.2, 0.0, None)
        got = y, *torch.autograd.grad(y, inputs, dy)
    seen = (seen.tril() if left < 0 else seen.tril().triu(-left)).to(device)[:, None]
    q, k, v = (x.double().repeat_interleave(4 // x.shape[2], 2).transpose(1, 2) for x in inputs)
    terms = (q @ k.mT * 0.2).exp() * seen
    y = (terms / terms.sum(3, keepdim=True).clamp(min=1e-30) @ v).transpose(1, 2)
    for ours, exact in zip(got, (y, *torch.autograd.grad(y, inputs, dy.double())), strict=True):
        assert (ours - exact).norm() < 0.015 * exact.norm()


def test_only_a_few_lengths_reach_cudnn(device, monkeypatch):
    attention, lengths, step = sdpa.by_heads, [], causal.CUDNN_STEP
    monkeypatch.setattr(sdpa, "by_heads", lambda q, *others: lengths.append(q.shape[2]) or attention(q, *others))
    for length, value in ((step - 1, 64), (step, 64), (step + 5, 32), (2 * step - 3, 64), (step - 1, 64)):
        check(device, torch.ones(2, length, length, dtype=torch.bool), None, value=value)
    assert lengths == [step, 2 * step]


@pytest.mark.parametrize("left", [-1, 3])
def test_padded_and_packed_rows(device, left):
    n = 15 if device == "cuda" else 1
    places, left = torch.arange(20 * n), max(left * n, -1)
    for runs in ([(0, 20), (0, 1), (0, 9)], [(0, 20), (19, 20), (7, 20)], [(2, 11), (0, 0), (0, 20)]):
        runs = [(start * n, stop * n) for start, stop in runs]
        real = torch.stack([(places >= start) & (places < stop) for start, stop in runs])
        check(device, real[:, None].expand(-1, 20 * n, -1), causal.padded(runs, 20 * n, torch.device(device)), left)
    starts = [0, 1, 10 * n, 20 * n, 33 * n]
    documents = torch.bucketize(torch.arange(40 * n), torch.tensor(starts), right=True).view(2, -1)
    check(device, documents[:, None] == documents[..., None], causal.packed(starts, 40 * n, torch.device(device)), left)
