"""Ferry as an `ep_implementation` of transformers."""

import functools
from typing import Any

import torch
from torch import Tensor
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.tensor import DTensor, Replicate, Shard
from transformers.distributed.expert_parallel import EPImplementation, EPImplementationInterface

from ..group import Received, get_group

# Up to so many tokens, running the experts on unused rows costs less than waiting for the counts.
_MAX_FIXED_CAPACITY_TOKENS = 256


def register(name: str = "ferry", **group_options: Any) -> str:
    """Returns the value for `DistributedConfig(ep_implementation=...)`.

    All layers share one `ferry.Group` with `group_options`, on the model's expert mesh.
    """
    EPImplementationInterface.register(name, functools.partial(FerryEP, **group_options))
    return name


class FerryEP(EPImplementation):  # type: ignore[misc]
    def __init__(
        self,
        experts: torch.nn.Module,
        ep_mesh: DeviceMesh,
        tp_mesh: DeviceMesh,
        **group_options: Any,
    ) -> None:
        super().__init__(experts, ep_mesh, tp_mesh)
        self._group = get_group(ep_mesh, **{"device": ep_mesh.device_type, **group_options})
        self._is_batch_replicated = tp_mesh.size() > 1

    def __call__(self, x: Tensor, indices: Tensor, weights: Tensor) -> Tensor:
        capacity, output_shape = None, x.shape
        # A rank that holds the group's whole batch knows a bound on its rows.
        if self.shares_batch and len(x) <= _MAX_FIXED_CAPACITY_TOKENS:
            capacity = indices.numel()
        if self._is_batch_replicated:
            x, indices, weights = map(self._select_local_tokens, (x, indices, weights))
        expert_count = self.num_local_experts * self._group.ranks
        received = self._group.dispatch(
            x, indices, weights, experts=expert_count, capacity=capacity
        )
        output = self._group.combine(self._run_experts(received), received.route)
        return self._gather_tokens(output, output_shape) if self._is_batch_replicated else output

    def _run_experts(self, received: Received) -> Tensor:
        """Each row is a top-1 token of weight 1. Unused rows get the index that experts skip."""
        rows, row_count = received.rows, len(received.rows)
        row_indices = torch.arange(row_count, dtype=torch.int32, device=rows.device)
        experts = torch.bucketize(row_indices, received.offsets[1:], right=True)
        if not row_count:  # the backward pass is collective, so it must still reach the experts
            rows, experts = torch.nn.functional.pad(rows, (0, 0, 0, 1)), experts.new_zeros(1)
        output: Tensor = self.experts_forward(rows, experts[:, None], rows.new_ones(len(rows), 1))
        return output[:row_count]

    def _select_local_tokens(self, batch: Tensor) -> Tensor:
        """Ranks that hold the same batch each send a part of it."""
        replicated = DTensor.from_local(batch, self.tp_mesh, [Replicate()])
        return replicated.redistribute(placements=[Shard(0)]).to_local()

    def _gather_tokens(self, tokens: Tensor, shape: torch.Size) -> Tensor:
        sharded = DTensor.from_local(
            tokens, self.tp_mesh, [Shard(0)], shape=shape, stride=(shape[1], 1)
        )
        return sharded.full_tensor()
