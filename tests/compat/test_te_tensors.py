import copy
import io

import pytest
import torch
from torch.testing import assert_close

import octavo
import octavo.compat.transformer_engine.pytorch as te
import octavo.torch as ot
from octavo.compat import transformer_engine_torch as tex
from octavo.compat.transformer_engine.common import recipe as recipes
from octavo.compat.transformer_engine.pytorch.cpp_extensions import (
    general_gemm,
    general_grouped_gemm_for_grouped_tensor,
)
from octavo.compat.transformer_engine.pytorch.custom_recipes import quantizer_factories as factories
from octavo.compat.transformer_engine.pytorch.tensor import utils

E4M3, E5M2 = te.DType.kFloat8E4M3, te.DType.kFloat8E5M2
BOTH = {"rowwise": True, "columnwise": True}
QUANTIZERS = [
    (te.Float8CurrentScalingQuantizer(E5M2, "cpu"), octavo.Format("e5m2", (None, None), "fp32")),
    (te.Float8BlockQuantizer(E4M3, **BOTH), "fp8_tile"),
    (te.Float8BlockQuantizer(E4M3, block_scaling_dim=1, **BOTH), "fp8_block"),
    (te.MXFP8Quantizer(E4M3), "mxfp8"),
    (te.NVFP4Quantizer(), "nvfp4"),
]
each_quantizer = pytest.mark.parametrize(("quantizer", "format"), QUANTIZERS)


def same(x, y):
    assert_close(x, y, rtol=0, atol=0)


@each_quantizer
def test_a_quantiser_is_a_format(quantizer, format):
    x = torch.randn(3, 50, 140, requires_grad=True)
    q, dy = quantizer(x), torch.randn_like(x)
    rows, columns = (ot.quantize(x.flatten(0, 1), format, axis).dequantize().view_as(x) for axis in (-1, -2))
    assert isinstance(q, te.QuantizedTensor)
    same((q.dequantize(), q + 1, q.float(), q[1]), (rows, rows + 1, rows, rows[1]))
    same([torch.autograd.grad(y, x, dy, retain_graph=True)[0] for y in (q.dequantize(), 2 * q)], [dy, 2 * dy])
    q.update_usage(rowwise_usage=False)
    same(q.dequantize(), columns)


@each_quantizer
def test_a_quantised_parameter_is_written_copied_and_shared(quantizer, format):
    def rounded(x):
        return ot.quantize(x, format).dequantize()

    param, x = torch.nn.Parameter(quantizer.make_empty((20, 40), device="cpu")), torch.randn(20, 40)
    shared, twin, clone = param.detach(), copy.deepcopy(param), param.clone()
    with torch.no_grad():
        assert param.copy_(x) is param
        same(shared.dequantize(), rounded(x))
        assert param.add_(x) is param
        wanted = rounded(rounded(x) + x)
        wanted[3] = param[3] = 0
    same((shared.dequantize(), twin.dequantize()), (rounded(wanted), torch.zeros(20, 40)))
    assert isinstance(twin, torch.nn.Parameter)
    assert twin.requires_grad
    same(clone.rowwise.dequantize(), torch.zeros(20, 40))
    torch.save(shared, file := io.BytesIO())
    same(torch.load(io.BytesIO(file.getvalue()), weights_only=True), rounded(wanted))


def test_a_given_scale_saturates_and_the_amax_is_recorded():
    quantizer = te.Float8Quantizer(torch.tensor([4.0]), torch.zeros(1), E4M3)
    q = quantizer(torch.tensor([1.0, -200.0]))
    assert (q.dequantize().tolist(), quantizer.amax.item()) == ([1, -112], 200)
    with pytest.raises(ValueError, match="dequantize"):
        q.data_ptr()


def values(x, format, axis):
    return ot.quantize(x, format, axis).dequantize()


