"""A program holds its plans as data: another process runs it, and a plan that is not right is refused."""

import functools
import os
import pickle
import re
import subprocess
import sys
import zlib
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
from jax.experimental import serialize_executable
from jax.experimental.compilation_cache import compilation_cache

import octavo.jax as oj
from octavo.hopper.kernel import Kernel
from octavo.hopper.program import Launch
from octavo.jax import bridge, spelling
from tests.jax import elsewhere, meshes
from tests.jax.meshes import assert_close, values
from tests.jax.test_sharded_layers import MOE

INPUTS = MOE | {"x": values(32, 128, dtype=jnp.bfloat16), "kernel": values(128, 64) / 8}
INPUTS = {name: x for name, x in INPUTS.items() if "bias" not in name}
SPECS = dict.fromkeys(INPUTS, ("d",)) | {"kernel": (), "gate_up": ("m",), "down": ("m",)}
X, KERNEL = values(8, 128, dtype=jnp.bfloat16), values(128, 16)
# Plans that a release wrote, and that every later one must run: `dense(X, KERNEL)`, and the same on Auto axes.
LAUNCH = """
[{"partial":[{"function":"jax.ops.plans.executor._sequence"},[[{"function":"plan.linear.plan"},
{"plan.layer.Signature":{"recipe":"e4m3:1:128:pow2,e4m3:128:128:pow2,e4m3:1:128:pow2,e4m3:128:128:pow2,e4m3:1:128:pow2,e4m3:128:128:pow2,,False,False,False,False",
"dtype":"bf16","inputs":["bf16","f32",null,null,null,null,null,null],"grads":[null,null,null],"axis":-2}},false,[0]],
[8,128,16,1]],{"dict":[]}]},{"list":[{"array":["bfloat16",8,128]},{"array":["float32",128,16]},null,null,null,null,
null,null]},{"list":[{"array":["bfloat16",8,16]}]}]
"""
SHARDED = """
[[[{"function":"jax.ops.dense.sharded.dense"},
[{"Recipe":"e4m3:1:128:pow2,e4m3:128:128:pow2,e4m3:1:128:pow2,e4m3:128:128:pow2,e4m3:1:128:pow2,e4m3:128:128:pow2,,False,False,False,False"},
{"jax.mesh.collective.Ring":{}},{"dtype":"float32"},1],[{"array":["bfloat16",8,128]},{"array":["float32",128,16]},null,
null,null]],[false,null],[]],[2,1],["d","m"],["cpu"],["88a076ef85e3c063","",false]]
"""


@pytest.fixture
def settings(tmp_path):
    ours = elsewhere.cache_in(tmp_path)
    shared = "jax_num_cpu_devices", "jax_disable_most_optimizations", "jax_traceback_in_locations_limit"
    before = {name: jax.config.values[name] for name in (*ours, *shared)}

    def use(settings):
        for name in ours:
            jax.config.update(name, settings[name])
        compilation_cache.reset_cache()

    use(ours)
    yield before | ours
    use(before)


@pytest.mark.timeout(200)
@pytest.mark.parametrize("kind", [None, "Auto", "Explicit"])
def test_a_new_process_runs_what_was_exported_compiled_or_cached(slow_hopper_target, settings, tmp_path, kind):
    platform = slow_hopper_target.device
    if kind and len(jax.devices(platform)) < 4:
        pytest.skip("needs four devices")
    if (kind, platform) == (None, "cpu"):
        pytest.skip("the meshes cover this")
    inputs = elsewhere.placed(platform, INPUTS, kind, SPECS)[1]
    step = jax.jit(functools.wraps(elsewhere.step)(lambda inputs: elsewhere.step(inputs)))
    with jax.default_device(None):
        compiled = step.lower(inputs).compile()
    assert compiled.as_text().count(f'target="{bridge.TARGET}"') >= 4 and "all-gather" not in compiled.as_text()
    (tmp_path / "case").write_bytes(pickle.dumps((settings, platform, INPUTS, kind, SPECS)))
    (tmp_path / "exported").write_bytes(jax.export.export(step, platforms=[platform])(inputs).serialize())
    (tmp_path / "compiled").write_bytes(pickle.dumps(serialize_executable.serialize(compiled)))
    root = Path(__file__).parents[2]
    environment = os.environ | {"PYTHONPATH": str(root / "src")}
    subprocess.run([sys.executable, "-m", elsewhere.__name__, tmp_path], cwd=root, env=environment, check=True)
    results, hits = pickle.loads((tmp_path / "results").read_bytes())
    assert_close(results, dict.fromkeys(results, compiled(inputs)), 0)
    assert hits == 1


