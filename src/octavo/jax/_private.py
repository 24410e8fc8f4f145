"""Every use of JAX's private and experimental APIs.

Each is imported when its feature runs, so that a release of JAX which moves one breaks only that feature.
"""

import contextlib
import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
from jax.interpreters import mlir


def allow_export(target: str) -> None:
    """For `jax.export`, which refuses other libraries' targets since they might misread an old program. Ours check."""
    with contextlib.suppress(ImportError):
        from jax._src.export._export import _CUSTOM_CALL_TARGETS_GUARANTEED_STABLE

        _CUSTOM_CALL_TARGETS_GUARANTEED_STABLE.add(target)


def vmapped_axes() -> frozenset[str]:
    """For meshes: the Explicit axes that an enclosing `vmap` runs along."""
    from jax._src.core import get_axis_env

    return frozenset(get_axis_env().explicit_mesh_axis_names)


def register_partitioner(target: str, partition: Callable[..., Any]) -> None:
    """For Auto axes: have XLA replace each call of `target` with one device's program.

    `partition` takes the call's text, and the shapes and shardings of its operands and then its results. It returns
    the program's bytecode, and the shardings in which that takes the operands and gives the results.
    """

    def replace(shapes: Any, shardings: Any, shape: Any, sharding: Any, text: bytes) -> Any:
        several = shape.is_tuple()
        results = (shape.tuple_shapes(), sharding.tuple_elements()) if several else ([shape], [sharding])
        program, inputs, outputs = partition(text, shapes, shardings, *results)
        return program, inputs, sharding.tuple_sharding(shape, outputs) if several else outputs[0]

    # A process that only loads a program needs this too, so it runs on import, and must not break that.
    with contextlib.suppress(ImportError):
        from jax._src.xla_bridge import register_plugin_callbacks
        from jaxlib.xla_client import register_custom_call_partitioner

        # Only the partitioner before Shardy calls the other two.
        functions: Any = lambda *_: None, replace, lambda *_: None
        register_custom_call_partitioner(target, *functions)
        register_plugin_callbacks(functools.partial(register_custom_call_partitioner, target, *functions))


def partitioned(context: Any, target: str, text: str, operands: Any, *sides: Sequence[Sequence[str]]) -> Any:
    """For Auto axes: lower a call of `target`, with a Shardy rule that labels the operands' and results' dimensions."""
    from jax._src.custom_partitioning_sharding_rule import ArrayMapping, SdyShardingRule, sdy_sharding_rule_to_mlir

    lower = jax.ffi.build_ffi_lowering_function(
        target, backend_config=text, api_version=2, skip_ffi_layout_processing=True
    )
    call = lower(context, *operands)
    rule = SdyShardingRule(*(tuple(ArrayMapping(*labels) for labels in side) for side in sides))
    types = [[value.type for value in side] for side in (operands, call.results)]
    call.attributes["sdy.sharding_rule"] = sdy_sharding_rule_to_mlir(rule, *types)
    return call.results


def slices(sharding: Any, shape: Sequence[int], devices: int) -> Sequence[Sequence[slice]]:
    """For Auto axes: each device's part of an array with one of XLA's shardings."""
    from jax._src.op_shardings import op_sharding_to_indices

    return op_sharding_to_indices(sharding, shape, devices)


def compilers_sharding(sharding: jax.NamedSharding, ndim: int) -> Any:
    """For Auto axes: a sharding as XLA has it."""
    return sharding._to_xla_hlo_sharding(ndim)


def bytecode(body: Callable[..., Any], operands: Sequence[Any], mesh: Any, platforms: Sequence[str]) -> bytes:
    """For Auto axes: the program of one device, whose collectives run over the mesh's axes."""
    from jax._src.core import extend_axis_env_nd
    from jax._src.interpreters.mlir import build_mlir_module_helper
    from jax._src.sharding_impls import SPMDAxisContext

    with extend_axis_env_nd(mesh.shape.items()):
        jaxpr, axes = jax.make_jaxpr(body)(*operands), SPMDAxisContext(mesh, frozenset(mesh.axis_names))
        module = build_mlir_module_helper(jaxpr, name="shard", platforms=platforms, backend=None, axis_context=axes)
    return mlir.module_to_bytecode(module)


def einsum(dot_general: Callable[..., Any], *arguments: Any, **options: Any) -> Any:
    """For `einsum`: JAX's own, on another `dot_general`. Its `jit` would keep that function, and the tracers in it."""

    def compiled(*operands: Any, **keywords: Any) -> Any:
        with jax.disable_jit(False):
            return dot_general(*operands, **keywords)

    with jax.disable_jit():
        return jax.numpy.einsum(*arguments, _dot_general=compiled, **options)
