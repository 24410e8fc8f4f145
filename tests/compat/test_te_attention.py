from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import octavo
import octavo.compat.transformer_engine.pytorch as te
import octavo.torch as ot
from octavo.compat.transformer_engine.common.recipe import DelayedScaling

QUIET = {"hidden_dropout": 0, "attention_dropout": 0, "device": "cpu", "init_method": torch.nn.init.xavier_normal_}
ROWS, COLUMNS = torch.arange(4)[:, None], torch.arange(6)
RIGHT = torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1]]).bool()[:, None, None]
KEYS = torch.tensor([[0, 0, 0, 0, 0, 1], [0, 0, 0, 1, 1, 1]]).bool()[:, None, None]
BIAS = torch.linspace(-2, 2, 24).view(1, 1, 4, 6)


def first(results):
    return results[0] if isinstance(results, tuple) else results


def expected(q, k, v, hidden, bias=0.0, scale=8**-0.5):
    """[S, B, heads, D] operands, with zeros for a query that sees nothing."""
    scores = torch.einsum("sbhd,tbhd->bhst", q, k.repeat_interleave(2, 2)) * scale + bias
    weights = scores.masked_fill(hidden, -torch.inf).softmax(-1).nan_to_num()
    return torch.einsum("bhst,tbhd->sbhd", weights, v.repeat_interleave(2, 2)).flatten(2)


@pytest.mark.parametrize(
    ("options", "hidden", "bias"),
    [
        ({}, COLUMNS > ROWS, 0),
        ({"attn_mask_type": "causal_bottom_right"}, COLUMNS > ROWS + 2, 0),
        ({"attention_mask": KEYS.flip(3)}, KEYS.flip(3) | (COLUMNS > ROWS), 0),
        ({"attention_mask": (COLUMNS == ROWS - 1)[None, None]}, (COLUMNS == ROWS - 1) | (COLUMNS > ROWS), 0),
        ({"window_size": (1, 0)}, (COLUMNS > ROWS) | (COLUMNS < ROWS - 1), 0),
        ({"attn_mask_type": "no_mask", "window_size": (0, 1)}, (COLUMNS > ROWS + 3) | (COLUMNS < ROWS + 2), 0),
        ({"attn_mask_type": "arbitrary", "attention_mask": (COLUMNS == ROWS)[None, None]}, COLUMNS == ROWS, 0),
        ({"attn_mask_type": "padding", "attention_mask": (RIGHT, KEYS)}, RIGHT.mT | KEYS, 0),
        ({"attn_mask_type": "padding_causal", "attention_mask": (RIGHT, KEYS)}, RIGHT.mT | KEYS | (COLUMNS > ROWS), 0),
        ({"attn_mask_type": "padding", "attention_mask": (RIGHT, KEYS.flip(3))}, RIGHT.mT | KEYS.flip(3), 0),
        ({"core_attention_bias_type": "post_scale_bias", "core_attention_bias": BIAS}, COLUMNS > ROWS, BIAS),
        ({"core_attention_bias_type": "pre_scale_bias", "core_attention_bias": BIAS}, COLUMNS > ROWS, BIAS / 8**0.5),
    ],
)
def test_masks_and_biases(options, hidden, bias):
    q, (k, v) = torch.randn(4, 2, 4, 8), torch.randn(2, 6, 2, 2, 8)
    torch.testing.assert_close(te.DotProductAttention(4, 8, 2)(q, k, v, **options), expected(q, k, v, hidden, bias))


