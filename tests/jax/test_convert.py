"""`convert`, on NNX and Linen models."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import octavo.jax as oj
from octavo.jax import bridge
from tests.jax.meshes import assert_close, values

linen, nnx, nn = (pytest.importorskip(name) for name in ("flax.linen", "flax.nnx", "octavo.jax.nn"))

pytestmark = pytest.mark.usefixtures("on_the_cpu")
slow = pytest.mark.slow
X, TOKENS = values(2, 4, 16), np.arange(8, dtype=np.int32).reshape(2, 4)


def filled(tree):
    """Random parameters, in far less time than initialisers take to compile."""
    return jax.tree.map(lambda x: values(*x.shape, dtype=x.dtype) / 8, tree)


def made(build):
    module = nnx.eval_shape(lambda: build(rngs=nnx.Rngs(0)))
    nnx.update(module, filled(nnx.state(module, nnx.Param)))
    return module


def products(function, *arguments):
    """Return how many layers of Octavo's a function runs."""
    return str(jax.make_jaxpr(lambda *arguments: function(*arguments))(*arguments)).count("custom_vjp_call[")


class Block(nnx.Module):
    def __init__(self, rngs):
        self.heads = nnx.LinearGeneral(16, (2, 8), rngs=rngs)
        self.output = nnx.Einsum("...hd,hdm->...m", (2, 8, 16), (16,), rngs=rngs)
        self.router = nnx.Linear(16, 1, rngs=rngs)

    def __call__(self, x):
        return self.output(self.heads(x)) * self.router(x)


class Model(nnx.Module):
    def __init__(self, rngs):
        self.embed, self.layers = nnx.Embed(24, 16, rngs=rngs), nnx.List([Block(rngs)])
        self.final = nnx.Linear(16, 24, rngs=rngs)

    def __call__(self, tokens):
        return self.final(self.layers[0](self.embed(tokens)))


class LinenBlock(linen.Module):
    @linen.compact
    def __call__(self, x):
        heads = linen.DenseGeneral((2, 8), name="heads")(x)
        return linen.Einsum((2, 8, 16), name="output")(heads, "...hd,hdm->...m") * linen.Dense(1, name="router")(x)


class LinenModel(linen.Module):
    block: type = LinenBlock

    def setup(self):
        self.embed, self.layers, self.final = linen.Embed(24, 16), [self.block()], linen.Dense(24)

    def __call__(self, tokens):
        return self.final(self.hidden(tokens))

    def hidden(self, tokens):
        return self.layers[0](self.embed(tokens))


def variables_of(model, *arguments):
    return filled(jax.eval_shape(model.init, jax.random.key(0), *arguments))


def by_hand(embed, block, final, recipe):
    x = embed["embedding"][TOKENS]
    heads, output, router = block["heads"], block["output"], block["router"]
    h = oj.dense(x, heads["kernel"].reshape(16, 16), recipe=recipe) + heads["bias"].ravel()
    y = oj.dense(h, output["kernel"].reshape(16, 16), recipe=recipe) + output["bias"]
    return (y * (x @ router["kernel"] + router["bias"])) @ final["kernel"] + final["bias"]


def step(function, parameters):
    return jax.jit(jax.value_and_grad(lambda parameters: jnp.square(function(parameters)).sum()))(parameters)


REPORT = [
    "(the model): 37.8% of its 1,353 weights are converted",
    "embed: left alone, its embedding [24, 16] is looked up, not multiplied",
    "final: left alone, it is the output head",
    "layers.0.heads: converted, linear 16 -> 16",
    "layers.0.output: converted, linear 16 -> 16",
    "layers.0.router: left alone, it is a router",
]


