"""The code that DeepEP's two buffer classes share."""

import contextlib
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor
from torch.compiler import is_compiling

from .. import _abi
from .._bootstrap import Peers
from .._combine import get_combine_plan
from .._config import create_config
from .._dispatch import DispatchOutputs, DispatchPlan
from .._endpoint import Endpoint, Shape
from .._integers import INT_MAX, check_range
from .._outputs import get_segment_counts, get_segment_ends, get_segment_offsets
from .._tensors import check_signature, get_signature
from ..errors import InvalidArgumentError, InvalidUsageError
from ._operators import TracedPlan, count_received, trace_combine, trace_count
from ._stream_scope import StreamScope
from .events import EventHandle, EventOverlap

Payload = Tensor | tuple[Tensor, Tensor]
Bias = Tensor | tuple[Tensor, Tensor] | None

MIB = 1 << 20


def unpack_payload(x: Payload) -> tuple[Tensor, Tensor | None]:
    return x if isinstance(x, tuple) else (x, None)


def pack_payload(out: DispatchOutputs) -> Payload:
    return out[0] if out[1] is None else (out[0], out[1])


def _unpack_bias(bias: Tensor | tuple[Tensor, Tensor]) -> list[Tensor]:
    biases = [bias] if isinstance(bias, Tensor) else [item for item in bias if item is not None]
    if len(biases) > 2:
        raise InvalidArgumentError(f"bias has {len(biases)} tensors; the maximum is 2")
    return biases


