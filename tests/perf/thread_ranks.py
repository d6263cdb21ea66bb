"""Ranks as threads of one process, for the Python benchmarks."""

import statistics
import threading
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import torch

import ferry

TIMEOUT_SECONDS = 120


class ThreadRanks:
    def __init__(self, rank_count):
        self.rank_count, self.barrier = (
            rank_count,
            threading.Barrier(rank_count, timeout=TIMEOUT_SECONDS),
        )
        self._payloads = [b""] * rank_count

    def _allgather(self, rank, payload):
        self.barrier.wait()
        self._payloads[rank] = payload
        self.barrier.wait()
        return list(self._payloads)

    def get_peers(self, rank):
        return ferry.Peers(rank, self.rank_count, partial(self._allgather, rank))

    def run_on_all(self, function):
        """Returns `function(rank)` of every rank. Raises the exception that occurred first."""
        exceptions = []

        def run_rank(rank):
            try:
                return function(rank)
            except Exception as exception:
                exceptions.append(exception)
                self.barrier.abort()

        with ThreadPoolExecutor(self.rank_count) as threads:
            results = list(threads.map(run_rank, range(self.rank_count)))
        if exceptions:
            raise exceptions[0]
        return results


def measure_graph_microseconds(streams, step_count, call):
    """As in ferry-perf: one graph, with a chain of `call(rank, step)` for each rank."""
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, stream=streams[0]):
        for stream in streams[1:]:
            stream.wait_stream(streams[0])
        for rank, stream in enumerate(streams):
            with torch.cuda.stream(stream):
                for step in range(step_count):
                    call(rank, step)
        for stream in streams[1:]:
            streams[0].wait_stream(stream)
    samples = []
    for _ in range(8):
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        graph.replay()
        end.record()
        end.synchronize()
        samples.append(start.elapsed_time(end) * 1000 / step_count)
    return statistics.median(samples[1:])
