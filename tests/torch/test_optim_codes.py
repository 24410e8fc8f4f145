"""`AdamW(state_bits=8)`."""

import copy
import io
import re

import pytest
import torch
from torch import nn

import octavo.torch as ot
from octavo.hopper import compiler
from octavo.hopper import optimizer as kernels
from octavo.torch.ops.multi_tensor import codes
from octavo.torch.optim.state import CODED
from tests.hopper import machine_code
from tests.support import BF16, FP16, FP32, Target, assert_same, launches, optimizers, reference_backend, views
from tests.support.graphs import capture, no_synchronisation
from tests.support.optimizers import give_gradients, make, snapshot

any_target = optimizers.any_target
CPU = Target("reference", "cpu")


def small(params, lr=0.01, **options):
    return ot.AdamW(params, lr, state_bits=8, **options)


def widened(optimizer):
    """Return an fp32 optimiser that has loaded this one's state, on the same parameters."""
    wide = ot.AdamW(optimizer.param_groups[0]["params"])
    wide.load_state_dict(optimizer.state_dict())
    return wide


def trained(params, steps=2, **options):
    optimizer = small(params, **options)
    for _ in range(steps):
        give_gradients(params), optimizer.step()
    return optimizer


def movement_error(lr, beta2, sizes, steps=1000):
    """Return, for each row of `sizes`, the error of its movement against fp32's, and the part of it that is a bias."""
    start = (0.02 * torch.randn(sizes.shape)).to(BF16)
    param, exact = nn.Parameter(start.clone()), nn.Parameter(start.float())
    ours, theirs = small([param], lr, betas=(0.9, beta2)), torch.optim.AdamW([exact], lr, (0.9, beta2))
    drift = 0.1 * torch.randn(sizes.shape)
    for _ in range(steps):
        param.grad = ((drift + torch.randn(sizes.shape)) * sizes).to(BF16)
        exact.grad = param.grad.float()
        ours.step(), theirs.step()
    error, moved = widened(ours).state[param]["master"] - exact.detach(), exact.detach() - start.float()
    return error.norm(dim=1) / moved.norm(dim=1), (error * moved).sum(1) / moved.square().sum(1)


@pytest.mark.slow
@pytest.mark.parametrize(("lr", "beta2", "limit"), [(1e-5, 0.999, 0.028), (3e-4, 0.95, 0.009)])
def test_a_thousand_steps_move_as_fp32_does(lr, beta2, limit):
    spread, usual = (0.5 * torch.randn(2048)).exp(), torch.tensor([1e-3, 1e-6, 1e4])
    # The last row has sixteen decades within each block.
    sizes = torch.cat([usual[:, None] * spread, 10 ** (16 * torch.rand(1, 2048) - 12)])
    errors, biases = movement_error(lr, beta2, sizes)
    assert (errors[:3] < limit).all() and (biases[:3].abs() < 0.005).all(), (errors, biases)
    assert errors[3] < 0.16 and biases[3].abs() < 0.06


@pytest.mark.parametrize("size", [1e-12, 1e4])
def test_the_moments_are_as_good_at_any_size(size):
    (param,) = make(CPU, 1024)
    ours, wide = small([param], 0, eps=1e-16), ot.AdamW([param], 0, eps=1e-16)
    for _ in range(20):
        param.grad = CPU.randn(1024, scale=size)
        ours.step(), wide.step()
    for key in ("exp_avg", "exp_avg_sq"):
        got, wanted = (each.state[param][key].double() for each in (widened(ours), wide))
        assert (got - wanted).norm() < 0.02 * wanted.norm()


