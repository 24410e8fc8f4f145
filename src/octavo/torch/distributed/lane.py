"""The stream on which chunks travel, beside the caller's."""

import contextlib
from collections.abc import Callable

import torch
from torch import Tensor

from octavo.torch import _private

Wait = Callable[[], object]


def no_wait() -> None:
    """The wait for what is there already."""


class Lane:
    """A second stream. A CPU has none, so callers issue work in an order that is also right when run in turn."""

    def __init__(self, device: torch.device) -> None:
        self.device = device
        # What travels goes ahead of GEMMs that are waiting for the same SMs.
        self.stream = torch.cuda.Stream(device, priority=-1) if device.type == "cuda" else None
        self._caller: torch.cuda.Stream | None = None

    def follow_last_call(self) -> None:
        """Order the current stream after the one that last used the context's buffers."""
        if self.stream is None or torch.cuda.is_current_stream_capturing():
            return
        caller = torch.cuda.current_stream(self.device)
        if self._caller is not None and self._caller != caller:
            caller.wait_stream(self._caller)
        self._caller = caller

    def fork(self) -> None:
        """Make the lane wait for what the current stream has been given."""
        if self.stream is not None:
            self.stream.wait_stream(torch.cuda.current_stream(self.device))

    def join(self) -> None:
        """Make the current stream wait for what the lane has been given."""
        if self.stream is not None:
            torch.cuda.current_stream(self.device).wait_stream(self.stream)

    def current(self) -> contextlib.AbstractContextManager[object]:
        return contextlib.nullcontext() if self.stream is None else torch.cuda.stream(self.stream)

    def share(self, *tensors: Tensor) -> None:
        """Keep the memory of tensors that both streams use from being handed out again before both are done."""
        if self.stream is not None:
            for tensor in tensors:
                tensor.record_stream(self.stream)
                tensor.record_stream(torch.cuda.current_stream(self.device))

    def mark(self) -> Wait:
        """Return a wait for what the lane has been given so far."""
        return no_wait if self.stream is None else self.stream.record_event().wait

    def raise_flag(self, flags: Tensor, index: int) -> None:
        """Set one of the int32 `flags` from the current stream, with no kernel, since a GEMM may hold every SM."""
        if self.stream is None:
            flags[index] = 1
        else:
            _private.write_one(flags.view(torch.uint32), index)
