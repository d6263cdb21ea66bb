"""Combine applies the weights that dispatch was given, so it rejects changed ones."""

import pytest
import torch
from process_pool import on_ranks
from reference import GlobalBatch, assert_equal

import ferry


def scale_in_place(received):
    received.weights.mul_(2)


def scale_a_view(received):
    received.weights[1:] *= 2


def assign_weights(received):
    received.weights = 2 * received.weights


@pytest.mark.parametrize("mode", ["enable_grad", "no_grad", "inference_mode"])
@on_ranks("2")
def test_eager_combine_rejects_changed_weights(rank, mode):
    group, data = rank.group, GlobalBatch(rank)
    x, indices, weights = data.get_inputs()
    weights.requires_grad_()
    with getattr(torch, mode)():
        for change_weights in scale_in_place, scale_a_view, assign_weights:
            received = group.dispatch(x, indices, weights, experts=8)
            route = received.route
            assert received.weights.sum() > 0
            assert_equal(group.combine(received.rows, route), data.compute_weighted_sum())
            change_weights(received)
            with pytest.raises(ferry.InvalidArgumentError, match=r"received\.weights was changed"):
                group.combine(received.rows, route)
            output = group.combine(received.rows, route, weighted=False)
            assert_equal(output, data.get_shard(data.x * (data.indices >= 0).sum(1, True)))


@pytest.mark.parametrize("mode", ["enable_grad", "inference_mode"])
@pytest.mark.parametrize("compiled_steps", ["all", "dispatch", "combine"])
@on_ranks("2")
def test_compiled_combine_rejects_changed_weights(rank, compiled_steps, mode):
    torch.compiler.reset()
    group, data = rank.group, GlobalBatch(rank)

    def dispatch(batch):
        return group.dispatch(*batch, experts=8, capacity=256)

    def combine(received):
        return group.combine(received.rows, received.route)

    def change_weights(received, is_changed):
        if is_changed:
            scale_in_place(received)
        return received

    def run_layer(batch, is_changed):
        def compile_step(function):
            return torch.compile(function, fullgraph=True, backend="aot_eager")

        if compiled_steps == "all":
            return compile_step(lambda: combine(change_weights(dispatch(batch), is_changed)))()
        if compiled_steps == "dispatch":
            return combine(compile_step(lambda: change_weights(dispatch(batch), is_changed))())
        received = dispatch(batch)
        return compile_step(lambda: combine(change_weights(received, is_changed)))()

    with getattr(torch, mode)():
        assert_equal(run_layer(data.get_inputs(), False), data.compute_weighted_sum())
        # Dynamo wraps an exception that is raised while it traces.
        with pytest.raises(RuntimeError, match=r"received\.weights was changed"):
            run_layer(data.get_inputs(), True)
