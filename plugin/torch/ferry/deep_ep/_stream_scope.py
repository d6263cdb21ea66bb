"""DeepEP's stream semantics, for one call."""

from collections.abc import Callable, Sequence
from typing import TypeVar

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .events import EventHandle, EventOverlap, get_current_stream

T = TypeVar("T")


class StreamScope:
    """While entered, the current stream is the one that the call runs on: here, the caller's."""

    def __init__(self, is_async: bool) -> None:
        self._is_async = is_async

    def __enter__(self) -> None:
        pass

    def __exit__(
        self, exception_type: type[BaseException] | None, value: object, traceback: object
    ) -> None:
        pass

    def allocate(self, allocate_tensors: Callable[[], T]) -> T:
        """Runs `allocate_tensors`, which launches nothing, on the stream that owns them."""
        return allocate_tensors()

    def create_event(self, *tensors: Tensor | None) -> EventOverlap:
        """The call's event. Neither stream reuses these tensors until both are done with them."""
        return EventOverlap(EventHandle() if self._is_async else None)

    def create_holding_event(self, tensors: Sequence[Tensor | None]) -> EventOverlap:
        """Like `create_event`, but references the tensors: graphs never reuse recorded ones."""
        return EventOverlap(EventHandle(), tensors) if self._is_async else EventOverlap()


class _CommStreamScope(StreamScope):
    def __init__(
        self,
        stream: torch.cuda.Stream,
        previous_event: EventHandle | None,
        is_async: bool,
        owns_outputs: bool,
    ) -> None:
        super().__init__(is_async)
        self._comm_stream, self._caller_stream = stream, get_current_stream()
        self._previous_event = previous_event
        # Memory that the caller freed after its event may still be in use on its stream.
        self._owns_outputs = owns_outputs or previous_event is not None

    def __enter__(self) -> None:
        start = self._previous_event or EventHandle()
        torch.cuda.set_stream(self._comm_stream)
        start.current_stream_wait()

    def __exit__(
        self, exception_type: type[BaseException] | None, value: object, traceback: object
    ) -> None:
        torch.cuda.set_stream(self._caller_stream)
        if exception_type or not self._is_async:
            self._caller_stream.wait_stream(self._comm_stream)

    def allocate(self, allocate_tensors: Callable[[], T]) -> T:
        if self._owns_outputs:
            return allocate_tensors()
        torch.cuda.set_stream(self._caller_stream)
        try:
            return allocate_tensors()
        finally:
            torch.cuda.set_stream(self._comm_stream)

    def create_event(self, *tensors: Tensor | None) -> EventOverlap:
        for tensor in tensors:
            if tensor is not None:
                tensor.record_stream(self._comm_stream)
                tensor.record_stream(self._caller_stream)
        return super().create_event()


_SYNCHRONOUS_SCOPE = StreamScope(False)


def get_stream_scope(
    comm_stream: torch.cuda.Stream | None,
    previous_event: EventHandle | EventOverlap | None,
    is_async: bool,
    allocate_on_comm_stream: bool = False,
) -> StreamScope:
    """Uses the communication stream only if the call can overlap the caller's work. Otherwise the
    caller's stream has the same effect, and costs no events."""
    if isinstance(previous_event, EventOverlap):
        previous_event = previous_event.event
    if not is_async and previous_event is None:
        return _SYNCHRONOUS_SCOPE
    if is_compiling():
        if previous_event is not None:
            previous_event.current_stream_wait()
        return StreamScope(is_async)
    if comm_stream is None:
        return StreamScope(is_async)
    return _CommStreamScope(comm_stream, previous_event, is_async, allocate_on_comm_stream)
