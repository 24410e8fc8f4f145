import contextlib
import functools
import itertools
import math
import os
from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import fully_shard
from torch.nn.parallel import DistributedDataParallel
from torch.utils.checkpoint import checkpoint

import octavo.torch as ot
from octavo.recipes import RECIPES, Delayed, Recipe
from octavo.torch.distributed import collectives
from octavo.torch.distributed.parallel import ExpertParallel, Replicated, costs, routes
from octavo.torch.distributed.parallel import experts as experts_of_ranks
from octavo.torch.distributed.parallel.routes import ROOMY
from octavo.torch.ops.moe.layer import Sparse
from octavo.torch.ops.plans import gradient
from tests.support.parallel import close, compare, expert_step, mesh, mine, same_gradients, shaken, styled
from tests.support.ranks import World
from tests.support.shared_memory import emulated_gpu

pytestmark = pytest.mark.slow


def each_recipe():
    for recipe in ("fp8_block", None, "fp8_tensor", "fp8_row", "mxfp8", "mxfp4"):
        # Five experts leave the last of four ranks with none.
        plain = ot.MoE(5, 160, 48, 2, bias=True, recipe=recipe)
        compare(styled(plain, ExpertParallel(average=False)), plain, torch.randn(37, 160), (0, 0), 1e-5)
    for options in (
        {"activation": "gelu"},
        {"interleaved": True, "bias": True},
        {"shared_intermediate_size": 32, "shared_gate": True},
    ):
        plain = ot.MoE(6, 128, 32, 3, **options)
        model = styled(plain, ExpertParallel())
        compare(model, plain, torch.randn(12, 5, 128), (0, 0), 1e-3, scale=1 / dist.get_world_size())


def test_moe_matches_one_process(world):
    world.run(each_recipe)


def routed(ids, capacity):
    ids, plain = torch.tensor(ids, dtype=torch.int64).view(-1, 2), shaken(ot.Experts(4, 64, 32, dtype=torch.bfloat16))
    model = styled(plain, ExpertParallel(capacity=capacity, average=False))
    x, dy = torch.randn(2, len(ids), 64).bfloat16()
    inputs = x, ids, torch.rand(ids.shape), dy
    for got, expected in zip(
        expert_step(model, *[mine(t, 0) for t in inputs]), expert_step(plain, *inputs), strict=True
    ):
        assert torch.equal(got, mine(expected, 0))
    same_gradients(model, plain, 0)
    assert not model.overflow


@pytest.mark.parametrize("capacity", [None, 16])
def test_a_rank_may_send_or_get_nothing_and_the_bits_are_those_of_one_process(world, capacity):
    for ids in ([[0, 0]] * 8, [[3, 1]], [[0, -1], [-1, -1], [2, 1], [4, 3], [9, 2]], [[-1, -1]] * 4, []):
        world.run(routed, ids, capacity)


def in_chunks():
    """One rank cuts its tokens into more chunks than another, and than it has tokens."""
    rank = dist.get_rank()
    for recipe, tokens, recompute in ((None, 23, True), ("fp8_block", 23, False), ("fp8_block", 2, True)):
        plain, (x, dy) = ot.Experts(5, 128, 32, recipe=recipe), torch.randn(2, tokens, 128)
        inputs = x, torch.randint(-1, 6, (tokens, 3)), torch.rand(tokens, 3), dy
        model = styled(plain, ExpertParallel(chunks=2 + rank, average=False))
        call = functools.partial(checkpoint, model, use_reentrant=False) if recompute else model
        for got, expected in zip(
            expert_step(call, *[mine(t, 0) for t in inputs]), expert_step(plain, *inputs), strict=True
        ):
            close(got, mine(expected, 0), 1e-6)
        # Chunks move the blocks of the weights' gradients, and so what underflows in them.
        same_gradients(model, plain, 1e-5)

    return events_of(styled(plain, ExpertParallel(chunks=2)), inputs)[0]


