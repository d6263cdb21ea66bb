"""The drop-in's calls as custom operators, for torch.compile. As in DeepEP, none has a gradient.

They follow the conventions of `ferry._operators`, and run unsplit on the current stream.
"""

from typing import Any, NamedTuple, Sequence  # noqa: UP035 (PyTorch 2.6 needs it for a schema)

import torch
from torch import Tensor
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op

from .. import _abi, _count
from .._combine import get_combine_plan
from .._dispatch import DispatchOutputs, get_dispatch_plan
from .._endpoint import Endpoint, Shape, get_endpoint
from .._operators import (
    _create_fake_tensor,
    _create_traced_shape,
    _forbid_recomputation,
    _replace_none_with_empty,
    _uses_inductor_graphs,
)
from .._outputs import (
    create_dense_spec,
    get_payload_specs,
    get_routing_specs,
    get_row_dims,
    get_table_spec,
)
from .._tensors import get_optional_signature, get_signature

Layout = tuple[Tensor, Tensor, Tensor, Tensor]


def allocate_layout(endpoint: Endpoint, indices: Tensor, expert_count: int) -> Layout:
    """The tokens of each rank, node and expert, and whether each token goes to each rank."""
    return (
        indices.new_empty(endpoint.rank_count, dtype=torch.int32),
        indices.new_empty(endpoint.node_count, dtype=torch.int32),
        indices.new_empty(expert_count, dtype=torch.int32),
        indices.new_empty((indices.shape[0], endpoint.rank_count), dtype=torch.bool),
    )


def fill_layout(endpoint: Endpoint, indices: Tensor, layout: Layout) -> None:
    per_rank, per_node, per_expert, mask = layout
    _count.count_tokens(
        endpoint,
        Shape(indices.shape[0], indices.shape[1], len(per_expert), False, False, 1, 0),
        indices,
        local=True,
        tokensPerRank=per_rank.data_ptr(),
        tokensPerNode=per_node.data_ptr(),
        tokensPerExpert=per_expert.data_ptr(),
        tokenInRank=mask.data_ptr(),
    )


@torch.library.custom_op("ferry::deep_ep_layout", mutates_args=())
def compute_layout(group: str, indices: Tensor, expert_count: int) -> Layout:
    layout = allocate_layout(get_endpoint(group), indices, expert_count)
    fill_layout(get_endpoint(group), indices, layout)
    return layout


@compute_layout.register_fake
def _(group: str, indices: Tensor, expert_count: int) -> Layout:
    return allocate_layout(get_endpoint(group), indices, expert_count)


