"""TransformerEngine's router, permutations, RoPE and loss, against their definitions in fp64."""

import contextlib

import pytest
import torch
import torch.distributed as dist
import torch.nn.functional as F
from torch.testing import assert_close

import octavo.compat.transformer_engine.pytorch as te
from octavo.compat.transformer_engine.common import recipe
from octavo.compat.transformer_engine.pytorch import cross_entropy, router
from octavo.compat.transformer_engine.pytorch.attention.rope import (
    apply_fused_qkv_rotary_pos_emb,
    apply_rotary_pos_emb,
)
from tests.support.ranks import World

SCORES = {"softmax": lambda x: x.softmax(-1), "sigmoid": torch.sigmoid, "sqrtsoftplus": lambda x: F.softplus(x).sqrt()}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.timeout(120)])])
def device(request):
    with torch.device(request.param):
        yield request.param


def assert_with_gradients(y, wanted, *inputs):
    assert_close(y, wanted.to(y.dtype))
    dy = torch.randn_like(y)
    assert_close(*(torch.autograd.grad(each, inputs, dy.to(each.dtype), retain_graph=True) for each in (y, wanted)))


@pytest.mark.parametrize(("k", "groups"), [(1, None), (4, None), (4, 4)])
@pytest.mark.parametrize(
    ("score", "before"), [("softmax", False), ("softmax", True), ("sigmoid", False), ("sqrtsoftplus", False)]
)
def test_the_router(device, score, before, k, groups):
    logits = (2 * torch.randn(40, 12)).requires_grad_()
    bias, late = None if score == "softmax" else torch.rand(12), score == "softmax" and not before
    scores = logits.double() if late else SCORES[score](logits.double())
    merits = scores if bias is None else scores + bias
    if groups:
        totals = merits.view(40, 4, 3).topk(2).values.sum(2)
        merits = merits.masked_fill((totals < totals.topk(2).values[:, 1:]).repeat_interleave(3, 1), -torch.inf)
    chosen = merits >= merits.topk(k).values[:, -1:]
    wanted = scores.masked_fill(~chosen, -torch.inf).softmax(1) if late else scores * chosen
    wanted = wanted / wanted.sum(1, keepdim=True) if bias is not None and k > 1 else wanted
    arguments = logits, k, before, groups, groups and 2, 2.5, score, bias
    probs, mask = router.fused_topk_with_score_function(*arguments)
    assert torch.equal(mask, chosen)
    assert_with_gradients(probs, 2.5 * wanted, logits)
    _, bits = router.fused_topk_with_score_function(*arguments, "bitmap_u8")
    assert torch.equal((bits[:, :, None] >> torch.arange(8) & 1).flatten(1), F.pad(chosen, (0, 4)).long())
    _, ids = router.fused_topk_with_score_function(*arguments, topk_indices=torch.empty(40, k, dtype=torch.int16))
    assert chosen.gather(1, ids.long()).all()


@pytest.mark.parametrize("score", SCORES)
def test_the_auxiliary_loss(device, score):
    logits = torch.randn(9, 6, requires_grad=True)
    mask, scores = router.fused_compute_score_for_moe_aux_loss(logits, 2, score)
    assert torch.equal(mask, logits >= logits.topk(2).values[:, 1:])
    shares = F.normalize(SCORES[score](logits.double()), 1)
    wanted = (shares.sum(0) * mask.sum(0)).sum() * 0.1 * 6 / (2 * 81)
    for tokens in (9, torch.tensor([9])):
        assert_with_gradients(router.fused_moe_aux_loss(scores, mask.sum(0), tokens, 6, 2, 0.1), wanted, logits)


def test_permuting_with_weights_and_padding(device):
    x, probs = torch.randn(5, 4, requires_grad=True), torch.rand(5, 3, requires_grad=True)
    mask = torch.tensor([[1, 0, 1], [0, 0, 1], [1, 0, 0], [0, 0, 1], [0, 0, 0]]).bool()
    experts, tokens = mask.mT.nonzero().unbind(1)
    rows, weights, _ = te.moe_permute_with_probs(x, probs, mask, 5)
    assert_with_gradients(rows * weights[:, None], x[tokens] * probs[tokens, experts, None], x, probs)
    padded, padded_weights, order, offsets, sizes = te.moe_permute_and_pad_with_probs(x, probs, mask, mask.sum(0), 4)
    assert (offsets.tolist(), sizes.tolist()) == ([0, 2, 2], [4, 0, 4])
    pad, unpad = te.Fp8Padding(3, 4), te.Fp8Unpadding(3, 4)
    assert pad(rows, [2, 0, 3])[1] == [4, 0, 4]
    assert_with_gradients(pad(rows, [2, 0, 3])[0], padded, x)
    assert_with_gradients(unpad(padded_weights, [2, 0, 3]), weights, probs)
    y = te.moe_unpermute(padded, order, probs, x.shape, pad_offsets=offsets)
    assert_with_gradients(y, x * (probs * mask).sum(1, keepdim=True), x, probs)


