from functools import partial

import pytest
import torch
from torch.utils.checkpoint import checkpoint

from octavo.torch.ops.dropout.api import dropout
from tests.support import BF16, FP16, FP32, assert_same, assert_sum, reference_backend, step, views


def seeded(target, p=0.3, seed=2**61 + 2**31 + 5):
    return partial(dropout, p=p, seed=target.ints([seed], torch.int64))


@pytest.mark.parametrize(
    ("shape", "dtype"), [((3, 3133), BF16), ((4096,), FP16), ((5, 7), FP32), ((), FP32), ((0, 3), BF16)]
)
def test_values_and_gradient_share_the_references_mask(op_target, dirty, shape, dtype):
    x, dy = op_target.randn(*shape, dtype=dtype), op_target.randn(*shape, dtype=dtype)
    with reference_backend():
        kept = seeded(op_target)(torch.ones_like(x)) != 0
    got = step(seeded(op_target), {"x": x.where(kept, torch.nan)}, dy)
    for name, values in (("y", x), ("x", dy)):
        assert got[name].dtype == dtype
        assert_sum(got[name], values.double() * kept / 0.7, values.double().abs(), 2**-22)


@pytest.mark.parametrize("p", [0.001, 0.1, 0.5])
def test_p_is_exact_and_elements_are_independent(p):
    count = 2**19
    first, second = (dropout(torch.ones(count), p, seed=torch.tensor([seed])) == 0 for seed in (0, 1))
    for dropped, chance in [(first, p), (first & second, p * p)] + [
        (first & first.roll(by), p * p) for by in (1, 2, 7, 8, 4096)
    ]:
        assert abs(dropped.sum() - chance * count) < 5 * (chance * count) ** 0.5 + 1


def test_the_ends_of_p_and_evaluation(op_target):
    x = op_target.randn(40)
    assert dropout(x, 0) is x and dropout(x, 0.5, training=False) is x
    assert_same(dropout(x, 1e-12), x)
    assert_same(step(partial(dropout, p=1), {"x": x}, x), {"y": 0 * x, "x": 0 * x})


def test_backward_keeps_one_bit_an_element(op_target):
    y = dropout(op_target.randn(9, 9).requires_grad_())
    (mask,) = y.grad_fn.saved_tensors
    assert mask.untyped_storage().nbytes() == 11


def test_any_strides(op_target):
    x = op_target.randn(5, 7)
    want = step(seeded(op_target), {"x": x}, x)
    for view in views(x):
        assert_same(step(seeded(op_target), {"x": view}, view), want)


@pytest.mark.parametrize("reentrant", [False, True])
def test_recomputation_draws_the_same_mask_or_raises(op_target, reentrant):
    x = torch.ones(99, device=op_target.device, requires_grad=True)
    y = checkpoint(dropout, x, use_reentrant=reentrant)
    y.backward(torch.ones_like(y))
    assert_same(x.grad, y)
    y = checkpoint(partial(dropout, generator=torch.Generator(x.device)), x, use_reentrant=reentrant)
    with pytest.raises(ValueError, match="another mask"):
        y.sum().backward()


def test_a_generator_takes_the_default_ones_place(op_target):
    x, generator = op_target.randn(99), torch.Generator(op_target.device)
    first, second = dropout(x, generator=generator.manual_seed(1)), dropout(x, generator=generator)
    assert not first.equal(second)
    assert_same(dropout(x, generator=generator.manual_seed(1)), first)


def test_compiled_calls_draw_anew_and_recompute_alike(op_target, fresh_compiler):
    def function(x):
        return checkpoint(dropout, x, 0.5, use_reentrant=False), dropout(x, 0.5)

    x = torch.ones(99, device=op_target.device, requires_grad=True)
    compiled = torch.compile(function, fullgraph=True, dynamic=True, backend="inductor" if x.is_cuda else "aot_eager")
    (a, b), (c, _) = compiled(x), compiled(x)
    assert not a.equal(b) and not a.equal(c)
    assert_same(torch.autograd.grad((a, b), x, (x.detach(), x.detach()))[0], a + b)


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"p": 1.5}, ValueError, "p must be from 0 to 1"),
        ({"p": torch.nan}, ValueError, "p must be from 0 to 1"),
        ({"p": "0.1"}, TypeError, "p must be a number"),
        ({"seed": 7}, TypeError, "seed must be a tensor"),
        ({"generator": 7}, TypeError, "generator must be a torch.Generator"),
        ({"seed": torch.tensor([7]), "generator": torch.Generator()}, ValueError, "cannot both be given"),
    ],
)
def test_bad_input_names_its_cause(options, error, message):
    with pytest.raises(error, match=message):
        dropout(torch.ones(4), **options)
