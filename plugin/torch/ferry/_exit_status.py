"""Makes the exit status nonzero after an error that no call could raise to the program."""

import ctypes
import os
import sys

from .errors import FerryError

_failed_process_id: int | None = None  # a forked child inherits this, but not the failure


def report_uncollected_error(error: FerryError) -> None:
    global _failed_process_id
    _failed_process_id = os.getpid()
    message = f"ferry: uncollected {type(error).__name__}, so the exit status will be 1: {error}"
    print(message, file=sys.stderr)


def set_exit_status() -> None:
    """Call from an atexit handler, where an exception would leave the status unchanged."""
    if _failed_process_id == os.getpid():
        # This runs exit(1) after Python's finalisation. glibc then runs its remaining handlers.
        libc = ctypes.CDLL(None)
        libc["__cxa_atexit"](libc.exit, ctypes.c_void_p(1), None)
