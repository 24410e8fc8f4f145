import copy
import io
import itertools
import pickle
import threading

import pytest
import torch
import torch.distributed.checkpoint as dcp
import torch.nn.functional as F
import torch.utils.checkpoint
from safetensors.torch import load_file, save_file

import octavo
import octavo.compat.transformer_engine.pytorch as te
import octavo.torch as ot
from octavo.compat.transformer_engine.common import recipe as recipes
from octavo.compat.transformer_engine.common.recipe import DelayedScaling, Float8BlockScaling, Format
from octavo.torch import groups
from tests.support import assert_near, assert_same

BF16 = torch.bfloat16
CPU = {"device": "cpu"}
MODULES = {
    "layernorm_linear": lambda **made: te.LayerNormLinear(64, 48, zero_centered_gamma=True, **made),
    "layernorm_mlp": lambda **made: te.LayerNormMLP(64, 96, normalization="RMSNorm", activation="swiglu", **made),
    "grouped_linear": lambda **made: te.GroupedLinear(3, 64, 48, **made),
    "transformer_layer": lambda **made: te.TransformerLayer(
        64, 96, 4, num_gqa_groups=2, hidden_dropout=0, attention_dropout=0, **made
    ),
}


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def device(request):
    return request.param


def trained(module, x, recipe, *args, call=None, dy=None):
    x = x.detach().requires_grad_()
    module.zero_grad()
    with te.autocast(recipe is not None, recipe=recipe):
        y = (module if call is None else call)(x, *args)
    y.backward(torch.ones_like(y) if dy is None else dy)
    return {"y": y.detach(), "dx": x.grad, **{name: p.grad for name, p in module.named_parameters()}}


@pytest.mark.parametrize("name", MODULES)
def test_modules_have_the_recorded_keys_and_outputs(te_vectors, device, name):
    prefix = f"modules/{name}/state/"
    state = {key.removeprefix(prefix): value for key, value in te_vectors.items() if key.startswith(prefix)}
    module = MODULES[name](params_dtype=BF16, device=device)
    module.load_state_dict(state)
    assert_same(dict(module.state_dict()), state)
    y = module(te_vectors["modules/x"].to(device), *([[20, 0, 12]] if name == "grouped_linear" else []))
    assert_near({"y": y}, {"y": te_vectors[f"modules/{name}/y"]}, 4e-3 if name == "transformer_layer" else 2e-3, 8e-3)


@pytest.mark.parametrize(
    ("name", "recipe", "steps"),
    [
        ("fp8_tensor", recipes.Float8CurrentScaling(), 1),
        ("fp8_block", Float8BlockScaling(), 1),
        ("fp8_delayed", None, 3),
    ],
)
def test_linear_gives_the_recorded_steps(te_vectors, device, name, recipe, steps):
    layer = te.Linear(160, 48, bias=False, params_dtype=BF16, device=device)
    layer.load_state_dict({"weight": te_vectors["linear/weight"]})
    for index in range(steps):
        x, layer.weight.grad = te_vectors["linear/x"][index].to(device, copy=True).requires_grad_(), None
        with te.fp8_autocast(fp8_recipe=recipe):
            y = layer(x)
        y.backward(te_vectors["linear/dy"].to(device))
        got = {"y": y, "dx": x.grad, "dw": layer.weight.grad}
        # The recorded first step of delayed scaling has scales of 1.
        recorded = "fp8_tensor" if name == "fp8_delayed" and not index else name
        assert_near(got, {key: te_vectors[f"linear/{recorded}/{index}/{key}"] for key in got}, 2e-3, 5e-3)


