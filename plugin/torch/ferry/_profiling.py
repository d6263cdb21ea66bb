"""The library's calls, as named ranges in PyTorch's profiler."""

from collections.abc import Callable

from torch._C._autograd import _profiler_enabled
from torch.profiler import record_function

from ._library import library


def _add_range(name: str, c_function: Callable[..., int]) -> Callable[..., int]:
    def call(*arguments: object) -> int:
        if not _profiler_enabled():
            return c_function(*arguments)
        with record_function(name):
            return c_function(*arguments)

    return call


call_count = _add_range("ferry.count", library.ferryCount)
call_select_experts = _add_range("ferry.select_experts", library.ferrySelectExperts)
call_dispatch = _add_range("ferry.dispatch", library.ferryDispatch)
call_combine = _add_range("ferry.combine", library.ferryCombine)
call_copy_to_replicas = _add_range("ferry.copy_to_replicas", library.ferryCopyToReplicas)
call_sum_replicas = _add_range("ferry.sum_replicas", library.ferrySumReplicas)
call_finish = _add_range("ferry.finish", library.ferryFinish)
call_barrier = _add_range("ferry.barrier", library.ferryBarrier)
