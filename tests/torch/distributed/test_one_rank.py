"""The parallel layers on the kernels, and on NCCL, with the one rank that a single device allows."""

import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import fully_shard
from torch.distributed.tensor.parallel import parallelize_module

import octavo.torch as ot
from octavo.recipes import RECIPES
from octavo.torch import _private
from octavo.torch.distributed import collectives, context_attention
from octavo.torch.distributed.parallel import (
    ColumnParallel,
    ExpertParallel,
    RowParallel,
    TensorParallel,
    fp8_all_gather,
)
from octavo.torch.ops.plans import gradient
from tests.support import launches
from tests.support.parallel import as_block, close, expert_step, same_as_unfused, same_gradients, shaken


@pytest.fixture
def mesh(hopper_target, monkeypatch):
    for name in ("GLOO_SOCKET_IFNAME", "NCCL_SOCKET_IFNAME"):
        monkeypatch.setenv(name, "lo")
    kind = hopper_target.device
    dist.init_process_group("nccl" if kind == "cuda" else "gloo", store=dist.HashStore(), rank=0, world_size=1)
    yield init_device_mesh(kind, (1,))
    dist.destroy_process_group()


def test_styles_match_the_plain_modules(mesh):
    made = {"device": mesh.device_type, "dtype": torch.bfloat16}
    x, dy = torch.randn(2, 37, 256, **made)
    for plain, style in [
        (ot.Linear(256, 256, **made), ColumnParallel(sequence_dim=0)),
        (ot.Linear(256, 256, **made), RowParallel(sequence_dim=0)),
        (ot.MoE(3, 256, 128, 2, **made), ExpertParallel()),
        (ot.MoE(3, 256, 128, 2, **made), ExpertParallel(chunks=1)),
        (ot.MoE(3, 256, 128, 2, **made), ExpertParallel(chunks=2)),
        (ot.MoE(3, 256, 128, 2, **made), ExpertParallel(capacity=80)),
    ]:
        model, results = parallelize_module(copy.deepcopy(plain), mesh, style), []
        for module in (model, plain):
            leaf = x.clone().requires_grad_()
            y = module(leaf)
            y.backward(dy)
            results.append((y, leaf.grad))
        for got, expected in zip(*results, strict=True):
            close(got, expected, 2**-7)
        same_gradients(model, plain, 2**-7)


@pytest.mark.parametrize(("chunks", "had_sizes"), [(None, [False, True]), (2, [False, True, True, True])])
@pytest.mark.parametrize("recipe", [None, *RECIPES])
def test_the_first_chunk_is_queued_before_the_device_has_the_sizes(mesh, monkeypatch, recipe, chunks, had_sizes):
    if mesh.device_type != "cuda":
        pytest.skip("only a GPU lags behind its host")
    made = {"device": "cuda", "dtype": torch.bfloat16}
    plain, (x, dy) = ot.Experts(4, 512, 256, recipe=recipe, **made), torch.randn(2, 9000, 512, **made)
    inputs = x, torch.randint(-1, 4, (9000, 3), device="cuda"), torch.rand(9000, 3, device="cuda"), dy
    model, expected = (
        parallelize_module(copy.deepcopy(plain), mesh, ExpertParallel(chunks=chunks)),
        expert_step(plain, *inputs),
    )
    expert_step(model, *inputs)
    reached, seen, usual = torch.cuda.Event(), [], gradient.execute
    monkeypatch.setattr(gradient, "execute", lambda *given: (usual(*given), seen.append(reached.query()))[0])
    _private.spin(2**31)
    reached.record()
    results = expert_step(model, *inputs)
    assert seen == had_sizes
    # The others' scales depend on which tokens share a call, or on the call before.
    if recipe in (None, "fp8_block", "mxfp8"):
        for ours, theirs in zip(results, expected, strict=True):
            close(ours, theirs, 2**-7)