def test_recipes_stand_for_octavos():
    named = octavo.Recipe.named
    pairs = [
        (DelayedScaling(), named("fp8_delayed")),
        (
            DelayedScaling(2, amax_history_len=8, amax_compute_algo="most_recent"),
            named("fp8_tensor").replace(delayed=octavo.Delayed(8, 2, "most_recent")),
        ),
        (recipes.Float8CurrentScaling(True), named("fp8_tensor").replace(scale="pow2")),
        (recipes.Float8CurrentScaling(fp8_format=Format.E4M3), octavo.Recipe(*[("fp8_tensor", "fp8_tensor")] * 3)),
        (Float8BlockScaling(), named("fp8_block")),
        (Float8BlockScaling(backward_override="high_precision"), octavo.Recipe(dgrad=None, wgrad=None)),
        (recipes.MXFP8BlockScaling(), named("mxfp8")),
        (recipes.NVFP4BlockScaling(), named("nvfp4")),
        (recipes.NVFP4BlockScaling(True, True, True), octavo.Recipe(*[("nvfp4", "nvfp4")] * 3)),
    ]
    assert [theirs.to_octavo() for theirs, _ in pairs] == [ours for _, ours in pairs]
    hybrid = Float8BlockScaling(True, Format.HYBRID, w_block_scaling_dim=1).to_octavo()
    assert hybrid.wgrad == hybrid.dgrad == tuple(octavo.Format(e, (1, 128), "fp32") for e in ("e5m2", "e4m3"))


@pytest.mark.parametrize(
    ("call", "way"),
    [
        (lambda: te.Linear(4, 4, symmetric_ar_type="one_shot"), "symmetric_ar_type.*octavo.torch.distributed"),
        (lambda: te.LayerNormMLP(4, 4, ub_overlap_ag=True), "ub_overlap_ag=True.*all_gather_gemm"),
        (lambda: te.TransformerLayer(4, 4, 2, ub_tp_comm_overlap=True), "ub_tp_comm_overlap.*all_gather_gemm"),
        (lambda: te.TransformerLayer(4, 4, 2, fuse_wgrad_accumulation=True), "fuse_qkv_params=True"),
        (lambda: te.Linear(4, 4, **CPU)(torch.ones(4), fp8_output=True), "fp8_output.*octavo.torch.quantize"),
        (lambda: te.InferenceParams(1, 4, 1, 4, torch.half, custom_cache_manager=dict), "cache_manager.*KVCache"),
        (lambda: te.GroupedLinear(2, 4, 4, **CPU)(torch.ones(5, 4), [1, 2]), "share out the 5 rows"),
        (lambda: te.TransformerLayer(4, 4, 4, 3), "num_gqa_groups must divide the 4 heads"),
        (lambda: te.autocast(calibrating=True), "Float8CurrentScaling"),
        (lambda: te.GroupedLinear(2, 4, 4, tp_size=2, parallel_mode="row"), "this rank's widths"),
        (lambda: DelayedScaling(fp8_mha=True), "fp8_dpa alone"),
        (lambda: DelayedScaling(amax_compute_algo=max), "octavo.Delayed"),
        (lambda: DelayedScaling(fp8_format=Format.E5M2), "fp8_format must be"),
        (lambda: DelayedScaling(backward_override="dequantized"), "original operands"),
        (lambda: recipes.NVFP4BlockScaling(nvfp4_4over6="all").to_octavo(), "nvfp4_4over6.*autocast"),
    ],
)
def test_what_is_unsupported_names_the_octavo_way(call, way):
    with pytest.raises(ValueError, match=way):
        call()


@pytest.mark.parametrize(
    ("kind", "name", "value"),
    [
        (recipes.NVFP4BlockScaling, "fp4_quant_fwd_inp", object()),
        (recipes.NVFP4BlockScaling, "fp4_quant_fwd_inp", recipes.QParams()),
        (recipes.NVFP4BlockScaling, "fp4_quant_bwd_grad", recipes.QParams()),
        (recipes.NVFP4BlockScaling, "fp4_quant_fwd_weight", recipes.QParams(stochastic_rounding=True)),
        (recipes.Float8CurrentScaling, "fp8_quant_bwd_grad", object()),
        (recipes.MXFP8BlockScaling, "fp8_gemm_fprop", recipes.MMParams()),
        (DelayedScaling, "amax_history_length", 4),
        (DelayedScaling, "fp8_mha", True),
    ],
)
def test_an_attribute_that_would_be_ignored_is_refused(kind, name, value):
    recipe = kind()
    with pytest.raises(ValueError, match=name):
        setattr(recipe, name, value)
    assert vars(recipe) == vars(kind())


