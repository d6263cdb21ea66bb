"""Megatron Core's MoELayer with each dispatcher, against the same layer on one process."""

import functools
import typing

import pytest
import torch
import torch.distributed as dist
import typing_extensions
from cpu_stubs import on_cpu_ranks, replace_cuda_with_cpu
from reference import assert_near

import ferry

HIDDEN, EXPERT_COUNT, TOKEN_COUNT = 32, 8, 24
TOLERANCE = 1e-5
FLEX = {"moe_token_dispatcher_type": "flex"}
HYBRID_EP = {**FLEX, "moe_flex_dispatcher_backend": "hybridep"}
DISPATCHERS = {
    "adapter": {},
    "deepep": {**FLEX, "moe_flex_dispatcher_backend": "deepep"},
    "deepepv2": {**FLEX, "moe_flex_dispatcher_backend": "deepepv2"},
    "hybridep": HYBRID_EP,
    "hybridep-bool": {**HYBRID_EP, "moe_hybridep_routing_map_mode": "bool"},
}


@functools.cache
def import_megatron():
    if not hasattr(typing, "override"):  # Python 3.12's
        typing.override = typing_extensions.override
    torch.compiler.set_stance("force_eager")
    import ferry.integrations.megatron  # noqa: F401


@functools.cache
def create_process_groups(ep_size, tp_size):
    from megatron.core.process_groups_config import ProcessGroupCollection

    sizes = dist.get_world_size() // (ep_size * tp_size), ep_size, tp_size
    mesh = dist.init_device_mesh("cpu", sizes, mesh_dim_names=("dp", "ep", "tp"))
    groups, (own_group, _) = ProcessGroupCollection(), dist.new_subgroups(1)
    for name in "tp", "cp", "tp_cp", "tp_dp_cp", "expt_dp":
        setattr(groups, name, own_group)
    groups.ep, groups.expt_tp = mesh.get_group("ep"), mesh.get_group("tp")
    groups.tp_ep, _ = dist.new_subgroups(ep_size * tp_size)
    return groups


def create_layer(ep_size=1, tp_size=1, **options):
    from megatron.core.models.gpt.moe_module_specs import get_moe_module_spec
    from megatron.core.transformer.transformer_config import TransformerConfig

    config = TransformerConfig(
        num_layers=1,
        hidden_size=HIDDEN,
        num_attention_heads=4,
        num_moe_experts=EXPERT_COUNT,
        moe_ffn_hidden_size=16,
        moe_router_topk=2,
        moe_router_load_balancing_type="none",
        moe_shared_expert_intermediate_size=16,
        add_bias_linear=False,
        use_cpu_initialization=True,
        perform_initialization=False,
        expert_model_parallel_size=ep_size,
        expert_tensor_parallel_size=tp_size,
        **{"moe_token_dispatcher_type": "alltoall", **options},
    )
    builder = get_moe_module_spec(use_te=False, num_experts=EXPERT_COUNT, moe_grouped_gemm=False)
    return builder(config, layer_number=1, pg_collection=create_process_groups(ep_size, tp_size))


def get_shard(layer, name, get_tensor):
    """What `layer` holds of the one-process tensor that corresponds to its parameter `name`."""
    parts = name.split(".")
    if parts[0] != "experts":
        return get_tensor(name)
    parts[2] = str(layer.local_expert_indices[int(parts[2])])
    dispatcher, dimension = layer.token_dispatcher, int("linear_fc2" in parts)
    return get_tensor(".".join(parts)).chunk(dispatcher.tp_size, dimension)[dispatcher.tp_rank]


def check_layer(rank, name, tp_size=1, is_skewed=False, **options):
    import_megatron()
    from ferry.integrations.megatron import FerryTokenDispatcher, replace_dispatchers

    with replace_cuda_with_cpu():
        torch.manual_seed(0)
        reference = create_layer(moe_token_dispatcher_type="allgather", **options)
        for parameter in reference.parameters():
            torch.nn.init.normal_(parameter, std=0.3)
        tokens, grad_output = torch.randn(2, rank.world_size, TOKEN_COUNT, 1, HIDDEN)
        if is_skewed:  # only rank 0 receives rows
            tokens[..., 0] = 4
            reference.router.weight.data[:2, 0] = 4
        tokens.requires_grad_()
        expected = torch.stack([reference(batch)[0] for batch in tokens])
        expected.backward(grad_output)

        layer = create_layer(rank.world_size // tp_size, tp_size, **DISPATCHERS[name], **options)
        if name == "adapter":
            assert isinstance(replace_dispatchers(layer).token_dispatcher, FerryTokenDispatcher)
        for parameter_name, parameter in layer.named_parameters():
            parameter.data.copy_(get_shard(layer, parameter_name, reference.get_parameter).data)
        x = tokens[rank.index].detach().requires_grad_()
        output, _ = layer(x)
        output.backward(grad_output[rank.index])

    assert_near(output, expected[rank.index], TOLERANCE)
    assert_near(x.grad, tokens.grad[rank.index], TOLERANCE)
    for parameter_name, parameter in layer.named_parameters():
        if not parameter_name.startswith("experts"):
            dist.all_reduce(parameter.grad)
        gradient = get_shard(layer, parameter_name, lambda name: reference.get_parameter(name).grad)
        assert_near(parameter.grad, gradient, TOLERANCE)


@pytest.mark.parametrize("name", DISPATCHERS)
@on_cpu_ranks("2", "2x2")
def test_training(rank, name):
    check_layer(rank, name)


@pytest.mark.parametrize("name", ["adapter", "deepep", "hybridep"])
@on_cpu_ranks("2x2")
def test_expert_tensor_parallelism(rank, name):
    check_layer(rank, name, tp_size=2)


@pytest.mark.parametrize("name", ["adapter", "deepep", "hybridep"])
@on_cpu_ranks("2")
def test_rank_that_receives_no_rows(rank, name):
    check_layer(rank, name, is_skewed=True)


@pytest.mark.parametrize("name", ["adapter", "hybridep"])
@on_cpu_ranks("2")
def test_dropped_tokens(rank, name):
    check_layer(rank, name, moe_expert_capacity_factor=0.5)


@on_cpu_ranks("2")
def test_adapter_rejects_options_of_other_dispatchers(rank):
    import_megatron()
    from ferry.integrations.megatron import replace_dispatchers

    with replace_cuda_with_cpu():
        layer = create_layer(2, moe_expert_capacity_factor=1, moe_pad_expert_input_to_capacity=True)
    with pytest.raises(ferry.UnsupportedError, match="moe_pad_expert_input_to_capacity is True"):
        replace_dispatchers(layer)
