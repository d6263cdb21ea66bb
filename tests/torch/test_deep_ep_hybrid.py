"""HybridEPBuffer, and what EPBuffer adds to ElasticBuffer."""

import pytest
import torch
import torch.distributed as dist
from process_pool import on_ranks
from reference import GlobalBatch, assert_equal

import deep_ep
import ferry
from deep_ep.hybrid_ep_buffer import indices_to_map


def create_hybrid_buffer(batch):
    return deep_ep.HybridEPBuffer(dist.group.WORLD, 256, 64, batch.experts_per_rank)


def get_expected_entries(batch, alignment):
    """The token and top-k position of each of this rank's rows, or -1 for padding."""
    segments = [
        torch.stack(batch.get_expert_entries(expert)) for expert in range(batch.experts_per_rank)
    ]
    padded = [
        torch.nn.functional.pad(entries, (0, -entries.shape[1] % alignment), value=-1)
        for entries in segments
    ]
    return *torch.cat(padded, 1), torch.tensor([entries.shape[1] for entries in padded])


@pytest.mark.parametrize("routing_format", ["indices", "map", "copied map"])
@pytest.mark.parametrize("capacity", [None, 512, 48])
@on_ranks("2", "2x2")
def test_hybrid_round_trip(rank, routing_format, capacity):
    """A capacity of 48 drops rows on every rank."""
    batch, alignment = GlobalBatch(rank), 8
    buffer, (x, indices, weights) = create_hybrid_buffer(batch), batch.get_inputs()
    routing_map, probs = indices_to_map(indices, weights, len(x), batch.expert_count)
    routing = {
        "indices": {"topk_idx": indices.short(), "num_of_experts": batch.expert_count},
        "map": {"routing_map": routing_map},
        "copied map": {"routing_map": routing_map.clone()},
    }[routing_format]
    rows, row_probs, _, counts, handle = buffer.dispatch_with_permute(
        hidden=x,
        probs=probs,
        pad_multiple=alignment,
        num_permuted_tokens=capacity,
        non_blocking=capacity is not None,
        **routing,
    )
    tokens, columns, expected_counts = get_expected_entries(batch, alignment)
    assert len(rows) == (capacity or len(tokens))
    assert handle[-1].item() == (capacity == 48) == (len(tokens) > len(rows))
    tokens, columns = tokens[: len(rows)], columns[: len(rows)]
    is_used = tokens >= 0
    assert_equal(counts.cumsum(0), expected_counts.cumsum(0).clamp(max=len(rows)))
    assert_equal(rows[: len(tokens)], batch.x[tokens] * is_used[:, None])
    assert_equal(row_probs[: len(tokens)], batch.weights[tokens, columns] * is_used)

    is_kept = torch.zeros(batch.indices.shape)
    is_kept[tokens[is_used], columns[is_used]] = 1
    dist.all_reduce(is_kept, group=rank.gloo)
    is_kept = batch.get_shard(is_kept)
    sums, combined_probs = buffer.combine_with_unpermute(
        hidden=rows, probs=row_probs, handle=handle
    )
    assert_equal(sums, (x * is_kept.sum(1, keepdim=True)).to(x.dtype))
    assert_equal(
        combined_probs, indices_to_map(indices, weights * is_kept, len(x), batch.expert_count)[1]
    )
    repeated_rows, *_ = buffer.dispatch_with_permute(hidden=2 * x, handle=handle)
    assert_equal(repeated_rows[: len(tokens)], 2 * rows[: len(tokens)])


@on_ranks("2")
def test_hybrid_rank_without_rows_gets_padding(rank):
    batch = GlobalBatch(rank, topk=1)
    x, indices, weights = batch.get_inputs()
    rows, probs, _, counts, _ = create_hybrid_buffer(batch).dispatch_with_permute(
        hidden=x, topk_idx=indices * 0, topk_weights=weights, num_of_experts=8, pad_multiple=4
    )
    if rank.index == 1:
        assert counts.tolist() == [4, 0, 0, 0]
        assert_equal(rows, torch.zeros(4, 256, dtype=x.dtype))
        assert_equal(probs, torch.zeros(4))


@on_ranks("2", devices=("cpu",))
def test_hybrid_rejects_invalid_arguments(rank):
    batch = GlobalBatch(rank)
    buffer, (x, indices, _) = create_hybrid_buffer(batch), batch.get_inputs()
    routing = {"hidden": x, "topk_idx": indices, "num_of_experts": batch.expert_count}
    for arguments, message in (
        ({"hidden": x}, "needs routing_map"),
        ({**routing, "non_blocking": True}, "num_permuted_tokens is None"),
        ({**routing, "num_permuted_tokens": 9, "pad_multiple": 8}, "is 9, not a multiple"),
        ({**routing, "scaling_factor": x}, "scaling_factor"),
    ):
        with pytest.raises(ferry.FerryError, match=message):
            buffer.dispatch_with_permute(**arguments)
    with pytest.raises(RuntimeError, match="more than 32 experts"):
        buffer.dispatch_with_permute(hidden=x, routing_map=torch.ones(len(x), 34, dtype=torch.bool))


@on_ranks("2", "2x2")
def test_ep_buffer_defers_results_to_the_wait(rank):
    batch = GlobalBatch(rank)
    x, indices, weights = batch.get_inputs()
    buffer = deep_ep.EPBuffer(dist.group.WORLD, None, 64, 256, 4, False, 0, True, sl_idx=None)
    assert buffer.deterministic
    deferred = {"async_with_compute_stream": True, "defer_epilogue": True}
    event = buffer.dispatch(
        x, indices, weights, num_experts=batch.expert_count, do_expand=True, **deferred
    )
    rows, _, row_weights, handle = event.wait()
    assert event.wait() is None
    assert_equal(rows, batch.x[get_expected_entries(batch, 1)[0]])
    assert_equal(buffer.dispatch(x, handle=handle, do_expand=True)[0], rows)

    rows, bias = (rows * row_weights[:, None]).to(x.dtype), torch.zeros_like(x)
    event = buffer.combine(rows, handle, bias=bias, **deferred)
    bias += 1  # as a shared expert does, between the call and the wait
    assert_equal(event.current_stream_wait()[0], batch.compute_weighted_sum() + 1)
    assert_equal(buffer.combine(rows, handle, bias=bias)[0], batch.compute_weighted_sum() + 1)

    with pytest.raises(ferry.InvalidArgumentError, match="async_with_compute_stream is False"):
        buffer.combine(rows, handle, defer_epilogue=True)
    with pytest.raises(ferry.UnsupportedError, match="use_fp32_output"):
        buffer.combine(rows, handle, use_fp32_output=True)
    with pytest.raises(ferry.UnsupportedError, match="lb_allocation_plan_or_num_bytes is 64"):
        deep_ep.EPBuffer(dist.group.WORLD, lb_allocation_plan_or_num_bytes=64)