def test_an_nnx_model_follows_the_recipe_and_keeps_its_state():
    model, report = made(Model), []
    before, kernel = nnx.to_pure_dict(nnx.state(model)), model.layers[0].heads.kernel
    assert oj.convert(model, report=report.append) is model
    assert sorted(map(str, report)) == REPORT
    assert model.layers[0].heads.kernel is kernel
    graph, state = nnx.split(model)
    assert_close(nnx.to_pure_dict(state), before, 0)
    expected = step(lambda p: by_hand(p["embed"], p["layers"][0], p["final"], "fp8_block"), before)
    assert_close(step(lambda p: nnx.merge(graph, p)(TOKENS), before), expected)


def test_a_linen_model_follows_the_recipe_and_keeps_its_variables():
    report = []
    model, variables = oj.convert(LinenModel(), report=report.append), variables_of(LinenModel(), TOKENS)
    assert_close(variables_of(model, TOKENS), variables, 0)
    expected = step(lambda p: by_hand(p["embed"], p["layers_0"], p["final"], "fp8_block"), variables["params"])
    assert_close(step(lambda p: model.apply({"params": p}, TOKENS), variables["params"]), expected)
    assert isinstance(model, LinenModel)
    assert sorted(str(each).replace("_0", ".0") for each in report) == REPORT


@pytest.mark.parametrize("lift", [linen.remat, linen.jit])
def test_linens_layers_are_found_however_they_are_reached(lift):
    plain = LinenModel(lift(LinenBlock))
    variables, model = variables_of(plain, TOKENS), oj.convert(plain)
    calls = [
        functools.partial(plain.apply, variables),
        functools.partial(model.apply, variables),
        functools.partial(model.apply, variables, method=LinenModel.hidden),
        model.bind(variables).hidden,
        functools.partial(oj.convert(model, filter=lambda name, _: name == "final").apply, variables),
        functools.partial(plain.apply, variables),
    ]
    assert [products(call, TOKENS) for call in calls] == [0, 2, 2, 2, 1, 0]


def test_a_linen_module_inside_another_is_refused():
    with pytest.raises(ValueError, match="as 'final': convert the outermost"):
        LinenModel().apply({}, method=lambda model: oj.convert(model.final))
    with pytest.raises(ValueError, match="convert it first, and then bind it"):
        oj.convert(LinenModel().bind({}))


def test_a_converted_linen_model_can_go_to_another_process():
    cloudpickle = pytest.importorskip("cloudpickle")
    model = cloudpickle.loads(cloudpickle.dumps(oj.convert(LinenModel())))
    assert products(functools.partial(model.apply, variables_of(model, TOKENS)), TOKENS) == 2


@pytest.mark.parametrize("kind", ["nnx", "linen"])
def test_dtypes_stay_and_an_fp32_kernel_is_not_rounded_first(kind):
    if kind == "nnx":
        graph, parameters = nnx.split(oj.convert(made(functools.partial(nnx.Linear, 16, 4, dtype=jnp.bfloat16))))
        call = lambda parameters: nnx.merge(graph, parameters)(X)  # noqa: E731
    else:
        model = oj.convert(linen.Dense(4, dtype=jnp.bfloat16))
        parameters, call = variables_of(model, X), lambda parameters: model.apply(parameters, X)
    assert jax.eval_shape(call, parameters).dtype == jnp.bfloat16
    assert "xbf16>" not in [
        line.split("tensor<16x4")[-1][:6] for line in jax.jit(call).lower(parameters).as_text().splitlines()
    ]


class Stack(nnx.Module):
    def __init__(self, rngs):
        self.layers = nnx.vmap(lambda key: nnx.Linear(16, 16, rngs=nnx.Rngs(key)))(jax.random.split(rngs(), 3))

    def __call__(self, x):
        return nnx.scan(lambda x, layer: layer(x), out_axes=nnx.Carry)(x, self.layers)


@slow
def test_scanned_nnx_layers_each_get_a_state_and_lose_it_again():
    model = oj.convert(made(Stack), "fp8_delayed")
    before = jax.tree.structure(nnx.state(model, nnx.Param))

    @nnx.jit
    def train(model):
        nn.update_scaling(model, nnx.grad(lambda m: m(X).sum(), argnums=nnx.DiffState(0, nn.TRAINED))(model))

    train(model)
    largest = np.abs(model.layers.kernel[...]).max((1, 2))
    assert_close(model.layers.dot_general.scaling.factors[...][:, 1, 0], 448 / largest)
    oj.convert(model, "nvfp4")
    assert jax.tree.structure(nnx.state(model)) == before
    jax.eval_shape(jax.grad(lambda model: model(X).sum()), model)