@pytest.mark.parametrize(
    ("dtype", "grad_dtype"),
    [(BF16, BF16), (BF16, FP32), *[pytest.param(each, each, marks=pytest.mark.slow) for each in (FP16, FP32)]],
)
def test_the_kernels_follow_the_reference(any_target, dirty, dtype, grad_dtype):
    starts = [any_target.randn(*shape, dtype=dtype) for shape in ((8192 + 37,), (0, 16), (3, 48), (1,))]
    params = [nn.Parameter(x) for x in (*starts, *views(any_target.randn(5, 7, dtype=dtype)))]
    options = {"weight_decay": 0.1, "maximize": dtype != BF16, "decoupled_weight_decay": grad_dtype == BF16}
    ours, scale = small(params, **options), torch.tensor(3.0, device=any_target.device)
    for step in range(3):
        plain = copy.deepcopy(ours)
        for param, twin in zip(params, plain.param_groups[0]["params"], strict=True):
            sizes = 10 ** (torch.rand(param.shape) * (16 if step == 2 else 1) - (12 if step == 2 else 0))
            param.main_grad = twin.main_grad = (torch.randn(param.shape) * sizes).to(any_target.device, grad_dtype)
        ours.step(grad_scale=scale)
        with reference_backend():
            plain.step(grad_scale=scale)
        # The last bit of a root may move a value to the next code.
        for key in ours.state[params[0]]:
            got, wanted = (torch.cat([entry[key].flatten() for entry in each.state.values()]) for each in (ours, plain))
            assert key == "master" or (got != wanted).float().mean() < 0.01, key
        for got, wanted in zip(*(widened(each).state.values() for each in (ours, plain)), strict=True):
            torch.testing.assert_close(got.get("master"), wanted.get("master"), rtol=2**-15, atol=1e-7)
            torch.testing.assert_close(got["exp_avg_sq"], wanted["exp_avg_sq"], rtol=0.51, atol=0)
            assert ((got["exp_avg"] - wanted["exp_avg"]).abs() <= 0.1 * wanted["exp_avg_sq"].sqrt()).all()
        torch.testing.assert_close(params, plain.param_groups[0]["params"])


def test_a_long_tensor_is_stepped_in_pieces_with_the_same_bits(monkeypatch):
    def run():
        torch.manual_seed(0)
        optimizer = trained(make(CPU, 100))
        optimizer.load_state_dict(widened(optimizer).state_dict())
        return snapshot(optimizer)

    whole = run()
    monkeypatch.setattr(codes, "_PIECE", 32)
    assert_same(run(), whole)


def test_a_layout_changes_no_bit(any_target):
    x = any_target.randn(6, 16)
    params = [nn.Parameter(each) for each in (*views(x), x)]
    optimizer = small(params)
    for _ in range(2):
        given = any_target.randn(6, 16)
        for param, grad in zip(params, [given, *views(given)], strict=True):
            param.grad = grad
        optimizer.step()
    assert_same([(p.detach(), optimizer.state[p]) for p in params], [(x, optimizer.state[params[-1]])] * 4)


@pytest.mark.parametrize("shape", [(64, 64), (1000,), (40, 3, 3, 3)])
def test_the_state_takes_at_most_3_3_bytes(shape):
    (state,) = trained(params := [nn.Parameter(CPU.randn(*shape))], 1).state.values()
    assert sum(x.untyped_storage().nbytes() for x in state.values()) <= 3.3 * params[0].numel()


def test_a_write_to_a_parameter_holds(any_target):
    optimizer = trained(params := make(any_target, 64))
    written = torch.tensor([0.0, -0.0, 1.0, -0.5] * 16, dtype=BF16)
    params[0].data.copy_(written)
    optimizer.param_groups[0]["lr"] = 0.0
    optimizer.step()
    assert optimizer.state[params[0]]["remainder"].any()
    assert_same(params[0].detach(), written)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_a_bad_gradient_shows_and_stays_in_its_block(any_target, bad):
    optimizer = trained(params := make(any_target, 48), 1)
    params[0].grad[20] = bad
    optimizer.step()
    assert (~params[0].isfinite()).nonzero().tolist() == [[20]]
    give_gradients(params), optimizer.step()
    assert not params[0][20].isfinite() and params[0][:16].isfinite().all() and params[0][32:].isfinite().all()


def test_a_skipped_step_changes_nothing(any_target):
    optimizer = trained(make(any_target, 40))
    before = snapshot(optimizer)
    optimizer.step(found_inf=torch.ones((), device=any_target.device))
    assert_same(snapshot(optimizer), before)


def assorted(target):
    return [
        *make(target, 37, 0),
        nn.Parameter(target.randn(3, 32)),
        *make(target, 5, dtype=FP16),
        *make(target, 5, dtype=FP32),
    ]


def test_a_checkpoint_continues_with_the_same_bits(reference_target):
    optimizer = trained(params := assorted(reference_target))
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    fresh = trained(twins := assorted(reference_target), 1, lr=1)
    held = dict(fresh.state[twins[0]])
    for twin, param in zip(twins, params, strict=True):
        twin.data.copy_(param)
    fresh.load_state_dict(torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True))
    give_gradients(params, twins), optimizer.step(), fresh.step()
    assert_same(snapshot(fresh), snapshot(optimizer))
    assert all(fresh.state[twins[0]][key] is value for key, value in held.items())


