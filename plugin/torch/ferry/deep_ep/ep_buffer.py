"""DeepEP 2.5's `EPBuffer`: `ElasticBuffer` with other parameters and deferred results."""

import functools
from typing import Any

import torch.distributed as dist
from torch import Tensor

from ..errors import InvalidArgumentError, UnsupportedError
from ._base import Bias, Payload, _unpack_bias
from .elastic import ElasticBuffer
from .events import EventHandle, EventOverlap
from .handles import EPHandle


def _check_deferred_call(defer_epilogue: bool, async_with_compute_stream: bool) -> None:
    if defer_epilogue and not async_with_compute_stream:
        raise InvalidArgumentError("defer_epilogue is True, but async_with_compute_stream is False")


def _add_bias(tokens: Tensor, weights: Tensor | None, bias: Bias) -> tuple[Tensor, Tensor | None]:
    for bias_tensor in () if bias is None else _unpack_bias(bias):
        tokens += bias_tensor
    return tokens, weights


class EPBuffer(ElasticBuffer):
    """With `defer_epilogue`, a call still launches at once, and its event returns the results."""

    def __init__(
        self,
        group: dist.ProcessGroup,
        num_bytes: int | None = None,
        num_max_tokens_per_rank: int = 0,
        hidden: int = 0,
        num_topk: int = 0,
        use_fp8_dispatch: bool = False,
        lb_allocation_plan_or_num_bytes: object = 0,
        *options: Any,
        **named_options: Any,
    ) -> None:
        """The remaining parameters are those of `ElasticBuffer`, from `deterministic` on."""
        if lb_allocation_plan_or_num_bytes:
            raise UnsupportedError(
                f"lb_allocation_plan_or_num_bytes is {lb_allocation_plan_or_num_bytes}; it must be "
                "0, since the lb_ calls are not implemented: use ferry.Placement"
            )
        sizes = num_max_tokens_per_rank, hidden, num_topk
        super().__init__(group, num_bytes, 0, *sizes, use_fp8_dispatch, *options, **named_options)

    def dispatch(  # type: ignore[override]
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
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        handle: EPHandle | None = None,
        do_handle_copy: bool = False,
        do_cpu_sync: bool | None = None,
        do_expand: bool = False,
        do_zero_padding: bool = False,
        use_tma_aligned_col_major_sf: bool = False,
        defer_epilogue: bool = False,
    ) -> tuple[Payload, Tensor | None, Tensor | None, EPHandle, EventOverlap] | EventOverlap:
        _check_deferred_call(defer_epilogue, async_with_compute_stream)
        results = super().dispatch(
            x,
            topk_idx,
            topk_weights,
            cumulative_local_expert_recv_stats,
            num_experts,
            num_max_tokens_per_rank,
            expert_alignment,
            num_sms,
            num_qps,
            previous_event,
            None,  # previous_event_before_epilogue
            async_with_compute_stream,
            allocate_on_comm_stream,
            handle,
            do_handle_copy,
            do_cpu_sync,
            do_expand,
            do_zero_padding,
            use_tma_aligned_col_major_sf,
        )
        if not defer_epilogue:
            return results
        outputs, event = results[:4], results[4]
        event.register_hook_after_wait(lambda: outputs)
        return event

    def combine(  # type: ignore[override]
        self,
        x: Tensor,
        handle: EPHandle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        num_sms: int = 0,
        num_qps: int = 0,
        previous_event: EventHandle | None = None,
        async_with_compute_stream: bool = False,
        allocate_on_comm_stream: bool = False,
        defer_epilogue: bool = False,
        use_fp32_output: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap] | EventOverlap:
        _check_deferred_call(defer_epilogue, async_with_compute_stream)
        if use_fp32_output:
            raise UnsupportedError("use_fp32_output is True; pass FP32 rows for an FP32 result")
        tokens, weights, event = super().combine(
            x,
            handle,
            topk_weights,
            None if defer_epilogue else bias,  # a deferred call's is not ready until the wait
            num_sms,
            num_qps,
            previous_event,
            None,  # previous_event_before_epilogue
            async_with_compute_stream,
            allocate_on_comm_stream,
        )
        if not defer_epilogue:
            return tokens, weights, event
        event.register_hook_after_wait(functools.partial(_add_bias, tokens, weights, bias))
        return event