def test_qparams_set_the_fields_that_they_stand_for():
    recipe, mixed = recipes.NVFP4BlockScaling(), recipes.QParams(random_hadamard_transform=True)
    assert recipe.fp4_quant_bwd_grad == recipes.QParams(random_hadamard_transform=True, stochastic_rounding=True)
    recipe.fp4_quant_fwd_inp, recipe.fp4_quant_fwd_weight, recipe.fp4_quant_bwd_grad = mixed, recipes.QParams(), mixed
    assert vars(recipe) == vars(recipes.NVFP4BlockScaling(False, True, True))


def test_a_subclass_keeps_its_own_attributes_but_no_quantisers():
    own = type("Own", (DelayedScaling,), {})()
    own.label = "mine"
    assert copy.deepcopy(own).label == "mine"
    with pytest.raises(ValueError, match="fp4_quant_fwd_inp"):
        type("Own", (recipes.NVFP4BlockScaling,), {"fp4_quant_fwd_inp": object()})()


def test_assigning_a_field_takes_effect_inside_a_block():
    layer, x, recipe = te.Linear(32, 16, **CPU), torch.randn(4, 32), Float8BlockScaling()
    with te.autocast(recipe=recipe):
        before = layer(x)
        recipe.use_f32_scales = True
        after = layer(x)
    assert_same(after, ot.linear(x, layer.weight, layer.bias, recipe=Float8BlockScaling(True).to_octavo()))
    assert not torch.equal(before, after)


def test_autocast_nests_and_ends():
    layer, x = te.Linear(32, 16), torch.randn(4, 32)
    x = x.to(layer.weight.device)
    plain, block = (ot.linear(x, layer.weight, layer.bias, recipe=recipe) for recipe in (None, "fp8_block"))
    with te.autocast(recipe=Float8BlockScaling()):
        with te.autocast(enabled=False):
            assert_same(layer(x), plain)
        assert_same(layer(x), block)
    assert_same(layer(x), plain)
    assert not torch.equal(plain, block)


@pytest.mark.parametrize("reentrant", [True, False])
@pytest.mark.parametrize("checkpoint", [te.checkpoint, torch.utils.checkpoint.checkpoint])
def test_recomputation_keeps_the_recipe(checkpoint, reentrant):
    layer, x = te.LayerNormMLP(32, 48, **CPU), torch.randn(8, 32)
    other = copy.deepcopy(layer)
    for scale in (1, 3):
        got = trained(other, scale * x, DelayedScaling(), call=lambda x: checkpoint(other, x, use_reentrant=reentrant))
        assert_same(got, trained(layer, scale * x, DelayedScaling()))


def test_delayed_scaling_resumes_from_a_checkpoint():
    layer, fresh, x = te.LayerNormMLP(32, 48, **CPU), te.LayerNormMLP(32, 48, **CPU), torch.randn(8, 32)
    keys = list(layer.state_dict())
    trained(layer, x.flip(1), DelayedScaling(amax_history_len=4))
    first = trained(copy.deepcopy(layer), x, recipes.Float8CurrentScaling())
    torch.save(layer.state_dict(), file := io.BytesIO())
    state = torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    fresh.load_state_dict(state)
    second = trained(layer, x, DelayedScaling(amax_history_len=4))
    assert_same(trained(fresh, x, DelayedScaling(amax_history_len=4)), second)
    assert list(state) == keys
    assert not torch.equal(first["y"], second["y"])
    with pytest.raises(ValueError, match="cut short"):
        fresh.load_state_dict(state | {"_extra_state": state["_extra_state"][:-8]})


@pytest.mark.filterwarnings("ignore:torch.distributed is disabled")
@pytest.mark.parametrize("through", ["dcp", "safetensors", "torch"])
@pytest.mark.parametrize("recipe", [Float8BlockScaling(), DelayedScaling()], ids=["block", "delayed"])
def test_plain_weights_load_and_a_trained_layer_resumes_exactly(tmp_path, recipe, through):
    layer, fresh, x = te.Linear(64, 64, **CPU), te.Linear(64, 64, **CPU), torch.randn(8, 64)
    layer.load_state_dict(torch.nn.Linear(64, 64).state_dict())
    trained(layer, x, recipe)
    if through == "dcp":
        with te.autocast(recipe=recipe):
            dcp.save(layer.state_dict(), checkpoint_id=tmp_path)
            dcp.load(state := fresh.state_dict(), checkpoint_id=tmp_path)
    elif through == "safetensors":
        save_file(layer.state_dict(), tmp_path / "state")
        state = load_file(tmp_path / "state")
    else:
        torch.save(layer.state_dict(), tmp_path / "state")
        state = torch.load(tmp_path / "state", weights_only=True)
    fresh.load_state_dict(state)
    assert_same(trained(fresh, x, recipe), trained(layer, x, recipe))


