"""Dispatch and combine as custom operators, for torch.compile.

An operator takes its endpoint by name and its shape as a list, and returns an empty tensor
instead of each None result. Each has an ordered effect, so that the compiler neither removes nor
reorders a collective call.
"""

from typing import Any, Sequence  # noqa: UP035 (PyTorch 2.6 needs it to infer a schema)

import torch
from torch import Tensor
from torch._higher_order_ops.effects import _EffectType, _register_effectful_op
from torch.fx import traceback as fx_traceback
from torch.utils.checkpoint import CheckpointPolicy

from . import _count, _functional
from ._endpoint import Endpoint, Shape, get_endpoint
from ._functional import Gradient
from ._outputs import TensorSpec, get_payload_specs, get_routing_specs, get_row_dims, get_table_spec
from ._tensors import get_optional_signature, get_signature
from ._weight_checks import check_weights_unchanged

DispatchResults = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


def _replace_none_with_empty(tensor: Tensor | None, like: Tensor) -> Tensor:
    return like.new_empty(0, dtype=torch.float32) if tensor is None else tensor


def _create_straight_through(x: Tensor, rows: Tensor) -> Tensor:
    if rows.dtype is x.dtype:
        return _replace_none_with_empty(None, x)
    return _functional.create_straight_through(x, rows)


def _uses_inductor_graphs(endpoint: Endpoint) -> bool:
    """Inductor's own CUDA graphs take all memory from their pool, and copy their inputs there."""
    if not endpoint.on_gpu:
        return False
    from torch._inductor.cudagraph_trees import get_manager  # slow to import

    return get_manager(endpoint.ordinal, create_if_none_exists=False) is not None


def _forbid_recomputation() -> None:
    """Makes activation checkpointing save the outputs of the operator that is being traced.

    An effect cannot move to the backward graph. PyTorch 2.16 enforces that; 2.11 tries and fails.
    """
    node_metadata = fx_traceback.get_current_meta()
    if "recompute" in node_metadata:
        node_metadata["recompute"] = CheckpointPolicy.MUST_SAVE


def _create_traced_shape(fields: Sequence[int]) -> Shape:
    """Only token_count and capacity stay symbolic."""
    return Shape._make([fields[0], *(int(field) for field in fields[1:6]), fields[6]])


def _create_fake_tensor(spec: TensorSpec | None, like: Tensor) -> Tensor:
    return _replace_none_with_empty(spec and like.new_empty_strided(*spec[:2], dtype=spec[2]), like)


@torch.library.custom_op("ferry::capacity", mutates_args=())
def count_capacity(
    group: str, shape: Sequence[int], indices: Tensor, placement: Tensor | None
) -> int:
    return _count.count_exact_capacity(get_endpoint(group), Shape(*shape), indices, placement)


@count_capacity.register_fake
def _(group: str, shape: Sequence[int], indices: Tensor, placement: Tensor | None) -> torch.SymInt:
    _forbid_recomputation()
    return torch.library.get_ctx().new_dynamic_size(max=2**31 - 1)


@torch.library.custom_op("ferry::dispatch", mutates_args=())
def dispatch(
    group: str,
    shape: Sequence[int],
    x: Tensor,
    indices: Tensor,
    weights: Tensor | None,
    scales: Tensor | None,
    global_scale: Tensor | None,
    quantize: str | None,
    column_major: bool,
    clear_unused: int,
    placement: Tensor | None,
    grad_quantize: str | None,
) -> DispatchResults:
    endpoint = get_endpoint(group)
    in_arena = not _uses_inductor_graphs(endpoint)
    options = scales, global_scale, quantize, column_major, clear_unused, placement, None, in_arena
    _, out, table = _functional.dispatch(endpoint, tuple(shape[2:]), x, indices, weights, *options)
    row_scales, row_indices, row_weights = (
        _replace_none_with_empty(tensor, x) for tensor in out[1:4]
    )
    return out[0], row_scales, row_indices, row_weights, table, _create_straight_through(x, out[0])


@dispatch.register_fake
def _(group: str, shape: Sequence[int], *inputs: Any) -> tuple[Tensor, ...]:
    _forbid_recomputation()
    x, indices, weights, scales, _, quantize, column_major, *_ = inputs
    endpoint, traced = get_endpoint(group), _create_traced_shape(shape)
    rows = get_row_dims(endpoint, traced)
    specs = (
        *get_payload_specs(
            rows, get_signature(x), get_optional_signature(scales), quantize, column_major
        ),
        *get_routing_specs(rows, traced, indices.dtype, weights is not None),
        get_table_spec(endpoint, traced),
    )
    outputs = [_create_fake_tensor(spec, x) for spec in specs]
    return *outputs, _create_straight_through(x, outputs[0])


@torch.library.custom_op("ferry::combine", mutates_args=())
def combine(
    group: str,
    shape: Sequence[int],
    table: Tensor,
    rows: Tensor,
    weights: Tensor | None,
    bias: Tensor | None,
    row_weights: Tensor | None,
    weights_copy: Tensor | None,
    single_reduction: bool,
    quantize: str | None,
    grad_quantize: str | None,
) -> tuple[Tensor, Tensor]:
    endpoint = get_endpoint(group)
    # The version counter of an input that Inductor has copied says nothing about the original.
    if weights is not None and (weights_copy is not None or not _uses_inductor_graphs(endpoint)):
        check_weights_unchanged(weights, weights_copy)
    tokens, token_weights = _functional.combine(
        endpoint,
        Shape(*shape),
        table,
        rows,
        weights is not None,
        bias,
        row_weights,
        None,
        single_reduction,
        quantize,
    )
    return tokens, _replace_none_with_empty(token_weights, rows)


