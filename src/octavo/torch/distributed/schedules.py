"""When each chunk is multiplied. A schedule asks a transport for chunks, and knows nothing of how they travel."""

from collections.abc import Sequence
from typing import Any, NamedTuple

from torch import Tensor

from octavo.torch.distributed import chunks
from octavo.torch.distributed.chunks import Operand, Packet
from octavo.torch.distributed.transports import Transport
from octavo.torch.ops.gemm.api import gemm
from octavo.torch.ops.gemm.reference import Options


class Product(NamedTuple):
    """A GEMM but for `a`. The tensors other than `b` and `bias` have a row for each row of all chunks."""

    b: Operand
    out: Tensor
    options: Options
    bias: Tensor | None = None
    pre_activation: Tensor | None = None
    gelu_gradient: Tensor | None = None

    def run(self, a: Operand, rows: slice = slice(None)) -> None:
        """Multiply `a`, a matrix or a stack of them, into `rows`."""
        if 0 in a.shape[:-1]:
            return
        named = {"out": self.out, "pre_activation": self.pre_activation, "gelu_gradient": self.gelu_gradient}
        buffers: dict[str, Any] = {k: x[rows].unflatten(0, a.shape[:-1]) for k, x in named.items() if x is not None}
        keywords: dict[str, Any] = self.options._asdict() | {"gelu": self.options.gelu == "forward"}
        gemm(a, self.b, bias=self.bias, **buffers, **keywords)


def gather_whole(transport: Transport, packet: Packet, slots: Tensor, sizes: Sequence[int], product: Product) -> None:
    """All chunks come, and then equal ones are multiplied at once."""
    for wait in transport.gather(slots).values():
        wait()
    transport.finish()
    if len(set(sizes)) == 1:
        product.run(packet.view(slots, sizes[0]))
        return
    for slot, size, rows in zip(slots, sizes, chunks.spans(sizes), strict=True):
        product.run(packet.view(slot, size), rows)


def gather_split(transport: Transport, packet: Packet, slots: Tensor, sizes: Sequence[int], product: Product) -> None:
    """A GEMM for each chunk as it comes, starting with this rank's own."""
    waits, spans = transport.gather(slots), chunks.spans(sizes)
    for rank in (transport.rank, *waits):
        if rank in waits:
            waits[rank]()
        product.run(packet.view(slots[rank], sizes[rank]), spans[rank])
    transport.finish()


def scatter_whole(transport: Transport, a: Operand, sizes: Sequence[int], product: Product) -> None:
    """One GEMM, and then all chunks leave."""
    product.run(a)
    for rank in transport.sending_order():
        transport.send(rank)


def scatter_split(transport: Transport, a: Operand, sizes: Sequence[int], product: Product) -> None:
    """A GEMM for each chunk, which leaves during the next."""
    parts, spans = chunks.split(a, sizes), chunks.spans(sizes)
    for rank in transport.sending_order():
        product.run(parts[rank], spans[rank])
        transport.send(rank)
