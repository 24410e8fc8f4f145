from unittest import mock

import pytest
import torch
import torch.nn.functional as F

import octavo.compat.transformer_engine.pytorch as te
import octavo.torch as ot

QUIET = {"hidden_dropout": 0, "attention_dropout": 0, "device": "cpu", "init_method": torch.nn.init.xavier_normal_}
ROWS, COLUMNS = torch.arange(4)[:, None], torch.arange(6)
RIGHT = torch.tensor([[0, 0, 0, 0], [0, 0, 1, 1]]).bool()[:, None, None]
KEYS = torch.tensor([[0, 0, 0, 0, 0, 1], [0, 0, 0, 1, 1, 1]]).bool()[:, None, None]
BIAS = torch.linspace(-2, 2, 24).view(1, 1, 4, 6)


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
    attended, norm = layer.self_attention(x, None, None)[0], lambda x: F.layer_norm(x, (16,))
    middle = attended + (norm(x) if option.startswith("apply") else x)
    y = layer.layernorm_mlp(x if option.startswith("parallel") else middle)[0]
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
