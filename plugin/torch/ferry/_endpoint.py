"""One rank's endpoint of a group: the C handle, and the package's state for it."""

import atexit
import contextlib
import ctypes
import itertools
import math
import os
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist
from torch import _C, Tensor

from . import _abi, _arena
from ._bootstrap import JoinArgs, Peers, ShrinkArgs, create_group
from ._exit_status import report_uncollected_error, set_exit_status
from ._integers import MAX_ALIGNMENT, check_range
from ._library import library
from ._profiling import call_barrier
from ._signals import SignalPoller
from ._tensors import check_signature, get_signature
from .errors import (
    DESTROYED_MESSAGE,
    CapacityError,
    FerryError,
    InvalidArgumentError,
    InvalidIndexError,
    InvalidUsageError,
    MaskChangedError,
    create_error,
)

# Takes sizes, strides and a dtype.
AllocateTensor = Callable[[tuple[int, ...], tuple[int, ...], torch.dtype], Tensor]


class Shape(NamedTuple):
    """ferryRoute_t without its table."""

    token_count: int
    topk: int
    expert_count: int
    by_expert: int  # ferryLayout_t
    strided: int
    alignment: int
    capacity: int


def create_route(shape: Shape) -> _abi.Route:
    """Checks the range of each field. The route has no table."""
    return _abi.Route(
        size=ctypes.sizeof(_abi.Route),
        tokens=check_range("the token count", shape.token_count, 0, _abi.MAX_TOKENS),
        topk=check_range("topk", shape.topk, 1, _abi.MAX_TOPK),
        experts=check_range("experts", shape.expert_count, 1, _abi.MAX_EXPERTS),
        layout=shape.by_expert,
        strided=bool(shape.strided),
        alignment=check_range("alignment", shape.alignment, 0, MAX_ALIGNMENT),
        capacity=check_range("capacity", shape.capacity),
    )


def get_segment_count(shape: Shape, rank: int, rank_count: int) -> int:
    return (
        (shape.expert_count + rank_count - 1 - rank) // rank_count
        if shape.by_expert
        else rank_count
    )


# Custom operators cannot take objects, so they find their endpoint here by its name.
_endpoints_by_name: dict[str, "Endpoint"] = {}
_serial_numbers = itertools.count()


def get_endpoint(name: str) -> "Endpoint":
    if name not in _endpoints_by_name:
        raise InvalidUsageError(DESTROYED_MESSAGE)
    endpoint = _endpoints_by_name[name]
    endpoint.is_used_by_name = True
    return endpoint


