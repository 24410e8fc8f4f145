from types import SimpleNamespace
from unittest import mock

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import octavo.compat.transformer_engine.pytorch as te
import octavo.torch as ot
from octavo.compat.transformer_engine.common.recipe import CustomRecipe
from octavo.compat.transformer_engine.pytorch.cpp_extensions import (
    general_gemm,
    general_grouped_gemm,
    general_grouped_gemm_for_grouped_tensor,
)
from octavo.compat.transformer_engine.pytorch.custom_recipes.gemm import GEMMType, MMParams, custom_gemm
from octavo.compat.transformer_engine.pytorch.padding import pad_thd_sequences_for_cp
from octavo.torch import groups

SPLITS = [3, 0, 4]


class Halves:
    """Rounds to multiples of a half, with TransformerEngine's protocol."""

    def __init__(self):
        self.calls = []

    def quantize(self, x):
        data = (2 * x.flatten(0, -2)).round()
        return SimpleNamespace(
            custom=True,
            data=data,
            scale=0.5,
            data_t=data.T,
            scale_t=0.5,
            dtype=x.dtype,
            original_shape=x.shape,
            _quantizer=self,
        )

    def qgemm(
        self,
        qx,
        qw,
        m_params,
        out_dtype,
        sx,
        sw,
        bias=None,
        out=None,
        accumulate=False,
        gemm_type=None,
        qresult_x=None,
        qresult_w=None,
    ):
        self.calls.append((gemm_type, m_params))
        assert qresult_x._quantizer is self
        return F.linear(qx * sx, qw * sw, bias).to(out_dtype)


def rounded(x):
    return (2 * x).round() / 2


def test_general_gemm_layouts_and_epilogues():
    w, x, dy, bias = torch.randn(6, 8), torch.randn(2, 5, 8), torch.randn(2, 5, 6), torch.randn(6)
    h = F.linear(x, w, bias)
    assert_close(general_gemm(w, x, bias=bias, gelu=True), (F.gelu(h, approximate="tanh"), None, h, None))
    dx = torch.ops.aten.gelu_backward(dy @ w, x, approximate="tanh")
    assert_close(general_gemm(w, dy, layout="NN", grad=True, gelu=True, gelu_in=x), (dx, None, None, None))
    out, dw = torch.ones(6, 8), torch.einsum("bto,bti->oi", dy, x)
    results = general_gemm(x, dy, layout="NT", grad=True, bias=bias, out=out, accumulate=True, alpha=2.0)
    assert_close(results, (2 * dw + 1, dy.sum((0, 1)), None, None))
    assert results[0] is out
    qw, qx = ot.quantize(w, "fp8_tile"), ot.quantize(x)
    y = general_gemm(qw, qx, quantization_params="fp8_block")[0]
    assert_close(y.dequantize(), ot.quantize(qx.dequantize() @ qw.dequantize().T).dequantize())
    for options, message in (({"layout": "TT"}, "layout"), ({"beta": 1.0}, "accumulate"), ({"ub": x}, "distributed")):
        with pytest.raises(ValueError, match=message):
            general_gemm(w, x, **options)


def test_general_grouped_gemm():
    weights, x, dy, biases = list(torch.randn(3, 6, 8)), torch.randn(7, 8), torch.randn(7, 6), list(torch.randn(3, 6))
    xs, dys, out = x.split(SPLITS), dy.split(SPLITS), [torch.empty(7, 6)]
    general_grouped_gemm(
        weights, xs, out, [None] * 3, x.dtype, m_splits=SPLITS, bias=biases, use_bias=True, single_output=True
    )
    assert_close(out[0], torch.cat(list(map(F.linear, xs, weights, biases))))
    out = list(torch.full((3, 6, 8), torch.nan))
    results = general_grouped_gemm(xs, dys, out, [None] * 3, x.dtype, "NT", grad=True, use_bias=True)
    assert_close(results[:2], ([a.T @ b for a, b in zip(dys, xs, strict=True)], [a.sum(0) for a in dys]))


@pytest.mark.parametrize("listed", [False, True])
def test_grouped_tensors(listed):
    def ragged(x):
        return te.GroupedTensor(x.shape, x.dtype, num_tensors=3, data=x.view(-1), first_dims=torch.tensor(SPLITS))

    def uniform(x, listed=listed):
        make = te.GroupedTensor.make_grouped_tensor_from_rowwise_data
        return list(x) if listed else make(num_tensors=3, tensor_shape=x.shape[1:], rowwise_data=x)

    w, x, dy, bias, scale = (
        torch.randn(3, 6, 8),
        torch.randn(9, 8),
        torch.randn(9, 6),
        torch.randn(3, 1, 6),
        torch.rand(9),
    )
    group, gemm = torch.tensor([0, 0, 0, 2, 2, 2, 2]), general_grouped_gemm_for_grouped_tensor
    y = gemm(uniform(w), ragged(x), ragged(torch.empty(9, 6)), bias=uniform(bias, False), bias_scale=scale)
    wanted = torch.einsum("ti,toi->to", x[:7], w[group]) + bias[group, 0] * scale[:7, None]
    assert_close(y.split_into_quantized_tensors(), list(wanted.split(SPLITS)))
    gemm(uniform(w), ragged(dy), ragged(dx := torch.empty(9, 8)), layout="NN", alpha=torch.tensor([2.0]))
    assert_close(dx[:7], 2 * torch.einsum("to,toi->ti", dy[:7], w[group]))
    gemm(ragged(x), ragged(dy), uniform(dw := torch.ones(3, 6, 8)), layout="NT", accumulate=True)
    assert_close(dw, 1 + torch.einsum("te,to,ti->eoi", F.one_hot(group).float(), dy[:7], x[:7]))