def products(x, weight, dy, format):
    """Each GEMM of a layer, on the copies that it should read."""
    return {
        "TN": values(x, format, -1) @ values(weight, format, -1).mT,
        "NN": values(dy, format, -1) @ values(weight, format, -2),
        "NT": values(dy, format, -2).mT @ values(x, format, -2),
    }


@each_quantizer
def test_each_gemm_reads_its_own_copy(quantizer, format):
    x, weight, dy = torch.randn(2, 20, 24), torch.randn(36, 24), torch.randn(2, 20, 36)
    wanted = products(x.flatten(0, 1), weight, dy.flatten(0, 1), format)
    for layout, operands in {"TN": (weight, x), "NN": (weight, dy), "NT": (x, dy)}.items():
        y = general_gemm(*map(quantizer, operands), layout=layout)[0]
        assert_close(y, wanted[layout] if layout == "NT" else wanted[layout].unflatten(0, (2, 20)))
    same(general_gemm(weight, x, quantization_params=quantizer)[0].dequantize(), quantizer(x @ weight.mT).dequantize())
    with pytest.raises(ValueError, match="columnwise=True"):
        general_gemm(te.MXFP8Quantizer(E4M3, columnwise=False)(weight), dy, layout="NN")


def test_the_hadamard_transform_cancels_or_raises():
    mixing, x, dy = te.NVFP4Quantizer(with_rht=True, with_post_rht_amax=True), torch.randn(40, 8), torch.randn(40, 8)
    assert (general_gemm(mixing(x), mixing(dy), layout="NT")[0] - dy.mT @ x).norm() < 0.25 * (dy.mT @ x).norm()
    with pytest.raises(ValueError, match="with_rht cancels"):
        general_gemm(mixing(x), te.NVFP4Quantizer()(dy), layout="NT")


@each_quantizer
def test_a_grouped_tensor_holds_both_layouts(quantizer, format):
    splits, make = [33, 0, 7], te.GroupedTensor.make_grouped_tensor_with_shapes
    x, weights, dy, sizes = torch.randn(40, 24), torch.randn(3, 36, 24), torch.randn(40, 36), torch.tensor(splits)
    qx, qw = tex.group_quantize(x, quantizer, 3, sizes), tex.group_quantize(weights.flatten(0, 1), quantizer, 3)
    qdy = make(3, [(size, 36) for size in splits], quantizer, "cpu")
    members = qdy.quantize(dy.split(splits))
    same([member.dequantize() for member in members], [values(part, format, -1) for part in dy.split(splits)])
    same(tex.group_dequantize(qdy, tex.DType.kFloat32).rows(), torch.cat(members))
    wanted = [products(*parts, format) for parts in zip(x.split(splits), weights, dy.split(splits), strict=True)]
    listed = qw.split_into_quantized_tensors()
    for layout, A, B in (("TN", qw, qx), ("NN", qw, qdy), ("NN", listed, qdy), ("NT", qx, qdy)):
        parts = [each[layout] for each in wanted]
        out = make(3, [part.shape for part in parts], device="cpu")
        general_grouped_gemm_for_grouped_tensor(A, B, out, layout=layout)
        assert_close(out.split_into_quantized_tensors(), parts)
    assert_close(general_gemm(qx.split_into_quantized_tensors()[0], members[0], layout="NT")[0], wanted[0]["NT"])


def step(layer, recipe):
    torch.manual_seed(0)
    x = torch.randn(40, 32, device=layer.weight.device, requires_grad=True)
    with te.autocast(enabled=recipe is not None, recipe=recipe):
        y = copy.deepcopy(layer)(x)
    return y, *torch.autograd.grad(y.square().sum(), x)


