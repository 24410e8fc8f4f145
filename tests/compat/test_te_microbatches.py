"""What a trainer asks of the modules over a step: `main_grad`, deferred gradients and cached weights."""

import copy
import pickle

import pytest
import torch

import octavo
import octavo.compat.transformer_engine.pytorch as te
import octavo.torch as ot
from octavo.compat.transformer_engine.common.recipe import DelayedScaling, Float8BlockScaling
from octavo.compat.transformer_engine.pytorch import distributed, fp8
from octavo.compat.transformer_engine.pytorch.module import weights
from octavo.torch.ops.linear import wgrad
from tests.support import BF16, assert_same

RECIPES = [None, "fp8_block", "fp8_tensor", "fp8_delayed", "mxfp8", "nvfp4"]
SIZES = [20, 0, 12]


def make(grouped, device="cpu", **options):
    torch.manual_seed(0)
    made = {"params_dtype": BF16, "device": device, **options}
    layer = te.GroupedLinear(3, 48, 32, **made) if grouped else te.Linear(48, 32, **made)
    for weight in matrices(layer) if options.get("fuse_wgrad_accumulation") else ():
        weight.main_grad = torch.full_like(weight, torch.nan, dtype=torch.float32)
    return layer


def matrices(layer):
    return [parameter for parameter in layer.parameters() if parameter.ndim == 2]


def microbatch(layer, recipe, first, seed=0, sizes=SIZES):
    torch.manual_seed(seed)
    device = matrices(layer)[0].device
    x, dy = (torch.randn(sum(sizes), width).to(device, BF16) for width in (48, 32))
    with te.autocast(recipe is not None, recipe=recipe):
        y = layer(x.requires_grad_(), *([sizes] if isinstance(layer, te.GroupedLinear) else []), first)
    y.backward(dy)
    return y.detach(), x.grad


def count(monkeypatch, module, name):
    calls, function = [], getattr(module, name)
    monkeypatch.setattr(module, name, lambda *a, **k: (calls.append(a), function(*a, **k))[1])
    return calls


def compare_with_plain(grouped, recipe, device="cpu", **options):
    # With no recipe, a plain dense module is PyTorch's matmul, which sums in an order that depends on the processor.
    own_gemm = recipe is None and not grouped and options["fuse_wgrad_accumulation"]
    plain, layer = make(grouped, device, delay_wgrad_compute=own_gemm), make(grouped, device, **options)
    sums = [0] * len(matrices(plain))
    for seed in range(2):
        plain.zero_grad()
        assert_same(microbatch(layer, recipe, not seed, seed), microbatch(plain, recipe, None, seed))
        layer.backward_dw()
        plain.backward_dw()
        sums = [total + weight.grad.float() for total, weight in zip(sums, matrices(plain), strict=True)]
    for weight, total in zip(matrices(layer), sums, strict=True):
        got = weight.main_grad if layer.fuse_wgrad_accumulation else weight.grad.float()
        assert (got - total).norm() <= 2**-7 * total.norm()


@pytest.mark.parametrize("fuse", [False, True])
@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("grouped", [False, True])
def test_microbatches_give_the_plain_modules_results(grouped, recipe, fuse):
    compare_with_plain(grouped, recipe, fuse_wgrad_accumulation=fuse, delay_wgrad_compute=recipe == "fp8_tensor")


@pytest.mark.slow
@pytest.mark.timeout(120)
@pytest.mark.parametrize("recipe", RECIPES[:3])
def test_listed_weights_on_each_backend(target, recipe):
    compare_with_plain(True, recipe, target.device, fuse_wgrad_accumulation=True)


@pytest.mark.parametrize("recipe", [None, "fp8_block"])
def test_one_gemm_adds_into_all_the_main_grads_and_the_weights_are_stacked_at_most_once(monkeypatch, recipe):
    layer = make(True, fuse_wgrad_accumulation=True, bias=False)
    gemms, stacks = count(monkeypatch, wgrad, "grouped_gemm"), count(monkeypatch, weights, "_values")
    for first in (True, False, False):
        microbatch(layer, recipe, first)
    assert (len(gemms), len(stacks)) == (3, recipe is not None)


@pytest.mark.parametrize("recipe", [None, "fp8_block"])
@pytest.mark.parametrize("grouped", [False, True])
def test_a_first_microbatch_with_no_tokens_clears_main_grad(grouped, recipe):
    microbatch(layer := make(grouped, fuse_wgrad_accumulation=True), recipe, True, sizes=[0, 0, 0])
    assert not any(weight.main_grad.any() for weight in matrices(layer))


