"""Gradients through quantised calls."""

import pytest
import torch
from process_pool import on_ranks
from reference import GlobalBatch, assert_equal, assert_near

import ferry


def compute_gradients(layer, data, **options):
    x, indices, weights = (tensor.clone() for tensor in data.get_inputs())
    x.requires_grad_(), weights.requires_grad_()
    output = layer(data.rank.group, x, indices, weights, **options)
    output.backward(x.detach().flip(1) * 2**-30)  # far below the range of FP8
    return output, x.grad, weights.grad


def run_layer(group, x, indices, weights, **options):
    received = group.dispatch(x, indices, weights, experts=8, capacity=256, **options)
    rows = received.dequantize() if "quantize" in options else received.rows
    return group.combine(2 * rows, received.route)


@pytest.mark.parametrize("column_major_scales", [False, True])
@on_ranks("2")
def test_gradient_passes_straight_through(rank, column_major_scales):
    data = GlobalBatch(rank, hidden=672)
    data.x *= torch.logspace(-2, 2, 672)  # so that each block has its own scale
    output, grad_x, grad_weights = compute_gradients(run_layer, data)
    for quantize in "fp8", "fp8_pow2", "fp8_ue8m0", "mxfp8", "nvfp4":
        options = {"quantize": quantize, "column_major_scales": column_major_scales}
        if quantize == "nvfp4":
            options["global_scale"] = torch.tensor(8.0, device=rank.device)
        results = compute_gradients(run_layer, data, **options)
        tolerance = 0.26 if quantize == "nvfp4" else 0.075
        torch.testing.assert_close(results[0], output, rtol=tolerance, atol=0)
        assert_equal(results[1], grad_x)
        assert_near(results[2], grad_weights, tolerance)


@on_ranks("2")
def test_compiled_gradient_passes_straight_through(rank):
    torch.compiler.reset()
    data, layer = GlobalBatch(rank), torch.compile(run_layer, fullgraph=True, backend="aot_eager")
    expected = compute_gradients(run_layer, data, quantize="fp8_pow2")
    results = compute_gradients(layer, data, quantize="fp8_pow2")
    for result, expected_result in zip(results, expected, strict=True):
        assert_equal(result, expected_result)


@on_ranks("2")
def test_rows_that_bypass_the_gradient_are_an_error(rank):
    def run_without_gradient(group, x, indices, weights):
        received = group.dispatch(x, indices, weights, experts=8, quantize="fp8")
        assert received.straight_through.untyped_storage().nbytes() == 2
        return group.combine(received.rows.bfloat16(), received.route)

    with pytest.raises(ferry.InvalidUsageError, match=r"received\.straight_through"):
        compute_gradients(run_without_gradient, GlobalBatch(rank))


def run_quantized_layer(group, x, indices, weights, quantize=None, grad_quantize=None):
    options = {"experts": 4 * group.ranks, "capacity": 256, "grad_quantize": grad_quantize}
    received = group.dispatch(x, indices, weights, **options)
    rows = received.rows * 1.7
    rows = rows.masked_fill(
        torch.arange(256, device=x.device)[:, None] >= received.offsets[-1], torch.nan
    )
    return group.combine(rows, received.route, quantize=quantize, grad_quantize=grad_quantize)


def compute_relative_error(actual, expected):
    return ((actual.double() - expected.double()).norm() / expected.double().norm()).item()


def count_sent_bytes(group):
    return sum(group.counters(peer).sent_bytes for peer in range(group.ranks))


@pytest.mark.parametrize("quantize", ["fp8", "mxfp8"])
@on_ranks("4", "2x2")
def test_quantized_combine_has_unquantized_gradients(rank, quantize):
    data = GlobalBatch(rank)
    expected = compute_gradients(run_quantized_layer, data)
    results = compute_gradients(run_quantized_layer, data, quantize=quantize)
    assert 0.005 < compute_relative_error(results[0], expected[0]) < 0.04
    assert_equal(results[1], expected[1])
    assert_equal(results[2], expected[2])


@pytest.mark.parametrize("is_compiled", [False, True])
@on_ranks("2")
def test_gradients_travel_quantized(rank, is_compiled):
    torch.compiler.reset()
    data, layer = GlobalBatch(rank, hidden=512), run_quantized_layer
    start_bytes = count_sent_bytes(rank.group)
    expected = compute_gradients(layer, data)
    rank.group.synchronize()
    unquantized_bytes = count_sent_bytes(rank.group) - start_bytes
    if is_compiled:
        layer = torch.compile(layer, fullgraph=True, backend="aot_eager")
    results = compute_gradients(layer, data, grad_quantize="mxfp8")
    rank.group.synchronize()
    assert count_sent_bytes(rank.group) - start_bytes < 1.76 * unquantized_bytes
    assert_equal(results[0], expected[0])
    assert 0.005 < compute_relative_error(results[1], expected[1]) < 0.04
    assert compute_relative_error(results[2], expected[2]) < 0.04


@on_ranks("2")
def test_invalid_formats_are_refused(rank):
    group, batch = rank.group, GlobalBatch(rank).get_inputs()
    with pytest.raises(ferry.InvalidArgumentError, match="quantize is 'nvfp4'"):
        run_quantized_layer(group, *batch, quantize="nvfp4")
    with pytest.raises(ferry.InvalidArgumentError, match="grad_quantize is 'fp8'"):
        run_quantized_layer(group, *batch, grad_quantize="fp8")
