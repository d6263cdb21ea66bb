"""Makes a group's arena a source of memory for PyTorch's caching allocator.

Tensors there are then ordinary ones: they can be resized, recorded on streams and retained.
Eager calls have one pool. Each of PyTorch's graph pools gets another, so that graphs share arena
memory exactly where they share other memory. PyTorch lets only one thread at a time enter a pool,
and only once, so a pool that is in use falls back to a spare pool.
"""

import contextlib
import ctypes
import functools
import threading
from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch

from . import _abi
from ._library import LIBRARY_PATH, library, locking_library
from ._slabs import Slabs
from .errors import DESTROYED_MESSAGE, InvalidUsageError

# Earlier versions are not known to let a pool be entered inside a graph capture.
SUPPORTS_MEM_POOL = tuple(map(int, torch.__version__.split(".")[:2])) >= (2, 11)

MIB = 1 << 20
# Constants of PyTorch's caching allocator.
SMALL_BYTES = MIB  # tensors up to this size use separate segments; also the maximum block padding
SEGMENT_BYTES = 2 * MIB
MIN_EXACT_SEGMENT_BYTES = 10 * MIB  # smaller requests get a 20 MiB segment

RESERVED_BYTES = 4 * SEGMENT_BYTES  # of the arena, for small tensors

T = TypeVar("T")
TensorsT = TypeVar("TensorsT", bound=Sequence[Any])


def compute_slab_demand(sizes: Sequence[int]) -> tuple[int, list[int]]:
    """The slab bytes that tensors of these sizes need, and the indices of those that use it."""
    large_indices = [index for index, byte_count in enumerate(sizes) if byte_count > SMALL_BYTES]
    return sum(sizes[index] + SMALL_BYTES for index in large_indices), large_indices


class _Pool:
    def __init__(self, allocator: torch.cuda.CUDAPluggableAllocator, device: int) -> None:
        self._memory = torch.cuda.MemPool(allocator.allocator())
        self.slabs_by_stream: defaultdict[int, Slabs] = defaultdict(Slabs)
        self.lock = threading.Lock()  # held while a thread uses the pool
        self.spare: _Pool | None = None
        self.pool_id = self._memory.id
        # The steps of torch.cuda.use_mem_pool, which take a fraction of its time.
        self.begin, self._end, self._release = (
            functools.partial(step, device, self._memory.id)
            for step in (
                torch._C._cuda_beginAllocateCurrentThreadToPool,
                torch._C._cuda_endAllocateToPool,
                torch._C._cuda_releasePool,
            )
        )
        # If a MemPool has the last reference to its pool, its destructor frees the memory, which
        # aborts PyTorch while any other pool is entered. So take a second reference.
        self.begin()
        self._end()

    def end(self) -> None:
        self._end()
        self._release()

    def run_in_pool(self, allocate_tensors: Callable[[], T]) -> T:
        self.begin()
        try:
            return allocate_tensors()
        finally:
            self.end()

    def close(self) -> None:
        """The next torch.cuda.empty_cache() frees the segments that hold no tensor."""
        del self._memory
        self._release()


def _call_function(function: Callable[[], T]) -> T:
    return function()


class _Scope(NamedTuple):
    """An `Arena.enter` that has not ended."""

    arena: "Arena"
    first_pool: _Pool
    pool: _Pool  # first_pool or one of its spares


class _ThreadState(threading.local):
    scope: _Scope | None = None  # the innermost active scope


_thread_state = _ThreadState()