def test_checkpoints_go_both_ways(reference_target):
    wide = ot.AdamW(params := assorted(reference_target), 0.01)
    for _ in range(5):
        give_gradients(params), wide.step()
    narrow = small(params, 1)
    narrow.load_state_dict(wide.state_dict())
    again = widened(narrow)
    assert (narrow.param_groups[0]["state_bits"], narrow.param_groups[0]["lr"]) == (8, 0.01)
    assert again.state_dict()["param_groups"] == wide.state_dict()["param_groups"]
    for param in params:
        got, wanted = again.state[param], wide.state[param]
        assert got.keys() == wanted.keys() and got["step"] == 5 and "exp_avg" not in narrow.state[param]
        torch.testing.assert_close(got.get("master"), wanted.get("master"), rtol=2**-15, atol=0)
        torch.testing.assert_close(got["exp_avg_sq"], wanted["exp_avg_sq"], rtol=2**-5, atol=0)
        assert ((got["exp_avg"] - wanted["exp_avg"]).abs() <= 0.04 * wanted["exp_avg_sq"].sqrt()).all()


def test_every_remainder_survives_the_fp32_form():
    params = torch.tensor([[1.0], [1 + 2**-7], [-3.0]], dtype=BF16).expand(3, 256)
    remainders = torch.arange(-128, 128).to(torch.int8).expand(3, 256)
    masters = codes.master_of(params, remainders)
    assert_same((masters.to(BF16), codes.remainder_of(masters)), (params, remainders))


def stored():
    """Version 1, as the manual describes it. These numbers must load for ever."""
    scales = 0x3F80 << 16 | 20 << 11 | 0x3C4
    state = {
        "step": torch.tensor(3.0),
        "remainder": torch.tensor([[64, -64] * 8], dtype=torch.int8),
        "exp_avg_codes": torch.tensor([[-100, 2] * 8], dtype=torch.int8),
        "exp_avg_sq_codes": torch.tensor([[0, 33] * 8], dtype=torch.uint8),
        "scales_v1": torch.tensor([[scales]], dtype=torch.int32),
    }
    group = {"lr": 0.5, "betas": (0.5, 0.75), "eps": 0.5, "weight_decay": 0.0, "maximize": False, "params": [0]}
    return {"state": {0: state}, "param_groups": [group | {"decoupled_weight_decay": True, "state_bits": 8}]}


