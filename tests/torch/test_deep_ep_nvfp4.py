"""The drop-in's NVFP4 dispatches, with the arguments and layouts of vLLM and SGLang."""

import pytest
import torch
from process_pool import on_ranks
from reference import GlobalBatch, assert_equal
from test_deep_ep_low_latency import create_buffer, run_hook

import ferry

MAX_TOKENS = 72  # on two ranks, an expert's rows are a tile of 128 and part of another


def unswizzle(scales, row_count):
    """[32, 4, row tiles, 4, column tiles, experts] to [experts, rows, scales], from the bytes."""
    tile_count, word_count, expert_count = scales.shape[2], *scales.shape[4:]
    memory = scales.permute(5, 2, 4, 0, 1, 3)
    assert memory.is_contiguous()
    rows, columns = torch.arange(row_count)[:, None], torch.arange(4 * word_count)
    offsets = (rows // 128 * word_count + columns // 4) * 512
    offsets += rows % 32 * 16 + rows % 128 // 32 * 4 + columns % 4
    assert tile_count == -(-row_count // 128)
    return memory.view(torch.uint8).cpu().view(expert_count, -1)[:, offsets]


def create_batch(rank):
    """Nearly all tokens select expert 0."""
    data = GlobalBatch(rank, [MAX_TOKENS, MAX_TOKENS - 1])
    data.indices[data.indices == 0] = -1
    data.indices[:, 0] = 0
    return data


@pytest.mark.parametrize("has_hook", [False, True])
@on_ranks("2")
def test_use_nvfp4_quantizes_and_swizzles(rank, has_hook):
    buffer, data = create_buffer(rank), create_batch(rank)
    x, indices, _ = data.get_inputs()
    x = x * torch.rand_like(x)
    global_scale = torch.full((8,), 37.0, device=rank.device)  # vLLM has one for each expert
    options = {"use_nvfp4": True, "x_global_scale": global_scale, "return_recv_hook": has_hook}
    (rows, scales), counts, _ = run_hook(
        buffer.low_latency_dispatch(x, indices, MAX_TOKENS, 8, **options)
    )
    assert rows.shape == (2 * MAX_TOKENS, 128, 4)
    assert scales.dtype is torch.float8_e4m3fn
    options = {"capacity": 2 * MAX_TOKENS, "strided": True, "global_scale": global_scale[0]}
    expected = rank.group.dispatch(x, indices, experts=8, quantize="nvfp4", **options)
    assert_equal(counts, expected.counts)
    scales = unswizzle(scales, 2 * MAX_TOKENS)
    for expert, count in enumerate(counts.tolist()):
        assert_equal(rows[:count, :, expert], expected.rows[expert, :count])
        assert_equal(scales[expert, :count], expected.scales.view(torch.uint8)[expert, :count])
    buffer.destroy()


@pytest.mark.parametrize("mode", ["return_recv_hook", "async_finish"])
@pytest.mark.parametrize(("is_swizzled", "has_token_scales"), [(True, True), (False, False)])
@on_ranks("2")
def test_dispatch_fp4_moves_rows_and_scales(rank, mode, is_swizzled, has_token_scales):
    buffer, data = create_buffer(rank), create_batch(rank)
    generator = torch.Generator().manual_seed(0)
    all_bytes = torch.randint(256, (len(data.x), 128 + 16), generator=generator).byte()
    all_token_scales = torch.rand(len(data.x), generator=generator)
    (_, indices, weights), x = data.get_inputs(), data.get_shard(all_bytes)
    (rows, scales, token_scales), counts, handle, event, hook = buffer.low_latency_dispatch_fp4(
        x[:, :128],
        x[:, 128:],
        indices,
        MAX_TOKENS,
        8,
        per_token_scale=data.get_shard(all_token_scales) if has_token_scales else None,
        swizzle_scales=is_swizzled,
        **{mode: True},
    )
    hook() if hook else event.current_stream_wait()
    assert (token_scales is not None) == has_token_scales
    scales = unswizzle(scales, 2 * MAX_TOKENS) if is_swizzled else scales
    results = buffer.get_next_low_latency_combine_buffer(handle)
    for expert, count in enumerate(counts.tolist()):
        tokens, _ = data.get_expert_entries(expert)
        assert_equal(rows[expert, :count], all_bytes[tokens, :128])
        assert_equal(scales[expert, :count], all_bytes[tokens, 128:])
        if has_token_scales:
            assert_equal(token_scales[expert, :count], all_token_scales[tokens])
        results[expert, :count] = data.x[tokens]
    output, _, _ = buffer.low_latency_combine(results, indices, weights, handle)
    assert_equal(output, data.compute_weighted_sum())
    buffer.destroy()


@on_ranks("2")
def test_empty_and_invalid_fp4_inputs(rank):
    buffer = create_buffer(rank)
    x = torch.zeros(0, 128, dtype=torch.uint8, device=rank.device)
    indices, token_scales = x[:, :4].long(), x[:, 0].float()
    _, counts, *_ = buffer.low_latency_dispatch_fp4(x, x[:, :16], indices, 8, 8, token_scales)
    assert not counts.any()
    for inputs, message in (
        ((x, x[:, :8], indices, 8, 8), r"x_scales is torch.uint8 \[0, 8\]"),
        ((x[:, :16], x[:, :2], indices, 8, 8), "hidden is 32"),
        ((x.bfloat16(), x[:, :16], indices, 8, 8), "x is torch.bfloat16"),
        ((x, x[:, :16], indices, 8, 8, token_scales.half()), "per_token_scale is torch.float16"),
    ):
        with pytest.raises(ferry.InvalidArgumentError, match=message):
            buffer.low_latency_dispatch_fp4(*inputs)
    buffer.destroy()
