"""Attention under `TensorParallel` runs as fused parts, with the results and the collectives of its split layers."""

import contextlib
import copy
import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module
from torch.utils.checkpoint import checkpoint

import octavo.torch as ot
from octavo.torch import host
from octavo.torch.distributed.parallel import TensorParallel, parts, travel
from tests.conftest import select
from tests.support import Target, launches
from tests.support.parallel import (
    close,
    compare,
    gradients,
    mesh,
    mine,
    only_fused,
    same_as_unfused,
    same_gradients,
    shaken,
    styled,
    unfused,
)

pytestmark = pytest.mark.slow
# One rounding to FP8 may go the other way when a sum before it is taken in another order.
FLIPS = 3e-2


def attention(**options):
    ranks = dist.get_world_size()
    return shaken(ot.Attention(72, 4 * ranks, num_kv_heads=2 * ranks, **{"head_dim": 16} | options))


def layouts():
    length, angles = 4 * dist.get_world_size(), torch.randn(40, 6)
    batch, bounds = (length // 2, length), torch.tensor([0, 3, length], dtype=torch.int32)
    cases = [
        ({"qk_norm": True, "sinks": True}, batch, {"angles": angles}, (None, 0, 1, -2)),
        ({"bias": False}, batch, {"angles": angles, "positions": torch.randint(40, batch)}, (None, 1)),
        ({"layout": "sbhd", "qk_norm": True}, batch[::-1], {"angles": angles}, (None, 0, 1)),
        ({"layout": "sbhd"}, (length,), {"angles": angles, "cu_seqlens": bounds}, (None, 0)),
        ({"alibi": True}, (1, length), {}, (1,)),
    ]
    for made, tokens, options, dims in cases:
        # Rows of very different size show a scale that has parted from its row.
        plain, x = attention(**made), torch.randn(*tokens, 72) * 2.0 ** torch.randint(-2, 2, (*tokens, 1))
        for dim in dims:
            model = styled(plain, TensorParallel(sequence_dim=dim))
            with only_fused():
                compare(model, plain, x, (dim, dim), FLIPS, lambda module, x, options=options: module(x, **options))
            same_as_unfused(model, mine(x, dim), 1e-4, **options)


@pytest.mark.parametrize("ranks", [2, 3])
def test_every_layout_matches_one_process_and_the_split_layers(worlds, ranks):
    worlds(ranks).run(layouts)


def frozen():
    x, angles = torch.randn(2, 8, 72), torch.randn(8, 8)
    names = [name for name, _ in attention(qk_norm=True).named_parameters()]
    for trained, wants_dx in [*itertools.product(names, [False]), (None, True)]:
        plain = attention(qk_norm=True).requires_grad_(False)
        for name in filter(None, [trained]):
            plain.get_parameter(name).requires_grad_()
        model, leaves = styled(plain, TensorParallel(sequence_dim=1)), [mine(x, 1).clone(), x.clone()]
        with only_fused():
            for module, leaf in zip((model, plain), leaves, strict=True):
                module(leaf.requires_grad_(wants_dx), angles=angles).square().sum().backward()
        assert [*gradients(model)] == [*filter(None, [trained])]
        got = (leaves[0].grad, mine(leaves[1].grad, 1)) if wants_dx else [gradients(m)[trained] for m in (model, plain)]
        close(*got, FLIPS, trained)


def test_any_one_gradient_can_be_asked_for(worlds):
    worlds(2).run(frozen)


def layer(**options):
    options = {"activation": "swiglu", "normalization": "RMSNorm", "qk_norm": True, "head_dim": 64} | options
    return shaken(ot.TransformerLayer(128, 256, 4, num_kv_heads=2, **options))


def collectives(model, x, angles):
    """Return what travels and the plans that run between, and how many all-reduces there are."""
    log, gather, reduce, execute, exchange = [], travel.gather, travel.reduce, parts._execute, host.exchange

    def started(name, wait):
        log.append(name)
        return lambda: log.append("wait") or wait()

    with (
        mock.patch.object(travel, "gather", lambda x, *rest: started(f"gather {type(x).__name__}", gather(x, *rest))),
        mock.patch.object(travel, "reduce", lambda x, *rest: started(f"reduce {x.dtype}", reduce(x, *rest))),
        mock.patch.object(parts, "_execute", lambda *given: log.append("plan") or execute(*given)),
        mock.patch.object(host, "exchange", lambda *given: log.append("host") or exchange(*given)),
        mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as sums,
    ):
        with torch.autocast("cpu", torch.bfloat16):
            y = model(x.clone().requires_grad_(), angles=angles)
        y.sum().backward()
    return log, sums.call_count


def traffic():
    x, angles = torch.randn(2, 8, 72), torch.randn(16, 8)
    for dim in (None, 1):
        model = styled(attention(qk_norm=True), TensorParallel(sequence_dim=dim))
        log, sums = collectives(model, x, angles)
        # Only one rank has a hook, and the other follows it with no further message.
        with unfused(model) if dist.get_rank() else contextlib.nullcontext():
            apart, sums_apart = collectives(model, x, angles)
        assert "plan" not in apart and sums == sums_apart and [each for each in log if each != "plan"] == apart
    kept = []
    with torch.autograd.graph.saved_tensors_hooks(lambda t: kept.append(t) or t, lambda t: t):
        model(x, angles=angles)
    return log, [list(each.shape) for each in kept if each.dtype == torch.float8_e4m3fn]


def test_tokens_travel_in_fp8_beside_the_gemms_and_a_rank_keeps_its_own(worlds):
    gather, reduce = "gather Quantized", "reduce torch.bfloat16"
    forward = ["host", gather, "wait", "plan", "plan", reduce, "wait"]
    backward = [gather, "wait", "plan", gather, "plan", reduce, "wait", "plan", "wait"]
    assert worlds(2).run(traffic) == [(forward + backward, [[16, 72]])] * 2


def layers():
    x, angles = torch.randn(2, 12, 128), torch.randn(12, 32)
    for normalization, dim in (("RMSNorm", 1), ("LayerNorm", None)):
        plain = layer(normalization=normalization)
        model = styled(plain, TensorParallel(sequence_dim=dim))
        with mock.patch.object(parts, "quantize", wraps=parts.quantize) as quantize, torch.no_grad():
            y = model(mine(x, dim), angles=angles)
        # The norms have made the rows.
        assert not quantize.called
        with only_fused():
            # A hook's x counts, and not the norm's copy of it.
            with model.attention.register_forward_pre_hook(lambda _, given: given[0].mul_(2)), torch.no_grad():
                assert not torch.equal(model(mine(x, dim), angles=angles), y)
            close(torch.compile(model, backend="aot_eager")(mine(x, dim), angles=angles), y, FLIPS)
            compare(model, plain, x, (dim, dim), 0.1, lambda m, x: checkpoint(m, x, angles=angles, use_reentrant=False))
        same_as_unfused(model, mine(x, dim), FLIPS, angles=angles)


def test_layers_with_hooks_compile_and_recompute(worlds):
    worlds(2).run(layers)


def decoding():
    plain, x, angles = attention(qk_norm=True), torch.randn(2, 6, 72), torch.randn(8, 8)
    model = styled(plain, TensorParallel())
    cache = model.new_cache(2, 8)
    with only_fused(), torch.no_grad():
        y = torch.cat([model(each, angles=angles, cache=cache) for each in x.split([4, 1, 1], 1)], 1)
        close(y, plain(x, angles=angles), FLIPS)
        with pytest.raises(TypeError, match="angles must be made and kept in fp32"):
            model(x, angles=angles.bfloat16())


def test_decoding_and_bad_angles(worlds):
    worlds(2).run(decoding)


def emulated(dim):
    plain, x, angles = layer(dtype=torch.bfloat16), torch.randn(2, 70, 128).bfloat16(), torch.randn(70, 32)
    model, names = styled(plain, TensorParallel(sequence_dim=dim)), []
    with pytest.MonkeyPatch.context() as patch:
        target = select(Target("hopper", "cpu"), patch)
        compare(model, plain, x, (dim, dim), 0.1, lambda module, x: module(x, angles=angles))
        same_as_unfused(model.attention, mine(x, dim), FLIPS, angles=angles)
        launches.watch(patch, target, lambda launch: names.append(launch.kernel.name))
        model.attention(mine(x, dim).requires_grad_(), angles=angles).sum().backward()
        launches.forget()
    return names


@pytest.mark.parametrize("dim", [None, 1])
def test_the_kernels_match_one_process_and_the_split_layers(worlds, dim):
    for names in worlds(2).run(emulated, dim):
        gemms = [name.split("_")[2] for name in names if name.startswith("gemm_")]
        assert gemms == ["parts", "overwrite", "overwrite", "overwrite", "overwrite", "parts"]
        assert [names.count(name) for name in ("turn_heads", "heads_gradient", "decode")] == [1, 1, 0]
        # Of x, attention's result and dy, and twice of the weights; `heads_gradient` quantises its own result.
        assert names.count("quantize_rows") == 5


def sharded():
    plain, x, angles, ranks = layer(), torch.randn(2, 12, 128), torch.randn(12, 32), mesh(2, 2)
    model = parallelize_module(copy.deepcopy(plain), ranks["model"], TensorParallel(sequence_dim=1))
    fully_shard(model, mesh=ranks["data"], reshard_after_forward=True)
    with only_fused():
        model(x.chunk(2, 1)[ranks["model"].get_local_rank()], angles=angles).square().sum().backward()
    plain(x, angles=angles).square().sum().backward()
    same_gradients(model, plain, FLIPS)


def test_a_layer_under_fsdp_runs_fused(worlds):
    worlds(4).run(sharded)
