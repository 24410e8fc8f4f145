"""Every use of an API that PyTorch keeps private.

Each is looked up when it is called, so a release that changes one breaks only the feature that needs it. The getters
that `operator` makes cost no Python frame, but `torch.compile` cannot trace them.
"""

import contextlib
import datetime
import functools
import gc
import importlib
import operator
from collections.abc import Callable, Iterator, Sequence
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor, nn
from torch.autograd import forward_ad
from torch.nn.modules import module as registry

# Its private names have no stubs.
_torch: Any = torch

# Tensors

version: Callable[[Tensor], int] = operator.attrgetter("_version")
storage_id: Callable[[torch.UntypedStorage], int] = operator.attrgetter("_cdata")
# Whether it is a gradient of zeros that has no memory.
is_lazy_zero: Callable[[Tensor], bool] = operator.methodcaller("_is_zerotensor")


def alias(x: Tensor, shape: Sequence[int]) -> Tensor:
    """Return a view that does not hold its base."""
    return torch.ops.aten._unsafe_view.default(x, shape)


def mark_copy_on_write(x: Tensor) -> None:
    torch._lazy_clone(x)


def is_copy_on_write(x: Tensor) -> bool:
    return _torch._C._is_cow_tensor(x)


def without_memory(kind: Any, shape: Sequence[int], dtype: torch.dtype, device: torch.device) -> Any:
    """Return a tensor of a subclass whose `__torch_dispatch__` serves every op."""
    return _torch.Tensor._make_wrapper_subclass(kind, shape, dtype=dtype, device=device)


def without_subclasses() -> Any:
    """Return a context in which no subclass's `__torch_function__` is called."""
    return torch._C.DisableTorchFunctionSubclass()


def without_dispatch() -> Any:
    """Return a context in which no `__torch_dispatch__` is called."""
    return _torch._C._DisableTorchDispatch()


def without_memory_like(kind: Any, like: Tensor, device: torch.device) -> Any:
    """`without_memory`, with the strides and the offset of `like` too."""
    layout = like.shape, like.stride(), like.storage_offset()
    return _torch.Tensor._make_wrapper_subclass(kind, *layout, dtype=like.dtype, device=device)


def written_arguments(op: Any, args: Sequence[Any], kwargs: dict[str, Any]) -> list[Any]:
    """Return the tensors that a dispatched op writes to."""
    given = dict(zip((each.name for each in op._schema.arguments), args, strict=False)) | kwargs
    names = [each.name for each in op._schema.arguments if each.alias_info and each.alias_info.is_write]
    return tree_flatten([given.get(name) for name in names])[0]


def is_cast(op: Any) -> bool:
    """Whether this is the op that `Tensor.to` dispatches to."""
    return op is torch.ops.aten._to_copy.default


def give_memory(x: Tensor, values: Tensor) -> None:
    """`x.set_(values)`, which autograd does not count as a change."""
    _torch._functionalize_unsafe_set(x, values)


def raw_stream(device: int) -> int:
    """Return the current CUDA stream's handle. The public way builds an object, which takes as long as a launch."""
    return torch._C._cuda_getCurrentRawStream(device)


def sm_carveout() -> int | None:
    """Return how many SMs PyTorch's matmuls are set to leave free."""
    return torch._C._get_sm_carveout_experimental()


def spin(cycles: int) -> None:
    """Keep the current CUDA stream busy, in a kernel named spin_kernel."""
    torch.cuda._sleep(cycles)


# Kernels


def foreach(name: str, tensors: list[Tensor], *arguments: Any) -> None:
    """Call the method of this name, such as "add_", on each tensor, in few launches."""
    getattr(torch, f"_foreach_{name}")(tensors, *arguments)


def grouped_mm(a: Tensor, b: Tensor, ends: Tensor) -> Tensor:
    return torch._grouped_mm(a, b, ends)


def flash_forward(*arguments: Any, scale: float, left: int, right: int, used: Tensor | None) -> Any:
    return torch.ops.aten._flash_attention_forward(
        *arguments, scale=scale, window_size_left=left, window_size_right=right, seqused_k=used
    )


def flash_causal(q: Tensor, k: Tensor, v: Tensor, dropout: float, scale: float) -> Tensor:
    """SDPA on its flash kernel. The public way to choose that switches the others off for every thread."""
    return torch._scaled_dot_product_flash_attention(q, k, v, dropout, True, scale=scale)[0]