def test_packed_sequences_and_operands():
    q, kv, bounds = torch.randn(6, 4, 8), torch.randn(6, 2, 2, 8), torch.tensor([0, 2, 6], dtype=torch.int32)
    attention = te.DotProductAttention(4, 8, 2, qkv_format="thd", attn_mask_type="padding_causal", softmax_scale=0.5)
    y = attention(q, kv_layer=kv, cu_seqlens_q=bounds, cu_seqlens_kv=bounds.clone(), max_seqlen_q=4, max_seqlen_kv=4)
    hidden = (COLUMNS[:, None] < COLUMNS) | ((COLUMNS[:, None] >= 2) & (COLUMNS < 2))
    torch.testing.assert_close(y, expected(q[:, None], *kv[:, None].unbind(2), hidden, scale=0.5)[:, 0])
    with pytest.raises(ValueError, match="aligns bottom right"):
        attention(q, kv_layer=kv, cu_seqlens_q=bounds, cu_seqlens_kv=torch.tensor([0, 3, 6], dtype=torch.int32))


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_layer_with_fused_weights_rope_and_qk_norm_is_octavos(interleaved):
    options = {"normalization": "RMSNorm", "activation": "swiglu", "bias": False}
    theirs = te.TransformerLayer(
        32,
        48,
        4,
        2,
        fuse_qkv_params=True,
        qk_norm_type="RMSNorm",
        qk_norm_eps=1e-5,
        qk_norm_before_rope=True,
        rotary_pos_interleaved=interleaved,
        **options,
        **QUIET,
    )
    ours = ot.TransformerLayer(
        32, 48, 4, num_kv_heads=2, qk_norm=True, interleaved=interleaved, layout="sbhd", recipe=None, **options
    )
    by_head = theirs.self_attention.layernorm_qkv.weight.view(2, 4, 8, 32)
    weights = {
        "attention.qkv.weight": torch.cat([part.reshape(-1, 32) for part in by_head.split([2, 1, 1], 1)]),
        "attention.out.weight": theirs.self_attention.proj.weight,
        "mlp.fc1.weight": theirs.layernorm_mlp.fc1_weight,
        "mlp.fc2.weight": theirs.layernorm_mlp.fc2_weight,
    }
    ours.load_state_dict(ours.state_dict() | weights)
    x, angles = torch.randn(5, 2, 32), torch.randn(7, 4)
    table = angles.repeat_interleave(2, 1) if interleaved else angles.repeat(1, 2)
    torch.testing.assert_close(theirs(x, rotary_pos_emb=table[:, None, None]), ours(x, angles=angles))


def test_a_decoder_is_octavos():
    theirs = te.TransformerLayer(16, 8, 2, layer_type="decoder", bias=False, attn_input_format="bshd", **QUIET)
    ours, state = ot.TransformerLayer(16, 8, 2, cross_attention=True, bias=False, recipe=None), theirs.state_dict()
    sources = {
        "attention.qkv": [f"self_attention.layernorm_qkv.{part}_" for part in ("query", "key", "value")],
        "attention.out": ["self_attention.proj."],
        "cross_attention.q": ["inter_attention.layernorm_query.query_"],
        "cross_attention.kv": ["inter_attention.key_value.key_", "inter_attention.key_value.value_"],
        "cross_attention.out": ["inter_attention.proj."],
        "mlp.fc1": ["layernorm_mlp.fc1_"],
        "mlp.fc2": ["layernorm_mlp.fc2_"],
    }
    weights = {f"{key}.weight": torch.cat([state[f"{part}weight"] for part in parts]) for key, parts in sources.items()}
    ours.load_state_dict(ours.state_dict() | weights)
    x, context = torch.randn(2, 3, 16), torch.randn(2, 5, 16)
    torch.testing.assert_close(theirs(x, encoder_output=context), ours(x, context))


@pytest.mark.parametrize(
    "option", ["parallel_attention_mlp", "apply_residual_connection_post_layernorm", "output_layernorm"]
)
def test_the_other_arrangements_of_a_layer(option):
    layer, x = te.TransformerLayer(16, 8, 2, **{option: True}, **QUIET), 3 * torch.randn(3, 2, 16)
    attended, norm = first(layer.self_attention(x)), lambda x: F.layer_norm(x, (16,))
    middle = attended + (norm(x) if option.startswith("apply") else x)
    y = first(layer.layernorm_mlp(x if option.startswith("parallel") else middle))
    y = y + (norm(middle) if option.startswith("apply") else middle)
    torch.testing.assert_close(layer(x), norm(y) if option == "output_layernorm" else y)
    assert ("self_attention.qkv.query_weight" in layer.state_dict()) == (option == "output_layernorm")


