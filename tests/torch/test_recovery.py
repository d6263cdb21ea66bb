"""Recovery from a failed rank, natively and through DeepEP's mask calls."""

import os
from unittest import mock

import pytest
import torch
from process_pool import on_gpus, on_ranks
from reference import GlobalBatch, assert_equal

import ferry
from deep_ep import Buffer

FAILED_RANK = 1


def compute_sum_without_failed_rank(rank, **sizes):
    data = GlobalBatch(rank, **sizes)
    data.indices[data.indices // data.experts_per_rank == FAILED_RANK] = -1
    return data.compute_weighted_sum()


@on_ranks("4", "2x2")
def test_reset_recovers_from_rank_exit(rank):
    group, data = rank.create_group(timeout=1), GlobalBatch(rank)
    x, indices, weights = data.get_inputs()
    old_received = group.dispatch(x, indices, weights, experts=data.expert_count)
    rows_copy = old_received.rows.clone()
    group.synchronize()
    rank.barrier()
    if rank.index == FAILED_RANK:
        group.destroy()
        rank.barrier()
        return

    with pytest.raises((ferry.DeadlineError, ferry.RemoteError)):
        group.dispatch(x, indices, weights, experts=data.expert_count)
    assert group.find_failed() == [FAILED_RANK]
    with pytest.raises(ferry.InvalidArgumentError, match="there are 4 ranks"):
        group.reset([4])
    group.reset([FAILED_RANK])
    assert (group.link(FAILED_RANK), group.node_of(FAILED_RANK)) == ("masked", -1)
    assert_equal(old_received.rows, rows_copy)
    with pytest.raises(ferry.InvalidArgumentError, match="route"):
        group.combine(old_received.rows, old_received.route)

    received = group.dispatch(x, indices, weights.requires_grad_(), experts=data.expert_count)
    sums = group.combine(received.rows, received.route)
    assert_equal(sums, compute_sum_without_failed_rank(rank))
    sums.sum().backward()
    is_routed = (indices >= 0) & (indices // data.experts_per_rank != FAILED_RANK)
    assert_equal(weights.grad, x.float().sum(1, keepdim=True) * is_routed)
    group.destroy()
    rank.barrier()


def run_round_trip(buffer, data, max_tokens):
    x, indices, weights = data.get_inputs()
    rows, _, handle, _, hook = buffer.low_latency_dispatch(
        x, indices, max_tokens, data.expert_count, use_fp8=False, return_recv_hook=True
    )
    hook()
    return buffer.low_latency_combine(rows, indices, weights, handle)[0]


def query_mask(buffer, rank):
    status = torch.full((rank.world_size,), 7, dtype=torch.int32, device=rank.device)
    buffer.low_latency_query_mask_buffer(status)
    return status.tolist()


@on_ranks("4", "2x2")
def test_deep_ep_masks_and_unmasks(rank):
    buffer, data = create_shrinking_buffer(rank), GlobalBatch(rank, hidden=512)
    assert_equal(run_round_trip(buffer, data, 36), data.compute_weighted_sum())
    assert query_mask(buffer, rank) == [0, 0, 0, 0]
    rank.barrier()
    if rank.index != FAILED_RANK:
        assert buffer.find_failed_ranks() == [FAILED_RANK]
        buffer.low_latency_update_mask_buffer(FAILED_RANK, True)
        assert query_mask(buffer, rank) == [0, 1, 0, 0]
        for max_tokens in (36, 64):
            sums = run_round_trip(buffer, data, max_tokens)
            assert_equal(sums, compute_sum_without_failed_rank(rank, hidden=512))
    buffer.low_latency_clean_mask_buffer()
    rank.barrier()
    assert_equal(run_round_trip(buffer, data, 36), data.compute_weighted_sum())
    buffer.destroy()


def create_shrinking_buffer(rank):
    with mock.patch.dict(os.environ, FERRY_TIMEOUT_MS="1500"):
        return Buffer(rank.gloo, low_latency_mode=True, enable_shrink=True, explicitly_destroy=True)


def clean_buffers(buffer):
    """The calls of vLLM's recovery."""
    buffer.get_local_buffer_tensor(dtype=torch.int8, use_rdma_buffer=True).zero_()
    buffer.low_latency_clean_mask_buffer()


def check_automatic_masking(rank, buffer, run_step, has_exited):
    """The failed rank misses a step. The others then retry with it, or continue without it."""
    expected_sums = GlobalBatch(rank, hidden=512).compute_weighted_sum()
    assert_equal(run_step(), expected_sums)
    rank.barrier()
    if rank.index != FAILED_RANK:
        assert_equal(run_step(), compute_sum_without_failed_rank(rank, hidden=512))
        assert query_mask(buffer, rank) == [0, 1, 0, 0]
        with pytest.raises(ferry.MaskChangedError):
            buffer.synchronize()
        assert_equal(run_step(), compute_sum_without_failed_rank(rank, hidden=512))
    elif has_exited:
        buffer.destroy()
    rank.barrier()
    if not (has_exited and rank.index == FAILED_RANK):
        clean_buffers(buffer)
        assert query_mask(buffer, rank) == [0, 0, 0, 0]
        if has_exited:
            buffer.low_latency_update_mask_buffer(FAILED_RANK, True)
            expected_sums = compute_sum_without_failed_rank(rank, hidden=512)
        assert_equal(run_step(), expected_sums)
        assert query_mask(buffer, rank) == [0, has_exited, 0, 0]
    rank.barrier()
    buffer.destroy()


@pytest.mark.parametrize("has_exited", [False, True])
@on_ranks("2x2")
def test_deep_ep_masks_automatically(rank, has_exited):
    buffer, data = create_shrinking_buffer(rank), GlobalBatch(rank, hidden=512)
    check_automatic_masking(rank, buffer, lambda: run_round_trip(buffer, data, 36), has_exited)


@pytest.mark.parametrize("missed_call", ["combine", "combine_with_hook", "clean"])
@on_ranks("2x2")
def test_deep_ep_call_masks_exited_rank(rank, missed_call):
    buffer, data = create_shrinking_buffer(rank), GlobalBatch(rank, hidden=512)
    x, indices, weights = data.get_inputs()
    rows, _, handle, _, _ = buffer.low_latency_dispatch(
        x, indices, 36, data.expert_count, use_fp8=False
    )
    buffer.synchronize()
    rank.barrier()
    if rank.index != FAILED_RANK:
        if missed_call == "clean":
            buffer.clean_low_latency_buffer(36, 512, data.expert_count)
            assert query_mask(buffer, rank) == [0, 1, 0, 0]
        sums, _, hook = buffer.low_latency_combine(
            rows, indices, weights, handle, return_recv_hook=missed_call == "combine_with_hook"
        )
        if hook:
            hook()
        assert_equal(sums, compute_sum_without_failed_rank(rank, hidden=512))
        assert query_mask(buffer, rank) == [0, 1, 0, 0]
    buffer.destroy()
    rank.barrier()


@pytest.mark.parametrize("has_exited", [False, True])
@on_gpus("4", "2x2")
def test_deep_ep_graph_masks_automatically(rank, has_exited):
    buffer, data = create_shrinking_buffer(rank), GlobalBatch(rank, hidden=512)
    inputs, graph = data.get_inputs(), torch.cuda.CUDAGraph()
    with mock.patch.object(data, "get_inputs", return_value=inputs), torch.cuda.graph(graph):
        sums = run_round_trip(buffer, data, 36)

    def replay_graph():
        graph.replay()
        return sums

    check_automatic_masking(rank, buffer, replay_graph, has_exited)


@on_ranks("4")
def test_mask_calls_need_elasticity(rank):
    buffer = Buffer(rank.gloo, low_latency_mode=True, explicitly_destroy=True)
    with pytest.raises(ferry.InvalidUsageError, match="enable_shrink"):
        buffer.low_latency_clean_mask_buffer()
    buffer.destroy()
    with pytest.raises(ferry.InvalidUsageError, match="elasticity"):
        rank.group.set_mask()
    with pytest.raises(ferry.InvalidArgumentError, match="elastic is True"):
        rank.create_group(elastic=True)


def run_native_layer(group, data):
    received = group.dispatch(*data.get_inputs(), experts=data.expert_count)
    return group.combine(received.rows, received.route)


@on_ranks("4", "2x2")
def test_set_mask_changes_the_group_in_place(rank):
    with rank.create_group(elastic="manual") as group:
        data, mask = GlobalBatch(rank), torch.empty(4, dtype=torch.int32, device=rank.device)
        if rank.index != FAILED_RANK:
            group.set_mask([FAILED_RANK])
            assert_equal(run_native_layer(group, data), compute_sum_without_failed_rank(rank))
            group.copy_mask(mask)
            assert mask.tolist() == [0, 1, 0, 0]
            assert (group.get_masked_ranks(), group.link(FAILED_RANK)) == ([1], "masked")
        rank.barrier()
        group.set_mask()
        assert_equal(run_native_layer(group, data), data.compute_weighted_sum())
        rank.barrier()


@on_ranks("4", "2x2")
def test_new_group_joins_through_an_id(rank):
    group, data = rank.create_group(elastic="automatic"), GlobalBatch(rank)
    group_ids = [group.get_id()]
    torch.distributed.broadcast_object_list(group_ids, 2, rank.gloo)
    if rank.index == FAILED_RANK:
        group.destroy()
        with pytest.raises(ferry.InvalidArgumentError, match="get_id"):
            ferry.Group.join(b"too short", FAILED_RANK)
        group = ferry.Group.join(group_ids[0], FAILED_RANK, device=rank.device)
    else:
        group.admit([FAILED_RANK])
    assert (group.rank, group.ranks, group.get_masked_ranks()) == (rank.index, 4, [])
    assert_equal(run_native_layer(group, data), data.compute_weighted_sum())
    rank.barrier()
    group.destroy()
