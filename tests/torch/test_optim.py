import copy
import io
import warnings

import numpy as np
import pytest
import torch
from torch import nn

import octavo.torch as ot
from octavo.torch.optim import SGD, AdamW
from tests.support import BF16, FP16, FP32, Target, assert_same, optimizers
from tests.support.graphs import capture
from tests.support.optimizers import give_gradients, make, snapshot

any_target = optimizers.any_target
CPU = Target("reference", "cpu")
PEERS = {AdamW: torch.optim.AdamW, SGD: torch.optim.SGD}
both = pytest.mark.parametrize(("kind", "options"), [(AdamW, {}), (SGD, {"momentum": 0.9, "dampening": 0.5})])


@pytest.mark.parametrize(
    ("kind", "options"),
    [
        (AdamW, {"weight_decay": 0.1}),
        (
            AdamW,
            {"betas": (0.0, 0.5), "eps": 0.1, "weight_decay": 0.1, "decoupled_weight_decay": False, "maximize": True},
        ),
        (SGD, {"weight_decay": 0.1}),
        (SGD, {"momentum": 0.9, "dampening": 0.3, "maximize": True}),
        (SGD, {"momentum": 0.9, "nesterov": True}),
    ],
)
def test_steps_follow_pytorchs_in_fp64(any_target, dirty, kind, options):
    params = make(any_target, 4099, 0, 3)
    if options == {"weight_decay": 0.1}:
        params += [*make(any_target, 5, dtype=FP32), *make(any_target, 5, dtype=FP16)]
        params += [
            nn.Parameter(x) for x in (any_target.randn(4, 3).mT, any_target.randn(9)[1:], any_target.randn(1)[0])
        ]
    exact = [nn.Parameter(p.detach().cpu().double()) for p in params]
    peer = torch.optim.Adam if "decoupled_weight_decay" in options else PEERS[kind]
    ours, theirs = kind(params, 0.05, **options), peer(exact, 0.05, **options)
    for index in range(3):
        give_gradients(params, exact)
        if index == 0:
            params[2].grad = exact[2].grad = None
        ours.step(), theirs.step()
    for param, wanted in zip(params, exact, strict=True):
        master = param.detach() if param.dtype == FP32 else ours.state[param]["master"]
        torch.testing.assert_close(master.cpu(), wanted.detach().float(), rtol=1e-6, atol=1e-6)
        assert_same(param.detach(), master.to(param.dtype))


def test_the_master_keeps_small_steps_and_yields_to_a_write(any_target):
    param = nn.Parameter(torch.ones(2, dtype=BF16, device=any_target.device))
    param.grad = torch.ones_like(param)
    optimizer = SGD([param], 2**-10)
    optimizer.step(), optimizer.step()
    param.data[1] = 0.5
    optimizer.step(), optimizer.step()
    assert param.tolist() == [1 - 2**-8, 0.5 - 2**-9]


@both
def test_a_tensor_lr_a_gradient_scale_and_a_skipped_step(any_target, kind, options):
    params = make(any_target, 6)
    twins, scalar = copy.deepcopy(params), lambda value: torch.tensor(value, device=any_target.device)
    ours, plain = kind(params, scalar(0.25), **options), kind(twins, 0.25, **options)
    for _ in range(2):
        params[0].grad = torch.full_like(params[0], torch.inf)
        ours.step(found_inf=scalar([1.0]))
        give_gradients(params, twins)
        params[0].grad *= 64
        ours.step(grad_scale=scalar(64.0), found_inf=scalar(0.0)), plain.step()
        assert_same(snapshot(ours), snapshot(plain))


def test_grad_scaler(reference_target):
    (param,) = make(reference_target, 4, dtype=FP16)
    start, optimizer = param.detach().clone(), SGD([param], 0.5, 0.9)
    scaler = torch.amp.GradScaler(reference_target.device, init_scale=2.0**16)
    for expected in (start, start - 0.5):
        optimizer.zero_grad()
        scaler.scale(param.float().sum()).backward()
        scaler.step(optimizer), scaler.update()
        assert_same(param.detach(), expected)
    param.main_grad = torch.zeros_like(param)
    with pytest.raises(ValueError, match="cannot see main_grad"):
        scaler.step(optimizer)


