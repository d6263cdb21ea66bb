"""`HybridEPBuffer` of DeepEP's hybrid-ep branch. torchtitan imports this module by its name."""

import dataclasses
from types import SimpleNamespace
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from .. import _abi, _count, _functional
from .._dispatch import get_cached_route_plan
from .._endpoint import Shape
from .._integers import MAX_ALIGNMENT, check_range
from .._outputs import get_segment_offsets
from .._tensors import get_matrix_sizes, get_signature
from ..errors import InvalidArgumentError, UnsupportedError
from ..group import Group
from ._base import check_expert_count, compute_arena_bytes
from .handles import _compute_histogram


@dataclasses.dataclass
class HybridEpConfigInstance:
    """Megatron passes `topk_idx` only if `hybrid_ep_cpp` has this class, with this field."""

    topk: int = 0


class HybridEPHandle(NamedTuple):
    group: Group
    shape: Shape
    table: Tensor
    indices: Tensor
    padded_counts: Tensor
    overflow_flag: Tensor  # frameworks read it as handle[-1]


def _scatter_entries(indices: Tensor, values: Tensor, expert_count: int) -> Tensor:
    """From `[tokens, topk]` to `[tokens, experts]`, without the entries whose index is -1."""
    dense = values.new_zeros((len(indices), expert_count))
    return dense.scatter_add(1, indices.long().clamp(min=0), values.masked_fill(indices < 0, 0))


def indices_to_map(
    topk_idx: Tensor, topk_weights: Tensor | None, num_of_tokens: int, num_of_experts: int
) -> tuple[Tensor, Tensor | None]:
    """Returns the routing map and the weights, both `[tokens, experts]`."""
    ones = torch.ones_like(topk_idx, dtype=torch.int32)
    routing_map = _scatter_entries(topk_idx, ones, num_of_experts).bool()
    routing_map.max_topk = topk_idx.shape[1]  # type: ignore[attr-defined]
    if topk_weights is None:
        return routing_map, None
    return routing_map, _scatter_entries(topk_idx, topk_weights.float(), num_of_experts)


def _convert_map_to_indices(routing_map: Tensor) -> Tensor:
    """Ranks must agree on top-k, so it is the maximum unless `indices_to_map` recorded it."""
    topk = min(getattr(routing_map, "max_topk", _abi.MAX_TOPK), routing_map.shape[1])
    if topk < routing_map.shape[1]:
        message = f"routing_map selects more than {topk} experts for a token"
        torch._assert_async((routing_map.sum(1) <= topk).all(), message)
    is_selected, indices = routing_map.float().topk(topk)
    return indices.masked_fill(is_selected == 0, -1)


