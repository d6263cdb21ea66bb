"""A placement as dispatch sees it."""

import torch
from torch import Tensor

from . import _abi
from ._endpoint import Endpoint
from ._tensors import check_signature, get_signature


class PlacementTable:
    experts: int
    slots: int
    table: Tensor  # int32, in the format of ferryPlacement_t


def describe_placement(endpoint: Endpoint, table: Tensor, slot_count: int) -> _abi.Placement:
    check_signature(
        "placement.table", get_signature(table), (table.numel(),), torch.int32, endpoint.device
    )
    return _abi.Placement(table.data_ptr(), table.numel() - 1 - slot_count)