def test_gradients_may_be_unscaled_and_clipped_first():
    """As Lightning does, if the optimiser does not claim to unscale them itself."""
    (param,) = make(CPU, 4, dtype=FP32)
    start, optimizer, scaler = param.detach().clone(), SGD([param], 1), torch.amp.GradScaler("cpu")
    assert not getattr(optimizer, "_step_supports_amp_scaling", False)
    scaler.scale(param.sum()).backward()
    scaler.unscale_(optimizer)
    nn.utils.clip_grad_norm_(param, 1)
    scaler.step(optimizer)
    torch.testing.assert_close(param.detach(), start - 0.5)


@pytest.mark.slow
@pytest.mark.timeout(120)
def test_lightning_clips_under_mixed_precision(tmp_path):
    lightning = pytest.importorskip("lightning")

    class Model(lightning.LightningModule):
        def __init__(self):
            super().__init__()
            self.layer = ot.Linear(4, 4, bias=False)

        def training_step(self, batch, _):
            return self.layer(batch).sum()

        def configure_optimizers(self):
            return AdamW(self.parameters(), 1, eps=0.25, weight_decay=0, fused=True)

    def fit(model):
        quiet = dict.fromkeys(("logger", "enable_checkpointing", "enable_progress_bar", "enable_model_summary"), False)
        options = {"precision": "bf16-mixed", "gradient_clip_val": 1, "max_steps": 1, "default_root_dir": tmp_path}
        with warnings.catch_warnings(action="ignore"):
            lightning.Trainer(accelerator="cpu", **options, **quiet).fit(
                model, torch.utils.data.DataLoader(torch.ones(1, 4))
            )

    model = Model()
    start = model.layer.weight.detach().clone()
    fit(model)
    # Each of 16 gradients is clipped to a quarter, which is also eps.
    torch.testing.assert_close(model.layer.weight.detach(), start - 0.5)
    model.layer.main_grad, model.layer.weight.main_grad = True, torch.zeros(4, 4)
    with pytest.raises(ValueError, match="Lightning's gradient clipping"):
        fit(model)


@both
def test_pytorchs_choices_of_implementation_change_nothing(kind, options):
    params = make(CPU, 4)
    twins = copy.deepcopy(params)
    pair = kind(params, **options), kind(twins, fused=True, foreach=False, differentiable=False, **options)
    give_gradients(params, twins)
    for optimizer in pair:
        optimizer.step()
    assert_same(*map(snapshot, pair))
    with pytest.raises(ValueError, match="differentiable must be False"):
        kind(params, differentiable=True)
    with pytest.raises(TypeError, match="fuse"):
        kind(params, fuse=True)


def test_main_grad_is_taken_and_cleared_and_cached_weights_sees_the_step(any_target):
    layer = ot.Linear(8, 4, device=any_target.device, dtype=BF16)
    for param in layer.parameters():
        param.main_grad = any_target.randn(*param.shape, dtype=FP32)
    layer.bias.grad = torch.ones_like(layer.bias)
    expected = [layer.weight - layer.weight.main_grad, layer.bias - (layer.bias.main_grad + 1)]
    optimizer = SGD(layer.parameters(), 1)
    with ot.cached_weights(layer):
        optimizer.step()
        x = any_target.randn(2, 8)
        assert_same(layer(x), ot.linear(x, layer.weight, layer.bias))
    assert_same([state["master"] for state in optimizer.state.values()], expected)
    optimizer.zero_grad()
    assert not layer.weight.main_grad.any() and layer.bias.grad is None


