"""The native API."""

import contextlib
import ctypes
import dataclasses
from collections.abc import Callable, Iterable
from typing import TYPE_CHECKING, Any, Literal, NamedTuple

import torch
from torch import Tensor, is_grad_enabled
from torch._C import _len_torch_dispatch_stack
from torch.compiler import is_compiling

from . import _abi, _autograd, _count, _functional, _operators
from ._batch import Batch
from ._bootstrap import JoinArgs
from ._combine import ReadyCounters
from ._config import DEFAULT_ARENA_BYTES, Elasticity, SplitLimits, create_config
from ._dequantize import Quantization, dequantize_rows
from ._endpoint import Endpoint, Shape, get_segment_count
from ._integers import check_range
from ._library import library
from ._membership import Membership
from ._outputs import Quantize, get_segment_counts, get_segment_offsets
from ._placement_table import PlacementTable
from ._process_groups import Ranks, find_process_group, get_rank_offsets, resolve_ranks
from ._tensors import get_matrix_sizes
from ._weight_checks import check_weights_unchanged, raise_weights_changed, record_copy_read
from .errors import FerryError, InvalidArgumentError, InvalidUsageError, UnsupportedError
from .router import Router


class Route(NamedTuple):
    """The routing of one batch. It stays valid across later calls; its fields are private."""

    group: str
    shape: Shape
    segment_count: int
    table: Tensor
    weights: Tensor | None
    weights_copy: Tensor | None  # in compiled code by expert, what Received.weights returns
    assigned_weights: list[Tensor | None]  # what was last assigned to Received.weights, if anything


@dataclasses.dataclass(eq=False, slots=True)
class Received:
    """A dispatch's outputs. `...` is `[capacity]`, or `[segments, capacity]` if strided.

    Rows outside any segment have indices of -1. While gradients are enabled they are otherwise
    zero, and so are their gradients; under `no_grad` and `inference_mode` they are uninitialised.
    """

    rows: Tensor  # [..., hidden]
    scales: Tensor | None  # [..., scales], if rows are quantised
    indices: Tensor | None  # by rank: [..., topk] local experts, -1 for all others
    route: Route
    # With `quantize`, if x requires a gradient: [..., hidden] zeros that take no memory. Their
    # gradient is returned to x as if the rows had not been quantised.
    straight_through: Tensor | None = None
    _quantization: Quantization | None = None

    def dequantize(self) -> Tensor:
        """The rows of a dispatch with `quantize`, in x's type, with a straight-through gradient.

        For "nvfp4", all ranks must have passed the same `global_scale`.
        """
        if self._quantization is None or self.scales is None:
            raise InvalidUsageError("dequantize() needs a dispatch with quantize")
        rows = dequantize_rows(self.rows, self.scales, self._quantization)
        return rows if self.straight_through is None else rows + self.straight_through

    @property
    def weights(self) -> Tensor | None:
        """FP32, by rank `[..., topk]` and by expert `[...]`; None if dispatch was given none."""
        route = self.route
        if route.assigned_weights:
            return route.assigned_weights[0]
        if route.weights_copy is None:
            return route.weights
        record_copy_read()
        return route.weights_copy

    @weights.setter
    def weights(self, weights: Tensor | None) -> None:
        if weights is not self.weights:
            self.route.assigned_weights[:] = [weights]

    @property
    def counts(self) -> Tensor:
        """`[segments]` int32: the rows in each, without padding."""
        return get_segment_counts(self.route.table, self.route.segment_count)

    @property
    def offsets(self) -> Tensor:
        """`[segments + 1]` int32: the first row of each, and the end of the last one's space."""
        return get_segment_offsets(self.route.table, self.route.segment_count)


class Counters(NamedTuple):
    """A rank's traffic with one peer since the group was created, in calls that have run so far."""

    sent_bytes: int  # of rows and scales
    received_bytes: int
    network_bytes: int  # this and network_rows: only for the network peer on each other node
    network_rows: int
    waited_ns: int


# Those that Group._attach_endpoint sets.
_ENDPOINT_ATTRIBUTES = frozenset(
    ("_endpoint", "_name", "device", "rank", "ranks", "node", "nodes", "sms", "memory_bytes")
)


