import ast
import copy
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch import nn
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard

import octavo.torch as ot
from octavo.torch import _private
from octavo.torch.distributed.parallel import fp8_all_gather, fsdp, load_full_state_dict
from octavo.torch.ops.plans import gradient
from tests.support.parallel import compare, mesh, same_gradients, shaken

pytestmark = pytest.mark.slow


def sharded(plain, **options):
    return fully_shard(copy.deepcopy(plain), mesh=mesh(), reshard_after_forward=True, **options)


def each_module(fp8):
    x, ids, sizes = torch.randn(6, 256), torch.randint(3, (6, 2)), torch.tensor([2, 0, 4])
    weights = torch.rand(6, 2)
    cases = [
        # Tiles span shards, and two rows leave some ranks with none.
        (ot.Linear(256, 300), (), 1),
        (ot.Linear(256, 2), (), 1),
        (ot.Linear(256, 5, recipe="fp8_delayed"), (), 0),
        (ot.GroupedLinear(3, 256, 130, bias=True), (sizes,), 1),
        (ot.Experts(3, 256, 40, bias=True), (ids, weights), 2),
        (ot.Experts(3, 256, 40, interleaved=True), (ids, weights), 2),
        (ot.MoE(3, 256, 40, 2, shared_intermediate_size=8), (), 4),
        (ot.RMSNorm(256), (), 0),
        (ot.LayerNormLinear(256, 7), (), 1),
        (ot.LayerNormMLP(256, 128, activation="swiglu"), (), 2),
        (ot.TransformerLayer(256, 20, 2, head_dim=8, qk_norm=True), (), 4),
    ]
    for plain, others, count in cases:
        with torch.no_grad():
            # So wide a range that a row's values underflow, or not, by the scale that its tile has.
            for weight in shaken(plain).parameters():
                if weight.ndim > 1 and not isinstance(plain, ot.TransformerLayer):
                    weight.mul_(2.0 ** torch.randint(-14, 1, (*weight.shape[:-1], 1)))
        model = sharded(plain)
        assert not fp8 or len(fp8_all_gather(model)) == count
        inputs = x[None] if isinstance(plain, ot.TransformerLayer) else x
        for _ in range(2):
            compare(model, plain, inputs, (None, None), 1e-6, lambda module, x, rest=others: module(x, *rest) * 1)
            # The second step gathers into the first one's tensors.
            with torch.no_grad():
                for weight in (*model.parameters(), *plain.parameters()):
                    weight.mul_(0.7)


@pytest.mark.parametrize(("size", "fp8"), [(2, False), (3, True), (4, False), (4, True)])
def test_every_module_with_uneven_and_empty_shards(worlds, size, fp8):
    worlds(size).run(each_module, fp8)


