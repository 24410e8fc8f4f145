"""Stand-ins for the allocator, on any device: one with guard bands, one that runs out, and one that counts."""

import contextlib
from unittest import mock

import torch
from torch.multiprocessing.reductions import StorageWeakRef
from torch.utils import _pytree
from torch.utils._python_dispatch import TorchDispatchMode

from octavo.hopper import program, workspace

POISON = 0xFF
"""NaN in every floating-point format, and -1 as an integer."""

# Longer than a row of any tensor that is guarded, and a multiple of the allocators' alignment.
_BAND = 16384
_WORDS = {1: torch.uint8, 2: torch.int16, 4: torch.int32, 8: torch.int64}
_aten = torch.ops.aten
_UNWRITTEN = {_aten.empty, _aten.empty_like, _aten.empty_strided, _aten.new_empty, _aten.new_empty_strided}


def bits(x):
    return x.detach().view(_WORDS[x.itemsize])


def tensors(tree):
    return [leaf for leaf in _pytree.tree_leaves(tree) if isinstance(leaf, torch.Tensor)]


def _settle(device):
    """Wait until backward's thread has dropped what it last worked on, which it may do after an error has come back."""
    torch.ones((), device=device, requires_grad=True).neg().backward()


def requested_bytes():
    """Return the bytes of all tensors on the GPU, without the allocator's rounding."""
    _settle("cuda")
    return torch.cuda.memory_stats()["requested_bytes.all.current"]


def _memory(x):
    """Return all the bytes of x's storage."""
    return torch.empty(0, dtype=torch.uint8, device=x.device).set_(x.untyped_storage())


class _Allocations(TorchDispatchMode):
    """Shows `allocated` each new tensor, in backward's threads too."""

    def __enter__(self):
        self._patches = contextlib.ExitStack()
        # Under a mode that it sees, Octavo calls its backends as opaque ops, and no mode sees inside those.
        self._patches.enter_context(mock.patch.object(torch._C, "_len_torch_dispatch_stack", lambda: 0))
        return super().__enter__()

    def __exit__(self, *error):
        self._patches.close()
        return super().__exit__(*error)

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **kwargs or {})
        if op is _aten.lift_fresh.default or not any(each.alias_info for each in op._schema.returns):
            for tensor in [result] if isinstance(result, torch.Tensor) else tensors(result):
                if tensor.numel() and not tensor.is_meta and op is not _aten._unsafe_view.default:
                    self.allocated(tensor, op.overloadpacket not in _UNWRITTEN)
        self.ran(op, args, result)
        return result

    def allocated(self, tensor, written):
        pass

    def ran(self, op, args, result):
        pass


def _place_apart(scratch, results, allocate):
    return [(allocate(buffer.size), 0) for buffer in scratch]


class Guards(_Allocations):
    """Gives each new tensor memory of its exact size between two bands of poison, and poisons the empty ones.

    So a stray read or an unwritten element gives NaN, and `check` finds a stray write. A kernel gets nothing but
    addresses, and in this mode a tensor without bands refuses to give its own.

    `inputs` and `outputs` are trees of the caller's tensors, which are moved between bands too. While `apart`, each
    scratch buffer of a Hopper program is a tensor of its own.
    """

    apart = True

    def __init__(self, inputs=(), outputs=()):
        super().__init__()
        self._buffers, moved = {}, {}
        for tensor in tensors((inputs, outputs)):
            if tensor.numel() and tensor.untyped_storage().data_ptr() not in self._buffers:
                old = tensor.untyped_storage()
                _, new = moved.get(old.data_ptr()) or moved.setdefault(old.data_ptr(), (old, self._fence(tensor, True)))
                tensor.set_(new, tensor.storage_offset(), tensor.shape, tensor.stride())
        self._given = {start: (whole, whole.clone()) for start, whole in self._buffers.items()}
        self._outputs = [(bits(tensor), bits(tensor).clone()) for tensor in tensors(outputs)]

    def __enter__(self):
        address = torch.Tensor.data_ptr

        def guarded_address(tensor):
            guarded = not tensor.numel() or tensor.untyped_storage().data_ptr() in self._buffers
            assert guarded, f"a tensor of shape {list(tensor.shape)} has no guard bands"
            return address(tensor)

        super().__enter__()
        self._patches.enter_context(mock.patch.object(torch.Tensor, "data_ptr", guarded_address))
        # A program keeps the `data_ptr` and the places that it was traced with.
        program.variants.cache_clear()
        self._patches.callback(program.variants.cache_clear)
        if self.apart:
            self._patches.enter_context(mock.patch.object(workspace, "place", _place_apart))
            self._patches.enter_context(mock.patch.object(program, "_SCRATCH_ALIGNMENT", 1))
        return self

    def allocated(self, tensor, written):
        tensor.set_(self._fence(tensor, written), tensor.storage_offset(), tensor.shape, tensor.stride())

    def _fence(self, tensor, written):
        size = tensor.untyped_storage().nbytes()
        whole = torch.full((size + 2 * _BAND,), POISON, dtype=torch.uint8, device=tensor.device)
        if written:
            whole[_BAND:-_BAND] = _memory(tensor)
        storage = whole.untyped_storage()[_BAND : _BAND + size]
        self._buffers[storage.data_ptr()] = whole
        return storage

    def check(self):
        """Put the outputs' first values back, and assert that nothing else was written. Call it outside the mode."""
        for output, first in self._outputs:
            output.copy_(first)
        made = [whole for start, whole in self._buffers.items() if start not in self._given]
        self._buffers = {start: whole for start, (whole, _) in self._given.items()}
        if self._given:
            now, before = map(torch.cat, zip(*self._given.values(), strict=True))
            assert torch.equal(now, before), "an input was written, or the memory around a caller's tensor"
        for device in {whole.device for whole in made}:
            near = [whole for whole in made if whole.device == device]
            bands = torch.stack([band for whole in near for band in (whole[:_BAND], whole[-_BAND:])])
            for band in (bands != POISON).any(1).nonzero().flatten().tolist():
                size = len(near[band // 2]) - 2 * _BAND
                raise AssertionError(f"a write {('before', 'past')[band % 2]} a buffer of {size} bytes")


class Shortage(_Allocations):
    """Runs out of memory after `allowed` allocations."""

    def __init__(self, allowed):
        super().__init__()
        self.allowed = allowed

    def allocated(self, tensor, written):
        self.allowed -= 1
        if self.allowed < 0:
            raise torch.OutOfMemoryError("out of memory, on purpose")


class Meter(_Allocations):
    """Counts PyTorch's operations, their arithmetic and the bytes that they allocate."""

    def __init__(self):
        super().__init__()
        self._made = []
        self.counts = {"operations": 0, "arithmetic": 0, "bytes": 0}

    def allocated(self, tensor, written):
        storage = tensor.untyped_storage()
        self.counts["bytes"] += storage.nbytes()
        self._made.append((StorageWeakRef(storage), storage.nbytes(), tensor.device.type))

    def held(self, device):
        """Return how many of those bytes on a kind of device have not been freed."""
        _settle(device)
        return sum(size for storage, size, kind in self._made if kind == device and not storage.expired())

    def ran(self, op, args, result):
        if op.is_view or op.overloadpacket in _UNWRITTEN:
            return
        terms = args[0].shape[-1] if op.overloadpacket in (_aten.mm, _aten.bmm) else 1
        self.counts["operations"] += 1
        self.counts["arithmetic"] += terms * sum(tensor.numel() for tensor in tensors(result))