def _requires_grad(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad


def _needs_operators(split: Batch | None) -> bool:
    """The compiler sees only operators. So do dispatch modes, such as selective checkpointing's and
    that of fake tensors; but those may differ between ranks, which must agree on split calls."""
    return is_compiling() or (split is None and _len_torch_dispatch_stack() > 0)


class Group(Membership):
    """Ranks that exchange tokens. Creating one is collective, and so are dispatch and combine.

    A copy is the same group. A pickle holds the arguments, and its first use creates a new group.

    Args:
        ranks: a process group, by default the world; a one-dimensional `DeviceMesh`; or `Peers`.
        device: by default the current GPU, or the CPU if there is none.
        arena_bytes: GPU memory to which peers write outputs with no staging copy.
        split: limits of split calls; without it there are none.
        sms: SMs that a call occupies; 0 chooses them from the GPU and its links.
        timeout: of every wait, in seconds; by default FERRY_TIMEOUT_MS, or 100 s.
        mailbox_bytes: of the ring to each peer; 0 chooses them.
        node_id: ranks of a host with the same ID share memory, and reach all others over
            the network; by default FERRY_NODE_ID, else NCCL_HOSTID, else the host's name.
        fault_tolerant: a fatal error in a CUDA graph replay gives NaN outputs instead of a trap,
            so the CUDA context survives it. Call `synchronize()` to get the error.
        elastic: "manual" lets `set_mask` and `admit` change the ranks under the same CUDA graphs.
            With "automatic", calls also mask ranks that have exited or miss the timeout.
        max_ranks: of an elastic group. Experts are divided among so many; the rest start masked.
        max_nodes: of an elastic group; by default its initial nodes, and enough for `max_ranks`.
    """

    def __init__(
        self,
        ranks: Ranks = None,
        *,
        device: torch.device | str | None = None,
        arena_bytes: int = DEFAULT_ARENA_BYTES,
        split: SplitLimits | None = None,
        sms: int = 0,
        timeout: float | None = None,
        mailbox_bytes: int = 0,
        node_id: str | None = None,
        fault_tolerant: bool = False,
        elastic: Elasticity = None,
        max_ranks: int = 0,
        max_nodes: int = 0,
    ) -> None:
        ranks = resolve_ranks(ranks)
        device = None if device is None else torch.device(device)
        options: dict[str, Any] = {
            "arena_bytes": arena_bytes,
            "mailbox_bytes": mailbox_bytes,
            "split": split,
            "sms": sms,
            "timeout": timeout,
            "fault_tolerant": fault_tolerant,
            "elastic": elastic,
            "max_ranks": max_ranks,
            "max_nodes": max_nodes,
        }
        config = create_config(device=device, node_id=node_id, **options)
        self._attach_endpoint(Endpoint(ranks, config, device))
        # A device's index and node_id belong to one rank, so they are not saved.
        options |= {"device": device and device.type, "split": split and tuple(split)}
        self._saved_state: dict[str, Any] = {
            "rank_offsets": get_rank_offsets(ranks),
            "options": options,
        }

    @classmethod
    def join(
        cls,
        group_id: bytes,
        rank: int,
        *,
        device: torch.device | str | None = None,
        sms: int = 0,
        timeout: float | None = None,
        node_id: str | None = None,
    ) -> "Group":
        """Joins an elastic group as `rank`, while its members call `admit`.

        `group_id` is from a member's `get_id()`, and has the group's other options.
        """
        device = None if device is None else torch.device(device)
        config = create_config(device=device, sms=sms, timeout=timeout, node_id=node_id)
        group = cls.__new__(cls)
        group._attach_endpoint(Endpoint(JoinArgs(group_id, rank), config, device))
        return group

    def __del__(self) -> None:
        if "_endpoint" in vars(self):
            self._endpoint.destroy_if_unreachable()

    def _keep_for_backward(self, output: Tensor | None) -> None:
        """Makes the autograd node of `output` hold this group."""
        if output is not None and (node := output.grad_fn) is not None:
            node.group = self  # type: ignore[attr-defined]

    def __copy__(self) -> "Group":
        return self

    def __deepcopy__(self, memo: object) -> "Group":
        return self

    def __getstate__(self) -> dict[str, Any]:
        if "_saved_state" not in vars(self):
            raise InvalidUsageError("a group from Group.join cannot be pickled")
        return self._saved_state

    def __setstate__(self, state: dict[str, Any]) -> None:
        """Loading is not collective, so that one process can inspect a saved model."""
        self._saved_state = state

    def _create_saved_group(self, name: str) -> object:
        if name not in _ENDPOINT_ATTRIBUTES or "_saved_state" not in vars(self):
            raise AttributeError(f"a Group has no attribute {name!r}")
        options = dict(self._saved_state["options"])
        options["split"] = options["split"] and SplitLimits(*options["split"])
        Group.__init__(self, find_process_group(self._saved_state["rank_offsets"]), **options)
        return getattr(self, name)

    if not TYPE_CHECKING:  # a type checker would accept every attribute
        __getattr__ = _create_saved_group

    def _attach_endpoint(self, endpoint: Endpoint) -> None:
        self._endpoint = endpoint
        self._name = endpoint.name
        self.device = endpoint.device
        self.rank, self.ranks = endpoint.rank, endpoint.rank_count
        self.node, self.nodes = endpoint.node, endpoint.node_count
        self.sms = endpoint.sm_count
        self.memory_bytes: int = endpoint.get_info().memoryBytes  # arena and pinned memory included

    def local_experts(self, experts: int) -> range:
        """Which of `experts` experts are on this rank."""
        return self._endpoint.get_local_experts(experts)

    def dispatch(
        self,
        x: Tensor,
        indices: Tensor | Router,
        weights: Tensor | None = None,
        *,
        experts: int,
        layout: Literal["expert", "rank"] = "expert",
        capacity: int | None = None,
        strided: bool = False,
        alignment: int = 1,
        scales: Tensor | None = None,
        quantize: Quantize | None = None,
        global_scale: Tensor | None = None,
        column_major_scales: bool = False,
        split: Batch | None = None,
        placement: PlacementTable | None = None,
        grad_quantize: Literal["mxfp8"] | None = None,
    ) -> Received:
        """Sends each token to its experts.

        Args:
            x: `[tokens, hidden]` BF16, FP16, FP32, or any one-byte type.
            indices: `[tokens, topk]` int64 or int32 experts; -1 for none. Or a `Router`, which
                computes indices and weights from x.
            weights: `[tokens, topk]` FP32, BF16, FP16 or FP64 router weights; sent as FP32.
            experts: the number of experts on all ranks together.
            layout: a segment of rows for each local expert, or for each source rank.
            capacity: rows of the output, or of each segment if strided. None counts first and
                waits for the result, which a CUDA graph cannot do.
            strided: segments begin every `capacity` rows, instead of following each other.
            alignment: pads each packed segment with zeros to a multiple of this many rows.
            scales: `[tokens, n]` scales of rows that are already quantised.
            quantize: the format to which BF16 or FP16 rows are converted before they are sent.
            global_scale: one FP32 value, for "nvfp4".
            column_major_scales: received scales are 4-byte words, as DeepGEMM reads them.
            split: only send; the results are valid after `split.finish()`.
            placement: sends each entry to one of its expert's slots. Segments and received indices
                are then those of this rank's slots.
            grad_quantize: the format in which the backward pass transfers x's gradient.
        """
        if grad_quantize:
            _functional.check_grad_quantize(grad_quantize, x.dtype)
        router_fields = None
        if isinstance(indices, Router):
            # `selection` holds the router's arguments until the launch.
            indices, weights, selection = indices._route(x, weights, experts, capacity is not None)
            router_fields = selection.get_dispatch_fields() if selection else None
        slot_table = None
        if placement is not None:
            if experts != placement.experts:
                raise InvalidArgumentError(
                    f"experts is {experts}, but the placement has {placement.experts}"
                )
            experts, slot_table = placement.slots, placement.table
        by_expert = 1 if layout == "expert" else 0
        if not by_expert and layout != "rank":
            raise InvalidArgumentError(f"layout is {layout!r}, not 'expert' or 'rank'")
        records_grad, clear_unused = False, _abi.CLEAR_NOTHING
        if is_grad_enabled():
            records_grad = x.requires_grad or _requires_grad(weights)
            clear_unused = _abi.CLEAR_ALL  # even if x needs no gradient, the experts' weights may
        elif not by_expert and (strided or capacity is not None):
            clear_unused = _abi.CLEAR_ROUTING
        if records_grad and x.requires_grad and x.dtype.itemsize == 1:
            raise UnsupportedError(
                f"x is {x.dtype}, which has no gradient; pass the unquantised x, and quantize"
            )
        is_traced, endpoint = _needs_operators(split), self._endpoint
        if is_traced or capacity is None:
            token_count, topk = get_matrix_sizes("indices", indices.shape)
            shape_fields = token_count, topk, experts, by_expert, int(strided), alignment
            if capacity is None and is_traced:
                capacity = _operators.count_capacity(
                    self._name, [*shape_fields, 0], indices, slot_table
                )
            elif capacity is None:
                capacity = _count.count_exact_capacity(
                    endpoint, Shape(*shape_fields, 0), indices, slot_table
                )
        if is_traced:
            inputs = x, indices, weights, scales, global_scale, quantize, column_major_scales
            return self._trace_dispatch(
                Shape(*shape_fields, capacity), *inputs, clear_unused, slot_table, grad_quantize
            )

        fields = experts, by_expert, strided, alignment, capacity
        straight_through = None
        if records_grad:
            options = (
                scales,
                global_scale,
                quantize,
                column_major_scales,
                clear_unused,
                slot_table,
                split,
            )
            other_args = endpoint, fields, indices, options, grad_quantize
            rows, weights, (plan, quantized_rows, scales, row_indices, table) = _autograd.dispatch(
                x, weights, other_args
            )
            self._keep_for_backward(rows if x.requires_grad else weights)
            if quantized_rows is not None:
                rows, straight_through = quantized_rows, rows
        else:
            plan, (rows, scales, row_indices, weights, _), table = _functional.dispatch(
                endpoint,
                fields,
                x,
                indices,
                weights,
                scales,
                global_scale,
                quantize,
                column_major_scales,
                clear_unused,
                slot_table,
                split,
                True,  # in_arena
                router_fields,
            )
        # In half the time of Route(...).
        route = tuple.__new__(
            Route, (self._name, plan.shape, plan.segment_count, table, weights, None, [])
        )
        quantization = Quantization(quantize, x.dtype, global_scale) if quantize else None
        return Received(rows, scales, row_indices, route, straight_through, quantization)

    def _trace_dispatch(
        self,
        shape: Shape,
        x: Tensor,
        indices: Tensor,
        weights: Tensor | None,
        scales: Tensor | None,
        global_scale: Tensor | None,
        quantize: Quantize | None,
        column_major: bool,
        clear_unused: int,
        slot_table: Tensor | None,
        grad_quantize: str | None,
    ) -> Received:
        rows, row_scales, row_indices, row_weights, table, straight_through = _operators.dispatch(
            self._name,
            list(shape),
            x,
            indices,
            weights,
            scales,
            global_scale,
            quantize,
            column_major,
            clear_unused,
            slot_table,
            grad_quantize,
        )
        row_scales = row_scales if quantize or scales is not None else None
        row_indices = None if shape.by_expert else row_indices
        row_weights = None if weights is None else row_weights
        weights_copy = None
        if row_weights is not None and shape.by_expert and is_compiling():
            weights_copy = row_weights.clone()
        segment_count = get_segment_count(shape, self.rank, self.ranks)
        route = Route(self._name, shape, segment_count, table, row_weights, weights_copy, [])
        quantization = Quantization(quantize, x.dtype, global_scale) if quantize else None
        straight_through = straight_through if straight_through.requires_grad else None
        return Received(rows, row_scales, row_indices, route, straight_through, quantization)

    def combine(
        self,
        rows: Tensor,
        route: Route,
        *,
        weighted: bool = True,
        bias: Tensor | None = None,
        split: Batch | None = None,
        single_reduction: bool = False,
        quantize: Literal["fp8", "mxfp8"] | None = None,
        grad_quantize: Literal["mxfp8"] | None = None,
        ready: ReadyCounters | None = None,
    ) -> Tensor:
        """Returns rows along their route, and sums them into `[tokens, hidden]`.

        Args:
            rows: BF16, FP16 or FP32, laid out as the received ones; hidden may differ.
            route: from the dispatch.
            weighted: by expert, apply the weights that dispatch was given, if any; it is an error
                if `received.weights` has been changed. Rows by rank are never weighted, since each
                covers several experts.
            bias: `[tokens, hidden]`, added before the last rounding.
            split: only send; the result is valid after `split.finish()`.
            single_reduction: return every row, and round once after an FP32 sum in top-k order.
                By expert, the result then does not depend on the ranks or the experts' placement.
            quantize: the format in which BF16 or FP16 rows are transferred. They are still summed
                in FP32, and their gradient is that of an unquantised combine.
            grad_quantize: the format in which the backward pass transfers the result's gradient.
            ready: send each row once another stream has written it; on all ranks or on none.
        """
        if grad_quantize:
            _functional.check_grad_quantize(grad_quantize, rows.dtype)
        name, shape, _, table, weights, weights_copy, assigned_weights = route
        if name != self._name:
            raise InvalidArgumentError("route is not from a dispatch of this group")
        if not (weighted and shape.by_expert):
            weights = weights_copy = None
        elif assigned_weights:
            raise_weights_changed()
        tokens: Tensor
        records_grad = is_grad_enabled() and (
            rows.requires_grad or _requires_grad(weights) or _requires_grad(bias)
        )
        if ready is not None and (records_grad or _needs_operators(split)):
            raise UnsupportedError("a combine with ready has no gradient, and cannot be traced")
        if _needs_operators(split):
            inputs = table, rows, weights, bias, None, weights_copy, single_reduction
            tokens, _ = _operators.combine(name, list(shape), *inputs, quantize, grad_quantize)
            return tokens
        if weights is not None:
            check_weights_unchanged(weights, weights_copy)
        if records_grad:
            endpoint = self._endpoint
            other_args = endpoint, shape, table, split, single_reduction, quantize, grad_quantize
            tokens = _autograd.combine(rows, weights, bias, other_args)
            self._keep_for_backward(tokens)
        else:
            weighted = weights is not None
            tokens, _ = _functional.combine(
                self._endpoint,
                shape,
                table,
                rows,
                weighted,
                bias,
                None,
                split,
                single_reduction,
                quantize,
                ready,
            )
        return tokens

    def arena(self) -> contextlib.AbstractContextManager[None]:
        """Allocates this thread's tensors on the current stream in the arena, if they fit.

        Wrap the last GEMM of the experts in it, and combine reads its output with no copy.
        """
        if is_compiling():
            return contextlib.nullcontext()
        self._endpoint.get_handle()
        arena = self._endpoint.arena
        return arena.enter() if arena else contextlib.nullcontext()

    def in_arena(self, tensor: Tensor) -> bool:
        """Whether peers access this tensor directly."""
        arena = self._endpoint.arena
        return arena is not None and arena.contains(tensor)

    def _query_peer(self, query: Callable[..., int], peer: int, output: object) -> None:
        endpoint, peer = self._endpoint, check_range("peer", peer, 0, self.ranks - 1)
        endpoint.check_result(query(endpoint.get_handle(), peer, output))

    def link(self, peer: int) -> str:
        """The interconnect between this rank and `peer`, such as "NVLink"."""
        link = ctypes.c_int()
        self._query_peer(library.ferryGroupGetLink, peer, link)
        return str(library.ferryGetLinkString(link).decode())

    def node_of(self, peer: int) -> int:
        """The node index of `peer`, or -1 if it is masked."""
        node = ctypes.c_int()
        self._query_peer(library.ferryGroupGetNode, peer, node)
        return node.value

    def counters(self, peer: int) -> Counters:
        """Waits for no call. The peer with an outlying `waited_ns` is the straggler."""
        counters = _abi.Counters(ctypes.sizeof(_abi.Counters))
        self._query_peer(library.ferryGroupGetCounters, peer, counters)
        return Counters(
            counters.sentBytes,
            counters.receivedBytes,
            counters.networkBytes,
            counters.networkRows,
            counters.waitedNs,
        )

    def synchronize(self) -> None:
        """Waits for the current stream, and raises any error that has not been raised yet.

        Ranks that call it after the same call get the same recoverable error.
        """
        self._endpoint.synchronize()

    def reset(self, masked: Iterable[int] = ()) -> None:
        """Recovers from an error, without these ranks and any that were masked before.

        Collective among the others. Indices of a masked rank's experts count as -1. Tensors stay
        valid, but routes and CUDA graphs do not.
        """
        old = self._endpoint
        if not old.can_destroy():
            raise InvalidUsageError("a group cannot be reset in arena() or in a graph capture")
        if "_saved_state" not in vars(self):
            raise InvalidUsageError("a group from Group.join cannot be reset; call set_mask")
        self._attach_endpoint(Endpoint(old.get_shrink_args(masked), old.config, old.device))
        with contextlib.suppress(FerryError):  # the failure that this recovers from
            old.destroy()

    def destroy(self) -> None:
        """Not collective. Waits for the device and frees the group; its tensors stay valid.

        Raises any error that has not been raised yet.
        """
        if "_endpoint" in vars(self):
            self._endpoint.destroy()

    def __enter__(self) -> "Group":
        return self

    def __exit__(self, *exception: object) -> None:
        self.destroy()


_shared_groups: dict[tuple[object, ...], Group] = {}


def get_group(ranks: Ranks = None, **options: Any) -> Group:
    """The one `Group(ranks, **options)` that all callers with equal arguments share.

    The call that creates it is collective. That is the first, and the first after its `destroy()`.
    """
    ranks = resolve_ranks(ranks)
    key = ranks, frozenset(options.items())
    if key not in _shared_groups or _shared_groups[key]._endpoint.handle is None:
        _shared_groups[key] = Group(ranks, **options)
    return _shared_groups[key]
