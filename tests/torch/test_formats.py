"""Dispatch's outputs: order, shapes, strides and types."""

import contextlib

import pytest
import torch
import torch.distributed as dist
from process_pool import SPLIT_LIMITS, on_ranks
from reference import GlobalBatch, assert_equal, assert_near, copy_to_odd_offset

import ferry

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, 0, -0.5, -1, -1.5, -2, -3, -4, -6])


def get_tokens_by_expert(data):
    return torch.cat(
        [data.get_expert_entries(expert)[0] for expert in range(data.experts_per_rank)]
    )


@on_ranks("4", "2x2")
def test_rows_by_rank(rank):
    data = GlobalBatch(rank)
    x, indices, weights = data.get_inputs()
    received = rank.group.dispatch(
        x, indices.int(), weights, experts=data.expert_count, layout="rank"
    )
    tokens, local = data.get_recv_tokens(), data.get_local_indices()
    assert_equal(received.rows, data.x[tokens])
    assert_equal(received.indices, local[tokens].int())
    assert_equal(received.weights, (data.weights * (local >= 0))[tokens])
    assert_equal(received.counts, data.src_ranks[tokens].bincount().int())
    assert received.offsets.tolist() == [0, *received.counts.cumsum(0).tolist()]
    assert received.scales is None


@on_ranks("2")
def test_inputs_need_not_be_contiguous(rank):
    data = GlobalBatch(rank)
    inputs = [tensor.T.contiguous().T for tensor in data.get_inputs()]
    received = rank.group.dispatch(*inputs, experts=data.expert_count)
    assert received.indices is None
    assert_equal(
        rank.group.combine(received.rows.T.contiguous().T, received.route),
        data.compute_weighted_sum(),
    )


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16], ids=str)
@on_ranks("2")
def test_views_at_any_offset(rank, dtype):
    group, data = rank.group, GlobalBatch(rank, dtype=dtype)
    x, indices, weights = map(copy_to_odd_offset, data.get_inputs())
    scales = (torch.arange(len(data.x) * 8).view(-1, 8) % 251).to(torch.uint8)
    received = group.dispatch(
        x.requires_grad_(),
        indices,
        weights,
        experts=8,
        scales=copy_to_odd_offset(data.get_shard(scales)),
    )
    assert_equal(received.scales, scales[get_tokens_by_expert(data)])
    bias = copy_to_odd_offset(torch.zeros_like(x))
    output = group.combine(copy_to_odd_offset(received.rows), received.route, bias=bias)
    assert_equal(output, data.compute_weighted_sum())
    output.backward(x.detach())
    assert_equal(x.grad, data.compute_weighted_sum())


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float64], ids=str)
@on_ranks("2")
def test_router_weights_of_other_types(rank, dtype):
    data = GlobalBatch(rank, hidden=64)
    x, indices, weights = data.get_inputs()
    weights = weights.to(dtype).requires_grad_()
    received = rank.group.dispatch(x, indices, weights, experts=8)
    assert received.weights.dtype == torch.float32
    output = rank.group.combine(received.rows, received.route)
    assert_equal(output, data.compute_weighted_sum())
    output.sum().backward()
    assert_equal(weights.grad, (x.float().sum(1, True) * (indices >= 0)).to(dtype))


def poison_free_memory(rank):
    """Makes it likely that uninitialised outputs hold NaN."""
    sizes = [1 << shift for shift in range(8, 20)] * 3
    for pool in (contextlib.nullcontext(), rank.group.arena()):
        with pool:
            tensors = [torch.full((size,), torch.nan, device=rank.device) for size in sizes]
        tensors.clear()


@pytest.mark.parametrize("strided", [False, True])
@on_ranks("2", "2x2")
def test_unused_rows_and_their_gradients_are_zero(rank, strided):
    group = rank.group
    for token_count in (60, 5):
        data = GlobalBatch(rank, [token_count] * rank.world_size)
        poison_free_memory(rank)
        received = group.dispatch(
            *data.get_inputs(), experts=data.expert_count, capacity=300, strided=strided
        )
        counts = received.counts[:, None] if strided else received.counts.sum()
        is_unused = torch.arange(300, device=rank.device) >= counts
        assert not received.rows[is_unused].any()
        assert not received.weights[is_unused].any()
        rows = received.rows.detach().requires_grad_()
        poison_free_memory(rank)
        group.combine(rows, received.route).sum().backward()
        assert not rows.grad[is_unused].any()


