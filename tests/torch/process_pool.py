"""Runs a test on every rank of a pool of processes.

A test under `@on_ranks` takes a `Rank`. Pools are reused between tests, since starting one takes
seconds. Topologies are "RANKS", or "NODESxRANKS" with the nodes joined by loopback TCP.
"""

import datetime
import functools
import importlib
import inspect
import multiprocessing
import os
import tempfile
import time
import traceback
from multiprocessing.connection import wait

import pytest
import torch
import torch.distributed as dist

import ferry

WAIT_TIMEOUT_SECONDS = 60
TEST_TIMEOUT_SECONDS = 240
SPLIT_LIMITS = ferry.SplitLimits(tokens=128, topk=8, row_bytes=4096, depth=3)
LOOPBACK_ENVIRONMENT = {
    "NCCL_SOCKET_IFNAME": "lo",
    "GLOO_SOCKET_IFNAME": "lo",
    "NCCL_IB_DISABLE": "1",
}


class Rank:
    def __init__(self, device_type, node_count):
        self.index = dist.get_rank()
        self.world_size = dist.get_world_size()
        self.node_count = node_count
        self.on_gpu = device_type == "cuda"
        self.device = torch.device("cuda", torch.cuda.current_device()) if self.on_gpu else "cpu"
        self.gloo = dist.new_group(backend="gloo")

    def create_group(self, ranks=None, **options):
        return ferry.Group(ranks, **{"device": self.device, "arena_bytes": 128 << 20, **options})

    @functools.cached_property
    def group(self):
        """Shared by the tests that leave it usable."""
        return self.create_group(split=SPLIT_LIMITS)

    def barrier(self):
        dist.barrier(self.gloo)


def run_worker(pipe, device_type, index, node_count, world_size, store):
    os.environ.update(
        LOOPBACK_ENVIRONMENT,
        NCCL_HOSTID=f"rank{index}",  # NCCL rejects two ranks of one host on a GPU
        FERRY_NODE_ID=f"node{index * node_count // world_size}",
        FERRY_BACKEND="cuda" if device_type == "cuda" else "host",
        FERRY_TIMEOUT_MS=str(WAIT_TIMEOUT_SECONDS * 1000),
        TORCHINDUCTOR_COMPILE_THREADS="1",
        HF_HUB_OFFLINE="1",
    )
    torch.set_num_threads(1)
    device = None
    if device_type == "cuda":
        device = torch.device("cuda", index % torch.cuda.device_count())
        torch.cuda.set_device(device)
    dist.init_process_group(
        "nccl" if device else "gloo",
        store=dist.FileStore(store, world_size),
        rank=index,
        world_size=world_size,
        device_id=device,
        timeout=datetime.timedelta(seconds=WAIT_TIMEOUT_SECONDS),
    )
    rank = Rank(device_type, node_count)
    while True:
        module, name, arguments = pipe.recv()
        try:
            getattr(importlib.import_module(module), name).body(rank, **arguments)
            pipe.send(None)
        except BaseException:
            pipe.send(f"rank {index}: {traceback.format_exc()}")


class ProcessPool:
    def __init__(self, device_type, topology):
        node_count, _, local_rank_count = topology.rpartition("x")
        node_count = int(node_count or 1)
        context = multiprocessing.get_context("forkserver")
        context.set_forkserver_preload(["process_pool", "torch._dynamo"])
        self.store_directory = tempfile.TemporaryDirectory()
        store_path = f"{self.store_directory.name}/store"
        self.pipes, self.processes = [], []
        for index in range(world_size := node_count * int(local_rank_count)):
            parent_pipe, child_pipe = context.Pipe()
            arguments = child_pipe, device_type, index, node_count, world_size, store_path
            self.processes.append(context.Process(target=run_worker, args=arguments, daemon=True))
            self.processes[-1].start()
            child_pipe.close()
            self.pipes.append(parent_pipe)

    def run_test(self, *job):
        """Returns the first failure, if any."""
        for pipe in self.pipes:
            pipe.send(job)
        pending_pipes, deadline = list(self.pipes), time.monotonic() + TEST_TIMEOUT_SECONDS
        while pending_pipes:
            ready = wait(pending_pipes, deadline - time.monotonic())
            if not ready:
                return f"ranks {[self.pipes.index(pipe) for pipe in pending_pipes]} hang"
            for pipe in ready:
                pending_pipes.remove(pipe)
                try:
                    if failure := pipe.recv():
                        return failure
                except (EOFError, ConnectionError):
                    return f"rank {self.pipes.index(pipe)} died"
        return None

    def terminate(self):
        for process in self.processes:
            process.kill()
            process.join()
        self.store_directory.cleanup()


process_pools = {}


def on_ranks(*topologies, devices=("cpu", "cuda")):
    def decorate(body):
        def test(device_type, topology, **arguments):
            if device_type == "cuda" and not torch.cuda.is_available():
                pytest.skip("needs a GPU")
            key = device_type, topology
            process_pools[key] = process_pools.get(key) or ProcessPool(*key)
            if failure := process_pools[key].run_test(body.__module__, body.__name__, arguments):
                process_pools.pop(key).terminate()  # its ranks may be in different calls
                pytest.fail(failure, pytrace=False)

        names = ["device_type", "topology", *list(inspect.signature(body).parameters)[1:]]
        kind = inspect.Parameter.POSITIONAL_OR_KEYWORD
        test.__signature__ = inspect.Signature([inspect.Parameter(name, kind) for name in names])
        test.body = body
        configurations = [(device, topology) for device in devices for topology in topologies]
        return pytest.mark.parametrize(("device_type", "topology"), configurations)(test)

    return decorate


def on_gpus(*topologies):
    return on_ranks(*topologies, devices=("cuda",))