@contextlib.contextmanager
def reads_noted(events):
    """Note each read of a tensor's values, apart from the bytes that the hosts exchange."""

    def noting(usual):
        return lambda x: (x.dtype != torch.uint8 and events.append("read"), usual(x))[1]

    with (
        mock.patch("octavo.torch.groups.readable", lambda _: False),
        mock.patch.object(torch.Tensor, "tolist", noting(torch.Tensor.tolist)),
        mock.patch.object(torch.Tensor, "numpy", noting(torch.Tensor.numpy)),
    ):
        yield


def events_of(model, inputs):
    """Return the order of a step's work, and its results."""
    events, saved, start = [], [], dist.all_to_all_single

    def started(out, rows, *others, **options):
        work = start(out, rows, *others, **options)
        if rows.ndim != 2 or rows.shape[1] < 32:
            return work
        events.append("send")
        return work and SimpleNamespace(wait=lambda: events.append("wait") or work.wait())

    def execute(*arguments, usual=gradient.execute):
        events.append("GEMMs")
        return usual(*arguments)

    with (
        reads_noted(events),
        mock.patch.object(dist, "all_to_all_single", started),
        mock.patch.object(gradient, "execute", execute),
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
    ):
        results = expert_step(model, *inputs)
    assert not any(t.itemsize == 1 and t.ndim > 2 for t in saved), "a quantised weight is kept"
    return " ".join(events), results


TWO_CHUNKS = (
    "send wait GEMMs read send send wait GEMMs send wait wait send send wait GEMMs send wait GEMMs send wait wait"
)


def test_the_experts_work_on_one_chunk_while_sizes_are_read_and_others_travel(worlds):
    assert worlds(2).run(in_chunks) == [TWO_CHUNKS] * 2


def roomy(reach):
    """The second rank's tokens choose among the first `reach` experts, and the first rank's among all."""
    plain, (x, dy) = ot.Experts(64, 128, 8), torch.randn(2, 400, 128)
    ids = torch.cat([torch.randint(64, (200, 8)), torch.randint(reach, (200, 8))])
    inputs, model = (x, ids, torch.rand(400, 8), dy), styled(plain, ExpertParallel(average=False))
    events, results = events_of(model, [mine(t, 0) for t in inputs])
    for got, expected in zip(results, expert_step(plain, *inputs), strict=True):
        close(got, mine(expected, 0), 1e-6)
    same_gradients(model, plain, 1e-5)
    return events


def test_a_second_chunk_follows_a_roomy_one_on_all_ranks_if_one_rank_has_rows_left(worlds):
    assert worlds(2).run(roomy, 64) == ["send GEMMs read send send GEMMs send"] * 2
    assert worlds(2).run(roomy, 32) == [TWO_CHUNKS.replace(" wait", "")] * 2


def by_default():
    """Return what comes before the read, whatever the recipe, the activation and the number of tokens."""
    starts, experts = set(), experts_of_ranks.moe
    for recipe, activation, tokens in itertools.product((None, *RECIPES), ("swiglu", lambda h: h[:, :32]), (1, 50)):
        model, events = styled(ot.Experts(8, 32, 32, activation=activation, recipe=recipe), ExpertParallel()), []

        def noted(*arguments, events=events, **options):
            events.append("experts")
            return experts(*arguments, **options)

        with reads_noted(events), mock.patch.object(experts_of_ranks, "moe", noted):
            model(torch.randn(tokens, 32), torch.randint(8, (tokens, 2)), torch.rand(tokens, 2))
        starts.add(events[0])
    return starts


def test_by_default_the_experts_start_before_any_size_is_read(worlds):
    assert worlds(4).run(by_default) == [{"experts"}] * 4


