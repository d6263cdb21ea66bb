"""DeepEP V2's `ElasticBuffer`."""

import functools
from typing import Any

import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling

from .. import _abi
from .._dispatch import DispatchPlan, get_cached_route_plan
from .._endpoint import Endpoint, Shape
from .._integers import MAX_ALIGNMENT, SIZE_MAX, check_range
from .._tensors import Signature, get_matrix_sizes, get_optional_signature, get_signature
from ..errors import InvalidArgumentError, UnsupportedError
from ._base import (
    Bias,
    BufferBase,
    Payload,
    check_expert_count,
    check_statistics,
    check_token_count,
    compute_arena_bytes,
    pack_payload,
    unpack_payload,
)
from ._operators import TracedPlan
from ._stream_scope import get_stream_scope
from .events import EventHandle, EventOverlap
from .handles import EPHandle, compute_max_expanded_rows


def _compute_shape(
    endpoint: Endpoint,
    indices: Signature,
    expert_count: int,
    max_tokens: int,
    alignment: int,
    is_expanded: bool,
) -> Shape:
    """The capacity is the worst case, which no routing can exceed."""
    check_expert_count(expert_count, endpoint.rank_count)
    token_count, topk = get_matrix_sizes("topk_idx", indices[0])
    check_token_count(token_count, "num_max_tokens_per_rank", max_tokens)
    check_range("expert_alignment", alignment, 1, MAX_ALIGNMENT)
    capacity = endpoint.rank_count * max_tokens
    if not is_expanded:
        return Shape(token_count, topk, expert_count, False, False, 1, capacity)
    local_expert_count = expert_count // endpoint.rank_count
    capacity = compute_max_expanded_rows(capacity, topk, local_expert_count, alignment)
    return Shape(token_count, topk, expert_count, True, False, alignment, capacity)


@functools.lru_cache(maxsize=1024)
def _get_elastic_plan(
    endpoint: Endpoint,
    x: Signature,
    indices: Signature,
    weights: Signature | None,
    scales: Signature | None,
    expert_count: int,
    max_tokens: int,
    alignment: int,
    is_expanded: bool,
    column_major: bool,
    sm_count: int,
    skips_padding: bool,
    capacity: int | None = None,
) -> DispatchPlan:
    shape = _compute_shape(endpoint, indices, expert_count, max_tokens, alignment, is_expanded)
    has_unused_indices = capacity is None and not is_expanded
    layout = *shape[2:-1], shape.capacity if capacity is None else capacity
    return DispatchPlan(
        endpoint,
        layout,
        x,
        indices,
        weights,
        scales,
        column_major=column_major,
        has_sources=not is_expanded,
        sm_count=sm_count,
        clear_unused=_abi.CLEAR_ROUTING if has_unused_indices else _abi.CLEAR_NOTHING,
        has_version_counters=has_unused_indices,  # EPHandle counts these indices lazily
        skips_padding=skips_padding,
    )


def _create_traced_plan(
    endpoint: Endpoint, x: Signature, indices: Signature, *key: Any
) -> TracedPlan:
    """Takes the arguments of `_get_elastic_plan`."""
    shape, is_expanded, capacity = _compute_shape(endpoint, indices, *key[2:6]), key[5], key[9:]
    if capacity:
        return TracedPlan(endpoint, Shape._make([*shape[:-1], *capacity]), indices[1])
    clear_unused = _abi.CLEAR_NOTHING if is_expanded else _abi.CLEAR_ROUTING
    return TracedPlan(endpoint, shape, indices[1], clear_unused)