def _grouped(inputs):
    def loss(x, kernel):
        return oj.grouped_dense(x, kernel, jnp.int32([1, 0, 2, 1]), kernel[:, 0], recipe="mxfp8").sum()

    return jax.grad(loss, (0, 1))(inputs["x"][:, :64], inputs["gate_up"].reshape(4, 64, 64))


def _block(inputs):
    def loss(x, kernel):
        heads = x.reshape(1, -1, 2, 64)
        y = oj.attention(heads, heads, heads, causal=True).reshape(x.shape)
        kernels = jnp.tile(kernel, 4), jnp.tile(kernel, 2)
        y = oj.layernorm_mlp(y, kernel[:, 0], None, kernels, activation="swiglu", norm_type="rmsnorm")
        return oj.linear_cross_entropy(y, kernel, inputs["expert_ids"][:, 0] + 1)

    return jax.grad(loss, (0, 1))(inputs["x"], inputs["kernel"])


@pytest.mark.slow
@pytest.mark.parametrize("step", [elsewhere.step, _grouped, _block], ids=["dense and moe", "grouped", "block"])
def test_a_symbolic_batch_takes_any_value(target, step):
    if target.device == "cpu" and (target.backend == "reference") != (step is _grouped):
        pytest.skip("on a CPU, one backend for each saves time")
    (batch,), rows = jax.export.symbolic_shape("b"), ("x", "expert_ids", "expert_weights")
    shapes = INPUTS | {name: jax.ShapeDtypeStruct((batch, INPUTS[name].shape[1]), INPUTS[name].dtype) for name in rows}
    step = jax.jit(functools.partial(step))
    exported = jax.export.export(step, platforms=[target.device])(shapes)
    for count in (5, 32)[target.backend == "hopper" :: -1]:
        inputs = INPUTS | {name: INPUTS[name][:count] for name in rows}
        assert_close(exported.call(inputs), step(inputs), 0)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
def test_a_machine_with_no_gpu_exports_the_kernels_for_an_abstract_mesh(monkeypatch, kind):
    monkeypatch.setenv("OCTAVO_BACKEND", "hopper")
    monkeypatch.setattr(bridge, "_gpu_refusal", lambda: "there is none")
    mesh = jax.sharding.AbstractMesh((16, 1), ("d", "m"), tuple(meshes.KINDS[kind]))
    x = jax.ShapeDtypeStruct((64, 128), X.dtype, sharding=jax.NamedSharding(mesh, jax.P("d")))
    exported = jax.export.export(jax.jit(lambda x: oj.dense(x, KERNEL)), platforms=["cuda"])(x)
    assert exported.nr_devices == 16
    assert ("octavo_sharded" if kind == "auto" else bridge.TARGET) in exported.mlir_module()


