"""Invalid arguments, and recoverable and fatal errors."""

import contextlib
import functools
import time

import pytest
import torch
from process_pool import SPLIT_LIMITS, on_ranks
from reference import GlobalBatch, assert_equal

import ferry


def check_round_trip(rank, group):
    data = GlobalBatch(rank)
    received = group.dispatch(*data.get_inputs(), experts=data.expert_count)
    assert_equal(group.combine(received.rows, received.route), data.compute_weighted_sum())


@on_ranks("2")
def test_errors_name_invalid_dispatch_arguments(rank):
    x, indices, weights = GlobalBatch(rank).get_inputs()
    valid_args = {"x": x, "indices": indices, "weights": weights, "experts": 8, "capacity": 256}
    cases = [
        ({"x": x[1:]}, "x has shape"),
        ({"x": x[0]}, "x has shape"),
        ({"x": x.double()}, "x is torch.float64"),
        ({"x": x.to("meta")}, "x is on meta"),
        ({"x": x[:, :7]}, "hidden is 7"),
        ({"indices": indices.short()}, "indices are torch.int16"),
        ({"indices": indices[:, 0]}, "indices has shape"),
        ({"weights": weights.long()}, "weights is torch.int64"),
        ({"weights": weights[:, 1:]}, "weights has shape"),
        ({"scales": weights[1:]}, "scales has shape"),
        ({"scales": weights, "quantize": "fp8"}, "scales must be None"),
        ({"quantize": "int3"}, "quantize is 'int3'"),
        ({"quantize": "nvfp4", "global_scale": weights}, "global_scale has shape"),
        ({"layout": "token"}, "layout is 'token'"),
        ({"experts": 0}, "experts is 0"),
        ({"capacity": -1}, "capacity is -1"),
        ({"strided": True, "alignment": 8}, "route.alignment is 8; it must be 0 or 1"),
        ({"x": x.repeat(1, 256), "split": ferry.Batch()}, "config.split"),
    ]
    for overrides, message in cases:
        with pytest.raises(ferry.InvalidArgumentError, match=message):
            rank.group.dispatch(**valid_args | overrides)
    check_round_trip(rank, rank.group)


@on_ranks("2")
def test_errors_name_invalid_combine_arguments(rank):
    x, indices, _ = GlobalBatch(rank).get_inputs()
    received = rank.group.dispatch(x, indices, experts=8)
    for rows, bias, message in [
        (received.rows[1:], None, "rows has shape"),
        (received.rows.long(), None, "rows is torch.int64"),
        (received.rows, x.float(), "bias is torch.float32"),
    ]:
        with pytest.raises(ValueError, match=message):
            rank.group.combine(rows, received.route, bias=bias)
    with (
        rank.create_group() as other,
        pytest.raises(ValueError, match="not from a dispatch of this"),
    ):
        other.combine(received.rows, received.route)


@on_ranks("2")
def test_invalid_group_arguments(rank):
    for options, message in [
        ({"timeout": 0}, "timeout is 0"),
        ({"arena_bytes": -1}, "arena_bytes is -1"),
        ({"device": "meta"}, "device is meta"),
        ({"ranks": "world"}, "not a process group"),
        ({"split": ferry.SplitLimits(0, 4, 256)}, "splitTokens is 0"),
    ]:
        with pytest.raises(ferry.InvalidArgumentError, match=message):
            rank.create_group(**options)
    with pytest.raises(ferry.InvalidUsageError, match=r"disagree on config\.splitTokens"):
        rank.create_group(split=ferry.SplitLimits(8 + rank.index, 4, 256))
    with pytest.raises(ferry.RemoteError, match="division by zero"):
        rank.create_group(ferry.Peers(0, 2, lambda local_data: 1 / 0))
    with pytest.raises(ferry.RemoteError, match="must return 2 parts"):
        rank.create_group(ferry.Peers(0, 2, lambda local_data: [local_data]))


