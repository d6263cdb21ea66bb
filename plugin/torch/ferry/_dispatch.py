"""ferryDispatch on tensors.

Python takes longer to validate and prepare a dispatch than a GPU takes to run a small one. So a
plan caches everything that does not depend on addresses, for each signature of the inputs.
"""

import ctypes
import functools
import math
from collections.abc import Callable, Mapping, Sequence

import torch
from torch import Tensor, is_inference_mode_enabled

from . import _abi
from ._arena import compute_slab_demand
from ._batch import Batch
from ._endpoint import Endpoint, Shape
from ._integers import check_range
from ._outputs import (
    QUANTIZERS,
    create_dense_spec,
    create_route_template,
    get_payload_specs,
    get_routing_specs,
    get_row_dims,
    get_table_spec,
)
from ._profiling import call_dispatch
from ._tensors import (
    Signature,
    check_signature,
    check_weights,
    check_weights_signature,
    convert_weights,
    get_dispatch_data_type,
    get_index_type,
    get_matrix_sizes,
    make_dense,
)

_copy_route = _abi.Route.from_buffer_copy
_copy_args = _abi.DispatchArgs.from_buffer_copy


# Rows, scales, indices, weights and sources: peers write these, so they belong in the arena.
DispatchOutputs = tuple[Tensor, Tensor | None, Tensor | None, Tensor | None, Tensor | None]


