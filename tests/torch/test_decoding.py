"""Layers while their model decodes. `tests/integrations/test_generation.py` has when that is."""

import copy

import pytest
import torch
from torch import nn
from torch.utils._python_dispatch import TorchDispatchMode
from torch.utils.checkpoint import checkpoint

import octavo.torch as ot
from octavo import Recipe
from octavo.torch.nn import decoding
from octavo.torch.nn.decoding import MAX_TOKENS
from tests.support import launches
from tests.support.pretrained import error, only_experts, small_model


@pytest.fixture(autouse=True)
def _under_way():
    token = decoding._UNDER_WAY.set(True)
    yield
    decoding._UNDER_WAY.reset(token)


def pair(recipe="fp8_block"):
    plain = nn.Linear(32, 16)
    return ot.convert(copy.deepcopy(plain), recipe, lambda *_: True), plain


@pytest.mark.parametrize("mode", [torch.no_grad, torch.inference_mode])
@pytest.mark.parametrize("recipe", ["fp8_block", "fp8_delayed", "nvfp4", Recipe.named("fp8_row")])
def test_few_tokens_without_gradients_meet_the_weight_as_it_is(mode, recipe):
    (layer, plain), x = pair(recipe), torch.randn(2, MAX_TOKENS // 2 + 1, 32)
    with mode():
        for few in (x[:, 1:], x[0, 0], x[:0]):
            assert torch.equal(layer(few), plain(few)) and torch.equal(layer(input=few), plain(few))
        assert not torch.equal(layer(x), plain(x))
        assert layer(x[0].bfloat16()).dtype == torch.bfloat16
    assert not torch.equal(layer(x[0]), plain(x[0]))


def test_layers_that_keep_their_recipe():
    invariant, x = Recipe.named("fp8_block").replace(batch_invariant=True), torch.randn(3, 32)
    (cached, _), (off, _) = pair(), pair()
    off.fast_decoding = False
    for layer in (ot.Linear(32, 16), ot.convert(ot.Linear(32, 16), filter=lambda *_: True), pair(invariant)[0], off):
        want = layer(x)
        with torch.no_grad():
            assert torch.equal(layer(x), want)
    want = cached(x)
    with torch.no_grad(), ot.cached_weights(cached):
        assert torch.equal(cached(x), want)


@pytest.mark.parametrize("reentrant", [False, True])
def test_both_passes_of_a_checkpoint_agree(reentrant):
    (layer, _), x, seen = pair(), torch.randn(3, 32, requires_grad=True), []

    def region(x):
        with torch.no_grad():
            seen.append(layer(x))
        seen.append(layer(x))
        return seen[-1].square()

    checkpoint(region, x, use_reentrant=reentrant).sum().backward()
    assert len(seen) == 4 and all(torch.equal(each, layer(x)) for each in seen)


def test_hooks_and_patches_are_called_and_nothing_else_is(monkeypatch):
    (layer, plain), x = pair(), torch.randn(3, 32)
    with torch.no_grad():
        with monkeypatch.context() as patch:
            patch.setattr(nn.Module, "_call_impl", None)
            y = layer(x)
        for register in (layer.register_forward_hook, nn.modules.module.register_module_forward_hook):
            with register(lambda _, __, y: 2 * y):
                assert torch.equal(layer(x), 2 * y)
        for register in (layer.register_forward_pre_hook, nn.modules.module.register_module_forward_pre_hook):
            with register(lambda _, inputs: -inputs[0]):
                got = layer(x)
            assert torch.equal(got, plain(-x))
        inner = layer.forward
        layer.forward = lambda x: 3 * inner(x)
        assert torch.equal(layer(x), 3 * y)


@pytest.mark.slow
def test_a_compiled_layer_keeps_its_recipe(fresh_compiler):
    (layer, _), x = pair(), torch.randn(3, 32)
    want = layer(x)
    with torch.no_grad():
        assert torch.equal(torch.compile(nn.Sequential(layer), fullgraph=True, backend="eager")(x), want)
        layer.compile(fullgraph=True, backend="eager")
        assert torch.equal(layer(x), want)


@pytest.mark.slow
def test_conv1d_decodes_as_it_did():
    from transformers.pytorch_utils import Conv1D

    plain, x = Conv1D(16, 32), torch.randn(2, 3, 32)
    with torch.no_grad():
        torch.testing.assert_close(ot.convert(copy.deepcopy(plain), filter=lambda *_: True)(x), plain(x))


class Largest(TorchDispatchMode):
    """Notes the most elements that any op writes."""

    elements = 0

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = func(*args, **kwargs or {})
        if isinstance(result, torch.Tensor) and not func.is_view:
            self.elements = max(self.elements, result.numel())
        return result


def experts_call(family, device, dtype):
    """Return eager and converted experts, and three tokens' arguments. No token is sent to the last experts."""
    sizes = {"num_local_experts" if family == "gpt_oss" else "num_experts": 16}
    plain = small_model(family, **sizes).model.layers[0].mlp.experts.to(device, dtype)
    ids = torch.tensor([[0, 5], [5, 2], [7, 0]], device=device)
    x, weights = (torch.randn(3, size, device=device, dtype=dtype) for size in (128, 2))
    return (
        plain,
        ot.convert(nn.ModuleDict({"experts": copy.deepcopy(plain)}), filter=only_experts).experts,
        x,
        ids,
        weights,
    )


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_experts_decode_on_the_chosen_weights_alone(family):
    plain, ours, *inputs = experts_call(family, "cpu", torch.float32)
    with torch.no_grad():
        for parameter in ours.parameters():
            parameter[8:] = torch.nan
        torch.testing.assert_close(ours(*inputs), plain(*inputs), rtol=1e-4, atol=1e-4)
        with torch.autocast("cpu", torch.bfloat16), Largest() as largest:
            assert error(ours(*inputs), plain(*inputs)) < 0.03
        assert largest.elements <= ours.gate_up_proj[:6].numel()
        x, ids, weights = inputs
        absent = ours(x, ids.masked_fill(ids == 5, 16), weights)
        torch.testing.assert_close(absent, ours(x, ids, weights.masked_fill(ids == 5, 0)))


@pytest.mark.slow
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_no_kernel_quantises_or_copies_the_experts(family, monkeypatch):
    _, ours, x, ids, weights = experts_call(family, "cpu", torch.bfloat16)
    kernels = []
    launches.watch(monkeypatch, launches.pretend(monkeypatch, "hopper"), lambda each: kernels.append(each.kernel.name))
    with torch.no_grad(), Largest() as largest:
        ours(x.repeat(2, 1), ids.repeat(2, 1), weights.repeat(2, 1))
    assert largest.elements < ours.down_proj.numel()
    assert sum("gemm" in name for name in kernels) >= 2
    assert not any(word in name for name in kernels for word in ("quantize", "convert", "copy", "transpose"))


@pytest.mark.gpu
@pytest.mark.timeout(120)
@pytest.mark.parametrize("family", ["qwen3_moe", "gpt_oss"])
def test_experts_decode_on_a_gpu_with_no_wait(family):
    plain, ours, *inputs = experts_call(family, "cuda", torch.bfloat16)
    with torch.no_grad():
        want = plain(*inputs)
        ours(*inputs)
        torch.cuda.set_sync_debug_mode("error")
        try:
            got = ours(*inputs)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert error(got, want) < 0.02
