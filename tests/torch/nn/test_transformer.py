import copy
from functools import partial

import pytest
import torch
import torch.nn.functional as F

from octavo.torch.nn.attention import Attention
from octavo.torch.nn.transformer import TransformerLayer
from octavo.torch.ops.qk_norm.api import split_normed
from tests.support import BF16, FP16, FP32, Target, assert_near, assert_same, moved, step
from tests.support.attention import exact

DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)]
QWEN = {"num_kv_heads": 2, "head_dim": 16, "qk_norm": True, "normalization": "RMSNorm", "bias": False}
EXPERTS = {"num_experts": 4, "top_k": 2}


def table(rows, size, device="cpu"):
    return torch.outer(torch.arange(rows), 100 ** -(torch.arange(size // 2) / (size // 2))).to(device)


def normed(x, weight, eps=1e-5):
    return F.rms_norm(x, x.shape[-1:], weight, eps)


def turned(x, angles):
    (a, b), cos, sin = x.chunk(2, -1), angles.double().cos()[..., None, :], angles.double().sin()[..., None, :]
    return torch.cat([a * cos - b * sin, b * cos + a * sin], -1)


def shaken(module):
    for parameter in module.parameters():
        if parameter.ndim == 1:
            parameter.data += 0.3 * torch.randn_like(parameter)
    return module


def test_it_reproduces_transformer_engine(te_vectors):
    theirs = {key.removeprefix("modules/transformer_layer/").removeprefix("state/"): x for key, x in te_vectors.items()}
    ours = {}
    for kind in ("weight", "bias"):
        parts = [theirs[f"self_attention.layernorm_qkv.{part}_{kind}"] for part in ("query", "key", "value")]
        ours |= {
            f"attention_norm.{kind}": theirs[f"self_attention.layernorm_qkv.layer_norm_{kind}"],
            f"attention.qkv.{kind}": torch.cat(parts),
            f"attention.out.{kind}": theirs[f"self_attention.proj.{kind}"],
            f"mlp.norm.{kind}": theirs[f"layernorm_mlp.layer_norm_{kind}"],
            **{f"mlp.{name}.{kind}": theirs[f"layernorm_mlp.{name}_{kind}"] for name in ("fc1", "fc2")},
        }
    layer, x = (
        TransformerLayer(64, 96, 4, num_kv_heads=2, layout="sbhd", dtype=BF16, recipe=None),
        te_vectors["modules/x"],
    )
    layer.load_state_dict(ours)
    assert_near({"y": layer(x)}, {"y": theirs["y"]}, 4e-3, 8e-3)


@pytest.mark.parametrize("qk_norm", [False, True])
def test_a_decoder_layer_matches_fp64(qk_norm):
    options = QWEN | {"qk_norm": qk_norm, "activation": "swiglu", "window": (4, 0), "sinks": True}
    layer = shaken(TransformerLayer(24, 40, 4, cross_attention=True, recipe=None, **options))
    angles, lengths = table(9, 16), torch.tensor([5, 2])

    def plain(x, context, **p):
        def attend(name, q, k, v, turn, **options):
            if qk_norm:
                q, k = normed(q, p[f"{name}.q_norm_weight"]), normed(k, p[f"{name}.k_norm_weight"])
            return exact(turn(q), turn(k), v, **options).flatten(2) @ p[f"{name}.out.weight"].T

        def heads(y, name):
            return (y @ p[f"{name}.weight"].T).unflatten(2, (-1, 16))

        qkv = heads(normed(x, p["attention_norm.weight"]), "attention.qkv").split([4, 2, 2], 2)
        x = x + attend("attention", *qkv, partial(turned, angles=angles), window=(4, 0), sinks=p["attention.sinks"])
        q = heads(normed(x, p["cross_attention_norm.weight"]), "cross_attention.q")
        kv = heads(context, "cross_attention.kv").chunk(2, 2)
        x = x + attend("cross_attention", q, *kv, lambda y: y, kv_lengths=lengths)
        gate, up = (normed(x, p["mlp.norm.weight"]) @ p["mlp.fc1.weight"].T).chunk(2, 2)
        return x + (F.silu(gate) * up) @ p["mlp.fc2.weight"].T

    def ours(x, context, **p):
        keywords = {"angles": angles, "context_options": {"kv_lengths": lengths}}
        return torch.func.functional_call(layer, p, (x, context), keywords)

    inputs, dy = (
        {"x": torch.randn(2, 9, 24), "context": torch.randn(2, 5, 24), **layer.state_dict()},
        torch.randn(2, 9, 24),
    )
    assert_near(step(ours, inputs, dy), step(plain, moved(inputs, "cpu", torch.float64), dy), 1e-5, 1e-4)


@pytest.mark.parametrize(
    ("dtype", "size", "heads", "place"),
    [(BF16, 128, [9, 1, 1], "start"), (FP16, 48, [3, 2, 2], "none"), (FP32, 16, [2, 2, 2], "packed")],
)
def test_the_norm_of_q_and_k_matches_fp64(op_target, dtype, size, heads, place):
    angles, where = table(9, size, op_target.device), {"none": {}, "start": {"start": op_target.ints([4, 1, 0])}}
    options = where.get(place, {"cu_seqlens": op_target.ints([0, 2, 5])})
    tokens = (5,) if place == "packed" else (3, 3)
    positions = {"start": [[4, 5, 6], [1, 2, 3], [0, 1, 2]], "none": [0, 1, 2], "packed": [0, 1, 0, 1, 2]}[place]
    inputs = {
        "qkv": op_target.randn(*tokens, sum(heads), size, dtype=dtype),
        "weights": op_target.randn(2, size, dtype=dtype),
    }

    def plain(qkv, weights):
        q, k, v = qkv.split(heads, -2)
        at = angles[torch.tensor(positions)]
        return torch.cat([turned(normed(q, weights[0], 0.1), at), turned(normed(k, weights[1], 0.1), at), v], -2)

    dy = op_target.randn(*inputs["qkv"].shape, dtype=dtype)
    got = step(
        lambda qkv, weights: torch.cat(split_normed(qkv, heads, tuple(weights), 0.1, angles, **options), -2), inputs, dy
    )
    limit = max(torch.finfo(dtype).eps, 1e-5)
    assert_near(got, step(plain, moved(inputs, op_target.device, torch.float64), dy), limit, 2 * limit)


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize(("options", "paging"), [({}, {}), (QWEN, {"num_pages": 6, "page_size": 4})])
def test_decoding_equals_the_full_pass(device, options, paging):
    layer = shaken(TransformerLayer(64, 32, 4, device=device, dtype=BF16, recipe=None, **options))
    x, angles = Target("", device).randn(2, 9, 64), table(9, 16, device)
    cache = layer.attention.new_cache(2, 9, **paging)
    with torch.no_grad():
        steps = [layer(part, angles=angles, cache=cache) for part in x.split([4, 2, 1, 1, 1], 1)]
        assert_near({"y": torch.cat(steps, 1)}, {"y": layer(x, angles=angles)}, 5e-3, 1e-2)


@pytest.mark.parametrize("options", [{}, QWEN | EXPERTS], ids=["dense", "moe"])
def test_packed_sequences_are_independent(options):
    layer, x, angles = TransformerLayer(64, 32, 4, recipe=None, **options), torch.randn(9, 64), table(6, 16)
    apart = torch.cat([layer(part[None], angles=angles)[0] for part in x.split([3, 6])])
    torch.testing.assert_close(layer(x, angles=angles, cu_seqlens=torch.tensor([0, 3, 9])), apart)
    positions = torch.tensor([0, 1, 2, 0, 1, 2, 3, 4, 5])
    torch.testing.assert_close(layer(x, angles=angles, positions=positions, cu_seqlens=torch.tensor([0, 3, 9])), apart)


@pytest.mark.parametrize("qk_norm", [False, True])
def test_each_option_of_attention_has_its_effect(qk_norm):
    options = {"causal": False, "scale": 0.7, "alibi": True, "eps": 0.5, "interleaved": True}
    module, x = shaken(Attention(16, 2, qk_norm=qk_norm, recipe=None, **options)), torch.randn(2, 5, 16)
    q, k, v = module.qkv(x).double().unflatten(2, (3, 2, 8)).unbind(2)
    if qk_norm:
        q, k = normed(q, module.q_norm_weight.double(), 0.5), normed(k, module.k_norm_weight.double(), 0.5)
    # The scores do not mind the order of the channels.
    q, k = (turned(torch.cat([y[..., ::2], y[..., 1::2]], -1), table(5, 8)) for y in (q, k))
    y = exact(q, k, v, scale=0.7, alibi=torch.tensor([2**-4, 2**-8]))
    torch.testing.assert_close(module(x, angles=table(5, 8)), module.out(y.flatten(2).float()))


@pytest.mark.parametrize("experts", [{}, EXPERTS | {"moe_options": {"score": "sigmoid"}}], ids=["dense", "moe"])
def test_a_layers_options_reach_each_part(experts):
    options = {"eps": 0.5, "zero_centered": True, "activation": "geglu", "scale": 0.7, "layout": "sbhd"}
    layer = TransformerLayer(16, 8, 2, cross_attention=True, alibi=True, **options, **experts)
    for name, count in {"eps": 5, "zero_centered": 3, "activation": 1, "layout": 2}.items():
        assert [getattr(part, name) for part in layer.modules() if hasattr(part, name)] == [options[name]] * count
    assert [(part.scale, part.alibi) for part in (layer.attention, layer.cross_attention)] == [
        (0.7, True),
        (0.7, False),
    ]
    assert not experts or layer.moe.score == "sigmoid"


def test_a_context_may_have_its_own_width():
    layer = TransformerLayer(16, 8, 2, cross_attention=True, context_size=24, recipe=None)
    assert layer.cross_attention.kv.in_features == 24
    assert layer(torch.randn(2, 5, 16), torch.randn(2, 3, 24)).shape == (2, 5, 16)


def test_the_recipe_reaches_every_layer():
    layer, x = TransformerLayer(64, 32, 4, **EXPERTS), torch.randn(2, 5, 64)
    plain = copy.deepcopy(layer)
    plain.recipe = None
    assert (layer.recipe, plain.recipe, plain.attention.out.recipe, plain.moe.recipe) == ("fp8_block", None, None, None)
    y, routing = layer(x, return_routing=True)
    assert routing.expert_ids.shape == (10, 2)
    assert 0 < (y - plain(x)).norm() < 0.05 * y.norm()


@pytest.mark.parametrize("name", ["dropout", "attention_dropout"])
def test_dropout_is_for_training_only(name):
    layer, x = TransformerLayer(16, 8, 2, recipe=None, **{name: 0.5}), torch.randn(2, 5, 16)
    assert not torch.equal(layer(x), layer(x))
    assert_same(layer.eval()(x), layer(x))


@pytest.mark.parametrize("device", DEVICES)
def test_it_compiles_whole_under_autocast(device, fresh_compiler):
    layer, where = TransformerLayer(64, 32, 4, device=device, **QWEN, **EXPERTS), Target("", device)
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    inputs, dy = {"x": where.randn(2, 9, 64, dtype=FP32)}, where.randn(2, 9, 64)

    def run(module, x):
        with torch.autocast(device, BF16):
            return module(x, angles=table(9, 16, device))

    got = step(partial(run, compiled), inputs, dy)
    assert got["y"].dtype == FP32
    assert_near(got, step(partial(run, layer), inputs, dy), 1e-2, 3e-2)


X = torch.zeros(1, 3, 8)


@pytest.mark.parametrize(
    ("call", "message"),
    [
        (lambda: Attention(8, 3), "must divide hidden_size"),
        (lambda: Attention(8, 4, num_kv_heads=3), "must divide num_heads"),
        (lambda: Attention(8, 2, context_size=4), "needs cross=True"),
        (lambda: Attention(8, 2)(X, X), "needs cross=True"),
        (lambda: Attention(8, 2)(X[0]), r"\[B, S, H\] without cu_seqlens"),
        (lambda: Attention(8, 2)(X, positions=torch.arange(3)), "positions need angles"),
        (lambda: Attention(8, 2, cross=True)(X), "needs a context"),
        (lambda: Attention(8, 2, cross=True)(X, X, angles=table(3, 4)), "neither angles"),
        (lambda: TransformerLayer(8, 8, 2, num_experts=2), "both num_experts and top_k"),
        (lambda: TransformerLayer(8, 8, 2, attention_dropout=1), "attention_dropout must be"),
        (lambda: TransformerLayer(8, 8, 2, context_size=4), "needs cross_attention=True"),
        (lambda: TransformerLayer(8, 8, 2)(X, X), "needs cross_attention=True"),
        (lambda: TransformerLayer(8, 8, 2)(X, return_routing=True), "needs a layer with experts"),
    ],
)
def test_bad_input_names_its_cause(call, message):
    with pytest.raises(ValueError, match=message):
        call()