@both
def test_a_checkpoint_continues_with_the_same_bits(reference_target, kind, options):
    params = [*make(reference_target, 7), *make(reference_target, 3, dtype=FP32)]
    optimizer = kind(params, 0.01, **options)
    for _ in range(2):
        give_gradients(params), optimizer.step()
    torch.save(optimizer.state_dict(), file := io.BytesIO())
    twins, lr = copy.deepcopy(params), torch.tensor(1.0, device=reference_target.device)
    fresh, saved = kind(twins, lr), torch.load(io.BytesIO(file.getvalue()), "cpu", weights_only=True)
    fresh.load_state_dict(saved)
    master = fresh.state[twins[0]]["master"]
    fresh.load_state_dict(saved)
    assert fresh.state[twins[0]]["master"] is master and fresh.param_groups[0]["lr"] is lr
    assert_same(snapshot(fresh), snapshot(optimizer))
    clone = copy.deepcopy(optimizer)
    give_gradients(params, twins, clone.param_groups[0]["params"])
    optimizer.step(), fresh.step(), clone.step()
    assert_same([snapshot(fresh), snapshot(clone)], [snapshot(optimizer)] * 2)
    assert saved["state"][0]["step"] == 2


@both
@pytest.mark.parametrize("steps", [0, 1])
def test_state_that_a_checkpoint_lacks_starts_afresh_in_the_tensors_that_a_graph_holds(kind, options, steps):
    used, fresh, theirs = (make(CPU, 7) for _ in range(3))
    ours, plain, peer = kind(used, 0.1, **options), kind(fresh), PEERS[kind](theirs, 0.1, **options)
    for _ in range(steps):
        give_gradients(theirs), peer.step()
    give_gradients(used), ours.step()
    held = dict(ours.state[used[0]])
    fresh[0].data.copy_(used[0])
    ours.load_state_dict(peer.state_dict()), plain.load_state_dict(peer.state_dict())
    give_gradients(used, fresh), ours.step(), plain.step()
    assert_same(held, plain.state[fresh[0]])


def test_groups_that_share_a_tensor_lr_load_their_own_rates():
    groups, lr = [{"params": param} for param in make(CPU, 1, 1, 1)], torch.tensor(1.0)
    saved = SGD([group | {"lr": rate} for group, rate in zip(groups, (0.5, 0.25, 0.5), strict=True)]).state_dict()
    optimizer = SGD(groups, lr)
    optimizer.load_state_dict(saved)
    first, second, third = (group["lr"] for group in optimizer.param_groups)
    assert first is third is lr and (lr.item(), second.item()) == (0.5, 0.25)


@pytest.mark.parametrize(
    ("kind", "moments", "group"),
    [
        (AdamW, ["exp_avg", "exp_avg_sq"], {"betas": (0.5, 0.75), "eps": 0.5, "decoupled_weight_decay": True}),
        (SGD, ["momentum_buffer"], {"momentum": 0.5, "dampening": 0.25, "nesterov": False}),
    ],
)
def test_the_stored_format(kind, moments, group):
    state = {"step": torch.tensor(3.0)} | {key: torch.tensor([1 + 2**-20]) for key in ("master", *moments)}
    stored = {
        "state": {0: state},
        "param_groups": [{"lr": 0.5, "weight_decay": 0.0, "maximize": False, "params": [0], **group}],
    }
    optimizer = kind([param := nn.Parameter(torch.ones(1, dtype=BF16))])
    optimizer.load_state_dict(stored)
    assert_same(optimizer.state_dict(), stored)
    param.grad = torch.ones_like(param)
    optimizer.step()
    assert optimizer.state[param].keys() == state.keys() and optimizer.state[param]["step"] == 4


@both
def test_pytorchs_checkpoints_load(reference_target, kind, options):
    params = make(reference_target, 7, dtype=FP32)
    theirs = PEERS[kind](params, 0.01, **options)
    give_gradients(params), theirs.step()
    ours = kind(twins := copy.deepcopy(params))
    ours.load_state_dict(theirs.state_dict())
    give_gradients(params, twins), theirs.step(), ours.step()
    torch.testing.assert_close(twins, params)