@pytest.mark.parametrize("options", [None, {}, {"single_grouped_weight": True}, {"delay_wgrad_compute": True}])
def test_under_autocast_extra_state_has_its_size_before_the_first_step(options):
    layer = te.LayerNormMLP(8, 8, **CPU) if options is None else te.GroupedLinear(2, 8, 8, **CPU, **options)
    with te.autocast():
        size = copy.deepcopy(layer).state_dict()["_extra_state"].shape
    trained(layer, torch.randn(3, 8), DelayedScaling(), *([] if options is None else [[1, 2]]))
    assert layer.state_dict()["_extra_state"].shape == size


def test_grouped_weights_load_stacked_or_separate():
    single = {"single_grouped_weight": True, "single_grouped_bias": True}
    layers, x = [te.GroupedLinear(2, 8, 4, **CPU, **options) for options in ({}, single, {})], torch.randn(3, 8)
    torch.nn.init.normal_(layers[0].bias1)
    for source, layer in itertools.pairwise(layers):
        layer.load_state_dict(source.state_dict())
        assert_same(layer(x, [1, 2]), layers[0](x, [1, 2]))


def test_a_grouped_layer_fills_a_callers_buffers_up_to_its_last_group():
    layer, x = te.GroupedLinear(2, 8, 4, **CPU), torch.randn(5, 8, requires_grad=True)
    sizes, dy, out, dx = torch.tensor([1, 2]), torch.randn(5, 4), torch.full((5, 4), 7.0), torch.full((5, 8), 7.0)
    wanted, y = layer(x, sizes), layer(x, sizes, out=out, dgrad_out=dx)
    gradients = [torch.autograd.grad(each, (x, layer.weight1), dy) for each in (y, wanted)]
    assert y.data_ptr() == out.data_ptr()
    assert_same([out[:3], dx[:3], gradients[0]], [wanted[:3], gradients[1][0][:3], gradients[1]])
    assert torch.cat([out[3:], dx[3:]], 1).eq(7).all()
    with pytest.raises(ValueError, match=r"dgrad_out.*\[5, 8\]"):
        layer(x, sizes, dgrad_out=out)


def test_reset_parameters_brings_a_module_off_the_meta_device():
    layer = te.TransformerLayer(8, 8, 2, bias=False, softmax_type="learnable", device="meta")
    assert all(parameter.is_meta for parameter in layer.parameters())
    layer.apply(lambda module: getattr(module, "reset_parameters", list)())
    assert layer.layernorm_mlp.layer_norm_weight.tolist() == [1] * 8
    assert all(x.isfinite().all() for x in (*layer.parameters(), *layer.buffers()))


def test_a_decorated_function_leaves_each_threads_recipe_as_it_was():
    layer, x = te.Linear(32, 16, **CPU), torch.randn(4, 32)
    plain, entered, leave = layer(x), threading.Event(), threading.Event()
    decorated = te.autocast(recipe="mxfp8")(lambda body: body())
    other = threading.Thread(target=decorated, args=[lambda: (entered.set(), leave.wait(60))])
    with te.autocast(recipe="fp8_row"):
        want = layer(x)
        decorated(lambda: (other.start(), entered.wait(60)))
        got = layer(x)
        leave.set()
        other.join()
    assert_same([got, layer(x)], [want, plain])


def test_extra_state_is_never_unpickled(tmp_path):
    class Marker:
        def __reduce__(self):
            return (tmp_path / "unpickled").touch, ()

    layer = te.Linear(4, 4, **CPU)
    state = torch.nn.Linear(4, 4).state_dict() | {
        "_extra_state": torch.tensor(list(pickle.dumps(Marker())), dtype=torch.uint8)
    }
    with pytest.warns(UserWarning, match="never unpickles"):
        layer.load_state_dict(state)
    assert_same(layer.weight.data, state["weight"])
    assert not list(tmp_path.iterdir())


