"""Ferry in place of SGLang's `deepep_v2` dispatcher. Rows arrive as DeepGEMM reads them."""

from typing import Any

from sglang.srt.layers.dp_attention import get_is_extend_in_batch
from sglang.srt.layers.moe.token_dispatcher.base import BaseDispatcher
from sglang.srt.layers.moe.token_dispatcher.deepep import DeepEPLLDispatchOutput
from sglang.srt.layers.moe.token_dispatcher.deepep_v2 import (
    DeepEPv2Dispatcher,
    DeepEPv2DispatchOutput,
)
from torch import Tensor

from .._outputs import Quantize
from ..group import Group, Received, Route, get_group

_EXPERT_ALIGNMENT = 128  # of DeepGEMM's contiguous layout
_SCALE_BLOCK_SIZE = 128  # the only one that SGLang's masked layout has


def replace_dispatcher(dispatcher: Any, runner_config: Any) -> Any:
    """Keeps SGLang's own for other backends, MXFP8, and models that weight rows themselves."""
    if (
        type(dispatcher) is not DeepEPv2Dispatcher
        or dispatcher._impl.activation_scale_block_size != _SCALE_BLOCK_SIZE
        or runner_config.no_combine
    ):
        return dispatcher
    return FerryDispatcher(dispatcher)


class FerryDispatcher(DeepEPv2Dispatcher):  # type: ignore[misc]
    """Dispatch quantises, and combine applies the weights."""

    def __init__(self, dispatcher: DeepEPv2Dispatcher) -> None:
        BaseDispatcher.__init__(self)
        self._impl = dispatcher._impl  # for its configuration only
        self.num_max_dispatch_tokens_per_rank = dispatcher.num_max_dispatch_tokens_per_rank
        self.use_fp8_dispatch = dispatcher.use_fp8_dispatch
        self._quantize: Quantize | None = None
        if self.use_fp8_dispatch:
            self._quantize = "fp8_ue8m0" if self._impl.scale_format.ue8m0 else "fp8"
        self._group: Group | None = None
        self._route: Route | None = None

    @property
    def prebuild_pending(self) -> bool:
        return self._group is None

    def prebuild(self) -> None:
        self._get_group()

    def _get_group(self) -> Group:
        self._group = self._group or get_group(self._impl.group)
        return self._group

    def _dispatch_tokens(self, tokens: Tensor, topk_output: Any, **layout: Any) -> Received:
        received = self._get_group().dispatch(
            tokens,
            topk_output.topk_ids,
            topk_output.topk_weights,
            experts=self._impl.num_experts,
            quantize=self._quantize,
            **layout,
        )
        self._route = received.route
        return received

    def dispatch(self, hidden_states: Tensor, topk_output: Any) -> Any:
        if get_is_extend_in_batch():
            return self._dispatch_contiguous(hidden_states, topk_output)
        return self._dispatch_masked(hidden_states, topk_output)

    def _dispatch_contiguous(self, tokens: Tensor, topk_output: Any) -> Any:
        received = self._dispatch_tokens(
            tokens,
            topk_output,
            alignment=_EXPERT_ALIGNMENT,
            column_major_scales=self._quantize == "fp8_ue8m0",
        )
        return DeepEPv2DispatchOutput(
            received.rows,
            received.scales,
            topk_ids=None,
            topk_weights=None,  # the runner then leaves the rows unweighted
            psum_num_recv_tokens_per_expert=received.offsets[:-1] + received.counts,
            is_expanded=True,
            expert_alignment=_EXPERT_ALIGNMENT,
        )

    def _dispatch_masked(self, tokens: Tensor, topk_output: Any) -> Any:
        indices, rank_count = topk_output.topk_ids, self._get_group().ranks
        self._impl._validate_common(tokens, indices)
        received = self._dispatch_tokens(
            tokens,
            topk_output,
            capacity=self._impl._masked_token_capacity(len(tokens), rank_count),
            strided=True,
            column_major_scales=self._quantize is not None,
        )
        return DeepEPLLDispatchOutput(
            received.rows,
            received.scales,
            indices,
            topk_output.topk_weights,
            masked_m=received.counts,
            expected_m=indices.numel() * rank_count // self._impl.num_experts + 1,
        )

    def combine(self, combine_input: Any) -> Tensor:
        route, self._route = self._route, None
        assert route is not None
        return self._get_group().combine(combine_input.hidden_states, route)
