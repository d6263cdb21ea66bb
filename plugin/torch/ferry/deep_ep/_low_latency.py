"""DeepEP V1's low-latency calls: rows by expert at a fixed stride, and hooks as split calls."""

import functools
import warnings
from collections.abc import Callable

import torch
from torch import Tensor
from torch.compiler import is_compiling

from .. import _abi
from .._batch import Batch
from .._combine import ReadyCounters, get_combine_plan
from .._dispatch import DispatchPlan, get_cached_route_plan
from .._endpoint import Endpoint, Shape
from .._outputs import get_segment_counts
from .._tensors import (
    COMBINE_TYPES,
    Signature,
    get_matrix_sizes,
    get_optional_signature,
    get_signature,
)
from ..errors import InvalidArgumentError, InvalidUsageError, UnsupportedError
from ._base import Payload, check_expert_count, check_statistics, check_token_count, pack_payload
from ._low_latency_groups import LowLatencyGroups
from ._nvfp4 import ReceivedScales, check_hidden, pack_scales
from ._operators import TracedPlan, trace_combine
from ._stream_scope import StreamScope, get_stream_scope
from .events import EventOverlap
from .handles import LowLatencyHandle

# A call that was not split returns the `finish` of an empty batch, which does nothing.
Hook = Callable[[], None] | None

# What SGLang's GEMM leaves free on Blackwell, where it passes no num_sms.
DEFAULT_OVERLAP_SM_COUNT = 32


def _reject_unsupported(**arguments: object) -> None:
    for name, value in arguments.items():
        if isinstance(value, Tensor) or value:
            raise UnsupportedError(f"Ferry does not support {name}")


def _get_quantize_format(use_fp8: bool, round_scale: bool, use_ue8m0: bool) -> str | None:
    if use_fp8 and use_ue8m0 and not round_scale:
        raise InvalidArgumentError("use_ue8m0=True requires round_scale=True")
    if not use_fp8:
        return None
    return "fp8_ue8m0" if use_ue8m0 else "fp8_pow2" if round_scale else "fp8"


def _get_ready_counters(
    src_signals: Tensor | None,
    expect_value: int,
    comp_signal: Tensor | None,
    block_m: int,
    threshold: int,
) -> ReadyCounters:
    """SGLang has a counter for each expert on Blackwell, and for each row block on Hopper."""
    if src_signals is not None and comp_signal is None:
        return ReadyCounters(src_signals, expect_value)
    if comp_signal is not None and src_signals is None:
        return ReadyCounters(comp_signal, threshold, block_m)
    raise InvalidArgumentError("overlap=True needs either src_signals or comp_signal")


def _finish_nothing() -> None:
    """The hook of a compiled call, which is never split."""


def _finish_and_copy(batch: Batch, out: Tensor, sums: Tensor) -> None:
    batch.finish()
    out.copy_(sums)


def _finish_and_copy_scales(batch: Batch, scales: ReceivedScales) -> None:
    batch.finish()
    scales.copy()


_get_max_split_tokens = functools.lru_cache(maxsize=1024)(Endpoint.get_max_split_tokens)


