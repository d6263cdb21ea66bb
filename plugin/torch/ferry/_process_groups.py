"""The forms in which callers name a group's ranks, and their form in a saved module."""

import torch.distributed as dist
from torch.distributed.device_mesh import DeviceMesh

from ._bootstrap import Peers
from .errors import InvalidArgumentError, InvalidUsageError

Ranks = dist.ProcessGroup | DeviceMesh | Peers | None


def resolve_ranks(ranks: Ranks) -> dist.ProcessGroup | Peers:
    if isinstance(ranks, DeviceMesh):
        if ranks.ndim != 1:
            raise InvalidArgumentError(
                f"ranks is a DeviceMesh of {ranks.ndim} dimensions; pass the one that spans the "
                "experts, as in mesh['ep']"
            )
        return ranks.get_group()
    ranks = dist.group.WORLD if ranks is None else ranks
    if ranks is None:
        raise InvalidUsageError("ranks is None; pass it, or initialise torch.distributed first")
    return ranks


def get_rank_offsets(ranks: dist.ProcessGroup | Peers) -> list[int] | None:
    """The members' global ranks less the first one's, or None without torch.distributed.

    They are the same in all groups along one dimension of a mesh, so any rank can load the file
    that another has saved.
    """
    if isinstance(ranks, Peers) or ranks not in dist.distributed_c10d._world.pg_group_ranks:
        return None
    members = dist.get_process_group_ranks(ranks)
    return [member - members[0] for member in members]


def find_process_group(rank_offsets: list[int] | None) -> dist.ProcessGroup:
    """This rank's oldest process group with these offsets."""
    if rank_offsets is None:
        raise InvalidUsageError(
            "this group was saved with ranks that torch.distributed does not know, such as Peers; "
            "assign a new ferry.Group in its place"
        )
    for process_group in dist.distributed_c10d._world.pg_map:
        if get_rank_offsets(process_group) == rank_offsets:
            return process_group
    raise InvalidUsageError(
        f"this group was saved with {len(rank_offsets)} ranks at offsets {rank_offsets}; create "
        "such a process group before using it, or assign a new ferry.Group in its place"
    )
