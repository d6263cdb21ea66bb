"""The router: from hidden states to each token's experts and weights."""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Literal

import torch
from torch import Tensor
from torch._C import _len_torch_dispatch_stack
from torch.compiler import is_compiling

from . import _abi
from ._integers import check_range
from ._selection import Selection, SelectionInputs, SelectionOptions
from ._selection_operator import call_selection_operator
from ._tensors import COMBINE_TYPES, INDEX_TYPES, WEIGHT_TYPES
from .errors import InvalidArgumentError, UnsupportedError

Scoring = Literal["softmax", "sigmoid", "sqrt_softplus"]
GroupScore = Literal["top2_sum", "max"]

_SCORINGS = {"softmax": _abi.SOFTMAX, "sigmoid": _abi.SIGMOID, "sqrt_softplus": _abi.SQRT_SOFTPLUS}
_GROUP_SCORES = {"top2_sum": _abi.GROUP_TOP2_SUM, "max": _abi.GROUP_MAX}
_KERNEL_TYPES = torch.bfloat16, torch.float16


def _parse_choice(name: str, value: str, choices: Mapping[str, int]) -> int:
    if value not in choices:
        raise InvalidArgumentError(f"{name} is {value!r}; it must be one of {list(choices)}")
    return choices[value]


def _check_tensor(
    name: str, tensor: Tensor | None, sizes: Sequence[int], dtypes: Sequence[torch.dtype], x: Tensor
) -> None:
    if tensor is None:
        return
    if tensor.shape != tuple(sizes):
        raise InvalidArgumentError(f"{name} has shape {list(tensor.shape)}, not {list(sizes)}")
    if tensor.dtype not in dtypes:
        raise InvalidArgumentError(f"{name} is {tensor.dtype}; it must be one of {list(dtypes)}")
    if tensor.device != x.device:
        raise InvalidArgumentError(f"{name} is on {tensor.device}, but x is on {x.device}")


def _convert_operands(x: Tensor, weight: Tensor | None) -> tuple[Tensor, Tensor | None]:
    """Returns operands that the kernel takes, or else the logits and None."""
    if weight is None:
        return x if x.dtype in COMBINE_TYPES else x.float(), None
    device_type = "cuda" if x.is_cuda else "cpu"
    if torch.is_autocast_enabled(device_type):
        dtype = torch.get_autocast_dtype(device_type)
        x, weight = x.to(dtype), weight.to(dtype)
    if x.dtype is weight.dtype and x.dtype in _KERNEL_TYPES and x.shape[1] % 8 == 0 < x.shape[1]:
        return x, weight
    with torch.autocast(device_type, enabled=False):
        return torch.nn.functional.linear(x.float(), weight.float()), None