def without_padding(like_nccl):
    """Return the rows that each collective sends. With one expert a token, most of the rooms are padding."""
    rank, counts, single = dist.get_rank(), [], dist.all_to_all_single

    def of_lists(outs, parts, group, _):
        counts.append(sum(map(len, parts)))
        outs[rank].copy_(parts[rank])
        peers = [peer for peer in range(3) if peer != rank]
        works = [dist.isend(parts[peer], peer) for peer in peers] + [dist.irecv(outs[peer], peer) for peer in peers]
        return [work.wait() for work in works] and None

    def of_one(out, rows, *others, **options):
        counts.extend([len(rows)] if rows.ndim == 2 and rows.dtype != torch.uint8 else [])
        return single(out, rows, *others, **options)

    for recipe in ("fp8_block", "fp8_tensor", None):
        plain, (x, dy) = ot.Experts(6, 128, 32, bias=True, recipe=recipe), torch.randn(2, 36, 128)
        # The first rank sends nothing, so the first row of each rank's first room is padding.
        ids = torch.cat([torch.full((12,), -1), torch.arange(24) % 6])[:, None]
        inputs, model = (x, ids, torch.rand(36, 1), dy), styled(plain, ExpertParallel(average=False))
        counts.clear()
        with (
            mock.patch.multiple(dist, all_to_all=of_lists, all_to_all_single=of_one),
            mock.patch.object(collectives, "_is_nccl", return_value=like_nccl),
        ):
            results = expert_step(model, *[mine(t, 0) for t in inputs])
        for got, expected in zip(results, expert_step(plain, *inputs), strict=True):
            close(got, mine(expected, 0), 1e-6)
        same_gradients(model, plain, 1e-5)
    return counts


@pytest.mark.parametrize("like_nccl", [False, True])
def test_padding_travels_only_until_the_sizes_are_known(worlds, like_nccl):
    # Tokens, results, their gradients, and those of x and the weights.
    assert worlds(3).run(without_padding, like_nccl) == [[36, 8, 0, 8, 8], [36, 8, 12, 8, 8], [36, 8, 12, 8, 8]]


def delayed_in_chunks():
    """The last rank's experts get only each rank's first token, so its late chunks are empty."""
    recipe = Recipe.named("fp8_delayed").replace(delayed=Delayed(4, amax="most_recent"))
    for activation, reentrant in (("swiglu", None), ("swiglu", False), (lambda h: h[:, :32] * h[:, 32:], True)):
        plain = ot.Experts(6, 128, 32, activation=activation, recipe=recipe)
        for name in ("gate_up_scaling", "down_scaling"):
            # Unset factors follow each chunk's own amax.
            getattr(plain, name).factors.fill_(4)
        model = styled(plain, ExpertParallel(chunks=3, average=False))
        call = model if reentrant is None else functools.partial(checkpoint, model, use_reentrant=reentrant)
        for _ in range(2):
            x, dy = torch.randn(2, 60, 128)
            inputs = x, torch.randint(4, (60, 2)), torch.rand(60, 2), dy
            inputs[1][::20] = torch.tensor([4, 5])
            ours, theirs = expert_step(call, *[mine(t, 0) for t in inputs]), expert_step(plain, *inputs)
            for got, expected in zip(ours, theirs, strict=True):
                close(got, mine(expected, 0), 1e-5)
        for got, expected in zip(model.state_dict().values(), plain.state_dict().values(), strict=True):
            close(got.full_tensor(), expected, 1e-5)


def test_chunks_add_one_entry_to_the_history_of_delayed_scaling(worlds):
    worlds(3).run(delayed_in_chunks)


def errors_in_chunks():
    """Return the largest error in two chunks, over that of one process. Some recipes' scales depend on the chunk."""
    exact, (x, dy), ratios = ot.Experts(4, 128, 64, recipe=None), torch.randn(2, 512, 128), []
    inputs = x, torch.randint(4, (512, 2)), torch.rand(512, 2), dy
    truth = [*(mine(t, 0) for t in expert_step(exact, *inputs)), mine(exact.down_proj.grad, 0)]
    for recipe in RECIPES:
        plain = ot.Experts(4, 128, 64, recipe=recipe)
        plain.load_state_dict(exact.state_dict())
        model = styled(plain, ExpertParallel(chunks=2, average=False))
        ours = *expert_step(model, *[mine(t, 0) for t in inputs]), model.down_proj.grad.to_local()
        theirs = *expert_step(plain, *inputs), plain.down_proj.grad
        ratios += [(a - c).norm() / (mine(b, 0) - c).norm() for a, b, c in zip(ours, theirs, truth, strict=True)]
    return max(ratios).item()


