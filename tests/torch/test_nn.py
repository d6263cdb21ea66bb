"""ferry.nn.MoE against a dense implementation in one process."""

import copy
import io
import runpy
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from process_pool import on_gpus, on_ranks
from reference import assert_near
from torch.distributed.device_mesh import init_device_mesh
from torch.distributed.fsdp import MixedPrecisionPolicy, fully_shard
from torch.distributed.tensor import DTensor

import ferry

HIDDEN, INTERMEDIATE, TOPK = 32, 16, 2
ROUTING = {"scoring": "sigmoid", "scale": 2.5}


def create_layer(rank, group=None, experts=8, **options):
    torch.manual_seed(0)
    options = {"shared_intermediate": 24, "device": rank.device, **ROUTING, **options}
    group = rank.group if group is None else group
    return ferry.nn.MoE(HIDDEN, INTERMEDIATE, experts, TOPK, group=group, **options)


def generate_tokens(rank, index, dtype=torch.float32):
    """Rank 2 has none."""
    generator = torch.Generator().manual_seed(index)
    token_count = [21, 4, 0, 9][index]
    return torch.randn(token_count, HIDDEN, generator=generator).to(rank.device, dtype)


def gather_tensor(rank, name, tensor):
    """A parameter or its gradient for all experts, in FP32 on the CPU."""
    if isinstance(tensor, DTensor):
        return tensor.detach().full_tensor().cpu().float()
    if not name.startswith("experts."):
        return tensor.detach().cpu().float().clone()
    parts = [None] * rank.world_size
    dist.all_gather_object(parts, tensor.detach().cpu().float(), group=rank.gloo)
    return torch.cat(parts)


def gather_parameters(rank, layer):
    return {
        name: gather_tensor(rank, name, parameter).requires_grad_()
        for name, parameter in layer.named_parameters()
    }


def run_dense_layer(parameters, x):
    def run_expert(gate_up_proj, down_proj):
        gate, up = (x @ gate_up_proj.mT).chunk(2, -1)
        return (gate * gate.sigmoid() * up) @ down_proj.mT

    scores, indices = (x @ parameters["router.weight"].T).sigmoid().topk(TOPK)
    weights = 2.5 * scores / scores.sum(1, keepdim=True)
    outputs = run_expert(parameters["experts.gate_up_proj"], parameters["experts.down_proj"])
    selected = outputs[indices, torch.arange(len(x))[:, None]]
    return (weights[..., None] * selected).sum(1) + run_expert(
        parameters["shared_expert.gate_up_proj.weight"],
        parameters["shared_expert.down_proj.weight"],
    )


def check_training_step(rank, layer, parameters, tolerance, dtype=torch.float32, is_sharded=False):
    x = generate_tokens(rank, rank.index, dtype).requires_grad_()
    output = layer(x)
    output.float().square().sum().backward()
    for index in range(rank.world_size):
        expected_x = generate_tokens(rank, index, dtype).cpu().float().requires_grad_()
        expected = run_dense_layer(parameters, expected_x)
        expected.square().sum().backward()
        if index == rank.index:
            assert_near(output, expected, tolerance)
            assert_near(x.grad, expected_x.grad, tolerance)
    for name, parameter in layer.named_parameters():
        gradient = gather_tensor(rank, name, parameter.grad)
        if is_sharded:
            gradient *= rank.world_size
        elif not name.startswith("experts."):
            dist.all_reduce(gradient, group=rank.gloo)
        assert_near(gradient, parameters[name].grad, tolerance)


@pytest.mark.parametrize("capacity", [None, 34 * TOPK])
@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16])
@on_ranks("2", "2x2")
def test_outputs_and_gradients_match_a_dense_layer(rank, capacity, dtype):
    layer = create_layer(rank, experts=7, capacity=capacity, dtype=dtype)
    parameters, tolerance = gather_parameters(rank, layer), 1e-5 if dtype is torch.float32 else 3e-2
    assert len(parameters["experts.down_proj"].flatten(1).unique(dim=0)) == 7
    check_training_step(rank, layer, parameters, tolerance, dtype)
    x = generate_tokens(rank, 0, dtype)
    with torch.inference_mode():
        output = layer(x[: 6 if capacity else 21].view(3, -1, HIDDEN))
    expected = run_dense_layer(parameters, x.cpu().float())[: output[..., 0].numel()]
    assert_near(output, expected.view(output.shape), tolerance)


@pytest.mark.parametrize("replica_count", [1, 2])
@pytest.mark.parametrize("is_deferred", [False, True])
@on_ranks("2x2")
def test_trains_under_fsdp2(rank, replica_count, is_deferred):
    device_type = "cuda" if rank.on_gpu else "cpu"
    sizes = replica_count, rank.world_size // replica_count
    mesh = init_device_mesh(device_type, sizes, mesh_dim_names=("replica", "ep"))
    layer = create_layer(rank, mesh["ep"], device="meta" if is_deferred else rank.device)
    ferry.nn.shard_experts(layer, mesh["replica"])
    fully_shard(layer, mesh=mesh._flatten())
    if is_deferred:
        layer.to_empty(device=rank.device)
        layer.experts.reset_parameters()
        torch.manual_seed(rank.index)  # or the shards of a DTensor on the CPU would be equal
        for linear in layer.router, *layer.shared_expert.children():
            linear.reset_parameters()
    parameters = gather_parameters(rank, layer)
    assert len(parameters["experts.down_proj"].flatten(1).unique(dim=0)) == 8
    check_training_step(rank, layer, parameters, 1e-5, is_sharded=True)
    layer.group.destroy()