def test_the_stored_format():
    optimizer = small([param := nn.Parameter(torch.full((1, 16), 1.5, dtype=BF16))])
    optimizer.load_state_dict(stored())
    assert_same(optimizer.state_dict(), stored())
    state = {key: value.flatten()[:2].tolist() for key, value in widened(optimizer).state[param].items()}
    unit = 1.5 * 2**-7
    assert (state["master"], state["exp_avg_sq"]) == ([1.5 + 2**-9, 1.5 - 2**-9], [1, 18])
    assert state["exp_avg"] == pytest.approx([-100 * unit, 2 * unit * 18**0.5])


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda state: state.update(scales_v2=state.pop("scales_v1")), "needs a newer Octavo"),
        (lambda state: state.update(exp_avg_codes=state["exp_avg_codes"].bfloat16()), "must be torch.int8"),
        (lambda state: state.update(scales_v1=state["scales_v1"][0]), r"must have shape \[1, 1\]"),
        (lambda state: state.pop("scales_v1"), r"without \['scales_v1'\]"),
        (lambda state: state.update(exp_avg=torch.zeros(1, 16)), "keys among"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(change, message):
    optimizer, saved = trained([nn.Parameter(CPU.randn(1, 16))]), stored()
    before = snapshot(optimizer)
    change(saved["state"][0])
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_same(snapshot(optimizer), before)


def test_each_group_has_its_own_form_and_keeps_it():
    first, second = params = make(CPU, 4, 4)
    optimizer = small([{"params": first}, {"params": second, "state_bits": 32}])
    give_gradients(params), optimizer.step()
    optimizer.load_state_dict(optimizer.state_dict())
    assert optimizer.state[first].keys() == {"remainder", "step", *CODED} and "exp_avg" in optimizer.state[second]
    optimizer.param_groups[1]["state_bits"] = 8
    with pytest.raises(ValueError, match="state_bits must not change"):
        optimizer.step()
    with pytest.raises(ValueError, match="state_bits must be 8 or 32"):
        ot.AdamW(params, state_bits=16)


def test_a_compiled_step(hopper_target, fresh_compiler):
    params = make(hopper_target, 5, 3)
    twins = copy.deepcopy(params)
    ours, plain = small(params, max_grad_norm=1.0), small(twins, max_grad_norm=1.0)
    compiled = torch.compile(lambda: ours.step(), fullgraph=True, backend="aot_eager")
    for _ in range(2):
        give_gradients(params, twins), compiled(), plain.step()
    assert_same((snapshot(ours), ours.grad_norm), (snapshot(plain), plain.grad_norm))
    params[0].grad[0] = torch.nan
    compiled(), compiled()
    assert ours.skipped_steps == 2


def test_the_kernel_leaves_time_for_its_memory(tmp_path):
    """At 3 TB/s, an H100 can issue about 120 instructions while an element's 12.5 bytes move."""
    pytest.importorskip("cuda.bindings.nvrtc")
    code = [
        x.text
        for x in machine_code.instructions(compiler.build(kernels.kernel("bf16", "bf16", "CODED")).cubin, tmp_path)
    ]
    first = next(index for index, text in enumerate(code) if "LDG.E.128" in text)
    loop = code[first : next(index for index, text in enumerate(code) if index > first and "BRA" in text)]
    moves = sorted(re.findall(r"(?:LDG|STG)\S*", " ".join(loop)))
    assert moves == ["LDG.E", *["LDG.E.128"] * 7, "STG.E", *["STG.E.128"] * 5]
    assert len(loop) <= 60 * codes.BLOCK


@pytest.mark.slow
def test_tritons_kernel_compiles_for_other_gpus_with_whole_vectors(monkeypatch):
    target, found = launches.pretend(monkeypatch, "triton"), []
    from triton.backends.compiler import GPUTarget

    from octavo.torch.triton import launcher

    monkeypatch.setattr(launcher, "launch", lambda kernel, _, __, *arguments: found.append((kernel, arguments)))
    trained(make(target, 16), 1)
    ptx = launcher.build(*found[-1], GPUTarget("cuda", 80, 32)).asm["ptx"]
    assert "ld.global.v4.b32" in ptx and "st.global.v4.b32" in ptx


@pytest.mark.gpu
@pytest.mark.timeout(120)
def test_a_captured_step_has_fresh_noise_and_clips(gpu_target):
    params = make(gpu_target, 100_000, 3)
    twins = copy.deepcopy(params)
    ours, plain = small(params, max_grad_norm=1.0), small(twins, max_grad_norm=1.0)
    give_gradients(params, twins), plain.step()
    graph, _ = capture(ours.step)
    for factor in (1, 1e30, 1e-6):
        twins[0].grad.copy_(params[0].grad.normal_().mul_(factor))
        graph.replay(), plain.step()
        assert_same((snapshot(ours), ours.grad_norm), (snapshot(plain), plain.grad_norm))
    assert ours.skipped_steps == 1


@pytest.mark.gpu
@pytest.mark.timeout(120)
def test_a_step_does_not_wait_for_the_device(gpu_target):
    optimizer = trained(make(gpu_target, 100, 3), max_grad_norm=1.0)
    with no_synchronisation():
        optimizer.step()
    assert optimizer.grad_norm > 0


@pytest.mark.gpu
@pytest.mark.timeout(120)
def test_a_parameter_of_more_than_2_to_the_31_elements():
    param = nn.Parameter(torch.ones(2**31 + 4099, device="cuda", dtype=BF16))
    param.grad = torch.ones_like(param)
    optimizer = small([param], 0.25, weight_decay=0, eps=0, max_grad_norm=1.0)
    optimizer.step(), optimizer.step()
    assert (param - 0.5).abs().max() < 0.01 and optimizer.grad_norm.item() == pytest.approx(param.numel() ** 0.5)


@pytest.mark.parametrize(("before", "after"), [(BF16, FP16), (FP16, BF16), (FP16, FP32)])
def test_a_parameter_that_is_cast_keeps_no_old_master_and_its_checkpoint_loads(before, after):
    layer = nn.Linear(16, 4, bias=False, dtype=before)
    optimizer = trained([layer.weight])
    give_gradients([layer.to(after).weight]), optimizer.step()
    assert (
        optimizer.state[layer.weight].keys() == trained([copy.deepcopy(layer).weight]).state_dict()["state"][0].keys()
    )
    (resumed := small([layer.weight])).load_state_dict(optimizer.state_dict())
    assert_same(resumed.state_dict()["state"], optimizer.state_dict()["state"])