@pytest.mark.parametrize("options", [{"fuse_wgrad_accumulation": True}, {"delay_wgrad_compute": True}])
def test_a_frozen_expert_gets_no_gradient(options):
    plain, layer = make(True), make(True, **options)
    layer.weight0.requires_grad_(False).main_grad = None
    microbatch(plain, None, None), microbatch(layer, None, True), layer.backward_dw()
    got = layer.weight2.main_grad.to(BF16) if layer.fuse_wgrad_accumulation else layer.weight2.grad
    assert_same(got, plain.weight2.grad)
    assert layer.weight0.grad is None


def stepped(layer):
    torch.optim.AdamW(layer.parameters(), lr=0.1, fused=True).step()


def loaded(layer):
    layer.load_state_dict({name: 2 * value.detach() for name, value in layer.named_parameters()})


def moved(layer):
    matrices(layer)[-1].data = 2 * matrices(layer)[-1].data


@pytest.mark.parametrize("change", [stepped, loaded, moved])
@pytest.mark.parametrize("grouped", [False, True])
def test_a_weight_that_changed_is_quantised_again_whatever_the_caller_says(monkeypatch, grouped, change):
    layer, copies = make(grouped), count(monkeypatch, weights, "ready_copy")
    before = microbatch(layer, "fp8_block", True)
    assert_same(microbatch(layer, "fp8_block", False), before)
    assert len(copies) == 1
    change(layer)
    for recipe in ("fp8_block", "fp8_tensor"):
        assert_same(microbatch(layer, recipe, False), microbatch(layer, recipe, None))
    assert not copy.deepcopy(layer)._cache._copies


def test_the_first_microbatch_sees_a_write_through_data():
    microbatch(layer := make(False), "fp8_block", True)
    layer.weight.data.mul_(3)
    assert_same(microbatch(layer, "fp8_block", True), microbatch(layer, "fp8_block", None))


def test_a_trainer_that_marks_its_parameters_gets_placeholders_and_its_hooks():
    layer, calls = make(True, fuse_wgrad_accumulation=True, delay_wgrad_compute=True), []
    layer.register_wgrad_accumulation_and_reduce_hooks(lambda: calls.append(layer.weight0.main_grad.isfinite().all()))
    for weight in matrices(layer):
        weight.grad_added_to_main_grad = False
    layer.weight2.zero_out_wgrad = True
    microbatch(layer, "fp8_block", True), layer.backward_dw(), layer.backward_dw()
    assert all(w.grad_added_to_main_grad and w.skip_backward_post_hook and w.grad is not None for w in matrices(layer))
    assert not layer.weight2.grad.any()
    assert calls == [True]


def test_the_groups_scales_load_however_the_weights_gradients_go_and_no_hook_sees_them():
    fused, plain, again = make(True, fuse_wgrad_accumulation=True), make(True), make(True, delay_wgrad_compute=True)
    microbatch(fused, "fp8_delayed", True)
    again.register_load_state_dict_pre_hook(lambda _, state, *rest: seen.append(len(state["_extra_state"])))
    seen = []
    plain.load_state_dict(fused.state_dict()), again.load_state_dict(plain.state_dict())
    assert_same(again.state_dict()["_extra_state"], fused.state_dict()["_extra_state"])
    assert_same(microbatch(plain, "fp8_delayed", None, 1), microbatch(fused, "fp8_delayed", False, 1))
    assert seen == [0]


@pytest.mark.parametrize("reentrant", [True, False])
def test_recomputation_repeats_the_trackers_streams(reentrant):
    def run(call):
        tracker = distributed.CudaRNGStatesTracker()
        tracker.add("model-parallel-rng", 5)
        x = torch.ones(64, device="cuda" if torch.cuda.is_available() else "cpu", requires_grad=True)

        def noisy(x):
            with tracker.fork():
                return x * torch.rand_like(x)

        y = call(noisy, x, tracker)
        between = noisy(x.detach())
        y.sum().backward()
        return y.detach(), x.grad, between, noisy(x.detach())

    def recomputed(function, x, tracker):
        return te.checkpoint(function, x, get_rng_state_tracker=lambda: tracker, use_reentrant=reentrant)

    assert_same(run(recomputed), run(lambda function, x, _: function(x)))