@on_ranks("2")
def test_mixed_precision(rank):
    layer = create_layer(rank)
    x = generate_tokens(rank, rank.index, torch.bfloat16)
    expected = copy.deepcopy(layer).bfloat16()(x)
    with torch.autocast(x.device.type, torch.bfloat16):
        assert torch.equal(layer(x.float()), expected)
    mesh = init_device_mesh(x.device.type, (1, 2), mesh_dim_names=("replica", "ep"))
    policy = MixedPrecisionPolicy(torch.bfloat16)
    ferry.nn.shard_experts(layer, mesh["replica"], mp_policy=policy)
    assert torch.equal(fully_shard(layer, mesh=mesh["ep"], mp_policy=policy)(x.float()), expected)


@on_ranks("2")
def test_fsdp2_without_shard_experts_is_an_error(rank):
    x = generate_tokens(rank, 0)
    layer = fully_shard(create_layer(rank), mesh=init_device_mesh(x.device.type, (2,)))
    with pytest.raises(ferry.InvalidUsageError, match="shard_experts"):
        layer(x)


@pytest.mark.parametrize("capacity", [None, 64])
@on_ranks("2")
def test_compiles_without_graph_breaks(rank, capacity):
    layer = create_layer(rank, capacity=capacity, dtype=torch.bfloat16)
    parameters = gather_parameters(rank, layer)
    torch.compiler.reset()
    layer.compile(fullgraph=True, backend="inductor" if rank.on_gpu else "aot_eager")
    check_training_step(rank, layer, parameters, 3e-2, torch.bfloat16)


@on_ranks("2")
def test_logits_selection_bias_and_padding(rank):
    layer = create_layer(rank, selection_bias=True, router_bias=True, shared_intermediate=0)
    x = generate_tokens(rank, 0)
    output, logits = layer(x, return_logits=True, valid_tokens=torch.tensor(5, device=x.device))
    assert_near(logits, layer.router(x), 1e-5)
    assert torch.equal(output[:5], layer(x)[:5])
    assert not output[5:].any()
    layer.selection_bias[:TOPK] = 10
    layer(x).sum().backward()
    has_gradient = layer.experts.down_proj.grad.flatten(1).any(1).tolist()
    assert has_gradient == [expert < TOPK for expert in layer.experts.local_experts]


@on_ranks("2")
def test_saved_layer_gives_the_same_output(rank):
    layer, file, x = create_layer(rank), io.BytesIO(), generate_tokens(rank, rank.index)
    torch.save(layer, file)
    file.seek(0)
    loaded = torch.load(file, weights_only=False)
    assert torch.equal(loaded(x), layer(x))
    loaded.group.destroy()


@on_ranks("2", devices=("cpu",))
def test_invalid_arguments_are_named(rank):
    with pytest.raises(ferry.InvalidArgumentError, match="intermediate is 12"):
        ferry.nn.MoE(HIDDEN, 12, 8, TOPK, group=rank.group)
    with pytest.raises(ferry.InvalidArgumentError, match="experts is 1; it must be from 2"):
        create_layer(rank, experts=1)
    with pytest.raises(ferry.InvalidArgumentError, match="scoring is 'relu'"):
        create_layer(rank, scoring="relu")
    with pytest.raises(ferry.InvalidArgumentError, match=r"x has shape \[4, 31\]"):
        create_layer(rank)(torch.ones(4, HIDDEN - 1))
    with pytest.raises(ferry.CapacityError), torch.no_grad():
        create_layer(rank, capacity=1)(generate_tokens(rank, 0))


@on_gpus("2")
def test_cuda_graph_replays_a_layer(rank):
    layer = create_layer(rank, capacity=128, dtype=torch.bfloat16)
    x, graph = generate_tokens(rank, rank.index, torch.bfloat16), torch.cuda.CUDAGraph()
    with torch.no_grad():
        layer(x)
        with torch.cuda.graph(graph):
            output = layer(x)
        for _ in range(2):
            x.normal_()
            graph.replay()
            assert torch.equal(output, layer(x))
    rank.group.synchronize()


@on_ranks("2", devices=("cpu",))
def test_baseline_of_the_benchmark_computes_the_same_layer(rank):
    baseline = runpy.run_path(str(Path(__file__).parents[1] / "perf/layer_baseline.py"))
    layer = create_layer(rank, selection_bias=True, group_count=2, topk_groups=1)
    x = generate_tokens(rank, rank.index).requires_grad_()
    results = []
    for output in layer(x), baseline["run_baseline_layer"](layer, x):
        gradients = torch.autograd.grad(output.square().sum(), [x, *layer.parameters()])
        results.append([output, *gradients])
    torch.testing.assert_close(*results)
