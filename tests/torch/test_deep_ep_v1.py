"""DeepEP's Buffer, as vLLM, SGLang and Megatron-LM call it."""

import itertools
import types

import pytest
import torch
import torch.distributed as dist
from process_pool import on_gpus, on_ranks
from reference import GlobalBatch, assert_equal, assert_near

import ferry
from deep_ep import Buffer, Config


def create_normal_buffer(rank):
    hint = Buffer.get_dispatch_config(rank.world_size).get_nvl_buffer_size_hint(
        512, rank.world_size
    )
    return Buffer(rank.gloo, hint, 0, explicitly_destroy=True)


def get_layout_arguments(buffer, data, **streams):
    *tensors, event = buffer.get_dispatch_layout(data.get_inputs()[1], data.expert_count, **streams)
    names = "num_tokens_per_rank", "num_tokens_per_rdma_rank", "num_tokens_per_expert"
    return dict(zip((*names, "is_token_in_rank"), tensors, strict=True)), event


@on_ranks("4", "2x2")
def test_layout(rank):
    buffer, data = create_normal_buffer(rank), GlobalBatch(rank)
    per_rank, per_node, per_expert, mask = get_layout_arguments(buffer, data)[0].values()
    expected, indices = data.get_shard(data.get_token_in_rank()), data.get_shard(data.indices)
    assert_equal(mask, expected)
    assert_equal(per_rank, expected.sum(0).int())
    assert_equal(per_expert, indices[indices >= 0].bincount(minlength=data.expert_count).int())
    if rank.node_count == 1:
        assert per_node is None
    else:
        assert_equal(per_node, expected.view(len(mask), rank.node_count, -1).any(2).sum(0).int())
    buffer.destroy()


