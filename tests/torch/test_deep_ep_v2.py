"""DeepEP's ElasticBuffer, as vLLM, SGLang and torchtitan call it."""

import itertools

import pytest
import torch
import torch.distributed as dist
from process_pool import on_gpus, on_ranks
from reference import ForbidKernels, GlobalBatch, assert_equal

import ferry
from deep_ep import ElasticBuffer

MAX_TOKENS = 40
STREAM_OPTIONS = {}, {"async_with_compute_stream": True, "allocate_on_comm_stream": True}


def create_buffer(**options):
    return ElasticBuffer(
        dist.group.WORLD, num_max_tokens_per_rank=MAX_TOKENS, hidden=256, **options
    )


def wait_for_results(results):
    with results[-1]:
        return results[:-1]


def check_handle(handle, data, alignment, do_cpu_sync):
    rank, tokens = data.rank, data.get_recv_tokens()
    counts = torch.tensor(data.get_expert_counts())
    padded = -(-counts // alignment) * alignment
    ends = padded.cumsum(0) - (padded - counts if handle.do_expand else 0)
    assert_equal(handle.psum_num_recv_tokens_per_expert, ends.int())
    assert_equal(handle.num_unaligned_recv_tokens_per_expert, counts.int())
    by_rail = (data.src_ranks[tokens] % (rank.world_size // rank.node_count)).bincount()
    assert_equal(handle.psum_num_recv_tokens_per_scaleup_rank, by_rail.cumsum(0).int())
    assert handle.num_recv_tokens_per_expert_list == (padded.tolist() if do_cpu_sync else [])
    assert handle.num_recv_tokens == (len(tokens) if do_cpu_sync else rank.world_size * MAX_TOKENS)
    assert_equal(handle.topk_idx, data.get_shard(data.indices))
    global_tokens = (data.src_ranks * MAX_TOKENS + data.token_indices)[tokens]
    assert_equal(handle.recv_src_metadata[: len(tokens), 0], global_tokens.int())


@on_ranks("4", "2x2")
def test_compact(rank):
    buffer, data = create_buffer(), GlobalBatch(rank)
    assert buffer.get_logical_domain_size() == (rank.node_count, rank.world_size // rank.node_count)
    x, indices, weights = data.get_inputs()
    tokens = data.get_recv_tokens()
    statistics = torch.zeros(4, dtype=torch.int32, device=rank.device)
    for do_cpu_sync, stream_options in itertools.product((True, False), STREAM_OPTIONS):
        rows, recv_indices, recv_weights, handle = wait_for_results(
            buffer.dispatch(
                x,
                indices,
                weights,
                statistics,
                data.expert_count,
                None,
                8,
                do_cpu_sync=do_cpu_sync,
                **stream_options,
            )
        )
        assert len(rows) == handle.num_recv_tokens
        assert_equal(rows[: len(tokens)], data.x[tokens])
        assert_equal(recv_indices[: len(tokens)], data.get_local_indices()[tokens])
        assert (recv_indices[len(tokens) :] == -1).all()
        check_handle(handle, data, 8, do_cpu_sync)

        cached_rows, cached_indices, _, cached_handle = wait_for_results(
            buffer.dispatch(2 * x, handle=handle, **stream_options)
        )
        assert cached_handle is handle
        assert_equal(cached_rows[: len(tokens)], 2 * data.x[tokens])
        assert_equal(cached_indices, recv_indices)

        sums, combined_weights = wait_for_results(
            buffer.combine(rows, handle, recv_weights, x, **stream_options)
        )
        assert_equal(sums, data.get_shard(data.x * (1 + data.get_token_in_rank().sum(1, True))))
        assert_equal(combined_weights, data.get_shard(data.get_used_weights()))
    assert statistics.tolist() == [4 * count for count in data.get_expert_counts()]
    buffer.barrier(with_cpu_sync=True)

    dst_ranks, slots = (indices // 4).tolist(), handle.dst_buffer_slot_idx.tolist()
    for dst_rank in range(rank.world_size):
        rank_slots = [
            slots[t][token_ranks.index(dst_rank)]
            for t, token_ranks in enumerate(dst_ranks)
            if dst_rank in token_ranks
        ]
        assert rank_slots == list(range(len(rank_slots)))


@on_ranks("4", "2x2")
def test_expanded(rank):
    buffer, data = create_buffer(), GlobalBatch(rank)
    x, indices, weights = data.get_inputs()
    tokens = data.get_recv_tokens()
    for do_cpu_sync, alignment, stream_options in itertools.product(
        (True, False), (1, 16), STREAM_OPTIONS
    ):
        options = {
            "num_experts": data.expert_count,
            "expert_alignment": alignment,
            "do_expand": True,
        }
        options |= {
            "use_tma_aligned_col_major_sf": True,
            "do_cpu_sync": do_cpu_sync,
            **stream_options,
        }
        (rows, scales), recv_indices, row_weights, handle = wait_for_results(
            buffer.dispatch((x, 2 * weights), indices, weights, **options)
        )
        assert recv_indices is None
        assert len(rows) == handle.num_expanded_tokens
        assert scales.stride() == (1, -(-len(rows) // 4) * 4)
        check_handle(handle, data, alignment, do_cpu_sync)
        row_indices = handle.recv_src_metadata[: len(tokens), 2:].cpu().long()
        assert_equal(row_indices >= 0, data.get_local_indices()[tokens] >= 0)
        token, topk_index = (row_indices >= 0).nonzero().unbind(1)
        assert_equal(rows[row_indices[token, topk_index]], data.x[tokens[token]])
        assert_equal(scales[row_indices[token, topk_index]], 2 * data.weights[tokens[token]])
        assert_equal(
            row_weights[row_indices[token, topk_index]], data.weights[tokens[token], topk_index]
        )

        sums, combined_weights = wait_for_results(
            buffer.combine(rows, handle, row_weights, **stream_options)
        )
        assert_equal(sums, data.get_shard(data.x * (data.indices >= 0).sum(1, True)))
        assert_equal(combined_weights, data.get_shard(data.get_used_weights()))


@on_ranks("2", "2x2")
def test_single_reduction_rounds_once(rank):
    indices = torch.tensor([[0, 1, 2 * rank.world_size - 1]], device=rank.device)
    x = torch.zeros(1, 8, dtype=torch.bfloat16, device=rank.device)
    # BF16 has no 257, so rank 0's partial sum loses the 1.
    for is_allowed, expected in [(True, 0), (False, 1)]:
        buffer = create_buffer(allow_multiple_reduction=is_allowed)
        rows, _, _, handle, _ = buffer.dispatch(
            x, indices, num_experts=2 * rank.world_size, do_expand=True
        )
        rows[:] = -256
        if rank.index == 0:
            rows[: rank.world_size], rows[rank.world_size :] = 256, 1
        assert_equal(buffer.combine(rows, handle)[0], x + expected)


@pytest.mark.parametrize("is_expanded", [False, True])
@on_ranks("2")
def test_decode_runs_no_pytorch_kernel(rank, is_expanded):
    buffer, data = create_buffer(allow_multiple_reduction=False), GlobalBatch(rank)
    inputs = data.get_inputs()
    statistics = torch.zeros(4, dtype=torch.int32, device=rank.device) if is_expanded else None
    with ForbidKernels():
        rows, _, _, handle, _ = buffer.dispatch(
            *inputs, statistics, 8, expert_alignment=128, do_cpu_sync=False, do_expand=is_expanded
        )
        name = "expert" if is_expanded else "scaleup_rank"
        getattr(handle, f"psum_num_recv_tokens_per_{name}")
        sums = buffer.combine(rows, handle)[0]
    is_returned = data.indices >= 0 if is_expanded else data.get_token_in_rank()
    assert_equal(sums, data.get_shard(data.x * is_returned.sum(1, True)))
    check_handle(handle, data, 128, do_cpu_sync=False)
    assert statistics is None or statistics.tolist() == data.get_expert_counts()


@on_ranks("2")
def test_padding_is_zeroed_only_on_request(rank):
    buffer, data = create_buffer(), GlobalBatch(rank)
    allocate = buffer._endpoint.empty
    buffer._endpoint.empty = lambda *spec: allocate(*spec).fill_(7)
    x, indices, weights = data.get_inputs()
    is_padding = torch.arange(64) >= torch.tensor(data.get_expert_counts())[:, None]
    for do_zero_padding in False, True:
        options = {"do_expand": True, "do_zero_padding": do_zero_padding}
        rows, _, row_weights, handle, _ = buffer.dispatch(
            x, indices, weights, num_experts=8, expert_alignment=64, **options
        )
        for output in rows, row_weights, buffer.dispatch(x, handle=handle, **options)[0]:
            assert (output[is_padding.flatten()] == (0 if do_zero_padding else 7)).all()


@on_ranks("2")
def test_idle_rank(rank):
    buffer, data = create_buffer(), GlobalBatch(rank, token_counts=[0, 5])
    data.indices[data.indices >= 4] = -1
    x, indices, _ = data.get_inputs()
    rows, _, _, handle, _ = buffer.dispatch(x, indices, num_experts=8, do_expand=True)
    assert len(handle.recv_src_metadata) == len(data.get_recv_tokens())
    assert_equal(
        buffer.combine(rows, handle)[0], data.get_shard(data.x * (data.indices >= 0).sum(1, True))
    )


@on_gpus("2")
def test_decode_in_a_graph(rank):
    buffer, inputs = create_buffer(), GlobalBatch(rank).get_inputs()
    for seed, stream_options in enumerate(STREAM_OPTIONS, 1):
        options = {
            "num_experts": 8,
            "expert_alignment": 16,
            "do_expand": True,
            "do_cpu_sync": False,
        }
        with torch.cuda.graph(graph := torch.cuda.CUDAGraph()):
            rows, _, _, handle = wait_for_results(
                buffer.dispatch(*inputs, **options, **stream_options)
            )
            sums, _ = wait_for_results(buffer.combine(rows, handle, **stream_options))
        graph.replay()
        check_handle(handle, GlobalBatch(rank, seed=seed - 1), 16, do_cpu_sync=False)
        data = GlobalBatch(rank, seed=seed)
        torch._foreach_copy_(inputs, data.get_inputs())
        graph.replay()
        assert_equal(sums, data.get_shard(data.x * (data.indices >= 0).sum(1, True)))
        check_handle(handle, data, 16, do_cpu_sync=False)


@on_ranks("4", "2x2")
def test_expanded_capacity_holds_duplicate_indices(rank):
    buffer, data = create_buffer(), GlobalBatch(rank, [MAX_TOKENS] * rank.world_size, topk=8)
    data.indices[data.token_indices >= 2] = 0
    x, indices, _ = data.get_inputs()
    rows, _, _, handle, _ = buffer.dispatch(
        x, indices, num_experts=data.expert_count, do_expand=True, do_cpu_sync=False
    )
    expected = data.get_shard(data.x * (data.indices >= 0).sum(1, True))
    assert_equal(buffer.combine(rows, handle)[0], expected)
    buffer.destroy()


@pytest.mark.parametrize("is_inference", [False, True])
@on_ranks("2")
def test_counts_after_received_indices_are_changed(rank, is_inference):
    buffer, data = create_buffer(), GlobalBatch(rank)
    x, indices, _ = data.get_inputs()
    statistics = torch.zeros(4, dtype=torch.int32, device=rank.device)
    with torch.inference_mode(is_inference):
        _, recv_indices, _, handle, _ = buffer.dispatch(
            x, indices, num_experts=8, do_cpu_sync=False
        )
        recv_indices += 4
        with pytest.raises(ferry.InvalidUsageError, match="changed in place"):
            _ = handle.psum_num_recv_tokens_per_expert
        buffer.dispatch(x, handle=handle, cumulative_local_expert_recv_stats=statistics)
    assert statistics.tolist() == data.get_expert_counts()


@on_gpus("2")
def test_barrier_orders_the_communication_stream(rank):
    buffer, flag = create_buffer(), torch.zeros(1, device=rank.device)
    buffer.barrier(with_cpu_sync=True)
    with torch.cuda.stream(buffer.get_comm_stream()):
        torch.cuda._sleep(10**8)
        flag.fill_(1)
    buffer.barrier()
    assert flag.item() == 1


@on_ranks("2")
def test_invalid_arguments(rank):
    buffer, (x, indices, _) = create_buffer(), GlobalBatch(rank).get_inputs()
    *_, handle, event = buffer.dispatch(x, indices, num_experts=8)
    assert handle.topk_idx.data_ptr() != indices.data_ptr()
    for arguments, message in [
        ({"topk_idx": indices}, "needs topk_idx and num_experts"),
        ({"topk_idx": indices, "num_experts": 8, "num_max_tokens_per_rank": 4}, "per_rank is 4"),
        ({"topk_idx": indices, "num_experts": 8, "expert_alignment": 0}, "alignment is 0"),
        ({"topk_idx": indices, "num_experts": 2**32 + 8}, "num_experts is 4294967304"),
        ({"handle": handle, "num_sms": -(2**32)}, "num_sms is -4294967296"),
        ({"handle": handle, "do_cpu_sync": True}, "takes neither"),
        ({"handle": handle, "do_expand": True}, "do_expand is True"),
        ({"handle": "route"}, "handle is a str"),
    ]:
        with pytest.raises(ferry.InvalidArgumentError, match=message):
            buffer.dispatch(x, **arguments)
    with pytest.raises(ferry.InvalidUsageError, match="not asynchronous"):
        event.current_stream_wait()
    with pytest.raises(ferry.UnsupportedError, match="Engram"):
        create_buffer(num_bytes=1 << 22, num_cpu_bytes=1 << 21)
