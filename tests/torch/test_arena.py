"""The allocation and lifetime of outputs in the arena, eagerly and in CUDA graphs."""

import contextlib
import ctypes
from concurrent.futures import ThreadPoolExecutor

import pytest
import torch
from process_pool import on_gpus
from reference import GlobalBatch, assert_equal

import deep_ep
import ferry
from ferry._arena import SUPPORTS_MEM_POOL
from ferry._slabs import Slabs

MIB = 1 << 20
needs_pools = pytest.mark.skipif(not SUPPORTS_MEM_POOL, reason="needs PyTorch 2.11")


def test_slabs_track_allocated_and_freed_storages():
    memory, slabs = bytearray(1000), Slabs()

    def allocate_tensor(start, size):
        tensor = torch.frombuffer(memory, dtype=torch.uint8, offset=start, count=size)
        slabs.track_storage(tensor.untyped_storage())
        return tensor

    def find_largest_gap():
        return next(size for size in range(1000, -1, -1) if slabs.can_fit(size))

    start = torch.frombuffer(memory, dtype=torch.uint8).data_ptr()
    slabs.add(start, 600)
    slabs.add(start + 600, 400)
    assert find_largest_gap() == 600
    first = allocate_tensor(0, 200)
    second = allocate_tensor(300, 250)
    third = allocate_tensor(650, 300)
    assert find_largest_gap() == 100
    view = second[5:]
    del first, second
    assert find_largest_gap() == 300
    del view, third
    assert find_largest_gap() == 600


class Workload:
    """Batches whose received rows take `size_mib` MiB."""

    def __init__(self, rank, group, seed=0, size_mib=8):
        self.group, self.data = group, GlobalBatch(rank, hidden=2048, seed=seed)
        self.inputs, self.capacity = self.data.get_inputs(), size_mib * 256

    def dispatch(self, **options):
        options = {"experts": self.data.expert_count, "capacity": self.capacity, **options}
        return self.group.dispatch(*self.inputs, **options)

    def run_round_trip(self):
        received = self.dispatch()
        return self.group.combine(received.rows, received.route)

    def check_combine(self, received):
        assert_equal(
            self.group.combine(received.rows, received.route), self.data.compute_weighted_sum()
        )

    def regenerate_inputs(self, seed):
        self.data = GlobalBatch(self.data.rank, hidden=2048, seed=seed)
        for static, new_values in zip(self.inputs, self.data.get_inputs(), strict=True):
            static.copy_(new_values)


@needs_pools
@on_gpus("2")
def test_full_arena_falls_back_and_recovers(rank):
    with rank.create_group(arena_bytes=64 * MIB) as group:
        workload, oom_count = Workload(rank, group), torch.cuda.memory_stats()["num_ooms"]
        results = [workload.dispatch() for _ in range(10)]
        is_in_arena = [group.in_arena(received.rows) for received in results]
        assert all(is_in_arena[:4])
        assert not is_in_arena[-1]
        for received in results:
            workload.check_combine(received)
        results[0].rows.untyped_storage().resize_(0)
        results[1].rows.untyped_storage().resize_(0)
        assert group.in_arena(workload.dispatch().rows)
        assert torch.cuda.memory_stats()["num_ooms"] == oom_count


@needs_pools
@on_gpus("2")
def test_growing_batches_stay_in_the_arena(rank):
    with rank.create_group(arena_bytes=256 * MIB) as group:
        for size_mib in (1, 2, 7, 12, 19, 25, 31, 44, 52, 60, 3):
            received = Workload(rank, group, size_mib=size_mib).dispatch(layout="rank")
            outputs = received.rows, received.indices, received.weights
            assert all(map(group.in_arena, outputs)), size_mib
            del received, outputs


@needs_pools
@on_gpus("2")
def test_context_allocates_a_matmul_output_in_the_arena(rank):
    with rank.create_group(arena_bytes=64 * MIB) as group:
        workload = Workload(rank, group)
        received = workload.dispatch()
        identity = torch.eye(2048, device="cuda", dtype=torch.bfloat16)
        assert not group.in_arena(received.rows @ identity)
        with group.arena():
            rows = received.rows @ identity
            too_large = torch.ones(100 * MIB, device="cuda", dtype=torch.uint8)
            with pytest.raises(ferry.InvalidUsageError, match="cannot be destroyed in arena"):
                group.destroy()
        assert group.in_arena(rows)
        assert not group.in_arena(too_large)
        assert too_large.all()
        received.rows = rows
        workload.check_combine(received)


@needs_pools
@on_gpus("2")
def test_calls_inside_nested_contexts(rank):
    with rank.create_group() as group, rank.create_group() as other:
        workload = Workload(rank, group)
        with group.arena(), group.arena():
            received = workload.dispatch()
            other_rows = Workload(rank, other).dispatch().rows
            after_other_group = torch.empty(30 * MIB, dtype=torch.uint8, device="cuda")
            with other.arena():
                inside_other_arena = workload.dispatch()
            workload.check_combine(received)
        workload.check_combine(inside_other_arena)
        assert all(map(group.in_arena, (received.rows, after_other_group, inside_other_arena.rows)))
        assert other.in_arena(other_rows)