@on_ranks("4", "2x2")
def test_normal_forward_and_backward(rank):
    buffer, data = create_normal_buffer(rank), GlobalBatch(rank)
    x, indices, weights = data.get_inputs()
    tokens, local = data.get_recv_tokens(), data.get_local_indices()
    for is_async, on_comm_stream in [(False, False), (True, False), (True, True)]:

        def call(method, *args, is_async=is_async, on_comm_stream=on_comm_stream, **kwargs):
            kwargs |= {"async_finish": is_async, "allocate_on_comm_stream": on_comm_stream}
            *results, event = method(
                *args, previous_event=Buffer.capture() if on_comm_stream else None, **kwargs
            )
            assert (event.event is not None) == is_async
            with event:
                return results

        layout, _ = get_layout_arguments(buffer, data)
        rows, recv_indices, recv_weights, counts, handle = call(
            buffer.dispatch, x, topk_idx=indices, topk_weights=weights, expert_alignment=8, **layout
        )
        assert_equal(rows, data.x[tokens])
        assert_equal(recv_indices, local[tokens])
        assert counts == [-(-count // 8) * 8 for count in data.get_expert_counts()]
        ends = handle[0][:, rank.index] if rank.node_count == 1 else handle[-4]
        assert_equal(ends, data.src_ranks[tokens].bincount().cumsum(0).int())

        cached_rows, *omitted = call(buffer.dispatch, 2 * x, handle=handle, config=Config(4))
        assert_equal(cached_rows, 2 * rows)
        assert omitted == [None] * 4

        sums, combined_weights = call(buffer.combine, rows, handle, recv_weights, bias=(x, x))
        assert_equal(sums, data.get_shard(data.x * (2 + data.get_token_in_rank().sum(1, True))))
        assert_equal(combined_weights, data.get_shard(data.get_used_weights()))
    buffer.destroy()


@on_ranks("2x2")
def test_internode_calls_by_name(rank):
    buffer, data = create_normal_buffer(rank), GlobalBatch(rank)
    x, indices, weights = data.get_inputs()
    per_rank, per_node, per_expert, mask = get_layout_arguments(buffer, data)[0].values()
    layout = per_rank, per_node, mask, per_expert
    rows, *_, handle, event = buffer.internode_dispatch(
        x, None, *layout, indices, weights, 1, Config(4), None, True
    )
    event.current_stream_wait()
    assert_equal(rows, data.x[data.get_recv_tokens()])
    sums, _, _ = buffer.internode_combine(rows, handle, config=Config(4))
    assert_equal(sums, data.get_shard(data.x * data.get_token_in_rank().sum(1, True)))
    buffer.destroy()


@on_ranks("2")
def test_normal_without_indices_or_without_cpu_sync(rank):
    buffer, data = create_normal_buffer(rank), GlobalBatch(rank)
    x, indices, weights = data.get_inputs()
    tokens, (layout, _) = data.get_recv_tokens(), get_layout_arguments(buffer, data)
    (rows, scales), *omitted, counts, _, _ = buffer.dispatch(
        (x.to(torch.float8_e4m3fn), weights.T.contiguous().T), **layout
    )
    assert_equal(rows.bfloat16(), data.x[tokens])
    assert_equal(scales, data.weights[tokens])
    assert (omitted, counts) == ([None, None], data.get_expert_counts())

    rows, received, _, counts, _, _ = buffer.dispatch(
        x, topk_idx=indices, num_worst_tokens=99, **layout
    )
    assert (len(rows), counts) == (99, [])
    assert_equal(received[: len(tokens)], data.get_local_indices()[tokens])
    assert (received[len(tokens) :] == -1).all()
    buffer.destroy()


@on_ranks("2")
def test_handle_outlives_the_variable_of_its_buffer(rank):
    buffer, data = Buffer(rank.gloo, 1 << 25), GlobalBatch(rank)
    rows, *_, handle, _ = buffer.dispatch(
        data.get_inputs()[0], **get_layout_arguments(buffer, data)[0]
    )
    buffer = Buffer(rank.gloo, 1 << 26)
    sums, _, _ = buffer.combine(rows, handle)
    assert_equal(sums, data.get_shard(data.x * data.get_token_in_rank().sum(1, True)))


@on_gpus("2")
def test_asynchronous_call_waits_only_for_its_event(rank):
    buffer, data = create_normal_buffer(rank), GlobalBatch(rank)
    x, indices, _ = data.get_inputs()
    layout, _ = get_layout_arguments(buffer, data)
    rows, _, _, _, handle, _ = buffer.dispatch(x, topk_idx=indices, **layout)
    rows, stream = rows.clone(), torch.cuda.current_stream()
    for cycles_after in (0, 10**9):  # the first round loads kernels and allocates memory
        torch.cuda._sleep(10**7)
        tripled = 3 * rows
        ready_event = Buffer.capture()
        torch.cuda._sleep(cycles_after)
        sums, _, event = buffer.combine(
            tripled, handle, previous_event=ready_event, async_finish=True
        )
        del tripled
        canary = torch.zeros_like(rows)  # would reuse that memory, had it not been recorded
        assert torch.cuda.current_stream() == stream
        buffer.get_comm_stream().synchronize()
        assert not (cycles_after and stream.query())
        event.current_stream_wait()
        assert_equal(sums, data.get_shard(3 * data.x * data.get_token_in_rank().sum(1, True)))
        assert not canary.any()
    buffer.destroy()


def create_low_latency_buffer(rank):
    hint = Buffer.get_low_latency_rdma_size_hint(36, 512, rank.world_size, 4 * rank.world_size)
    return Buffer(rank.gloo, 0, hint, low_latency_mode=True, num_qps_per_rank=4)


def wait_for_results(results):
    *results, event, hook = results
    with event:
        if hook:
            hook()
    return results


MODES = {}, {"async_finish": True}, {"return_recv_hook": True}


@on_ranks("4", "2x2")
def test_low_latency_round_trip(rank):
    buffer, data = create_low_latency_buffer(rank), GlobalBatch(rank, hidden=512)
    x, indices, weights = data.get_inputs()
    statistics = torch.zeros(4, dtype=torch.int32, device=rank.device)
    for mode, zero_copy in itertools.product(MODES, (False, True)):
        rows, counts, handle = wait_for_results(
            buffer.low_latency_dispatch(
                x, indices, 36, data.expert_count, statistics, use_fp8=False, **mode
            )
        )
        assert rows.shape == (4, 36 * rank.world_size, 512)
        assert counts.tolist() == data.get_expert_counts()
        src_tokens, ranges, *sizes = handle
        assert sizes == [36, 512, data.expert_count]
        for expert, count in enumerate(data.get_expert_counts()):
            tokens, _ = data.get_expert_entries(expert)
            assert_equal(rows[expert, :count], data.x[tokens])
            assert_equal(src_tokens[expert, :count], data.token_indices[tokens].int())
            src_counts = data.src_ranks[tokens].bincount(minlength=rank.world_size)
            assert_equal(ranges[expert], (src_counts.cumsum(0) - src_counts) * 2**32 + src_counts)
        if zero_copy:
            buffer.get_next_low_latency_combine_buffer(handle).copy_(rows)
            rows.zero_()
        out = torch.empty_like(x)
        (sums,) = wait_for_results(
            buffer.low_latency_combine(
                rows, indices, weights, handle, zero_copy=zero_copy, out=out, **mode
            )
        )
        assert sums is out
        assert_equal(sums, data.compute_weighted_sum())
    assert statistics.tolist() == [6 * count for count in data.get_expert_counts()]


@on_ranks("2")
def test_low_latency_scales(rank):
    buffer, data = create_low_latency_buffer(rank), GlobalBatch(rank, hidden=1024)
    x, indices, _ = data.get_inputs()
    tokens, _ = data.get_expert_entries(1)
    for round_scale, use_ue8m0 in [(False, False), (True, False), (True, True)]:
        (rows, scales), *_ = buffer.low_latency_dispatch(
            x, indices, 36, 8, round_scale=round_scale, use_ue8m0=use_ue8m0
        )
        word_count = 2 if use_ue8m0 else 8
        assert (scales.shape, scales.stride()) == ((4, 72, word_count), (72 * word_count, 1, 72))
        assert (rows.dtype, scales.dtype) == (
            torch.float8_e4m3fn,
            torch.int if use_ue8m0 else torch.float,
        )
        scales = scales[1, : len(tokens)].contiguous()
        scales = 2.0 ** (scales.view(torch.uint8).float() - 127) if use_ue8m0 else scales
        assert_equal(scales, torch.full((len(tokens), 8), 2**-7 if round_scale else 3 / 448))
        values = rows[1, : len(tokens)].float() * scales.repeat_interleave(128, 1)
        assert_near(values, data.x[tokens], 0.04)


@on_ranks("2")
def test_low_latency_overlaps_two_batches_of_different_shapes(rank):
    buffer = create_low_latency_buffer(rank)
    data_sets = [GlobalBatch(rank, hidden=512, seed=1), GlobalBatch(rank, hidden=768, topk=6)]
    hook_options = {"use_fp8": False, "return_recv_hook": True}
    dispatch_results = [
        buffer.low_latency_dispatch(*data.get_inputs()[:2], 36, 8, **hook_options)
        for data in data_sets
    ]
    buffer.clean_low_latency_buffer(36, 512, 8)
    combine_results = []
    for data, results in zip(data_sets, dispatch_results, strict=True):
        rows, _, handle = wait_for_results(results)
        _, indices, weights = data.get_inputs()
        combine_results.append(
            buffer.low_latency_combine(rows, indices, weights, handle, return_recv_hook=True)
        )
    for data, results in zip(data_sets, combine_results, strict=True):
        assert_equal(wait_for_results(results)[0], data.compute_weighted_sum())


@on_gpus("2")
def test_low_latency_in_graphs(rank):
    buffer, inputs = create_low_latency_buffer(rank), GlobalBatch(rank, hidden=512).get_inputs()

    def run_round_trip(x, indices, weights, **mode):
        rows, _, handle = wait_for_results(
            buffer.low_latency_dispatch(x, indices, 36, 8, use_fp8=False, **mode)
        )
        return wait_for_results(buffer.low_latency_combine(rows, indices, weights, handle, **mode))[
            0
        ]

    # The first call of all is in a capture.
    for seed, mode in enumerate(MODES, 1):
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            sums = run_round_trip(*inputs, **mode)
        data = GlobalBatch(rank, hidden=512, seed=seed)
        torch._foreach_copy_(inputs, data.get_inputs())
        graph.replay()
        assert_equal(sums, data.compute_weighted_sum())


@on_ranks("2")
def test_mpi_communicator(rank):
    def allgather(local_data):
        dist.all_gather_object(gathered := [None] * 2, local_data, rank.gloo)
        return gathered

    comm = types.SimpleNamespace(
        Get_rank=lambda: rank.index, Get_size=lambda: 2, allgather=allgather
    )
    buffer, data = Buffer(None, comm=comm), GlobalBatch(rank)
    rows, *_ = buffer.dispatch(data.get_inputs()[0], **get_layout_arguments(buffer, data)[0])
    assert_equal(rows, data.x[data.get_recv_tokens()])


@on_ranks("2")
def test_unsupported_and_invalid_arguments_raise(rank):
    buffer = create_low_latency_buffer(rank)
    (x, indices, weights) = GlobalBatch(rank, hidden=512).get_inputs()
    rows, _, handle, _, _ = buffer.low_latency_dispatch(x, indices, 36, 8, use_fp8=False)
    for call, message in [
        (lambda: buffer.get_local_buffer_tensor(torch.int8, (4,)), "no raw buffer"),
        (lambda: buffer.low_latency_combine(rows, indices, weights, handle, True), "use_logfmt"),
    ]:
        with pytest.raises(ferry.UnsupportedError, match=message):
            call()
    for call, message in [
        (lambda: buffer.low_latency_dispatch(x, indices, 8, 8), "tokens_per_rank is 8"),
        (lambda: buffer.low_latency_dispatch(x, indices, 36, 9), "not a multiple of 2"),
        (lambda: buffer.low_latency_dispatch(x, indices, 36, 8, use_ue8m0=True), "round_scale"),
        (lambda: buffer.combine(rows, handle), "not NormalHandle"),
        (lambda: buffer.dispatch(x), "num_tokens_per_expert"),
    ]:
        with pytest.raises(ferry.InvalidArgumentError, match=message):
            call()