@combine.register_fake
def _(group: str, shape: Sequence[int], *inputs: Any) -> tuple[Tensor, Tensor]:
    _forbid_recomputation()
    _, rows, weights, _, row_weights, weights_copy, *_ = inputs
    if weights is not None and weights_copy is None:
        check_weights_unchanged(weights, None)  # an eager dispatch's, changed by the traced code
    token_weights = None if row_weights is None else row_weights.new_empty(shape[:2])
    return rows.new_empty((shape[0], rows.shape[-1])), _replace_none_with_empty(token_weights, rows)


@torch.library.custom_op("ferry::redispatch", mutates_args=())
def redispatch(
    group: str,
    shape: Sequence[int],
    table: Tensor,
    x: Tensor,
    weighted: bool,
    forward_rows: Tensor | None,
    weights: Tensor | None,
    quantize: str | None,
) -> tuple[Tensor, Tensor]:
    endpoint = get_endpoint(group)
    rows, grad_weights = _functional.redispatch(
        endpoint,
        Shape(*shape),
        table,
        x,
        weighted,
        forward_rows,
        weights,
        quantize,
        not _uses_inductor_graphs(endpoint),
    )
    return rows, _replace_none_with_empty(grad_weights, x)


@redispatch.register_fake
def _(group: str, shape: Sequence[int], *inputs: Any) -> tuple[Tensor, Tensor]:
    _, x, _, forward_rows, *_ = inputs
    rows = get_row_dims(get_endpoint(group), _create_traced_shape(shape))
    grad_weights = None if forward_rows is None else x.new_empty(rows, dtype=torch.float32)
    return x.new_empty((*rows, x.shape[1])), _replace_none_with_empty(grad_weights, x)


def _combine_gradients(
    endpoint: Endpoint,
    shape: Shape,
    table: Tensor,
    rows: Tensor,
    *options: Any,
    quantize: str | None,
) -> tuple[Tensor, Gradient]:
    row_weights = options[-1]
    grad_x, grad_weights = combine(
        endpoint.name,
        list(shape),
        table,
        rows,
        None,
        None,
        row_weights,
        None,
        False,
        quantize,
        None,
    )
    return grad_x, None if row_weights is None else grad_weights


def _redispatch_gradients(
    endpoint: Endpoint,
    shape: Shape,
    table: Tensor,
    x: Tensor,
    weighted: bool,
    rows: Tensor | None,
    *options: Any,
) -> tuple[Tensor, Gradient]:
    grad_rows, grad_weights = redispatch(
        endpoint.name, list(shape), table, x, weighted, rows, *options
    )
    return grad_rows, None if rows is None else grad_weights


def _save_dispatch_context(ctx: Any, inputs: tuple[Any, ...], output: DispatchResults) -> None:
    group, shape, x, _, weights = inputs[:5]
    rows, scales, indices, row_weights, table, straight_through = output
    is_quantized = rows.dtype is not x.dtype
    _functional.save_dispatch_context(
        ctx,
        get_endpoint(group),
        _create_traced_shape(shape),
        x,
        weights,
        table,
        is_quantized,
        inputs[-1],
    )
    constants = [scales, indices]
    constants += [] if x.requires_grad and not is_quantized else [rows]
    constants += [] if x.requires_grad and is_quantized else [straight_through]
    constants += [] if weights is not None and weights.requires_grad else [row_weights]
    ctx.mark_non_differentiable(*constants)


def _dispatch_backward(ctx: Any, *gradients: Gradient) -> tuple[Gradient, ...]:
    grad_x, grad_weights = _functional.dispatch_backward(
        _combine_gradients, ctx, gradients[5 if ctx.is_quantized else 0], gradients[3]
    )
    return None, None, grad_x, None, grad_weights, *[None] * 7


def _save_combine_context(ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor]) -> None:
    group, shape, table, rows, weights, bias, *_ = inputs
    _functional.save_combine_context(
        ctx, get_endpoint(group), _create_traced_shape(shape), table, rows, weights, inputs[-1]
    )
    ctx.has_bias = bias is not None
    ctx.mark_non_differentiable(output[1])


def _combine_backward(ctx: Any, grad_tokens: Tensor, _: Gradient) -> tuple[Gradient, ...]:
    grad_rows, grad_weights = _functional.combine_backward(_redispatch_gradients, ctx, grad_tokens)
    return (
        None,
        None,
        None,
        grad_rows,
        grad_weights,
        grad_tokens if ctx.has_bias else None,
        *[None] * 5,
    )


dispatch.register_autograd(_dispatch_backward, setup_context=_save_dispatch_context)
combine.register_autograd(_combine_backward, setup_context=_save_combine_context)
for _operator in count_capacity, dispatch, combine, redispatch:
    _register_effectful_op(_operator._opoverload, _EffectType.ORDERED)