@needs_pools
@on_gpus("2")
def test_other_threads_run_while_the_context_is_entered(rank):
    with rank.create_group() as group, ThreadPoolExecutor(1) as thread:
        workload = Workload(rank, group)
        x = workload.inputs[0].requires_grad_()
        output = workload.run_round_trip()

        def dispatch_in_context():
            with torch.cuda.device(rank.device), group.arena():
                return workload.dispatch()

        with group.arena():
            output.backward(x.detach())  # runs on autograd's thread
            received = thread.submit(dispatch_in_context).result()
        assert_equal(x.grad, workload.data.compute_weighted_sum())
        assert group.in_arena(received.rows)
        workload.check_combine(received)


def is_mapped(address, empties_cache=True):
    if empties_cache:
        torch.cuda.empty_cache()
    driver = ctypes.CDLL("libcuda.so.1")
    base, size = (ctypes.byref(ctypes.c_uint64()) for _ in range(2))
    return not driver.cuMemGetAddressRange_v2(base, size, ctypes.c_uint64(address))


@needs_pools
@on_gpus("2")
def test_destroy_frees_the_arena(rank):
    with rank.create_group() as group:
        address = Workload(rank, group).dispatch().rows.data_ptr()
    assert not is_mapped(address, empties_cache=False)


@needs_pools
@on_gpus("2")
def test_groups_are_destroyed_inside_another_pool(rank):
    shared_group = rank.group  # Created first, so that it cannot reuse the freed addresses.
    group, pool = rank.create_group(), torch.cuda.MemPool()
    address = Workload(rank, group).dispatch().rows.data_ptr()
    buffers = [deep_ep.Buffer(rank.gloo, 0, 64 * MIB, low_latency_mode=True) for _ in range(2)]
    for index in range(2):
        buffers[index].low_latency_dispatch(*GlobalBatch(rank).get_inputs()[:2], 36, 8)
    with torch.cuda.use_mem_pool(pool):
        group.destroy()
        buffers.pop()
    with shared_group.arena():
        buffers.pop()
    assert not is_mapped(address)


@needs_pools
@on_gpus("2")
def test_tensors_outlive_their_group(rank):
    with rank.create_group() as group:
        workload = Workload(rank, group)
        rows = workload.dispatch(layout="rank").rows
        assert group.in_arena(rows)
    address, tokens = rows.data_ptr(), workload.data.get_recv_tokens()
    assert is_mapped(address)
    assert_equal(rows[: len(tokens)], workload.data.x[tokens])
    del rows
    assert not is_mapped(address)


@contextlib.contextmanager
def capture_graph(pool=None):
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph, pool):
        yield graph


@needs_pools
@on_gpus("2")
def test_graph_memory_is_exclusive_to_its_pool(rank):
    with rank.create_group(arena_bytes=128 * MIB) as group:
        workload, stream = Workload(rank, group), torch.cuda.Stream()

        def capture_dispatch(pool=None):
            graph = torch.cuda.CUDAGraph()
            with torch.cuda.graph(graph, pool, stream):
                rows = workload.dispatch().rows
            assert group.in_arena(rows)
            return graph, rows.data_ptr()

        first, first_address = capture_dispatch()
        with torch.cuda.stream(stream):
            eager = [workload.dispatch().rows for _ in range(2)]
        second, second_address = capture_dispatch()
        assert len({first_address, second_address, *(rows.data_ptr() for rows in eager)}) == 4
        assert capture_dispatch(second.pool())[1] == second_address
        del first
        # Each of these would leak 20 MiB if destroyed graphs kept their memory.
        for _ in range(8):
            capture_dispatch()


@on_gpus("2", "2x2")
def test_graphs_replay_between_eager_calls(rank):
    group = rank.group
    small, large = Workload(rank, group, size_mib=1), Workload(rank, group, seed=9)
    with capture_graph() as unsplit_graph:
        unsplit_result = small.run_round_trip()
    with capture_graph() as split_graph:
        batch = ferry.Batch()
        received = small.dispatch(split=batch)
        batch.finish()
        split_result = group.combine(received.rows, received.route, split=batch)
        batch.finish()
        del received
    for seed in range(1, 5):
        small.regenerate_inputs(seed)
        eager_received = large.dispatch()
        canaries = [torch.full((size,), 7, device="cuda") for size in (100, 3000, 1 << 20)]
        for graph in (unsplit_graph, split_graph)[:: seed % 2 * 2 - 1]:
            graph.replay()
        large.check_combine(eager_received)
        assert_equal(unsplit_result, small.data.compute_weighted_sum())
        assert_equal(split_result, small.data.compute_weighted_sum())
        assert all((tensor == 7).all() for tensor in canaries)


@on_gpus("2")
def test_graph_captures_a_backward_pass(rank):
    workload = Workload(rank, rank.group)
    x, _, weights = workload.inputs
    with capture_graph() as graph:
        workload.inputs = x.detach().requires_grad_(), _, weights.detach().requires_grad_()
        y = workload.run_round_trip()
        grad_x, grad_weights = torch.autograd.grad(y, workload.inputs[::2], torch.ones_like(y))
    with torch.no_grad():
        workload.regenerate_inputs(5)
    graph.replay()
    data = workload.data
    assert_equal(
        grad_x, data.get_shard(data.get_used_weights().sum(1, True).expand(-1, 2048)).bfloat16()
    )
    assert_equal(grad_weights, data.get_shard(data.x.float().sum(1, True) * (data.indices >= 0)))


@on_gpus("2")
def test_graph_needs_a_capacity(rank):
    workload = Workload(rank, rank.group)
    with capture_graph():
        workload.inputs[0].add_(0)
        with pytest.raises(ferry.InvalidUsageError, match="fixed capacity"):
            workload.dispatch(capacity=None)