@pytest.mark.parametrize("capacity", [None, 100])
@on_ranks("2")
def test_unused_indices_name_no_expert_in_inference(rank, capacity):
    data = GlobalBatch(rank, [30, 3])
    poison_free_memory(rank)
    with torch.inference_mode():
        received = rank.group.dispatch(
            *data.get_inputs(), experts=8, layout="rank", strided=True, capacity=capacity
        )
    is_unused = torch.arange(received.rows.shape[1], device=rank.device) >= received.counts[:, None]
    assert is_unused.any()
    assert (received.indices[is_unused] == -1).all()
    assert not received.weights[is_unused].any()


@on_ranks("2", "2x2")
def test_split_inputs_are_reusable_before_finish(rank):
    group, data, batch = rank.group, GlobalBatch(rank), ferry.Batch()
    inputs = [tensor.clone() for tensor in data.get_inputs()]
    received = group.dispatch(*inputs, experts=data.expert_count, capacity=512, split=batch)
    for tensor in inputs:
        tensor.fill_(1)
    batch.finish()
    bias = torch.zeros_like(inputs[0])
    output = group.combine(received.rows, received.route, bias=bias, split=batch)
    received.rows.fill_(7)
    bias.fill_(7)
    batch.finish()
    assert_equal(output, data.compute_weighted_sum())


def dequantise(received, quantize, global_scale):
    rows, scales = received.rows.cpu(), received.scales.cpu().contiguous()
    if quantize == "nvfp4":
        values = E2M1[torch.stack([rows & 15, rows >> 4], -1).flatten(1).long()]
        scales, block_size = scales.view(torch.float8_e4m3fn).float() / global_scale, 16
    elif quantize in ("fp8_ue8m0", "mxfp8"):
        values, block_size = rows.float(), 32 if quantize == "mxfp8" else 128
        scales = 2.0 ** (scales.view(torch.uint8).float() - 127)
    else:
        values, block_size = rows.float(), 128
    return values * scales.repeat_interleave(block_size, 1)[:, : values.shape[1]]


