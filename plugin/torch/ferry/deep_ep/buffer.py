"""DeepEP V1's `Buffer` and its normal (high-throughput) calls."""

import dataclasses
from typing import Any

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling

from .. import _abi
from .._bootstrap import Peers
from .._dispatch import DispatchPlan, get_cached_route_plan, get_dispatch_plan
from .._endpoint import Shape
from .._integers import check_range
from .._tensors import check_tensor, get_matrix_sizes, get_optional_signature, get_signature
from ..errors import InvalidArgumentError, UnsupportedError
from ._base import (
    Bias,
    Payload,
    check_expert_count,
    compute_arena_bytes,
    pack_payload,
    round_up,
    unpack_payload,
)
from ._low_latency import LowLatencyCalls
from ._operators import TracedPlan, allocate_layout, compute_layout, fill_layout
from ._stream_scope import get_stream_scope
from .events import EventHandle, EventOverlap
from .handles import NormalHandle


@dataclasses.dataclass
class Config:
    """Ferry uses `num_sms`, and has no chunks to tune."""

    num_sms: int = 20
    num_max_nvl_chunked_send_tokens: int = 6
    num_max_nvl_chunked_recv_tokens: int = 256
    num_max_rdma_chunked_send_tokens: int = 6
    num_max_rdma_chunked_recv_tokens: int = 256

    def get_nvl_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """An arena for one output of a typical batch: 4,096 tokens a rank, top-8."""
        return compute_arena_bytes(4096 * min(num_ranks, 8), hidden_bytes)

    def get_rdma_buffer_size_hint(self, hidden_bytes: int, num_ranks: int) -> int:
        """Ferry sizes its network buffers itself."""
        return 0


