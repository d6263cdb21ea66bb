"""ferryCombine on tensors, with a plan for each signature of the rows, as in dispatch."""

import ctypes
import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from . import _abi
from ._batch import Batch
from ._endpoint import Endpoint, Shape
from ._integers import check_range
from ._outputs import QUANTIZERS, create_dense_spec, create_route_template, get_row_dims
from ._profiling import call_combine
from ._tensors import (
    ROW_ALIGNMENT,
    check_signature,
    check_tensor,
    check_weights,
    get_combine_data_type,
    get_index_type,
    get_signature,
    make_dense,
)
from .errors import InvalidArgumentError

_copy_route = _abi.Route.from_buffer_copy
_copy_args = _abi.CombineArgs.from_buffer_copy


class ReadyCounters(NamedTuple):
    """Lets a combine start while a kernel on another stream still writes its rows.

    A row is read once its counter is at least `value`. Each counter covers `block_rows` rows, or
    with 0 one strided segment. For strided rows, `counters` is `[segments, blocks]`.
    """

    counters: Tensor  # int32 or uint32
    value: int
    block_rows: int = 0


class CombinePlan:
    def __init__(
        self,
        endpoint: Endpoint,
        shape: Shape,
        sizes: Sequence[int],
        dtype: torch.dtype,
        device: torch.device,
        weighting: int = _abi.UNWEIGHTED,
        sm_count: int = 0,
        single_reduction: bool = False,
        quantize: str | None = None,
    ) -> None:
        if quantize not in (None, "fp8", "mxfp8"):
            raise InvalidArgumentError(f"quantize is {quantize!r}, not 'fp8' or 'mxfp8'")
        row_dims, hidden = get_row_dims(endpoint, shape), sizes[-1] if sizes else 0
        check_signature("rows", (sizes, dtype, device), (*row_dims, hidden), dtype, endpoint.device)
        self._endpoint = endpoint
        self._topk_sizes, self._row_dims = shape[:2], row_dims
        self._output_signature = (shape.token_count, hidden), dtype, device
        self._row_weight_sizes = row_dims if shape.by_expert else (*row_dims, shape.topk)
        self.allocate_output = functools.partial(
            endpoint.empty, *create_dense_spec(*self._output_signature[:2])
        )
        self._route, self._table_offset = create_route_template(endpoint, shape)
        args = _abi.CombineArgs(
            size=ctypes.sizeof(_abi.CombineArgs),
            hidden=check_range("hidden", hidden),
            dataType=get_combine_data_type("rows", dtype),
            weighting=weighting,
            sms=check_range("sms", sm_count),
            singleReduction=bool(single_reduction),
            quantize=QUANTIZERS[quantize].code if quantize else _abi.QUANTIZE_NONE,
        )
        self._args = bytes(args)

    def can_write_to(self, out: Tensor) -> bool:
        """Validates a caller's output tensor. False if `launch` needs a copy."""
        check_signature("out", get_signature(out), *self._output_signature)
        return out.is_contiguous() and not out.data_ptr() % ROW_ALIGNMENT

    def _set_ready_counters(
        self, args: _abi.CombineArgs, rows: Tensor, ready: ReadyCounters
    ) -> None:
        """Nothing may be copied, since the producer is still writing it."""
        counters, *segments, capacity = ready.counters, *self._row_dims
        args.readyValue = check_range("the counters' ready value", ready.value, 1)
        args.readyBlockRows = check_range("the rows of a block", ready.block_rows)
        count = math.prod(segments) * -(-capacity // (ready.block_rows or capacity or 1))
        if counters.dtype not in (torch.int32, torch.uint32) or counters.numel() < count:
            raise InvalidArgumentError(
                f"the counters are {counters.numel()} elements of {counters.dtype}; the rows need "
                f"{count} of int32 or uint32"
            )
        check_signature(
            "counters", get_signature(counters), counters.shape, counters.dtype, rows.device
        )
        if (
            not (counters.is_contiguous() and rows.is_contiguous())
            or rows.data_ptr() % ROW_ALIGNMENT
        ):
            raise InvalidArgumentError(
                f"rows and their counters must be contiguous, and rows {ROW_ALIGNMENT}-byte aligned"
            )
        args.readyCounters = counters.data_ptr()

    def launch(
        self,
        table: Tensor,
        out: Tensor,
        rows: Tensor,
        bias: Sequence[Tensor] = (),
        row_weights: Tensor | None = None,
        weights: Tensor | None = None,
        split: Batch | None = None,
        indices: Tensor | None = None,
        ready: ReadyCounters | None = None,
    ) -> Tensor | None:
        """Runs on the current stream. Returns the tokens' weights if given `row_weights`. Entries
        that are negative in `indices` are left out of the sums."""
        endpoint = self._endpoint
        route, args = _copy_route(self._route), _copy_args(self._args)
        route.table = table.data_ptr() + self._table_offset
        if ready is not None:
            self._set_ready_counters(args, rows, ready)
        rows = make_dense(rows)
        args.rows = rows.data_ptr()
        args.tokens = out.data_ptr()
        if bias:
            bias = [
                check_tensor("bias", bias_tensor, *self._output_signature) for bias_tensor in bias
            ]
            args.bias = tuple(bias_tensor.data_ptr() for bias_tensor in bias)
        if weights is not None:
            weights = check_weights("weights", weights, self._topk_sizes, endpoint.device)
            args.weights = weights.data_ptr()
        if indices is not None:
            signature = get_signature(indices)
            check_signature("topk_idx", signature, self._topk_sizes, signature[1], endpoint.device)
            indices = indices.contiguous()
            args.indices, args.indexType = indices.data_ptr(), get_index_type(signature[1])
        token_weights = None
        if row_weights is not None:
            row_weights = check_weights(
                "weights", row_weights, self._row_weight_sizes, endpoint.device
            )
            token_weights = endpoint.empty(
                self._topk_sizes, (self._topk_sizes[1], 1), torch.float32
            )
            args.sumWeights = True
            args.rowWeights = row_weights.data_ptr()
            args.tokenWeights = token_weights.data_ptr()
        if split is not None:
            split._send(endpoint, call_combine, route, args, (table, out, token_weights))
        elif result := call_combine(endpoint.handle, route, args, endpoint.get_stream()):
            endpoint.check_result(result)
        return token_weights


get_combine_plan = functools.lru_cache(maxsize=1024)(CombinePlan)