@pytest.mark.parametrize("delay", [False, True])
@pytest.mark.parametrize("kind", ["dense", "separate", "single"])
def test_main_grad_is_overwritten_by_the_first_microbatch(kind, delay):
    def make(**options):
        torch.manual_seed(0)
        if kind == "dense":
            return te.LayerNormMLP(16, 8, **CPU, **options)
        return te.GroupedLinear(3, 16, 8, single_grouped_weight=kind == "single", **CPU, **options)

    plain, fused, x = make(), make(fuse_wgrad_accumulation=True, delay_wgrad_compute=delay), torch.randn(2, 3, 16)
    splits = [] if kind == "dense" else [[4, 0, 2]]
    expected = trained(plain, x, None, *splits)
    weights = {name: p for name, p in fused.named_parameters() if p.ndim > 1}
    for weight in weights.values():
        weight.main_grad = torch.full_like(weight, 7)
    for first in (True, False):
        trained(fused, x, None, *splits, first)
        fused.backward_dw()
    for name, weight in weights.items():
        assert weight.grad is None
        torch.testing.assert_close(weight.main_grad, 2 * expected[name])


def test_returned_parts_and_split_parameters():
    layer = te.LayerNormLinear(
        8, 6, return_bias=True, return_layernorm_output=True, parameters_split={"a": 2, "b_": 4}, **CPU
    )
    assert list(layer.state_dict()) == [
        "layer_norm_weight",
        "layer_norm_bias",
        "a_weight",
        "b_weight",
        "a_bias",
        "b_bias",
        "_extra_state",
    ]
    torch.nn.init.ones_(layer.b_bias)
    x = torch.randn(3, 8)
    normed = F.layer_norm(x, (8,))
    expected = normed @ torch.cat([layer.a_weight, layer.b_weight]).T, torch.tensor([0.0, 0, 1, 1, 1, 1]), normed
    torch.testing.assert_close(layer(x), expected)


@pytest.mark.parametrize("interleaved", [False, True])
def test_a_rotary_table_in_the_other_layout_gives_no_number(monkeypatch, interleaved):
    layer = te.TransformerLayer(8, 8, 2, rotary_pos_interleaved=interleaved, **CPU)
    x, angles = torch.randn(3, 1, 8), torch.randn(3, 2)
    table = (angles.repeat(1, 2) if interleaved else angles.repeat_interleave(2, 1))[:, None, None]
    with pytest.raises(ValueError, match="rotary_pos_interleaved"):
        layer(x, rotary_pos_emb=table)
    monkeypatch.setattr(groups, "readable", lambda _: False)
    assert layer(x, rotary_pos_emb=table).isnan().all()


def test_norms_take_several_axes():
    x = torch.randn(2, 3, 4)
    torch.testing.assert_close(te.LayerNorm((3, 4), zero_centered_gamma=True, **CPU)(x), F.layer_norm(x, (3, 4)))
    torch.testing.assert_close(te.RMSNorm(hidden_size=4, eps=0.1, **CPU)(x), F.rms_norm(x, (4,), eps=0.1))


def test_the_mlps_gelu_has_the_tanh_form():
    mlp, x = te.LayerNormMLP(8, 16, init_method=torch.nn.init.normal_, bias=False, **CPU), torch.randn(5, 8)
    h = F.gelu(F.layer_norm(x, (8,)) @ mlp.fc1_weight.T, approximate="tanh")
    torch.testing.assert_close(mlp(x), h @ mlp.fc2_weight.T, rtol=0, atol=1e-6)


@pytest.mark.slow
def test_it_compiles_whole(fresh_compiler):
    layer, x = te.TransformerLayer(32, 16, 2, hidden_dropout=0, attention_dropout=0, **CPU), torch.randn(4, 2, 32)
    compiled = torch.compile(layer, fullgraph=True, backend="eager")
    for recipe in (Float8BlockScaling(), None):
        assert_same(trained(layer, x, recipe, call=compiled), trained(layer, x, recipe))


def test_an_absent_bias_leaves_nothing_on_the_meta_device():
    with torch.device("meta"):
        layer = te.Linear(4, 4, bias=False, device="meta")
    layer.load_state_dict({"weight": torch.ones(4, 4)}, assign=True)
    assert layer.to("cpu")(torch.ones(4)).tolist() == [4] * 4