class Arena:
    # Pools reference the allocator, and live until their last tensor is freed.
    _allocator: ClassVar[torch.cuda.CUDAPluggableAllocator | None] = None

    def __init__(
        self, handle: int, device: torch.device, get_free_bytes: Callable[[], int]
    ) -> None:
        self._handle: int | None = handle
        self._device, self._ordinal = device, device.index
        self._get_free_bytes = get_free_bytes
        self._get_current_stream = torch._C._cuda_getCurrentRawStream
        self._set_allocator_group = library.ferryTorchSetAllocatorGroup
        self._pools: list[_Pool] = []
        self._eager_pool = self._create_pool()
        self._pools_by_graph_pool: dict[tuple[int, int], _Pool] = {}
        self._pools_by_capture: dict[int, _Pool] = {}

    def _create_pool(self) -> _Pool:
        Arena._allocator = Arena._allocator or torch.cuda.CUDAPluggableAllocator(
            str(LIBRARY_PATH), "ferryTorchAlloc", "ferryTorchFree"
        )
        pool = _Pool(Arena._allocator, self._ordinal)
        self._pools.append(pool)
        return pool

    def _get_pool(self, stream: int) -> _Pool:
        if self._handle is None:
            raise InvalidUsageError(DESTROYED_MESSAGE)
        capture_id = self._set_allocator_group(self._handle, stream)
        if not capture_id:
            return self._eager_pool
        if capture_id not in self._pools_by_capture:
            self._pools_by_capture[capture_id] = self._get_pool_for_new_capture()
        return self._pools_by_capture[capture_id]

    def _get_pool_for_new_capture(self) -> _Pool:
        # PyTorch does not expose a capture's pool, so look up the segment of a probe tensor.
        probe = torch.empty(1, device=self._device)
        segments = torch.cuda.memory_snapshot(include_traces=False)
        graph_pool = next(
            segment["segment_pool_id"]
            for segment in segments
            if 0 <= probe.data_ptr() - segment["address"] < segment["total_size"]
        )
        pools = self._pools_by_graph_pool
        if graph_pool not in pools:
            # A graph pool loses its last segment only after its graphs are destroyed.
            released = pools.keys() - {segment["segment_pool_id"] for segment in segments}
            pools[graph_pool] = pools.pop(released.pop()) if released else self._create_pool()
        return pools[graph_pool]

    def _acquire_pool(self, pool: _Pool) -> _Pool:
        """Locks and returns `pool`, or its first spare that is not in use."""
        while not pool.lock.acquire(False):
            pool.spare = pool.spare or self._create_pool()
            pool = pool.spare
        return pool

    def _restore_allocator_group(self) -> None:
        """Makes new segments come from this arena again, after a call on another group."""
        self._set_allocator_group(self._handle, self._get_current_stream(self._ordinal))

    def _add_slab(self, run_in_pool: Callable[..., Any], slabs: Slabs, byte_count: int) -> bool:
        # Twice the request, so that batches of changing sizes share a few slabs.
        preferred_bytes = max(2 * byte_count, 2 * MIN_EXACT_SEGMENT_BYTES)
        available_bytes = self._get_free_bytes() - RESERVED_BYTES
        slab_bytes = min(preferred_bytes, available_bytes) // SEGMENT_BYTES * SEGMENT_BYTES
        if slab_bytes < max(byte_count, MIN_EXACT_SEGMENT_BYTES):
            return False
        slab = run_in_pool(lambda: torch.empty(slab_bytes, dtype=torch.uint8, device=self._device))
        slabs.add(slab.data_ptr(), slab_bytes)
        return True

    def allocate(
        self, byte_count: int, large_indices: list[int], allocate_tensors: Callable[[], TensorsT]
    ) -> TensorsT:
        """Runs `allocate_tensors` in the arena, if they fit; see `compute_slab_demand`."""
        stream = self._get_current_stream(self._ordinal)
        pool, scope = self._get_pool(stream), _thread_state.scope
        is_entered = scope is not None and scope.first_pool is pool
        pool = scope.pool if scope and is_entered else self._acquire_pool(pool)
        run_in_pool = _call_function if is_entered else pool.run_in_pool
        try:
            if not large_indices:
                return run_in_pool(allocate_tensors)
            slabs = pool.slabs_by_stream[stream]
            if slabs.can_fit(byte_count) or self._add_slab(run_in_pool, slabs, byte_count):
                tensors = run_in_pool(allocate_tensors)
                for index in large_indices:
                    slabs.track_storage(tensors[index].untyped_storage())
                return tensors
        finally:
            if not is_entered:
                pool.lock.release()
                if scope:
                    scope.arena._restore_allocator_group()
        return allocate_tensors()

    @contextlib.contextmanager
    def enter(self) -> Iterator[None]:
        first_pool = self._get_pool(self._get_current_stream(self._ordinal))
        outer_scope = _thread_state.scope
        if outer_scope and outer_scope.first_pool is first_pool:
            yield
            return
        pool = self._acquire_pool(first_pool)
        pool.begin()
        _thread_state.scope = _Scope(self, first_pool, pool)
        try:
            yield
        finally:
            _thread_state.scope = outer_scope
            pool.end()
            pool.lock.release()
            if outer_scope:
                outer_scope.arena._restore_allocator_group()

    def is_in_use(self) -> bool:
        return any(pool.lock.locked() for pool in self._pools)

    def contains(self, tensor: torch.Tensor) -> bool:
        return bool(library.ferryTorchIsInArena(self._handle, tensor.data_ptr(), tensor.nbytes))

    def _find_live_ranges(self, pool_ids: set[tuple[int, int]]) -> list[tuple[int, int]]:
        """Addresses and sizes. A graph also uses blocks that PyTorch considers free."""
        ranges = []
        for segment in torch.cuda.memory_snapshot(include_traces=False):
            address = segment["address"]
            for block in segment["blocks"] if segment["segment_pool_id"] in pool_ids else ():
                if block["state"] != "inactive" or self._pools_by_capture:
                    ranges.append((address, block["size"]))
                address += block["size"]
        return sorted(ranges)

    def close(self) -> None:
        """Releases the pools. Their tensors stay valid, and only their pages stay allocated."""
        self._handle = None
        pool_ids = {pool.pool_id for pool in self._pools}
        while self._pools:
            self._pools.pop().close()
        with contextlib.suppress(RuntimeError):  # the CUDA context may have failed
            torch.cuda.empty_cache()
            if ranges := self._find_live_ranges(pool_ids):
                # After a failure, which the library logs, the whole arena stays allocated.
                locking_library.ferryTorchTrimArena(
                    self._ordinal,
                    (_abi.TorchRange * len(ranges))(*(_abi.TorchRange(*item) for item in ranges)),
                    ctypes.c_size_t(len(ranges)),
                )