@dataclasses.dataclass(eq=False)
class Router:
    """The arguments of `select_experts`. `Group.dispatch` takes one in place of indices."""

    weight: Tensor | None
    topk: int
    scoring: Scoring = "softmax"
    bias: Tensor | None = None
    selection_bias: Tensor | None = None
    group_count: int = 1
    topk_groups: int = 1
    renormalize: bool = True
    scale: float = 1.0
    group_score: GroupScore = "top2_sum"
    valid_tokens: Tensor | None = None
    indices: Tensor | None = None

    def _parse_options(self) -> SelectionOptions:
        return SelectionOptions(
            check_range("topk", self.topk, 1, _abi.MAX_TOPK),
            _parse_choice("scoring", self.scoring, _SCORINGS),
            check_range("group_count", self.group_count, 1, _abi.MAX_EXPERTS),
            check_range("topk_groups", self.topk_groups, 1, self.group_count),
            _parse_choice("group_score", self.group_score, _GROUP_SCORES),
            bool(self.renormalize),
            float(self.scale),
        )

    def _parse_inputs(self, x: Tensor) -> SelectionInputs:
        """The leading dimensions of x become one."""
        weight, valid_tokens, indices = self.weight, self.valid_tokens, self.indices
        if x.device.type not in ("cpu", "cuda", "meta"):
            raise UnsupportedError(f"x is on {x.device}; the router runs on CPUs and CUDA GPUs")
        if not x.dim():
            raise InvalidArgumentError("x has no dimensions; it must be [..., hidden]")
        token_sizes, column_count = x.shape[:-1], x.shape[-1]
        expert_count = column_count if weight is None or not weight.dim() else weight.shape[0]
        _check_tensor("x", x, x.shape, WEIGHT_TYPES, x)
        _check_tensor("weight", weight, (expert_count, column_count), WEIGHT_TYPES, x)
        _check_tensor("bias", self.bias, (expert_count,), WEIGHT_TYPES, x)
        _check_tensor("selection_bias", self.selection_bias, (expert_count,), WEIGHT_TYPES, x)
        if valid_tokens is not None:
            if not isinstance(valid_tokens, Tensor):
                raise InvalidArgumentError(f"valid_tokens is {valid_tokens!r}; it must be a tensor")
            valid_tokens = valid_tokens.flatten()
            _check_tensor("valid_tokens", valid_tokens, (1,), tuple(INDEX_TYPES), x)
        if indices is not None:
            _check_tensor("indices", indices, (*token_sizes, self.topk), tuple(INDEX_TYPES), x)
            indices = indices.reshape(-1, self.topk)
        if x.dim() != 2:
            x = x.reshape(math.prod(token_sizes), column_count)
        return SelectionInputs(
            *_convert_operands(x, weight), self.bias, self.selection_bias, valid_tokens, indices
        )

    def _records_gradient(self, x: Tensor) -> bool:
        return torch.is_grad_enabled() and (
            x.requires_grad
            or (self.weight is not None and self.weight.requires_grad)
            or (self.bias is not None and self.bias.requires_grad)
        )

    def _needs_operator(self, x: Tensor) -> bool:
        return (
            is_compiling()
            or self._records_gradient(x)
            or _len_torch_dispatch_stack() > 0
            or x.is_meta
            or type(x) is not Tensor  # a subclass may have no memory of its own
            or type(self.weight) not in (Tensor, torch.nn.Parameter, type(None))
        )

    def _prepare(self, x: Tensor, has_logits: bool) -> Selection:
        return Selection(self._parse_inputs(x), self._parse_options(), has_logits)

    def _select(self, x: Tensor, has_logits: bool) -> tuple[Tensor, Tensor, Tensor]:
        if not self._needs_operator(x):
            return self._prepare(x, has_logits).launch()
        has_logits = has_logits or self._records_gradient(x)
        return call_selection_operator(self._parse_inputs(x), self._parse_options(), has_logits)

    def _route(
        self, x: Tensor, weights: Tensor | None, expert_count: int, has_capacity: bool
    ) -> tuple[Tensor, Tensor, Selection | None]:
        """A dispatch's indices and weights, and the selection if the dispatch is to launch it."""
        if weights is not None:
            raise InvalidArgumentError("weights must be None with a Router, which computes them")
        if self.weight is None:
            raise InvalidArgumentError("a dispatch's Router needs a weight, since x is its input")
        if len(self.weight) != expert_count:
            raise InvalidArgumentError(
                f"experts is {expert_count}, but the router has {len(self.weight)}"
            )
        if not has_capacity or self._needs_operator(x):
            return *self._select(x, False)[:2], None
        selection = self._prepare(x, False)
        return *selection.outputs[:2], selection


def select_experts(
    x: Tensor,
    weight: Tensor | None,
    topk: int,
    *,
    scoring: Scoring = "softmax",
    bias: Tensor | None = None,
    selection_bias: Tensor | None = None,
    group_count: int = 1,
    topk_groups: int = 1,
    renormalize: bool = True,
    scale: float = 1.0,
    group_score: GroupScore = "top2_sum",
    valid_tokens: Tensor | None = None,
    indices: Tensor | None = None,
    return_logits: bool = False,
) -> tuple[Tensor, ...]:
    """Returns `[..., topk]` int64 indices, best first, and FP32 weights. It needs no group.

    The lowest index wins a tie. A token with NaN logits gets indices of -1 and weights of 0.

    Args:
        x: `[..., hidden]` hidden states; or `[..., experts]` logits, if `weight` is None.
        weight: `[experts, hidden]`. If both are BF16 or both FP16, and hidden is a multiple of 8,
            one kernel does everything, and a token's results do not depend on its batch.
            Otherwise PyTorch computes the logits in FP32.
        topk: the number of experts of each token.
        scoring: the function from logits to scores.
        bias: `[experts]`, added to the logits.
        selection_bias: `[experts]`, added to the scores for the selection, but not for the weights.
        group_count: the number of equal, contiguous groups of experts.
        topk_groups: a token's experts are in its best so many groups.
        renormalize: divide the weights by their sum.
        scale: the last factor of the weights.
        group_score: a group ranks by the sum of its two best experts, or by its best.
        valid_tokens: one integer on the device. Tokens from this index on select no expert.
        indices: `[..., topk]` experts that replace the selection, as in a hash layer.
        return_logits: also return the FP32 logits, for an auxiliary loss.
    """
    router = Router(
        weight,
        topk,
        scoring,
        bias,
        selection_bias,
        group_count,
        topk_groups,
        renormalize,
        scale,
        group_score,
        valid_tokens,
        indices,
    )
    outputs = router._select(x, return_logits)[: 3 if return_logits else 2]
    if x.dim() == 2:
        return outputs
    return tuple(output.view(*x.shape[:-1], output.shape[1]) for output in outputs)