@pytest.mark.parametrize("kind", [te.MXFP8Quantizer, te.Float8CurrentScalingQuantizer])
def test_quantised_rows_are_permuted_as_bytes(device, kind):
    x, mask = torch.randn(3, 40, requires_grad=True), torch.tensor([[1, 0], [1, 1], [0, 1]]).bool()
    q = kind(te.DType.kFloat8E4M3)(x)
    rows, _ = te.moe_permute(q, mask, 5)
    assert type(rows) is type(q)
    assert_with_gradients(rows.dequantize(), F.pad(q.dequantize()[[0, 1, 1, 2]], (0, 0, 0, 1)), x)


def test_quantile_balancing_counts_the_bias_at_which_each_expert_would_tie(device):
    logits, bias, bounds = torch.randn(50, 6), torch.rand(6) / 4, torch.tensor([-0.5, 0.5])
    histogram, scores = torch.ones(6, 8, dtype=torch.int32), logits.double().sigmoid()
    arguments = logits, 2, False, None, None, None, "sigmoid", bias, "bytemap", None, histogram
    router.fused_topk_with_score_function(*arguments, bounds, "two_kernel")
    ties = ((scores + bias).topk(3).values[:, 2:] - scores).clamp(-0.5, 0.5)
    assert histogram.tolist() == [(each.histc(8, -0.5, 0.5) + 1).tolist() for each in ties.mT]
    with pytest.raises(ValueError, match="finite and rise") if device == "cpu" else contextlib.nullcontext():
        router.fused_topk_with_score_function(*arguments, bounds.flip(0), "two_kernel")
    assert device == "cpu" or histogram.eq(-1).all()


def test_padding_follows_the_recipe_and_checks_its_sizes():
    for kind, size in ((recipe.DelayedScaling, 16), (recipe.MXFP8BlockScaling, 32), (recipe.NVFP4BlockScaling, 128)):
        with te.autocast(recipe=kind()):
            assert te.Fp8Padding(2)(torch.ones(3, 2), [3, 0])[1] == [size, 0]
    with pytest.raises(ValueError, match="the 16 rows"):
        te.Fp8Unpadding(1)(torch.ones(3, 2), [3])


def test_sorting_chunks(device):
    x, probs, moved = torch.randn(6, 4, requires_grad=True), torch.rand(6, requires_grad=True), [3, 4, 5, 0, 1, 2]
    rows, weights = te.moe_sort_chunks_by_index_with_probs(x, probs, torch.tensor([1, 2, 3]), torch.tensor([2, 0, 1]))
    assert_with_gradients(rows, x[moved], x)
    assert_with_gradients(weights, probs[moved], probs)


def turned(x, positions, interleaved):
    """The first 6 of 8 channels, as complex numbers."""
    pairs = x[..., :6].double().unflatten(-1, (3, 2) if interleaved else (2, 3)).unbind(-1 if interleaved else -2)
    z = torch.complex(*pairs) * (1j * positions[..., None, None] * 100 ** (-torch.arange(3).double() / 3)).exp()
    return torch.cat([torch.stack([z.real, z.imag], -1 if interleaved else -2).flatten(-2), x[..., 6:]], -1)