def flash_backward(*arguments: Any, scale: float, left: int, right: int) -> Any:
    return torch.ops.aten._flash_attention_backward(
        *arguments, scale=scale, window_size_left=left, window_size_right=right
    )


# Autograd

function_of: Callable[[Any], Any] = operator.attrgetter("_forward_cls")
sequence_number: Callable[[Any], int] = operator.methodcaller("_sequence_nr")


def apply_node(function: Any, args: Sequence[Any]) -> Any:
    """`function.apply(*args)` outside any transform, in a third of its Python. A finished one may leave wrappers."""
    unwrap = _torch._C._functorch.unwrap_if_dead
    return super(torch.autograd.Function, function).apply(*[unwrap(a) if type(a) is Tensor else a for a in args])


def apply_ordinary(function: Any, args: Sequence[Any]) -> Any:
    """`apply_node`, where `any_wrapped` is false."""
    return super(torch.autograd.Function, function).apply(*args)


def any_wrapped(tensors: Sequence[Tensor]) -> bool:
    return any(map(_torch._C._functorch.is_functorch_wrapped_tensor, tensors))


def next_sequence_number() -> int:
    return _torch.autograd._get_sequence_nr()


def running_backward() -> int | None:
    """Return the id of the backward that this call is part of, if any."""
    task = torch._C._current_graph_task_id()
    return None if task == -1 else task


def running_node() -> Any:
    return _torch._C._current_autograd_node()


def will_run(node: Any) -> bool:
    return torch._C._will_engine_execute_node(node)


def after_backward(callback: Callable[[], None]) -> None:
    torch.autograd.Variable._execution_engine.queue_callback(callback)


def inside_function() -> bool:
    """Whether this call is part of the forward of a `torch.autograd.Function`."""
    return not torch._C._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled()


def saved_tensors_are_hooked() -> bool:
    return _torch._C._autograd._top_saved_tensors_default_hooks(True) is not None


def in_checkpoint() -> bool:
    """Whether this may be either pass of either kind of checkpoint. Decoding asks often, so this is one call."""
    state = _torch._C
    if not state._is_fwd_grad_enabled() and not torch.is_inference_mode_enabled():
        return True
    return state._current_graph_task_id() != -1 or state._autograd._top_saved_tensors_default_hooks(True) is not None


# Transforms and the compiler


def transformed() -> bool:
    """Whether a transform of `torch.func` is running, or forward-mode differentiation."""
    if torch.compiler.is_compiling():
        return False
    return torch._C._are_functorch_transforms_active() or (
        forward_ad._current_level >= 0 and torch._C._is_fwd_grad_enabled()
    )


def intercepted() -> bool:
    """Whether a compiler, a dispatch mode or a transform sees the ops that run. Every op asks, so this is one call."""
    if torch.compiler.is_compiling() or torch._C._len_torch_dispatch_stack():
        return True
    return torch._C._are_functorch_transforms_active() or (forward_ad._current_level >= 0 and transformed())


def innermost_function_mode() -> Any:
    return torch.overrides._get_current_function_mode()  # type: ignore[no-untyped-call]


def allocates_plainly(index: int) -> bool:
    """Whether `empty_here` does all that `torch.empty` would on a GPU: it is current, and nothing watches or fills."""
    watched = torch._C._dispatch_tls_is_dispatch_key_included(torch._C.DispatchKey.Python)
    return not (watched or torch._C._get_deterministic_algorithms()) and torch._C._cuda_getDevice() == index


def empty_here() -> Any:
    """Return a function of a shape, strides and a dtype. It skips the dispatcher, and so takes a third of the time."""
    return torch._C._dynamo.guards._empty_strided_cuda  # type: ignore[attr-defined]


def unwrapped(x: Tensor) -> Tensor | None:
    """Return what a transform has wrapped in x, if anything."""
    return torch._C._functorch.get_unwrapped(x) if torch._C._functorch.is_functorch_wrapped_tensor(x) else None


def without_transforms() -> Any:
    return torch._C._DisableFuncTorch()


def recompile_limit(count: int) -> Any:
    """Return a context in which one function may be compiled so many times."""
    return torch._dynamo.config.patch(recompile_limit=count)


def without_donation() -> Any:
    """Return a context in which a compiled backward does not write over what forward saved."""
    return importlib.import_module("torch._functorch.config").patch(donated_buffer=False)


