"""Ferry as vLLM's `deepep_v2` backend, with the experts' output in the arena."""

import math
import os

import torch
from torch import Tensor
from vllm.model_executor.layers.fused_moe import all2all_utils
from vllm.model_executor.layers.fused_moe.prepare_finalize.deepep_v2 import (
    DeepEPV2PrepareAndFinalize,
)
from vllm.model_executor.layers.fused_moe.topk_weight_and_reduce import TopKWeightAndReduceNoOP
from vllm.utils import import_utils

import deep_ep

from .._arena import Arena, compute_slab_demand
from ..deep_ep import ElasticBuffer
from ..errors import InvalidUsageError


def replace_backend() -> None:
    if deep_ep.ElasticBuffer is not ElasticBuffer:
        raise InvalidUsageError(
            f"FERRY_VLLM is 1, but deep_ep is {deep_ep.__file__}; install ferry-deep-ep, and do "
            "not set FERRY_DEEP_EP=0"
        )
    # Ferry needs neither NCCL 2.30.4 nor its device-initiated networking, which vLLM checks for.
    os.environ["EP_DISABLE_GIN"] = "1"
    import_utils.deep_ep_v2_unavailable_reason = lambda: None
    all2all_utils.DeepEPV2PrepareAndFinalize = FerryPrepareAndFinalize


class FerryPrepareAndFinalize(DeepEPV2PrepareAndFinalize):  # type: ignore[misc]
    def allocate_fused_expert_output(
        self,
        shape: tuple[int, ...],
        dtype: torch.dtype,
        device: torch.device,
        weight_and_reduce_impl: object,
    ) -> Tensor | None:
        """Combine reads this tensor in place, unless vLLM first reduces it into another."""
        if not isinstance(weight_and_reduce_impl, TopKWeightAndReduceNoOP):
            return None

        def allocate_tensors() -> list[Tensor]:
            return [torch.empty(shape, dtype=dtype, device=device)]

        arena: Arena | None = self.buffer._endpoint.arena
        if arena is None:
            return allocate_tensors()[0]
        slab_demand = compute_slab_demand([math.prod(shape) * dtype.itemsize])
        return arena.allocate(*slab_demand, allocate_tensors)[0]