def run_batch(group, *inputs, **options):
    group.dispatch(*inputs, experts=8, **options)
    group.synchronize()


@on_ranks("2", "2x1")
def test_overflow_invalidates_only_one_batch(rank):
    x, indices, _ = GlobalBatch(rank).get_inputs()
    with pytest.raises(ferry.CapacityError, match=r"rank 0 needs a route\.capacity of 204 rows"):
        run_batch(rank.group, x, torch.zeros_like(indices), capacity=100)
    check_round_trip(rank, rank.group)


@pytest.mark.parametrize("capacity", [None, 256])
@on_ranks("2", "2x1")
def test_invalid_index_is_raised_by_synchronize_on_all_ranks(rank, capacity):
    group, data = rank.group, GlobalBatch(rank)
    data.indices[3, 2] = 8
    inputs = [tensor.clone() for tensor in data.get_inputs()]
    data.indices[3, 2] = -1
    for _ in range(2):
        received = group.dispatch(*inputs, experts=8, capacity=capacity)
        assert_equal(group.combine(received.rows, received.route), data.compute_weighted_sum())
    message = r"indices\[3\]\[2\]" if rank.index == 0 else "rank 0's indices"
    with pytest.raises(ferry.InvalidIndexError, match=message):
        group.synchronize()
    check_round_trip(rank, group)
    group.synchronize()


@on_ranks("2")
def test_destroy_raises_an_invalid_index(rank):
    group, (x, indices, _) = rank.create_group(), GlobalBatch(rank).get_inputs()
    group.dispatch(x, indices + 8 * rank.index, experts=8)
    with pytest.raises(ferry.InvalidIndexError):
        group.destroy()
    group.destroy()


@pytest.mark.parametrize("is_split", [False, True])
@on_ranks("2", "2x1")
def test_ranks_stay_in_sync_after_overflow_with_invalid_index(rank, is_split):
    group, batch = rank.group, ferry.Batch()
    split = batch if is_split else None

    def run_layer(x, indices, weights):
        received = group.dispatch(x, indices, weights, experts=8, capacity=150, split=split)
        batch.finish()
        output = group.combine(received.rows, received.route, split=split)
        batch.finish()
        group.synchronize()
        return output

    data = GlobalBatch(rank)
    x, indices, weights = data.get_inputs()
    invalid_indices = torch.zeros_like(indices)
    invalid_indices[0, 0] = 99 * rank.index
    with pytest.raises(ferry.CapacityError):
        run_layer(x, invalid_indices, weights)
    assert not group._endpoint.in_flight
    assert_equal(run_layer(x, indices, weights), data.compute_weighted_sum())


@on_ranks("2")
def test_split_combine_along_an_overflowed_route(rank):
    group, batch, (x, indices, _) = rank.group, ferry.Batch(), GlobalBatch(rank).get_inputs()
    with contextlib.suppress(ferry.CapacityError):
        received = group.dispatch(x, indices, experts=8, capacity=4, split=batch)
        batch.finish()
        group.synchronize()

    def run_combine():
        group.combine(received.rows, received.route, split=batch)
        batch.finish()
        group.synchronize()

    for _ in range(4):  # more than the split depth
        with pytest.raises(ferry.CapacityError):
            run_combine()
    check_round_trip(rank, group)
    group.synchronize()