def never_compile(function: Callable[..., Any]) -> None:
    """Keep the compiler from starting at `function`. This is called on import, and eager code can do without it."""
    with contextlib.suppress(AttributeError):
        frames = _torch._C._dynamo.eval_frame
        skip = frames._FrameAction.SKIP
        frames.set_code_exec_strategy(function.__code__, frames._FrameExecStrategy(skip, skip))


# Trees of tensors


def tree_flatten(tree: Any) -> tuple[list[Any], Any]:
    return _torch.utils._pytree.tree_flatten(tree)


def tree_unflatten(leaves: list[Any], structure: Any) -> Any:
    return _torch.utils._pytree.tree_unflatten(leaves, structure)


def tree_map(function: Callable[..., Any], *trees: Any) -> Any:
    return _torch.utils._pytree.tree_map(function, *trees)


def register_tree(kind: type, flatten: Callable[[Any], Any], unflatten: Callable[..., Any], name: str) -> None:
    """`flatten` gives the leaves, and a context that starts with their names. This is called on import too."""

    def with_keys(node: Any) -> Any:
        leaves, context = flatten(node)
        return list(zip(map(_torch.utils._pytree.GetAttrKey, context[0]), leaves, strict=True)), context

    with contextlib.suppress(AttributeError):
        register = _torch.utils._pytree.register_pytree_node
        register(kind, flatten, unflatten, serialized_type_name=name, flatten_with_keys_fn=with_keys)


# Modules

# What activation checkpointing and the compiler add to the path of a module that they wrap.
CHECKPOINT_WRAPPER, COMPILER_WRAPPER = "_checkpoint_wrapped_module", "_orig_mod"
# A module's own tables, which unlike its public iterators keep None and duplicates, and can be written.
parameters: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_parameters")
buffers: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_buffers")
children: Callable[[nn.Module], dict[str, Any]] = operator.attrgetter("_modules")
unsaved_buffers: Callable[[nn.Module], set[str]] = operator.attrgetter("_non_persistent_buffers_set")
# What `module.compile()` left, or None.
compiled_call: Callable[[nn.Module], Any] = operator.attrgetter("_compiled_call_impl")
# The tables of `all_hooks`: a module's forward pre-hooks, its others, and the global ones.
pre_hooks: Callable[[nn.Module], dict[int, Any]] = operator.attrgetter("_forward_pre_hooks")
_KINDS_OF_HOOKS = "_forward_pre_hooks", "_forward_hooks", "_backward_pre_hooks", "_backward_hooks"
other_hooks: Callable[[nn.Module], tuple[Any, ...]] = operator.attrgetter(*_KINDS_OF_HOOKS[1:])
global_hooks = functools.partial(operator.attrgetter(*[f"_global{kind}" for kind in _KINDS_OF_HOOKS]), registry)


def shallow_copy(module: nn.Module) -> Any:
    """Return a module with the same tensors and children, in tables of its own."""
    other = object.__new__(type(module))
    tables = {key: dict(vars(module)[key]) for key in ("_parameters", "_buffers", "_modules")}
    vars(other).update(vars(module) | tables)
    return other


def is_constructed(module: nn.Module) -> bool:
    return "_modules" in vars(module)


def forward_hooks(module: nn.Module) -> list[Any]:
    return [*module._forward_pre_hooks.values(), *module._forward_hooks.values()]


def all_hooks(module: nn.Module) -> list[Any]:
    """Return the hooks that a call of `module` would run, in either direction, global ones included."""
    own = module._forward_pre_hooks, module._forward_hooks, module._backward_pre_hooks, module._backward_hooks
    forward = registry._global_forward_pre_hooks, registry._global_forward_hooks
    backward = registry._global_backward_pre_hooks, registry._global_backward_hooks
    return [hook for table in (*own, *forward, *backward) for hook in table.values()]


class Shortcut(nn.Module):
    """A module that can answer a call without gradients before PyTorch goes through its hooks, which takes longer.

    It is asked only if it has no forward hook but one pre-hook, which it is given, and no `forward` of its own.
    """

    def _shortcut(self, x: Any, hook: Any) -> Tensor | None:
        return None

    def _call_impl(self, *args: Any, **kwargs: Any) -> Any:
        if not torch.is_grad_enabled() and len(args) == 1 and not kwargs and not torch.compiler.is_dynamo_compiling():
            own = self.__dict__
            hooked = own["_forward_hooks"] or registry._global_forward_hooks or registry._global_forward_pre_hooks
            if not hooked and len(own["_forward_pre_hooks"]) == 1 and "forward" not in own:
                (hook,) = own["_forward_pre_hooks"].values()
                if (y := self._shortcut(args[0], hook)) is not None:
                    return y
        return super()._call_impl(*args, **kwargs)


