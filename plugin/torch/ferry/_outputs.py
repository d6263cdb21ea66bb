"""The shapes, strides and types of dispatch's outputs. Sizes may be symbolic."""

from typing import Literal, NamedTuple

import torch

from . import _abi
from ._endpoint import Endpoint, Shape, create_route
from ._tensors import Signature, get_matrix_sizes
from .errors import InvalidArgumentError

Quantize = Literal["fp8", "fp8_pow2", "fp8_ue8m0", "mxfp8", "nvfp4"]


class Quantizer(NamedTuple):
    code: int  # ferryQuantize_t
    dtype: torch.dtype
    values_per_byte: int
    values_per_scale: int
    scale_dtype: torch.dtype


QUANTIZERS = {
    "fp8": Quantizer(_abi.QUANTIZE_FP8, torch.float8_e4m3fn, 1, 128, torch.float32),
    "fp8_pow2": Quantizer(_abi.QUANTIZE_FP8_POW2, torch.float8_e4m3fn, 1, 128, torch.float32),
    "fp8_ue8m0": Quantizer(_abi.QUANTIZE_FP8_UE8M0, torch.float8_e4m3fn, 1, 512, torch.int32),
    "mxfp8": Quantizer(_abi.QUANTIZE_MXFP8, torch.float8_e4m3fn, 1, 32, torch.uint8),
    "nvfp4": Quantizer(_abi.QUANTIZE_NVFP4, torch.uint8, 2, 16, torch.float8_e4m3fn),
}


# Sizes, strides and dtype.
TensorSpec = tuple[tuple[int, ...], tuple[int, ...], torch.dtype]


def get_row_dims(endpoint: Endpoint, shape: Shape) -> tuple[int, ...]:
    """The leading dimensions of every array that has an entry for each row."""
    return (
        (endpoint.get_segment_count(shape), shape.capacity) if shape.strided else (shape.capacity,)
    )


def create_dense_spec(sizes: tuple[int, ...], dtype: torch.dtype) -> TensorSpec:
    strides = [1]
    for size in sizes[:0:-1]:
        strides.insert(0, strides[0] * size)
    return sizes, tuple(strides), dtype


def _get_scale_spec(
    row_dims: tuple[int, ...], width: int, dtype: torch.dtype, column_major: bool
) -> TensorSpec:
    if not column_major:
        return create_dense_spec((*row_dims, width), dtype)
    if dtype.itemsize != 4:
        width, dtype = (width * dtype.itemsize + 3) // 4, torch.int32
    pitch = (row_dims[-1] + 3) // 4 * 4
    return (
        (*row_dims, width),
        (1, pitch) if len(row_dims) == 1 else (width * pitch, 1, pitch),
        dtype,
    )


def get_payload_specs(
    row_dims: tuple[int, ...],
    x: Signature,
    scales: Signature | None = None,
    quantize: str | None = None,
    column_major: bool = False,
) -> tuple[TensorSpec, TensorSpec | None]:
    """The specs of the rows and their scales."""
    hidden = get_matrix_sizes("x", x[0])[1]
    if quantize is None:
        scale_spec = scales and _get_scale_spec(
            row_dims, get_matrix_sizes("scales", scales[0])[1], scales[1], column_major
        )
        return create_dense_spec((*row_dims, hidden), x[1]), scale_spec
    if quantize not in QUANTIZERS:
        raise InvalidArgumentError(f"quantize is {quantize!r}, not one of {list(QUANTIZERS)}")
    if scales is not None:
        raise InvalidArgumentError("quantize computes the scales, so scales must be None")
    _, dtype, values_per_byte, values_per_scale, scale_dtype = QUANTIZERS[quantize]
    width = (hidden + values_per_scale - 1) // values_per_scale
    row_spec = create_dense_spec((*row_dims, hidden // values_per_byte), dtype)
    return row_spec, _get_scale_spec(row_dims, width, scale_dtype, column_major)


def get_routing_specs(
    row_dims: tuple[int, ...], shape: Shape, index_dtype: torch.dtype | None, has_weights: bool
) -> tuple[TensorSpec | None, TensorSpec | None]:
    """The specs of the received indices and weights."""
    sizes = row_dims if shape.by_expert else (*row_dims, shape.topk)
    indices = create_dense_spec(sizes, index_dtype) if index_dtype and not shape.by_expert else None
    return indices, create_dense_spec(sizes, torch.float32) if has_weights else None


def get_table_spec(endpoint: Endpoint, shape: Shape) -> TensorSpec:
    """One allocation holds the segments' counts, offsets and ends, and the library's table."""
    return create_dense_spec(
        (
            get_table_offset(endpoint.get_segment_count(shape))
            + endpoint.get_table_word_count(shape),
        ),
        torch.int32,
    )


def create_route_template(endpoint: Endpoint, shape: Shape) -> tuple[bytes, int]:
    """A ferryRoute_t with no table address, and the table's byte offset in its allocation."""
    route = create_route(shape)
    route.tableBytes = 4 * endpoint.get_table_word_count(shape)
    return bytes(route), 4 * get_table_offset(endpoint.get_segment_count(shape))


def get_segment_counts(table: torch.Tensor, segment_count: int) -> torch.Tensor:
    return table[:segment_count]


def get_segment_offsets(table: torch.Tensor, segment_count: int) -> torch.Tensor:
    return table[segment_count : 2 * segment_count + 1]


def get_segment_ends(table: torch.Tensor, segment_count: int) -> torch.Tensor:
    """Offsets plus counts. Dispatch writes them only if segments are padded."""
    return table[2 * segment_count + 1 : 3 * segment_count + 1]


def get_table_offset(segment_count: int) -> int:
    """The offset of the library's table in int32s, aligned to 16 bytes."""
    return (3 * segment_count + 4) // 4 * 4
