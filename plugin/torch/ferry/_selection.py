"""ferrySelectExperts on tensors."""

import ctypes
import functools
from typing import NamedTuple

import torch
from torch import Tensor

from . import _abi
from ._integers import check_range
from ._library import library
from ._profiling import call_select_experts
from ._tensors import COMBINE_TYPES, INDEX_TYPES, make_dense
from .errors import InvalidArgumentError, check_result


class SelectionOptions(NamedTuple):
    """The scalar fields of ferryRouter_t."""

    topk: int
    scoring: int
    group_count: int
    topk_groups: int
    group_score: int
    renormalize: bool
    scale: float


class SelectionInputs(NamedTuple):
    """Validated tensors on one device. Without a weight, x holds the logits."""

    x: Tensor
    weight: Tensor | None
    bias: Tensor | None
    selection_bias: Tensor | None
    valid_tokens: Tensor | None
    indices: Tensor | None

    def get_expert_count(self) -> int:
        return self.x.shape[1] if self.weight is None else self.weight.shape[0]

    def allocate_outputs(self, topk: int, has_logits: bool) -> tuple[Tensor, Tensor, Tensor]:
        """Indices, weights and logits; without `has_logits`, the last has no columns."""
        x, token_count = self.x, self.x.shape[0]
        index_dtype = torch.int64 if self.indices is None else self.indices.dtype
        logit_count = self.get_expert_count() if has_logits else 0
        return (
            x.new_empty((token_count, topk), dtype=index_dtype),
            x.new_empty((token_count, topk), dtype=torch.float32),
            x.new_empty((token_count, logit_count), dtype=torch.float32),
        )


@functools.lru_cache(maxsize=1024)
def _create_router_template(
    token_count: int, hidden: int, expert_count: int, dtype: torch.dtype, options: SelectionOptions
) -> bytes:
    router = _abi.Router(
        size=ctypes.sizeof(_abi.Router),
        tokens=check_range("the token count", token_count, 0, _abi.MAX_TOKENS),
        experts=check_range("the expert count", expert_count, 1, _abi.MAX_EXPERTS),
        topk=options.topk,
        hidden=check_range("hidden", hidden),
        dataType=COMBINE_TYPES[dtype],
        scoring=options.scoring,
        groups=options.group_count,
        topkGroups=options.topk_groups,
        groupScore=options.group_score,
        renormalize=options.renormalize,
        scale=options.scale,
    )
    if not router.scale:  # which the library would read as 1
        raise InvalidArgumentError(f"scale is {options.scale}; it must not be 0")
    workspace_bytes = ctypes.c_size_t()
    check_result(library.ferryRouterGetWorkspaceBytes(router, workspace_bytes))
    router.workspaceBytes = workspace_bytes.value
    return bytes(router)


class Selection:
    """One call's ferryRouter_t and outputs. It keeps alive every tensor that the call reads."""

    def __init__(
        self, inputs: SelectionInputs, options: SelectionOptions, has_logits: bool
    ) -> None:
        x, weight, bias, selection_bias, valid_tokens, given_indices = inputs
        hidden = 0 if weight is None else x.shape[1]
        self.router = router = _abi.Router.from_buffer_copy(
            _create_router_template(x.shape[0], hidden, inputs.get_expert_count(), x.dtype, options)
        )
        self._tensors: list[Tensor] = []
        router.input = self._retain(make_dense(x))
        if weight is not None:
            router.weight = self._retain(make_dense(weight))
            router.workspace = self._retain(x.new_empty(router.workspaceBytes, dtype=torch.uint8))
        if bias is not None:
            router.biasInDataType = bias.dtype is x.dtype
            router.bias = self._retain(bias if router.biasInDataType else bias.float())
        if selection_bias is not None:
            router.selectionBiasInDataType = selection_bias.dtype is x.dtype
            router.selectionBias = self._retain(
                selection_bias if router.selectionBiasInDataType else selection_bias.float()
            )
        if valid_tokens is not None:
            router.validTokens = self._retain(valid_tokens.int())
        if given_indices is not None:
            router.givenIndices = self._retain(given_indices)
        self.outputs = indices, weights, logits = inputs.allocate_outputs(options.topk, has_logits)
        router.indexType = INDEX_TYPES[indices.dtype]
        router.indices, router.weights = indices.data_ptr(), weights.data_ptr()
        if has_logits:
            router.logits = logits.data_ptr()

    def _retain(self, tensor: Tensor) -> int:
        """Returns the address of the tensor, or of a contiguous copy."""
        self._tensors.append(tensor := tensor.contiguous())
        return tensor.data_ptr()

    def get_dispatch_fields(self) -> dict[str, int]:
        """The fields of ferryDispatchArgs_t with which a dispatch launches this selection."""
        return {"router": ctypes.addressof(self.router), "indices": 0, "weights": 0}

    def launch(self) -> tuple[Tensor, Tensor, Tensor]:
        """Runs on the current stream of the tensors' device."""
        ordinal = self.outputs[0].get_device()
        if ordinal < 0:
            check_result(call_select_experts(_abi.BACKEND_HOST, self.router, None))
            return self.outputs
        with torch.cuda.device(ordinal):
            stream = torch._C._cuda_getCurrentRawStream(ordinal)
            check_result(call_select_experts(_abi.BACKEND_CUDA, self.router, stream))
        return self.outputs
