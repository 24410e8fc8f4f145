import itertools
from unittest import mock

import pytest
import torch
import torch.distributed as dist
from torch.distributed.tensor import DTensor
from torch.utils.checkpoint import checkpoint

import octavo.torch as ot
import octavo.torch.distributed as od
from octavo import Recipe
from octavo.torch import host
from octavo.torch.distributed.parallel import ColumnParallel, RowParallel, TensorParallel, travel
from octavo.torch.distributed.parallel.linear import ShardedLinear
from octavo.torch.ops.linear import wgrad
from tests.support.parallel import as_block, close, compare, mine, shaken, styled
from tests.support.shared_memory import emulated_gpu

pytestmark = pytest.mark.slow
# One rounding to FP8 may go the other way when a sum before it is taken in another order.
FLIPS = 3e-2


def linears():
    # Rows of very different size show a scale that has parted from its row.
    x = torch.randn(3, 12, 200) * 4.0 ** torch.randint(-2, 3, (3, 12, 1))
    with od.CommContext() as ctx:
        for recipe, dim, context in itertools.product((None, "fp8_block", "mxfp8"), (None, 0, 1), (None, ctx)):
            inputs, options = x.transpose(0, 1) if dim == 0 else x, {"sequence_dim": dim, "context": context}
            for plain in (ot.Linear(200, 50, recipe=recipe), shaken(ot.LayerNormLinear(200, 50, recipe=recipe))):
                compare(styled(plain, ColumnParallel(**options)), plain, inputs, (dim, -1), 1e-3)
                split = -1 if isinstance(plain, ot.Linear) else None
                compare(styled(plain, RowParallel(**options)), plain, inputs, (split, dim), 1e-3)
    for dim in (None, 0):
        plain = ot.Linear(1, 1)
        compare(styled(plain, ColumnParallel(sequence_dim=dim)), plain, torch.randn(12, 1), (dim, -1), 1e-5)
        compare(styled(plain, RowParallel(sequence_dim=dim)), plain, torch.randn(12, 1), (-1, dim), 1e-5)
        compare(styled(plain, ColumnParallel(sequence_dim=dim)), plain, torch.randn(0, 1), (dim, -1), 0)


def test_linear_layers_with_uneven_and_empty_shards(world):
    world.run(linears)


def other_recipes():
    x, nearest = torch.randn(64, 128), Recipe.named("nvfp4").replace(stochastic_rounding=False)
    # A scale that spans the split axis differs by shard, so results agree only as well as the format allows.
    recipes = {"fp8_tensor": 0.15, "fp8_row": 0.1, "mxfp4": 1e-5, nearest: 0.3, "nvfp4": 0.4, "fp8_delayed": 1e-5}
    with od.CommContext() as ctx:
        for (recipe, tolerance), context in itertools.product(recipes.items(), (None, ctx)):
            for style, dims in ((ColumnParallel, (0, -1)), (RowParallel, (-1, 0))):
                plain = ot.Linear(128, 64, recipe=recipe)
                model = styled(plain, style(sequence_dim=0, context=context))
                for _ in range(2):
                    compare(model, plain, x, dims, tolerance)
                if recipe == "fp8_delayed":
                    assert torch.equal(model.scaling.history, plain.scaling.history)


def test_other_recipes(worlds):
    worlds(2).run(other_recipes)


def mlps():
    forms = [("swiglu", False), ("swiglu", True), ("gelu", False)]
    for (activation, interleaved), dim, recipe in itertools.product(forms, (None, 1), (None, "fp8_block")):
        options = {"activation": activation, "interleaved": interleaved, "normalization": "RMSNorm", "recipe": recipe}
        plain = shaken(ot.LayerNormMLP(64, 132, **options))
        model = styled(plain, TensorParallel(sequence_dim=dim))
        compare(model, plain, torch.randn(2, 12, 64), (dim, dim), FLIPS if recipe else 1e-5)


def test_mlps(world):
    world.run(mlps)


def fused_mlps():
    for interleaved, dim, frozen in [(False, 1, ()), (True, None, ()), (False, 1, ("fc1.weight", "fc2.weight"))]:
        plain = shaken(ot.LayerNormMLP(64, 256, activation="swiglu", interleaved=interleaved, normalization="RMSNorm"))
        for name in frozen:
            plain.get_parameter(name).requires_grad_(False)
        model = styled(plain, TensorParallel(sequence_dim=dim))
        with mock.patch.object(ShardedLinear, "_product", side_effect=AssertionError):
            compare(model, plain, torch.randn(2, 12, 64), (dim, dim), 1e-5, as_block)
    if dist.get_rank():
        model.fc1.register_forward_hook(lambda *_: None)
    compare(model, plain, torch.randn(2, 12, 64), (1, 1), FLIPS)


def test_a_gated_mlp_of_whole_tiles_runs_fused_unless_a_rank_has_a_hook(worlds):
    worlds(2).run(fused_mlps)


