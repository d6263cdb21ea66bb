"""Detects changes to `Received.weights`, which combine ignores: it reads the route's table.

An eager dispatch's weights have a version counter. Compiled code keeps none up to date, so there
the caller gets a copy, which combine compares with the original. Inductor elides a copy that
nothing changes.
"""

from typing import NoReturn

import torch
from torch import Tensor

from ._tensors import get_version
from .errors import InvalidArgumentError

# A comparison waits for the GPU, which a program that never reads the copy need not do.
_is_any_copy_read = False


def record_copy_read() -> None:
    global _is_any_copy_read
    _is_any_copy_read = True


# Dynamo calls it while tracing. torch.compiler.assume_constant_result would import Dynamo here.
record_copy_read._dynamo_marked_constant = True  # type: ignore[attr-defined]


def raise_weights_changed() -> NoReturn:
    raise InvalidArgumentError(
        "received.weights was changed after dispatch, but combine applies the weights that "
        "dispatch was given; multiply the rows by received.weights and pass weighted=False"
    )


def check_weights_unchanged(weights: Tensor, weights_copy: Tensor | None) -> None:
    if weights_copy is None:
        if get_version(weights):
            raise_weights_changed()
    elif (
        _is_any_copy_read
        and weights_copy.data_ptr() != weights.data_ptr()
        # A capture cannot wait. Its warm-up run has made the comparison.
        and not (weights.is_cuda and torch.cuda.is_current_stream_capturing())
        # Unused rows may hold NaN, so compare the bits.
        and not torch.equal(weights_copy.view(torch.int32), weights.view(torch.int32))
    ):
        raise_weights_changed()
