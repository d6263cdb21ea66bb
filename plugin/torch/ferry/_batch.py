"""The state of a split call between its send launch and its finish launch."""

import contextlib
import ctypes
from collections.abc import Callable, Sequence

import torch
from torch import Tensor

from . import _abi
from ._endpoint import Endpoint
from ._profiling import call_finish
from .errors import ERROR_TYPES, CapacityError, InvalidUsageError


class Batch:
    """Pass one as `split` to make a call only send. Its results are valid after `finish`."""

    def __init__(self) -> None:
        self._endpoint: Endpoint | None = None
        self._batch_id = 0

    def finish(self) -> None:
        """Finishes the call on the current stream, after finishing every earlier batch."""
        endpoint = self._endpoint
        if endpoint is None:
            return
        stream = endpoint.get_stream()
        result = call_finish(endpoint.handle, self._batch_id, None, stream)
        # A rejected call leaves the batch in flight, and its tensors in use.
        if ERROR_TYPES.get(result) is not InvalidUsageError:
            self._release(endpoint, stream)
        endpoint.check_result(result)

    def _release(self, endpoint: Endpoint, stream: int) -> None:
        self._endpoint = None
        for batch_id in [batch_id for batch_id in endpoint.in_flight if batch_id <= self._batch_id]:
            sending_stream, tensors = endpoint.in_flight.pop(batch_id)
            if sending_stream != stream:
                for tensor in tensors:
                    if tensor is not None:
                        tensor.record_stream(torch.cuda.current_stream())

    def _send(
        self,
        endpoint: Endpoint,
        c_function: Callable[..., int],
        route: _abi.Route,
        args: _abi.DispatchArgs | _abi.CombineArgs,
        tensors: Sequence[Tensor | None],
    ) -> None:
        """`tensors` are the outputs and the table, which the finish launch uses."""
        if self._endpoint and self._batch_id in self._endpoint.in_flight:
            raise InvalidUsageError("split is a batch that is still in flight; finish it first")
        batch_id, stream = ctypes.c_uint64(), endpoint.get_stream()
        args.split = ctypes.addressof(batch_id)
        result = c_function(endpoint.handle, route, args, stream)
        if batch_id.value:
            self._endpoint, self._batch_id = endpoint, batch_id.value
            endpoint.in_flight[batch_id.value] = stream, tensors
        if result:
            try:
                endpoint.check_result(result)
            except CapacityError:
                # Every rank has sent and raises here, so no caller is left to finish the batch.
                with contextlib.suppress(CapacityError):
                    self.finish()
                raise
