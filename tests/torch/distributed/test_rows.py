"""The order of a rank's rows and their cargo, beside loops that spell them out. No other rank takes part."""

import itertools
import random

import pytest
import torch

import octavo.torch as ot
from octavo.formats import FORMATS
from octavo.torch.distributed.parallel.cargo import Load
from octavo.torch.distributed.parallel.order import Order, lay_out, numbered
from octavo.torch.distributed.parallel.routes import MAX_CHUNKS
from tests.support import FLOATS, assert_same, launches, views


def spelt_out(ids, share, ranks, chunks, room, most):
    tokens, late = len(ids), max(chunks - 1, 1)
    places, later = [[-1] * ranks for _ in ids], []
    sizes = [[[0, 0] for _ in range(1 + late)] for _ in range(ranks)]
    for rank in range(ranks):
        rows = used = 0
        for token, experts in enumerate(ids):
            if slots := sum(rank * share <= id < (rank + 1) * share for id in experts):
                rows, used = rows + 1, used + slots
                if rows <= room and used <= most:
                    chunk, places[token][rank] = 0, rank * room + rows - 1
                else:
                    later.append((chunk := max(token // -(-tokens // chunks), 1), rank, token))
                sizes[rank][chunk][0] += 1
                sizes[rank][chunk][1] += slots
    for row, (_, rank, token) in enumerate(sorted(later), ranks * room):
        places[token][rank] = row
    return places, sizes


@pytest.mark.usefixtures("dirty")
@pytest.mark.parametrize("tokens", [0, 1, 5, 257, 4096, 9001])
def test_rows_lie_by_room_then_chunk_rank_and_token(target, tokens):
    draw = random.Random(tokens).randint
    for chunks in range(1, MAX_CHUNKS + 1) if tokens < 1000 else (1, 2, MAX_CHUNKS):
        ranks, share, top_k = draw(1, 5), draw(1, 4), draw(1, 6)
        room, most = (0, 0) if chunks == 1 else (draw(0, tokens + 1), draw(0, 2 * tokens))
        ids = torch.randint(-2, draw(1, ranks * share + 2), (tokens, top_k))
        if chunks % 2:
            ids[::3, 0] += 2**32 * (-1) ** (chunks // 2)
        given = views((ids if chunks % 2 else ids.int()).to(target.device))[chunks % 3]

        clamped, (places, lines), sizes = lay_out(given, share, ranks, chunks, room, most)
        assert_same(clamped, ids.clamp(-1, ranks * share).int())
        assert (places.tolist(), sizes.tolist()) == spelt_out(ids.tolist(), share, ranks, chunks, room, most)
        owner = {row: token for token, rows in enumerate(places.tolist()) for row in rows}
        assert lines.tolist() == [owner.get(row, 0) for row in range(ranks * room + tokens * min(top_k, ranks))]


@pytest.mark.usefixtures("dirty")
@pytest.mark.parametrize("name", [None, "fp8_block", "fp8_row", "mxfp8", "mxfp4"])
@pytest.mark.parametrize(("width", "dtype"), [*zip((2184, 75, 130), FLOATS, strict=True)])
def test_a_cargo_has_its_lines_and_padding_is_for_no_expert(target, name, width, dtype):
    ids, weights = torch.randint(-1, 7, (21, 3)).to(target.device), target.randn(3, 21, dtype=torch.float32).mT
    ids, (places, lines), _ = lay_out(ids, 2, 3, 2, 13, 15)
    real = torch.isin(torch.arange(39, device=target.device), places)
    assert 0 < real.sum() < 39
    x = target.uneven(21, width, dtype=dtype)
    values = x if name is None else ot.quantize(x, name).dequantize(torch.float32)
    for view, once in itertools.product((x, *views(x)) if name in (None, "fp8_block") else (x,), (False, True)):
        tokens, alone = (Load.of(view, FORMATS.get(name), *notes, once=once) for notes in ((ids, weights), ()))
        for load, own, rooms in ((tokens, lines[:39], places), (tokens, lines[39:], None), (alone, lines[5:], None)):
            cargo = load.take(own, rooms)
            assert_same(cargo.rows(width) if name is None else cargo.rows(width).dequantize(torch.float32), values[own])
            if load is tokens:
                assert_same(cargo.part(-2), ids[own] if rooms is None else ids[own].where(real[:, None], -1))
                assert_same(cargo.part(-1), weights[own])
        assert len(tokens.take(lines[:0], places).words) == 0


@pytest.mark.usefixtures("dirty")
@pytest.mark.parametrize("dtype", FLOATS)
@pytest.mark.parametrize("width", [2, 8, 75, 1032])
def test_each_line_gets_the_sum_of_its_rows(target, width, dtype):
    order = Order.of(numbered(torch.rand(19, 5, device=target.device) < 0.4), 95)
    rows = torch.randint(-20, 20, (96, width), device=target.device).to(dtype)
    expected = (rows[order.places] * (order.places >= 0)[..., None]).sum(1)
    for view in (rows, *views(rows)):
        assert_same(order.sum(view), expected + 0)


def test_new_sizes_and_routing_trace_nothing_new(monkeypatch):
    launches.pretend(monkeypatch, "hopper")
    traced = launches.traces(monkeypatch)
    for tokens in (300, 517, 9000):
        traced.clear()
        ids, (places, lines), _ = lay_out(torch.randint(8, (tokens, 2)), 2, 4, 2, tokens // 5, tokens // 4)
        load = Load.of(torch.randn(tokens, 256).bfloat16(), None, ids, torch.rand(tokens, 2))
        load.take(lines[: tokens // 5 * 4], places)
        load.take(lines[tokens:])
        assert len(traced) == (3 if tokens == 300 else 0)