def kept(fp8):
    model = nn.Sequential(*[ot.Linear(256, 256, bias=False) for _ in range(3)], ot.MoE(2, 256, 128, 1))
    for module in (*model, model):
        fully_shard(module, mesh=mesh(), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    if fp8:
        fp8_all_gather(model)
    saved, name = [], next(name for name in ("all_gather_single", "all_gather_into_tensor") if hasattr(dist, name))
    with (
        torch.autograd.graph.saved_tensors_hooks(lambda t: saved.append(t) or t, lambda t: t),
        mock.patch.object(dist, name, wraps=getattr(dist, name)) as gather,
    ):
        y = model(torch.randn(4, 256, requires_grad=True))
    largest = max(t.untyped_storage().nbytes() for t in saved)
    y.sum().backward()
    return largest, gather.call_args_list[0].args[0].nbytes


def test_no_whole_weight_is_kept_and_fp8_halves_the_traffic(worlds):
    for fp8 in (False, True):
        for largest, gathered in worlds(2).run(kept, fp8):
            assert largest < 256 * 256 and gathered == 256 * 256 * (1 if fp8 else 2)


def few_collectives():
    plain = nn.Sequential(*[ot.Linear(128, 128, bias=False) for _ in range(3)])
    model, x, counts = copy.deepcopy(plain), torch.randn(4, 128), []
    for module in (*model, model):
        fully_shard(module, mesh=mesh())
    fp8_all_gather(model)

    def counted(ours, theirs):
        # As after an optimiser's step, which changes no version. An old scale would overflow.
        for weight in (*model.parameters(), *plain.parameters()):
            _private.local(weight).data.mul_(8)
        with mock.patch.object(dist, "all_reduce", wraps=dist.all_reduce) as reduce:
            compare(ours, theirs, x, (None, None), 1e-6, lambda module, x: module(x) * 1)
        counts.append(reduce.call_count)

    for _ in range(3):
        counted(model, plain)
    counted(model[1], plain[1])

    def grow(module, *_):
        with torch.no_grad():
            (model if module is model[0] else plain)[2].weight.mul_(64)

    for first in (model[0], plain[0]):
        first.register_forward_hook(grow)
    counted(model, plain)
    return counts


def test_the_fp8_gather_makes_one_all_reduce_a_step_and_never_uses_old_scales(worlds):
    assert worlds(2).run(few_collectives) == [[3, 1, 1, 1, 2]] * 2


def as_they_came():
    from tests.support.pretrained import small_model, tokens

    plain, ids = ot.convert(small_model("qwen3_moe", head_dim=128, mlp_only_layers=[0])), tokens()
    model = copy.deepcopy(plain)
    model.gradient_checkpointing_enable()
    for part in (*model.model.layers, model):
        fully_shard(part, mesh=mesh())
    assert len(fp8_all_gather(model)) == 7 * len(model.model.layers)
    plain(ids, labels=ids).loss.backward()
    with (
        mock.patch.object(gradient, "execute", wraps=gradient.execute) as execute,
        mock.patch.object(fsdp, "quantize", side_effect=AssertionError),
    ):
        model(ids, labels=ids).loss.backward()
    same_gradients(model, plain, 1e-5)
    plans = [ast.literal_eval(call.args[0]) for call in execute.call_args_list]
    ready = {kind: sum(type(each) is tuple for each in inputs) for kind, _, _, _, inputs, *_ in plans}
    assert ready == {"attention_input": 3, "attention_output": 1, "feed_forward": 3}

    # As a trainer merges an adapter before it generates.
    plain, x = ot.Linear(128, 128), torch.randn(4, 128)
    fp8_all_gather(model := sharded(plain))
    model(x)
    model.unshard()
    for each in (model, plain):
        each.weight.data.neg_()
    assert torch.equal(model(x), plain(x))
    fp8_all_gather(model := sharded(plain))
    with torch.inference_mode():
        assert torch.equal(model(x), plain(x))


def test_fused_blocks_take_gathered_weights_as_they_came_and_see_later_writes(worlds):
    worlds(2).run(as_they_came)


def router_alone():
    plain = ot.MoE(4, 16, 8, 2)
    model = copy.deepcopy(plain)
    fully_shard(model.router, mesh=mesh())
    compare(model, plain, torch.randn(6, 16), (None, None), 1e-6)


def test_a_router_may_be_sharded_alone(worlds):
    worlds(2).run(router_alone)


def rounded_angles():
    model = sharded(ot.TransformerLayer(16, 8, 2), mp_policy=MixedPrecisionPolicy(torch.bfloat16))
    with pytest.raises(TypeError, match="cast_forward_inputs=False"):
        model(torch.randn(1, 4, 16), angles=torch.randn(4, 4))


def test_angles_that_fsdp_has_rounded_are_refused(worlds):
    worlds(2).run(rounded_angles)


def new_shards():
    with torch.device("meta"):
        model = sharded(ot.Linear(256, 131, bias=False))
    assert fp8_all_gather(model) == ["weight"]
    plain = ot.Linear(256, 131, bias=False)
    load_full_state_dict(model.to_empty(device="cpu"), plain.state_dict())
    for renew in (lambda: model.load_state_dict(copy.deepcopy(model.state_dict()), assign=True), model.cpu):
        renew()
        compare(model, plain, torch.randn(4, 256), (None, None), 1e-6, lambda module, x: module(x) * 1)
        model.unshard()
        assert torch.equal(model.weight, ot.quantize(plain.weight, "fp8_tile").dequantize())
        model.reshard()


def test_the_fp8_gather_outlasts_moving_and_loading_the_model(worlds):
    worlds(2).run(new_shards)


def caching():
    plain = nn.Sequential(ot.Linear(128, 9))
    model = sharded(plain)
    for part in (model, model[0]):
        with pytest.raises(ValueError, match="FSDP reshards"), ot.cached_weights(part):
            pass
    model.set_reshard_after_forward(False)
    model.unshard()
    with pytest.raises(ValueError, match="FSDP reshards"), ot.cached_weights(model):
        pass
    model.set_reshard_after_backward(False)
    x = torch.randn(3, 128)
    with ot.cached_weights(model):
        assert model[0]._copies
        for _ in range(2):
            y = model(x)
            assert torch.equal(y, plain(x))
            y.sum().backward()
    model.reshard()
    with pytest.raises(RuntimeError, match="before the first forward"):
        fp8_all_gather(model)


def test_cached_weights_takes_only_weights_that_stay_whole(worlds):
    worlds(2).run(caching)
