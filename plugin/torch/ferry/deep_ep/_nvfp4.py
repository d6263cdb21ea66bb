"""NVFP4 outputs in the layouts of FlashInfer's masked grouped GEMM."""

import torch
from torch import Tensor

from ..errors import InvalidArgumentError

VALUES_PER_SCALE, VALUES_PER_WORD, TILE_ROWS = 16, 64, 128


def check_hidden(hidden: int) -> None:
    if hidden % VALUES_PER_WORD:
        raise InvalidArgumentError(
            f"hidden is {hidden}; an NVFP4 dispatch needs a multiple of {VALUES_PER_WORD}"
        )


class ReceivedScales:
    """Tensors that `copy` fills from dispatch's column-major scale words, once those have arrived.

    `words` is [experts, rows, words]: the block scales, then optionally one FP32 scale per token.
    """

    def __init__(self, words: Tensor, hidden: int, is_swizzled: bool, dtype: torch.dtype) -> None:
        expert_count, row_count, total_word_count = words.shape
        word_count = hidden // VALUES_PER_WORD
        self._words, self._is_swizzled = words[..., :word_count], is_swizzled
        self._token_words = self.token_scales = None
        if total_word_count > word_count:
            self._token_words = words[..., word_count]
            self.token_scales = words.new_empty((expert_count, row_count), dtype=torch.float32)
        if not is_swizzled:
            self._block_words = words.new_empty((expert_count, row_count, word_count))
            self.block_scales = self._block_words.view(dtype)
            return
        # Row 128 * tile + 32 * j + i has word w at [expert, tile, w, i, j].
        tile_count = -(-row_count // TILE_ROWS)
        self._block_words = words.new_empty((expert_count, tile_count, word_count, 32, 4))
        self.block_scales = self._block_words[..., None].view(dtype).permute(3, 4, 1, 5, 2, 0)

    def copy(self) -> None:
        words = self._words
        if self._is_swizzled:
            if padding := -words.shape[1] % TILE_ROWS:
                words = torch.nn.functional.pad(words, (0, 0, 0, padding))
            words = words.unflatten(1, (-1, 4, 32)).permute(0, 1, 4, 3, 2)
        self._block_words.copy_(words)
        if self.token_scales is not None and self._token_words is not None:
            self.token_scales.view(torch.int32).copy_(self._token_words)


def pack_scales(
    scales: Tensor, token_scales: Tensor | None, token_count: int, hidden: int
) -> Tensor:
    """Each token's block scales, and then its FP32 scale if there is one, as bytes."""
    sizes = [token_count, hidden // VALUES_PER_SCALE]
    if list(scales.shape) != sizes or scales.itemsize != 1:
        raise InvalidArgumentError(
            f"x_scales is {scales.dtype} {list(scales.shape)}, not one-byte values of shape {sizes}"
        )
    scales = scales.view(torch.uint8)
    if token_scales is None:
        return scales
    if token_scales.numel() != token_count or token_scales.dtype is not torch.float32:
        raise InvalidArgumentError(
            f"per_token_scale is {token_scales.dtype} {list(token_scales.shape)}, not float32 "
            f"of shape [{token_count}]"
        )
    return torch.cat([scales, token_scales.reshape(-1)[:, None].view(torch.uint8)], 1)
