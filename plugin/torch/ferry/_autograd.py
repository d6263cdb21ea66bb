"""Autograd functions for eager calls, with far less overhead than custom operators."""

from typing import Any

import torch
from torch import Tensor

from . import _functional
from ._batch import Batch
from ._endpoint import Endpoint, Shape
from ._functional import Gradient


class Dispatch(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any, x: Tensor, weights: Tensor | None, other_args: tuple[Any, ...]
    ) -> tuple[Tensor, Tensor | None, tuple[Any, ...]]:
        endpoint, layout, indices, options, grad_quantize = other_args
        plan, out, table = _functional.dispatch(endpoint, layout, x, indices, weights, *options)
        rows, row_scales, row_indices, row_weights, _ = out
        is_quantized = rows.dtype is not x.dtype
        _functional.save_dispatch_context(
            ctx, endpoint, plan.shape, x, weights, table, is_quantized, grad_quantize
        )
        quantized_rows = None
        if is_quantized and x.requires_grad:
            quantized_rows, rows = rows, _functional.create_straight_through(x, rows)
        if not x.requires_grad:
            ctx.mark_non_differentiable(rows)
        elif weights is not None and not weights.requires_grad:
            ctx.mark_non_differentiable(row_weights)
        # Autograd does not look inside a tuple, which saves its overhead for integer tensors.
        return rows, row_weights, (plan, quantized_rows, row_scales, row_indices, table)

    @staticmethod
    def backward(ctx: Any, *gradients: Gradient) -> tuple[Gradient, ...]:
        return *_functional.dispatch_backward(_functional.combine, ctx, *gradients[:2]), None


class Combine(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        rows: Tensor,
        weights: Tensor | None,
        bias: Tensor | None,
        other_args: tuple[Endpoint, Shape, Tensor, Batch | None, bool, str | None, str | None],
    ) -> Tensor:
        endpoint, shape, table, split, single_reduction, quantize, grad_quantize = other_args
        _functional.save_combine_context(ctx, endpoint, shape, table, rows, weights, grad_quantize)
        weighted = weights is not None
        return _functional.combine(
            endpoint, shape, table, rows, weighted, bias, None, split, single_reduction, quantize
        )[0]

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Gradient, ...]:
        (grad_tokens,) = gradients
        grad_bias = grad_tokens if ctx.needs_input_grad[2] else None
        return (
            *_functional.combine_backward(_functional.redispatch, ctx, grad_tokens),
            grad_bias,
            None,
        )


# Function.apply spends 3 us on functorch's transforms, which these functions do not support.
dispatch = super(torch.autograd.Function, Dispatch).apply
combine = super(torch.autograd.Function, Combine).apply