@pytest.mark.parametrize("quantize", ["fp8", "fp8_pow2", "fp8_ue8m0", "mxfp8", "nvfp4"])
@on_ranks("2")
def test_quantisation(rank, quantize):
    data = GlobalBatch(rank, hidden=736)  # its last block and its last word of scales are partial
    data.x *= 1 + torch.arange(736) // 32 % 5
    x, indices, _ = data.get_inputs()
    options = {"global_scale": torch.tensor(4.0, device=rank.device)} if quantize == "nvfp4" else {}
    for column_major in (False, True):
        received = rank.group.dispatch(
            x,
            indices,
            experts=data.expert_count,
            quantize=quantize,
            column_major_scales=column_major,
            **options,
        )
        tolerance = 0.15 if quantize == "nvfp4" else 0.04
        assert_near(
            dequantise(received, quantize, 4), data.x[get_tokens_by_expert(data)], tolerance
        )
        pitch = -(-len(received.rows) // 4) * 4
        assert received.scales.stride() == (
            (1, pitch) if column_major else (received.scales.shape[1], 1)
        )


@pytest.mark.parametrize("dtype", [torch.float32, torch.uint8], ids=str)
@on_ranks("2")
def test_scales_are_sent_with_their_rows(rank, dtype):
    data = GlobalBatch(rank, dtype=torch.float8_e4m3fn)
    scales = (torch.arange(len(data.x) * 6).view(-1, 6) % 251).to(dtype)
    x, indices, _ = data.get_inputs()
    for local_scales in (data.get_shard(scales), data.get_shard(scales).T.contiguous().T):
        received = rank.group.dispatch(x, indices, experts=data.expert_count, scales=local_scales)
        assert_equal(received.rows.float(), data.x.float()[get_tokens_by_expert(data)])
        assert_equal(received.scales, scales[get_tokens_by_expert(data)])


@on_ranks("4", "2x2")
def test_split_batches_finish_in_any_order(rank):
    group, data_sets = rank.group, [GlobalBatch(rank, seed=seed) for seed in range(3)]
    batches = [ferry.Batch() for _ in data_sets]
    received = [
        group.dispatch(*data.get_inputs(), experts=data.expert_count, capacity=512, split=batch)
        for data, batch in zip(data_sets, batches, strict=True)
    ]
    for index in (1, 0, 2):
        batches[index].finish()
    sums = [
        group.combine(result.rows.clone(), result.route, split=batch)
        for result, batch in zip(received, batches, strict=True)
    ]
    batches[2].finish()
    for data, tokens in zip(data_sets, sums, strict=True):
        assert_equal(tokens, data.compute_weighted_sum())


@on_ranks("4")
def test_groups_from_gloo_subgroups_and_functions(rank):
    def allgather(local_data):
        dist.all_gather_object(gathered := [None] * rank.world_size, local_data, rank.gloo)
        return gathered

    data = GlobalBatch(rank)
    for ranks in (rank.gloo, dist.new_group(), ferry.Peers(rank.index, rank.world_size, allgather)):
        with rank.create_group(ranks) as group:
            received = group.dispatch(*data.get_inputs(), experts=data.expert_count)
            assert_equal(group.combine(received.rows, received.route), data.compute_weighted_sum())
            assert group.link(rank.index) == "self"
    subgroup, _ = dist.new_subgroups(2)
    with rank.create_group(subgroup) as group:
        assert (group.rank, group.ranks) == (rank.index % 2, 2)
        assert group.local_experts(5) == (range(3), range(3, 5))[group.rank]


@on_ranks("2", "2x2")
def test_route_tables_fit_batches_of_any_size(rank):
    for token_count, topk in [(1, 1), (17, 3), (129, 7), (1025, 5), (5001, 2)]:
        data = GlobalBatch(rank, [token_count] * rank.world_size, hidden=8, topk=topk)
        received = rank.group.dispatch(*data.get_inputs(), experts=data.expert_count)
        assert_near(
            rank.group.combine(received.rows, received.route), data.compute_weighted_sum(), 0.01
        )


@on_ranks("4")
def test_nodes_by_name_and_their_counters(rank):
    data = GlobalBatch(rank)
    with rank.create_group(node_id=f"rack {rank.index % 2}") as group:
        assert (group.node, group.nodes) == (rank.index % 2, 2)
        assert [group.node_of(peer) for peer in range(4)] == [0, 1, 0, 1]
        assert group.link(rank.index ^ 1) == "network"
        x, indices, _ = data.get_inputs()
        group.dispatch(x, indices, experts=data.expert_count, layout="rank")
        group.synchronize()
        counters = [group.counters(peer) for peer in range(4)]
        token_in_rank = data.get_token_in_rank()
    local_peer = rank.index ^ 2
    is_sent_internode = data.get_shard(token_in_rank)[:, 1 - group.node :: 2].any(1)
    assert (
        counters[local_peer].sent_bytes == 512 * data.get_shard(token_in_rank)[:, local_peer].sum()
    )
    assert (
        counters[local_peer].received_bytes
        == 512 * token_in_rank[data.src_ranks == local_peer, rank.index].sum()
    )
    assert sum(peer.network_rows for peer in counters) == is_sent_internode.sum()


@on_ranks("4", "2x2")
def test_group_bytes_predicts_memory_bytes(rank):
    settings = {"device": rank.device, "arena_bytes": 32 << 20, "split": SPLIT_LIMITS}
    expected_bytes = ferry.group_bytes(
        rank.world_size // rank.node_count, rank.node_count, **settings
    )
    with rank.create_group(**settings) as group:
        assert group.memory_bytes == expected_bytes
    with pytest.raises(ferry.InvalidArgumentError, match="nodes is 0"):
        ferry.group_bytes(8, 0)


@pytest.mark.parametrize("mode", ["eager", "autograd", "compiled"])
@on_ranks("2")
def test_single_reduction_rounds_once(rank, mode):
    indices = torch.tensor([[0, 1, 3]], device=rank.device)
    x = torch.zeros(1, 8, dtype=torch.bfloat16, device=rank.device)
    # BF16 has no 257, so rank 0's partial sum loses the 1.
    values = x.new_tensor([256, 256, 1, 1] if rank.index == 0 else [-256] * 4)[:, None]

    def run_layer(x, single_reduction):
        received = rank.group.dispatch(x, indices, experts=4, capacity=4)
        rows = received.rows + values
        return rank.group.combine(rows, received.route, single_reduction=single_reduction)

    layer = (
        torch.compile(run_layer, backend="aot_eager", fullgraph=True)
        if mode == "compiled"
        else run_layer
    )
    x.requires_grad_(mode != "eager")
    for single_reduction in False, True:
        output = layer(x, single_reduction)
        assert_equal(output.detach(), torch.full_like(x, single_reduction))
    if x.requires_grad:
        output.sum().backward()
        assert_equal(x.grad, torch.full_like(x, 3))