@pytest.mark.usefixtures("on_the_cpu")
def test_a_users_activation_on_auto_axes_is_refused_where_it_could_not_work():
    inputs = {name: meshes.put(meshes.mesh("auto", 2, 1), x, "") for name, x in INPUTS.items() if name in MOE}
    inputs |= {"x": inputs["x"][:, :64], "gate_up": inputs["gate_up"].reshape(4, 64, 64)}

    def layer(activation):
        return jax.jit(functools.partial(oj.moe, recipe=None, activation=lambda h: activation(h[:, ::2])))

    with pytest.raises(NotImplementedError, match="cannot be written into a program; use Explicit"):
        jax.export.export(layer(jnp.tanh))(**inputs)
    with pytest.raises(jax.errors.JaxRuntimeError, match="an activation must make no callback"):
        layer(lambda h: jax.pure_callback(np.tanh, spelling.types(h), h))(**inputs)


@pytest.mark.parametrize("kind", ["auto", "explicit"])
@pytest.mark.parametrize("step", [elsewhere.step, _block], ids=["dense and moe", "block"])
def test_symbolic_sizes_on_a_mesh_are_refused(kind, step):
    (batch,), rows = jax.export.symbolic_shape("b"), ("x", "expert_ids", "expert_weights")
    shapes = INPUTS | {name: jax.ShapeDtypeStruct((batch, INPUTS[name].shape[1]), INPUTS[name].dtype) for name in rows}
    with jax.set_mesh(meshes.mesh(kind, 2, 1)), pytest.raises(NotImplementedError, match="cannot have symbolic sizes"):
        jax.export.export(jax.jit(step))(shapes)


def _signed(body, version=1):
    return f"{version} {zlib.crc32(body.encode())} {body}"


def _launched(text, x=X, rows=4096):
    results = [jax.ShapeDtypeStruct((8, 16), X.dtype), jax.ShapeDtypeStruct((rows, 512), jnp.uint8)]
    return np.asarray(
        jax.jit(lambda *inputs: jax.ffi.ffi_call(bridge.TARGET, results)(*inputs, plan=text))(x, KERNEL)[0]
    )


@pytest.mark.parametrize("rows", [4096, 1], ids=["enough scratch", "too little"])
def test_a_launch_of_version_1_runs(hopper_target, rows):
    assert_close(_launched(_signed(LAUNCH), rows=rows), oj.dense(X, KERNEL), 0)


@pytest.mark.usefixtures("on_the_cpu")
def test_an_op_on_auto_axes_of_version_1_runs(monkeypatch):
    monkeypatch.setattr(spelling, "write", lambda _: _signed(SHARDED))
    x = meshes.put(meshes.mesh("auto", 2, 1), X, "d")
    assert_close(jax.jit(lambda x, kernel: oj.dense(x, kernel))(x, KERNEL), oj.dense(X, KERNEL))


BAD = {
    "version 2, and this release reads 1": lambda: _launched(_signed(LAUNCH, 2)),
    "is damaged": lambda: _launched(_signed(LAUNCH).replace("128", "256")),
    'it has {"function": "os.system"}': lambda: _launched(_signed(LAUNCH.replace("plan.linear.plan", "os.system"))),
    "cannot read a plan": lambda: _launched(_signed("[" * 10**5)),
    "other results than": lambda: _launched(_signed(LAUNCH.replace("[8,128,16,1]", "[9,128,16,1]"))),
    "not those of Octavo's plan": lambda: _launched(_signed(LAUNCH), X[1:]),
}


@pytest.mark.parametrize("message", BAD)
def test_a_bad_plan_is_refused(hopper_target, message):
    with pytest.raises((jax.errors.JaxRuntimeError, ValueError), match=re.escape(message)):
        BAD[message]()


def test_no_word_of_a_plan_becomes_source_code(hopper_target, monkeypatch):
    def sequence(word, context, *_):
        context.launches.append(Launch(Kernel("clear", "maxima.cuh", word, 32), 1, [], False))

    monkeypatch.setitem(spelling._KNOWN, spelling._name(sequence), sequence)
    with pytest.raises(ValueError, match="Octavo has no kernel"):
        bridge.load(spelling.write((functools.partial(sequence, "Clear; int x"), [], [])).encode(), ())
