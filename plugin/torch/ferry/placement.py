"""Expert placement: replicas of experts in slots on any ranks."""

import ctypes
import math
from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from . import _abi
from ._endpoint import Endpoint
from ._integers import check_range
from ._library import library
from ._placement_table import PlacementTable, describe_placement
from ._profiling import call_copy_to_replicas, call_sum_replicas
from ._tensors import (
    ROW_ALIGNMENT,
    check_signature,
    get_combine_data_type,
    get_signature,
    make_dense,
)
from .errors import InvalidArgumentError
from .group import Group

Integers = Tensor | Sequence[int]


def _create_array(name: str, values: Integers, length: int, c_type: Any = ctypes.c_int32) -> Any:
    """The library checks each value's own range."""
    items = values.tolist() if isinstance(values, Tensor) else list(values)
    if len(items) != length:
        raise InvalidArgumentError(f"{name} has {len(items)} elements, not {length}")
    limit = 1 << 8 * ctypes.sizeof(c_type) - 1
    return (c_type * length)(
        *(check_range(f"{name}[{i}]", item, -limit, limit - 1) for i, item in enumerate(items))
    )


def _copy_to_replicas(
    endpoint: Endpoint,
    table: Tensor,
    slot_count: int,
    source_experts: Tensor,
    sources: Tensor,
    out: Tensor,
) -> tuple[_abi.Route, Tensor]:
    """Returns the route and the tensor that holds its table."""
    expert_bytes = math.prod(sources.shape[1:]) * sources.itemsize
    if not 0 < expert_bytes <= _abi.MAX_ROW_BYTES or expert_bytes % ROW_ALIGNMENT:
        raise InvalidArgumentError(
            f"weights has {expert_bytes} bytes for each expert; it must have a positive multiple "
            f"of {ROW_ALIGNMENT}, up to {_abi.MAX_ROW_BYTES}"
        )
    stream, route = endpoint.get_stream(), _abi.Route(ctypes.sizeof(_abi.Route))
    endpoint.check_result(
        library.ferryReplicaRouteInit(endpoint.handle, len(sources), slot_count, route)
    )
    route_table = sources.new_empty(route.tableBytes, dtype=torch.uint8)
    route.table = route_table.data_ptr()
    sources = make_dense(sources)
    args = _abi.ReplicaCopyArgs(
        size=ctypes.sizeof(_abi.ReplicaCopyArgs),
        placement=describe_placement(endpoint, table, slot_count),
        hidden=expert_bytes,
        dataType=_abi.FLOAT8,
        sourceExperts=source_experts.data_ptr(),
        sources=sources.data_ptr(),
        slots=out.data_ptr(),
    )
    endpoint.check_result(call_copy_to_replicas(endpoint.handle, route, args, stream))
    return route, route_table


class _Replicate(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, placement: "Placement") -> Tensor:
        ctx.group = placement._group  # which must outlive the backward pass
        ctx.endpoint = endpoint = placement._group._endpoint
        out = weights.new_zeros((len(placement.local_slots), *weights.shape[1:]))
        ctx.route, ctx.route_table = _copy_to_replicas(
            endpoint, placement.table, placement.slots, placement._owned_experts, weights, out
        )
        return out

    @staticmethod
    @torch.autograd.function.once_differentiable
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        endpoint, rows = ctx.endpoint, make_dense(gradients[0])
        sums = rows.new_empty((ctx.route.tokens, *rows.shape[1:]))
        args = _abi.ReplicaSumArgs(
            size=ctypes.sizeof(_abi.ReplicaSumArgs),
            hidden=math.prod(rows.shape[1:]),
            dataType=get_combine_data_type("the gradient of weights", rows.dtype),
            rows=rows.data_ptr(),
            tokens=sums.data_ptr(),
        )
        stream = endpoint.get_stream()
        endpoint.check_result(call_sum_replicas(endpoint.handle, ctx.route, args, stream))
        return sums, None


