"""The group of DeepEP V1's low-latency calls: its split slots, and its rank mask."""

import struct

import torch
import torch.distributed as dist
from torch import Tensor

from .._bootstrap import Peers, get_peers
from .._config import SplitLimits, create_config
from .._dispatch import DispatchPlan
from .._endpoint import Endpoint
from .._integers import SIZE_MAX, check_range
from ..errors import FerryError, InvalidUsageError, UnsupportedError
from ._base import BufferBase, compute_arena_bytes

# num_rdma_bytes holds a row for each token and expert. Split slots get the bytes of one expert,
# assuming this many experts.
_REFERENCE_EXPERT_COUNT = 256
_SLOT_ROW_BYTES, _SLOT_TOPK = 1024, 8
_MIN_SLOT_TOKENS, _MAX_SLOT_TOKENS = 1024, 16 * 1024

_ARGUMENT_NAMES = {"maxTokens": "num_max_dispatch_tokens_per_rank"}


def _compute_split_limits(num_rdma_bytes: int) -> SplitLimits:
    """The library accepts a split call of any shape that fits the bytes of these limits."""
    token_count = -(-(num_rdma_bytes // _REFERENCE_EXPERT_COUNT) // _SLOT_ROW_BYTES)
    token_count = min(max(token_count, _MIN_SLOT_TOKENS), _MAX_SLOT_TOKENS)
    return SplitLimits(token_count, _SLOT_TOPK, _SLOT_ROW_BYTES)


def _check_matching_arguments(peers: Peers, low_latency_mode: bool, num_rdma_bytes: int) -> None:
    """Otherwise some ranks would wait for a second group that the others never create."""
    payloads = peers.allgather(struct.pack("?Q", low_latency_mode, num_rdma_bytes))
    (first_mode, first_bytes), *others = (struct.unpack("?Q", payload) for payload in payloads)
    for rank, (mode, byte_count) in enumerate(others, 1):
        if mode != first_mode:
            mismatch = f"low_latency_mode: {first_mode} and {mode}"
        elif mode and _compute_split_limits(byte_count) != _compute_split_limits(first_bytes):
            mismatch = f"num_rdma_bytes: {first_bytes} and {byte_count}"
        else:
            continue
        raise InvalidUsageError(f"ranks 0 and {rank} disagree on {mismatch}")


class LowLatencyGroups(BufferBase):
    """Low-latency calls have a group of their own, which the constructor creates."""

    def __init__(
        self,
        ranks: dist.ProcessGroup | Peers,
        num_nvl_bytes: int,
        num_rdma_bytes: int,
        low_latency_mode: bool,
        explicitly_destroy: bool,
        fault_tolerant: bool,
        enable_shrink: bool,
    ) -> None:
        check_range("num_nvl_bytes", num_nvl_bytes, 0, SIZE_MAX)
        check_range("num_rdma_bytes", num_rdma_bytes, 0, SIZE_MAX)
        super().__init__(ranks, num_nvl_bytes, explicitly_destroy, fault_tolerant or enable_shrink)
        self.num_nvl_bytes, self.num_rdma_bytes = num_nvl_bytes, num_rdma_bytes
        self.low_latency_mode, self.enable_shrink = low_latency_mode, enable_shrink
        self._plans: dict[tuple[object, ...], DispatchPlan] = {}
        try:
            _check_matching_arguments(get_peers(ranks), low_latency_mode, num_rdma_bytes)
            if low_latency_mode:
                self._add_low_latency_endpoint()
        except FerryError:
            self._endpoint.destroy_implicitly()
            raise

    @staticmethod
    def get_low_latency_rdma_size_hint(
        num_max_dispatch_tokens_per_rank: int, hidden: int, num_ranks: int, num_experts: int
    ) -> int:
        """An arena for one BF16 output, and split slots for this shape at top-8."""
        expert_count = max(num_experts, _REFERENCE_EXPERT_COUNT)
        return compute_arena_bytes(num_max_dispatch_tokens_per_rank * expert_count, 2 * hidden)

    def _add_low_latency_endpoint(self) -> None:
        config = create_config(
            device=self._endpoint.device,
            arena_bytes=self.num_rdma_bytes,
            split=_compute_split_limits(self.num_rdma_bytes),
            fault_tolerant=self._endpoint.config.faultTolerant,
            elastic="automatic" if self.enable_shrink else None,
        )
        ranks = self._endpoint.get_shrink_args(())
        self._endpoints.append(Endpoint(ranks, config, self._endpoint.device, _ARGUMENT_NAMES))

    def _get_low_latency_endpoint(self) -> Endpoint:
        if not self.low_latency_mode:
            raise InvalidUsageError("low-latency calls need a Buffer with low_latency_mode=True")
        return self._endpoints[-1]

    def _get_elastic_endpoint(self) -> Endpoint:
        if not self.enable_shrink:
            raise InvalidUsageError("the mask calls need a Buffer with enable_shrink=True")
        return self._get_low_latency_endpoint()

    def low_latency_query_mask_buffer(self, mask_status: Tensor) -> None:
        self._get_elastic_endpoint().copy_mask("mask_status", mask_status)

    def low_latency_update_mask_buffer(self, rank_to_mask: int, mask: bool = False) -> None:
        """Takes effect at the next low-latency call or replay; all ranks must agree by then."""
        endpoint = self._get_elastic_endpoint()
        endpoint.check_rank("rank_to_mask", rank_to_mask)
        masked = set(endpoint.get_masked_ranks())
        if bool(mask) != (rank_to_mask in masked):
            endpoint.set_mask(masked ^ {rank_to_mask})

    def low_latency_clean_mask_buffer(self) -> None:
        """Call on every rank that still runs: the next call or replay connects all of those."""
        self._get_elastic_endpoint().set_mask(())

    def get_local_buffer_tensor(
        self,
        dtype: torch.dtype,
        size: torch.Size | None = None,
        offset: int = 0,
        use_rdma_buffer: bool = False,
    ) -> Tensor:
        """An empty tensor: recovery code zeroes the result, and Ferry has no state to clear."""
        if size is not None or offset:
            raise UnsupportedError(
                f"size is {size} and offset is {offset}, but Ferry has no raw buffer to expose"
            )
        return torch.empty(0, dtype=dtype, device=self._endpoint.device)

    def find_failed_ranks(self) -> list[int]:
        """Not in DeepEP. The ranks to mask, as `ferry.Group.find_failed` returns them."""
        return self._endpoints[-1].find_failed()
