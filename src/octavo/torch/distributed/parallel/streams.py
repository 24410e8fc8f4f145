"""Random numbers that are the same on all ranks, or independent on each, however the ranks were seeded."""

import contextlib
import hashlib
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.distributed.device_mesh import DeviceMesh

from octavo.recipes import Recipe
from octavo.torch import _private, host
from octavo.torch.distributed.parallel import shards
from octavo.torch.nn.base import QuantizedModule
from octavo.torch.ops.linear.options import resolve
from octavo.torch.ops.quantize.api import draw_seed


class Streams:
    """Hooks that seed the default generator anew while a module runs: alike on all ranks if `shared`, or else apart.

    The seed follows from the generator's state, which is on the host, so recompute finds the same one.
    """

    def __init__(self, module: nn.Module, mesh: DeviceMesh, shared: bool) -> None:
        self.mesh, self.shared = mesh, shared
        # Whether the last call found the ranks' own generators fit to use, as a captured graph has to.
        self._fit = False
        self._saved: tuple[torch.Generator, Tensor] | None = None
        module.register_forward_pre_hook(self._enter)
        module.register_forward_hook(self._exit, always_call=True)

    @shards.eager
    def _enter(self, module: nn.Module, *_: Any) -> None:
        if self.mesh.size() == 1 or not any(_may_draw(part) for part in module.modules()):
            return
        device = torch.device(self.mesh.device_type)
        if device.type == "cuda" and torch.cuda.is_current_stream_capturing():
            if not self._fit:
                raise RuntimeError(
                    f"a CUDA graph cannot reseed this {type(module).__name__}'s random numbers; "
                    f"seed the ranks {'alike' if self.shared else 'apart'}, and run it once before the capture"
                )
            return
        generator = _generator(device)
        told = host.exchange(self.mesh.get_group(), [generator.initial_seed(), _seed(generator.get_state(), 0)])
        seeds, states = zip(*told, strict=True)
        self._fit = len(set(states)) == 1 if self.shared else len(set(seeds)) == len(seeds)
        if not self._fit:
            # The generator moves on, so the next call has another seed.
            draw_seed(None, device)
            self._saved = generator, generator.get_state()
            generator.manual_seed(states[0] if self.shared else _seed(self._saved[1], self.mesh.get_local_rank()))

    @shards.eager
    def _exit(self, *_: Any) -> None:
        if self._saved is not None:
            (generator, state), self._saved = self._saved, None
            generator.set_state(state)


@contextlib.contextmanager
def apart(device: torch.device, rank: int) -> Iterator[None]:
    """Give each rank random numbers of its own inside the block."""
    draw_seed(None, device)
    generator = _generator(device)
    state = generator.get_state()
    generator.manual_seed(_seed(state, rank))
    try:
        yield
    finally:
        generator.set_state(state)


def _generator(device: torch.device) -> torch.Generator:
    if device.type == "cpu":
        return torch.default_generator
    return torch.cuda.default_generators[torch.cuda.current_device() if device.index is None else device.index]


def _seed(state: Tensor, rank: int) -> int:
    digest = hashlib.blake2b(state.numpy().tobytes(), digest_size=7, salt=rank.to_bytes(8, "little")).digest()
    return int.from_bytes(digest, "little")


def _may_draw(module: nn.Module) -> bool:
    """Whether the module itself may draw random numbers. Of a stranger's, only its mode is known."""
    if isinstance(module, QuantizedModule):
        recipe = resolve(module.recipe)
        return recipe.stochastic_rounding if isinstance(recipe, Recipe) else recipe is not None
    if not module.training:
        return False
    # FSDP gives a module a class of its own, so the bases count too.
    packages = {kind.__module__.partition(".")[0] for kind in type(module).__mro__}
    if isinstance(module, nn.RReLU) or packages - {"torch", "octavo", "abc", "builtins"}:
        return True
    rate = module.p if _private.is_dropout(module) else getattr(module, "dropout", 0)
    return isinstance(rate, int | float) and rate > 0