def test_checkpointed_attention_runs_again_in_backward_with_the_same_dropout():
    def gradient(checkpointed):
        torch.manual_seed(1)
        with mock.patch.object(ot, "attention", wraps=ot.attention) as attention:
            (dx,) = torch.autograd.grad(layer(x, checkpoint_core_attention=checkpointed).square().sum(), x)
        return dx, attention.call_count

    layer, x = te.TransformerLayer(16, 8, 2, device="cpu"), torch.randn(3, 2, 16, requires_grad=True)
    torch.testing.assert_close(gradient(True), (gradient(False)[0], 2), rtol=0, atol=0)


def test_a_causal_mask_beside_a_causal_type_costs_nothing_until_it_changes():
    attention, (q, k, v) = te.DotProductAttention(4, 8), torch.randn(3, 4, 2, 4, 8)
    mask = torch.ones(1, 1, 4, 4, dtype=torch.bool).triu(1)
    with mock.patch.object(ot, "attention", wraps=ot.attention) as op:
        attention(q, k, v, mask)
        mask[..., 3, 0] = True
        attention(q, k, v, mask)
    assert ["mask" in call.kwargs for call in op.call_args_list] == [False, True]
    with pytest.raises(ValueError, match="True hides a key"):
        attention(q, k, v, torch.ones_like(mask).tril())


def test_gaps_between_packed_sequences_get_zeros_and_reach_nothing():
    bounds, padded, real = torch.tensor([0, 2, 2, 5]), torch.tensor([0, 3, 4, 8]), [0, 1, 4, 5, 6]
    layer = te.MultiheadAttention(16, 2, None, 0, attn_mask_type="padding_causal", qkv_format="thd", device="cpu")
    x, options = torch.randn(9, 16, requires_grad=True), {"cu_seqlens_q": bounds, "cu_seqlens_kv": bounds}
    options["rotary_pos_emb"] = te.RotaryPositionEmbedding(8)(4).cpu()
    y = layer(x, cu_seqlens_q_padded=padded, cu_seqlens_kv_padded=padded, pad_between_seqs=True, **options)
    wanted = torch.zeros(9, 16).index_copy(0, torch.tensor(real), layer(x[real], **options))
    torch.testing.assert_close(y, wanted)
    torch.testing.assert_close(*(torch.autograd.grad(each.square().sum(), x) for each in (y, wanted)))
    with pytest.raises(ValueError, match="fit in its padded place"):
        layer(x, cu_seqlens_q_padded=torch.tensor([0, 1, 4, 8]), **options)


def test_a_rank_has_its_share_of_the_heads_and_drops_by_the_trackers_generator():
    tracker = mock.Mock(fork=mock.Mock(side_effect=torch.random.fork_rng))
    attention = te.DotProductAttention(8, (8, 4), 4, 0.5, tp_size=2, get_rng_state_tracker=lambda: tracker)
    q, k, v = torch.randn(4, 2, 4, 8), torch.randn(6, 2, 2, 8), torch.randn(6, 2, 2, 4)
    assert torch.equal(attention(q, k, v), attention(q, k, v))
    torch.testing.assert_close(attention.eval()(q, k, v), expected(q, k, v, COLUMNS > ROWS))
    assert tracker.fork.call_count == 2