class LowLatencyCalls(LowLatencyGroups):
    _next_combine_rows: Tensor | None = None
    _has_warned_of_unsplit_call = False

    def _compute_shape(self, indices: Signature, max_tokens: int, expert_count: int) -> Shape:
        rank_count = self._endpoint.rank_count
        check_expert_count(expert_count, rank_count)
        token_count, topk = get_matrix_sizes("topk_idx", indices[0])
        check_token_count(token_count, "num_max_dispatch_tokens_per_rank", max_tokens)
        # With one row for each token and expert, no routing can exceed this capacity.
        layout = _abi.BY_DISTINCT_EXPERT, True, 1, rank_count * max_tokens
        return Shape(token_count, topk, expert_count, *layout)

    def _create_plan(
        self,
        x: Signature,
        indices: Signature,
        max_tokens: int,
        expert_count: int,
        quantize: str | None,
        scales: Signature | None = None,
    ) -> DispatchPlan:
        layout = self._compute_shape(indices, max_tokens, expert_count)[2:]
        return DispatchPlan(
            self._get_low_latency_endpoint(),
            layout,
            x,
            indices,
            scales=scales,
            quantize=quantize,
            column_major=True,
            max_tokens=max_tokens,
        )

    def _can_split(self, endpoint: Endpoint, shape: Shape, x: Tensor, scale_bytes: int = 0) -> bool:
        """Depends only on values that all ranks share, so all get the same result."""
        max_tokens = shape.capacity // endpoint.rank_count
        row_bytes = x.shape[-1] * x.itemsize + scale_bytes
        max_split_tokens = _get_max_split_tokens(endpoint, shape.topk, row_bytes)
        if max_tokens <= max_split_tokens:
            return True
        if not self._has_warned_of_unsplit_call:
            self._has_warned_of_unsplit_call = True
            warnings.warn(
                f"num_max_dispatch_tokens_per_rank is {max_tokens}, but with num_rdma_bytes="
                f"{self.num_rdma_bytes} a call with a hook can have {max_split_tokens} tokens of "
                f"top-k {shape.topk} and {row_bytes} bytes; it receives before the hook instead, "
                "with no overlap (see get_low_latency_rdma_size_hint)",
                RuntimeWarning,
                stacklevel=3,
            )
        return False

    def _get_stream_scope(self, async_finish: bool, return_recv_hook: bool) -> StreamScope:
        if async_finish and return_recv_hook:
            raise InvalidArgumentError("async_finish and return_recv_hook are mutually exclusive")
        return get_stream_scope(self._comm_stream, None, async_finish)

    def low_latency_dispatch(
        self,
        x: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        cumulative_local_expert_recv_stats: Tensor | None = None,
        dispatch_wait_recv_cost_stats: Tensor | None = None,
        use_fp8: bool = True,
        round_scale: bool = False,
        use_ue8m0: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        use_nvfp4: bool = False,
        x_global_scale: Tensor | None = None,
    ) -> tuple[Payload, Tensor, LowLatencyHandle, EventOverlap, Hook]:
        if dispatch_wait_recv_cost_stats is not None:
            _reject_unsupported(dispatch_wait_recv_cost_stats=dispatch_wait_recv_cost_stats)
        if use_nvfp4:
            rows, scales, counts, handle, event, hook = self._dispatch_nvfp4(
                x,
                topk_idx,
                (num_max_dispatch_tokens_per_rank, num_experts),
                (async_finish, return_recv_hook),
                global_scale=None if x_global_scale is None else x_global_scale.ravel()[:1],
                stats=cumulative_local_expert_recv_stats,
            )
            return (rows.permute(1, 2, 0), scales.block_scales), counts, handle, event, hook
        scope = self._get_stream_scope(async_finish, return_recv_hook)
        key = (
            (x.shape, x.dtype, x.device),
            (topk_idx.shape, topk_idx.dtype, topk_idx.device),
            num_max_dispatch_tokens_per_rank,
            num_experts,
            use_fp8,
            round_scale,
            use_ue8m0,
        )
        if is_compiling():
            quantize, stats = _get_quantize_format(*key[4:]), cumulative_local_expert_recv_stats
            results = self._trace_dispatch(x, topk_idx, *key[2:4], quantize, stats)
            return *results, scope.create_event(), _finish_nothing if return_recv_hook else None
        plan = self._plans.get(key)
        if plan is None:
            plan = self._plans[key] = self._create_plan(*key[:4], _get_quantize_format(*key[4:]))
        table, stats = plan.allocate_table(), cumulative_local_expert_recv_stats
        counts = get_segment_counts(table, plan.segment_count)
        handle = LowLatencyHandle(self, plan, table)
        if stats is not None:
            check_statistics(stats, plan)
        if return_recv_hook and self._can_split(plan.endpoint, plan.shape, x):
            out, batch = plan.allocate_outside_arena(), Batch()
            plan.launch(table, out, x, topk_idx, None, None, None, batch, totals=stats)
            return pack_payload(out), counts, handle, EventOverlap(), batch.finish
        out = plan.allocate_outputs()
        with scope:
            plan.launch(table, out, x, topk_idx, totals=stats)
            event = scope.create_holding_event((x, topk_idx, stats, table, out[0], out[1]))
        return (
            pack_payload(out),
            counts,
            handle,
            event,
            Batch().finish if return_recv_hook else None,
        )

    def _trace_dispatch(
        self,
        x: Tensor,
        indices: Tensor,
        max_tokens: int,
        expert_count: int,
        quantize: str | None,
        stats: Tensor | None,
    ) -> tuple[Payload, Tensor, LowLatencyHandle]:
        shape = self._compute_shape(get_signature(indices), max_tokens, expert_count)
        endpoint = self._get_low_latency_endpoint()
        plan = TracedPlan(endpoint, shape, indices.dtype, hidden=x.shape[-1], dtype=x.dtype)
        table, out = plan.trace_dispatch(
            x, indices, quantize=quantize, column_major=True, max_tokens=max_tokens
        )
        handle = LowLatencyHandle(self, plan, table)
        counts = handle.route_state.get_counts()
        if stats is not None:
            check_statistics(stats, plan)
            stats.add_(counts)
        return pack_payload(out), counts, handle

    def low_latency_dispatch_fp4(
        self,
        x: Tensor,
        x_scales: Tensor,
        topk_idx: Tensor,
        num_max_dispatch_tokens_per_rank: int,
        num_experts: int,
        per_token_scale: Tensor | None = None,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        swizzle_scales: bool = False,
    ) -> tuple[tuple[Tensor, Tensor, Tensor | None], Tensor, LowLatencyHandle, EventOverlap, Hook]:
        """Sends rows that are already NVFP4. Returns rows, block scales and per-token scales."""
        token_count, row_bytes = get_matrix_sizes("x", x.shape)
        if x.itemsize != 1:
            raise InvalidArgumentError(f"x is {x.dtype}; it must hold two FP4 values in each byte")
        rows, scales, counts, handle, event, hook = self._dispatch_nvfp4(
            x,
            topk_idx,
            (num_max_dispatch_tokens_per_rank, num_experts),
            (async_finish, return_recv_hook),
            scales=pack_scales(x_scales, per_token_scale, token_count, 2 * row_bytes),
            scale_dtype=x_scales.dtype,
            is_swizzled=swizzle_scales,
        )
        return (rows, scales.block_scales, scales.token_scales), counts, handle, event, hook

    def _dispatch_nvfp4(
        self,
        x: Tensor,
        indices: Tensor,
        limits: tuple[int, int],
        modes: tuple[bool, bool],
        *,
        scales: Tensor | None = None,
        global_scale: Tensor | None = None,
        stats: Tensor | None = None,
        scale_dtype: torch.dtype = torch.float8_e4m3fn,
        is_swizzled: bool = True,
    ) -> tuple[Tensor, ReceivedScales, Tensor, LowLatencyHandle, EventOverlap, Hook]:
        """Quantises `x` unless it has `scales`. `limits` are the maximum token count and the expert
        count; `modes` are async_finish and return_recv_hook."""
        scope, has_hook = self._get_stream_scope(*modes), modes[1]
        hidden = get_matrix_sizes("x", x.shape)[1] * (1 if scales is None else 2)
        check_hidden(hidden)
        quantize = "nvfp4" if scales is None else None
        key = (
            get_signature(x),
            get_signature(indices),
            *limits,
            quantize,
            get_optional_signature(scales),
        )
        plan = self._plans.get(key)
        if plan is None:
            plan = self._plans[key] = self._create_plan(*key)
            plan.hidden = hidden  # of the handle, and so of combine
        if stats is not None:
            check_statistics(stats, plan)
        scale_bytes = 0 if scales is None else scales.shape[1]
        batch = (
            Batch()
            if has_hook and self._can_split(plan.endpoint, plan.shape, x, scale_bytes)
            else None
        )
        table = plan.allocate_table()
        out = plan.allocate_outside_arena() if batch else plan.allocate_outputs()
        assert out[1] is not None
        received = ReceivedScales(out[1], hidden, is_swizzled, scale_dtype)
        hook: Hook = Batch().finish if has_hook else None
        with scope:
            plan.launch(table, out, x, indices, None, scales, global_scale, batch, totals=stats)
            if batch:
                hook = functools.partial(_finish_and_copy_scales, batch, received)
            else:
                received.copy()
            inputs = x, indices, scales, global_scale, stats
            outputs = table, *out[:2], received.block_scales, received.token_scales
            event = scope.create_holding_event((*inputs, *outputs))
        counts = get_segment_counts(table, plan.segment_count)
        return out[0], received, counts, LowLatencyHandle(self, plan, table), event, hook

    def low_latency_combine(
        self,
        x: Tensor,
        topk_idx: Tensor,
        topk_weights: Tensor,
        handle: LowLatencyHandle,
        use_logfmt: bool = False,
        zero_copy: bool = False,
        async_finish: bool = False,
        return_recv_hook: bool = False,
        out: Tensor | None = None,
        combine_wait_recv_cost_stats: Tensor | None = None,
        overlap: bool = False,
        packed_recv_count: Tensor | None = None,
        comp_signal: Tensor | None = None,
        block_m: int = 64,
        threshold: int = 0,
        num_sms: int = DEFAULT_OVERLAP_SM_COUNT,
        src_signals: Tensor | None = None,
        src_signal_expect_value: int = 0,
    ) -> tuple[Tensor, EventOverlap, Hook]:
        if use_logfmt or combine_wait_recv_cost_stats is not None:
            _reject_unsupported(
                use_logfmt=use_logfmt,
                combine_wait_recv_cost_stats=combine_wait_recv_cost_stats,
            )
        endpoint, shape, table = LowLatencyHandle.unpack(handle)
        scope = self._get_stream_scope(async_finish, return_recv_hook)
        if zero_copy:
            if self._next_combine_rows is None:
                raise InvalidUsageError("zero_copy needs get_next_low_latency_combine_buffer first")
            x, self._next_combine_rows = self._next_combine_rows, None
        if is_compiling() and not overlap:
            sums, _ = trace_combine((endpoint, shape, table), x, None, topk_weights, topk_idx)
            out = sums if out is None else out.copy_(sums)
            return out, scope.create_event(), _finish_nothing if return_recv_hook else None
        ready, sm_count = None, 0
        if overlap:
            ready = _get_ready_counters(
                src_signals, src_signal_expect_value, comp_signal, block_m, threshold
            )
            sm_count = min(num_sms, endpoint.sm_count)
        plan = get_combine_plan(
            endpoint, shape, x.shape, x.dtype, x.device, _abi.GIVEN_WEIGHTS, sm_count
        )
        sums = out if out is not None and plan.can_write_to(out) else plan.allocate_output()
        out = sums if out is None else out
        if return_recv_hook and self._can_split(endpoint, shape, x):
            batch = Batch()
            plan.launch(table, sums, x, (), None, topk_weights, batch, topk_idx, ready)
            if out is sums:
                return out, EventOverlap(), batch.finish
            return out, EventOverlap(), functools.partial(_finish_and_copy, batch, out, sums)
        with scope:
            plan.launch(table, sums, x, (), None, topk_weights, None, topk_idx, ready)
            if out is not sums:
                out.copy_(sums)
            event = scope.create_holding_event(
                (x, topk_idx, topk_weights, table, sums, out, src_signals, comp_signal)
            )
        return out, event, Batch().finish if return_recv_hook else None

    def get_next_low_latency_combine_buffer(self, handle: LowLatencyHandle) -> Tensor:
        """The rows that the next combine with `zero_copy` reads, in the dispatched `x`'s type."""
        endpoint, shape, _ = LowLatencyHandle.unpack(handle)
        sizes = (endpoint.get_segment_count(shape), shape.capacity, handle.hidden)
        rows = self._next_combine_rows
        dtype = handle._plan.dtype if handle._plan.dtype in COMBINE_TYPES else torch.bfloat16
        if rows is None or rows.shape != sizes or rows.dtype != dtype:
            signature = (shape.token_count, handle.hidden), dtype, endpoint.device
            rows = self._next_combine_rows = get_cached_route_plan(
                endpoint, shape, signature
            ).allocate_outputs()[0]
        return rows

    def clean_low_latency_buffer(
        self, num_max_dispatch_tokens_per_rank: int, hidden: int, num_experts: int
    ) -> None:
        """Ferry has nothing to clean. With `enable_shrink`, a barrier masks missing ranks."""
        if self.enable_shrink and self.low_latency_mode:
            self._get_low_latency_endpoint().barrier()