def _drop_excess_entries(
    ranks: dist.ProcessGroup, indices: Tensor, expert_count: int, alignment: int, capacity: int
) -> tuple[Tensor, Tensor]:
    """Sets to -1 each entry whose row would be past its destination's capacity, with no host wait.

    Also returns whether any of this rank's rows were dropped.
    """
    rank, rank_count, entries = ranks.rank(), ranks.size(), indices.flatten()
    local_counts = _compute_histogram(entries, expert_count)
    gathered = local_counts.new_empty(rank_count * (expert_count + 1))
    dist.all_gather_into_tensor(
        gathered, torch.nn.functional.pad(local_counts, (0, 1), value=capacity), ranks
    )
    counts, capacities = gathered.view(rank_count, -1).split([expert_count, 1], 1)
    segment_sizes = ((counts.sum(0) + alignment - 1) // alignment * alignment).view(rank_count, -1)
    segment_ends = segment_sizes.cumsum(1)
    # Rows are ordered by expert, then by source rank, then by token.
    free_row_counts = (capacities - segment_ends + segment_sizes).flatten() - counts[:rank].sum(0)
    sorted_entries, order = entries.sort(stable=True)
    ordinals = torch.arange(len(entries), device=entries.device)
    ordinals -= torch.searchsorted(sorted_entries, sorted_entries)
    sorted_entries.masked_fill_(ordinals >= free_row_counts[sorted_entries], -1)
    kept_entries = torch.empty_like(entries).scatter_(0, order, sorted_entries)
    return kept_entries.view(indices.shape), (segment_ends[rank, -1:] > capacity).int()


class HybridEPBuffer:
    """The calls of Megatron and torchtitan. Sizes only choose the arena; larger batches work."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        hidden_dim: int,
        max_num_of_tokens_per_rank: int,
        num_local_experts: int,
        use_fp8: bool = False,
        num_sms_dispatch_api: int | None = None,
        num_sms_combine_api: int | None = None,
        num_sms_preprocessing_api: int | None = None,
        num_blocks_permute: int | None = None,
        num_blocks_unpermute: int | None = None,
        load_cached_kernels: bool = False,
        use_shared_buffer: bool = True,
        enable_custom_allgather: bool = False,
    ) -> None:
        if use_fp8:
            raise UnsupportedError("use_fp8 is True; HybridEPBuffer sends only unquantised rows")
        self.group, self.rank, self.group_size = group, group.rank(), group.size()
        self.configurer = SimpleNamespace(
            buffer_config=SimpleNamespace(
                hidden_dim=hidden_dim,
                max_num_of_tokens_per_rank=max_num_of_tokens_per_rank,
                num_of_experts_per_rank=num_local_experts,
            )
        )
        self._group = Group(
            group,
            arena_bytes=compute_arena_bytes(8 * max_num_of_tokens_per_rank, 2 * hidden_dim),
            sms=max(num_sms_dispatch_api or 0, num_sms_combine_api or 0),
        )

    def dispatch_with_permute(
        self,
        *,
        hidden: Tensor,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        num_of_experts_per_rank: int | None = None,
        num_of_experts: int | None = None,
        routing_map: Tensor | None = None,
        probs: Tensor | None = None,
        scaling_factor: Tensor | None = None,
        num_permuted_tokens: int | None = None,
        pad_multiple: int | None = None,
        handle: HybridEPHandle | None = None,
        non_blocking: bool = False,
        fuse_permute_dispatch: bool = False,
    ) -> tuple[Tensor, Tensor | None, None, Tensor, HybridEPHandle]:
        """Returns rows by expert, their weights, no scales, padded counts and the handle."""
        if scaling_factor is not None:
            raise UnsupportedError("scaling_factor is set; HybridEPBuffer sends no scales")
        if handle is not None:
            if probs is not None or topk_weights is not None:
                raise UnsupportedError("a dispatch with a handle takes no probs or topk_weights")
            plan = get_cached_route_plan(
                handle.group._endpoint,
                handle.shape,
                get_signature(hidden),
                clear_unused=_abi.CLEAR_ALL,
            )
            out = plan.allocate_outputs()
            plan.launch(handle.table, out, hidden)
            return out[0], None, None, handle.padded_counts, handle

        if routing_map is not None:
            indices, expert_count = _convert_map_to_indices(routing_map), routing_map.shape[1]
        elif topk_idx is not None and num_of_experts is not None:
            indices, expert_count = topk_idx.long(), num_of_experts
        else:
            raise InvalidArgumentError(
                "dispatch_with_permute needs routing_map, topk_idx and num_of_experts, or a handle"
            )
        check_expert_count(expert_count, self.group_size)
        weights = topk_weights if probs is None else probs.gather(1, indices.clamp(min=0))
        alignment = check_range("pad_multiple", pad_multiple or 1, 1, MAX_ALIGNMENT)
        endpoint, layout = self._group._endpoint, (expert_count, _abi.BY_EXPERT, 0, alignment)
        if num_permuted_tokens is not None:
            capacity = check_range("num_permuted_tokens", int(num_permuted_tokens))
            if capacity % alignment:
                raise InvalidArgumentError(
                    f"num_permuted_tokens is {capacity}, not a multiple of pad_multiple={alignment}"
                )
            indices, overflow_flag = _drop_excess_entries(
                self.group, indices, expert_count, alignment, capacity
            )
        elif non_blocking:
            raise InvalidArgumentError("non_blocking is True, but num_permuted_tokens is None")
        else:
            shape = Shape(*get_matrix_sizes("topk_idx", indices.shape), *layout, 0)
            capacity = _count.count_exact_capacity(endpoint, shape, indices)
            overflow_flag = indices.new_zeros(1, dtype=torch.int32)
        # Given no rows, torchtitan omits probs from a combine in which other ranks pass them.
        is_empty = capacity == 0
        clear_unused = _abi.CLEAR_ALL if is_empty else _abi.CLEAR_NOTHING
        options = None, None, None, False, clear_unused, None, None
        plan, out, table = _functional.dispatch(
            endpoint, (*layout, capacity or alignment), hidden, indices, weights, *options
        )
        counts = get_segment_offsets(table, plan.segment_count).diff().long()
        if is_empty:
            counts[:1] += alignment
        handle = HybridEPHandle(self._group, plan.shape, table, indices, counts, overflow_flag)
        return out[0], out[3], None, counts, handle

    def combine_with_unpermute(
        self,
        *,
        hidden: Tensor,
        probs: Tensor | None = None,
        handle: HybridEPHandle,
        pad_multiple: int | None = None,
        fuse_unpermute_combine: bool = False,
    ) -> tuple[Tensor, Tensor | None]:
        """Returns the unweighted sums, and each row's `probs` as `[tokens, experts]`."""
        group, shape, table, indices = handle[:4]
        tokens, weights = _functional.combine(
            group._endpoint, shape, table, hidden, False, None, probs
        )
        if weights is None:
            return tokens, None
        return tokens, _scatter_entries(indices, weights, shape.expert_count)
