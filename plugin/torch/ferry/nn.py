"""A complete expert-parallel Mixture-of-Experts layer."""

import contextlib
import functools
from collections.abc import Callable, Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_compiling
from torch.distributed.device_mesh import DeviceMesh
from torch.distributed.fsdp import FSDPModule, fully_shard
from torch.distributed.tensor import DTensor, Shard

from ._integers import check_range
from ._process_groups import Ranks
from .errors import InvalidArgumentError, InvalidUsageError
from .group import Group, Received, get_group
from .router import Router, select_experts

Activation = Callable[[Tensor, Tensor], Tensor]

# The grouped GEMM needs multiples of 16 bytes: of columns, and in the backward pass of rows too.
_GEMM_ALIGNMENT = 8


def apply_swiglu(gate: Tensor, up: Tensor) -> Tensor:
    return nn.functional.silu(gate) * up


def _get_local_tensor(parameter: Tensor) -> Tensor:
    return parameter.to_local() if isinstance(parameter, DTensor) else parameter


class _DivideGradient(torch.autograd.Function):
    @staticmethod
    def forward(ctx: Any, weights: Tensor, divisor: int) -> Tensor:
        ctx.divisor = divisor
        return weights.view_as(weights)

    @staticmethod
    def backward(ctx: Any, *gradients: Tensor) -> tuple[Tensor, None]:
        return gradients[0] / ctx.divisor, None


class GroupedExperts(nn.Module):
    """This rank's experts: gated feed-forward networks, as two grouped GEMMs.

    The parameters have transformers' names and layout. With a mesh they are DTensors over all
    experts, and otherwise they hold only the local ones.
    """

    def __init__(
        self,
        group: Group,
        mesh: DeviceMesh | None,
        sizes: tuple[int, int, int],
        activation: Activation,
        **tensor_options: Any,
    ) -> None:
        super().__init__()
        expert_count, hidden, intermediate = sizes
        self.group, self.activation = group, activation
        self.gradient_divisor = 1
        self.local_experts = group.local_experts(expert_count)

        def create_parameter(*matrix_sizes: int) -> nn.Parameter:
            weights = torch.empty(len(self.local_experts), *matrix_sizes, **tensor_options)
            return nn.Parameter(DTensor.from_local(weights, mesh, [Shard(0)]) if mesh else weights)

        self.gate_up_proj = create_parameter(2 * intermediate, hidden)
        self.down_proj = create_parameter(hidden, intermediate)
        self.reset_parameters()

    @torch.no_grad()
    def reset_parameters(self) -> None:
        """Experts differ even if all ranks have the same seed, and do not depend on their rank."""
        for parameter in self.gate_up_proj, self.down_proj:
            seed, bound = int(torch.randint(1 << 62, (), device="cpu")), parameter.shape[2] ** -0.5
            weights, first_expert = _get_local_tensor(parameter), self.local_experts.start
            if weights.is_meta:
                continue
            if isinstance(parameter, DTensor) and parameter.device_mesh.ndim > 1:
                first_expert += parameter.device_mesh.get_local_rank(0) * len(weights)  # FSDP2's
            generator = torch.Generator(weights.device)
            for expert, matrix in enumerate(weights, first_expert):
                matrix.uniform_(-bound, bound, generator=generator.manual_seed(seed + expert))

    def _get_operand(self, parameter: Tensor, dtype: torch.dtype) -> Tensor:
        weights = _get_local_tensor(parameter)
        if self.gradient_divisor != 1:
            weights = _DivideGradient.apply(weights, self.gradient_divisor)
        return weights.to(dtype).mT

    def forward(self, rows: Tensor, offsets: Tensor) -> Tensor:
        """`offsets` are a packed dispatch's. Rows outside any segment give undefined results."""
        gate_up_proj = self._get_operand(self.gate_up_proj, rows.dtype)
        down_proj = self._get_operand(self.down_proj, rows.dtype)
        ends = offsets[1:]
        activations = self.activation(*torch._grouped_mm(rows, gate_up_proj, ends).chunk(2, 1))
        with self.group.arena():
            return torch._grouped_mm(activations, down_proj, ends)


