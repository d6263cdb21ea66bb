"""Expert selection as a custom operator with a gradient, for autograd and torch.compile."""

from typing import Any, Sequence  # noqa: UP035 (PyTorch 2.6 needs it to infer a schema)

import torch
from torch import Tensor

from . import _abi
from ._selection import Selection, SelectionInputs, SelectionOptions

_RENORMALIZATION_EPSILON = 1e-20  # as in ferry.h


def _unpack_options(integers: Sequence[int], renormalize: bool, scale: float) -> SelectionOptions:
    return SelectionOptions._make([*map(int, integers), renormalize, scale])


@torch.library.custom_op("ferry::select_experts", mutates_args=())
def _select_experts(
    x: Tensor,
    weight: Tensor | None,
    bias: Tensor | None,
    selection_bias: Tensor | None,
    valid_tokens: Tensor | None,
    indices: Tensor | None,
    integers: Sequence[int],
    renormalize: bool,
    scale: float,
    has_logits: bool,
) -> tuple[Tensor, Tensor, Tensor]:
    inputs = SelectionInputs(x, weight, bias, selection_bias, valid_tokens, indices)
    return Selection(inputs, _unpack_options(integers, renormalize, scale), has_logits).launch()


@_select_experts.register_fake
def _(*arguments: Any) -> tuple[Tensor, Tensor, Tensor]:
    *tensors, integers, _, _, has_logits = arguments
    return SelectionInputs(*tensors).allocate_outputs(integers[0], has_logits)


def call_selection_operator(
    inputs: SelectionInputs, options: SelectionOptions, has_logits: bool
) -> tuple[Tensor, Tensor, Tensor]:
    """A gradient needs `has_logits`."""
    *integers, renormalize, scale = options
    outputs: tuple[Tensor, Tensor, Tensor] = _select_experts(
        *inputs, integers, renormalize, scale, has_logits
    )
    return outputs


def _compute_logit_gradients(
    options: SelectionOptions, logits: Tensor, indices: Tensor, grad_weights: Tensor
) -> Tensor:
    """The gradient that reaches the logits through the weights of the selected experts."""
    is_selected = (indices >= 0) & (indices < logits.shape[1])
    indices = torch.where(is_selected, indices, 0).long()
    logits = torch.where(is_selected.any(1, keepdim=True), logits, 0)
    selected_logits = logits.gather(1, indices)
    # Each slope is that of the logarithm of the score, apart from softmax's divisor.
    if options.scoring == _abi.SOFTMAX:
        probabilities = logits.softmax(1)
        scores, slopes = probabilities.gather(1, indices), torch.ones_like(selected_logits)
    elif options.scoring == _abi.SIGMOID:
        scores, slopes = selected_logits.sigmoid(), (-selected_logits).sigmoid()
    else:
        softplus = torch.nn.functional.softplus(selected_logits)
        scores = softplus.sqrt()
        slopes = selected_logits.sigmoid() / (2 * softplus).clamp_min(1e-37)
    scores = torch.where(is_selected, scores, 0)
    grad_scores = torch.where(is_selected, grad_weights, 0) * options.scale
    if options.renormalize:
        scores = scores / (scores.sum(1, keepdim=True) + _RENORMALIZATION_EPSILON)
        grad_scores = grad_scores - (grad_scores * scores).sum(1, keepdim=True)
    grad_selected = grad_scores * scores * slopes
    grad_logits = torch.zeros_like(logits).scatter_add(1, indices, grad_selected)
    if options.scoring == _abi.SOFTMAX and not options.renormalize:
        return grad_logits - probabilities * grad_selected.sum(1, keepdim=True)
    return grad_logits


def _save_selection_context(
    ctx: Any, inputs: tuple[Any, ...], output: tuple[Tensor, Tensor, Tensor]
) -> None:
    x, weight, bias, _, valid_tokens, _, integers, renormalize, scale, _ = inputs
    ctx.options = _unpack_options(integers, renormalize, scale)
    ctx.dtypes = x.dtype, None if bias is None else bias.dtype
    saved_x = x if weight is not None and weight.requires_grad else None
    ctx.save_for_backward(saved_x, weight, valid_tokens, output[0], output[2])


def _selection_backward(
    ctx: Any, _: Tensor | None, grad_weights: Tensor, grad_logits: Tensor
) -> tuple[Tensor | None, ...]:
    x, weight, valid_tokens, indices, logits = ctx.saved_tensors
    x_dtype, bias_dtype = ctx.dtypes
    grad_logits = grad_logits + _compute_logit_gradients(ctx.options, logits, indices, grad_weights)
    if valid_tokens is not None:  # padding may hold NaN, which a factor of 0 would not remove
        is_valid = torch.arange(logits.shape[0], device=logits.device)[:, None] < valid_tokens
        grad_logits = torch.where(is_valid, grad_logits, 0)
        x = None if x is None else torch.where(is_valid, x, 0)
    grad_bias = grad_logits.sum(0).to(bias_dtype) if ctx.needs_input_grad[2] else None
    grad_x, grad_logits = None, grad_logits.to(x_dtype)
    if ctx.needs_input_grad[0]:
        grad_x = grad_logits if weight is None else grad_logits @ weight
    return grad_x, None if x is None else grad_logits.T @ x, grad_bias, *[None] * 7


_select_experts.register_autograd(_selection_backward, setup_context=_save_selection_context)