@pytest.mark.usefixtures("dirty")
@pytest.mark.parametrize("chunks", [None, 2])
@pytest.mark.parametrize("recipe", ["fp8_block", "mxfp8", None])
def test_a_chunk_that_is_mostly_padding_comes_back_without_it(mesh, recipe, chunks):
    made = {"device": mesh.device_type, "dtype": torch.bfloat16}
    plain, (x, dy) = ot.Experts(3, 256, 128, recipe=recipe, **made), torch.randn(2, 90, 256, **made)
    inputs = x, torch.randint(-20, 3, (90, 2), device=x.device), torch.rand(90, 2, device=x.device), dy
    model = parallelize_module(copy.deepcopy(plain), mesh, ExpertParallel(chunks=chunks))
    home = dist if x.is_cuda else collectives
    with mock.patch.object(home, "all_to_all", wraps=home.all_to_all) as trimmed:
        for ours, theirs in zip(expert_step(model, *inputs), expert_step(plain, *inputs), strict=True):
            close(ours, theirs, 2**-7)
    same_gradients(model, plain, 2**-7)
    assert trimmed.call_count == 4


def test_a_hook_may_hand_back_saved_tensors_with_other_strides(mesh):
    made = {"device": mesh.device_type, "dtype": torch.bfloat16}
    plain, (x, dy) = ot.Experts(3, 256, 128, **made), torch.randn(2, 37, 256, **made)
    inputs = x, torch.randint(-1, 3, (37, 4), device=x.device), torch.rand(37, 4, device=x.device), dy
    model = parallelize_module(copy.deepcopy(plain), mesh, ExpertParallel())
    expected = expert_step(model, *inputs)

    def spaced(t):
        return t if t.is_floating_point() else torch.stack([t, torch.zeros_like(t)], -1)[..., 0]

    with torch.autograd.graph.saved_tensors_hooks(spaced, lambda t: t):
        for ours, theirs in zip(expert_step(model, *inputs), expected, strict=True):
            assert torch.equal(ours, theirs)


def test_unused_slots_take_no_memory(mesh, dirty):
    made = {"device": mesh.device_type, "dtype": torch.bfloat16}
    plain, (x, dy) = ot.Experts(3, 256, 128, **made), torch.randn(2, 37, 256, **made)
    ids, weights = torch.randint(-2, 3, (37, 4), device=x.device), torch.rand(37, 4, device=x.device)
    saved = []
    for style in (ExpertParallel(chunks=1), ExpertParallel(capacity=int((ids >= 0).sum()) + 5)):
        model, results = parallelize_module(copy.deepcopy(plain), mesh, style), []
        for module in (model, plain):
            leaves = x.clone().requires_grad_(), weights.clone().requires_grad_()
            with torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(len(t)) or t, lambda t: t):
                y = module(leaves[0], ids, leaves[1])
            assert (ids.numel() in saved) == (module is plain)
            saved.clear()
            gradients = torch.autograd.grad(y, [*leaves, *module.parameters()], dy)
            results.append((y, *map(_private.local, gradients)))
        for got, expected in zip(*results, strict=True):
            close(got, expected, 2**-7)


def test_a_split_mlp_is_the_fused_part(mesh):
    made = {"device": mesh.device_type, "dtype": torch.bfloat16}
    plain = ot.LayerNormMLP(256, 128, activation="swiglu", normalization="RMSNorm", **made)
    model, results = parallelize_module(copy.deepcopy(plain), mesh, TensorParallel(sequence_dim=0)), []
    x, dy = torch.randn(2, 137, 256, **made)
    for module in (model, plain):
        y = as_block(module, leaf := x.clone().requires_grad_())
        y.backward(dy)
        results.append((y, leaf.grad))
    # The two norms have different kernels, and a last bit of their result can flip a rounding to FP8.
    for got, expected in zip(*results, strict=True):
        close(got, expected, 2**-5)
    same_gradients(model, plain, 2**-5)