class SharedExpert(nn.Module):
    """A gated feed-forward network that every token passes through on its own rank."""

    def __init__(
        self, hidden: int, intermediate: int, activation: Activation, **tensor_options: Any
    ) -> None:
        super().__init__()
        self.activation = activation
        self.gate_up_proj = nn.Linear(hidden, 2 * intermediate, bias=False, **tensor_options)
        self.down_proj = nn.Linear(intermediate, hidden, bias=False, **tensor_options)

    def forward(self, x: Tensor) -> Tensor:
        output: Tensor = self.down_proj(self.activation(*self.gate_up_proj(x).chunk(2, 1)))
        return output


@functools.cache
def _get_side_stream(device: torch.device) -> torch.cuda.Stream:
    return torch.cuda.Stream(device)


@contextlib.contextmanager
def _fork_stream(x: Tensor) -> Iterator[torch.cuda.Stream]:
    """Yields a stream that follows the work so far, and that the current one joins on exit."""
    side_stream = _get_side_stream(x.device)
    side_stream.wait_stream(torch.cuda.current_stream())
    try:
        yield side_stream
    finally:
        torch.cuda.current_stream().wait_stream(side_stream)


class MoE(nn.Module):
    """Router, dispatch, experts and combine. Construction and calls are collective.

    Args:
        hidden: the size of a token; a multiple of 8.
        intermediate: the size inside an expert; a multiple of 8.
        experts: the number of experts on all ranks together.
        topk: the number of experts of each token.
        group: a `ferry.Group`, or the ranks of one that all layers share; by default the world.
            With a one-dimensional `DeviceMesh`, the experts' parameters are DTensors.
        capacity: the rows that this rank can receive. With it a call never waits for the device,
            and can be captured in a CUDA graph.
        shared_intermediate: the size inside the shared expert; 0 for none.
        activation: a function of the gate and up projections.
        router_bias: whether the logits have a bias.
        selection_bias: whether there is a buffer of that name, for load balancing.
        routing_options: scoring, group_count and the other scalars of `ferry.select_experts`.
    """

    selection_bias: Tensor | None

    def __init__(
        self,
        hidden: int,
        intermediate: int,
        experts: int,
        topk: int,
        *,
        group: Group | Ranks = None,
        capacity: int | None = None,
        shared_intermediate: int = 0,
        activation: Activation = apply_swiglu,
        router_bias: bool = False,
        selection_bias: bool = False,
        device: torch.device | str | None = None,
        dtype: torch.dtype | None = None,
        **routing_options: Any,
    ) -> None:
        super().__init__()
        Router(None, topk, **routing_options)._parse_options()  # validates them
        for name, size in ("hidden", hidden), ("intermediate", intermediate):
            if check_range(name, size, 1) % _GEMM_ALIGNMENT:
                raise InvalidArgumentError(
                    f"{name} is {size}; it must be a multiple of {_GEMM_ALIGNMENT}"
                )
        mesh = group if isinstance(group, DeviceMesh) else None
        if not isinstance(group, Group):
            is_on_cpu = mesh.device_type == "cpu" if mesh else str(device) == "cpu"
            group = get_group(group, device="cpu") if is_on_cpu else get_group(group)
        if check_range("experts", experts, group.ranks) % group.ranks and mesh:
            raise InvalidArgumentError(
                f"experts is {experts}; on a mesh it must be a multiple of its size, {group.ranks}"
            )
        self.group, self.capacity = group, capacity
        self.expert_count, self.topk, self.routing_options = experts, topk, routing_options
        tensor_options: dict[str, Any] = {"device": device, "dtype": dtype}
        self.router = nn.Linear(hidden, experts, bias=router_bias, **tensor_options)
        bias = torch.zeros(experts, dtype=torch.float32, device=device) if selection_bias else None
        self.register_buffer("selection_bias", bias)
        sizes = experts, hidden, intermediate
        self.experts = GroupedExperts(group, mesh, sizes, activation, **tensor_options)
        self.shared_expert = None
        if check_range("shared_intermediate", shared_intermediate):
            self.shared_expert = SharedExpert(
                hidden, shared_intermediate, activation, **tensor_options
            )

    def _check_sharding(self) -> None:
        """FSDP2 would take the ranks' different experts for shards of the same ones."""
        is_managed = getattr(self.experts, "_is_fsdp_managed_module", False)
        if is_managed and not isinstance(self.experts, FSDPModule) and self.group.ranks > 1:
            raise InvalidUsageError("call ferry.nn.shard_experts before fully_shard")

    def forward(
        self, x: Tensor, *, valid_tokens: Tensor | None = None, return_logits: bool = False
    ) -> Tensor | tuple[Tensor, Tensor]:
        """`x` is `[..., hidden]`. The keywords are those of `ferry.select_experts`."""
        self._check_sharding()
        hidden = self.router.in_features
        if x.shape[-1:] != (hidden,):
            raise InvalidArgumentError(f"x has shape {list(x.shape)}, not [..., {hidden}]")
        tokens = x.reshape(-1, hidden)
        if torch.is_autocast_enabled(x.device.type):
            tokens = tokens.to(torch.get_autocast_dtype(x.device.type))
        router_arguments: dict[str, Any] = {
            "weight": self.router.weight,
            "topk": self.topk,
            "bias": self.router.bias,
            "selection_bias": self.selection_bias,
            "valid_tokens": valid_tokens,
            **self.routing_options,
        }
        routing: tuple[Any, ...] = (Router(**router_arguments),)
        if return_logits:
            indices, weights, logits = select_experts(
                tokens, **router_arguments, return_logits=True
            )
            routing = indices, weights

        # The shared expert runs beside the exchange, and combine adds its output.
        if self.shared_expert is not None and x.is_cuda and not is_compiling():
            with _fork_stream(tokens) as side_stream:
                received = self._dispatch(tokens, routing)
                with torch.cuda.stream(side_stream):
                    shared_output = self.shared_expert(tokens)
                rows = self.experts(received.rows, received.offsets)
        else:
            received = self._dispatch(tokens, routing)
            shared_output = None if self.shared_expert is None else self.shared_expert(tokens)
            rows = self.experts(received.rows, received.offsets)
        output = self.group.combine(rows, received.route, bias=shared_output)
        # FSDP2 would lose its backward hook if the caller changed an autograd view in place.
        output = torch.ops.aten._unsafe_view(output, x.shape)
        return (output, logits) if return_logits else output

    def _dispatch(self, tokens: Tensor, routing: tuple[Any, ...]) -> Received:
        alignment, capacity = _GEMM_ALIGNMENT if torch.is_grad_enabled() else 1, self.capacity
        if capacity is not None:
            capacity += (alignment - 1) * len(self.experts.local_experts)
        return self.group.dispatch(
            tokens, *routing, experts=self.expert_count, capacity=capacity, alignment=alignment
        )


def shard_experts(model: nn.Module, mesh: DeviceMesh, **options: Any) -> None:
    """Applies FSDP2 to the experts of every `MoE` in `model`; call `fully_shard` afterwards.

    Like all other gradients, theirs become the mean over all ranks' batches.

    Args:
        model: its layers' `group` is a dimension of the same root mesh as `mesh`.
        mesh: the ranks that have the same experts; its size may be 1.
        options: of `fully_shard`.
    """
    for layer in model.modules():
        if isinstance(layer, MoE):
            # Not FSDP2's own factor, which PyTorch 2.11 can apply twice on a mesh of one rank.
            layer.experts.gradient_divisor = layer.group.ranks
            fully_shard(layer.experts, mesh=mesh, **options)
