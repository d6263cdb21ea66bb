"""A whole MoE layer, forward and backward, against one process that has all the experts."""

import pytest
import torch
from process_pool import on_gpus, on_ranks
from reference import GlobalBatch, assert_equal, assert_near
from torch.utils.checkpoint import checkpoint

import ferry

HIDDEN, OUTPUT_HIDDEN, TOPK = 64, 48, 3
ALL_TOPOLOGIES = "2", "4", "2x1", "2x2"


class ReferenceModel:
    def __init__(
        self,
        rank,
        expert_count=11,
        token_counts=None,
        dtype=torch.float32,
        unused_experts=(),
        seed=0,
    ):
        generator = torch.Generator().manual_seed(seed)
        self.rank, self.expert_count, self.dtype = rank, expert_count, dtype
        self.token_counts = token_counts or [
            20 + 7 * src_rank for src_rank in range(rank.world_size)
        ]
        self.local_experts = rank.group.local_experts(expert_count)

        def generate_values(*sizes):
            return torch.randn(sizes, generator=generator).to(dtype).float()

        token_count = sum(self.token_counts)
        self.global_inputs = {
            "x": generate_values(token_count, HIDDEN),
            "logits": generate_values(token_count, expert_count),
            "matrices": generate_values(expert_count, HIDDEN, OUTPUT_HIDDEN) / 8,
            "bias": generate_values(token_count, OUTPUT_HIDDEN),
        }
        self.grad_output = generate_values(token_count, OUTPUT_HIDDEN)
        self.indices = torch.rand(token_count, expert_count, generator=generator).topk(TOPK).indices
        self.indices[::5, 1] = -1
        for expert in unused_experts:
            self.indices[self.indices == expert] = -1

    def get_shard(self, name, tensor):
        if name == "matrices":
            return tensor[self.local_experts.start : self.local_experts.stop]
        return tensor.split(self.token_counts)[self.rank.index]

    def compute_expected(self):
        leaves = {
            name: tensor.clone().requires_grad_() for name, tensor in self.global_inputs.items()
        }
        x, logits, matrices, bias = leaves.values()
        expert_outputs = torch.einsum("th,tkho->tko", x, matrices[self.indices]).tanh()
        weights = compute_router_weights(logits, self.indices) * (self.indices >= 0)
        y = (expert_outputs * weights[:, :, None]).sum(1) + bias
        y.backward(self.grad_output)
        return self.get_shard("y", y), {
            name: self.get_shard(name, t.grad) for name, t in leaves.items()
        }

    def check_layer(self, layer, frozen=()):
        device = self.rank.device
        leaves = {
            name: self.get_shard(name, tensor)
            .to(device, self.dtype)
            .requires_grad_(name not in frozen)
            for name, tensor in self.global_inputs.items()
        }
        y = layer(self.get_shard("indices", self.indices).to(device), **leaves)
        y.backward(self.get_shard("direction", self.grad_output).to(device, self.dtype))
        self.rank.group.synchronize()
        expected, gradients = self.compute_expected()
        tolerance = 2e-5 if self.dtype == torch.float32 else 3e-2
        assert_near(y, expected, tolerance)
        for name in leaves.keys() - set(frozen):
            assert_near(leaves[name].grad, gradients[name], tolerance)


def compute_router_weights(logits, indices):
    return logits.float().softmax(1).gather(1, indices.clamp(min=0))


def create_layer_by_expert(group, expert_count, weighted=True, is_split=False, **options):
    """Uses masks instead of slices, so that it has no shapes that depend on data."""

    def layer(indices, x, logits, matrices, bias):
        batch = ferry.Batch() if is_split else None
        weights = compute_router_weights(logits, indices)
        received = group.dispatch(x, indices, weights, experts=expert_count, split=batch, **options)
        if batch is not None:
            batch.finish()
        rows = received.rows.flatten(0, -2)
        segment_index = torch.arange(rows.shape[0], device=x.device) - received.offsets[:-1, None]
        is_in_segment = ((segment_index >= 0) & (segment_index < received.counts[:, None]))[
            :, :, None
        ]
        results = (torch.where(is_in_segment, rows, 0) @ matrices).tanh()
        results = (
            torch.where(is_in_segment, results, 0).sum(0).unflatten(0, received.rows.shape[:-1])
        )
        if not weighted:
            results = (results * received.weights[..., None]).to(x.dtype)
        y = group.combine(results, received.route, weighted=weighted, bias=bias, split=batch)
        if batch is not None:
            batch.finish()
        return y

    return layer


def create_layer_by_rank(group, expert_count):
    def layer(indices, x, logits, matrices, bias):
        received = group.dispatch(
            x, indices, compute_router_weights(logits, indices), experts=expert_count, layout="rank"
        )
        expert_outputs = (
            (received.rows[:, None, :, None] * matrices[received.indices]).sum(2).tanh()
        )
        weights = received.weights * (received.indices >= 0)
        results = (expert_outputs * weights[:, :, None]).sum(1).to(x.dtype)
        return group.combine(results, received.route, bias=bias)

    return layer


VARIANTS = {
    "exact": {},
    "padded": {"alignment": 16},
    "fixed": {"capacity": 400},
    "strided": {"strided": True, "capacity": 130},
    "caller_applies_weights": {"weighted": False, "alignment": 8},
    "split": {"is_split": True, "capacity": 400},
}


