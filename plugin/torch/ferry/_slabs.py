"""Predicts whether a tensor fits in the slabs of the arena that one stream has reserved.

PyTorch's caching allocator suballocates tensors from these slabs, but has no query for whether one
fits: a miss is either an out-of-memory event, or a segment that its pool never releases. So this
tracks the storages allocated there. A misprediction costs speed, never correctness.
"""

import weakref

import torch


class Slabs:
    def __init__(self) -> None:
        self._address_ranges: list[range] = []
        self._free_bytes = 0  # a lower bound on the largest gap, so that few calls search
        # Oldest first, each with the value of _free_bytes before its allocation.
        self._storages: list[tuple[weakref.ref[torch.UntypedStorage], int]] = []

    def add(self, start: int, byte_count: int) -> None:
        self._address_ranges.append(range(start, start + byte_count))
        self._free_bytes = max(self._free_bytes, byte_count)

    def track_storage(self, storage: torch.UntypedStorage) -> None:
        self._storages.append((weakref.ref(storage), self._free_bytes))
        self._free_bytes -= storage.nbytes()

    def can_fit(self, byte_count: int) -> bool:
        while self._storages and self._storages[-1][0]() is None:
            self._free_bytes = self._storages.pop()[1]
        if byte_count > self._free_bytes:
            self._free_bytes = self._find_largest_gap()
        return byte_count <= self._free_bytes

    def _find_largest_gap(self) -> int:
        self._storages = [entry for entry in self._storages if entry[0]() is not None]
        # A storage that was resized has moved or is empty, so read each current address.
        storages = (ref() for ref, _ in self._storages)
        blocks = sorted(
            (storage.data_ptr(), storage.nbytes()) for storage in storages if storage is not None
        )
        largest = 0
        for address_range in self._address_ranges:
            gap_start = address_range.start
            for start, byte_count in blocks:
                if start in address_range:
                    largest = max(largest, start - gap_start)
                    gap_start = start + byte_count
            largest = max(largest, address_range.stop - gap_start)
        return largest