def split_losses():
    options = {"label_smoothing": 0.1, "softcap": 9.0, "logit_scale": 2.0, "z_loss": 0.01, "ignore_index": 3}
    for recipe, dim, more in [(None, None, options), (None, 1, {"reduction": "none"}), ("fp8_block", 1, {})]:
        # Quantised shards have whole tiles, and the others are uneven.
        plain = ot.Linear(64, 256 if recipe else 301)
        model, labels = styled(plain, ColumnParallel()), torch.randint(plain.out_features, (2, 70))
        labels[0, :9] = more.get("ignore_index", -100)

        def call(head, x, plain=plain, labels=labels, dim=dim, more=more | {"recipe": recipe, "chunk_size": 128}):
            if head is not plain:
                labels, more = mine(labels, dim), more | {"split": True, "sequence_dim": dim}
            return ot.linear_cross_entropy(x, head.weight, labels, head.bias, **more)

        compare(model, plain, torch.randn(2, 70, 64), (dim, None), FLIPS if recipe else 1e-5, call)
    x, labels = torch.randn(2, 64), torch.tensor([5, 200 * dist.get_rank()])
    assert ot.linear_cross_entropy(x, model.weight, labels, split=True, reduction="none").isnan().tolist() == [0, 1]
    with pytest.raises(TypeError, match="must be a DTensor"):
        ot.linear_cross_entropy(x, plain.weight, labels, split=True)


def test_the_loss_over_a_split_vocabulary_is_that_of_one_process(worlds):
    worlds(2).run(split_losses)


def layers():
    ranks, x = dist.get_world_size(), torch.randn(2, 12, 48)
    angles, memory = torch.randn(12, 4), torch.randn(2, 24, 48)
    cases = [
        {"activation": "swiglu", "qk_norm": True, "sinks": True, "alibi": True},
        {"num_experts": 5, "top_k": 2, "moe_options": {"shared_intermediate_size": 8}},
        {"cross_attention": True, "qk_norm": True, "bias": False},
    ]
    for options, dim in itertools.product(cases, (None, 1)):
        plain = ot.TransformerLayer(48, 36, 4 * ranks, num_kv_heads=2 * ranks, head_dim=8, recipe=None, **options)
        model = styled(shaken(plain), TensorParallel(sequence_dim=dim))
        assert all(isinstance(parameter, DTensor) for parameter in model.parameters())

        def call(layer, x, plain=plain, dim=dim):
            context = None if layer.cross_attention is None else memory if layer is plain else mine(memory, dim)
            return checkpoint(layer, x, context, angles=angles, use_reentrant=False)

        compare(model, plain, x, (dim, dim), 1e-4, call)
    plain = shaken(ot.TransformerLayer(48, 36, 2 * ranks, head_dim=8, activation="swiglu"))
    model = styled(plain, TensorParallel(sequence_dim=1))
    with ot.cached_weights(model):
        compare(model, plain, x, (1, 1), FLIPS)


def test_transformer_layers_with_recompute(world):
    world.run(layers)


def events(style, shape):
    model, log = styled(ot.Linear(256, 256), style(sequence_dim=0)), []
    gather, reduce, multiply = travel.gather, travel.reduce, wgrad.multiply

    def started(name, wait):
        log.append(name)
        return lambda: log.append("wait") or wait()

    with (
        mock.patch.object(travel, "gather", lambda x, *rest: started(f"gather {type(x).__name__}", gather(x, *rest))),
        mock.patch.object(travel, "reduce", lambda *given: started("reduce", reduce(*given))),
        mock.patch.object(wgrad, "multiply", lambda *given: log.append("wgrad") or multiply(*given)),
    ):
        with torch.autocast("cpu", torch.bfloat16):
            y = model(torch.randn(shape, requires_grad=True))
        assert y.dtype == torch.bfloat16
        y.sum().backward()
    return log


def test_operands_travel_quantised_and_dx_during_the_weight_gradient(worlds):
    gather = "gather Quantized"
    assert worlds(2).run(events, ColumnParallel, (4, 256))[0] == [
        gather,
        "wait",
        gather,
        "reduce",
        "wait",
        "wgrad",
        "wait",
    ]
    assert worlds(2).run(events, RowParallel, (4, 128))[0] == ["reduce", "wait", gather, "wait", "wgrad"]


def chunked_backward():
    """Only `travel.gather` gathers all at once, with no GEMM beside it."""
    x = torch.randn(24, 256) * 4.0 ** torch.randint(-2, 3, (24, 1))
    for recipe in (None, "fp8_block", "fp8_delayed", "mxfp8"):
        # Through symmetric memory, which a later call overwrites.
        with emulated_gpu(), od.CommContext() as ctx, mock.patch.object(travel, "gather", side_effect=AssertionError):
            plain = ot.Linear(256, 200, recipe=recipe)
            model = styled(plain, RowParallel(sequence_dim=0, context=ctx, algo="split_p2p"))
            for _ in range(2):
                compare(model, plain, x, (-1, 0), 1e-5)
    # Backward may come after the context has closed.
    with od.CommContext() as ctx:
        y = styled(plain, RowParallel(sequence_dim=0, context=ctx, algo="split_p2p"))(mine(x, -1).requires_grad_())
    y.sum().backward()


