"""Ferry as the token dispatcher of Megatron Core's MoE layers."""

from typing import Any, TypeVar

import torch
from megatron.core.transformer.moe.moe_layer import MoELayer
from megatron.core.transformer.moe.moe_utils import (
    get_align_size_for_quantization,
    skip_routed_expert_padding,
)
from megatron.core.transformer.moe.token_dispatcher import MoEFlexTokenDispatcher, _DeepepManager
from torch import Tensor

from ..errors import UnsupportedError
from ..group import Group, Route, get_group

ModelT = TypeVar("ModelT", bound=torch.nn.Module)

# Megatron implements each of these for particular dispatchers, which it recognises by its config.
_UNSUPPORTED_OPTIONS = (
    "moe_expert_rank_capacity_factor",
    "moe_megakernel_backend",
    "moe_pad_expert_input_to_capacity",
    "moe_virtual_expert_load_balance",
    "overlap_moe_expert_parallel_comm",
)


def replace_dispatchers(model: ModelT, **group_options: Any) -> ModelT:
    """Collective. Gives every `MoELayer` of `model` a dispatcher on Ferry, and returns `model`.

    Layers on the same ranks share one `ferry.Group` with `group_options`.
    """
    for layer in model.modules():
        if isinstance(layer, MoELayer):
            for name in _UNSUPPORTED_OPTIONS:
                if value := getattr(layer.config, name):
                    raise UnsupportedError(f"{name} is {value}; the Megatron adapter needs it off")
            if layer.config.transformer_impl == "inference_optimized":
                raise UnsupportedError(
                    "transformer_impl is 'inference_optimized', which selects its own dispatchers"
                )
            layer.token_dispatcher = FerryTokenDispatcher(layer, group_options)
    return model


class FerryTokenDispatcher(MoEFlexTokenDispatcher):  # type: ignore[misc]
    """Inherits expert tensor parallelism and the overlap of shared experts."""

    def __init__(self, layer: MoELayer, group_options: dict[str, Any]) -> None:
        previous = layer.token_dispatcher
        # The parent's constructor would create the backend that the config names.
        for name in "config", "shared_experts", "use_nccl_stream":
            setattr(self, name, getattr(previous, name))
        for name in "ep_group", "ep_rank", "ep_size", "tp_group", "tp_rank", "tp_size":
            setattr(self, name, getattr(previous, name))
        self.tp_ep_group = previous.tp_ep_group
        self.num_local_experts = layer.num_local_experts
        self.local_expert_indices = layer.local_expert_indices
        group = get_group(self.tp_ep_group, **group_options)
        self._comm_manager = _FerryManager(group, self.config, self.tp_size)
        self.cudagraph_attrs = ["_comm_manager.token_probs", "_comm_manager.token_indices"]


class _FerryManager(_DeepepManager):  # type: ignore[misc]
    """Inherits only `setup_metadata`, which sets token_indices and token_probs."""

    def __init__(self, group: Group, config: Any, tp_size: int) -> None:
        self._group, self.config = group, config
        self.router_topk = tp_size * config.moe_router_topk
        self.num_experts = tp_size * config.num_moe_experts
        self.capacity_factor = config.moe_expert_capacity_factor
        self._alignment = 1
        if skip_routed_expert_padding(config):
            self._alignment = max(get_align_size_for_quantization(config), 1)
        self.token_indices: Any = None
        self.token_probs: Any = None
        self._route: Route | None = None

    def dispatch(self, tokens: Tensor, *stream_options: bool) -> Tensor:
        received = self._group.dispatch(
            tokens,
            self.token_indices,
            self.token_probs,
            experts=self.num_experts,
            alignment=self._alignment,
        )
        self._route, self.dispatched_probs = received.route, received.weights
        self.tokens_per_expert = received.offsets.diff().long()
        return received.rows

    def get_permuted_hidden_states_by_experts(self, rows: Tensor) -> tuple[Tensor, Tensor]:
        assert self.dispatched_probs is not None
        is_fp64 = self.config.moe_router_dtype == "fp64"
        return rows, self.dispatched_probs.double() if is_fp64 else self.dispatched_probs

    def get_restored_hidden_states_by_experts(self, rows: Tensor) -> Tensor:
        return rows

    def combine(self, rows: Tensor, *stream_options: bool) -> Tensor:
        route, self._route, self.dispatched_probs = self._route, None, None
        assert route is not None
        return self._group.combine(rows, route, weighted=False)  # the experts apply the weights
