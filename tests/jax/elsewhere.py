"""A new process for `test_export`: runs the programs in a folder, and saves their results beside them."""

import pickle
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
from jax.experimental import serialize_executable

import octavo.jax as oj


def step(inputs):
    def loss(inputs):
        hidden = oj.dense(inputs["x"], inputs["kernel"])
        y = oj.moe(hidden, *(inputs[name] for name in ("expert_ids", "expert_weights", "gate_up", "down")))
        return jnp.sin(y.astype(jnp.float32)).sum()

    return {name: x for name, x in jax.grad(loss, allow_int=True)(inputs).items() if name != "expert_ids"}


def placed(platform, inputs, kind, specs):
    devices = jax.devices(platform)[: 1 if kind is None else 4]
    if kind is None:
        return devices, jax.device_put(inputs, devices[0])
    mesh = jax.make_mesh((2, 2), ("d", "m"), (jax.sharding.AxisType[kind],) * 2, devices=devices)
    return devices, {
        name: jax.device_put(x, jax.NamedSharding(mesh, jax.P(*specs[name]))) for name, x in inputs.items()
    }


def cache_in(folder):
    return {"jax_compilation_cache_dir": str(folder / "cache"), "jax_persistent_cache_min_compile_time_secs": 0}


def main(folder):
    settings, *case = pickle.loads((folder / "case").read_bytes())
    for name, value in settings.items():
        jax.config.update(name, value)
    if case[0] == "cpu":
        from tests.jax import emulated

        emulated.stand_in(emulated.Emulated())
    (devices, inputs), hits = placed(*case), []
    compiled = pickle.loads((folder / "compiled").read_bytes())
    results = {
        "exported": jax.export.deserialize(bytearray((folder / "exported").read_bytes())).call(inputs),
        "compiled": serialize_executable.deserialize_and_load(*compiled, case[0], devices)(inputs),
    }
    jax.monitoring.register_event_listener(lambda event, **_: hits.append(event.endswith("cache_hits")))
    results["cached"] = jax.jit(step)(inputs)
    (folder / "results").write_bytes(pickle.dumps((jax.device_get(results), sum(hits))))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
