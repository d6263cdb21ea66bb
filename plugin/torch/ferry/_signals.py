"""Runs Python's signal handlers while a call waits in the library, so that Ctrl-C works."""

from collections.abc import Generator

from . import _abi
from ._library import library


class SignalPoller:
    """A group's interrupt check. The wait ends if a signal handler raises an exception."""

    def __init__(self, handle: int) -> None:
        self._exception: BaseException | None = None
        # A function would run the pending handlers on entry, before its `try`, and ctypes would
        # discard their exception. A started generator resumes inside its `try`.
        self._generator = self._poll_signals()
        next(self._generator)
        self._callback = _abi.TorchInterruptCheck(self._generator.__next__)
        library.ferryTorchSetInterruptCheck(handle, self._callback)

    def _poll_signals(self) -> Generator[bool, None, None]:
        while True:
            try:
                while True:
                    yield self._exception is not None
            except GeneratorExit:
                return
            except BaseException as exception:
                self._exception = exception

    def is_in_handler(self) -> bool:
        """Whether a signal handler is running inside one of the group's calls."""
        return bool(self._generator.gi_running)  # type: ignore[attr-defined]

    def raise_pending_exception(self) -> None:
        exception, self._exception = self._exception, None
        if exception is not None:
            raise exception
