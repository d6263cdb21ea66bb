"""Creates a C group from a process group, an allgather function, an earlier group or an ID."""

import ctypes
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
import torch.distributed as dist

from . import _abi
from ._integers import check_range
from ._library import library
from .errors import InvalidArgumentError, RemoteError, check_result


class Peers(NamedTuple):
    """Ranks that have no process group, such as MPI's or threads.

    `allgather` returns every rank's bytes in rank order, and enforces its own timeout.
    """

    rank: int
    ranks: int
    allgather: Callable[[bytes], Sequence[bytes]]


class ShrinkArgs(NamedTuple):
    """The arguments of ferryGroupReset: an existing group, and the ranks to exclude."""

    handle: int
    mask: bytes
    check_result: Callable[[int], None]  # of the group that `handle` names


class JoinArgs(NamedTuple):
    """The arguments of ferryGroupJoin."""

    group_id: bytes
    rank: int


def _join_group(args: JoinArgs, config: _abi.Config, handle: ctypes.c_void_p) -> None:
    id_bytes = ctypes.sizeof(_abi.GroupId)
    if not isinstance(args.group_id, bytes) or len(args.group_id) != id_bytes:
        raise InvalidArgumentError(f"group_id must be the {id_bytes} bytes from Group.get_id()")
    group_id = _abi.GroupId.from_buffer_copy(args.group_id)
    check_result(library.ferryGroupJoin(group_id, check_range("rank", args.rank), config, handle))


def _is_gpu_only(process_group: dist.ProcessGroup) -> bool:
    return torch.device("cpu") not in process_group._device_types


def get_peers(ranks: dist.ProcessGroup | Peers) -> Peers:
    if isinstance(ranks, Peers):
        return ranks
    device = "cuda" if _is_gpu_only(ranks) else "cpu"

    def allgather(local_data: bytes) -> list[bytes]:
        tensor = torch.frombuffer(bytearray(local_data), dtype=torch.uint8).to(device)
        gathered = [torch.empty_like(tensor) for _ in range(ranks.size())]
        ranks.allgather([gathered], [tensor]).wait()
        return [bytes(payload.tolist()) for payload in gathered]

    return Peers(ranks.rank(), ranks.size(), allgather)


def _get_nccl_communicator(ranks: dist.ProcessGroup | Peers) -> int:
    """0 if there is none yet, or if PyTorch is too old to expose it."""
    if isinstance(ranks, Peers) or torch.device("cuda") not in ranks._device_types:
        return 0
    backend = ranks._get_backend(torch.device("cuda"))
    return int(backend._comm_ptr()) if hasattr(backend, "_comm_ptr") else 0


def _create_by_allgather(peers: Peers, config: _abi.Config, handle: ctypes.c_void_p) -> None:
    rank_count = check_range("Peers.ranks", peers.ranks, 1, _abi.MAX_RANKS)
    rank = check_range("Peers.rank", peers.rank, 0, rank_count - 1)
    exceptions: list[BaseException] = []

    def run_allgather(_context: int, local_data: int, gathered: int, size: int) -> int:
        try:
            payloads = peers.allgather(ctypes.string_at(local_data, size))
            if [len(payload) for payload in payloads] != [size] * peers.ranks:
                raise InvalidArgumentError(f"it must return {peers.ranks} parts of {size} bytes")
            ctypes.memmove(gathered, b"".join(payloads), size * peers.ranks)
        except BaseException as exception:  # ctypes would print and discard it
            exceptions.append(exception)
            return 1
        return 0

    result = library.ferryGroupCreateWithAllgather(
        rank, rank_count, _abi.Allgather(run_allgather), None, config, handle
    )
    if exceptions and not isinstance(exceptions[0], Exception):
        raise exceptions[0]
    if exceptions:
        raise RemoteError(f"the allgather failed: {exceptions[0]}") from exceptions[0]
    check_result(result)


def create_group(
    ranks: dist.ProcessGroup | Peers | ShrinkArgs | JoinArgs, config: _abi.Config
) -> int:
    """Collective, on the current CUDA device. Returns a ferryGroup_t."""
    if not isinstance(ranks, dist.ProcessGroup | Peers | ShrinkArgs | JoinArgs):
        raise InvalidArgumentError(f"{ranks!r} is not a process group that this rank is in")
    handle = ctypes.c_void_p()
    if isinstance(ranks, ShrinkArgs):
        ranks.check_result(library.ferryGroupReset(ranks.handle, ranks.mask, config, handle))
    elif isinstance(ranks, JoinArgs):
        _join_group(ranks, config, handle)
    elif communicator := _get_nccl_communicator(ranks):
        check_result(library.ferryGroupCreate(communicator, config, handle))
    else:
        _create_by_allgather(get_peers(ranks), config, handle)
    assert handle.value
    return handle.value
