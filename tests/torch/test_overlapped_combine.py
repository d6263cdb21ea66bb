"""Combine while its rows are still being written, natively and as SGLang calls the drop-in."""

import contextlib
import threading
import time

import pytest
import torch
from process_pool import on_ranks
from reference import GlobalBatch, assert_equal
from test_deep_ep_low_latency import MAX_TOKENS, create_buffer, run_dispatch, run_hook

import ferry

READY_VALUE = 56


@contextlib.contextmanager
def produce_rows(rows, block_rows, counter_dtype=torch.int32):
    """Yields NaN rows and zero counters, which a thread or a stream fills in meanwhile."""
    results, blocks_per_expert = torch.full_like(rows, torch.nan), -(-rows.shape[1] // block_rows)
    counters = rows.new_zeros((len(rows), blocks_per_expert), dtype=torch.int32)

    def write_blocks():
        for block in reversed(range(blocks_per_expert)):
            for expert in range(len(rows)):
                torch.cuda._sleep(1_000_000) if rows.is_cuda else time.sleep(0.002)
                block_slice = expert, slice(block * block_rows, (block + 1) * block_rows)
                results[block_slice] = rows[block_slice]
                counters[expert, block].fill_(READY_VALUE)

    if rows.is_cuda:
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            write_blocks()
        wait_for_producer = stream.synchronize
    else:
        thread = threading.Thread(target=write_blocks)
        thread.start()
        wait_for_producer = thread.join
    yield results, counters.flatten().view(counter_dtype)
    wait_for_producer()


@on_ranks("2", "2x2")
def test_native_combine_waits_for_row_blocks(rank):
    group, data = rank.group, GlobalBatch(rank)
    options = {"experts": data.expert_count, "strided": True, "capacity": 70}
    received = group.dispatch(*data.get_inputs(), **options)
    with produce_rows(received.rows, 16) as (rows, counters):
        ready = ferry.ReadyCounters(counters, READY_VALUE, block_rows=16)
        assert_equal(group.combine(rows, received.route, ready=ready), data.compute_weighted_sum())
    for inputs, error, message in (
        ((rows, ready._replace(block_rows=8)), ferry.InvalidArgumentError, "20 elements"),
        ((rows, ready._replace(value=0)), ferry.InvalidArgumentError, "is 0"),
        ((rows, ready._replace(counters=counters.long())), ferry.InvalidArgumentError, "int64"),
        ((rows[..., :128], ready), ferry.InvalidArgumentError, "contiguous"),
        ((rows.clone().requires_grad_(), ready), ferry.UnsupportedError, "gradient"),
    ):
        with pytest.raises(error, match=message):
            group.combine(inputs[0], received.route, ready=inputs[1])


@pytest.mark.parametrize("has_hook", [False, True])
@on_ranks("2")
def test_drop_in_overlaps_in_both_forms(rank, has_hook):
    buffer, data = create_buffer(rank), GlobalBatch(rank)
    x, indices, weights = data.get_inputs()
    received, counts, handle = run_dispatch(buffer, x, indices)

    def check_combine(rows, **options):
        results = buffer.low_latency_combine(
            rows, indices, weights, handle, return_recv_hook=has_hook, **options
        )
        assert_equal(run_hook(results)[0], data.compute_weighted_sum())

    with produce_rows(received, 2 * MAX_TOKENS, torch.uint32) as (rows, signals):
        check_combine(rows, overlap=True, src_signals=signals, src_signal_expect_value=READY_VALUE)
    hopper_options = {"packed_recv_count": counts, "block_m": 16, "num_sms": 3}
    with produce_rows(received, 16) as (rows, signals):
        check_combine(
            rows, overlap=True, comp_signal=signals, threshold=READY_VALUE, **hopper_options
        )
    # SGLang passes these when it overlaps only the shared expert.
    check_combine(received, overlap=False, comp_signal=None, threshold=0, **hopper_options)
    with pytest.raises(ferry.InvalidArgumentError, match="src_signals or comp_signal"):
        check_combine(received, overlap=True)
    buffer.destroy()