def count_received(endpoint: Endpoint, shape: Shape, indices: Tensor) -> tuple[int, Tensor]:
    """Waits for the capacity. Also returns the tokens from each rank, then each expert's rows."""
    rank_count = endpoint.rank_count
    counts = endpoint.empty((rank_count + shape.expert_count // rank_count,), (1,), torch.int32)
    address = counts.data_ptr()
    capacity = _count.count_exact_capacity(
        endpoint, shape, indices, recvPerRank=address, recvPerExpert=address + 4 * rank_count
    )
    return capacity, counts


@torch.library.custom_op("ferry::deep_ep_count", mutates_args=())
def _count_operator(group: str, shape: Sequence[int], indices: Tensor) -> tuple[Tensor, Tensor]:
    capacity, counts = count_received(get_endpoint(group), Shape(*shape), indices)
    return torch.tensor([capacity, *counts.tolist()], device="cpu"), counts


@_count_operator.register_fake
def _(group: str, shape: Sequence[int], indices: Tensor) -> tuple[Tensor, Tensor]:
    _forbid_recomputation()
    rank_count = get_endpoint(group).rank_count
    length = rank_count + int(shape[2]) // rank_count
    host_counts = indices.new_empty(1 + length, dtype=torch.int64, device="cpu")
    return host_counts, indices.new_empty(length, dtype=torch.int32)


def trace_count(endpoint: Endpoint, shape: Shape, indices: Tensor) -> tuple[int, list[int], Tensor]:
    """As `count_received`, with the counts as a list too."""
    host_counts, counts = _count_operator(endpoint.name, list(_create_traced_shape(shape)), indices)
    capacity, *values = host_counts.tolist()
    torch._check(capacity >= 0)
    return capacity, values, counts


@torch.library.custom_op("ferry::deep_ep_dispatch", mutates_args=())
def _dispatch_operator(
    group: str,
    shape: Sequence[int],
    x: Tensor,
    routing: Tensor,
    weights: Tensor | None,
    scales: Tensor | None,
    index_dtype: torch.dtype | None,
    quantize: str | None,
    column_major: bool,
    uses_cached_route: bool,
    has_sources: bool,
    sm_count: int,
    clear_unused: int,
    max_tokens: int,
) -> tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]:
    """`routing` is the table of a cached route, or else the indices."""
    endpoint = get_endpoint(group)
    plan = get_dispatch_plan(
        endpoint,
        tuple(shape[2:]),
        get_signature(x),
        (tuple(shape[:2]), index_dtype, routing.device),
        get_optional_signature(weights),
        get_optional_signature(scales),
        quantize,
        column_major,
        uses_cached_route,
        has_sources,
        sm_count,
        clear_unused,
        max_tokens=max_tokens,
    )
    table, indices = (routing, None) if uses_cached_route else (plan.allocate_table(), routing)
    in_arena = not _uses_inductor_graphs(endpoint)
    out = plan.allocate_outputs() if in_arena else plan.allocate_outside_arena()
    plan.launch(table, out, x, indices, weights, scales)
    results = *out, None if uses_cached_route else table
    return tuple(_replace_none_with_empty(tensor, x) for tensor in results)  # type: ignore[return-value]


@_dispatch_operator.register_fake
def _(group: str, shape: Sequence[int], x: Tensor, *inputs: Any) -> tuple[Tensor, ...]:
    _forbid_recomputation()
    _, weights, scales, index_dtype, quantize, column_major, is_cached, has_sources, *_ = inputs
    endpoint, traced = get_endpoint(group), _create_traced_shape(shape)
    rows, scales_signature = get_row_dims(endpoint, traced), get_optional_signature(scales)
    specs = (
        *get_payload_specs(rows, get_signature(x), scales_signature, quantize, column_major),
        *get_routing_specs(rows, traced, index_dtype, weights is not None),
        create_dense_spec((*rows, 2), torch.int32) if has_sources else None,
        None if is_cached else get_table_spec(endpoint, traced),
    )
    return tuple(_create_fake_tensor(spec, x) for spec in specs)


class TracedPlan(NamedTuple):
    """What a handle reads of a `DispatchPlan`, which compiled code cannot create."""

    endpoint: Endpoint
    shape: Shape
    index_dtype: torch.dtype | None
    clear_unused: int = _abi.CLEAR_NOTHING
    hidden: int = 0  # this and dtype: of a low-latency dispatch's x
    dtype: torch.dtype = torch.bfloat16

    def trace_dispatch(
        self,
        x: Tensor,
        routing: Tensor,
        weights: Tensor | None = None,
        scales: Tensor | None = None,
        *,
        quantize: str | None = None,
        column_major: bool = False,
        uses_cached_route: bool = False,
        has_sources: bool = False,
        sm_count: int = 0,
        max_tokens: int = 0,
    ) -> tuple[Tensor, DispatchOutputs]:
        """Returns the table and the outputs."""
        rows, row_scales, row_indices, row_weights, sources, table = _dispatch_operator(
            self.endpoint.name,
            list(_create_traced_shape(self.shape)),
            *_detach_tensors(x, routing, weights, scales),
            self.index_dtype,
            quantize,
            bool(column_major),
            uses_cached_route,
            has_sources,
            sm_count,
            self.clear_unused,
            max_tokens,
        )
        return routing if uses_cached_route else table, (
            rows,
            row_scales if quantize or scales is not None else None,
            row_indices if self.index_dtype is not None and not self.shape.by_expert else None,
            None if weights is None else row_weights,
            sources if has_sources else None,
        )


@torch.library.custom_op("ferry::deep_ep_combine", mutates_args=())
def _combine_operator(
    group: str,
    shape: Sequence[int],
    table: Tensor,
    rows: Tensor,
    row_weights: Tensor | None,
    weights: Tensor | None,
    indices: Tensor | None,
    biases: Sequence[Tensor],
    sm_count: int,
    single_reduction: bool,
) -> tuple[Tensor, Tensor]:
    weighting = _abi.UNWEIGHTED if weights is None else _abi.GIVEN_WEIGHTS
    options = weighting, sm_count, single_reduction
    plan = get_combine_plan(get_endpoint(group), Shape(*shape), *get_signature(rows), *options)
    tokens = plan.allocate_output()
    token_weights = plan.launch(table, tokens, rows, biases, row_weights, weights, None, indices)
    return tokens, _replace_none_with_empty(token_weights, rows)


@_combine_operator.register_fake
def _(group: str, shape: Sequence[int], *inputs: Any) -> tuple[Tensor, Tensor]:
    _forbid_recomputation()
    _, rows, row_weights, *_ = inputs
    weight_sizes = (0,) if row_weights is None else shape[:2]
    token_weights = rows.new_empty(weight_sizes, dtype=torch.float32)
    return rows.new_empty((shape[0], rows.shape[-1])), token_weights


def trace_combine(
    route_state: tuple[Endpoint, Shape, Tensor],
    rows: Tensor,
    row_weights: Tensor | None = None,
    weights: Tensor | None = None,
    indices: Tensor | None = None,
    biases: Sequence[Tensor] = (),
    sm_count: int = 0,
    single_reduction: bool = False,
) -> tuple[Tensor, Tensor | None]:
    endpoint, shape, table = route_state
    inputs = _detach_tensors(table, rows, row_weights, weights, indices)
    tokens, token_weights = _combine_operator(
        endpoint.name,
        list(_create_traced_shape(shape)),
        *inputs,
        _detach_tensors(*biases),
        sm_count,
        single_reduction,
    )
    return tokens, None if row_weights is None else token_weights


def _detach_tensors(*tensors: Tensor | None) -> list[Tensor | None]:
    return [None if tensor is None else tensor.detach() for tensor in tensors]


for _operator in _count_operator, _dispatch_operator, _combine_operator:
    _register_effectful_op(_operator._opoverload, _EffectType.ORDERED)
