"""select_experts against transformers' routers, and dispatch with a router."""

import copy
import importlib
import types

import pytest
import torch
from process_pool import on_ranks
from torch._subclasses import FakeTensorMode

import ferry

needs_gpu = pytest.mark.skipif(not torch.cuda.is_available(), reason="no GPU")
on_devices = pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=needs_gpu)])

SIGMOID, SQRT_SOFTPLUS = {"scoring": "sigmoid"}, {"scoring": "sqrt_softplus"}
DEEPSEEK_V3 = SIGMOID | {"group_count": 8, "topk_groups": 4, "scale": 2.5}
# transformers' module and class, (hidden, experts, topk), and the options of select_experts.
MODELS = {
    "deepseek-v3": ("deepseek_v3.DeepseekV3TopkRouter", (7168, 256, 8), DEEPSEEK_V3),
    "glm-5": ("glm_moe_dsa.GlmMoeDsaTopkRouter", (6144, 256, 8), SIGMOID | {"scale": 2.5}),
    "kimi-k2": ("deepseek_v3.DeepseekV3TopkRouter", (7168, 384, 8), SIGMOID | {"scale": 2.827}),
    "minimax-m2": ("minimax_m2.MiniMaxM2TopKRouter", (3072, 256, 8), SIGMOID),
    "deepseek-v4-flash": (
        "deepseek_v4.DeepseekV4TopKRouter",
        (4096, 256, 6),
        SQRT_SOFTPLUS | {"scale": 1.5},
    ),
    "deepseek-v4-pro": (
        "deepseek_v4.DeepseekV4TopKRouter",
        (7168, 384, 6),
        SQRT_SOFTPLUS | {"scale": 2.5},
    ),
    "deepseek-v4-hash": ("deepseek_v4.DeepseekV4HashRouter", (4096, 256, 6), SQRT_SOFTPLUS),
    "qwen3": ("qwen3_moe.Qwen3MoeTopKRouter", (2048, 128, 8), {"renormalize": False}),
    "qwen3.5": ("qwen3_5_moe.Qwen3_5MoeTopKRouter", (2048, 256, 8), {}),
    "gpt-oss": ("gpt_oss.GptOssTopKRouter", (2880, 128, 4), {}),
    "llama-4": ("llama4.Llama4Router", (5120, 16, 1), SIGMOID | {"renormalize": False}),
}


def generate_inputs(token_count, hidden, expert_count, device="cpu", dtype=torch.bfloat16):
    generator = torch.Generator().manual_seed(token_count)
    x = torch.randn(token_count, hidden, generator=generator)
    weight = torch.randn(expert_count, hidden, generator=generator) * hidden**-0.5
    return x.to(device, dtype), weight.to(device, dtype)


def scatter_weights(indices, weights, expert_count):
    return weights.new_zeros(len(weights), expert_count).scatter(1, indices, weights)


def get_relative_error(actual, expected):
    return ((actual.cpu().double() - expected).norm() / expected.norm()).item()


def create_reference_module(path, shape, options):
    pytest.importorskip("transformers", minversion="5.27")
    name, class_name = path.split(".")
    config = types.SimpleNamespace(
        hidden_size=shape[0],
        num_experts=shape[1],
        num_local_experts=shape[1],
        num_experts_per_tok=shape[2],
        n_group=options.get("group_count", 1),
        topk_group=options.get("topk_groups", 1),
        norm_topk_prob=options.get("renormalize", True),
        routed_scaling_factor=options.get("scale", 1.0),
        scoring_func="sqrtsoftplus",
        vocab_size=64,
    )
    module = importlib.import_module(f"transformers.models.{name}.modeling_{name}")
    return getattr(module, class_name)(config)