@pytest.mark.parametrize("layout", ["bshd", "sbhd", "thd"])
def test_decoding_as_sequences_come_and_go_is_one_pass_over_each(layout):
    options = {"self_attn_mask_type": "padding_causal", "attn_input_format": layout, **QUIET}
    layers = [te.TransformerLayer(16, 8, 4, 2, layer_number=number, **options) for number in (1, 2)]
    table, cache = te.RotaryPositionEmbedding(4)(16).cpu(), te.InferenceParams(3, 6, 2, 4, torch.float32)

    @torch.no_grad()
    def run(parts, cache=None):
        sizes = [len(part) for part in parts]
        bounds = torch.tensor([0, *sizes]).cumsum(0)
        x = torch.cat(parts) if layout == "thd" else torch.nn.utils.rnn.pad_sequence(parts, layout == "bshd")
        for layer in layers:
            x = layer(x, rotary_pos_emb=table, inference_params=cache, cu_seqlens_q=bounds, cu_seqlens_kv=bounds)
        padded = x.split(sizes) if layout == "thd" else x.unbind(layout.index("b"))
        return [y[:size] for y, size in zip(padded, sizes, strict=True)]

    tokens, outputs = dict(zip("abc", torch.randn(3, 6, 16), strict=True)), {name: [] for name in "abc"}
    for step in ({"a": 2, "b": 4}, {"a": 1, "b": 1}, {"b": 1, "c": 4}, {"c": 2}):
        cache.pre_step(step)
        parts = [tokens[name][cache.sequences[name] - size :][:size] for name, size in step.items()]
        for name, y in zip(step, run(parts, cache), strict=True):
            outputs[name].append(y)
    for name, parts in outputs.items():
        torch.testing.assert_close(torch.cat(parts), run([tokens[name]])[0][: sum(map(len, parts))])
    with pytest.raises(ValueError, match="3 sequences of 6 tokens, got 1 of up to 7"):
        cache.pre_step({"c": 1})


def test_multihead_attention_returns_what_is_asked_for_under_transformerengines_keys():
    options = {"attention_type": "cross", "attn_mask_type": "no_mask", "attention_dropout": 0, "device": "cpu"}
    plain = te.MultiheadAttention(16, 2, qk_norm_type="L2Normalization", **options)
    x, context = torch.randn(3, 2, 16), torch.randn(5, 2, 16)
    q = F.normalize(plain.query_layer(x).unflatten(-1, (2, 8)), dim=-1)
    k, v = plain.key_value(context).unflatten(-1, (2, 2, 8)).unbind(2)
    attended = ot.attention(q, F.normalize(k, dim=-1), v, layout="sbhd").flatten(2)
    torch.testing.assert_close(plain(x, encoder_output=context), plain.proj(attended))
    assert {"query_layer.weight", "key_value.key_weight", "proj.bias"} <= plain.state_dict().keys()
    full = te.MultiheadAttention(16, 2, return_bias=True, input_layernorm=True, return_layernorm_output=True, **options)
    _, bias, normed = full(x, encoder_output=context)
    torch.testing.assert_close((bias, normed), (full.proj.bias, F.layer_norm(x, (16,))))


def test_drop_path_drops_whole_samples():
    layer, x = (
        te.TransformerLayer(16, 8, 2, drop_path_rate=0.5, parallel_attention_mlp=True, **QUIET),
        torch.randn(3, 32, 16),
    )
    added, whole = layer(x) - x, layer.eval()(x) - x
    kept = added.ne(0).any(2).any(0)
    assert 4 < kept.sum() < 28
    torch.testing.assert_close(added, 2 * whole * kept[:, None])


def test_drop_path_spares_cross_attention():
    layer = te.TransformerLayer(16, 8, 2, drop_path_rate=1.0, layer_type="decoder", **QUIET)
    x, context = torch.randn(2, 3, 4, 16)
    want = x + layer.inter_attention(x, encoder_output=context)
    torch.testing.assert_close(layer(x, encoder_output=context), want)


@pytest.mark.parametrize("on", [False, True])
def test_fp8_dpa_quantises_attention_and_its_recomputation(on):
    layer, x = te.DotProductAttention(2, 8, qkv_format="bshd"), torch.randn(1, 9, 2, 8).bfloat16().requires_grad_()
    with te.autocast(recipe=DelayedScaling(fp8_dpa=on)):
        got = torch.utils.checkpoint.checkpoint(layer, x, x, x, use_reentrant=False)
    want = ot.attention(x, x, x, causal=True, recipe=octavo.Recipe(attention=on)).flatten(2)
    assert torch.equal(got, want) and torch.equal(layer(x, x, x), want) != on
    assert torch.equal(*[torch.autograd.grad(y.square().sum(), x)[0] for y in (got, want)])
