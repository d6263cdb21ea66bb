"""DeepEP's events. Without a GPU, calls are done when they return and these wait for nothing."""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch.compiler import is_compiling

from ..errors import InvalidUsageError

_has_gpu = functools.cache(torch.cuda.is_available)
_streams: dict[tuple[int, int], torch.cuda.Stream] = {}


def get_current_stream() -> torch.cuda.Stream:
    """As torch.cuda.current_stream, which takes longer to create its object than a launch takes."""
    device = torch.cuda.current_device()
    key = device, torch._C._cuda_getCurrentRawStream(device)
    if key not in _streams:
        _streams[key] = torch.cuda.current_stream()
    return _streams[key]


class EventHandle:
    """Records an event after the work so far on the current stream."""

    def __init__(self) -> None:
        self._event: torch.cuda.Event | None = None
        if not is_compiling() and _has_gpu():  # compiled calls run on the current stream
            self._event = torch.cuda.Event()
            self._event.record(get_current_stream())

    def current_stream_wait(self) -> None:
        if self._event is not None:
            self._event.wait(get_current_stream())


class EventOverlap:
    """An asynchronous call's completion. As a context manager, it waits on exit."""

    def __init__(
        self,
        event: EventHandle | None = None,
        extra_tensors: Sequence[torch.Tensor | None] | None = None,
    ) -> None:
        self.event = event
        self.extra_tensors = extra_tensors
        self.hook_after_wait: Callable[[], object] | None = None
        self._releases_on_exit = False

    def current_stream_wait(self, release_handle: bool = False) -> Any:
        """Returns the results of a call with `defer_epilogue`, the first time."""
        if self.event is None:
            raise InvalidUsageError("there is no event to wait for: the call was not asynchronous")
        self.event.current_stream_wait()
        hook, self.hook_after_wait = self.hook_after_wait, None
        results = hook() if hook else None
        if release_handle:
            self.event = None
        return results

    wait = current_stream_wait

    def register_hook_after_wait(self, hook_after_wait: Callable[[], object]) -> None:
        if self.hook_after_wait:
            raise InvalidUsageError("this event already has a hook")
        self.hook_after_wait = hook_after_wait

    def __call__(self, release_handle: bool = False) -> "EventOverlap":
        self._releases_on_exit = release_handle
        return self

    def __enter__(self) -> "EventOverlap":
        return self

    def __exit__(self, *exception: object) -> None:
        should_release, self._releases_on_exit = self._releases_on_exit, False
        if self.event is not None:
            self.current_stream_wait(should_release)
