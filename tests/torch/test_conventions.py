"""What PyTorch's users expect of any library: meshes, copies, pickles, modes and the profiler."""

import copy
import functools
import io
import pickle

import pytest
import torch
import torch.distributed as dist
from process_pool import on_ranks
from reference import GlobalBatch, assert_equal
from torch._subclasses import FakeTensor, FakeTensorMode
from torch.distributed.device_mesh import init_device_mesh
from torch.utils.checkpoint import (
    CheckpointPolicy,
    checkpoint,
    create_selective_checkpoint_contexts,
)

import ferry


class Layer(torch.nn.Module):
    def __init__(self, group):
        super().__init__()
        self.group = group

    def forward(self, x, indices, weights, expert_count, **options):
        received = self.group.dispatch(x, indices, weights, experts=expert_count, **options)
        if "split" in options:
            options["split"].finish()
        return self.group.combine(received.rows, received.route)


def check_layer(rank, layer, **options):
    data = GlobalBatch(rank)
    output = layer(*data.get_inputs(), data.expert_count, **options)
    assert_equal(output, data.compute_weighted_sum())


def create_mesh(rank):
    return init_device_mesh(torch.device(rank.device).type, (2, 2), mesh_dim_names=("ep", "dp"))


@on_ranks("4")
def test_mesh_dimension_names_the_ranks(rank):
    mesh = create_mesh(rank)
    with pytest.raises(ferry.InvalidArgumentError, match="2 dimensions"):
        rank.create_group(mesh)
    with rank.create_group(mesh["ep"]) as group:
        x = torch.full((1, 8), float(rank.index), device=rank.device)
        indices = torch.tensor([[0, 1]], device=rank.device)
        received = group.dispatch(x, indices, experts=2)
        assert received.rows[:, 0].tolist() == [rank.index % 2, rank.index % 2 + 2]


@on_ranks("2")
def test_equal_arguments_share_a_group(rank):
    options = {"device": rank.device, "arena_bytes": 0}
    with ferry.get_group(**options) as group:
        assert ferry.get_group(dist.group.WORLD, **options) is group
        with ferry.get_group(**options, timeout=30) as other:
            assert other is not group
    with ferry.get_group(**options) as recreated:
        check_layer(rank, Layer(recreated))


@on_ranks("2")
def test_copied_module_shares_the_group(rank):
    layer = copy.deepcopy(Layer(rank.group))
    assert layer.group is rank.group is copy.copy(rank.group)
    check_layer(rank, layer)


@on_ranks("2")
def test_saved_module_creates_its_group_at_first_use(rank):
    file = io.BytesIO()
    torch.save(torch.nn.ModuleList([Layer(rank.group), Layer(rank.group)]), file)
    if rank.index == 0:  # none of this is collective
        unused = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
        torch.save(unused, io.BytesIO())
        assert not hasattr(unused[0].group, "shape")
        unused[0].group.destroy()
    layers = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    with layers[0].group as group:
        assert group is layers[1].group
        check_layer(rank, layers[0], capacity=256, split=ferry.Batch())
        assert group.memory_bytes == rank.group.memory_bytes
    check_layer(rank, Layer(rank.group))


@on_ranks("4")
def test_any_rank_loads_another_ranks_file(rank):
    with rank.create_group(create_mesh(rank)["ep"]) as group:
        files = [pickle.dumps(group)]
    dist.broadcast_object_list(files, 0, rank.gloo, torch.device("cpu"))
    with pickle.loads(files[0]) as group:
        assert (group.rank, group.ranks) == (rank.index // 2, 2)


def test_saved_group_names_the_missing_ranks():
    options = {"device": "cpu", "split": None}
    for rank_offsets, message in ([0, 2], r"offsets \[0, 2\]"), (None, "Peers"):
        group = ferry.Group.__new__(ferry.Group)
        group.__setstate__({"rank_offsets": rank_offsets, "options": options})
        with pytest.raises(ferry.InvalidUsageError, match=message):
            group.synchronize()


@pytest.mark.parametrize("capacity", [None, 256])
@on_ranks("2")
def test_selective_checkpointing_saves_the_calls(rank, capacity):
    data, layer = GlobalBatch(rank), Layer(rank.group)
    x, indices, weights = data.get_inputs()

    def run_layer(x, weights):
        return layer(x, indices, weights, data.expert_count, capacity=capacity).float().square()

    def select_policy(context, operator, *args, **kwargs):
        is_saved = operator.namespace == "ferry"
        return CheckpointPolicy.MUST_SAVE if is_saved else CheckpointPolicy.PREFER_RECOMPUTE

    def run_step(function):
        inputs = x.clone().requires_grad_(), weights.clone().requires_grad_()
        initial_bytes = rank.group.counters(1 - rank.index).sent_bytes
        output = function(*inputs)
        gradients = torch.autograd.grad(output.sum(), inputs)
        rank.group.synchronize()
        return gradients, rank.group.counters(1 - rank.index).sent_bytes - initial_bytes

    run_checkpointed = functools.partial(checkpoint, run_layer, use_reentrant=False)
    contexts = functools.partial(create_selective_checkpoint_contexts, select_policy)
    expected_gradients, expected_bytes = run_step(run_layer)
    gradients, sent_bytes = run_step(functools.partial(run_checkpointed, context_fn=contexts))
    assert sent_bytes == expected_bytes < run_step(run_checkpointed)[1]
    for actual, expected in zip(gradients, expected_gradients, strict=True):
        assert_equal(actual, expected)


@on_ranks("2")
def test_fake_tensors_send_nothing(rank):
    data, layer = GlobalBatch(rank), Layer(rank.group)
    inputs = data.get_inputs()
    if rank.index == 0:
        with FakeTensorMode() as mode:
            x, indices, weights = map(mode.from_tensor, inputs)
            output = layer(x.requires_grad_(), indices, weights, data.expert_count, capacity=256)
            output.sum().backward()
        assert isinstance(output, FakeTensor)
        assert output.shape == x.grad.shape == inputs[0].shape
    check_layer(rank, layer)


@on_ranks("2")
def test_calls_are_named_in_the_profiler(rank):
    layer = Layer(rank.group)
    with torch.profiler.profile(activities=[torch.profiler.ProfilerActivity.CPU]) as profile:
        check_layer(rank, layer, split=ferry.Batch())
    names = [event.name for event in profile.events() if event.name.startswith("ferry.")]
    assert names == ["ferry.count", "ferry.dispatch", "ferry.finish", "ferry.combine"]
