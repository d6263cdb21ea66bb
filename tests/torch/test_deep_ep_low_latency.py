"""DeepEP's low-latency calls with padding, reused inputs, unusual tensors and mismatched ranks."""

import warnings

import pytest
import torch
import torch.distributed as dist
from process_pool import on_ranks
from reference import ForbidKernels, GlobalBatch, assert_equal, copy_to_odd_offset

import ferry
from deep_ep import Buffer, Config
from ferry.deep_ep._low_latency_groups import _compute_split_limits

MAX_TOKENS = 36


def create_buffer(rank, num_rdma_bytes=32 << 20):
    return Buffer(rank.gloo, 0, num_rdma_bytes, low_latency_mode=True, explicitly_destroy=True)


def run_hook(results):
    *outputs, _, hook = results
    if hook:
        hook()
    return outputs


def run_dispatch(buffer, x, indices, max_tokens=MAX_TOKENS, **options):
    expert_count = 4 * buffer.group_size
    return run_hook(
        buffer.low_latency_dispatch(x, indices, max_tokens, expert_count, use_fp8=False, **options)
    )


def run_layer(buffer, x, indices, weights, max_tokens=MAX_TOKENS, **options):
    rows, _, handle = run_dispatch(buffer, x, indices, max_tokens, **options)
    return run_hook(buffer.low_latency_combine(rows, indices, weights, handle, **options))[0]


@pytest.mark.parametrize("has_hook", [False, True])
@on_ranks("4", "2x2")
def test_padding_that_names_one_expert_in_every_entry(rank, has_hook):
    buffer, data = create_buffer(rank), GlobalBatch(rank, [MAX_TOKENS] * rank.world_size, topk=8)
    data.indices[data.token_indices == 3] = 5  # real tokens may have duplicates too
    is_padding = data.token_indices >= 4
    expected = data.compute_weighted_sum()[:4]
    data.x[is_padding] = data.weights[is_padding] = torch.nan
    data.indices[is_padding] = 0
    x, indices, weights = data.get_inputs()
    assert_equal(run_layer(buffer, x, indices, weights, return_recv_hook=has_hook)[:4], expected)

    _, counts, handle = run_dispatch(buffer, x, indices)
    is_routed = (data.get_local_indices()[:, :, None] == torch.arange(4)).any(1)
    assert_equal(counts, is_routed.sum(0).int())
    source_counts = is_routed.view(rank.world_size, MAX_TOKENS, 4).sum(1).T
    assert_equal(handle[1], (source_counts.cumsum(1) - source_counts) << 32 | source_counts)
    buffer.destroy()


@on_ranks("2")
def test_padding_with_an_invalid_index(rank):
    buffer, data = create_buffer(rank), GlobalBatch(rank)
    expected = data.compute_weighted_sum()[:20]
    data.indices[20:24] = 12345
    assert_equal(run_layer(buffer, *data.get_inputs())[:20], expected)
    with pytest.raises(ferry.InvalidIndexError):
        buffer.synchronize()
    buffer.destroy()


@on_ranks("2", "2x2")
def test_inputs_are_reusable_before_the_hook(rank):
    buffer, data = create_buffer(rank), GlobalBatch(rank)
    x, indices, weights = (tensor.clone() for tensor in data.get_inputs())
    rows, _, handle, _, hook = buffer.low_latency_dispatch(
        x, indices, MAX_TOKENS, data.expert_count, use_fp8=False, return_recv_hook=True
    )
    x.fill_(7)
    hook()
    output, _, hook = buffer.low_latency_combine(
        rows, indices, weights, handle, return_recv_hook=True
    )
    for tensor in rows, indices, weights:
        tensor.fill_(7)
    hook()
    assert_equal(output, data.compute_weighted_sum())
    buffer.destroy()


