"""Validates the tensor properties that the C library cannot: shape, dtype, device and layout."""

from collections.abc import Sequence

import torch
from torch import Tensor

from . import _abi
from .errors import InvalidArgumentError

COMBINE_TYPES = {
    torch.bfloat16: _abi.BFLOAT16,
    torch.float16: _abi.FLOAT16,
    torch.float32: _abi.FLOAT32,
}
INDEX_TYPES = {torch.int64: _abi.INT64, torch.int32: _abi.INT32}
WEIGHT_TYPES = torch.float32, torch.bfloat16, torch.float16, torch.float64
ROW_ALIGNMENT = 16


# Shape, dtype and device: all that a call's checks and plans depend on.
Signature = tuple[Sequence[int], torch.dtype, torch.device]


def get_signature(tensor: Tensor) -> Signature:
    return tensor.shape, tensor.dtype, tensor.device


def get_optional_signature(tensor: Tensor | None) -> Signature | None:
    return None if tensor is None else (tensor.shape, tensor.dtype, tensor.device)


def check_signature(
    name: str, signature: Signature, sizes: Sequence[int], dtype: torch.dtype, device: torch.device
) -> None:
    if signature[0] != sizes:
        raise InvalidArgumentError(f"{name} has shape {list(signature[0])}, not {list(sizes)}")
    if signature[1] != dtype:
        raise InvalidArgumentError(f"{name} is {signature[1]}, not {dtype}")
    if signature[2] != device:
        raise InvalidArgumentError(f"{name} is on {signature[2]}, but the group is on {device}")


def check_weights_signature(
    name: str, signature: Signature, sizes: Sequence[int], device: torch.device
) -> None:
    if signature[1] not in WEIGHT_TYPES:
        raise InvalidArgumentError(
            f"{name} is {signature[1]}, not float32, bfloat16, float16 or float64"
        )
    check_signature(name, signature, sizes, signature[1], device)


def make_dense(tensor: Tensor, alignment: int = ROW_ALIGNMENT) -> Tensor:
    """The tensor, or a copy if it is not contiguous or its address is not aligned."""
    tensor = tensor.contiguous()
    return tensor.clone() if tensor.data_ptr() % alignment else tensor


def convert_weights(weights: Tensor) -> Tensor:
    """The weights as a dense FP32 array."""
    return (weights if weights.dtype is torch.float32 else weights.float()).contiguous()


def check_weights(name: str, weights: Tensor, sizes: Sequence[int], device: torch.device) -> Tensor:
    """Returns the weights as a dense FP32 array."""
    check_weights_signature(name, (weights.shape, weights.dtype, weights.device), sizes, device)
    return convert_weights(weights)


def check_tensor(
    name: str, tensor: Tensor, sizes: Sequence[int], dtype: torch.dtype, device: torch.device
) -> Tensor:
    """The tensor as a dense array that is aligned as rows are."""
    check_signature(name, (tensor.shape, tensor.dtype, tensor.device), sizes, dtype, device)
    return make_dense(tensor)


def get_version(tensor: Tensor) -> int | None:
    """The count of in-place changes; None for an inference tensor, which has no counter."""
    return None if tensor.is_inference() else tensor._version


def get_matrix_sizes(name: str, sizes: Sequence[int]) -> tuple[int, int]:
    if len(sizes) != 2:
        raise InvalidArgumentError(f"{name} has shape {list(sizes)}; it must have two dimensions")
    return sizes[0], sizes[1]


def get_index_type(dtype: torch.dtype) -> int:
    if dtype not in INDEX_TYPES:
        raise InvalidArgumentError(f"indices are {dtype}, not torch.int64 or torch.int32")
    return INDEX_TYPES[dtype]


def get_combine_data_type(name: str, dtype: torch.dtype) -> int:
    if dtype not in COMBINE_TYPES:
        raise InvalidArgumentError(f"{name} is {dtype}, not bfloat16, float16 or float32")
    return COMBINE_TYPES[dtype]


def get_dispatch_data_type(dtype: torch.dtype) -> int:
    """Dispatch copies rows as bytes, so any one-byte dtype is passed as FP8."""
    return _abi.FLOAT8 if dtype.itemsize == 1 else get_combine_data_type("x", dtype)