def _along_axis_one(count):
    def build(rngs):
        keys = jax.random.split(rngs(), count)
        return nnx.vmap(lambda key: nnx.Linear(16, 16, rngs=nnx.Rngs(key)), out_axes=1)(keys)

    return oj.convert(made(build), "fp8_delayed")


@slow
@pytest.mark.parametrize(("count", "axis"), [(2, 0), (3, 1)])
def test_kernels_may_be_stacked_along_another_axis(count, axis):
    """As MaxText's are. A stack of three states has the same shape along either axis."""
    axes = nnx.Carry, nnx.StateAxes({nnx.Param: 1, ...: axis})
    run = functools.partial(nnx.scan(lambda x, layer: layer(x), in_axes=axes, out_axes=nnx.Carry), X)

    @nnx.jit
    def train(model):
        loss, grads = nnx.value_and_grad(lambda m: (run(m) ** 2).sum(), argnums=nnx.DiffState(0, nn.TRAINED))(model)
        nn.update_scaling(model, grads)
        return loss

    model = _along_axis_one(count)
    assert float(train(model)) == pytest.approx(float(train(model)), rel=0.05)
    assert model.dot_general.scaling.history[...][..., :2].all()


def test_states_that_are_stacked_along_another_axis_are_refused():
    state = jax.tree.map(lambda x: np.stack([x] * 4, 1), oj.DelayedState.create())
    with pytest.raises(ValueError, match="must be stacked along axis 0"):
        state.update(state)


@slow
def test_nnx_can_tabulate_a_converted_model():
    assert "kernel: float32[16,2,8]" in nnx.tabulate(
        oj.convert(made(Block), "fp8_delayed"), X, console_kwargs={"width": 400, "force_terminal": False}
    )


@slow
def test_scanned_linen_layers_each_get_a_state():
    class Layer(linen.Module):
        @linen.compact
        def __call__(self, x, _):
            return linen.Dense(16)(x), None

    collection = "_overwrite_with_gradient"
    scan = functools.partial(linen.scan, Layer, split_rngs={"params": True}, length=3)
    model = oj.convert(scan(variable_axes={"params": 0, collection: 0})(), "fp8_delayed")
    variables = variables_of(model, X, None)
    variables[collection] = jax.tree.map(np.zeros_like, variables[collection])
    found = jax.jit(jax.grad(lambda variables: model.apply(variables, X, None)[0].sum()))(variables)[collection]
    assert_close(
        found["Dense_0"]["scaling"][:, 1, 0, 1025], np.abs(variables["params"]["Dense_0"]["kernel"]).max((1, 2))
    )
    outer, report = linen.Sequential([scan(variable_axes={"params": 0})()]), []
    variables_of(oj.convert(outer, report=report.append), X, None)
    assert report[-1].reason == "94.1% of its 816 weights are converted"
    with pytest.raises(ValueError, match="variable_axes of any scan"):
        variables_of(oj.convert(scan(variable_axes={"params": 0})(), "fp8_delayed"), X, None)


def reasons(model, **options):
    report = []
    oj.convert(model, report=report.append, **options)
    return {name: reason for name, _, reason in report[:-1]}


def abstract(**layers):
    return nnx.eval_shape(lambda: nnx.Dict({name: build(rngs=nnx.Rngs(0)) for name, build in layers.items()}))


def linear(*sizes, **options):
    return functools.partial(nnx.Linear, *sizes, **options)