@pytest.mark.parametrize("has_hook", [False, True])
@on_ranks("2", "2x2")
def test_combine_skips_entries_that_are_now_negative(rank, has_hook):
    buffer = create_buffer(rank)
    for is_in_place in False, True:
        data = GlobalBatch(rank)
        x, indices, weights = (tensor.clone() for tensor in data.get_inputs())
        rows, _, handle = run_dispatch(buffer, x, indices)
        for expert in range(data.experts_per_rank):
            topk_positions = data.get_expert_entries(expert)[1]
            rows[expert, (topk_positions == 1).nonzero().flatten()] = torch.nan
        indices = indices if is_in_place else indices.int()
        indices[:, 1] = -1
        (output,) = run_hook(
            buffer.low_latency_combine(rows, indices, weights, handle, return_recv_hook=has_hook)
        )
        data.indices[:, 1] = -1
        assert_equal(output, data.compute_weighted_sum())
    buffer.destroy()


@pytest.mark.parametrize("has_hook", [False, True])
@on_ranks("2")
def test_fp16_views_and_bf16_weights(rank, has_hook):
    buffer, data = create_buffer(rank), GlobalBatch(rank, dtype=torch.float16)
    x, indices, weights = map(copy_to_odd_offset, data.get_inputs())
    for out in copy_to_odd_offset(x), x.T.contiguous().T:
        rows, _, handle = run_dispatch(buffer, x, indices, return_recv_hook=has_hook)
        buffer.get_next_low_latency_combine_buffer(handle).copy_(rows)
        options = {"zero_copy": True, "out": out, "return_recv_hook": has_hook}
        (output,) = run_hook(
            buffer.low_latency_combine(rows, indices, weights.bfloat16(), handle, **options)
        )
        assert output is out
        assert_equal(out, data.compute_weighted_sum())
    buffer.destroy()


@pytest.mark.parametrize("has_hook", [False, True])
@on_ranks("2", "2x2")
def test_calls_run_no_pytorch_kernel(rank, has_hook):
    buffer, data = create_buffer(rank), GlobalBatch(rank)
    statistics = torch.ones(4, dtype=torch.int32, device=rank.device)
    with torch.inference_mode():
        x, indices, weights = (tensor.clone() for tensor in data.get_inputs())
        other_indices = indices.int()
        with ForbidKernels():
            rows, _, handle = run_dispatch(
                buffer,
                x,
                indices,
                cumulative_local_expert_recv_stats=statistics,
                return_recv_hook=has_hook,
            )
            (output,) = run_hook(
                buffer.low_latency_combine(
                    rows, other_indices, weights, handle, return_recv_hook=has_hook
                )
            )
    assert_equal(output, data.compute_weighted_sum())
    assert (statistics - 1).tolist() == data.get_expert_counts()
    with pytest.raises(ferry.InvalidArgumentError, match="recv_stats has stride 2"):
        run_dispatch(
            buffer, x, indices, cumulative_local_expert_recv_stats=statistics.repeat(2)[::2]
        )
    buffer.destroy()


@on_ranks("2")
def test_hook_beyond_the_split_limit_warns_once(rank):
    buffer, data = create_buffer(rank, 0), GlobalBatch(rank, hidden=4096)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            output = run_layer(buffer, *data.get_inputs(), max_tokens=512, return_recv_hook=True)
            assert_equal(output, data.compute_weighted_sum())
    assert ["num_rdma_bytes=0" in str(warning.message) for warning in caught] == [True]
    buffer.destroy()


@pytest.mark.parametrize("shape", [(128, 7168, 8), (512, 2048, 4), (1024, 7168, 8)], ids=str)
@on_ranks("2", "2x1", "4x1", devices=("cpu",))
def test_size_hint_allows_a_hook(rank, shape):
    max_tokens, hidden, topk = shape
    buffer = create_buffer(rank, Buffer.get_low_latency_rdma_size_hint(max_tokens, hidden, 2, 8))
    data = GlobalBatch(rank, hidden=hidden, topk=topk)
    with warnings.catch_warnings():
        warnings.simplefilter("error")
        output = run_layer(buffer, *data.get_inputs(), max_tokens, return_recv_hook=True)
    assert_equal(output, data.compute_weighted_sum())
    buffer.destroy()