class Buffer(LowLatencyCalls):
    """DeepEP's `Buffer`. `num_nvl_bytes` is the arena of normal calls, `num_rdma_bytes` that of
    low-latency ones; it also sizes the slots of calls with a hook. Batches of any size work,
    whatever these are. `fault_tolerant` is as in `ferry.Group`; `enable_shrink` implies it,
    and makes the group of low-latency calls an automatic elastic one."""

    num_sms = 20

    def __init__(
        self,
        group: dist.ProcessGroup | None,
        num_nvl_bytes: int = 0,
        num_rdma_bytes: int = 0,
        low_latency_mode: bool = False,
        num_qps_per_rank: int = 24,
        allow_nvlink_for_low_latency_mode: bool = True,
        allow_mnnvl: bool = False,
        explicitly_destroy: bool = False,
        enable_shrink: bool = False,
        comm: Any = None,
        use_fabric: bool = False,
        *,
        fault_tolerant: bool = False,
    ) -> None:
        if group is None and comm is None:
            raise InvalidArgumentError(
                "Buffer needs a process group, or an MPI communicator as comm"
            )
        ranks = Peers(comm.Get_rank(), comm.Get_size(), comm.allgather) if group is None else group
        super().__init__(
            ranks,
            num_nvl_bytes,
            num_rdma_bytes,
            low_latency_mode,
            explicitly_destroy,
            fault_tolerant,
            enable_shrink,
        )
        self.group = comm if group is None else group
        self.rank, self.group_size = self._endpoint.rank, self._endpoint.rank_count

    @staticmethod
    def is_sm90_compiled() -> bool:
        """Whether FP8 works, which it always does."""
        return True

    @staticmethod
    def set_num_sms(new_num_sms: int) -> None:
        Buffer.num_sms = check_range("new_num_sms", new_num_sms)

    @staticmethod
    def capture() -> EventOverlap:
        return EventOverlap(EventHandle())

    @staticmethod
    def get_dispatch_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    @staticmethod
    def get_combine_config(num_ranks: int) -> Config:
        return Config(Buffer.num_sms)

    def get_dispatch_layout(
        self,
        topk_idx: Tensor,
        num_experts: int,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, EventOverlap]:
        check_expert_count(num_experts, self.group_size)
        endpoint = self._endpoint
        get_matrix_sizes("topk_idx", topk_idx.shape)
        scope = get_stream_scope(
            self._comm_stream, previous_event, async_finish, allocate_on_comm_stream
        )
        with scope:
            if is_compiling():
                layout = compute_layout(endpoint.name, topk_idx, num_experts)
            else:
                layout = scope.allocate(lambda: allocate_layout(endpoint, topk_idx, num_experts))
                fill_layout(endpoint, topk_idx, layout)
            event = scope.create_event(topk_idx, *layout)
        per_rank, per_node, per_expert, mask = layout
        return per_rank, per_node if endpoint.node_count > 1 else None, per_expert, mask, event

    def _convert_mask_to_indices(self, is_token_in_rank: Tensor | None, token_count: int) -> Tensor:
        """Treats each rank as one expert."""
        rank_count, device = self.group_size, self._endpoint.device
        if is_token_in_rank is None:
            raise InvalidArgumentError("dispatch needs topk_idx, is_token_in_rank or a handle")
        if rank_count > _abi.MAX_TOPK:
            raise UnsupportedError(f"on over {_abi.MAX_TOPK} ranks, dispatch needs topk_idx")
        mask = check_tensor(
            "is_token_in_rank", is_token_in_rank, (token_count, rank_count), torch.bool, device
        )
        return torch.where(mask, torch.arange(rank_count, device=device), -1)

    def _sum_over_ranks(self, num_tokens_per_expert: Tensor) -> list[int]:
        """For the local experts, where Ferry has no indices to count."""
        endpoint, rank_count = self._endpoint, self.group_size
        local_expert_count = len(num_tokens_per_expert) // rank_count
        # Token r holds the counts of rank r's experts, padded to a multiple of 16 bytes.
        counts = num_tokens_per_expert.to(endpoint.device, torch.int32).reshape(rank_count, -1)
        x = torch.nn.functional.pad(counts, (0, -local_expert_count % 4)).view(torch.float32)
        indices = torch.arange(rank_count, device=endpoint.device)[:, None]
        layout = rank_count, _abi.BY_RANK, False, 1, rank_count
        plan = get_dispatch_plan(endpoint, layout, get_signature(x), get_signature(indices))
        out = plan.allocate_outside_arena()
        plan.launch(plan.allocate_table(), out, x, indices)
        return out[0].view(torch.int32)[:, :local_expert_count].sum(0).tolist()

    def _compute_shape_and_totals(
        self, indices: Tensor, has_experts: bool, per_expert: Tensor, num_worst_tokens: int
    ) -> tuple[Shape, list[int]]:
        check_expert_count(len(per_expert), self.group_size)
        token_count, topk = get_matrix_sizes("topk_idx", indices.shape)
        expert_count = len(per_expert) if has_experts else self.group_size
        shape = Shape(token_count, topk, expert_count, False, False, 1, num_worst_tokens)
        if check_range("num_worst_tokens", num_worst_tokens):
            return shape, []
        counts = self._count_received(shape, indices)
        totals = counts.per_expert if has_experts else self._sum_over_ranks(per_expert)
        return shape._replace(capacity=counts.capacity), totals

    def dispatch(
        self,
        x: Payload,
        handle: NormalHandle | None = None,
        num_tokens_per_rank: Tensor | None = None,
        num_tokens_per_rdma_rank: Tensor | None = None,
        is_token_in_rank: Tensor | None = None,
        num_tokens_per_expert: Tensor | None = None,
        topk_idx: Tensor | None = None,
        topk_weights: Tensor | None = None,
        expert_alignment: int = 1,
        num_worst_tokens: int = 0,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[
        Payload, Tensor | None, Tensor | None, list[int] | None, NormalHandle | None, EventOverlap
    ]:
        endpoint = self._endpoint
        plan: DispatchPlan | TracedPlan
        sm_count = self._clamp_sm_count(config.num_sms if config else Buffer.num_sms)
        rows, scales = unpack_payload(x)
        rows_signature, scales_signature = get_signature(rows), get_optional_signature(scales)
        scope = get_stream_scope(
            self._comm_stream, previous_event, async_finish, allocate_on_comm_stream
        )
        if handle is not None:
            if topk_idx is not None or topk_weights is not None:
                raise InvalidArgumentError("a dispatch with a handle takes no topk_idx or weights")
            endpoint, shape, table = NormalHandle.unpack(handle)
            if is_compiling():
                _, out = TracedPlan(endpoint, shape, None).trace_dispatch(
                    rows, table, None, scales, uses_cached_route=True, sm_count=sm_count
                )
                return pack_payload(out), None, None, None, None, scope.create_event()
            plan = get_cached_route_plan(
                endpoint, shape, rows_signature, None, scales_signature, False, None, sm_count
            )
            with scope:
                out = scope.allocate(plan.allocate_outputs)
                plan.launch(table, out, rows, None, None, scales)
                event = scope.create_event(rows, scales, table, out[0], out[1])
            return pack_payload(out), None, None, None, None, event

        if num_tokens_per_expert is None:
            raise InvalidArgumentError("dispatch needs num_tokens_per_expert, or a handle")
        if topk_weights is not None and topk_idx is None:
            raise InvalidArgumentError("topk_weights needs topk_idx")
        check_range("expert_alignment", expert_alignment, 1)
        with scope:
            indices = topk_idx
            if indices is None:
                indices = self._convert_mask_to_indices(is_token_in_rank, len(rows))
            shape, totals = self._compute_shape_and_totals(
                indices, topk_idx is not None, num_tokens_per_expert, num_worst_tokens
            )
            routing_signatures = get_signature(indices), get_optional_signature(topk_weights)
            clear_unused = _abi.CLEAR_ROUTING if num_worst_tokens else _abi.CLEAR_NOTHING
            if is_compiling():
                plan = TracedPlan(endpoint, shape, indices.dtype, clear_unused)
                table, out = plan.trace_dispatch(
                    rows, indices, topk_weights, scales, sm_count=sm_count
                )
            else:
                plan = get_dispatch_plan(
                    endpoint,
                    shape[2:],
                    rows_signature,
                    *routing_signatures,
                    scales_signature,
                    sm_count=sm_count,
                    clear_unused=clear_unused,
                )
                table = scope.allocate(plan.allocate_table)
                out = scope.allocate(plan.allocate_outputs)
                plan.launch(table, out, rows, indices, topk_weights, scales)
            row_indices, row_weights = out[2:4]
            event = scope.create_event(
                rows, scales, topk_idx, topk_weights, is_token_in_rank, table, *out
            )
        totals = [round_up(total, expert_alignment) for total in totals]
        handle = NormalHandle(self, plan, table)
        recv_topk_idx = None if topk_idx is None else row_indices
        return pack_payload(out), recv_topk_idx, row_weights, totals, handle, event

    def combine(
        self,
        x: Tensor,
        handle: NormalHandle,
        topk_weights: Tensor | None = None,
        bias: Bias = None,
        config: Config | None = None,
        previous_event: EventOverlap | None = None,
        async_finish: bool = False,
        allocate_on_comm_stream: bool = False,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        route_state = NormalHandle.unpack(handle)
        sm_count = config.num_sms if config else Buffer.num_sms
        scope = get_stream_scope(
            self._comm_stream, previous_event, async_finish, allocate_on_comm_stream
        )
        return self._combine(scope, route_state, x, topk_weights, bias, sm_count)

    def internode_dispatch(self, *args: Any, **kwargs: Any) -> tuple[Any, ...]:
        """`dispatch` without `num_worst_tokens`, its tenth argument. One call serves all nodes."""
        if len(args) > 9:
            args = *args[:9], 0, *args[9:]
        return self.dispatch(*args, **kwargs)

    internode_combine = combine
