"""The drop-in compiles to one graph, whose results are those of eager calls."""

import pytest
import torch
import torch.distributed as dist
from process_pool import on_ranks
from reference import GlobalBatch, assert_equal

import deep_ep

EXPERT_COUNT, MAX_TOKENS = 8, 64


def mask_unused_rows(rows, is_used):
    return torch.where(is_used[..., None], rows.float(), 0)


def check_compiled(rank, run_layer):
    """`run_layer` also updates statistics. The second token count must not recompile it."""
    torch.compiler.reset()
    compiled = torch.compile(run_layer, fullgraph=True, backend="aot_eager")
    for step, token_counts in enumerate(([24, 27], [31, 14])):
        inputs = GlobalBatch(rank, token_counts, seed=step).get_inputs()
        for tensor in inputs:
            torch._dynamo.maybe_mark_dynamic(tensor, 0)
        stats, expected_stats = (torch.ones(4, dtype=torch.int32, device=rank.device) for _ in "ab")
        with torch.compiler.set_stance("fail_on_recompile" if step else "default"):
            outputs = compiled(*inputs, stats)
        for output, expected in zip(outputs, run_layer(*inputs, expected_stats), strict=True):
            assert_equal(torch.as_tensor(output), expected)
        assert_equal(stats, expected_stats)


def create_low_latency_buffer():
    return deep_ep.Buffer(dist.group.WORLD, 0, 64 << 20, low_latency_mode=True)


@pytest.mark.parametrize("use_fp8", [False, True])
@on_ranks("2")
def test_low_latency(rank, use_fp8):
    buffer = create_low_latency_buffer()

    def run_layer(x, indices, weights, stats):
        rows, counts, handle, _, hook = buffer.low_latency_dispatch(
            x, indices, MAX_TOKENS, EXPERT_COUNT, stats, use_fp8=use_fp8, return_recv_hook=True
        )
        hook()
        if use_fp8:
            rows = (rows[0].float() * rows[1].repeat_interleave(128, -1)).bfloat16()
        out = torch.empty_like(x)
        _, event, _ = buffer.low_latency_combine(
            rows, indices, weights, handle, async_finish=True, out=out
        )
        event.current_stream_wait()
        is_used = torch.arange(rows.shape[1], device=x.device) < counts[:, None]
        return out, counts, mask_unused_rows(rows, is_used)

    check_compiled(rank, run_layer)


@pytest.mark.parametrize("num_worst_tokens", [0, 2 * MAX_TOKENS])
@on_ranks("2")
def test_normal(rank, num_worst_tokens):
    buffer = deep_ep.Buffer(dist.group.WORLD, 64 << 20)

    def run_layer(x, indices, weights, stats):
        per_rank, _, per_expert, mask, event = buffer.get_dispatch_layout(
            indices, EXPERT_COUNT, buffer.capture(), async_finish=True
        )
        _, row_indices, row_weights, counts, handle, event = buffer.dispatch(
            x,
            num_tokens_per_expert=per_expert,
            topk_idx=indices,
            topk_weights=weights,
            expert_alignment=4,
            num_worst_tokens=num_worst_tokens,
            previous_event=event,
            async_finish=True,
        )
        event.current_stream_wait()
        rows, *_ = buffer.dispatch(2 * x, handle)
        tokens, token_weights, _ = buffer.combine(rows, handle, row_weights, bias=x)
        return tokens, token_weights, row_indices, counts, per_rank, per_expert, mask

    check_compiled(rank, run_layer)


@pytest.mark.parametrize("do_cpu_sync", [False, True])
@pytest.mark.parametrize("do_expand", [False, True])
@on_ranks("2")
def test_elastic(rank, do_expand, do_cpu_sync):
    buffer = deep_ep.EPBuffer(dist.group.WORLD, None, MAX_TOKENS, 256, 4)

    def run_layer(x, indices, weights, stats):
        (_, scales), _, row_weights, handle = buffer.dispatch(
            (x.to(torch.float8_e4m3fn), weights),
            indices,
            weights,
            stats,
            EXPERT_COUNT,
            expert_alignment=4,
            async_with_compute_stream=True,
            do_cpu_sync=do_cpu_sync,
            do_expand=do_expand,
            defer_epilogue=True,
        ).wait()
        rows, *_ = buffer.dispatch(2 * x, handle=handle, do_expand=do_expand)
        tokens, token_weights, _ = buffer.combine(rows, handle, row_weights)
        counts = handle.num_recv_tokens_per_expert_list, handle.psum_num_recv_tokens_per_expert
        return tokens, token_weights, buffer.combine(scales, handle)[0], *counts

    check_compiled(rank, run_layer)


@on_ranks("2")
def test_handles_pass_between_compiled_and_eager_code(rank):
    torch.compiler.reset()
    buffer, batch = create_low_latency_buffer(), GlobalBatch(rank)
    x, indices, weights = batch.get_inputs()
    calls = buffer.low_latency_dispatch, buffer.low_latency_combine
    compiled = [torch.compile(call, fullgraph=True, backend="aot_eager") for call in calls]
    for dispatch, combine in (compiled[0], calls[1]), (calls[0], compiled[1]):
        rows, _, handle, _, _ = dispatch(x, indices, MAX_TOKENS, EXPERT_COUNT, use_fp8=False)
        assert_equal(combine(rows, indices, weights, handle)[0], batch.compute_weighted_sum())