def test_what_is_left_alone_and_what_a_filter_can_take():
    model = abstract(
        gate=linear(16, 4),
        wg=linear(16, 32),
        lm_head=linear(16, 8),
        lora_a=linear(16, 2),
        exact=linear(4, 4, precision="highest"),
        own=linear(4, 4, dot_general=lambda *_, **__: None),
        complex=linear(4, 4, param_dtype=jnp.complex64),
        subclass=functools.partial(type("Own", (nnx.Linear,), {"__call__": lambda _, x: x}), 4, 4),
        ours=functools.partial(nn.MoE, 2, 4, 4, 1),
    )
    obstacles = {
        "own": "it has a product of its own",
        "complex": "it is complex64",
        "subclass": "it has a __call__ of its own",
    }
    assert reasons(model, recipe="mxfp8") == obstacles | {
        "gate": "it is a router",
        "wg": "linear 16 -> 32",
        "lm_head": "it is the output head",
        "lora_a": "it is an adapter",
        "exact": "it asks for the highest precision",
        "ours.experts": "experts",
        "ours.router": "it is a router",
    }
    assert model.ours.recipe.fprop[0].scale == "e8m0"
    taken = reasons(model, filter=lambda name, module: name != "wg")
    assert taken.items() >= {**obstacles, "gate": "linear 16 -> 4", "wg": "the filter refuses it"}.items()


def test_on_a_gpu_only_layers_that_gain_are_taken(monkeypatch):
    model = abstract(small=linear(1024, 1024), large=linear(2048, 2048))
    monkeypatch.setattr(jax, "default_backend", lambda: "gpu")
    monkeypatch.setattr(bridge, "refusal", lambda _: "no kernels")
    assert reasons(model)["large"] == "no kernels"
    monkeypatch.setattr(bridge, "refusal", lambda _: None)
    assert reasons(model) == {"small": "1024 -> 1024 is too small to gain", "large": "linear 2048 -> 2048"}


def test_it_warns_of_what_it_misses():
    conv = functools.partial(nnx.Conv, 8, 8, (3,))
    with pytest.warns(
        UserWarning, match=r"could not take 71% .* conv: left alone, its kernel \[3, 8, 8\] is used by Conv's"
    ):
        oj.convert(abstract(conv=conv, layer=linear(8, 8)))
    with pytest.warns(UserWarning, match="changed nothing in the model: head: left alone, it is the output head"):
        oj.convert(abstract(head=linear(8, 8)))
    with pytest.warns(UserWarning, match="changed nothing in the model: it has no linear layers"):
        variables_of(oj.convert(linen.LayerNorm()), X)


def test_it_warns_of_an_nnx_model_behind_a_bridge():
    with pytest.warns(UserWarning, match=r"changed nothing in the model: .*kernel \[.*\] is used by ToLinen's"):
        variables_of(oj.convert(nnx.bridge.to_linen(Block)), X)


def test_the_base_of_a_lora_layer_is_converted():
    layer = oj.convert(made(functools.partial(nnx.LoRALinear, 16, 8, lora_rank=1)), report=print)
    assert_close(layer(X), oj.dense(X, layer.kernel[...], layer.bias[...]) + layer.lora(X))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        ({"model": {}}, TypeError, "model must be a flax.nnx.Module or"),
        ({"recipe": "fp7"}, ValueError, "recipe must be one of"),
        ({"filter": "mlp"}, TypeError, "filter must be a function"),
        ({"report": True}, TypeError, "report must be a function"),
        ({"filter": lambda name, _: 1 / (name == "a")}, ZeroDivisionError, "division"),
    ],
)
def test_bad_arguments_change_nothing(options, error, message):
    model = abstract(a=linear(4, 4), b=linear(4, 4))
    with pytest.raises(error, match=message):
        oj.convert(**{"model": model} | options)
    assert model.a.dot_general is jax.lax.dot_general


@slow
def test_the_timed_step_learns_as_bf16_does():
    plain, *others = pytest.importorskip("jax_step").main(["tiny"])
    for losses in others:
        assert losses != plain
        assert losses[::10] == pytest.approx(plain[::10], rel=0.02)
        assert losses[-1] < losses[0] - 1
