"""ferryCount on tensors, on the current stream."""

import ctypes
import functools

from torch import Tensor

from . import _abi
from ._endpoint import Endpoint, Shape, create_route
from ._placement_table import describe_placement
from ._profiling import call_count
from ._tensors import check_signature, get_index_type, get_signature
from .errors import InvalidUsageError

_get_route = functools.lru_cache(maxsize=1024)(create_route)


def count_tokens(
    endpoint: Endpoint,
    shape: Shape,
    indices: Tensor,
    placement: Tensor | None = None,
    /,
    **fields: int,
) -> None:
    """`fields` are those of ferryCountArgs_t."""
    stream = endpoint.get_stream()
    check_signature("indices", get_signature(indices), shape[:2], indices.dtype, endpoint.device)
    indices = indices.contiguous()
    args = _abi.CountArgs(
        ctypes.sizeof(_abi.CountArgs), indices.data_ptr(), get_index_type(indices.dtype), **fields
    )
    if placement is not None:
        args.placement = describe_placement(endpoint, placement, shape.expert_count)
    endpoint.check_result(call_count(endpoint.handle, _get_route(shape), args, stream))


def count_exact_capacity(
    endpoint: Endpoint,
    shape: Shape,
    indices: Tensor,
    placement: Tensor | None = None,
    /,
    **fields: int,
) -> int:
    """Runs ferryCount, and waits for the required capacity."""
    if endpoint.is_capturing():
        raise InvalidUsageError("a CUDA graph cannot wait for counts; pass a fixed capacity")
    capacity = ctypes.c_int64()
    count_tokens(
        endpoint, shape, indices, placement, hostCapacity=ctypes.addressof(capacity), **fields
    )
    return capacity.value