@pytest.mark.broad
@pytest.mark.parametrize("core", ["torch", "hopper"])
@pytest.mark.parametrize(
    ("tokens", "dim", "options", "frozen"),
    [
        ((2, 137), 1, {"qk_norm": True, "head_dim": 128}, None),
        ((1, 130), 1, {"qk_norm": True, "bias": False}, "attention.qkv"),
        ((3, 40), None, {"normalization": "LayerNorm", "head_dim": 32}, "attention.out"),
        ((70,), 0, {}, None),
    ],
)
def test_split_attention_is_the_fused_parts(mesh, hopper_target, monkeypatch, tokens, dim, options, frozen, core):
    monkeypatch.setenv("OCTAVO_ATTENTION", core)
    made = {"device": mesh.device_type, "dtype": torch.bfloat16}
    options = {"activation": "swiglu", "normalization": "RMSNorm", "num_kv_heads": 2} | options | made
    layer = shaken(ot.TransformerLayer(256, 128, 4, **options))
    if frozen:
        layer.get_submodule(frozen).requires_grad_(False)
    model, x = parallelize_module(layer, mesh, TensorParallel(sequence_dim=dim)), torch.randn(*tokens, 256, **made)
    given, names = {"angles": torch.randn(137, 16, device=x.device)}, []
    if len(tokens) == 1:
        given["cu_seqlens"] = torch.tensor([0, 6, 70], dtype=torch.int32, device=x.device)
    with monkeypatch.context() as patch:
        launches.watch(patch, hopper_target, lambda launch: names.append(launch.kernel.name))
        # Fused, q and k are rounded once less, which flips some later roundings to FP8.
        same_as_unfused(model, x, 2**-4, **given)
    launches.forget()
    assert [names.count(name) for name in ("turn_heads", "heads_gradient")] == [1, 1]
    # On a GPU, a fourth step at the same addresses replays its launches.
    for _ in range(5 if x.is_cuda else 1):
        same_as_unfused(model, torch.randn_like(x), 2**-4, **given)


def test_the_split_loss_is_the_loss(mesh):
    plain = ot.Linear(128, 300, device=mesh.device_type, dtype=torch.bfloat16)
    model, x = parallelize_module(copy.deepcopy(plain), mesh, ColumnParallel()), plain.weight.new_empty(37, 128)
    labels, results = torch.randint(300, (37,), device=x.normal_().device), []
    for head in (model, plain):
        options = {"recipe": None, "label_smoothing": 0.1, "z_loss": 0.01, "ignore_index": int(labels[0])}
        leaf = x.clone().requires_grad_()
        loss = ot.linear_cross_entropy(leaf, head.weight, labels, head.bias, split=head is model, **options)
        loss.backward()
        results.append((loss, leaf.grad))
    close(results[0][0], results[1][0], 1e-5)
    close(results[0][1], results[1][1], 2**-7)
    same_gradients(model, plain, 2**-7)


def test_context_attention_is_attention(mesh):
    made = {"device": mesh.device_type, "dtype": torch.bfloat16}
    for lead, packing in (((2, 40), {}), ((40,), {"cu_seqlens": torch.tensor([0, 6, 40], device=mesh.device_type)})):
        inputs = [torch.randn(*lead, heads, 64, **made, requires_grad=True) for heads in (4, 2, 2)]
        options, results = packing | {"causal": True, "layout": "thd" if packing else "bshd"}, []
        for y in (context_attention(*inputs, zigzag=True, **options), ot.attention(*inputs, **options)):
            results.append((y, *torch.autograd.grad(y, inputs, inputs[0].detach())))
        for got, expected in zip(*results, strict=True):
            close(got, expected, 2**-6)


def test_a_weight_changed_before_backward_raises_as_in_a_plain_layer(mesh):
    model = parallelize_module(ot.Linear(16, 16, device=mesh.device_type), mesh, ColumnParallel())
    y = model(torch.randn(4, 16, device=mesh.device_type, requires_grad=True))
    with torch.no_grad():
        model.weight.mul_(2)
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        y.sum().backward()


def test_weights_gathered_in_fp8_give_the_same_bits(mesh):
    made = {"device": mesh.device_type, "dtype": torch.bfloat16}
    plain, x = ot.Linear(200, 130, **made), torch.randn(5, 200, **made, requires_grad=True)
    model = fully_shard(copy.deepcopy(plain), mesh=mesh, reshard_after_forward=True)
    assert fp8_all_gather(model) == ["weight"]
    results = [module(x) * 1 for module in (model, plain)]
    assert torch.equal(*results)
    assert torch.equal(*[torch.autograd.grad(y.square().sum(), x)[0] for y in results])
    model.unshard()
    assert torch.equal(model.weight, ot.quantize(plain.weight, "fp8_tile").dequantize())
