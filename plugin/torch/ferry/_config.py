"""A group's settings, and the memory that they require."""

import ctypes
import math
import os
from typing import Literal, NamedTuple

import torch

from . import _abi
from ._arena import SUPPORTS_MEM_POOL
from ._integers import SIZE_MAX, check_range
from ._library import library
from .errors import InvalidArgumentError, check_result

DEFAULT_ARENA_BYTES = 1 << 30

Elasticity = Literal["manual", "automatic"] | None
_ELASTICITIES: dict[Elasticity, int] = {
    None: _abi.ELASTIC_NONE,
    "manual": _abi.ELASTIC_MANUAL,
    "automatic": _abi.ELASTIC_AUTOMATIC,
}


class SplitLimits(NamedTuple):
    """What a group reserves for split calls. Ranks must agree on it."""

    tokens: int
    topk: int
    row_bytes: int  # of the widest row as it is sent, scales included
    depth: int = 2  # batches in flight at once


def _choose_backend(device: torch.device | None) -> int:
    if device is None:
        if not torch.cuda.is_available():
            return _abi.BACKEND_HOST
        # With BACKEND_AUTO, a library built without CUDA would silently select the CPU.
        return _abi.BACKEND_AUTO if "FERRY_BACKEND" in os.environ else _abi.BACKEND_CUDA
    if device.type not in ("cuda", "cpu"):
        raise InvalidArgumentError(f"device is {device}; it must be a CUDA device or the CPU")
    return _abi.BACKEND_CUDA if device.type == "cuda" else _abi.BACKEND_HOST


def create_config(
    *,
    device: torch.device | None = None,
    arena_bytes: int = 0,
    mailbox_bytes: int = 0,
    split: SplitLimits | None = None,
    sms: int = 0,
    timeout: float | None = None,
    node_id: str | None = None,
    fault_tolerant: bool = False,
    elastic: Elasticity = None,
    max_ranks: int = 0,
    max_nodes: int = 0,
) -> _abi.Config:
    if elastic not in _ELASTICITIES:
        raise InvalidArgumentError(f"elastic is {elastic!r}, not None, 'manual' or 'automatic'")
    if timeout is not None and not 0 < timeout < 2**31 // 1000:
        raise InvalidArgumentError(f"timeout is {timeout}; it must be positive, under 24 days")
    check_range("arena_bytes", arena_bytes, 0, SIZE_MAX)
    backend = _choose_backend(device)
    may_use_gpu = backend != _abi.BACKEND_HOST and torch.cuda.is_available()
    uses_arena = (
        may_use_gpu and SUPPORTS_MEM_POOL and torch.cuda.get_allocator_backend() == "native"
    )
    split = split or SplitLimits(0, 0, 0, 0)
    return _abi.Config(
        size=ctypes.sizeof(_abi.Config),
        backend=backend,
        sms=check_range("sms", sms),
        timeoutMs=math.ceil((timeout or 0) * 1000),
        arenaBytes=arena_bytes if uses_arena and not elastic else 0,  # no peer would map it
        mailboxBytes=check_range("mailbox_bytes", mailbox_bytes, 0, SIZE_MAX),
        splitDepth=check_range("split.depth", split.depth),
        splitTokens=check_range("split.tokens", split.tokens, 0, _abi.MAX_TOKENS),
        splitTopk=check_range("split.topk", split.topk, 0, _abi.MAX_TOPK),
        splitRowBytes=check_range("split.row_bytes", split.row_bytes, 0, _abi.MAX_ROW_BYTES),
        nodeId=None if node_id is None else node_id.encode(),
        faultTolerant=bool(fault_tolerant),
        elasticity=_ELASTICITIES[elastic],
        maxRanks=check_range("max_ranks", max_ranks, 0, _abi.MAX_RANKS),
        maxNodes=check_range("max_nodes", max_nodes, 0, _abi.MAX_RANKS),
    )


def group_bytes(
    node_ranks: int,
    nodes: int = 1,
    *,
    device: torch.device | str | None = None,
    arena_bytes: int = DEFAULT_ARENA_BYTES,
    split: SplitLimits | None = None,
    mailbox_bytes: int = 0,
    elastic: Elasticity = None,
    max_ranks: int = 0,
    max_nodes: int = 0,
) -> int:
    """The `memory_bytes` that a `Group` with these settings would have. Not collective."""
    config = create_config(
        device=None if device is None else torch.device(device),
        arena_bytes=arena_bytes,
        mailbox_bytes=mailbox_bytes,
        split=split,
        elastic=elastic,
        max_ranks=max_ranks,
        max_nodes=max_nodes,
    )
    nodes = check_range("nodes", nodes, 1, _abi.MAX_RANKS)
    node_ranks = check_range("node_ranks", node_ranks, 1, _abi.MAX_RANKS)
    size = ctypes.c_size_t()
    check_result(library.ferryGroupGetBytesOnNodes(config, nodes, node_ranks, size))
    return size.value