class Endpoint:
    def __init__(
        self,
        ranks: dist.ProcessGroup | Peers | ShrinkArgs | JoinArgs,
        config: _abi.Config,
        device: torch.device | None = None,
        argument_names: Mapping[str, str] | None = None,
    ) -> None:
        """`argument_names` maps C field names to those that error messages are to use."""
        self._argument_names = argument_names or {}
        self._process_id = os.getpid()
        self.is_used_by_name = False
        self._index_error: InvalidIndexError | None = None
        self._mask_error: MaskChangedError | None = None
        is_gpu_requested = (
            device is not None and device.type == "cuda" and torch.cuda.is_available()
        )
        with torch.cuda.device(device) if is_gpu_requested else contextlib.nullcontext():
            self.handle: int | None = create_group(ranks, config)
            library.ferryTorchDisablePointerChecks(self.handle)
            self._signal_poller = SignalPoller(self.handle)
            info = self.get_info()
            self.on_gpu = info.backend == _abi.BACKEND_CUDA
            self.device = torch.device("cuda", info.device) if self.on_gpu else torch.device("cpu")
            self.arena = None
            if self.on_gpu and config.arenaBytes:
                self.arena = _arena.Arena(
                    self.handle, self.device, lambda: self.get_info().arenaFreeBytes
                )
        self.config = config
        self.rank: int = info.rank
        self.rank_count: int = info.ranks
        self.node: int = info.node
        self.node_count: int = info.nodes
        self.sm_count: int = info.sms
        self.ordinal: int = info.device
        # Inductor's allocation calls, which skip the dispatcher.
        guards: Any = _C._dynamo.guards
        self.empty: AllocateTensor = (
            guards._empty_strided_cuda if self.on_gpu else guards._empty_strided_cpu
        )
        # Maps the batch ID of each unfinished split call to its stream, outputs and table.
        self.in_flight: dict[int, tuple[int, Sequence[Tensor | None]]] = {}
        self._table_coefficients: dict[tuple[int, ...], tuple[int, int, int]] = {}
        # Compiled code is cached on disk by this name, so it includes every input of the shapes.
        word_count = self.get_table_word_count(Shape(1, 1, self.rank_count, 0, 0, 1, 0))
        self.name = (
            f"{next(_serial_numbers)}:{self.rank}/{self.rank_count}/{self.node_count}/{word_count}"
        )
        _endpoints_by_name[self.name] = self

    def get_handle(self) -> int:
        if self.handle is None:
            raise InvalidUsageError(DESTROYED_MESSAGE)
        return self.handle

    def check_result(self, result: int) -> None:
        """Raises the error of a call on this group, if any.

        An invalid index leaves the results valid, and after a change of the mask all ranks must
        continue with the same calls. So `collect_error` raises those two instead.
        """
        if not result:
            return
        error = create_error(result)
        self._signal_poller.raise_pending_exception()
        if isinstance(error, InvalidIndexError):
            self._index_error = self._index_error or error
            return
        if isinstance(error, MaskChangedError):
            self._mask_error = error
            return
        if isinstance(error, CapacityError):
            # One exception covers all recoverable errors so far, so later steps raise none.
            if self.handle is not None:
                with contextlib.suppress(CapacityError):
                    self.check_result(library.ferryGroupGetAsyncError(self.handle))
            self._index_error = None
        for field_name, argument_name in self._argument_names.items():
            error.args = (str(error).replace(field_name, argument_name),)
        raise error

    def _raise_index_error(self) -> None:
        error, self._index_error = self._index_error, None
        if error is not None:
            raise error

    def collect_error(self) -> None:
        """Raises the error of calls that have run so far, without waiting for any."""
        self.check_result(library.ferryGroupGetAsyncError(self.get_handle()))
        self._raise_index_error()
        error, self._mask_error = self._mask_error, None
        if error is not None:
            raise error

    def get_info(self) -> _abi.GroupInfo:
        info = _abi.GroupInfo(ctypes.sizeof(_abi.GroupInfo))
        self.check_result(library.ferryGroupGetInfo(self.get_handle(), info))
        return info

    def get_stream(self) -> int:
        """The cudaStream_t for a call that is about to be made."""
        if self.handle is None:
            raise InvalidUsageError(DESTROYED_MESSAGE)
        if not self.on_gpu:
            return 0
        if _C._cuda_getDevice() != self.ordinal:
            raise InvalidUsageError(
                f"the group is on {self.device}; make that current with torch.cuda.set_device"
            )
        return _C._cuda_getCurrentRawStream(self.ordinal)

    def is_capturing(self) -> bool:
        return self.on_gpu and torch.cuda.is_current_stream_capturing()

    def get_local_experts(self, expert_count: int) -> range:
        experts_per_rank, remainder = divmod(expert_count, self.rank_count)
        first_expert = self.rank * experts_per_rank + min(self.rank, remainder)
        return range(first_expert, first_expert + experts_per_rank + (self.rank < remainder))

    def get_segment_count(self, shape: Shape) -> int:
        return get_segment_count(shape, self.rank, self.rank_count)

    def _compute_table_coefficients(self, shape: Shape) -> tuple[int, int, int]:
        def get_table_bytes(token_count: int, capacity: int) -> int:
            route = create_route(shape._replace(token_count=token_count, capacity=capacity))
            size = ctypes.c_size_t()
            self.check_result(library.ferryRouteGetBytes(self.get_handle(), route, size))
            return size.value

        # The table bytes per token are highest in the largest batch.
        token_count, row_count, padding_bytes = _abi.MAX_TOKENS, 4096, 256
        base_bytes = get_table_bytes(0, 0)
        words_per_token = math.ceil(
            (get_table_bytes(token_count, 0) - base_bytes) / token_count / 4
        )
        words_per_row = math.ceil((get_table_bytes(0, row_count) - base_bytes) / row_count / 4)
        return (base_bytes + padding_bytes) // 4, words_per_token, words_per_row

    def get_table_word_count(self, shape: Shape) -> int:
        """A route's size in int32s. Linear in token_count and capacity, which may be symbolic."""
        coefficients = self._table_coefficients.get(shape[1:6])
        if coefficients is None:
            coefficients = self._table_coefficients[shape[1:6]] = self._compute_table_coefficients(
                shape
            )
        return (
            coefficients[0] + coefficients[1] * shape.token_count + coefficients[2] * shape.capacity
        )

    def get_max_split_tokens(self, topk: int, row_bytes: int) -> int:
        token_count = ctypes.c_int()
        self.check_result(
            library.ferryGroupGetSplitTokens(self.get_handle(), topk, row_bytes, token_count)
        )
        return token_count.value

    def add_barrier_stream(self, stream: torch.cuda.Stream) -> None:
        self.check_result(library.ferryGroupAddStream(self.get_handle(), stream.cuda_stream))

    def barrier(self) -> None:
        self.check_result(call_barrier(self.get_handle(), True, None, self.get_stream()))

    def synchronize(self) -> None:
        try:
            if self.on_gpu:
                torch.cuda.current_stream(self.device).synchronize()
        except RuntimeError as cuda_error:
            # If a graph replay trapped, the group has the cause.
            try:
                self.check_result(library.ferryGroupGetAsyncError(self.get_handle()))
            except CapacityError:
                raise cuda_error from None  # the CUDA error is not recoverable
            except FerryError as error:
                raise error from cuda_error
            raise
        self.collect_error()

    def suspend(self) -> None:
        if not self.can_destroy():
            raise InvalidUsageError("a group cannot be suspended in arena() or in a graph capture")
        self.check_result(library.ferryGroupSuspend(self.get_handle()))

    def resume(self) -> None:
        self.check_result(library.ferryGroupResume(self.get_handle()))

    def check_rank(self, name: str, rank: int) -> None:
        if rank not in range(self.rank_count):
            raise InvalidArgumentError(
                f"{name} has {rank!r}, but there are {self.rank_count} ranks"
            )

    def find_failed(self) -> list[int]:
        failed = ctypes.create_string_buffer(self.rank_count)
        self.check_result(library.ferryGroupFindFailed(self.get_handle(), failed))
        return [rank for rank, has_failed in enumerate(failed.raw) if has_failed]

    def _encode_ranks(self, name: str, ranks: Iterable[int]) -> bytes:
        flags = bytearray(self.rank_count)
        for rank in ranks:
            self.check_rank(name, rank)
            flags[rank] = 1
        return bytes(flags)

    def get_shrink_args(self, masked: Iterable[int]) -> ShrinkArgs:
        mask = self._encode_ranks("masked", masked)
        return ShrinkArgs(self.get_handle(), mask, self.check_result)

    def _view_mask(self) -> Tensor:
        """The library's array, which must not outlive the group."""
        pointer = ctypes.c_void_p()
        self.check_result(library.ferryGroupGetMask(self.get_handle(), ctypes.byref(pointer)))
        array = (ctypes.c_int32 * self.rank_count).from_address(pointer.value or 0)
        return torch.frombuffer(array, dtype=torch.int32)

    def get_masked_ranks(self) -> list[int]:
        return [rank for rank, is_masked in enumerate(self._view_mask().tolist()) if is_masked]

    def copy_mask(self, name: str, out: Tensor) -> None:
        check_signature(name, get_signature(out), (self.rank_count,), torch.int32, self.device)
        out.copy_(self._view_mask(), non_blocking=True)

    def _check_not_capturing(self) -> None:
        if self.is_capturing():
            raise InvalidUsageError("a group's ranks cannot change in a graph capture")

    def set_mask(self, masked: Iterable[int]) -> None:
        self._check_not_capturing()
        mask = self._encode_ranks("masked", masked)
        self.check_result(library.ferryGroupSetMask(self.get_handle(), mask))
        self.in_flight.clear()  # the library has dropped those that a fatal error interrupted

    def get_id(self) -> bytes:
        group_id = _abi.GroupId()
        self.check_result(library.ferryGroupGetId(self.get_handle(), group_id))
        return bytes(group_id)

    def admit(self, ranks: Iterable[int]) -> None:
        self._check_not_capturing()
        joining = self._encode_ranks("ranks", ranks)
        self.check_result(library.ferryGroupAdmit(self.get_handle(), joining))
        self.in_flight.clear()

    def can_destroy(self) -> bool:
        if self.arena and self.arena.is_in_use():
            return False
        try:
            return not self.is_capturing()
        except RuntimeError:  # the CUDA context has failed
            return True

    def _is_owned(self) -> bool:
        """False once destroyed, and in a forked child."""
        return self.handle is not None and self._process_id == os.getpid()

    def destroy(self) -> None:
        if not self._is_owned():
            return
        if not self.can_destroy():
            raise InvalidUsageError("a group cannot be destroyed in arena() or in a graph capture")
        if self._signal_poller.is_in_handler():
            raise InvalidUsageError("a signal handler cannot destroy a group during a call on it")
        handle, self.handle = self.handle, None
        del _endpoints_by_name[self.name]
        try:
            self.check_result(library.ferryGroupDestroy(handle))
            self._raise_index_error()
        finally:
            self.in_flight.clear()
            if self.arena:
                self.arena.close()
                self.arena = None

    def destroy_if_unreachable(self) -> None:
        """For an owner that is gone. Graphs, compiled code and split calls may still use it."""
        if not (
            self.is_used_by_name
            or self.in_flight
            or (self._is_owned() and library.ferryTorchWasCaptured(self.handle))
        ):
            self.destroy_implicitly()

    def destroy_implicitly(self) -> None:
        """For finalisers, which cannot raise. A group that is in use is destroyed at exit."""
        if self._is_owned() and self.can_destroy() and not self._signal_poller.is_in_handler():
            try:
                self.destroy()
            except FerryError as error:
                report_uncollected_error(error)


@atexit.register
def _destroy_all() -> None:
    """Peers may still need what this rank has sent, and uncollected errors must be reported."""
    for endpoint in reversed(list(_endpoints_by_name.values())):
        endpoint.destroy_implicitly()
    set_exit_status()