class ElasticBuffer(BufferBase):
    """Dispatch and combine of DeepEP's `ElasticBuffer`. `num_bytes` is the size of the arena, and
    `fault_tolerant` is as in `ferry.Group`."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        num_bytes: int | None = None,
        num_cpu_bytes: int = 0,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        deterministic: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
        prefer_overlap_with_compute: bool = True,
        sl_idx: int = 3,
        num_allocated_qps: int = 0,
        num_cpu_timeout_secs: int = 300,
        num_gpu_timeout_secs: int = 100,
        explicitly_destroy: bool = False,
        *,
        fault_tolerant: bool = False,
    ) -> None:
        if num_cpu_bytes:
            raise UnsupportedError("num_cpu_bytes is for Engram, which Ferry does not have")
        if num_bytes is None:
            num_bytes = self.get_buffer_size_hint(group, num_max_tokens_per_rank, hidden, num_topk)
        check_range("num_bytes", num_bytes, 0, SIZE_MAX)
        super().__init__(group, num_bytes, explicitly_destroy, fault_tolerant, num_gpu_timeout_secs)
        endpoint = self._endpoint
        if self._comm_stream is not None:
            endpoint.add_barrier_stream(self._comm_stream)
        self.group = group
        self.rank_idx, self.num_ranks = endpoint.rank, endpoint.rank_count
        self.num_bytes = num_bytes
        self.num_max_tokens_per_rank = num_max_tokens_per_rank
        self.deterministic = deterministic
        self.allow_hybrid_mode = allow_hybrid_mode
        self.allow_multiple_reduction = allow_multiple_reduction
        self.prefer_overlap_with_compute = prefer_overlap_with_compute
        self.num_allocated_qps = num_allocated_qps or 1
        self.num_rdma_ranks = endpoint.node_count
        self.num_nvlink_ranks = self.num_ranks // endpoint.node_count
        is_hybrid = allow_hybrid_mode and self.num_ranks % endpoint.node_count == 0
        self.num_scaleout_ranks = endpoint.node_count if is_hybrid else 1
        self.num_scaleup_ranks = self.num_ranks // self.num_scaleout_ranks
        self.scaleout_rank_idx, self.scaleup_rank_idx = divmod(
            self.rank_idx, self.num_scaleup_ranks
        )

    @staticmethod
    def get_buffer_size_hint(
        group: dist.ProcessGroup,
        num_max_tokens_per_rank: int,
        hidden: int,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        allow_hybrid_mode: bool = True,
        allow_multiple_reduction: bool = True,
    ) -> int:
        """An arena for one evenly routed output, in BF16 because gradients are."""
        return compute_arena_bytes(num_max_tokens_per_rank * (num_topk or 8), 2 * hidden)

    @staticmethod
    def capture() -> EventHandle:
        return EventHandle()

    def get_physical_domain_size(self) -> tuple[int, int]:
        return self.num_rdma_ranks, self.num_nvlink_ranks

    def get_logical_domain_size(self) -> tuple[int, int]:
        return self.num_scaleout_ranks, self.num_scaleup_ranks

    def get_theoretical_num_sms(
        self, num_experts: int, num_topk: int, *bandwidths: float, **named_bandwidths: float
    ) -> int:
        """The SMs that Ferry chose for this GPU and its links."""
        return self._endpoint.sm_count

    def get_theoretical_num_qps(self, num_sms: int) -> int:
        """Ferry chooses its own queue pairs, so this is only a valid `num_qps`."""
        return 1

    def barrier(
        self, use_comm_stream: bool = True, with_cpu_sync: bool = False, sequential: bool = True
    ) -> None:
        self._endpoint.barrier()
        if with_cpu_sync:
            self._endpoint.synchronize()

    def dispatch(
        self,
        x: Payload,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        num_experts: int | None = None,
        num_max_tokens_per_rank: int | None = None,
        expert_alignment: int | None = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = True,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
    ) -> tuple[Payload, Tensor | None, Tensor | None, EPHandle, EventOverlap]:
        stats, column_major = cumulative_local_expert_recv_stats, use_tma_aligned_col_major_sf
        rows, scales = unpack_payload(x)
        rows_signature, sm_count = get_signature(rows), self._clamp_sm_count(num_sms)
        weights_signature = get_optional_signature(topk_weights)
        scales_signature = get_optional_signature(scales)
        plan: DispatchPlan | TracedPlan
        is_traced = is_compiling()
        if handle is not None:
            endpoint, shape, table = EPHandle.unpack(handle)
            arguments = num_experts, num_max_tokens_per_rank, expert_alignment, bool(do_expand)
            _check_cached_dispatch_args(handle, topk_idx, do_cpu_sync, arguments)
            index_dtype, clear_unused = handle._plan.index_dtype, handle._plan.clear_unused
            if is_traced:
                plan = TracedPlan(endpoint, shape, index_dtype, clear_unused)
            else:
                aux_args = weights_signature, scales_signature, column_major, index_dtype
                options = sm_count, clear_unused, not do_zero_padding
                plan = get_cached_route_plan(endpoint, shape, rows_signature, *aux_args, *options)
        elif topk_idx is None or num_experts is None:
            raise InvalidArgumentError("dispatch needs topk_idx and num_experts, or a handle")
        else:
            max_tokens = num_max_tokens_per_rank or self.num_max_tokens_per_rank
            alignment = 1 if expert_alignment is None else expert_alignment
            key = (
                self._endpoint,
                rows_signature,
                get_signature(topk_idx),
                weights_signature,
                scales_signature,
                num_experts,
                max_tokens,
                alignment,
                do_expand,
                column_major,
                sm_count,
                not do_zero_padding,
            )
            plan = _create_traced_plan(*key) if is_traced else _get_elastic_plan(*key)
        if stats is not None:
            check_statistics(stats, plan)

        scope = get_stream_scope(
            self._comm_stream, previous_event, async_with_compute_stream, allocate_on_comm_stream
        )
        with scope:
            counts = None
            if topk_idx is not None and (do_cpu_sync or do_cpu_sync is None):
                counts = self._count_received(plan.shape, topk_idx)
                get_plan = _create_traced_plan if is_traced else _get_elastic_plan
                plan = get_plan(*key, counts.capacity)
            if previous_event_before_epilogue:
                previous_event_before_epilogue.current_stream_wait()
            if isinstance(plan, TracedPlan):
                table, out = plan.trace_dispatch(
                    rows,
                    table if topk_idx is None else topk_idx,
                    topk_weights,
                    scales,
                    column_major=column_major,
                    uses_cached_route=topk_idx is None,
                    has_sources=topk_idx is not None and not do_expand,
                    sm_count=sm_count,
                )
            else:
                if topk_idx is not None:
                    table = scope.allocate(plan.allocate_table)
                out, totals = scope.allocate(plan.allocate_outputs), stats if do_expand else None
                plan.launch(table, out, rows, topk_idx, topk_weights, scales, totals=totals)
            if handle is None:
                sm_count, rail_count = num_sms or self._endpoint.sm_count, self.num_scaleup_ranks
                handle = EPHandle(
                    self, plan, table, out, counts, max_tokens, alignment, sm_count, rail_count
                )
                if not do_handle_copy and topk_idx is not None:
                    handle.topk_idx = topk_idx
            if stats is not None and (is_traced or not do_expand):
                stats.add_(handle.count_expert_rows(out[2]))
            event = scope.create_event(
                rows, scales, topk_idx, topk_weights, stats, *out, *handle.get_tensors()
            )
        if topk_idx is not None and event.event and not is_traced:
            handle.set_dispatch_event(event.event)
        return pack_payload(out), out[2], out[3], handle, event

    def combine(
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        previous_event_before_epilogue: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        route_state = EPHandle.unpack(handle)
        single_reduction = not self.allow_multiple_reduction
        scope = get_stream_scope(
            self._comm_stream, previous_event, async_with_compute_stream, allocate_on_comm_stream
        )
        sm_count, start_event = num_sms or handle.num_sms, previous_event_before_epilogue
        return self._combine(
            scope, route_state, x, topk_weights, bias, sm_count, single_reduction, start_event
        )


def _check_cached_dispatch_args(
    handle: EPHandle,
    topk_idx: Tensor | None,
    do_cpu_sync: bool | None,
    arguments: tuple[int | None, ...],
) -> None:
    if topk_idx is not None or do_cpu_sync:
        raise InvalidArgumentError(
            "a dispatch with a handle takes neither topk_idx nor do_cpu_sync"
        )
    names = "num_experts", "num_max_tokens_per_rank", "expert_alignment", "do_expand"
    for name, value in zip(names, arguments, strict=True):
        if value is not None and value != getattr(handle, name):
            raise InvalidArgumentError(
                f"{name} is {value}, but the handle's is {getattr(handle, name)}"
            )