@on_devices
@pytest.mark.parametrize("model", MODELS)
def test_weights_and_gradients_match_transformers(model, device):
    path, shape, options = MODELS[model]
    hidden, expert_count, topk = shape
    module = create_reference_module(path, shape, options)
    torch.manual_seed(0)
    x, weight = generate_inputs(24, hidden, expert_count)
    leaves, constants, extra_arguments = {"x": x, "weight": weight}, {}, []
    if model == "gpt-oss":
        leaves["bias"] = torch.randn(expert_count).bfloat16()
    if hasattr(module, "e_score_correction_bias") or model == "minimax-m2":
        constants["selection_bias"] = torch.randn(expert_count) / 10
        module.e_score_correction_bias = constants["selection_bias"]
        extra_arguments = [constants["selection_bias"]] if model == "minimax-m2" else []
    if hasattr(module, "tid2eid"):
        module.tid2eid = torch.rand(64, expert_count).topk(topk).indices
        extra_arguments = [torch.randint(64, (len(x),))]
        constants["indices"] = module.tid2eid[extra_arguments[0]]

    # In FP32, which holds the BF16 values exactly.
    expected_leaves = {name: leaf.float().requires_grad_() for name, leaf in leaves.items()}
    parameters = {name: leaf for name, leaf in expected_leaves.items() if name != "x"}
    outputs = torch.func.functional_call(
        module, parameters, (expected_leaves["x"], *extra_arguments)
    )
    if model == "llama-4":
        expected, expected_logits = outputs
    else:
        expected = scatter_weights(outputs[2], outputs[1], expert_count)
        expected_logits = outputs[0]

    leaves = {name: leaf.to(device).requires_grad_() for name, leaf in leaves.items()}
    constants = {name: tensor.to(device) for name, tensor in constants.items()}
    indices, weights, logits = ferry.select_experts(
        **leaves, **constants, **options, topk=topk, return_logits=True
    )
    assert (indices.dtype, weights.dtype) == (torch.int64, torch.float32)
    actual = scatter_weights(indices, weights, expert_count).cpu()
    torch.testing.assert_close(actual, expected, rtol=1e-4, atol=0)
    torch.testing.assert_close(logits.cpu(), expected_logits, rtol=0, atol=1e-4)

    factors = torch.randn(2, *expected.shape)
    (actual * factors[0] + logits.cpu() * factors[1] / 1000).sum().backward()
    (expected * factors[0] + expected_logits * factors[1] / 1000).sum().backward()
    for name, leaf in leaves.items():
        assert get_relative_error(leaf.grad, expected_leaves[name].grad) < 2**-7, name


@on_devices
@pytest.mark.parametrize("scoring", ["softmax", "sigmoid", "sqrt_softplus"])
@pytest.mark.parametrize("renormalize", [False, True])
def test_gradient_of_given_logits(device, scoring, renormalize):
    torch.manual_seed(0)
    logits = (3 * torch.randn(9, 20, device=device)).requires_grad_()
    indices, weights = ferry.select_experts(
        logits, None, topk=3, scoring=scoring, renormalize=renormalize, scale=1.5
    )
    exact_logits = logits.detach().cpu().double().requires_grad_()
    scores = {
        "softmax": exact_logits.softmax(1),
        "sigmoid": exact_logits.sigmoid(),
        "sqrt_softplus": exact_logits.exp().log1p().sqrt(),
    }[scoring]
    expected, expected_indices = scores.topk(3)
    expected = 1.5 * expected / (expected.sum(1, keepdim=True) if renormalize else 1)
    assert torch.equal(indices.cpu(), expected_indices)
    gradient = torch.randn(9, 3)
    weights.backward(gradient.to(device))
    expected.backward(gradient.double())
    assert get_relative_error(logits.grad, exact_logits.grad) < 1e-5


@on_devices
def test_padding_selects_no_expert_and_has_no_gradient(device):
    x, weight = generate_inputs(6, 64, 16, device)
    x[4:] = torch.nan
    gradients = []
    for token_count in 6, 4:
        leaves = [x[:token_count].clone().requires_grad_(), weight.clone().requires_grad_()]
        indices, weights = ferry.select_experts(
            *leaves, topk=2, valid_tokens=torch.tensor(3, device=device)
        )
        assert (indices[:3] >= 0).all()
        assert (indices[3:] == -1).all()
        assert not weights[3:].any()
        gradients.append(torch.autograd.grad(weights[:, 0].sum(), leaves))
    assert gradients[0][0][:3].any()
    assert not gradients[0][0][3:].any()
    torch.testing.assert_close(gradients[0][1], gradients[1][1])


