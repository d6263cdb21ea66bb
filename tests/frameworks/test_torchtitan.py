"""torchtitan's MoE module with each dispatcher, against the same module on one process."""

import functools

import pytest
import torch
from cpu_stubs import on_cpu_ranks
from reference import assert_near
from torch.distributed.device_mesh import init_device_mesh

HIDDEN, EXPERT_COUNT, TOPK, TOKEN_COUNT = 64, 8, 2, 24
TOLERANCE = 2e-2  # the experts compute in BF16
DROP_IN = {"num_max_tokens_per_rank": TOKEN_COUNT}
DISPATCHERS = {
    "adapter": ("FerryTokenDispatcher", {}),
    "adapter-padded": ("FerryTokenDispatcher", {"kwargs": {"pad_multiple": 16}}),
    "deepep": ("DeepEPTokenDispatcher", DROP_IN),
    "hybridep": ("HybridEPTokenDispatcher", DROP_IN),
    "hybridep-non-blocking": (
        "HybridEPTokenDispatcher",
        {**DROP_IN, "kwargs": {"non_blocking_capacity_factor": 1.0, "pad_multiple": 4}},
    ),
}


@functools.cache
def register_operators_for_cpu():
    """torchtitan registers its DeepEP operators for CUDA only."""
    from torchtitan.distributed.deepep import deepep, hybridep

    deepep._lib.impl("dispatch", deepep._dispatch_op_impl, "CPU")
    deepep._lib.impl("combine", deepep._combine_op_impl, "CPU")
    for name in "dispatch", "combine", "dispatch_bwd", "combine_bwd":
        operator = getattr(hybridep, f"_{name}_impl")
        operator.register_kernel("cpu")(operator._init_fn)


@functools.cache
def create_mesh(rank_count):
    return init_device_mesh("cpu", (rank_count,), mesh_dim_names=("ep",))


def set_expert_mesh(mesh):
    from torchtitan.distributed.spmd_types import set_spmd_meshes

    set_spmd_meshes(dense_mesh=None, sparse_mesh=mesh, dense_sp_enabled=False)


def create_layer(dispatcher_name=None, transform_options=None):
    from torchtitan.config.transform.token_dispatcher import TokenDispatcherTransform
    from torchtitan.models.common import config_utils
    from torchtitan.models.common.activation import Sigmoid
    from torchtitan.models.common.moe import token_dispatcher

    from ferry.integrations import torchtitan as adapter

    register_operators_for_cpu()
    sizes = {"dim": HIDDEN, "num_experts": EXPERT_COUNT, "top_k": TOPK}
    config = config_utils.make_moe_config(
        num_experts=EXPERT_COUNT,
        router=config_utils.make_router_config(
            **sizes, gate_param_init={}, score_func=Sigmoid.Config()
        ),
        routed_experts=config_utils.make_routed_experts_config(
            **sizes, hidden_dim=32, param_init={}, enable_ep=True
        ),
        load_balance_coeff=1e-3,
        enable_sp=False,
    )
    if dispatcher_name:
        dispatcher = (vars(token_dispatcher) | vars(adapter))[dispatcher_name]
        config = TokenDispatcherTransform(dispatcher=dispatcher, **transform_options).transform(
            config
        )
    layer = config.build()
    torch.manual_seed(0)
    for parameter in layer.parameters():
        parameter.data = 0.2 * torch.randn(parameter.shape, dtype=torch.bfloat16)
    return layer


def check_layer(rank, dispatcher, saved_regions=None, is_skewed=False, is_training=True):
    import torch_remat

    set_expert_mesh(None)
    reference, layer = create_layer(), create_layer(*dispatcher)
    if is_skewed:  # only rank 0 receives rows
        reference.expert_bias_E[:TOPK] = layer.expert_bias_E[:TOPK] = 10
    tokens, grad_output = torch.randn(2, rank.world_size, TOKEN_COUNT, HIDDEN).bfloat16()
    tokens.requires_grad_()
    expected = reference(tokens.flatten(0, 1)).view_as(tokens)
    expected.backward(grad_output)

    set_expert_mesh(create_mesh(rank.world_size))
    experts = layer.routed_experts
    for linear in experts.w13, experts.w2:
        linear.weight = torch.nn.Parameter(linear.weight.chunk(rank.world_size)[rank.index].clone())
    forward = layer
    if saved_regions is not None:
        layer.configure_remat_regions(saved_regions)
        forward = torch_remat.checkpoint()(layer.forward)
    experts.token_dispatcher.init_buffer()
    x = tokens[rank.index].detach().requires_grad_()
    with torch.set_grad_enabled(is_training):
        output = forward(x)
    assert_near(output, expected[rank.index], TOLERANCE)
    if not is_training:
        return
    output.backward(grad_output[rank.index])
    assert_near(x.grad, tokens.grad[rank.index], TOLERANCE)
    for name, parameter in layer.named_parameters():
        gradient, expected_gradient = parameter.grad.float(), reference.get_parameter(name).grad
        if name.startswith("router"):
            torch.distributed.all_reduce(gradient)
        else:
            expected_gradient = expected_gradient.chunk(rank.world_size)[rank.index]
        assert_near(gradient, expected_gradient, TOLERANCE)


@pytest.mark.parametrize("name", DISPATCHERS)
@on_cpu_ranks("2", "2x2")
def test_training(rank, name):
    check_layer(rank, DISPATCHERS[name])


@pytest.mark.parametrize("name", ["adapter", "deepep", "hybridep"])
@on_cpu_ranks("2")
def test_rank_that_receives_no_rows(rank, name):
    check_layer(rank, DISPATCHERS[name], is_skewed=True)


@pytest.mark.parametrize("saved_regions", [[], ["*.ep_communication"], ["*"]], ids=str)
@pytest.mark.parametrize("name", ["adapter", "deepep", "hybridep"])
@on_cpu_ranks("2")
def test_activation_checkpointing(rank, name, saved_regions):
    check_layer(rank, DISPATCHERS[name], saved_regions)


@on_cpu_ranks("2")
def test_expanded_inference_through_the_drop_in(rank):
    options = {**DROP_IN, "kwargs": {"cuda_graph_compatible": True}}
    check_layer(rank, ("DeepEPTokenDispatcher", options), is_training=False)


@on_cpu_ranks("2")
def test_adapter_without_expert_parallelism(rank):
    set_expert_mesh(None)
    reference, layer = create_layer(), create_layer(*DISPATCHERS["adapter"])
    x = torch.randn(TOKEN_COUNT, HIDDEN).bfloat16()
    assert_near(layer(x), reference(x), 0)
    with pytest.raises(ValueError, match="pad_multiple is 16"):
        create_layer(*DISPATCHERS["adapter-padded"])(x)