def test_a_row_layer_multiplies_dy_as_it_comes(worlds):
    worlds(2).run(chunked_backward)


def options():
    plain, x = shaken(ot.LayerNormMLP(64, 64, activation="swiglu", recipe=None)), torch.randn(8, 64)
    model = styled(plain, TensorParallel(sequence_dim=0))
    compiled = torch.compile(model, backend="aot_eager")
    compare(model, plain, x, (0, 0), 1e-5, lambda layer, x: (compiled if layer is model else layer)(x))

    model.main_grad, model.defer = True, ot.DeferredGradients()
    weight = model.fc2.weight
    for each in (weight, model.fc1.interleaved_weight):
        each.main_grad = torch.zeros_like(each)
    plain.zero_grad()
    model.zero_grad()
    plain(x).sum().backward()
    model(mine(x, 0)).sum().backward()
    assert not weight.main_grad.to_local().any()
    model.defer.run()
    assert weight.grad is None
    close(weight.main_grad.full_tensor(), plain.fc2.weight.grad, 1e-5)

    model.recipe = plain.recipe = "fp8_block"
    for layer in (model, plain):
        layer.fc1.requires_grad_(False)
        layer.fc2.weight.requires_grad_(False)
    for each in (weight, model.fc1.interleaved_weight):
        del each.main_grad
    compare(model, plain, x, (0, 0), FLIPS)
    with ot.cached_weights(model), torch.no_grad():
        weight.mul_(2)
        cached = model(mine(x, 0))
    assert torch.equal(cached, model(mine(x, 0)))


def test_compile_deferred_gradients_frozen_and_written_weights(worlds):
    worlds(2).run(options)


def refusals():
    for module, style, error, message in [
        (ot.Attention(48, 4), TensorParallel(), ValueError, "num_kv_heads must divide among 3 ranks, got 4"),
        (ot.LayerNormMLP(8, 8, activation="swiglu"), TensorParallel(), ValueError, "ffn_hidden_size must divide"),
        (ot.Linear(8, 8), ColumnParallel(parts=(1, 1)), ValueError, "multiple of"),
        (torch.nn.Linear(8, 8), RowParallel(), TypeError, "takes Octavo's Linear"),
        (styled(ot.Linear(8, 8), RowParallel()), RowParallel(), ValueError, "distributed already"),
    ]:
        with pytest.raises(error, match=message):
            styled(module, style)
    model = styled(ot.Linear(6, 6), RowParallel(sequence_dim=0))
    for shape, message in (((4, 2), "sequence must divide among 3 ranks"), ((3, 6), "input must have shape")):
        with pytest.raises(ValueError, match=message):
            model(torch.randn(shape))
    with pytest.raises(ValueError, match="with a context"):
        RowParallel(algo="split_p2p")


def test_refusals(worlds):
    worlds(3).run(refusals)


def uneven_tokens():
    odd, x = dist.get_rank(), torch.randn(2, 4, 32)
    inputs = [
        (torch.randn((4, 2, 32) if odd else (2, 4, 32)), r"must agree.*tokens \[2, 4\].*tokens \[4, 2\]"),
        (x[:, 2 * odd :], "must agree"),
        (x.bfloat16() if odd else x, "must agree.*bfloat16"),
    ]
    for dim in (None, 1):
        for plain in (ot.LayerNormMLP(32, 8), ot.TransformerLayer(32, 8, 2)):
            model = styled(plain, TensorParallel(sequence_dim=dim))
            for given, message in inputs:
                with pytest.raises(ValueError, match=message):
                    model(given)
            assert model(x).isfinite().all()
        for style, width in ((ColumnParallel, 32), (RowParallel, 64)):
            model = styled(ot.Linear(width, 8), style(sequence_dim=dim))
            for given, message in [*inputs, (x[..., odd:], "must have"), (x.clone().requires_grad_(odd > 0), "agree")]:
                with pytest.raises(ValueError, match=message):
                    model(given)


def test_ranks_whose_inputs_differ_all_raise_and_can_go_on(worlds):
    worlds(2).run(uneven_tokens)


def no_cpu_backend():
    group = dist.new_group()
    host.twin(group)
    with mock.patch.object(dist.ProcessGroup, "_device_types", [torch.device("cuda")]):
        return host.exchange(group, dist.get_rank())


def test_a_group_for_gpus_alone_compares_its_ranks_on_the_host(worlds):
    assert worlds(2).run(no_cpu_backend) == [[0, 1]] * 2


def scales_apart():
    model = styled(ot.Linear(8, 8, recipe="fp8_delayed"), ColumnParallel(sequence_dim=0))
    model.scaling.process_group = dist.new_subgroups(1)[0]
    with pytest.raises(ValueError, match=r"process_group must include the ranks \[0, 1\]"):
        model(torch.randn(4, 8))
    model.scaling.process_group = dist.new_group()
    model(torch.randn(4, 8))


def test_ranks_that_gather_tokens_must_share_their_delayed_scales(worlds):
    worlds(2).run(scales_apart)