def test_weights_come_from_the_named_stream():
    def drawn(seed, default_seed):
        tracker = distributed.CudaRNGStatesTracker()
        tracker.add("experts", seed), torch.manual_seed(default_seed)
        return te.GroupedLinear(2, 4, 4, get_rng_state_tracker=lambda: tracker, rng_tracker_name="experts").weight1

    assert torch.equal(drawn(1, 0), drawn(1, 9))
    assert not torch.equal(drawn(1, 0), drawn(2, 0))


def test_the_manager_tells_of_the_block():
    manager, recipe = fp8.FP8GlobalStateManager, Float8BlockScaling()
    with te.autocast(recipe=recipe):
        assert manager.is_fp8_enabled()
        assert manager.get_fp8_recipe() is recipe
        with te.autocast(False):
            assert not manager.is_fp8_enabled()
    with te.autocast(), pytest.raises(ValueError, match="outside backward"):
        distributed.activation_recompute_forward(True, True).__enter__()


def test_recipes_take_the_keywords_that_clients_pass():
    recipe = DelayedScaling(override_linear_precision=(False, False, True), params_dtype=BF16, device=0, interval=1)
    assert pickle.loads(pickle.dumps(recipe)).to_octavo() == DelayedScaling().to_octavo().replace(wgrad=None)
    layer = make(False)
    microbatch(plain := make(False), None, None), microbatch(layer, recipe, None)
    torch.testing.assert_close(layer.weight.grad, plain.weight.grad)
    with pytest.warns(UserWarning, match="no argument amax_history_length"):
        DelayedScaling(amax_history_length=4)


def test_general_gemm_takes_none_for_gelu():
    a, b = torch.randn(3, 4), torch.randn(5, 4)
    assert_same(te.cpp_extensions.general_gemm(a, b, gelu=None)[0], ot.gemm(b, a.mT))


@pytest.mark.parametrize("recipe", RECIPES[1:])
@pytest.mark.parametrize("grouped", [False, True])
def test_weights_that_are_held_quantised_give_the_results_of_their_values(grouped, recipe):
    with te.quantized_model_init(recipe=recipe, preserve_high_precision_init_val=True):
        layer = make(grouped)
    plain, held = make(grouped), matrices(layer)[-1]
    assert type(matrices(plain)[-1]) is torch.nn.Parameter
    assert held.rowwise.format == octavo.Recipe.named(recipe).fprop[1]
    assert_same(held.get_high_precision_init_val(), matrices(plain)[-1].data)
    for first in (None, False):
        plain.load_state_dict(layer.state_dict())
        for block in (None, recipe):
            layer.zero_grad(), plain.zero_grad()
            got, want = microbatch(layer, block, first), microbatch(plain, block, None)
            # The plain layer rounds the values again, for dx along another axis.
            for ours, theirs in zip([*got, held.grad], [*want, matrices(plain)[-1].grad], strict=True):
                assert (ours - theirs).norm() <= (0.04 if recipe == "mxfp8" else 0.004) * theirs.norm()
        microbatch(layer, recipe, True), loaded(layer)


def test_a_held_weight_is_quantised_when_it_leaves_the_meta_device():
    with te.quantized_model_init(recipe="fp8_block"):
        layer = te.Linear(8, 8, device="meta", init_method=torch.nn.init.ones_)
    for _ in range(2):
        layer.reset_parameters()
        assert isinstance(layer.weight, te.Float8BlockwiseQTensor)
        assert layer.weight.dequantize().eq(1).all()
        layer.weight.data.zero_()
    with pytest.raises(ValueError, match="frozen Quantized weight"), te.quantized_model_init(recipe="fp8_row"):
        pass


def test_a_step_compiles_whole_after_every_hook_on_optimisers_and_leaves_no_stale_copy(fresh_compiler):
    other = ot.Linear(16, 16, main_grad=True)
    other.weight.main_grad = torch.zeros(16, 16)
    layer, x = te.Linear(32, 32, device="cpu"), torch.randn(8, 32)
    with ot.cached_weights(other):
        other(torch.randn(4, 16)).sum().backward()
    with te.autocast():
        before = layer(x, is_first_microbatch=True)
    before.sum().backward()
    optimizer = ot.AdamW(layer.parameters(), 0.1)
    torch.compile(lambda: optimizer.step(), fullgraph=True, backend="aot_eager")()
    with te.autocast():
        after = layer(x, is_first_microbatch=False)
        assert torch.equal(after, layer(x))
    assert not torch.equal(after, before)