@pytest.mark.parametrize(("max_tokens", "deep_ep_gib"), [(128, 1.8), (1024, 14.2)])
def test_memory_beside_the_arena_is_below_deep_ep(max_tokens, deep_ep_gib):
    for nodes in range(1, 41):
        hint = Buffer.get_low_latency_rdma_size_hint(max_tokens, 7168, 8 * nodes, 256)
        byte_count = ferry.group_bytes(8, nodes, arena_bytes=0, split=_compute_split_limits(hint))
        assert byte_count < deep_ep_gib * 2**30 / (4 if nodes <= 8 else 1), f"{nodes} nodes"


@on_ranks("2")
def test_buffer_needs_no_process_group_after_its_constructor(rank):
    def allgather(local_data):
        assert is_constructing
        dist.all_gather_object(gathered := [None] * 2, local_data, rank.gloo)
        return gathered

    is_constructing = True
    buffer = Buffer(
        ferry.Peers(rank.index, 2, allgather), low_latency_mode=True, enable_shrink=True
    )
    is_constructing = False
    for hidden, topk in (128, 2), (1024, 6):
        data = GlobalBatch(rank, hidden=hidden, topk=topk, experts_per_rank=4)
        output = run_layer(buffer, *data.get_inputs(), return_recv_hook=True)
        assert_equal(output, data.compute_weighted_sum())
        buffer.low_latency_clean_mask_buffer()
    data = GlobalBatch(rank, experts_per_rank=3)
    x, indices, _ = data.get_inputs()
    _, _, per_expert, in_rank, _ = buffer.get_dispatch_layout(indices, data.expert_count)
    counts = buffer.dispatch(x, is_token_in_rank=in_rank, num_tokens_per_expert=per_expert)[3]
    assert counts == data.get_expert_counts()
    buffer.destroy()


@on_ranks("2")
def test_errors_name_mismatched_arguments(rank):
    with pytest.raises(ferry.InvalidUsageError, match="disagree on low_latency_mode"):
        Buffer(rank.gloo, low_latency_mode=rank.index == 0)
    with pytest.raises(ferry.InvalidUsageError, match="disagree on num_rdma_bytes"):
        create_buffer(rank, rank.index << 30)

    buffer, (x, indices, _) = create_buffer(rank), GlobalBatch(rank).get_inputs()

    def run_mismatched_dispatch():
        run_dispatch(buffer, x, indices, MAX_TOKENS + rank.index)
        buffer.synchronize()

    with pytest.raises(ferry.InvalidUsageError, match="on num_max_dispatch_tokens_per_rank"):
        run_mismatched_dispatch()
    buffer.destroy()


@on_ranks("2")
def test_integers_are_not_truncated(rank):
    buffer, (x, indices, _) = create_buffer(rank), GlobalBatch(rank).get_inputs()
    per_expert = buffer.get_dispatch_layout(indices, 8)[2]
    normal_args = {"topk_idx": indices, "num_tokens_per_expert": per_expert}
    for call, parameter in [
        (lambda: run_dispatch(buffer, x, indices, 2**32 + 36), "num_max_dispatch_tokens_per_rank"),
        (lambda: buffer.get_dispatch_layout(indices, 2**32 + 8), "num_experts"),
        (
            lambda: buffer.dispatch(x, **normal_args, num_worst_tokens=2**64 + 99),
            "num_worst_tokens",
        ),
        (lambda: buffer.dispatch(x, **normal_args, config=Config(4 - 2**32)), "num_sms"),
        (lambda: Buffer(rank.gloo, 2**64), "num_nvl_bytes"),
    ]:
        with pytest.raises(ferry.InvalidArgumentError, match=f"{parameter} is "):
            call()
    buffer.destroy()