@pytest.mark.parametrize(
    ("factory", "recipe"),
    [
        (factories.high_precision_factory, None),
        (factories.delayed_scaling_factory, recipes.DelayedScaling()),
        (
            factories.current_scaling_factory,
            recipes.Float8CurrentScaling().to_octavo().replace(fast_accumulation=False),
        ),
        (factories.float8_block_scaling_factory, recipes.Float8BlockScaling()),
        (factories.mxfp8_factory, "mxfp8"),
        (factories.nvfp4_factory, "nvfp4"),
    ],
)
def test_built_in_quantisers_from_a_factory_are_a_recipe(factory, recipe):
    layer = te.Linear(32, 16)
    same(step(layer, recipes.CustomRecipe(factory)), step(layer, recipe))


def test_a_factory_whose_quantisers_no_recipe_can_stand_for_is_refused():
    changed = type("Changed", (te.MXFP8Quantizer,), {})(E4M3)
    for weight in (changed, te.IdentityQuantizer(), None):
        recipe = recipes.CustomRecipe(lambda role, w=weight: w if role.tensor_type == "weight" else QUANTIZERS[3][0])
        with pytest.raises(ValueError, match="not supported"):
            step(te.Linear(32, 16), recipe)


def test_a_users_quantiser_on_the_bases():
    class Whole(te.QuantizedTensorStorage):
        def __init__(self, x):
            self.data, self.data_t, self.scale, self.scale_t = x.round(), x.round().mT, 1, 1

    class Rounding(te.Quantizer):
        quantize_impl = staticmethod(Whole)

        def qgemm(self, qx, qw, *_, **__):
            return qx @ qw.mT

    layer = te.Linear(32, 16, init_method=torch.nn.init.normal_)
    y, dx = step(layer, recipes.CustomRecipe(lambda _: Rounding(rowwise=True, columnwise=True)))
    same(dx, 2 * y @ layer.weight.round())


def test_a_grouped_tensor_tells_its_layout():
    x, sizes = torch.randn(5, 32), torch.tensor([2, 0, 3])
    grouped, sums = tex.bgrad_group_quantize(x, te.MXFP8Quantizer(E4M3), 3, sizes)
    assert_close(sums, torch.stack([part.sum(0) for part in x.split([2, 0, 3])]))
    assert (grouped.tensor_offsets.tolist(), grouped.all_same_shape()) == ([0, 64, 64, 160], False)
    assert tex.group_quantize(x[:4], None, 2).get_common_first_dim() == 2
    options = {"strides": [1, 3], "include_leading_zero": [False, True], "dtypes": [torch.int32, torch.int64]}
    _, offsets = tex.splits_to_offsets_multi(sizes, "cpu", **options)
    same(offsets, [torch.tensor([2, 2, 5]).int(), torch.tensor([0, 6, 6, 15])])
    grouped.clear()
    assert not grouped.has_data()


@pytest.mark.parametrize(
    "quantizer", [te.Float8CurrentScalingQuantizer(E4M3), te.Float8BlockQuantizer(E4M3, **BOTH)], ids=["one", "tiles"]
)
def test_shards_of_a_master_give_the_whole_weights_bytes(monkeypatch, quantizer):
    master, maxima = torch.randn(130, 140) * torch.arange(130)[:, None], []
    weight, memory = quantizer(torch.ones(130, 140).bfloat16()), torch.zeros(130, 140, dtype=torch.uint8)
    utils.replace_raw_data(weight, memory)
    assert weight.dequantize().eq(1).all()

    def reduce(own, *_):
        maxima.append(own.clone())
        own.copy_(torch.stack(maxima).amax(0))

    # Three ranks take turns. By the second round, each has seen the others' maxima.
    monkeypatch.setattr(torch.distributed, "all_reduce", reduce)
    for shard, start in [(master.flatten()[:999], 0), (master.flatten()[999:], 999), (None, None)] * 2:
        utils.quantize_master_weights([weight], [shard], [start], None)
    wanted = quantizer(master.bfloat16())
    same([memory, weight.dequantize()], [wanted.rowwise.data.view(torch.uint8), wanted.dequantize()])
