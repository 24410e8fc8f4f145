"""The options of TransformerEngine's recipes that no `octavo.Recipe` has."""

import pytest
import torch
import torch.nn.functional as F
from torch.testing import assert_close

import octavo.compat.transformer_engine.pytorch as te
import octavo.torch as ot
from octavo.compat.transformer_engine.common import recipe as recipes
from octavo.compat.transformer_engine.pytorch.custom_recipes import quantizer_factories as factories

GRID = torch.tensor([-6, -4, -3, -2, -1.5, -1, -0.5, 0, 0.5, 1, 1.5, 2, 3, 4, 6], dtype=torch.float64)
NEAREST = {"disable_rht": True, "disable_stochastic_rounding": True, "disable_2d_quantization": True}


def rounded(x, by_row=False, tops=(6,), bound=448, power=1):
    """NVFP4 along the last axis, in fp64."""
    blocks = x.double().unflatten(1, (-1, 16))
    outer = blocks.abs().amax((1, 2) if by_row else (0, 1, 2), keepdim=True) / (6 * bound)
    candidates = []
    for top in tops:
        inner = (blocks.abs().amax(2, keepdim=True) / top / outer).clamp(max=448)
        step = inner.to(torch.float8_e4m3fn).double() * outer
        candidates.append(GRID.to(x.device)[((blocks / step)[..., None] - GRID.to(x.device)).abs().argmin(3)] * step)
    first, last = ((each - blocks).abs().pow(power).sum(2, keepdim=True) for each in (candidates[0], candidates[-1]))
    return torch.where(last < first, candidates[-1], candidates[0]).flatten(1)


def run(recipe, device="cpu"):
    """Return x, the weight and dy; then y, dx and dw."""
    torch.manual_seed(0)
    layer = te.Linear(32, 16, bias=False, device=device)
    x = (torch.randn(48, 32, device=device) * 1.1 ** torch.arange(48, device=device)[:, None]).requires_grad_()
    with te.autocast(recipe=recipe):
        y = layer(x)
    dy = torch.randn_like(y)
    return (x.detach(), layer.weight.detach(), dy), (y, *torch.autograd.grad(y, (x, layer.weight), dy))


def assert_products(got, *pairs):
    for result, (a, b) in zip(got, pairs, strict=True):
        assert ((result - a.double() @ b.double().mT).abs() <= 1e-5 * (a.abs() @ b.abs().mT.to(a.dtype))).all()


@pytest.mark.parametrize(("bound", "error"), [(256, "MAE"), (448, "MSE")])
@pytest.mark.parametrize("by_row", [False, True])
def test_each_block_takes_the_better_of_two_scales(by_row, bound, error):
    x = torch.randn(32, 48) * torch.rand(32, 1)
    options = {"row_scaled_nvfp4": by_row, "nvfp4_e4m3_max": bound, "nvfp4_4over6_err_mode": error}
    quantizer = te.NVFP4Quantizer(nvfp4_use_4over6=True, **options)
    q, rule = quantizer(x), (by_row, (6, 4), bound, 1 + (error == "MSE"))
    assert_close(q.dequantize(), rounded(x, *rule).float())
    assert_close(q.columnwise.dequantize(), rounded(x.mT, *rule).mT.float())
    assert_close(quantizer(x[:5, :7]).dequantize(), rounded(F.pad(x[:5, :7], (0, 9)), *rule)[:, :7].float())
    assert not quantizer(x * 0).dequantize().any()
    x[3, 4] = torch.inf
    assert quantizer(x).dequantize()[3, 4].isnan()


def test_tiles_choose_as_one_and_lose_less():
    x = torch.rand(100, 70)
    tiles = {"with_2d_quantization": True, "nvfp4_e4m3_max": 256}
    plain, better = (te.NVFP4Quantizer(**tiles, nvfp4_use_4over6=on)(x) for on in (False, True))
    assert better.rowwise.scales.shape == (7, 5)
    assert (better - x).abs().sum() < (plain - x).abs().sum()


def test_a_layer_rounds_each_tensor_as_its_options_say(target):
    recipe = recipes.NVFP4BlockScaling(**NEAREST, row_scaled_activation=True, nvfp4_4over6="weights")
    (x, w, dy), got = run(recipe, target.device)
    rule = False, (6, 4), 256
    forward, backward = (rounded(x, True), rounded(w, *rule)), (rounded(dy), rounded(w.mT, *rule))
    assert_products(got, forward, backward, (rounded(dy.mT), rounded(x.mT, True)))


def test_a_factory_gives_the_same_options_and_a_transform_cancels():
    def factory(role):
        mixed = {"with_rht": True, "with_post_rht_amax": True, "row_scaled_nvfp4": role.tensor_type == "input"}
        return factories.nvfp4_factory(role) if role.tensor_type == "weight" else te.NVFP4Quantizer(**mixed)

    (x, _, dy), got = run(recipes.NVFP4BlockScaling(disable_stochastic_rounding=True, row_scaled_activation=True))
    assert_close(run(recipes.CustomRecipe(factory))[1], got, rtol=0, atol=0)
    assert (got[2] - dy.mT @ x).norm() < 0.2 * got[2].norm()


def test_a_dequantized_backward_multiplies_by_what_forward_did():
    (x, w, dy), got = run(recipes.Float8BlockScaling(backward_override="dequantized"))
    x, w = ot.quantize(x, "fp8_block").dequantize(), ot.quantize(w, "fp8_tile").dequantize()
    assert_products(got, (x, w), (dy, w.mT), (dy.mT, x.mT))
