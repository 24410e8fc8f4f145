"""`linear_cross_entropy` against the loss of all the logits in fp32."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import octavo.jax as oj
from tests.jax import meshes
from tests.jax.meshes import assert_close
from tests.jax.support import BF16, FP16, FP32, step
from tests.support import assert_near

slow = pytest.mark.slow
SHAPED = {"label_smoothing": 0.1, "softcap": 4.0, "logit_scale": 0.7, "z_loss": 0.01}
# Overall, and for each row. FP8 rounds both operands by about 2.7%.
FP8, PLAIN = (0.05, 0.15), (0.006, 0.02)


def exact(x, kernel, labels, bias=0, reduction="mean", label_smoothing=0, softcap=None, logit_scale=1, z_loss=0):
    logits = (jnp.matmul(x.astype(FP32), kernel.astype(FP32), precision="highest") + bias) * logit_scale
    logits = softcap * jnp.tanh(logits / softcap) if softcap else logits
    target = (1 - label_smoothing) * jax.nn.one_hot(labels, kernel.shape[1]) + label_smoothing / kernel.shape[1]
    losses = z_loss * jax.nn.logsumexp(logits, -1) ** 2 - (target * jax.nn.log_softmax(logits)).sum(-1)
    losses = losses * (labels != -100)
    return losses if reduction == "none" else losses.sum() / ((labels != -100).sum() if reduction == "mean" else 1)


def draw(*tokens, hidden=40, vocabulary=300, dtype=BF16, bias=False, ignored=0.3):
    random = np.random.default_rng(0)
    inputs = {
        "x": random.normal(size=(*tokens, hidden)).astype(dtype),
        "kernel": (random.normal(size=(hidden, vocabulary)) * 2 / hidden**0.5).astype(dtype),
        "labels": np.where(random.random(tokens) < ignored, -100, random.integers(vocabulary, size=tokens)),
    }
    return inputs | ({"bias": random.normal(size=vocabulary).astype(FP32)} if bias else {})


def compare(inputs, errors, own=None, upstream=3.0, **options):
    shape = inputs["labels"].shape if options.get("reduction") == "none" else ()
    dy = upstream * np.random.default_rng(1).uniform(0.5, 1, shape).astype(FP32)
    found = [
        step(functools.partial(each, **options), inputs, np.array(dy))
        for each in (own or oj.linear_cross_entropy, exact)
    ]
    np.testing.assert_allclose(*[each.pop("y") for each in found], rtol=2e-5, atol=1e-5)
    assert [x.dtype for x in found[0].values()] == [x.dtype for x in found[1].values()]
    assert_near(*[each | {"kernel": each["kernel"].T} for each in found], *errors)


def test_the_mean(target):
    compare(draw(2, 35), FP8)


@slow
@pytest.mark.parametrize(("reduction", "dtype"), [("none", BF16), ("sum", FP16)])
def test_every_option_in_chunks(target, reduction, dtype):
    inputs, own = draw(700, hidden=21, vocabulary=131, dtype=dtype, bias=True), oj.linear_cross_entropy
    compare(inputs, FP8, functools.partial(own, chunk_size=100), reduction=reduction, **SHAPED)


@slow
@pytest.mark.parametrize(
    ("recipe", "dtype", "errors"), [(None, FP16, PLAIN), (None, FP32, (1e-5, 1e-4)), ("fp8_delayed", BF16, (0.09, 0.3))]
)
def test_other_recipes_under_a_loss_scale(on_the_cpu, recipe, dtype, errors):
    own = functools.partial(oj.linear_cross_entropy, recipe=recipe, chunk_size=128)
    compare(draw(150, dtype=dtype), errors, own, 1024.0, reduction="none")


@slow
def test_ignored_rows_do_not_matter_and_a_bad_label_shows(target):
    inputs = draw(20)
    run, one = jax.jit(jax.value_and_grad(oj.linear_cross_entropy, (0, 1))), np.ones_like(inputs["labels"])
    x, kernel, labels = inputs.values()
    assert_close(run(np.where(labels[:, None] < 0, np.nan, x).astype(BF16), kernel, labels), run(x, kernel, labels), 0)
    loss, gradients = run(x, kernel, -100 * one)
    assert np.isnan(loss) and not any(each.any() for each in gradients)
    for bad in (-1, 300):
        loss, (dx, _) = run(x, kernel, np.where(np.arange(20) == 3, bad, one))
        assert np.isnan(loss) and np.flatnonzero(np.isnan(dx).any(1)).tolist() == [3]


@pytest.mark.parametrize(("tokens", "hidden"), [((0,), 8), pytest.param((), 8, marks=slow)])
def test_no_tokens_or_one(on_the_cpu, tokens, hidden):
    compare(draw(*tokens, hidden=hidden, vocabulary=5, ignored=0), (0.1, 0.2), reduction="sum")


@pytest.mark.parametrize(("policy", "gemms"), [(None, 4), (jax.checkpoint_policies.dots_saveable, 3)])
def test_forward_takes_the_gradients_unless_they_are_recomputed(recorder, policy, gemms):
    launches = []
    recorder.launcher = lambda kernel, _: lambda *_: launches.append(kernel.type)
    run = jax.value_and_grad(jax.checkpoint(oj.linear_cross_entropy, policy=policy), (0, 1))
    jax.block_until_ready(jax.jit(run)(*draw(20).values()))
    assert sum("Gemm<" in each for each in launches) == gemms


@slow
def test_a_map_gives_each_members_mean(on_the_cpu):
    (x, kernel, labels), run = draw(2, 9).values(), jax.value_and_grad(oj.linear_cross_entropy, (0, 1))
    mapped = jax.jit(jax.vmap(run, (0, None, 0)))(x, kernel, labels)
    assert_close(jax.tree.map(lambda each: each[1], mapped), jax.jit(run)(x[1], kernel, labels[1]), 1e-2)


@pytest.mark.parametrize(
    ("kind", "reduction"),
    [("explicit", "mean"), *(pytest.param(*case, marks=slow) for case in [("auto", "mean"), ("mixed", "none")])],
)
def test_each_device_takes_its_own_tokens(kind, reduction):
    inputs, function = draw(4, 6, vocabulary=32), functools.partial(oj.linear_cross_entropy, reduction=reduction)
    specs = {"x": "d m", "labels": "d m", "kernel": "d", "y": "d m" if reduction == "none" else ""}
    dy = np.ones((4, 6) if reduction == "none" else (), FP32)
    run = meshes.compare(function, inputs, dy, meshes.mesh(kind, 2, 2), specs, 1e-2)
    assert {each.partition("[")[2] for each in run.moved["all-gather"]} == {"40,32]"}


@slow
def test_in_a_shard_map():
    inputs, function = draw(4, 6), functools.partial(oj.linear_cross_entropy, reduction="none")
    specs, mesh = {"x": "m", "labels": "m", "y": "m"}, meshes.mesh("explicit", 1, 2)
    meshes.compare(meshes.mapped(function, specs), inputs, np.ones((4, 6), FP32), mesh, specs, 1e-2, function)


@pytest.mark.parametrize(
    ("change", "error", "message"),
    [
        ({"kernel": np.ones((300, 40), BF16)}, ValueError, "kernel must have shape"),
        ({"kernel": np.ones((40, 0), BF16)}, ValueError, "the vocabulary must be from 1"),
        ({"labels": np.ones(4, FP32)}, TypeError, "labels must have a dtype"),
        ({"labels": np.ones(3, np.int32)}, ValueError, "labels must have shape"),
        ({"reduction": "max"}, ValueError, "reduction must be one of"),
        ({"ignore_index": None}, TypeError, "ignore_index must be an int"),
        ({"chunk_size": 0}, ValueError, "chunk_size must be from 1"),
        ({"recipe": "nvfp4"}, ValueError, "key must be a PRNG key"),
    ],
)
def test_refuses(change, error, message):
    inputs = draw(4) | change
    with pytest.raises(error, match=message):
        jax.eval_shape(jax.grad(lambda x: oj.linear_cross_entropy(**inputs | {"x": x})), inputs["x"])