@pytest.mark.parametrize(("kind", "options"), [(AdamW, {}), (SGD, {"momentum": 0.9}), (SGD, {})])
def test_a_users_own_step_in_a_group_is_loaded(kind, options):
    params = make(CPU, 5)
    first, second = kind(params, **options), kind(params, **options)
    give_gradients(params), first.step()
    first.param_groups[0]["step"] = 7
    second.load_state_dict(first.state_dict())
    assert second.param_groups[0]["step"] == 7 and second.state[params[0]].get("step", 1) == 1


@pytest.mark.parametrize("bits", [32, 8])
@pytest.mark.parametrize("master", [None, "fp32", "remainder"])
@pytest.mark.parametrize("step", [3, torch.tensor([3], dtype=torch.int32)])
def test_the_checkpoints_of_fused_adam_load(step, master, bits):
    """Apex's and TransformerEngine's. The second may keep of a master only the 16 bits that its parameter lacks."""
    exact = torch.tensor([1 + 2**-10, 1 - 2**-10])
    state = {"exp_avg": torch.tensor([0.5, -0.5]), "exp_avg_sq": torch.tensor([1.0, 4.0])}
    masters = {"fp32": exact, "remainder": exact.view(torch.int32).short()}
    group = {"lr": 0.1, "bias_correction": True, "betas": (0.9, 0.95), "eps": 1e-8, "weight_decay": 0.0, "params": [0]}
    saved = {"state": {0: state | {"master_param": masters.get(master)}}, "param_groups": [group | {"step": step}]}
    param, twin = nn.Parameter(exact.to(BF16)), nn.Parameter(exact.clone() if master else torch.ones(2))
    ours, theirs, wide = (
        AdamW([param], state_bits=bits),
        torch.optim.AdamW([twin], 0.1, (0.9, 0.95), 1e-8, 0),
        AdamW([param]),
    )
    ours.load_state_dict(saved)
    theirs.state[twin] = copy.deepcopy(state) | {"step": torch.tensor(3.0)}
    give_gradients([param], [twin]), ours.step(), theirs.step()
    wide.load_state_dict(ours.state_dict())
    torch.testing.assert_close(wide.state[param]["master"], twin.detach(), rtol=0, atol=1e-6 if bits == 32 else 3e-4)
    assert ours.state[param]["step"] == 4 and "step" not in ours.param_groups[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (
            lambda saved: saved["state"][1].update(master=torch.zeros(9)),
            r"'master' of parameter 1 must have shape \[3\]",
        ),
        (lambda saved: saved["state"][1].pop("exp_avg"), r"without \['exp_avg'\]"),
        (lambda saved: saved["state"][1].update(momentum_buffer=torch.zeros(3)), "keys among"),
        (lambda saved: saved["param_groups"][0].update(amsgrad=True), "amsgrad"),
        (lambda saved: saved["param_groups"][0].update(bias_correction=False), "bias_correction"),
        (lambda saved: saved["param_groups"][0]["params"].pop(), "size"),
    ],
)
def test_a_bad_checkpoint_changes_nothing(change, message):
    optimizer = AdamW(params := [nn.Parameter(torch.ones(size, dtype=BF16)) for size in (2, 3)])
    give_gradients(params), optimizer.step()
    saved = copy.deepcopy(optimizer.state_dict())
    optimizer.step()
    before = snapshot(optimizer)
    change(saved)
    with pytest.raises(ValueError, match=message):
        optimizer.load_state_dict(saved)
    assert_same(snapshot(optimizer), before)


def test_a_sharded_parameter_steps_like_a_whole_one(one_rank):
    from torch.distributed.tensor import DeviceMesh, DTensor, Shard

    mesh, whole = DeviceMesh("cpu", [0]), nn.Parameter(torch.randn(4, 3, dtype=BF16))
    whole.grad = torch.randn_like(whole)
    shard = nn.Parameter(DTensor.from_local(whole.detach().clone(), mesh, [Shard(0)]))
    shard.grad = DTensor.from_local(whole.grad, mesh, [Shard(0)])
    ours, plain, resumed = AdamW([shard], 0.1), AdamW([whole], 0.1), AdamW([shard])
    ours.step(), plain.step()
    resumed.load_state_dict(ours.state_dict())
    resumed.step(), plain.step()
    assert_same(resumed.state[shard]["master"].to_local(), plain.state[whole]["master"])
    assert_same(shard.to_local(), whole)


