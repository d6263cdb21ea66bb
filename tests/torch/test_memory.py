"""A group's memory returns when it is suspended, destroyed or dropped."""

import gc
from pathlib import Path

import pytest
import torch
from process_pool import on_gpus, on_ranks
from reference import GlobalBatch, assert_equal

import ferry
from deep_ep import Buffer

MIB = 1 << 20


def get_used_bytes(rank):
    """Collective. On a GPU, the share of each rank of what all its processes use."""
    gc.collect()
    if not rank.on_gpu:
        lines = Path("/proc/self/maps").read_text().splitlines()
        ranges = [line.split()[0].split("-") for line in lines if "/memfd:ferry " in line]
        return sum(int(end, 16) - int(start, 16) for start, end in ranges)
    torch.cuda.synchronize()
    torch.cuda.empty_cache()
    rank.barrier()
    free_bytes, total_bytes = torch.cuda.mem_get_info()
    rank.barrier()
    return (total_bytes - free_bytes) // -(-rank.world_size // torch.cuda.device_count())


def run_layer(group, data, x=None):
    tokens, indices, weights = data.get_inputs()
    received = group.dispatch(
        tokens if x is None else x, indices, weights, experts=data.expert_count, capacity=4096
    )
    return group.combine(received.rows, received.route)


@on_ranks("2", "2x2")
def test_suspend_frees_memory(rank):
    data = GlobalBatch(rank)
    run_layer(rank.group, data)
    baseline_bytes = get_used_bytes(rank)
    with rank.create_group() as group:
        assert_equal(run_layer(group, data), data.compute_weighted_sum())
        assert get_used_bytes(rank) > baseline_bytes + 16 * MIB
        group.suspend()
        assert get_used_bytes(rank) < baseline_bytes + 16 * MIB
        with pytest.raises(ferry.InvalidUsageError, match="suspended"):
            run_layer(group, data)
        group.resume()
        assert_equal(run_layer(group, data), data.compute_weighted_sum())


@on_ranks("2")
def test_deep_ep_buffer_suspends(rank):
    data, baseline_bytes = GlobalBatch(rank, hidden=512), get_used_bytes(rank)
    buffer = Buffer(rank.gloo, low_latency_mode=True, explicitly_destroy=True)
    buffer.suspend()
    assert get_used_bytes(rank) < baseline_bytes + 16 * MIB
    buffer.resume()
    x, indices, weights = data.get_inputs()
    rows, _, handle, _, _ = buffer.low_latency_dispatch(
        x, indices, 64, data.expert_count, use_fp8=False
    )
    sums = buffer.low_latency_combine(rows, indices, weights, handle)[0]
    assert_equal(sums, data.compute_weighted_sum())
    buffer.destroy()


@on_ranks("2")
def test_dropped_group_lives_until_backward(rank):
    data = GlobalBatch(rank)
    x = data.get_inputs()[0].clone().requires_grad_()
    run_layer(rank.group, data, x).sum().backward()
    expected_grad, x.grad = x.grad, None
    baseline_bytes = get_used_bytes(rank)
    loss = run_layer(rank.create_group(), data, x).sum()
    assert get_used_bytes(rank) > baseline_bytes + 16 * MIB
    loss.backward()
    assert_equal(x.grad, expected_grad)
    del loss
    assert get_used_bytes(rank) < baseline_bytes + 16 * MIB


@on_gpus("2", "2x2")
def test_graph_survives_suspension_and_dropped_group(rank):
    group, data, graph = rank.create_group(), GlobalBatch(rank), torch.cuda.CUDAGraph()
    x, indices, weights = data.get_inputs()
    with torch.cuda.graph(graph):
        received = group.dispatch(x, indices, weights, experts=data.expert_count, capacity=4096)
        sums = group.combine(received.rows, received.route)
    group.suspend()
    group.resume()
    del group
    gc.collect()
    graph.replay()
    assert_equal(sums, data.compute_weighted_sum())


@on_gpus("2")
def test_destroyed_group_keeps_only_the_pages_of_tensors(rank):
    run_layer(rank.group, GlobalBatch(rank))
    baseline_bytes = get_used_bytes(rank)
    with rank.create_group(arena_bytes=1024 * MIB) as group, group.arena():
        tensor = torch.arange(1000, device=rank.device)
        assert group.in_arena(tensor)
    assert get_used_bytes(rank) < baseline_bytes + 16 * MIB
    assert tensor.tolist() == list(range(1000))
