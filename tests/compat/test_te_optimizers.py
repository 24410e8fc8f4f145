import copy

import pytest
import torch
from torch.testing import assert_close

import octavo.compat.transformer_engine.pytorch as te
from octavo.compat import transformer_engine_torch as tex
from octavo.compat.transformer_engine.pytorch import optimizers
from octavo.compat.transformer_engine.pytorch.optimizers import FusedAdam, FusedSGD, multi_tensor_applier, steps

ADAM = {"lr": 0.01, "weight_decay": 0.1, "betas": (0.8, 0.9)}
BF16 = torch.bfloat16


@pytest.fixture(params=["cpu", pytest.param("cuda", marks=[pytest.mark.gpu, pytest.mark.timeout(120)])])
def device(request):
    return request.param


def twins(device, dtype=torch.float32):
    params = [torch.randn(shape, device=device, dtype=dtype, requires_grad=True) for shape in ((5, 3), (7,))]
    return params, [param.detach().double().requires_grad_() for param in params]


def train(ours, theirs, count=3, name="grad"):
    for _ in range(count):
        for param, twin in zip(*(each.param_groups[0]["params"] for each in (ours, theirs)), strict=True):
            twin.grad = torch.randn_like(param).double()
            setattr(param, name, twin.grad.to(param.dtype if name == "grad" else torch.float32))
        ours.step(), theirs.step()
        for optimizer in (ours, theirs):
            optimizer.param_groups[0]["lr"] *= 0.9


@pytest.mark.parametrize(
    ("ours", "theirs", "options"),
    [
        (FusedAdam, torch.optim.AdamW, ADAM),
        (lambda *a, **k: FusedAdam(*a, adam_w_mode=False, capturable=True, **k), torch.optim.Adam, ADAM),
        (FusedSGD, torch.optim.SGD, {"lr": 0.1, "momentum": 0.9, "dampening": 0.3, "weight_decay": 0.1}),
        (FusedSGD, torch.optim.SGD, {"lr": 0.1}),
    ],
)
def test_steps_are_pytorchs_and_go_on_from_its_checkpoint(device, ours, theirs, options):
    params, exact = twins(device)
    first, reference = ours(params, **options), theirs(exact, **options)
    train(first, reference)
    second = ours(params, **options)
    second.load_state_dict(reference.state_dict())
    train(second, reference)
    assert_close(params, exact, check_dtype=False)


@pytest.mark.parametrize("remainders", [False, True])
def test_masters_survive_a_checkpoint_and_a_copy(device, remainders, monkeypatch):
    monkeypatch.setattr(steps, "_WIDENED", 10)
    params, exact = twins(device, BF16)
    options = ADAM | {"master_weights": True, "store_param_remainders": remainders, "use_decoupled_grad": True}
    first, second = FusedAdam(params, **options), FusedAdam(params, **options)
    reference = torch.optim.AdamW(exact, **ADAM)
    train(first, reference, name="decoupled_grad")
    second.load_state_dict(first.state_dict())
    second = copy.deepcopy(second)
    train(second, reference, name="decoupled_grad")
    assert second.param_groups[0]["step"] == 6
    for param, twin in zip(second.param_groups[0]["params"], exact, strict=True):
        assert second.state[param].keys() == {"exp_avg", "exp_avg_sq", "master_param"}
        master = second.get_unscaled_state(param, "master_param")
        master = ((param.view(torch.int16).int() << 16) + master).view(torch.float32) if remainders else master
        assert_close(master, twin.float())
        assert_close(param, twin.to(BF16), rtol=2**-7, atol=0)
    second.zero_grad()
    assert param.decoupled_grad is None


def test_narrow_moments_and_no_bias_correction(device):
    param = torch.zeros(4, device=device, requires_grad=True)
    optimizer = FusedAdam([param], 1, (0.5, 0.75), 0, bias_correction=False, exp_avg_dtype=BF16, exp_avg_sq_dtype=BF16)
    for _ in range(2):
        param.grad = torch.ones_like(param)
        optimizer.step()
    assert_close(param, torch.full_like(param, -1 - 0.75 / 0.4375**0.5))
    assert_close(optimizer.state[param]["exp_avg"], torch.full_like(param, 0.75, dtype=BF16))


@pytest.mark.parametrize("capturable", [False, True])
def test_a_gradscaler_skips_a_step_and_leaves_gradients_unscaled(device, capturable):
    param, scaler = torch.ones(3, device=device, requires_grad=True), torch.amp.GradScaler(device)
    optimizer = FusedAdam([param], lr=0.5, capturable=capturable)
    for slope in (torch.inf, 3.0):
        optimizer.zero_grad()
        scaler.scale(slope * param.sum()).backward()
        scaler.step(optimizer), scaler.update()
    assert_close((param, param.grad), (torch.full_like(param, 0.5), torch.full_like(param, 3)))
    assert optimizer.param_groups[0]["step"] == 1