@pytest.mark.parametrize("interleaved", [False, True])
@pytest.mark.parametrize(("ranks", "places"), [(1, [0, 1, 2, 3]), (3, [2, 3, 8, 9])])
def test_rope(device, interleaved, ranks, places):
    table = te.RotaryPositionEmbedding(8, 0.75, rotary_base=100, interleaved=interleaved)(20).to(device)
    x, starts = torch.randn(2, 4, 3, 8, requires_grad=True), torch.tensor([0, 5])
    options = {"start_positions": starts, "interleaved": interleaved, "cp_size": ranks, "cp_rank": ranks // 2}
    wanted = turned(x, starts[:, None] + torch.tensor(places), interleaved)
    assert_with_gradients(apply_rotary_pos_emb(x, table, "bshd", **options), wanted, x)
    by_token = apply_rotary_pos_emb(x.transpose(0, 1), table, **options)
    assert_with_gradients(by_token, wanted.transpose(0, 1), x)
    assert by_token.is_contiguous()
    packed = apply_rotary_pos_emb(x.flatten(0, 1), table, "thd", cu_seqlens=torch.tensor([0, 4, 8]) * ranks, **options)
    assert_with_gradients(packed, wanted.flatten(0, 1), x)
    qkv = torch.cat([x, 2 * x, 3 * x, 4 * x], -1)
    parts = apply_fused_qkv_rotary_pos_emb(qkv, table, table, [16, 8, 8], "bshd", **options)
    assert_close(parts, (torch.stack([wanted, 2 * wanted], 3).flatten(2, 3).float(), 3 * wanted.float(), 4 * x))


def test_the_rotary_table_is_stretched_and_stays_exact_in_a_16_bit_model():
    rope = te.RotaryPositionEmbedding(2, seq_len_interpolation_factor=2, pretrained_max_position_embeddings=512)
    assert rope.bfloat16()(1000, 3)[-1].flatten().tolist() == [501, 501]
    assert rope(2048)[-1].flatten().tolist() == [511.75, 511.75]


def check_cross_entropy(group=None):
    rank, ranks = (0, 1) if group is None else (dist.get_rank(), dist.get_world_size())
    logits, labels = (4 * torch.randn(3, 4, 10)).requires_grad_(), torch.randint(10, (3, 4))
    labels[1, 2:], share = -100, logits.chunk(ranks, 2)[rank]
    for smoothing, mean in ((0.0, False), (0.2, False), (0.2, True)):
        options = {"label_smoothing": smoothing, "reduction": "mean" if mean else "none"}
        wanted, dy = F.cross_entropy(logits.double().mT, labels, **options), torch.randn(() if mean else (3, 4))
        loss = te.parallel_cross_entropy(share, labels, smoothing, mean, group)
        assert_close(loss, wanted.float())
        (gradient,) = torch.autograd.grad(wanted, logits, dy.double())
        assert_close(torch.autograd.grad(loss, share, dy)[0], gradient.chunk(ranks, 2)[rank])


def test_cross_entropy(device, monkeypatch):
    monkeypatch.setattr(cross_entropy, "_CHUNK", 50)
    check_cross_entropy()
    logits = torch.randn(1, 2, 5, dtype=torch.bfloat16, requires_grad=True)
    loss = te.parallel_cross_entropy(logits, torch.tensor([[4, 0]]))
    assert_with_gradients(loss, F.cross_entropy(logits.float().mT, torch.tensor([[4, 0]]), reduction="none"), logits)


def test_a_label_out_of_range_raises():
    with pytest.raises(ValueError, match="from 0 to 4"):
        te.parallel_cross_entropy(torch.ones(1, 1, 5), torch.tensor([[5]]))


def split_vocabulary():
    check_cross_entropy(dist.group.WORLD)


def split_layer(sequence):
    rank, options = dist.get_rank(), {"hidden_dropout": 0, "attention_dropout": 0, "fuse_qkv_params": True}
    split = {"tp_size": 2, "set_parallel_mode": True, "sequence_parallel": sequence}
    whole, own = (te.TransformerLayer(16, 8, 4, 2, device="cpu", **options, **more) for more in ({}, split))
    own.set_tensor_parallel_group(dist.group.WORLD)
    for mine, param in zip(own.parameters(), whole.parameters(), strict=True):
        values = param.data.normal_(0, 0.3)
        mine.data.copy_(values.chunk(2, mine.partition_dim)[rank] if hasattr(mine, "partition_dim") else values)
    x, dy, table = (
        torch.randn(6, 2, 16, requires_grad=True),
        torch.randn(6, 2, 16),
        te.RotaryPositionEmbedding(4)(6).cpu(),
    )
    tokens = slice(3 * rank, 3 * rank + 3) if sequence else slice(None)
    y, wanted = own(x[tokens], rotary_pos_emb=table), whole(x, rotary_pos_emb=table)
    assert_close(y, wanted[tokens])
    assert_close(torch.autograd.grad(y, x, dy[tokens])[0][tokens], torch.autograd.grad(wanted, x, dy)[0][tokens])


@pytest.mark.slow
def test_two_ranks_share_a_vocabulary_and_a_layer():
    with World(2) as world:
        world.run(split_vocabulary)
        for sequence in (False, True):
            world.run(split_layer, sequence)


def test_operations_are_modules_or_name_the_way():
    x = torch.randn(3, 8)
    assert_close(te.ops.Sequential(te.ops.SwiGLU(), te.ops.ReLU())(x), (F.silu(x[:, :4]) * x[:, 4:]).relu())
    linear = te.ops.Linear(8, 4, device="cpu")
    assert_close(linear(x), F.linear(x, linear.weight, linear.bias))
    assert 0.25 < linear.weight.abs().max() <= 8**-0.5
    with pytest.raises(AttributeError, match=r"BasicLinear.*LayerNormMLP"):
        te.ops.BasicLinear(4, 4)
    with pytest.raises(AttributeError, match=r"torch\.cuda\.make_graphed_callables"):
        te.make_graphed_callables(abs, ())