class DispatchPlan:
    """`layout` has the fields of a Shape that follow token_count and topk. With
    `uses_cached_route` the plan reads an existing table instead of indices; their dtype, if it is
    not None, is then that of the received indices.

    With `has_version_counters`, received indices and weights count in-place changes even in
    inference mode."""

    def __init__(
        self,
        endpoint: Endpoint,
        layout: tuple[int, ...],
        x: Signature,
        indices: tuple[Sequence[int], torch.dtype | None, torch.device],
        weights: Signature | None = None,
        scales: Signature | None = None,
        quantize: str | None = None,
        column_major: bool = False,
        uses_cached_route: bool = False,
        has_sources: bool = False,
        sm_count: int = 0,
        clear_unused: int = _abi.CLEAR_NOTHING,
        has_version_counters: bool = False,
        max_tokens: int = 0,
        skips_padding: bool = False,
    ) -> None:
        self.endpoint = endpoint
        self.shape = shape = Shape(*get_matrix_sizes("indices", indices[0]), *layout)
        self._route, self._table_offset = create_route_template(endpoint, shape)
        self.clear_unused, self._has_version_counters = clear_unused, has_version_counters
        self.allocate_table = functools.partial(endpoint.empty, *get_table_spec(endpoint, shape))
        self.segment_count = endpoint.get_segment_count(shape)
        row_dims, device = get_row_dims(endpoint, shape), endpoint.device
        self.index_dtype = index_dtype = indices[1]
        self._output_specs = (
            *get_payload_specs(row_dims, x, scales, quantize, column_major),
            *get_routing_specs(row_dims, shape, index_dtype, weights is not None),
            create_dense_spec((*row_dims, 2), torch.int32) if has_sources else None,
        )
        self.allocate_outputs: Callable[[], DispatchOutputs] = self.allocate_outside_arena
        if endpoint.arena:
            sizes = [
                math.prod(spec[0]) * spec[2].itemsize if spec else 0 for spec in self._output_specs
            ]
            self.allocate_outputs = functools.partial(
                endpoint.arena.allocate, *compute_slab_demand(sizes), self.allocate_outside_arena
            )

        hidden, scale_bytes = get_matrix_sizes("x", x[0])[1], 0
        self.hidden, self.dtype = hidden, x[1]
        check_signature("x", x, (shape.token_count, hidden), x[1], device)
        if index_dtype:
            check_signature(
                "indices", (shape[:2], index_dtype, indices[2]), shape[:2], index_dtype, device
            )
        if weights:
            check_weights_signature("weights", weights, shape[:2], device)
        if scales:
            check_signature("scales", scales, (shape.token_count, scales[0][1]), scales[1], device)
            scale_bytes = scales[0][1] * scales[1].itemsize
        self._counts_bytes = 4 * self.segment_count
        self._ends_offset = 2 * self._counts_bytes + 4 if shape.alignment > 1 else 0
        args = _abi.DispatchArgs(
            size=ctypes.sizeof(_abi.DispatchArgs),
            hidden=check_range("hidden", hidden),
            dataType=get_dispatch_data_type(x[1]),
            indexType=get_index_type(index_dtype or torch.int64),
            keptRoute=uses_cached_route,
            scaleBytes=check_range("the byte count of a row of scales", scale_bytes),
            quantize=QUANTIZERS[quantize].code if quantize else _abi.QUANTIZE_NONE,
            columnMajorScales=bool(column_major) and self._output_specs[1] is not None,
            sms=check_range("sms", sm_count),
            clearUnused=clear_unused,
            maxTokens=max_tokens,
            skipPadding=skips_padding,
        )
        self._args = bytes(args)

    def allocate_outside_arena(self) -> DispatchOutputs:
        empty, (rows, scales, indices, weights, sources) = self.endpoint.empty, self._output_specs
        empty_routing = empty
        if self._has_version_counters and is_inference_mode_enabled():
            empty_routing = self._allocate_with_version_counter
        return (
            empty(*rows),
            scales and empty(*scales),
            indices and empty_routing(*indices),
            weights and empty_routing(*weights),
            sources and empty(*sources),
        )

    def _allocate_with_version_counter(
        self, sizes: tuple[int, ...], strides: tuple[int, ...], dtype: torch.dtype
    ) -> Tensor:
        with torch._C._InferenceMode(False):
            return self.endpoint.empty(sizes, strides, dtype)

    def launch(
        self,
        table: Tensor,
        out: DispatchOutputs,
        x: Tensor,
        indices: Tensor | None = None,
        weights: Tensor | None = None,
        scales: Tensor | None = None,
        global_scale: Tensor | None = None,
        split: Batch | None = None,
        fields: Mapping[str, object] | None = None,
        totals: Tensor | None = None,
    ) -> None:
        """Runs on the current stream, with tensors of the planned signatures. `fields` are
        additional fields of ferryDispatchArgs_t. The experts' row counts are added to `totals`,
        which is dense and int32."""
        endpoint = self.endpoint
        route, args = _copy_route(self._route), _copy_args(self._args)
        address = table.data_ptr()
        route.table = address + self._table_offset
        x = make_dense(x)
        args.tokens = x.data_ptr()
        if indices is not None:
            indices = indices.contiguous()
            args.indices = indices.data_ptr()
            args.recvCounts = address
            args.recvOffsets = address + self._counts_bytes
            if self._ends_offset:
                args.recvEnds = address + self._ends_offset
        if weights is not None:
            weights = convert_weights(weights)
            args.weights = weights.data_ptr()
        if scales is not None:
            token_stride, word_stride = scales.stride()
            if (
                token_stride == 1
                and word_stride >= self.shape.token_count > 1
                and scales.itemsize == 4
            ):
                args.scaleColumnStride = word_stride
            else:
                scales = make_dense(scales, 4)
            args.scales = scales.data_ptr()
        if global_scale is not None:
            global_scale = check_weights(
                "global_scale", global_scale.ravel(), (1,), endpoint.device
            )
            args.globalScale = global_scale.data_ptr()
        rows, row_scales, row_indices, row_weights, sources = out
        args.recvRows = rows.data_ptr()
        if row_scales is not None:
            args.recvScales = row_scales.data_ptr()
        if row_indices is not None:
            args.recvIndices = row_indices.data_ptr()
        if row_weights is not None:
            args.recvWeights = row_weights.data_ptr()
        if sources is not None:
            args.recvSources = sources.data_ptr()
        if totals is not None:
            args.expertTotalsInt32 = totals.data_ptr()
        if fields:
            for name, field in fields.items():
                setattr(args, name, field)
        if split is not None:
            split._send(endpoint, call_dispatch, route, args, (table, totals, *out))
        elif result := call_dispatch(endpoint.handle, route, args, endpoint.get_stream()):
            endpoint.check_result(result)


get_dispatch_plan = functools.lru_cache(maxsize=1024)(DispatchPlan)


@functools.lru_cache(maxsize=1024)
def get_cached_route_plan(
    endpoint: Endpoint,
    shape: Shape,
    x: Signature,
    weights: Signature | None = None,
    scales: Signature | None = None,
    column_major: bool = False,
    index_dtype: torch.dtype | None = None,
    sm_count: int = 0,
    clear_unused: int = _abi.CLEAR_NOTHING,
    skips_padding: bool = False,
) -> DispatchPlan:
    routing_signatures = shape[:2], index_dtype, endpoint.device
    return DispatchPlan(
        endpoint,
        shape[2:],
        x,
        routing_signatures,
        weights,
        scales,
        None,
        column_major,
        True,
        False,
        sm_count,
        clear_unused,
        skips_padding=skips_padding,
    )