def state_notes(state_dict: Any) -> dict[str, dict[str, Any]]:
    """Return what a `state_dict` notes beside its tensors, by each module's path."""
    return getattr(state_dict, "_metadata", {})


def is_dropout(module: nn.Module) -> bool:
    return isinstance(module, nn.modules.dropout._DropoutNd)


# DDP, FSDP2 and DTensor

# FSDP sets this on each module whose parameters it takes over.
FSDP_MARK = "_is_fsdp_managed_module"
ddp_parameters: Callable[[nn.Module], list[Tensor]] = operator.attrgetter("_module_parameters")
ddp_joins: Callable[[nn.Module], bool] = operator.attrgetter("_join_config.enable")


def running_ddp() -> Any:
    return nn.parallel.DistributedDataParallel._get_active_ddp_module()


def local(tensor: Tensor) -> Tensor:
    """Return this rank's shard of a `DTensor`, and any other tensor as it is."""
    return getattr(tensor, "_local_tensor", tensor)


def with_local(tensor: Any, shard: Tensor) -> Tensor:
    """Return a `DTensor` that is laid out as `tensor` is, around another shard."""
    return type(tensor)(shard, tensor._spec, requires_grad=False)


def is_plain_shard(parameter: Tensor) -> bool:
    """Whether the first FSDP has flattened it, which leaves each rank a part that looks like any other tensor."""
    return getattr(parameter, "_fsdp_flattened", False) or getattr(parameter, "_is_flat_param", False)


def has_dtensor_style(module: nn.Module) -> bool:
    """Whether one of PyTorch's own parallel styles has been applied."""
    return getattr(module, "_distribute_module_applied", False)


def fsdp_parameters(model: nn.Module) -> Iterator[tuple[Any, list[nn.Module], str, bool]]:
    """Yield FSDP2's record of each parameter in `model`, its holders, its name, and whether it stays whole."""
    for module in model.modules():
        if hasattr(type(module), "_get_fsdp_state"):
            state = module._get_fsdp_state()  # type: ignore[operator]
            # PyTorch 2.11 has at most one.
            groups = state._fsdp_param_groups if hasattr(state, "_fsdp_param_groups") else [state._fsdp_param_group]
            for group in filter(None, groups):
                whole = group.is_unsharded and not (group._reshard_after_forward or group.reshard_after_backward)
                for each in group.fsdp_params:
                    owner = each._module_info
                    yield each, [owner.module, *owner.shared_modules], owner.param_name, whole


def pipeline_stages() -> list[Any]:
    """Return those of `torch.distributed.pipelining` that live. Nothing lists them, so this searches every object."""
    base = importlib.import_module("torch.distributed.pipelining.stage")._PipelineStageBase
    return [each for each in gc.get_objects() if issubclass(type(each), base) and hasattr(each, "group_size")]


# Process groups and symmetric memory

group_devices: Callable[["dist.ProcessGroup"], list[torch.device]] = operator.attrgetter("_device_types")


def group_named(name: Any) -> "dist.ProcessGroup":
    return dist.distributed_c10d._resolve_process_group(name)


def backend_name(group: Any, device: torch.device) -> str:
    return group._get_backend(device).name()


def backend_timeout(group: Any, device: torch.device) -> datetime.timedelta:
    return group._get_backend(device).options._timeout


class _Symmetric:
    """The module of symmetric memory, for its `empty`, `rendezvous` and `get_backend`."""

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module("torch.distributed._symmetric_memory"), name)


symmetric = _Symmetric()


def has_multicast(device: int) -> bool:
    return symmetric._SymmetricMemory.has_multicast_support(torch.autograd.DeviceType.CUDA, device)


def write_one(words: Tensor, index: int) -> None:
    """Set one of the uint32 `words` to 1 from the current stream, with no kernel."""
    memory = symmetric._SymmetricMemory
    if torch.cuda.is_current_stream_capturing():
        memory.memset32(words, index, 1, 1)
    else:
        memory.stream_write_value32(words, index, 1)