def test_chunks_make_no_recipe_less_exact(worlds):
    assert max(worlds(2).run(errors_in_chunks)) < 1.1


def any_routing_in_chunks():
    """The first chunk's room may go unused, or run out of rows or of slots. Ranks differ in their tokens and k."""
    rank, ranks = dist.get_rank(), dist.get_world_size()
    for seed, recipe in enumerate(["fp8_block", None] * 6):
        torch.manual_seed(seed)
        plain, counts = ot.Experts(7, 128, 32, recipe=recipe), torch.randint(30, (ranks,))
        counts[seed % ranks] *= seed % 4
        own, tokens = slice(int(counts[:rank].sum()), int(counts[: rank + 1].sum())), int(counts.sum())
        (x, dy), weights = torch.randn(2, tokens, 128), torch.rand(tokens, 4)
        ids, width = torch.randint(-1, [8, 2, 5][seed // 4], (tokens, 4)), 3 if rank else 4
        ids[counts[0] :, 3] = -1
        model = styled(plain, ExpertParallel(chunks=2 + seed % 3 if rank == 1 else None, average=False))
        y, dx, dweights = expert_step(plain, x, ids, weights, dy)
        got = expert_step(model, x[own], ids[own, :width], weights[own, :width], dy[own])
        for ours, theirs in zip(got, (y, dx, dweights[:, :width]), strict=True):
            close(ours, theirs[own], 1e-6)
        same_gradients(model, plain, 1e-5)


def test_any_routing_fits_a_first_chunk_of_fixed_size_and_the_others(worlds):
    worlds(3).run(any_routing_in_chunks)


def on_the_kernels(chunks, reach):
    """A roomy chunk has no spare slots here, so that uneven routing overflows it."""
    with (
        emulated_gpu(),
        mock.patch.dict(os.environ, OCTAVO_BACKEND="hopper"),
        mock.patch.object(costs, "best_chunks", return_value=chunks),
        mock.patch.multiple(routes, _SPARE_SLOTS=0, heavy_share=lambda ranks, _: 1 / ranks),
    ):
        plain, (x, dy) = ot.Experts(4, 128, 128, dtype=torch.bfloat16), torch.randn(2, 40, 128).bfloat16()
        inputs = x, torch.randint(-1, reach, (40, 3)), torch.rand(40, 3), dy
        model = styled(plain, ExpertParallel(average=False))
        with mock.patch.object(Sparse, "of", wraps=Sparse.of) as sparse:
            results = expert_step(model, *[mine(t, 0) for t in inputs])
        for got, expected in zip(results, expert_step(plain, *inputs), strict=True):
            close(got, mine(expected, 0), 2**-7)
        same_gradients(model, plain, 2**-7)
    return sparse.call_count


@pytest.mark.parametrize(("chunks", "reach", "calls"), [(2, 5, 2), (ROOMY, 9, 1), (ROOMY, 2, 2)])
def test_the_hopper_kernels_take_rows_as_they_came(worlds, chunks, reach, calls):
    assert worlds(2).run(on_the_kernels, chunks, reach) == [calls] * 2


def overflow():
    model, tokens = styled(ot.Experts(4, 64, 32), ExpertParallel(capacity=3)), 2 if dist.get_rank() else 5
    y = model(torch.randn(tokens, 64), torch.zeros(tokens, 1, dtype=torch.int64), torch.ones(tokens, 1))
    model(torch.randn(1, 64), torch.zeros(1, 1, dtype=torch.int64), torch.ones(1, 1))
    return bool(model.overflow), y.isfinite().any(1).tolist()


def test_overflow_sets_the_flag_everywhere_and_spoils_its_tokens(worlds):
    assert worlds(2).run(overflow) == [(True, [True] * 3 + [False] * 2), (True, [True] * 2)]


def traffic(capacity):
    model = styled(ot.MoE(4, 256, 32, 2, dtype=torch.bfloat16), ExpertParallel(capacity=capacity))
    x, reads = torch.randn(9, 256).bfloat16().requires_grad_(), []
    with reads_noted(reads), mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        y = model(x)
        y.sum().backward()
    return len(reads), [math.prod(call.args[1].shape[1:]) * call.args[1].itemsize for call in exchange.call_args_list]


@pytest.mark.parametrize(("capacity", "reads"), [(None, 1), (18, 0)])
def test_tokens_and_gradients_go_in_fp8_and_return_in_bf16_with_at_most_one_read(worlds, capacity, reads):
    # A row's bytes: tokens with scales, ids and weights; results; their gradients; those of x and weights.
    assert worlds(2).run(traffic, capacity) == [(reads, [288, 512, 272, 512, 8])] * 2


def bytes_sent(chunks):
    """Return the bytes of a step for other ranks, and those of a BF16 exchange of every slot. I has no part in them."""
    experts, hidden, top_k, tokens, rank = 128, 2048, 8, 128, dist.get_rank()
    model = styled(ot.Experts(experts, hidden, 1, dtype=torch.bfloat16), ExpertParallel(chunks=chunks, average=True))
    torch.manual_seed(rank)
    ids, (x, dy) = torch.rand(tokens, experts).argsort()[:, :top_k], torch.randn(2, tokens, hidden).bfloat16()
    with mock.patch.object(dist, "all_to_all_single", wraps=dist.all_to_all_single) as exchange:
        expert_step(model, x, ids, torch.rand(ids.shape), dy)
    sent = 7 * 8 * 32  # The sizes, which each rank gathers.
    for _, rows, *splits in (call.args for call in exchange.call_args_list):
        sent += rows.nbytes - splits[1][rank] * rows[0].nbytes
    return sent, 4 * int((ids // 16 != rank).sum()) * hidden * 2


def test_qwen3_30b_a3b_on_eight_ranks_sends_about_half_the_bytes():
    with World(8) as world:
        for chunks in (None, 2):
            ours, plain = map(sum, zip(*world.run(bytes_sent, chunks), strict=True))
            assert ours <= 0.55 * plain


@pytest.mark.parametrize(
    ("tokens", "ranks", "chunks"), [(16384, 8, 2), (128, 8, ROOMY), (16384, 4, 2), (16384, 2, ROOMY)]
)
def test_qwen3_30b_a3b_takes_a_roomy_chunk_where_a_second_would_not_pay(tokens, ranks, chunks):
    assert costs.best_chunks(tokens, 8, 2048, 128, 128 * 3 * 2048 * 768, ranks) == chunks


def wide_routing():
    """Several of a token's slots share a rank, some share an expert, and one rank has a slot more than the others."""
    plain, rank = ot.Experts(7, 128, 32), dist.get_rank()
    x, dy, weights, ids = *torch.randn(2, 18, 128), torch.rand(18, 5), torch.randint(-1, 8, (18, 5))
    ids[6:, 4] = -1
    width, expected = 4 if rank else 5, expert_step(plain, x, ids, weights, dy)
    for capacity in (None, 20):
        model = styled(plain, ExpertParallel(capacity=capacity, average=False))
        got = expert_step(model, mine(x, 0), mine(ids, 0)[:, :width], mine(weights, 0)[:, :width], mine(dy, 0))
        for ours, theirs in zip(got, (*expected[:2], expected[2][:, :width]), strict=True):
            close(ours, mine(theirs, 0), 1e-6)
        same_gradients(model, plain, 1e-6)


def test_slots_that_share_a_row_each_get_their_own_gradient(worlds):
    worlds(3).run(wide_routing)


def options():
    plain, x = ot.MoE(5, 128, 32, 2, recipe="fp8_delayed"), torch.randn(20, 128)
    model = styled(plain, ExpertParallel())
    for _ in range(2):
        compare(model, plain, x, (0, 0), 1e-5, scale=1 / 3)
    close(model.experts.down_scaling.factors.full_tensor(), plain.experts.down_scaling.factors, 1e-5)

    model.recipe = plain.recipe = "fp8_block"
    with ot.cached_weights(model):
        compare(model, plain, x, (0, 0), 1e-5, scale=1 / 3)
    with torch.inference_mode(), ot.cached_weights(model):
        close(model(mine(x, 0)), mine(plain(x), 0), 1e-5)
    model.main_grad = True
    for weight in model.experts.parameters():
        weight.main_grad = torch.zeros_like(weight)
    compare(model, plain, x, (0, 0), 1e-5, scale=1 / 3)


def test_delayed_scales_cached_weights_and_main_grad(worlds):
    worlds(3).run(options)


def one_convention():
    plain = nn.Sequential(nn.Linear(16, 16), ot.MoE(4, 16, 8, 2, recipe=None, shared_intermediate_size=8))
    x = torch.randn(8, 16)
    model = styled(plain, {"1": ExpertParallel()})
    fully_shard(model[0], mesh=mesh())
    compare(model, plain, x, (0, 0), 1e-5, scale=0.5)

    model = styled(plain, {"1": ExpertParallel()})
    ignored = [name for name, _ in [*model[1].named_parameters("1"), *model[1].named_buffers("1")]]
    DistributedDataParallel._set_params_and_buffers_to_ignore_for_model(model, ignored)
    ddp = DistributedDataParallel(model)
    compare(model, plain, x, (0, 0), 1e-5, lambda module, x: (ddp if module is model else module)(x), 0.5)

    compare(styled(plain, {"1": ExpertParallel(), "0": Replicated()}), plain, x, (0, 0), 1e-5)


def test_experts_take_the_mean_beside_data_parallelism_and_the_sum_beside_styles_that_sum(worlds):
    worlds(2).run(one_convention)


def idle_rank():
    busy = dist.get_rank() == 0
    for capacity, frozen, dtype in itertools.product((None, 12), (False, True), (torch.float32, torch.bfloat16)):
        plain = ot.MoE(4, 32, 16, 2, dtype=dtype, shared_intermediate_size=8, shared_gate=True)
        model = styled(plain.requires_grad_(not frozen), ExpertParallel(capacity=capacity))
        whole = torch.randn(6, 32, dtype=dtype, requires_grad=True)
        x = whole.detach().requires_grad_() if busy else torch.empty(0, 32)
        model(x).sum().backward()
        plain(whole).sum().backward()
        if busy:
            close(x.grad, whole.grad, 1e-2)
        if not frozen:
            same_gradients(model, plain, 1e-2, 0.5)


def test_a_rank_with_no_tokens_and_no_need_of_gradients_still_serves_the_others(worlds):
    worlds(2).run(idle_rank)


def disagreements():
    odd, x = dist.get_rank() > 0, torch.randn(4, 32)
    for capacity in (None, 8):
        model = styled(ot.MoE(4, 32, 16, 2), ExpertParallel(capacity=capacity))
        with pytest.raises(ValueError, match="must agree.*bfloat16"):
            model(x.bfloat16() if odd else x)
        with pytest.raises(ValueError, match="must agree.*gradients off"), torch.set_grad_enabled(odd):
            model(x)
        assert not model.requires_grad_(False)(x).requires_grad
    with pytest.raises(ValueError, match="must agree.*no capacity"):
        styled(ot.MoE(4, 32, 16, 2), ExpertParallel(capacity=8 if odd else None))(x)


def test_ranks_that_disagree_all_raise(worlds):
    worlds(2).run(disagreements)
