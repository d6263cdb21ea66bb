"""Converts the rows that a dispatch has quantised back to their type, with PyTorch's operators."""

from typing import NamedTuple

import torch
from torch import Tensor


class Quantization(NamedTuple):
    """How a dispatch quantised its rows."""

    format: str
    dtype: torch.dtype  # before it
    global_scale: Tensor | None


def _split_words(words: Tensor, field_bits: int) -> Tensor:
    """The unsigned fields of each element along the last dimension, lowest first, as int32."""
    shifts = torch.arange(0, 8 * words.itemsize, field_bits, dtype=torch.int32, device=words.device)
    return (words.int()[..., None] >> shifts & (1 << field_bits) - 1).flatten(-2)


def _decode_e2m1(rows: Tensor) -> Tensor:
    codes = _split_words(rows, 4)
    # At these positions of an E4M3 code, the sign, exponent and mantissa give 1/64 of the value.
    e4m3_codes = (codes & 8) << 4 | (codes & 7) << 2
    return e4m3_codes.to(torch.uint8).view(torch.float8_e4m3fn).float() * 64


def _decode_scales(scales: Tensor, quantization: Quantization) -> tuple[Tensor, int]:
    """Returns FP32 scales, which may end in padding, and the values for each."""
    if scales.dtype is torch.float32:
        return scales, 128
    if quantization.format != "nvfp4":
        powers = (_split_words(scales, 8) << 23).view(torch.float32)
        return powers, 32 if quantization.format == "mxfp8" else 128
    if scales.dtype is torch.int32:
        scales = _split_words(scales, 8).to(torch.uint8).view(torch.float8_e4m3fn)
    global_scale = quantization.global_scale
    return scales.float() / (1 if global_scale is None else global_scale.float().ravel()), 16


def dequantize_rows(rows: Tensor, scales: Tensor, quantization: Quantization) -> Tensor:
    values = _decode_e2m1(rows) if quantization.format == "nvfp4" else rows.float()
    scales, block_size = _decode_scales(scales, quantization)
    factors = scales.repeat_interleave(block_size, -1)[..., : values.shape[-1]]
    return (values * factors).to(quantization.dtype)
