"""Expert placement: dispatch to replicas, the weight collectives, and rebalanced training."""

import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from process_pool import on_gpus, on_ranks
from reference import GlobalBatch, assert_equal, assert_near

import ferry

EXAMPLE_PATH = Path(__file__).parents[2] / "examples/rebalanced_training.py"


def create_eplb_map(data, seed=0):
    """Every expert, and two more replicas per rank of the first three, in random slots."""
    spare_experts = torch.arange(2 * data.rank.world_size) % 3
    experts = torch.cat([torch.arange(data.expert_count), spare_experts])
    return experts[torch.randperm(len(experts), generator=torch.Generator().manual_seed(seed))]


def get_local_experts(placement):
    return placement.table.new_tensor([placement.slot_experts[i] for i in placement.local_slots])


def run_layer(group, placement, batch, slot_factors, capacity=512):
    """Each expert multiplies its rows by its factor."""
    received = group.dispatch(
        *batch, experts=placement.experts, placement=placement, capacity=capacity, strided=True
    )
    return group.combine(received.rows * slot_factors[:, None, None], received.route)


def compute_expected(data):
    """For factors of 1 + expert."""
    factors = (data.get_used_weights() * (1 + data.indices)).sum(1, keepdim=True)
    return data.get_shard(data.x * factors)


@pytest.mark.parametrize("capacity", [None, 512])
@on_ranks("4", "2x2")
def test_tokens_reach_a_replica_of_their_expert(rank, capacity):
    data = GlobalBatch(rank, dtype=torch.float32)
    placement = ferry.Placement.from_eplb(rank.group, create_eplb_map(data))
    factors = 1.0 + get_local_experts(placement)
    output = run_layer(rank.group, placement, data.get_inputs(), factors, capacity)
    assert_equal(output, compute_expected(data))


@on_ranks("2")
def test_compiled_dispatch_follows_the_table(rank):
    torch.compiler.reset()
    group, data = rank.group, GlobalBatch(rank, dtype=torch.float32)
    placement = ferry.Placement.from_eplb(group, create_eplb_map(data))
    compiled_layer = torch.compile(run_layer, fullgraph=True, backend="aot_eager")
    for seed in 1, 2:
        placement.assign(create_eplb_map(data, seed))
        factors = 1.0 + get_local_experts(placement)
        output = compiled_layer(group, placement, data.get_inputs(), factors)
        assert_equal(output, compute_expected(data))


@on_gpus("2")
def test_graph_follows_the_table(rank):
    group, data = rank.group, GlobalBatch(rank, dtype=torch.float32)
    placement = ferry.Placement.from_eplb(group, create_eplb_map(data))
    batch, factors = data.get_inputs(), 1.0 + get_local_experts(placement)
    run_layer(group, placement, batch, factors)
    with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
        output = run_layer(group, placement, batch, factors)
    placement.assign(create_eplb_map(data, 1))
    factors.copy_(1.0 + get_local_experts(placement))
    graph.replay()
    assert_equal(output, compute_expected(data))


@on_ranks("4")
def test_ranks_without_experts(rank):
    data = GlobalBatch(rank, [30, 30, 0, 0], dtype=torch.float32)
    placement = ferry.Placement(rank.group, 16, 36, usable_slots=[0, 0, 9, 9])
    placement.rebalance(data.indices[data.indices >= 0].bincount(minlength=16))
    factors = 1.0 + get_local_experts(placement)
    capacity = 0 if rank.index < 2 else 64
    output = run_layer(rank.group, placement, data.get_inputs(), factors, capacity)
    assert_equal(output, compute_expected(data))


@on_ranks("4", "2x2")
def test_replicate_copies_weights_and_sums_gradients(rank):
    data = GlobalBatch(rank)
    eplb_map = create_eplb_map(data)
    placement = ferry.Placement.from_eplb(rank.group, eplb_map)
    generator = torch.Generator().manual_seed(0)
    all_weights = torch.randn(data.expert_count, 3, 8, generator=generator)
    all_gradients = torch.randn(placement.slots, 3, 8, generator=generator)
    owned, slots = rank.group.local_experts(data.expert_count), placement.local_slots
    weights = all_weights[owned].to(rank.device).requires_grad_()
    replicas = placement.replicate(weights)
    assert_equal(replicas, all_weights[eplb_map[slots]])
    placement.assign(create_eplb_map(data, 1))  # the backward pass follows the earlier copy
    replicas.backward(all_gradients[slots].to(rank.device))
    expected = torch.zeros_like(all_weights)
    for expert, gradient in zip(eplb_map, all_gradients, strict=True):
        expected[expert] += gradient
    assert_equal(weights.grad, expected[owned])


@on_ranks("4", "2x2")
def test_migrate_moves_only_changed_slots(rank):
    group, data = rank.group, GlobalBatch(rank)
    eplb_map = create_eplb_map(data)
    placement = ferry.Placement.from_eplb(group, eplb_map)
    weights = get_local_experts(placement)[:, None].repeat(1, 4)
    for new_map in eplb_map, eplb_map[[23, *range(1, 23), 0]], create_eplb_map(data, 1):
        changed_count = (new_map != torch.tensor(placement.slot_experts)).sum()
        assert placement.assign(new_map) == changed_count
        bytes_before = sum(group.counters(peer).received_bytes for peer in range(group.ranks))
        placement.migrate(weights)
        assert_equal(weights, get_local_experts(placement)[:, None].expand(-1, 4))
        bytes_after = sum(group.counters(peer).received_bytes for peer in range(group.ranks))
        assert bytes_after - bytes_before <= 16 * changed_count


@on_ranks("4")
def test_rebalanced_training_matches_static_training(rank):
    train = runpy.run_path(str(EXAMPLE_PATH))["train"]
    static, rebalanced = train(rank.group, 12, 100), train(rank.group, 12, 3)
    for name, parameter in rebalanced.named_parameters():
        assert_near(parameter, static.get_parameter(name), 1e-5)
    assert sum(expert >= 0 for expert in rebalanced.placement.slot_experts) > 16
    row_counts = torch.tensor([static.row_count, rebalanced.row_count])
    dist.all_reduce(row_counts, dist.ReduceOp.MAX, rank.gloo)
    assert row_counts[0] > 2 * 512
    assert row_counts[1] < 1.4 * 512  # the router changes between rebalancings


@on_ranks("2")
def test_invalid_placements_are_refused(rank):
    group, data = rank.group, GlobalBatch(rank)
    placement = ferry.Placement(group, 8, 10)
    assert placement.slot_experts == [0, 1, 2, 3, -1, 4, 5, 6, 7, -1]
    weights = torch.zeros(4, 3, device=rank.device)
    for call, message in (
        (lambda: ferry.Placement(group, 8, 7), "slots is 7"),
        (lambda: placement.assign([0] * 9), "9 elements, not 10"),
        (lambda: placement.assign([*range(7), 0, 0, 0]), "for expert 7"),
        (lambda: placement.assign(range(10)), r"\[8\] is 8"),
        (lambda: placement.rebalance([0.5] * 8), r"loads\[0\] is 0.5"),
        (lambda: placement.replicate(weights), "12 bytes"),
        (lambda: placement.migrate(weights), r"not \[5, 3\]"),
        (lambda: group.dispatch(*data.get_inputs(), experts=10, placement=placement), "has 8"),
    ):
        with pytest.raises(ferry.InvalidArgumentError, match=message):
            call()
    assert placement.slot_experts == [0, 1, 2, 3, -1, 4, 5, 6, 7, -1]
