"""Decoding with attention's caches."""

from functools import partial

import pytest
import torch

from octavo.torch.ops.attention.api import attention
from octavo.torch.ops.attention.cache import KVCache, PagedKVCache
from tests.support import BF16, assert_near, assert_same
from tests.torch.ops import test_attention
from tests.torch.ops.test_attention import CPU, CUDA, operands

pytestmark, where = test_attention.pytestmark, test_attention.where


def new_cache(where, pages, length=12):
    kind = partial(PagedKVCache, num_pages=pages, page_size=4) if pages else KVCache
    return kind(3, length, 2, 16, device=where.device, dtype=BF16)


@pytest.mark.parametrize("pages", [0, 8])
@pytest.mark.parametrize("extra", ["nothing", "window and sinks", "alibi"])
def test_decoding_equals_the_full_pass(where, pages, extra):
    options = {"nothing": {}, "alibi": {"alibi": True}}.get(extra, {"window": (3, 0), "sinks": where.randn(4)})
    inputs, cache, prompts = operands(where, 11, 11), new_cache(where, pages), where.ints([7, 1, 4])
    full, rows = attention(**inputs, causal=True, **options), torch.arange(3, device=where.device)
    run = partial(attention, causal=True, cache=cache, **options)
    for _ in range(2):  # The second time in slots that are full of NaN.
        y = run(*(x[:, :7] for x in inputs.values()), lengths=prompts)
        real = (torch.arange(7, device=where.device) < prompts[:, None])[..., None, None]
        torch.testing.assert_close(y, full[:, :7] * real, rtol=0.02, atol=0.02)
        for place in (prompts + offset for offset in range(4)):
            y = run(*(x[rows, place, None] for x in inputs.values()))
            torch.testing.assert_close(y[:, 0], full[rows, place], rtol=0.02, atol=0.02)
        assert cache.lengths.tolist() == [11, 5, 8]
        cache.reset()
        cache.append(*[torch.full_like(inputs["k"][:, :8], torch.nan)] * 2)
        cache.reset()


@pytest.mark.parametrize(("pages", "length"), [(0, 5), (4, 12)])
def test_a_full_cache_raises_and_keeps_its_tokens(pages, length):
    cache, (q, k, v) = new_cache(CPU, pages, length), operands(CPU, 3, 3).values()
    cache.append(k, v)
    with pytest.raises(ValueError, match="the cache is full: 6 tokens"):
        attention(q, k, v, cache=cache)
    assert cache.lengths.tolist() == [3, 3, 3]
    assert not cache.overflowed.any()
    assert_same(cache.read()[0][:, :3], k)


@pytest.mark.parametrize(("pages", "length"), [(0, 5), (3, 12)])
def test_an_unread_overflow_spoils_only_its_sequence(where, unread_sizes, pages, length):
    cache, inputs = new_cache(where, pages, length), operands(where, 3, 3)
    attention(**inputs, cache=cache)
    y = attention(**inputs, cache=cache, lengths=where.ints([1, 3, 0]))
    assert cache.overflowed.tolist() == y.isnan().flatten(1).any(1).tolist() == [False, True, False]
    cache.reset(cache.overflowed)
    assert cache.lengths.tolist() == [4, 0, 3]
    y = attention(**inputs, cache=cache, lengths=where.ints([0, 3, 0]))
    torch.testing.assert_close(y[1], attention(**inputs)[1], rtol=0.02, atol=0.02)


def test_a_decoding_step_compiles_once(fresh_compiler):
    inputs, cache = operands(CPU, 3, 3), new_cache(CPU, 8)
    run = torch.compile(partial(attention, causal=True, cache=cache), fullgraph=True, backend="aot_eager")
    with torch._dynamo.config.patch(error_on_recompile=True):
        steps = [run(*(x[:, place, None] for x in inputs.values())) for place in range(3)]
    torch.testing.assert_close(torch.cat(steps, 1), attention(**inputs, causal=True))


@pytest.mark.gpu
@pytest.mark.parametrize("pages", [0, 600])
def test_a_captured_step_goes_on_decoding(pages):
    inputs, cache = operands(CUDA, 700, 700), new_cache(CUDA, pages, 1024)
    full, token = attention(**inputs, causal=True), [x[:, :1].clone() for x in inputs.values()]
    attention(*token, causal=True, cache=cache)
    cache.reset()
    cache.append(inputs["k"][:, :690], inputs["v"][:, :690])
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        y = attention(*token, causal=True, cache=cache)
    for place in range(690, 700):
        for static, x in zip(token, inputs.values(), strict=True):
            static.copy_(x[:, place, None])
        graph.replay()
        assert_near({"y": y[:, 0]}, {"y": full[:, place]}, 1e-2, 3e-2)


@pytest.mark.parametrize(
    ("fault", "value"),
    [("added", -1), ("added", 3), ("held", -3), ("held", 99), ("page", 77), ("page", -1), ("page", -9)],
)
def test_a_caches_bad_bookkeeping_spoils_only_its_sequence(where, unread_sizes, monkeypatch, fault, value):
    inputs, options = operands(where, 2, 2), {"device": where.device, "dtype": BF16}

    def decode(spoil):
        cache = (
            PagedKVCache(3, 8, 2, 16, num_pages=8, page_size=2, **options)
            if fault == "page"
            else KVCache(3, 8, 2, 16, **options)
        )
        attention(**inputs, cache=cache)
        added = where.ints([2, 2, 2])
        if spoil:
            (added if fault == "added" else cache.lengths if fault == "held" else cache.page_table[:, 0])[1] = value
            assert fault != "page" or cache.read()[0][1, :2].isnan().all()
        return attention(**inputs, cache=cache, lengths=added), cache.overflowed.tolist()

    got, marked = decode(True)
    assert got[1].isnan().all() and marked == [False, True, False]
    assert_same(got[::2], decode(False)[0][::2])
    monkeypatch.setenv("OCTAVO_CHECK", "1")
    with pytest.raises(ValueError, match="page_table must" if fault == "page" else "lengths must"):
        decode(True)