class Placement(PlacementTable):
    """Maps each of `experts` experts to one or more of `slots` slots; pass it to `dispatch`.

    Slots are assigned to ranks in rank order, and each is a segment of the received rows. At first
    every expert has one, on the rank whose `local_experts` has it. Every rank must make the same
    changes. They update `table` in place on the current stream, so CUDA graphs follow them.

    Args:
        usable_slots: for each rank, how many of its slots `rebalance` may use; 0 for a rank that
            is to hold no experts. Experts that then do not fit start on other ranks.
    """

    def __init__(
        self, group: Group, experts: int, slots: int, *, usable_slots: Integers | None = None
    ) -> None:
        self._group = group
        self.experts = check_range("experts", experts, 1, _abi.MAX_EXPERTS)
        self.slots = check_range("slots", slots, experts, _abi.MAX_EXPERTS)
        self.local_slots = group.local_experts(slots)
        self.table = torch.empty(experts + 1 + slots, dtype=torch.int32, device=group.device)
        self._owned_experts = self.table.new_tensor(group.local_experts(experts))
        self._usable_slots = None
        if usable_slots is not None:
            self._usable_slots = list(_create_array("usable_slots", usable_slots, group.ranks))
        self.slot_experts: list[int] = []  # -1 for an unused slot
        self.slot_weights: list[int] = []
        self.rebalance([1] * experts, tolerance=_abi.MAX_RANKS)

    @classmethod
    def from_eplb(cls, group: Group, physical_to_logical_map: Integers) -> "Placement":
        """From one layer's map of vLLM or SGLang. An expert's replicas get equal shares."""
        slot_experts = _create_array(
            "physical_to_logical_map", physical_to_logical_map, len(physical_to_logical_map)
        )
        placement = cls(group, max(slot_experts, default=-1) + 1, len(slot_experts))
        placement.assign(slot_experts)
        return placement

    def _encode_table(self, slot_experts: Any, slot_weights: Any = None) -> Tensor:
        table = (ctypes.c_uint32 * len(self.table))()
        self._group._endpoint.check_result(
            library.ferryPlacementEncode(
                self.experts, self.slots, slot_experts, slot_weights, table
            )
        )
        return torch.frombuffer(table, dtype=torch.int32)

    def assign(self, slot_experts: Integers, slot_weights: Integers | None = None) -> int:
        """Sets each slot's expert, or -1, and its weight among that expert's, from 0 to 65535.

        Returns the number of slots whose weights must move.
        """
        experts = _create_array("slot_experts", slot_experts, self.slots)
        if slot_weights is None:
            slot_weights = [_abi.MAX_REPLICA_WEIGHT] * self.slots
        weights = _create_array("slot_weights", slot_weights, self.slots)
        table = self._encode_table(experts, weights)
        routed = {expert for expert, weight in zip(experts, weights, strict=True) if weight}
        if missing := set(range(self.experts)) - routed:
            raise InvalidArgumentError(
                f"slot_experts has no slot with a positive weight for expert {min(missing)}"
            )
        self.table.copy_(table)
        self._previous_slot_experts = self.slot_experts or list(experts)
        self.slot_experts, self.slot_weights = list(experts), list(weights)
        return sum(expert >= 0 for expert in self._get_moved_experts())

    def _get_moved_experts(self) -> list[int]:
        """Each slot's expert, or -1 if the last change did not give it a new one."""
        pairs = zip(self.slot_experts, self._previous_slot_experts, strict=True)
        return [-1 if expert == previous else expert for expert, previous in pairs]

    def rebalance(self, loads: Integers, *, tolerance: float = 0.01) -> int:
        """Plans and assigns a placement. Returns the number of slots whose weights must move.

        Args:
            loads: `[experts]` top-k entries that select each, summed over all ranks.
            tolerance: of the busiest rank's load over the mean; a larger one moves fewer weights.
        """
        experts, weights = (ctypes.c_int32 * self.slots)(), (ctypes.c_int32 * self.slots)()
        arrays = {
            "loads": _create_array("loads", loads, self.experts, ctypes.c_int64),
            "slotExperts": experts,
            "slotWeights": weights,
        }
        if self._usable_slots:
            arrays["usableSlots"] = (ctypes.c_int32 * self._group.ranks)(*self._usable_slots)
        if self.slot_experts:
            arrays["previousSlotExperts"] = (ctypes.c_int32 * self.slots)(*self.slot_experts)
        args = _abi.PlacementPlanArgs(
            ctypes.sizeof(_abi.PlacementPlanArgs),
            self._group.ranks,
            self.experts,
            self.slots,
            tolerance or torch.finfo(torch.float32).tiny,  # the library reads 0 as its default
            **{name: ctypes.addressof(array) for name, array in arrays.items()},
        )
        self._group._endpoint.check_result(library.ferryPlacementPlan(args))
        return self.assign(list(experts), list(weights))

    def _check_weights(self, weights: Tensor, expert_count: int) -> None:
        sizes = (expert_count, *weights.shape[1:])
        check_signature("weights", get_signature(weights), sizes, weights.dtype, self.table.device)

    @torch.compiler.disable  # type: ignore[untyped-decorator]
    def replicate(self, weights: Tensor) -> Tensor:
        """Collective. Turns `[local experts, ...]` into `[local slots, ...]`; unused slots are 0.

        The backward pass adds each expert's gradients in slot order, on its owner. Parameters and
        optimizer state therefore stay where they are under any placement.
        """
        self._check_weights(weights, len(self._owned_experts))
        replicas: Tensor = _Replicate.apply(weights, self)
        return replicas

    @torch.no_grad()
    def migrate(self, weights: Tensor) -> None:
        """Collective. Updates `[local slots, ...]` in place for the last `assign` or `rebalance`.

        For inference, where only the slots hold weights. It copies only to slots that changed.
        """
        self._check_weights(weights, len(self.local_slots))
        moved_experts = self._get_moved_experts()
        first_slots = {
            expert: self._previous_slot_experts.index(expert)
            for expert in set(moved_experts) - {-1}
        }
        local = {
            expert: slot - self.local_slots.start
            for expert, slot in first_slots.items()
            if slot in self.local_slots
        }
        out = make_dense(weights)
        _copy_to_replicas(
            self._group._endpoint,
            self._encode_table((ctypes.c_int32 * self.slots)(*moved_experts)).to(weights.device),
            self.slots,
            self.table.new_tensor(list(local)),
            weights[self.table.new_tensor(list(local.values()))],
            out,
        )
        if out is not weights:
            weights.copy_(out)