@on_ranks("2")
def test_integers_are_not_truncated(rank):
    """Each value is valid modulo 2**32 or 2**64."""
    group, (x, indices, _) = rank.group, GlobalBatch(rank).get_inputs()

    def dispatch(**options):
        group.dispatch(x, indices, **{"experts": 8, "capacity": 256} | options)

    def set_split_limit(**limits):
        rank.create_group(split=SPLIT_LIMITS._replace(**limits))

    for call, parameter, value in [
        (dispatch, "experts", 2**32 + 8),
        (functools.partial(dispatch, capacity=None), "experts", 2**32 + 8),
        (dispatch, "capacity", 2**64 + 256),
        (dispatch, "alignment", 2**32 + 1),
        (group.link, "peer", 2**32),
        (group.node_of, "peer", 2**32),
        (group.counters, "peer", -(2**32)),
        (rank.create_group, "sms", 2**32 + 4),
        (rank.create_group, "arena_bytes", 2**64),
        (rank.create_group, "mailbox_bytes", 2**64),
        (set_split_limit, "tokens", 2**32 + 8),
        (set_split_limit, "topk", 2**32 + 8),
        (set_split_limit, "row_bytes", 2**64 + 256),
        (set_split_limit, "depth", 2**32 + 1),
        (ferry.group_bytes, "node_ranks", 2**32 + 8),
        (functools.partial(ferry.group_bytes, 8), "nodes", 2**32 + 1),
        (
            lambda **peers: rank.create_group(ferry.Peers(0, allgather=list, **peers)),
            "ranks",
            2**32 + 1,
        ),
    ]:
        with pytest.raises(ferry.InvalidArgumentError, match=f"{parameter} is {value}; .* to "):
            call(**{parameter: value})
    check_round_trip(rank, group)


@on_ranks("2")
def test_argument_mismatch_names_the_field(rank):
    x, indices, _ = GlobalBatch(rank, hidden=128 << rank.index).get_inputs()
    with rank.create_group() as group, pytest.raises(ferry.InvalidUsageError, match="on hidden"):
        run_batch(group, x, indices, capacity=256)


@on_ranks("2")
def test_timeout_names_the_unresponsive_rank(rank):
    group = rank.create_group(timeout=0.3)
    if rank.index == 0:
        with pytest.raises(TimeoutError, match="waiting for rank 1"):
            run_batch(group, *GlobalBatch(rank).get_inputs(), capacity=256)
        group.destroy()
    rank.barrier()
    if rank.index == 1:
        with pytest.raises((ferry.DeadlineError, ferry.RemoteError)):
            run_batch(group, *GlobalBatch(rank).get_inputs(), capacity=256)
        group.destroy()


@on_ranks("2")
def test_call_waits_for_a_delayed_rank(rank):
    group = rank.group
    time.sleep(0.3 * rank.index)
    check_round_trip(rank, group)


@on_ranks("2")
def test_destroyed_group_rejects_calls(rank):
    data = GlobalBatch(rank)
    with rank.create_group() as group:
        received = group.dispatch(*data.get_inputs(), experts=8, layout="rank")
    group.destroy()
    assert_equal(received.rows, data.x[data.get_recv_tokens()])
    for call in (
        lambda: group.combine(received.rows, received.route),
        group.synchronize,
        group.arena,
    ):
        with pytest.raises(ferry.InvalidUsageError, match="destroyed"):
            call()


@on_ranks("2")
def test_split_limits(rank):
    inputs, batch = GlobalBatch(rank).get_inputs(), ferry.Batch()
    with rank.create_group(split=ferry.SplitLimits(32, 4, 512, depth=1)) as group:
        group.dispatch(*inputs, experts=8, capacity=256, split=batch)
        for split, message in [(batch, "still in flight"), (ferry.Batch(), "splitDepth is 1")]:
            with pytest.raises(ferry.InvalidUsageError, match=message):
                group.dispatch(*inputs, experts=8, capacity=256, split=split)
        batch.finish()
        check_round_trip(rank, group)


@on_ranks("2")
def test_unsupported_gradients_raise(rank):
    x, indices, _ = GlobalBatch(rank).get_inputs()
    with pytest.raises(ferry.UnsupportedError, match="no gradient"):
        rank.group.dispatch(x.to(torch.float8_e4m3fn).requires_grad_(), indices, experts=8)
    rows = rank.group.dispatch(x.requires_grad_(), indices, experts=8).rows
    with pytest.raises(ferry.UnsupportedError, match="second derivative"):
        torch.autograd.grad(rows.square().sum(), x, create_graph=True)
