"""ferryResult_t as exceptions."""

from . import _abi
from ._library import library

DESTROYED_MESSAGE = "the group has been destroyed"


class FerryError(RuntimeError):
    """The base of Ferry's exceptions. Raised directly when a system, CUDA or NCCL call fails."""


class InvalidArgumentError(FerryError, ValueError):
    """An argument or setting is invalid. Nothing was launched."""


class InvalidUsageError(FerryError):
    """The ranks' arguments differ, or calls were made in an invalid order."""


class OutOfMemoryError(FerryError):
    """The device or the host has too little memory for the group."""


class CapacityError(FerryError):
    """A rank's capacity was too small, so no rank received that batch. The group still works."""


class DeadlineError(FerryError, TimeoutError):
    """A wait for a peer timed out. Destroy the group."""


class RemoteError(FerryError):
    """Another rank failed or exited."""


class MaskChangedError(RemoteError):
    """An elastic group has masked a rank itself, or discarded a call. The group still works."""


class UnsupportedError(FerryError, NotImplementedError):
    """This build, machine or version does not support the operation."""


class InvalidIndexError(FerryError):
    """An index on some rank was out of range, and was treated as -1. The results are valid."""


ERROR_TYPES = {
    _abi.INVALID_ARGUMENT: InvalidArgumentError,
    _abi.INVALID_USAGE: InvalidUsageError,
    _abi.OUT_OF_MEMORY: OutOfMemoryError,
    _abi.OVERFLOW: CapacityError,
    _abi.TIMEOUT: DeadlineError,
    _abi.REMOTE_ERROR: RemoteError,
    _abi.UNSUPPORTED: UnsupportedError,
    _abi.INVALID_INDEX: InvalidIndexError,
    _abi.MASK_CHANGED: MaskChangedError,
}


def create_error(result: int) -> FerryError:
    """The exception for the nonzero `result` of this thread's latest call."""
    message = library.ferryGetLastError().decode(errors="replace")
    return ERROR_TYPES.get(result, FerryError)(message)


def check_result(result: int) -> None:
    if result:
        raise create_error(result)
