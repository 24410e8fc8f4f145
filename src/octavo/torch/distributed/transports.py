"""The ways that chunks travel. A transport serves one call, and knows nothing of GEMMs.

To gather: fill this rank's row of `slots`, call `gather`, take the chunks in the order given, and `finish`.
To reduce: `send` each chunk of `partials` once it is made, in `sending_order`, and add up the `terms`.
"""

import abc
import functools
from collections.abc import Sequence

import torch
import torch.distributed as dist
from torch import Tensor

from octavo.torch.distributed import chunks, collectives
from octavo.torch.distributed.context import CommContext
from octavo.torch.distributed.lane import Wait, no_wait


class Transport(abc.ABC):
    def __init__(self, ctx: CommContext, device: torch.device) -> None:
        self.ctx, self.device, self.rank, self.size = ctx, device, ctx.rank, ctx.size

    def ring(self, direction: int) -> list[int]:
        """Return the other ranks in an order such that, at each step, no two ranks turn to the same one."""
        return [(self.rank + direction * step) % self.size for step in range(1, self.size)]

    def slots(self, size: int) -> Tensor:
        """Return bytes [P, size]."""
        return torch.empty(self.size, size, dtype=torch.uint8, device=self.device)

    @abc.abstractmethod
    def gather(self, slots: Tensor, flags: Tensor | None = None) -> dict[int, Wait]:
        """Start to fill the other ranks' slots, and return a wait for each, in the order that they come.

        A transport with a lane also raises each rank's flag as its slot is filled.
        """

    def finish(self) -> None:  # noqa: B027
        """Hold the current stream until nothing of this rank's is under way."""

    def partials(self, sizes: Sequence[int], width: int, dtype: torch.dtype) -> Tensor:
        """Return [sum(sizes), width], for this rank's term of the sum. Each rank receives a chunk of its size."""
        self.sizes, self.spans = list(sizes), chunks.spans(sizes)
        self.outbox = self._outbox((sum(sizes), width), dtype)
        return self.outbox

    def _outbox(self, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        return torch.empty(shape, dtype=dtype, device=self.device)

    def sending_order(self) -> list[int]:
        """A rank's own chunk comes last, since it has no way to go."""
        return [*self.ring(1), self.rank]

    @abc.abstractmethod
    def send(self, rank: int, ready: Wait | None = None) -> None:
        """Start a chunk on its way, after the current stream's work. With a lane, `ready` is waited for instead."""

    @abc.abstractmethod
    def terms(self) -> Tensor:
        """Return [terms, this rank's size, width], whose sum along the first axis is the result."""


class Collectives(Transport):
    """One collective of the process group for all chunks."""

    def gather(self, slots: Tensor, flags: Tensor | None = None) -> dict[int, Wait]:
        collectives.all_gather(slots.view(-1), slots[self.rank], self.ctx.group)
        return dict.fromkeys(self.ring(-1), no_wait)

    def send(self, rank: int, ready: Wait | None = None) -> None:
        pass

    def terms(self) -> Tensor:
        # An all-to-all moves as many bytes as a reduce-scatter, takes uneven shards, and leaves the sum to fp32.
        mine, width = self.sizes[self.rank], self.outbox.shape[1]
        inbox = self.outbox.new_empty(self.size * mine, width)
        to, source = inbox.view(torch.uint8), self.outbox.view(torch.uint8)
        dist.all_to_all_single(to, source, [mine] * self.size, self.sizes, self.ctx.group)
        return inbox.view(self.size, mine, width)


class Messages(Transport):
    """A send and a receive of the process group for each chunk."""

    def __init__(self, ctx: CommContext, device: torch.device) -> None:
        super().__init__(ctx, device)
        self.pending: dict[int, list[dist.Work]] = {}

    def gather(self, slots: Tensor, flags: Tensor | None = None) -> dict[int, Wait]:
        for to, source in zip(self.ring(1), self.ring(-1), strict=True):
            self._swap(slots[self.rank], to, slots[source], source)
        return {source: functools.partial(self._wait, source) for source in self.pending}

    def finish(self) -> None:
        for source in list(self.pending):
            self._wait(source)

    def _outbox(self, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        self.inbox = torch.empty(self.size, self.sizes[self.rank], shape[1], dtype=dtype, device=self.device)
        return super()._outbox(shape, dtype)

    def send(self, rank: int, ready: Wait | None = None) -> None:
        source = (2 * self.rank - rank) % self.size
        if rank == self.rank:
            self.inbox[rank].copy_(self.outbox[self.spans[rank]])
        else:
            self._swap(self.outbox[self.spans[rank]], rank, self.inbox[source], source)

    def terms(self) -> Tensor:
        self.finish()
        return self.inbox

    def _swap(self, sent: Tensor, to: int, received: Tensor, source: int) -> None:
        both = (dist.isend, sent, to), (dist.irecv, received, source)
        ops = [dist.P2POp(op, x, group=self.ctx.group, group_peer=peer) for op, x, peer in both if x.numel()]
        self.pending[source] = dist.batch_isend_irecv(ops) if ops else []

    def _wait(self, source: int) -> None:
        # To gloo, a second wait is for a second message.
        for work in self.pending.pop(source):
            work.wait()


class Laned(Transport):
    """A transport whose chunks travel on the context's lane."""

    def __init__(self, ctx: CommContext, device: torch.device) -> None:
        super().__init__(ctx, device)
        self.lane = ctx.lane(device)
        self.lane.follow_last_call()

    def gather(self, slots: Tensor, flags: Tensor | None = None) -> dict[int, Wait]:
        waits = {}
        self.lane.fork()
        with self.lane.current():
            for source in self.ring(-1):
                self._fetch(slots, source)
                if flags is not None:
                    self.lane.raise_flag(flags, source)
                waits[source] = self.lane.mark()
        return waits

    def finish(self) -> None:
        self.lane.join()

    def send(self, rank: int, ready: Wait | None = None) -> None:
        if not self.sizes[rank]:
            return
        if ready is None:
            self.lane.fork()
        with self.lane.current():
            if ready is not None:
                ready()
            self._deliver(self.outbox[self.spans[rank]], rank)

    @abc.abstractmethod
    def _fetch(self, slots: Tensor, source: int) -> None: ...

    @abc.abstractmethod
    def _deliver(self, chunk: Tensor, rank: int) -> None: ...


class Symmetric(Laned):
    """A transport through symmetric memory."""

    multicast = False

    def __init__(self, ctx: CommContext, device: torch.device) -> None:
        super().__init__(ctx, device)
        self.workspace = ctx.workspace(device)

    def slots(self, size: int) -> Tensor:
        self.workspace.claim(self.size * size, self.multicast)
        return self.workspace.view(self.rank, (self.size, size))

    def gather(self, slots: Tensor, flags: Tensor | None = None) -> dict[int, Wait]:
        # A barrier is a kernel, so it goes ahead of the GEMM that would take its SM.
        self.workspace.barrier()
        return super().gather(slots, flags)


class PeerCopies(Symmetric):
    """The copy engines pull operands from their owners, and push partial sums to theirs."""

    def _fetch(self, slots: Tensor, source: int) -> None:
        slots[source].copy_(self.workspace.view(source, tuple(slots.shape))[source])

    def _outbox(self, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        self.workspace.claim(self.size * max(self.sizes) * shape[1] * dtype.itemsize)
        return super()._outbox(shape, dtype)

    def _inbox(self, rank: int) -> Tensor:
        return self.workspace.view(rank, (self.size, self.sizes[rank], self.outbox.shape[1]), self.outbox.dtype)

    def _deliver(self, chunk: Tensor, rank: int) -> None:
        self._inbox(rank)[self.rank].copy_(chunk)

    def terms(self) -> Tensor:
        self.finish()
        self.workspace.barrier()
        return self._inbox(self.rank)


class Multicast(Symmetric):
    """The switch copies and adds, through PyTorch's multimem operations.

    Their own waits have no time limit, so each follows a barrier that has one.
    """

    multicast = True

    def _fetch(self, slots: Tensor, source: int) -> None:
        # One operation brings every rank's chunk.
        if source == self.ring(-1)[0]:
            torch.ops.symm_mem.multimem_all_gather_out(slots[self.rank], self.ctx.group.group_name, slots.view(-1))

    def _outbox(self, shape: tuple[int, int], dtype: torch.dtype) -> Tensor:
        self.workspace.claim(shape[0] * shape[1] * dtype.itemsize, self.multicast)
        self.total = torch.empty(max(self.sizes), shape[1], dtype=dtype, device=self.device)
        return self.workspace.view(self.rank, shape, dtype)

    def sending_order(self) -> list[int]:
        """The switch reads a chunk from all ranks at once, so all make the same one."""
        return list(range(self.size))

    def _deliver(self, chunk: Tensor, rank: int) -> None:
        self.workspace.barrier()
        # Only the root's result is written.
        group, total = self.ctx.group.group_name, self.total[: len(chunk)]
        torch.ops.symm_mem.multimem_one_shot_reduce_out(chunk, "sum", rank, group, total)

    def terms(self) -> Tensor:
        self.finish()
        return self.total[None, : self.sizes[self.rank]]