def test_a_state_that_does_not_fit_changes_nothing():
    (param, other), _ = twins("cpu")
    optimizer, source = FusedAdam([param]), FusedAdam([other], lr=5)
    source.step()
    with pytest.raises(ValueError, match=r"shape \[5, 3\]"):
        optimizer.load_state_dict(source.state_dict())
    assert not optimizer.state
    assert optimizer.param_groups[0]["lr"] == 1e-3


def test_the_multi_tensor_ops(device):
    flag, buffer = torch.zeros(1, dtype=torch.int32, device=device), torch.tensor([3.0, 4, 12], device=device)
    total, each = multi_tensor_applier(optimizers.multi_tensor_l2norm, flag, [buffer.split(2)], True)
    assert_close((total.tolist(), each.tolist()), ([13.0], [5.0, 12.0]))
    total, each = multi_tensor_applier(optimizers.multi_tensor_unscale_l2norm, flag, [[buffer]], buffer[:1], False)
    assert_close((total.tolist(), each.tolist()), ([39.0], []))
    multi_tensor_applier(optimizers.multi_tensor_scale, flag, [buffer.split(2), buffer.split(2)], 2)
    assert (buffer.tolist(), flag.item()) == ([6, 8, 24], 0)
    param, first, second = (torch.zeros_like(buffer) for _ in range(3))
    lists = [[buffer], [param], [first], [second]]
    multi_tensor_applier(optimizers.multi_tensor_adam, flag, lists, 0.1, 0.5, 0.9, 0, 1, 1, 1, 0)
    assert_close((param, first), (torch.full_like(param, -0.1), buffer / 2))
    multi_tensor_applier(optimizers.multi_tensor_scale, flag, [[buffer / 0], [param]], 1.0)
    assert flag.item() == 1


def test_a_quantised_parameter_follows_its_master(device):
    quantizer = te.MXFP8Quantizer(te.DType.kFloat8E4M3)
    param = torch.nn.Parameter(quantizer(torch.randn(8, 32, device=device, dtype=BF16)))
    exact = param.detach().float().double().requires_grad_()
    optimizer = FusedAdam([param], master_weights=True, store_param_remainders=True, **ADAM)
    train(optimizer, torch.optim.AdamW([exact], **ADAM))
    master = optimizer.state[param]["master_param"]
    assert_close(master, exact.float())
    assert torch.equal(param.float(), quantizer(master).float())
    with pytest.raises(ValueError, match="master_weights=True"):
        FusedAdam([param]).step()


@pytest.mark.parametrize(
    ("option", "dtype", "error"),
    [
        ("master_weight_dtype", torch.half, 3e-3),
        ("exp_avg_sq_dtype", torch.half, 2e-5),
        ("exp_avg_dtype", torch.uint8, 2e-3),
    ],
)
def test_scaled_state_follows_fp64_through_a_checkpoint(device, option, dtype, error):
    params, exact = twins(device)
    first, second = (FusedAdam(params, master_weights=True, **{option: dtype}, **ADAM) for _ in range(2))
    reference = torch.optim.AdamW(exact, **ADAM)
    train(first, reference)
    assert {type(value) for value in first.state_dict()["state"][0].values()} == {torch.Tensor}
    second.load_state_dict(first.state_dict())
    train(second, reference)
    assert_close(params, exact, rtol=0, atol=error, check_dtype=False)
    sizes = [getattr(value, "elements", value).itemsize for value in second.state[params[0]].values()]
    assert sum(sizes) == 8 + dtype.itemsize


def test_a_second_moment_below_fp8s_range_makes_no_huge_step():
    param = torch.zeros(2, requires_grad=True)
    optimizer = FusedAdam([param], lr=1, exp_avg_sq_dtype=torch.uint8)
    for grad in ([1, 1e-4], [1.0, 0]):
        param.grad = torch.tensor(grad)
        optimizer.step()
    assert param.abs().max() < 2.01


def test_scales_from_lists_of_amaxes(device):
    amax = torch.tensor([0, 1e-3, 3, 448], device=device)
    factor, scale, bytes = torch.empty_like(amax), torch.empty_like(amax), torch.empty_like(amax, dtype=torch.uint8)
    for pow2, least, wanted in ((False, 0.5, [896, 896, 448 / 3, 1]), (True, 0, [1, 2.0**18, 128, 1])):
        tex.multi_tensor_compute_scale_and_scale_inv(0, None, [[amax], [factor], [scale]], 448.0, pow2, least)
        assert_close((factor.tolist(), (1 / scale).tolist()), ([*map(float, wanted)],) * 2, rtol=1e-6, atol=0)
    tex.multi_tensor_compute_scale_inv_e8m0(0, None, [[amax], [bytes]])
    assert bytes.tolist() == [0, 127 - 18, 127 - 7, 127]