@on_devices
def test_tensors_in_any_layout_and_dtype(device):
    x, weight = generate_inputs(12, 64, 16, device)
    bias = torch.linspace(-1, 1, 16, device=device).bfloat16()
    expected = ferry.select_experts(x, weight, topk=4, bias=bias)
    misaligned = torch.cat([x.new_zeros(1), x.flatten()])[1:].view_as(x)
    padded_x, padded_weight = (torch.nn.functional.pad(tensor, (0, 3)) for tensor in (x, weight))
    for arguments in [
        (x.T.contiguous().T, weight.T.contiguous().T, bias.repeat_interleave(2)[::2]),
        (misaligned, torch.nn.Parameter(weight), bias.double()),
        (x.view(3, 4, 64), weight, bias.float()),
        (x, weight.float(), bias),
        (x.double(), weight.double(), bias),
        (padded_x, padded_weight, bias),
    ]:
        indices, weights = ferry.select_experts(*arguments[:2], topk=4, bias=arguments[2])
        assert indices.shape == weights.shape == (*arguments[0].shape[:-1], 4)
        assert torch.equal(indices.view(12, 4), expected[0])
        torch.testing.assert_close(weights.view(12, 4), expected[1])
    with torch.autocast(device, torch.bfloat16):
        autocast_outputs = ferry.select_experts(x.float(), weight.float(), topk=4, bias=bias)
    assert torch.equal(autocast_outputs[1], expected[1])
    assert ferry.select_experts(x[:0], weight, topk=4)[0].shape == (0, 4)
    assert ferry.select_experts(x.to("meta"), weight.to("meta"), topk=4)[1].shape == (12, 4)
    with FakeTensorMode() as mode:
        fake_x, fake_weight = mode.from_tensor(x), mode.from_tensor(weight)
        assert ferry.select_experts(fake_x, fake_weight, topk=4)[1].shape == (12, 4)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ({"topk": 0}, "topk is 0"),
        ({"topk": 2.0}, "topk is 2.0"),
        ({"topk": 17}, "only 16 of the 16 experts"),
        ({"scoring": "relu"}, "scoring is 'relu'"),
        ({"group_count": None}, "group_count is None"),
        ({"group_count": 3}, "multiple of router.groups, 3"),
        ({"group_count": 2, "topk_groups": 3}, "topk_groups is 3"),
        ({"scale": 0}, "scale is 0"),
        ({"weight": torch.ones(64, 16)}, r"weight has shape \[64, 16\]"),
        ({"weight": torch.ones(16, 64, dtype=torch.int8)}, "weight is torch.int8"),
        ({"bias": torch.ones(15)}, r"bias has shape \[15\], not \[16\]"),
        ({"selection_bias": torch.ones(16, device="meta")}, "selection_bias is on meta"),
        ({"valid_tokens": torch.ones(2, dtype=torch.int32)}, "valid_tokens has shape"),
        ({"valid_tokens": 2}, "valid_tokens is 2"),
        ({"indices": torch.ones(3, 2)}, "indices is torch.float32"),
    ],
)
@pytest.mark.parametrize("requires_grad", [False, True])
def test_invalid_arguments_are_named(arguments, message, requires_grad):
    x, weight = generate_inputs(3, 64, 16)
    ferry.select_experts(x.requires_grad_(requires_grad), weight, topk=2)
    with pytest.raises(ferry.InvalidArgumentError, match=message):
        ferry.select_experts(x, **{"weight": weight, "topk": 2} | arguments)


@on_devices
def test_compiles_without_graph_breaks(device):
    def select(x, weight):
        return ferry.select_experts(x, weight, topk=4, **DEEPSEEK_V3)

    backend = "inductor" if device == "cuda" else "aot_eager"
    compiled = torch.compile(select, fullgraph=True, dynamic=True, backend=backend)
    for token_count in 5, 40:
        leaves = [leaf.requires_grad_() for leaf in generate_inputs(token_count, 64, 32, device)]
        results = []
        for function in select, compiled:
            indices, weights = function(*leaves)
            results.append([indices, weights, *torch.autograd.grad(weights[:, 0].sum(), leaves)])
        torch.testing.assert_close(*results)


@needs_gpu
def test_cuda_graph_reads_new_inputs_and_token_count():
    x, weight = generate_inputs(20, 2880, 128, "cuda")
    valid_tokens = torch.tensor([20], dtype=torch.int32, device="cuda")
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        indices, weights = ferry.select_experts(x, weight * 2, topk=4, valid_tokens=valid_tokens)
    for token_count in 20, 7:
        x.normal_(), weight.neg_(), valid_tokens.fill_(token_count)
        graph.replay()
        expected = ferry.select_experts(x[:token_count], weight * 2, topk=4)
        assert torch.equal(indices[:token_count], expected[0])
        assert torch.equal(weights[:token_count], expected[1])
        assert (indices[token_count:] == -1).all()


@on_ranks("2")
def test_dispatch_with_a_router_equals_the_two_calls(rank):
    x, weight = generate_inputs(5 + 40 * rank.group.rank, 128, 32, rank.group.device)
    router = ferry.Router(weight, topk=4, **DEEPSEEK_V3)

    def run_layer(*routing, **options):
        received = rank.group.dispatch(x, *routing, experts=32, **options)
        return rank.group.combine(received.rows, received.route), received.counts

    expected = run_layer(*ferry.select_experts(x, weight, topk=4, **DEEPSEEK_V3))
    for options in {}, {"capacity": 256}:
        torch.testing.assert_close(run_layer(router, **options), expected, rtol=0, atol=0)
    with pytest.raises(ferry.InvalidArgumentError, match="weights must be None"):
        run_layer(router, torch.ones(len(x), 4))
    with pytest.raises(ferry.InvalidArgumentError, match="experts is 32, but the router has 16"):
        run_layer(ferry.Router(weight[:16], topk=4))

    trained_router = copy.copy(router)
    trained_router.weight, trained_router.renormalize = weight.clone().requires_grad_(), False
    run_layer(trained_router, capacity=256)[0].float().square().sum().backward()
    assert trained_router.weight.grad.any()
