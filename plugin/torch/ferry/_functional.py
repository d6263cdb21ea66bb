"""Dispatch and combine as functions that allocate their results, and their backward passes.

The gradient of a dispatch is a combine, and that of a combine is a dispatch along the same route.
A weighted combine counts as a function of the received weights, whose gradient the dispatch's
backward pass then returns to the router on the source rank.
"""

from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from . import _abi
from ._batch import Batch
from ._combine import ReadyCounters, get_combine_plan
from ._dequantize import Quantization, dequantize_rows
from ._dispatch import DispatchOutputs, DispatchPlan, get_cached_route_plan, get_dispatch_plan
from ._endpoint import Endpoint, Shape
from ._outputs import get_row_dims
from ._placement_table import describe_placement
from ._tensors import check_tensor, get_signature
from .errors import InvalidArgumentError, InvalidUsageError, UnsupportedError

Gradient = Tensor | None


def dispatch(
    endpoint: Endpoint,
    layout: tuple[int, ...],
    x: Tensor,
    indices: Tensor,
    weights: Tensor | None,
    scales: Tensor | None,
    global_scale: Tensor | None,
    quantize: str | None,
    column_major: bool,
    clear_unused: int,
    placement: Tensor | None,
    split: Batch | None,
    in_arena: bool = True,
    fields: dict[str, Any] | None = None,
) -> tuple[DispatchPlan, DispatchOutputs, Tensor]:
    # Signatures are inlined, since the host time of this path matters most.
    plan = get_dispatch_plan(
        endpoint,
        layout,
        (x.shape, x.dtype, x.device),
        (indices.shape, indices.dtype, indices.device),
        None if weights is None else (weights.shape, weights.dtype, weights.device),
        None if scales is None else (scales.shape, scales.dtype, scales.device),
        quantize,
        column_major,
        False,  # uses_cached_route
        False,  # has_sources
        0,  # sm_count
        clear_unused,
        layout[1] == _abi.BY_EXPERT,  # has_version_counters
    )
    table = plan.allocate_table()
    # Split calls always go through mailboxes.
    out = plan.allocate_outputs() if in_arena and split is None else plan.allocate_outside_arena()
    if placement is not None:
        fields = {"placement": describe_placement(endpoint, placement, layout[0]), **(fields or {})}
    plan.launch(table, out, x, indices, weights, scales, global_scale, split, fields)
    return plan, out, table


def combine(
    endpoint: Endpoint,
    shape: Shape,
    table: Tensor,
    rows: Tensor,
    weighted: bool,
    bias: Tensor | None,
    row_weights: Tensor | None = None,
    split: Batch | None = None,
    single_reduction: bool = False,
    quantize: str | None = None,
    ready: ReadyCounters | None = None,
) -> tuple[Tensor, Tensor | None]:
    weighting = _abi.ROUTE_WEIGHTS if weighted else _abi.UNWEIGHTED
    plan = get_combine_plan(
        endpoint,
        shape,
        rows.shape,
        rows.dtype,
        rows.device,
        weighting,
        0,
        single_reduction,
        quantize,
    )
    out, biases = plan.allocate_output(), () if bias is None else (bias,)
    return out, plan.launch(table, out, rows, biases, row_weights, None, split, None, ready)


def redispatch(
    endpoint: Endpoint,
    shape: Shape,
    table: Tensor,
    x: Tensor,
    weighted: bool,
    forward_rows: Tensor | None,
    weights: Tensor | None,
    quantize: str | None,
    in_arena: bool = True,
) -> tuple[Tensor, Tensor | None]:
    """The gradients of a combine's rows and, given those rows, of its weights. The received
    `weights` are needed only with `quantize`."""
    if quantize:
        return _redispatch_quantized(endpoint, shape, table, x, forward_rows, weights, quantize)
    plan = get_cached_route_plan(endpoint, shape, get_signature(x), clear_unused=_abi.CLEAR_ALL)
    out = plan.allocate_outputs() if in_arena else plan.allocate_outside_arena()
    fields, grad_weights = {"weighted": int(weighted)}, None
    if forward_rows is not None:
        forward_rows = check_tensor("rows", forward_rows, out[0].shape, x.dtype, endpoint.device)
        # The kernel does not write the gradients of padding rows.
        grad_weights = x.new_zeros(get_row_dims(endpoint, shape), dtype=torch.float32)
        fields.update(forwardRows=forward_rows.data_ptr(), weightGrads=grad_weights.data_ptr())
    plan.launch(table, out, x, fields=fields)
    return out[0], grad_weights


