"""Mixture-of-Experts dispatch and combine for PyTorch."""

from . import nn
from ._batch import Batch
from ._bootstrap import Peers
from ._combine import ReadyCounters
from ._config import SplitLimits, group_bytes
from ._library import LIBRARY_PATH, library
from .errors import (
    CapacityError,
    DeadlineError,
    FerryError,
    InvalidArgumentError,
    InvalidIndexError,
    InvalidUsageError,
    MaskChangedError,
    OutOfMemoryError,
    RemoteError,
    UnsupportedError,
)
from .group import Counters, Group, Received, Route, get_group
from .placement import Placement
from .router import Router, select_experts

__all__ = [
    "Batch",
    "CapacityError",
    "Counters",
    "DeadlineError",
    "FerryError",
    "Group",
    "InvalidArgumentError",
    "InvalidIndexError",
    "InvalidUsageError",
    "MaskChangedError",
    "OutOfMemoryError",
    "Peers",
    "Placement",
    "ReadyCounters",
    "Received",
    "RemoteError",
    "Route",
    "Router",
    "SplitLimits",
    "UnsupportedError",
    "get_group",
    "group_bytes",
    "nccl_environment",
    "nn",
    "select_experts",
]

_version = library.ferryGetVersion()
__version__ = f"{_version // 10000}.{_version // 100 % 100}.{_version % 100}"


def nccl_environment() -> dict[str, str]:
    """The environment variables that make NCCL use Ferry as its network, with no fallback.

    Put them in `os.environ` before the first communicator is created. Dispatch and combine do not
    need them.
    """
    return {"NCCL_NET_PLUGIN": str(LIBRARY_PATH), "NCCL_NET": "ferry"}