@pytest.mark.parametrize("variant", VARIANTS)
@on_ranks(*ALL_TOPOLOGIES)
def test_by_expert(rank, variant):
    for dtype in (torch.float32, torch.bfloat16):
        ReferenceModel(rank, dtype=dtype).check_layer(
            create_layer_by_expert(rank.group, 11, **VARIANTS[variant])
        )


@on_ranks(*ALL_TOPOLOGIES)
def test_by_rank(rank):
    assert rank.group.nodes == rank.node_count
    for dtype in (torch.float32, torch.bfloat16):
        ReferenceModel(rank, dtype=dtype).check_layer(create_layer_by_rank(rank.group, 11))


@pytest.mark.parametrize("frozen", ["x", "logits", "x logits", "x matrices", "x logits matrices"])
@on_ranks("2")
def test_some_inputs_frozen(rank, frozen):
    for layer in (create_layer_by_expert, create_layer_by_rank):
        ReferenceModel(rank).check_layer(layer(rank.group, 11), frozen.split())


@on_ranks("4", "2x2")
def test_ranks_with_no_tokens_to_send_or_receive(rank):
    for layer in (create_layer_by_expert, create_layer_by_rank):
        ReferenceModel(rank, 8, token_counts=[0, 1, 0, 64], unused_experts=(4, 5)).check_layer(
            layer(rank.group, 8)
        )
        ReferenceModel(rank, 8, token_counts=[0, 0, 0, 0]).check_layer(layer(rank.group, 8))


@on_ranks("2")
def test_activation_checkpointing(rank):
    layer = create_layer_by_expert(rank.group, 11)
    ReferenceModel(rank).check_layer(
        lambda *args, **kwargs: checkpoint(layer, *args, **kwargs, use_reentrant=False)
    )


@on_ranks("2")
def test_routes_outlive_later_calls(rank):
    layer = create_layer_by_expert(rank.group, 11)

    def run_interleaved(*args, **kwargs):
        y = layer(*args, **kwargs)
        ReferenceModel(rank, seed=1).check_layer(layer)
        return y

    ReferenceModel(rank).check_layer(run_interleaved)


@pytest.mark.parametrize("variant", ["exact", "strided", "split", "by_rank"])
@on_ranks("2")
def test_compiles_to_one_graph(rank, variant):
    torch._dynamo.config.capture_dynamic_output_shape_ops = True
    torch.compiler.reset()
    options = VARIANTS.get(variant)
    layer = (
        create_layer_by_rank(rank.group, 11)
        if options is None
        else create_layer_by_expert(rank.group, 11, **options)
    )
    compiled = torch.compile(layer, fullgraph=True, backend="aot_eager")
    ReferenceModel(rank).check_layer(compiled)
    ReferenceModel(rank, token_counts=[31, 14]).check_layer(compiled)
    with torch.compiler.set_stance("fail_on_recompile"):
        ReferenceModel(rank, token_counts=[9, 40]).check_layer(compiled)


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@on_ranks("2")
def test_compiled_activation_checkpointing(rank, backend):
    torch.compiler.reset()
    layer = create_layer_by_expert(rank.group, 11, capacity=400)

    def run_checkpointed(indices, x, logits, matrices, bias):
        return checkpoint(layer, indices, x, logits, matrices, bias, use_reentrant=False)

    ReferenceModel(rank).check_layer(
        torch.compile(run_checkpointed, fullgraph=True, backend=backend)
    )


@pytest.mark.parametrize("backend", ["aot_eager", "inductor"])
@on_ranks("2")
def test_compiler_keeps_unused_calls_in_order(rank, backend):
    torch.compiler.reset()
    group = rank.group
    data_sets = [GlobalBatch(rank, hidden=64 << seed, seed=seed) for seed in range(3)]

    def run_layers(batches):
        received = [group.dispatch(*batch, experts=8, capacity=256) for batch in batches]
        outputs = [group.combine(result.rows, result.route) for result in received]
        return outputs[::-1] if group.rank == 0 else outputs[2:]

    compiled = torch.compile(run_layers, fullgraph=True, backend=backend)
    outputs = compiled([data.get_inputs() for data in data_sets])
    group.synchronize()
    for output, data in zip(outputs, data_sets[::-1], strict=False):
        assert_equal(output, data.compute_weighted_sum())


@on_ranks("2")
def test_compiled_dispatch_clears_unused_rows(rank):
    torch.compiler.reset()

    def dispatch(batch):
        return rank.group.dispatch(*batch, experts=8, capacity=256)

    compiled = torch.compile(dispatch, fullgraph=True, backend="aot_eager")
    for token_count in (50, 5):
        received = compiled(GlobalBatch(rank, [token_count] * 2).get_inputs())
        assert not received.rows[received.offsets[-1] :].any()
        received.rows.fill_(torch.nan)
        del received


@pytest.mark.parametrize("mode", ["default", "reduce-overhead"])
@on_gpus("2")
def test_inductor(rank, mode):
    torch.compiler.reset()
    compiled = torch.compile(
        create_layer_by_expert(rank.group, 11, capacity=400), fullgraph=True, mode=mode
    )
    for seed in range(4):
        torch.compiler.cudagraph_mark_step_begin()
        ReferenceModel(rank, seed=seed).check_layer(compiled)
    torch.compiler.reset()
