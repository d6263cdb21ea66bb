"""DeepEP's handles. Ferry needs only its route, so most fields are computed when read."""

from typing import NamedTuple

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import _abi
from .._dispatch import DispatchOutputs, DispatchPlan
from .._library import library
from .._outputs import create_route_template
from .._tensors import get_version
from ..errors import InvalidUsageError, UnsupportedError
from ._base import BufferBase, Handle, RecvCounts, RouteState, round_up
from ._operators import TracedPlan
from .events import EventHandle


class _RecvRecords(NamedTuple):
    """The tokens that a rank received by expert, ordered by source rank and token index."""

    src_ranks: Tensor  # [tokens]
    token_indices: Tensor  # [tokens]
    rows: Tensor  # [tokens, topk]; -1 for other ranks' experts, and past the last token


def _get_route_arrays(state: RouteState) -> tuple[Tensor, _abi.TorchRouteArrays]:
    """Returns the library's table, and the description of each array in it."""
    endpoint, arrays = state.endpoint, _abi.TorchRouteArrays()
    template, table_offset = create_route_template(endpoint, state.shape)
    route, table = _abi.Route.from_buffer_copy(template), state.table[table_offset // 4 :]
    route.table = table.data_ptr()
    endpoint.check_result(library.ferryTorchGetRouteArrays(endpoint.get_handle(), route, arrays))
    return table, arrays


def _read_array(table: Tensor, array: _abi.TorchArray, index: Tensor | slice) -> Tensor:
    values: Tensor = table[array.offset :: array.stride][index] & array.mask
    return values


def _read_matrix(table: Tensor, array: _abi.TorchArray, rows: Tensor, column_count: int) -> Tensor:
    columns = torch.arange(column_count, device=table.device) * array.columnStride
    values: Tensor = table[array.offset + rows[:, None] * array.stride + columns] & array.mask
    return values


def _read_recv_token_counts(state: RouteState) -> Tensor:
    table, arrays = _get_route_arrays(state)
    return _read_array(table, arrays.recvTokenCounts, slice(state.endpoint.rank_count))


def _read_recv_records(state: RouteState, max_tokens: int) -> _RecvRecords:
    (table, arrays), counts = _get_route_arrays(state), _read_recv_token_counts(state)
    ends, positions = counts.cumsum(0), torch.arange(max_tokens, device=table.device)
    is_unused = positions >= ends[-1]
    src_ranks = torch.bucketize(positions, ends[:-1], right=True)
    first_records = _read_array(table, arrays.firstRecords, src_ranks)
    records = (first_records + positions - (ends - counts)[src_ranks]).masked_fill(is_unused, 0)
    token_indices = _read_array(table, arrays.recordTokens, records).masked_fill(is_unused, -1)
    rows = _read_matrix(table, arrays.recordRows, records, state.shape.topk)
    return _RecvRecords(src_ranks, token_indices, rows.masked_fill(is_unused[:, None], -1))


def _compute_histogram(values: Tensor, bin_count: int) -> Tensor:
    """Negative values are ignored. Unlike bincount, this does not wait for the device."""
    totals = values.new_zeros(bin_count + 1, dtype=torch.int32)
    bin_indices = values.flatten().long().clamp(min=-1) + 1
    return totals.scatter_add_(0, bin_indices, torch.ones_like(bin_indices, dtype=torch.int32))[1:]


def _find_duplicates(values: Tensor) -> Tensor:
    """[tokens, topk]: whether an earlier entry of the same token has the same value."""
    return (values[:, :, None] == values[:, None, :]).tril(-1).any(2)


class NormalHandle(Handle):
    """From `Buffer.dispatch`. Of DeepEP's tuple, only the prefix sums over source ranks exist."""

    def __getitem__(self, index: int) -> Tensor:
        endpoint, ends = self.route_state.endpoint, self.route_state.get_offsets()[1:]
        if endpoint.node_count == 1 and index == 0:
            return ends[:, None].expand(
                -1, endpoint.rank_count
            )  # only this rank's column is defined
        if endpoint.node_count > 1 and index in (6, -4):
            return ends
        raise UnsupportedError(f"handle[{index}] is a detail of DeepEP's kernels")


class LowLatencyHandle(Handle):
    """From `Buffer.low_latency_dispatch`: reads as DeepEP's tuple of five."""

    @property
    def hidden(self) -> int:
        return self._plan.hidden

    def __len__(self) -> int:
        return 5

    def __getitem__(self, index: int) -> Tensor | int:
        endpoint, shape, _ = self.route_state
        sizes = shape.capacity // endpoint.rank_count, self.hidden, shape.expert_count
        field = (self._read_src_tokens, self._read_src_ranges, *sizes)[index]
        return field if isinstance(field, int) else field()

    def _read_src_tokens(self) -> Tensor:
        """[local experts, capacity]"""
        segment_count = len(self.route_state.get_counts())
        capacity = self.route_state.shape.capacity
        _, token_indices, rows = _read_recv_records(self.route_state, capacity)
        src_tokens = token_indices.new_zeros(1 + segment_count * capacity)
        src_tokens[rows.long() + 1] = token_indices[:, None]
        return src_tokens[1:].view(segment_count, capacity)

    def _read_src_ranges(self) -> Tensor:
        """[local experts, ranks]: the first row in the high half, the count in the low."""
        segment_count = len(self.route_state.get_counts())
        capacity = self.route_state.shape.capacity
        rank_count = self.route_state.endpoint.rank_count
        src_ranks, _, rows = _read_recv_records(self.route_state, capacity)
        rows = rows.masked_fill(_find_duplicates(rows), -1)  # entries of one expert share a row
        pairs = rows // capacity * rank_count + src_ranks[:, None]  # negative where the row is -1
        counts = _compute_histogram(pairs, segment_count * rank_count)
        counts = counts.view(segment_count, rank_count).long()
        return (counts.cumsum(1) - counts) << 32 | counts


class EPHandle(Handle):
    """From `ElasticBuffer.dispatch`, with the public fields of DeepEP's.

    Tensors are not cached, since a graph replay rewrites the route.
    """

    token_metadata_at_forward = channel_linked_list = None
    _event: tuple[EventHandle, bool] | None = None
    _assigned_topk_idx: Tensor | None = None

    def __init__(
        self,
        buffer: BufferBase,
        plan: DispatchPlan | TracedPlan,
        table: Tensor,
        out: DispatchOutputs,
        counts: RecvCounts | None,
        num_max_tokens_per_rank: int,
        expert_alignment: int,
        num_sms: int,
        num_scaleup_ranks: int,
    ) -> None:
        super().__init__(buffer, plan, table)
        self.do_expand = is_expanded = bool(plan.shape.by_expert)
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.expert_alignment = expert_alignment
        self.num_sms = num_sms
        self.num_recv_tokens_per_expert_list = (
            [round_up(count, expert_alignment) for count in counts.per_expert] if counts else []
        )
        self._scaleup_rank_count = num_scaleup_ranks
        self._counts, self._indices, self._sources = counts, out[2], out[4]
        if is_compiling() and out[2] is not None:  # which cannot detect a change in place
            self._indices = out[2].clone()
        # Frameworks read each layout's own prefix sum, perhaps from a graph's output. Where that
        # is not the segments' ends it is computed now, so that replays keep it current.
        self._prefix_sums = None
        if not is_expanded and num_scaleup_ranks < plan.endpoint.rank_count:
            self._prefix_sums = self._compute_rail_prefix_sums(self.route_state.get_counts())

    @property
    def num_experts(self) -> int:
        return self._plan.shape.expert_count

    @property
    def num_recv_tokens(self) -> int:
        max_tokens = self._plan.endpoint.rank_count * self.num_max_tokens_per_rank
        return self._counts.token_count if self._counts else max_tokens

    @property
    def num_expanded_tokens(self) -> int:
        if self._counts:
            return sum(self.num_recv_tokens_per_expert_list)
        endpoint, shape, _ = self.route_state
        return compute_max_expanded_rows(
            self.num_recv_tokens,
            shape.topk,
            shape.expert_count // endpoint.rank_count,
            self.expert_alignment,
        )

    def get_tensors(self) -> tuple[Tensor | None, ...]:
        return self._table, self._prefix_sums, self._counts.on_device if self._counts else None

    def set_dispatch_event(self, event: EventHandle) -> None:
        """Lazily computed fields first wait for `event`."""
        self._event = event, self.route_state.endpoint.is_capturing()

    def _wait_for_dispatch(self) -> None:
        # An event is not valid across the boundary of a graph capture.
        if self._event and self._event[1] == self.route_state.endpoint.is_capturing():
            self._event[0].current_stream_wait()

    @property
    def topk_idx(self) -> Tensor:
        """The table already holds a copy."""
        if self._assigned_topk_idx is not None:
            return self._assigned_topk_idx
        self._wait_for_dispatch()
        (token_count, topk) = self.route_state.shape[:2]
        (table, arrays) = _get_route_arrays(self.route_state)
        entries = slice(token_count * topk)
        is_unused = _read_array(table, arrays.unusedBits, entries) == arrays.unusedBits.mask
        experts = _read_array(table, arrays.experts, entries).masked_fill(is_unused, -1)
        return experts.view(token_count, topk).to(self._plan.index_dtype)

    @topk_idx.setter
    def topk_idx(self, topk_idx: Tensor) -> None:
        self._assigned_topk_idx = topk_idx

    def _compute_rail_prefix_sums(self, tokens_per_rank: Tensor) -> Tensor:
        return (
            tokens_per_rank.reshape(-1, self._scaleup_rank_count)
            .sum(0)
            .cumsum(0, dtype=torch.int32)
        )

    def _get_segment_prefix_sums(self) -> Tensor:
        return self.route_state.get_ends() if self._prefix_sums is None else self._prefix_sums

    @property
    def psum_num_recv_tokens_per_scaleup_rank(self) -> Tensor:
        if not self.do_expand:
            return self._get_segment_prefix_sums()
        self._wait_for_dispatch()
        return self._compute_rail_prefix_sums(_read_recv_token_counts(self.route_state))

    @property
    def psum_num_recv_tokens_per_expert(self) -> Tensor:
        if self.do_expand:
            return self._get_segment_prefix_sums()
        counts, alignment = self.num_unaligned_recv_tokens_per_expert, self.expert_alignment
        return ((counts + alignment - 1) // alignment * alignment).cumsum(0, dtype=torch.int32)

    @property
    def num_unaligned_recv_tokens_per_expert(self) -> Tensor:
        return self.count_expert_rows(self._indices)

    def count_expert_rows(self, recv_topk_idx: Tensor | None) -> Tensor:
        """`recv_topk_idx` is from any dispatch along this handle's route."""
        endpoint, shape, _ = self.route_state
        if self.do_expand:
            return self.route_state.get_counts()
        if self._counts:
            return self._counts.on_device[endpoint.rank_count :]
        assert recv_topk_idx is not None
        if not is_compiling() and get_version(recv_topk_idx):
            raise InvalidUsageError(
                "the handle's counts per expert come from recv_topk_idx, which was changed in "
                "place; read them first, or dispatch with do_cpu_sync=True"
            )
        self._wait_for_dispatch()
        return _compute_histogram(recv_topk_idx, shape.expert_count // endpoint.rank_count)

    @property
    def recv_src_metadata(self) -> Tensor:
        """[tokens, 2 + topk]: global token, -1 for DeepEP's slot, and each entry's expanded row."""
        self._wait_for_dispatch()
        metadata = self.route_state.table.new_full(
            (self.num_recv_tokens, 2 + self.route_state.shape.topk), -1
        )
        if self._sources is None:
            src_ranks, token_indices, metadata[:, 2:] = _read_recv_records(
                self.route_state, self.num_recv_tokens
            )
        else:
            src_ranks, token_indices = self._sources.unbind(1)
        metadata[:, 0] = src_ranks * self.num_max_tokens_per_rank + token_indices
        return metadata

    @property
    def dst_buffer_slot_idx(self) -> Tensor:
        """[tokens, topk]: a token's index among those sent to a rank, at its first entry there."""
        self._wait_for_dispatch()
        rank_count = self.route_state.endpoint.rank_count
        dst_ranks = self.topk_idx.long() // (self.num_experts // rank_count)
        is_sent = dst_ranks.new_zeros((len(dst_ranks), 1 + rank_count)).scatter_(
            1, dst_ranks + 1, 1
        )
        slot = (is_sent.cumsum(0) - 1).gather(1, dst_ranks + 1)
        return slot.masked_fill(_find_duplicates(dst_ranks) | (dst_ranks < 0), -1).int()


def compute_max_expanded_rows(
    token_count: int, topk: int, local_expert_count: int, alignment: int
) -> int:
    """A token may name one expert in all of its top-k entries."""
    row_count = token_count * topk + (alignment - 1) * local_expert_count
    return round_up(row_count, alignment)