def _redispatch_quantized(
    endpoint: Endpoint,
    shape: Shape,
    table: Tensor,
    x: Tensor,
    forward_rows: Tensor | None,
    weights: Tensor | None,
    quantize: str,
) -> tuple[Tensor, Tensor | None]:
    """The library applies weights only to unquantised rows, so PyTorch's operators do it here."""
    routing = shape[:2], None, endpoint.device
    plan = get_dispatch_plan(
        endpoint,
        shape[2:],
        get_signature(x),
        routing,
        quantize=quantize,
        uses_cached_route=True,
        clear_unused=_abi.CLEAR_ALL,
    )
    out = plan.allocate_outside_arena()
    plan.launch(table, out, x)
    assert out[1] is not None
    rows = dequantize_rows(out[0], out[1], Quantization(quantize, torch.float32, None))
    grad_weights = None
    if forward_rows is not None:  # whose unused rows may hold NaN
        grad_weights = (rows * forward_rows).masked_fill_(rows == 0, 0).sum(-1)
    return (rows if weights is None else rows * weights[..., None]).to(x.dtype), grad_weights


def check_grad_quantize(grad_quantize: str, dtype: torch.dtype) -> None:
    """Reports in the forward pass what would fail in the backward pass."""
    if grad_quantize != "mxfp8" or dtype.itemsize != 2:
        raise InvalidArgumentError(
            f"grad_quantize is {grad_quantize!r} for {dtype}; it must be 'mxfp8', and the type "
            "bfloat16 or float16"
        )


def _reject_second_derivative() -> None:
    if torch.is_grad_enabled():
        raise UnsupportedError("dispatch and combine have no second derivative")


def create_straight_through(x: Tensor, rows: Tensor) -> Tensor:
    """Zeros in the shape of the unquantised rows, which take no memory.

    Autograd converts a gradient to its tensor's type, so quantised rows cannot take one themselves.
    """
    return x.new_zeros(()).expand(*rows.shape[:-1], x.shape[1])


def save_dispatch_context(
    ctx: Any,
    endpoint: Endpoint,
    shape: Shape,
    x: Tensor,
    weights: Tensor | None,
    table: Tensor,
    is_quantized: bool,
    grad_quantize: str | None,
) -> None:
    ctx.is_quantized, ctx.grad_quantize = is_quantized, grad_quantize if x.requires_grad else None
    ctx.set_materialize_grads(False)
    ctx.save_for_backward(table)
    hidden = x.shape[1] if x.requires_grad else 0
    ctx.call_args = endpoint, shape, hidden, x.dtype, weights is not None and weights.requires_grad


def dispatch_backward(
    combine: Callable[..., tuple[Tensor, Gradient]],
    ctx: Any,
    grad_rows: Gradient,
    grad_weights: Gradient,
) -> tuple[Gradient, Gradient]:
    """What is sent depends only on which inputs require gradients, so ranks agree on it."""
    _reject_second_derivative()
    (table,), (endpoint, shape, hidden, dtype, needs_weight_grad) = ctx.saved_tensors, ctx.call_args
    sizes = get_row_dims(endpoint, shape)
    if not hidden:
        grad_rows = table.new_empty((*sizes, 0), dtype=torch.float32)
    elif grad_rows is None and ctx.is_quantized:
        raise InvalidUsageError(
            "x requires a gradient, but the loss depends on neither received.dequantize() nor "
            "received.straight_through; the quantised received.rows have no gradient"
        )
    elif grad_rows is None:
        grad_rows = table.new_zeros((*sizes, hidden), dtype=dtype)
    if not needs_weight_grad:
        grad_weights = None
    elif grad_weights is None:
        sizes = sizes if shape.by_expert else (*sizes, shape.topk)
        grad_weights = table.new_zeros(sizes, dtype=torch.float32)
    grad_x, grad_weights = combine(
        endpoint, shape, table, grad_rows, False, None, grad_weights, quantize=ctx.grad_quantize
    )
    return grad_x if hidden else None, grad_weights


def save_combine_context(
    ctx: Any,
    endpoint: Endpoint,
    shape: Shape,
    table: Tensor,
    rows: Tensor,
    weights: Tensor | None,
    grad_quantize: str | None,
) -> None:
    needs_weight_grad = weights is not None and weights.requires_grad
    ctx.save_for_backward(
        table, rows if needs_weight_grad else None, weights if grad_quantize else None
    )
    ctx.grad_quantize = grad_quantize
    ctx.call_args = endpoint, shape, weights is not None, needs_weight_grad or rows.requires_grad


def combine_backward(
    redispatch: Callable[..., tuple[Tensor, Gradient]], ctx: Any, grad_tokens: Tensor
) -> tuple[Gradient, Gradient]:
    _reject_second_derivative()
    endpoint, shape, weighted, needs_dispatch = ctx.call_args
    if not needs_dispatch:
        return None, None
    table, rows, weights = ctx.saved_tensors
    return redispatch(
        endpoint, shape, table, grad_tokens, weighted, rows, weights, ctx.grad_quantize
    )