def round_up(value: int, unit: int) -> int:
    return -(-value // unit) * unit


def compute_arena_bytes(row_count: int, row_bytes: int) -> int:
    """The size of one output with its auxiliary arrays, plus the allocator's small segments."""
    return round_up(row_count * (row_bytes + 512) + 24 * MIB, 2 * MIB)


def check_expert_count(num_experts: int, rank_count: int) -> None:
    check_range("num_experts", num_experts, 1, _abi.MAX_EXPERTS)
    if num_experts % rank_count:
        raise InvalidArgumentError(
            f"num_experts is {num_experts}, not a multiple of {rank_count} ranks"
        )


def check_token_count(token_count: int, name: str, max_tokens: int) -> None:
    check_range(name, max_tokens, 1, _abi.MAX_TOKENS)
    if token_count > max_tokens:
        raise InvalidArgumentError(f"there are {token_count} tokens, but {name} is {max_tokens}")


def check_statistics(statistics: Tensor, plan: DispatchPlan | TracedPlan) -> None:
    name, endpoint = "cumulative_local_expert_recv_stats", plan.endpoint
    sizes = (plan.shape.expert_count // endpoint.rank_count,)
    check_signature(name, get_signature(statistics), sizes, torch.int32, endpoint.device)
    if not statistics.is_contiguous():
        raise InvalidArgumentError(f"{name} has stride {statistics.stride(0)}; it must be 1")


class RecvCounts(NamedTuple):
    capacity: int
    token_count: int
    per_expert: list[int]
    on_device: Tensor  # tokens from each rank, then rows of each local expert


class RouteState(NamedTuple):
    """A handle's route."""

    endpoint: Endpoint
    shape: Shape
    table: Tensor

    def get_counts(self) -> Tensor:
        return get_segment_counts(self.table, self.endpoint.get_segment_count(self.shape))

    def get_offsets(self) -> Tensor:
        return get_segment_offsets(self.table, self.endpoint.get_segment_count(self.shape))

    def get_ends(self) -> Tensor:
        if self.shape.alignment == 1:
            return self.get_offsets()[1:]
        return get_segment_ends(self.table, self.endpoint.get_segment_count(self.shape))


class Handle:
    """Keeps its buffer alive. Megatron-LM replaces a buffer that is too small, and then gives the
    new one old handles, so a call always runs on the group of its handle."""

    def __init__(
        self, buffer: "BufferBase", plan: DispatchPlan | TracedPlan, table: Tensor
    ) -> None:
        self._buffer, self._plan, self._table = buffer, plan, table

    @property
    def route_state(self) -> RouteState:
        return RouteState(self._plan.endpoint, self._plan.shape, self._table)

    @classmethod
    def unpack(cls, handle: object) -> tuple[Endpoint, Shape, Tensor]:
        if not isinstance(handle, cls):
            raise InvalidArgumentError(f"handle is a {type(handle).__name__}, not {cls.__name__}")
        return handle._plan.endpoint, handle._plan.shape, handle._table


class BufferBase:
    def __init__(
        self,
        ranks: dist.ProcessGroup | Peers,
        arena_bytes: int,
        explicitly_destroy: bool,
        fault_tolerant: bool,
        timeout: float | None = None,
    ) -> None:
        self.explicitly_destroy = explicitly_destroy
        config = create_config(
            arena_bytes=arena_bytes, timeout=timeout, fault_tolerant=fault_tolerant
        )
        self._endpoint = endpoint = Endpoint(ranks, config)
        self._endpoints = [endpoint]
        self._comm_stream = torch.cuda.Stream(priority=-1) if endpoint.on_gpu else None
        self._max_sm_count = (
            torch.cuda.get_device_properties(endpoint.device).multi_processor_count
            if endpoint.on_gpu
            else 0
        )

    def destroy(self) -> None:
        """Waits for the device and frees the buffer. Tensors that it returned stay valid."""
        with contextlib.ExitStack() as stack:
            for endpoint in self._endpoints:
                stack.callback(endpoint.destroy)

    def __del__(self) -> None:
        for endpoint in getattr(self, "_endpoints", ()):
            if not self.explicitly_destroy:
                endpoint.destroy_implicitly()

    def synchronize(self) -> None:
        """Not in DeepEP. Waits for the current stream, and raises any error not raised yet."""
        for endpoint in dict.fromkeys((self._endpoints[-1], self._endpoint)):
            endpoint.synchronize()

    def suspend(self) -> None:
        """Not in DeepEP. As `ferry.Group.suspend`."""
        for endpoint in self._endpoints:
            endpoint.suspend()

    def resume(self) -> None:
        """Not in DeepEP. As `ferry.Group.resume`."""
        for endpoint in self._endpoints:
            endpoint.resume()

    def _clamp_sm_count(self, num_sms: int) -> int:
        if not 0 <= num_sms <= INT_MAX:
            check_range("num_sms", num_sms)
        return num_sms if num_sms < self._max_sm_count else self._max_sm_count

    def get_comm_stream(self) -> torch.cuda.Stream:
        if self._comm_stream is None:
            raise InvalidUsageError("a buffer on the CPU has no stream")
        return self._comm_stream

    def _count_received(self, shape: Shape, indices: Tensor) -> RecvCounts:
        """Waits for the current stream."""
        endpoint, rank_count = self._endpoint, self._endpoint.rank_count
        if is_compiling():
            capacity, values, counts = trace_count(endpoint, shape, indices)
        else:
            capacity, counts = count_received(endpoint, shape, indices)
            values = counts.tolist()
        return RecvCounts(capacity, sum(values[:rank_count]), values[rank_count:], counts)

    def _combine(
        self,
        scope: StreamScope,
        route_state: tuple[Endpoint, Shape, Tensor],
        x: Tensor,
        topk_weights: Tensor | None,
        bias: Bias,
        sm_count: int,
        single_reduction: bool = False,
        start_event: EventHandle | None = None,
    ) -> tuple[Tensor, Tensor | None, EventOverlap]:
        endpoint, shape, table = route_state
        biases = () if bias is None else _unpack_bias(bias)
        sm_count = self._clamp_sm_count(sm_count)
        if is_compiling():
            if start_event is not None:
                start_event.current_stream_wait()
            options = biases, sm_count, single_reduction
            tokens, weights = trace_combine(route_state, x, topk_weights, None, None, *options)
            return tokens, weights, scope.create_event()
        plan = get_combine_plan(
            endpoint, shape, x.shape, x.dtype, x.device, _abi.UNWEIGHTED, sm_count, single_reduction
        )
        with scope:
            if start_event is not None:
                start_event.current_stream_wait()
            out = scope.allocate(plan.allocate_output)
            weights = plan.launch(table, out, x, biases, topk_weights)
            return out, weights, scope.create_event(x, topk_weights, table, out, weights, *biases)