def grouped(rows, columns, first_dims, offsets=None, device="cpu"):
    first_dims, offsets = (each and torch.tensor(each, device=device) for each in (first_dims, offsets))
    members = {"num_tensors": 2, "first_dims": first_dims, "tensor_offsets": offsets}
    data = torch.arange(rows * columns, dtype=torch.float32, device=device)
    return te.GroupedTensor((rows, columns), data.dtype, data=data, **members)


@pytest.mark.timeout(120)
@pytest.mark.parametrize("where", ["host", "hidden", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(
    ("layout", "operands", "cause"),
    [
        ("TN", [(8, 4, None), (8, 4, [2, 6]), (8, 4, [6, 2])], "first_dims"),
        ("NN", [(8, 4, None), (8, 4, [2, 6]), (8, 4, None)], "first_dims"),
        ("NT", [(8, 4, [5, 3]), (8, 4, [2, 6]), (8, 4, None)], "first_dims"),
        ("TN", [(8, 4, None), (8, 4, [2, 3], [0, 16, 32]), (8, 4, [2, 3])], "tensor_offsets"),
        ("TN", [(8, 4, None), (8, 4, [2, 3]), (8, 4, [2, 3], [0, 16])], "tensor_offsets"),
        ("TN", [(8, 4, None, [16, 0]), (8, 4, [2, 6]), (8, 4, [2, 6])], "tensor_offsets"),
        ("TN", [(8, 4, None, [0, 16]), (8, 4, [2, 6], [0, 8, 32]), (8, 4, [2, 6])], None),
    ],
)
def test_grouped_tensors_that_disagree_give_no_number(monkeypatch, where, layout, operands, cause):
    A, B, out = (grouped(*each, device="cuda" if where == "cuda" else "cpu") for each in operands)
    if where == "hidden":
        monkeypatch.setattr(groups, "readable", lambda _: False)
    if cause and where == "host":
        with pytest.raises(ValueError, match=cause):
            general_grouped_gemm_for_grouped_tensor(A, B, out, layout=layout)
        return
    got = general_grouped_gemm_for_grouped_tensor(A, B, out, layout=layout).rows()
    if cause:
        assert got[:5].isnan().all()
    else:
        assert_close(got, torch.cat([x @ w.T for x, w in zip(B.rows().split([2, 6]), A.stack(), strict=True)]))


def test_members_lie_where_their_offsets_and_shapes_say():
    padded = grouped(8, 4, [2, 3], [0, 16, 32])
    assert_close(padded.split_into_quantized_tensors(), [padded.rows()[:2], padded.rows()[4:7]])
    short = te.GroupedTensor((8, 4), torch.float32, num_tensors=2, data=padded.rowwise_data, shapes=[(3, 4)] * 2)
    assert_close(short.split_into_quantized_tensors(), [padded.rows()[:3], padded.rows()[3:6]])


def test_custom_gemm_takes_the_weight_first():
    quantizer, (w, x, dy) = Halves(), map(rounded, (torch.randn(6, 8), torch.randn(2, 5, 8), torch.randn(10, 6)))
    qw, qx, qdy = map(quantizer.quantize, (w, x, dy))
    assert_close(custom_gemm(qw, qx, None, bias=torch.ones(6)), (x @ w.T + 1, None, None, None))
    assert_close(general_gemm(qw, qdy, torch.float64, layout="NN", grad=True)[0], (dy @ w).double())
    assert_close(custom_gemm(qx, qdy, None, layout="NT", grad=True)[0], dy.T @ x.flatten(0, 1))
    assert quantizer.calls == [
        (kind, MMParams(dtype, False)) for kind, dtype in zip(GEMMType, (None, torch.float64, None), strict=True)
    ]
    with pytest.raises(TypeError, match="both be custom"):
        general_gemm(w, qx)
    with pytest.raises(ValueError, match="accumulate.*CustomQuantized"):
        custom_gemm(qw, qx, None, accumulate=True)
    qw.data_t = None
    with pytest.raises(ValueError, match="dgrad GEMM needs A.data_t"):
        custom_gemm(qw, qdy, None, layout="NN", grad=True)


def test_a_custom_recipe_trains_a_layer():
    roles, layer = [], te.Linear(8, 6, init_method=torch.nn.init.normal_, name="fc", device="cpu")
    x, dy = torch.randn(5, 8, requires_grad=True), torch.randn(5, 6)
    with te.autocast(recipe=CustomRecipe(lambda role: roles.append(role) or Halves())):
        y, _ = layer(x), layer(x)
    y.backward(dy)
    w, rx, dy = rounded(layer.weight), rounded(x), rounded(dy)
    assert_close((y, x.grad, layer.weight.grad), (rx @ w.T, dy @ w, dy.T @ rx))
    assert roles == [te.QuantizerRole("linear", role, "fc") for role in ("input", "weight", "grad_output")]


def test_a_factory_is_told_each_gemms_name():
    layer, names = te.TransformerLayer(8, 8, 2, layer_type="decoder", name="block", device="cpu"), {}
    with te.autocast(recipe=CustomRecipe(lambda role: names.setdefault(role.name, Halves()))):
        layer(torch.randn(2, 1, 8), encoder_output=torch.randn(2, 1, 8))
    assert [name.removeprefix("block.") for name in names] == [
        *(f"self_attention.{name}" for name in ("layernorm_linear_qkv", "proj")),
        *(f"inter_attention.{name}" for name in ("layernorm_linear_q", "linear_kv", "proj")),
        *(f"layernorm_mlp.{name}" for name in ("fc1", "fc2")),
    ]


@pytest.mark.parametrize(("formats", "fast"), [(("fp8_tile", "fp8_block"), False), (("fp8_tensor",) * 2, True)])
def test_block_scaled_sums_are_promoted_by_default(formats, fast):
    w, x = (ot.quantize(torch.randn(4, 8), format) for format in formats)
    with mock.patch.object(ot, "gemm", wraps=ot.gemm) as gemm:
        general_gemm(w, x)
    assert gemm.call_args.kwargs["fast_accumulation"] is fast


@pytest.mark.parametrize(("kind", "rows"), [("mask", 6), ("mask", -1), ("index", -1), ("index", 4)])
def test_permutation(kind, rows):
    x, ids, probs = torch.randn(3, 4), torch.tensor([[2, 0], [1, 2], [0, 1]], dtype=torch.int32), torch.rand(3, 2)
    dense = torch.zeros(3, 3).scatter(1, ids.long(), probs)
    routing, weights = ((dense > 0).int(), dense) if kind == "mask" else (ids, probs)
    permuted, order = te.moe_permute(x, routing, rows, map_type=kind)
    assert_close(permuted, x[[0, 2, 1, 2, 0, 1]][: 4 if rows == 4 else 6])
    kept = dense[:, : 2 if rows == 4 else 3].sum(1, keepdim=True)
    assert_close(te.moe_unpermute(permuted, order, weights, x.shape, kind), x * kept)


@pytest.mark.parametrize("kind", ["mask", "index"])
@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.timeout(180)])])
def test_permutation_compiles_whole(fresh_compiler, device, kind):
    size, backend = (4096, "inductor") if device == "cuda" else (16, "aot_eager")
    x, scores = torch.randn(size, size, device=device, requires_grad=True), torch.rand(size, 7, device=device)
    probs, ids = scores.topk(2)
    mask = torch.zeros_like(scores, dtype=torch.int32).scatter(1, ids, 1)
    routing, weights = (mask, scores) if kind == "mask" else (ids.int(), probs)

    def layer(x):
        rows, order = te.moe_permute(x, routing, 2 * size, map_type=kind)
        return te.moe_unpermute(2 * rows, order, weights, map_type=kind)

    y, factors = torch.compile(layer, fullgraph=True, backend=backend)(x), 2 * probs.sum(1, keepdim=True)
    assert_close(y, x * factors)
    assert_close(torch.autograd.grad(y.sum(), x)[0], factors.expand_as(x))
    rows, order = torch.compile(te.moe_permute, fullgraph=True, backend=backend)(x, routing, 2 * size, map_type=kind)
    assert_close(te.moe_unpermute(rows, order, map_type=kind), 2 * x)


def test_packed_sequences_are_padded_each_to_a_multiple():
    ids, bounds = torch.arange(1, 9)[None], torch.tensor([0, 3, 3, 7, 8], dtype=torch.int32)
    tokens, labels, padded = pad_thd_sequences_for_cp(ids, -ids, bounds, 2, padding_token_id=9)
    assert tokens.tolist() == [1, 2, 3, 9, 4, 5, 6, 7, 8, 9]
    assert labels.tolist() == [-1, -2, -3, -100, -4, -5, -6, -7, -8, -100]
    assert padded.tolist() == [0, 4, 4, 8, 10]
    with pytest.raises(ValueError, match="cu_seqlens must rise within labels"):
        pad_thd_sequences_for_cp(ids, ids[:, 1:], bounds, 2)