def test_a_compiled_step(triton_target, fresh_compiler):
    params = make(triton_target, 5, 3)
    twins = copy.deepcopy(params)
    ours, plain = AdamW(params, 0.1), AdamW(twins, 0.1)
    backend = "inductor" if triton_target.device == "cuda" else "aot_eager"
    compiled = torch.compile(lambda: ours.step(), fullgraph=True, backend=backend)
    for _ in range(2):
        give_gradients(params, twins), compiled(), plain.step()
    assert_same(snapshot(ours), snapshot(plain))


@pytest.mark.gpu
@both
def test_a_captured_step_follows_its_tensors(gpu_target, kind, options):
    params = make(gpu_target, 10000, 3)
    twins = copy.deepcopy(params)
    lr, found_inf = torch.tensor(0.5, device="cuda"), torch.zeros((), device="cuda")
    ours, plain = kind(params, lr, **options), kind(twins, lr, **options)
    give_gradients(params, twins), plain.step()
    graph, _ = capture(lambda: ours.step(found_inf=found_inf))
    for rate, skipped in ((0.25, 0), (0.5, 1), (0.125, 0)):
        lr.fill_(rate), found_inf.fill_(skipped)
        twins[0].grad.copy_(params[0].grad.normal_())
        graph.replay(), plain.step(found_inf=found_inf)
        assert_same(snapshot(ours), snapshot(plain))


@pytest.mark.gpu
def test_a_parameter_of_more_than_2_to_the_31_elements():
    param = nn.Parameter(torch.ones(2**31 + 4099, device="cuda", dtype=BF16))
    param.grad = torch.ones_like(param)
    SGD([param], 0.25).step()
    assert (param == 0.75).all()


@pytest.mark.gpu
def test_capturing_the_first_step_is_refused():
    param = nn.Parameter(torch.ones(3, device="cuda"))
    with torch.cuda.graph(torch.cuda.CUDAGraph()):
        param.grad = torch.ones_like(param)
        with pytest.raises(RuntimeError, match="take a step before capturing"):
            AdamW([param]).step()


P = [nn.Parameter(torch.zeros(2))]


@pytest.mark.parametrize(
    ("call", "error", "message"),
    [
        (lambda: AdamW(P, -1), ValueError, "lr must be in"),
        (lambda: AdamW(P, torch.ones(2)), ValueError, "lr must have one element"),
        (lambda: AdamW(P, betas=(0.9, 1)), ValueError, r"betas must be in \[0, 1\)"),
        (lambda: AdamW([{"params": P, "eps": "1e-8"}]), TypeError, "eps must be a number"),
        (lambda: AdamW([nn.Parameter(torch.zeros(2).double())]), TypeError, "each parameter must have a dtype"),
        (lambda: SGD(P, nesterov=True), ValueError, "nesterov needs a momentum"),
    ],
)
def test_bad_options_are_refused(call, error, message):
    with pytest.raises(error, match=message):
        call()


def test_a_bad_gradient_is_refused_before_any_write():
    first, second = nn.Parameter(torch.ones(2)), nn.Parameter(torch.ones(2))
    first.grad, second.grad = torch.ones(2), torch.ones(2).to_sparse()
    with pytest.raises(TypeError, match="dense"):
        SGD([{"params": first}, {"params": second}]).step()
    assert first.tolist() == [1, 1]


def test_options_may_be_numpys_numbers():
    def stepped(number):
        param = torch.nn.Parameter(torch.ones(3))
        param.grad = torch.arange(3.0)
        ot.AdamW([param], number(0.5), weight_decay=number(0.25), max_grad_norm=number(1)).step()
        return param

    assert torch.equal(stepped(np.float32), stepped(float))
